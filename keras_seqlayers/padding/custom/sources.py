"""Finds the arguments of custom code that a layer inside it searches for padding."""

from typing import Any

import numpy as np
from keras import backend, ops, tree

from keras_seqlayers import internals
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.custom.inner_calls import Watch
from keras_seqlayers.padding.custom.protection import Protection
from keras_seqlayers.padding.custom.sandbox import Sandbox, in_isolation
from keras_seqlayers.padding.masks.real_steps import masks_from
from keras_seqlayers.padding.plan.run import Run
from keras_seqlayers.padding.plan.steps import Call, Site, Spec, tensors_in
from keras_seqlayers.padding.plan.stock import inner_padding_value

_UNKNOWN_SIZE = 4


def searched_arguments(site: Site, value: float) -> list[Spec]:
    """Each is given a last step of `value`, to see if that reaches a layer which looks for it."""
    specs = [s for s in tree.flatten(site.args[0]) if isinstance(s, Spec) and s.rank > 1]
    specs = [spec for spec in specs if spec.shape[1] != 1]
    sequences = [spec for spec in specs if spec.rank > 1 + backend.is_float_dtype(spec.dtype)]
    if (specs == sequences and len(specs) < 2) or not internals.sublayers(site.op):
        return sequences
    try:
        found = in_isolation(lambda: [spec for spec in specs if _is_searched(site, spec, value)])
    except Exception:  # the trial then meets the same error, and reports it
        return sequences
    # A layer that sees padding only after other ops is judged on all sequences.
    return found or sequences


class _MaskingWatch(Watch):
    has_found = False

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (value := inner_padding_value(layer)) is not None:
            given = (x for x in tensors_in(args) if len(x.shape) > 1)
            self.has_found |= any(
                not ops.all(masks.steps_other_than(value, x, [0, 1])) for x in given
            )
        return super().__call__(layer, args, kwargs)


def _is_searched(site: Site, padded: Spec, value: float) -> bool:
    def argument(spec: Spec) -> Any:
        array = np.full([size or _UNKNOWN_SIZE for size in spec.shape], float(value != 1))
        if spec is padded:
            array[:, -1] = value
        return ops.cast(array, spec.dtype) if spec.constant is None else spec.constant

    def run() -> Any:
        with masks_from(search.mask_of):
            op = Protection.variant(site.op, search, is_trial=True)
            return Call(Run(), site, {spec: argument(spec) for spec in site.specs}, False)(op=op)

    search, sandbox = _MaskingWatch(), Sandbox(site.op)
    sandbox.build(run)
    sandbox.run(run)
    return search.has_found
