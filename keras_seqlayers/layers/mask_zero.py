"""A layer that finds padding by its value."""

import math
from collections.abc import Sequence
from functools import reduce
from numbers import Integral, Real
from typing import Any

import keras
from keras import ops, tree
from keras.layers import Layer

from keras_seqlayers.layers.wrapper import Wrapper, resolve_format
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks.formats import AXES
from keras_seqlayers.padding.plan.given_masks import Narrowing, narrowing
from keras_seqlayers.padding.plan.plans import Plan, settled
from keras_seqlayers.padding.plan.run import Run
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Spec, Step, substitute
from keras_seqlayers.padding.plan.stock import stages
from keras_seqlayers.padding.plan.timelines import GIVEN, Layout
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Tensor


@register
class MaskZero(Wrapper):
    """Masks the steps whose values all equal `mask_value`, and keeps padding from `layer`.

    The mask is combined with an incoming one, and masked steps become zeros. Each row gets the
    result that `layer` gives for it without its padding, or the call raises a `PaddingError`.
    Outputs that are still sequences carry their masks on.

    Args:
        layer: Any layer or model that takes sequences, or None to return the masked input.
        mask_value: The padding value, compared in the input's own dtype. NaN matches NaN. By
            default a sequence that has a mask keeps it, and in any other zero is padding. None
            never looks at values. With several inputs, this may be a list or dict with a value
            for each.
        data_format: `"channels_last"`, `"channels_first"` or `"time_major"`. By default the
            wrapped layer's, else `"channels_last"`.
        time_axis: The axis of time, where no `data_format` has it, such as 3 for the width of
            channels-first images.
        keep_mask: False ends the mask here: what follows takes the zeros for real steps.

    Call arguments:
        inputs: A sequence of any rank: ids, feature vectors or video frames. Or a list or dict
            of inputs. Where `layer` combines their steps one to one, a step is padding only if
            it has the value in all of them.
        mask: (batch, time), or (time, batch) for `"time_major"`. It may have further axes. One
            for all inputs, or one for each.
        training: Passed to `layer`, as are `initial_state` and any other keyword arguments.

    Returns:
        The outputs of `layer`, or the input if there is none, with zeros at masked steps.

    Example:
        >>> x = np.array([[[-1.0], [-3.0], [0.0]]])
        >>> float(MaskZero(keras.layers.GlobalMaxPooling1D())(x)[0, 0])
        -1.0
    """

    def __init__(
        self,
        layer: Layer | None = None,
        mask_value: Any = "auto",
        *,
        data_format: str | None = None,
        time_axis: int | None = None,
        keep_mask: bool = True,
        **kwargs: Any,
    ) -> None:
        if time_axis is not None and (data_format or type(time_axis) is not int or time_axis < 1):
            raise ValueError(
                "`time_axis` must be a positive integer, and cannot be combined with "
                f"`data_format`. Received: time_axis={time_axis!r}, data_format={data_format!r}"
            )
        super().__init__(
            layer, "channels_last" if time_axis else resolve_format(layer, data_format), **kwargs
        )
        self.searches_masked = not (isinstance(mask_value, str) and mask_value == "auto")
        self.mask_value = (
            tree.map_structure(_checked_value, mask_value) if self.searches_masked else 0.0
        )
        self.time_axis = time_axis
        self.keep_mask = bool(keep_mask)
        self.return_state = getattr(layer, "return_state", False)
        self.return_sequences = all(
            getattr(x, "return_sequences", True) for x in stages(layer)[-1:]
        )

    def mask_axes(self, rank: int) -> list[int]:
        return [0, *range(self.time_axis, rank)] if self.time_axis else super().mask_axes(rank)

    @property
    def _axes(self) -> list[int]:
        """Of batch and time."""
        return [0, self.time_axis] if self.time_axis else list(AXES[self.data_format])

    def _values(self, inputs: Any) -> list[float | None]:
        """The padding value of each flat input."""
        flat = tree.flatten(inputs)
        if not tree.is_nested(self.mask_value):
            is_alone = len(flat) == 1
            return [self.mask_value if is_alone or self._is_sequence(x) else None for x in flat]
        if len(values := tree.flatten(self.mask_value)) != len(flat):
            raise ValueError(
                f"`mask_value` must be one value, or one for each of the {len(flat)} inputs. "
                f"Received: mask_value={self.mask_value!r}"
            )
        return values

    def _is_sequence(self, x: Any) -> bool:
        """Beside other inputs, (batch, n) floats are features, and (batch, 1) integers one id."""
        if len(x.shape) != 2:
            return len(x.shape) > max(self._axes)
        return (
            max(self._axes) == 1 and not keras.backend.is_float_dtype(x.dtype) and x.shape[1] != 1
        )

    def found_padding(self, inputs: Any, is_masked: bool) -> Tensor | None:
        value, first = self._values(inputs)[0], tree.flatten(inputs)[0]
        if value is None or (is_masked and not self.searches_masked):
            return None
        return masks.steps_other_than(value, first, self._axes)

    def padding_rule(self, site: Site) -> Step:
        specs = tree.flatten(site.args[0])
        values = {
            s: v for s, v in zip(specs, self._values(site.args[0]), strict=True) if v is not None
        }
        narrowings = {spec: narrowing(site, spec, self._axes) for spec in values}
        renamed = {spec: spec.having(narrowed.after) for spec, narrowed in narrowings.items()}
        inner, partners = self._plan_layer(site, renamed, narrowings)
        layouts = inner.gives if inner else [renamed.get(spec, spec).layout for spec in specs]

        def real_in(call: Call, spec: Spec) -> Tensor:
            own = spec.layout.timelines.get(self._axes[1])
            if own and not (self.searches_masked or own.is_unsearched):
                return call.run.mask(own.home)
            return masks.steps_other_than(values[spec], call.values[spec], self._axes)

        def run(call: Call) -> Any:
            run = call.run
            found = {spec: real_in(call, spec) for spec in values}
            for spec, narrowed in narrowings.items():
                narrowed.apply(
                    run, reduce(ops.logical_or, (found[other] for other in partners[spec]))
                )
                tensor, is_zero = call.values[spec], values[spec] == 0 and len(partners[spec]) == 1
                if is_zero and (
                    not spec.layout.timelines or run.is_zeroed(tensor, narrowed.before)
                ):
                    run.note_zeroed(tensor, narrowed.after)
                    run.borrowed[id(tensor)] = tensor
                else:
                    run.suspect[id(tensor)] = tensor
            if timeline := renamed.get(site.x, site.x).layout.timelines.get(self._axes[1]):
                run.note_mask(run.mask(timeline))
            given = {renamed.get(spec, spec): tensor for spec, tensor in call.values.items()}
            outputs = (
                inner(run, given, call.training) if inner else substitute(site.args[0], call.values)
            )
            return outputs if self.keep_mask else _zeroed(run, outputs, layouts)

        gives = layouts if self.keep_mask else [x.at(dict.fromkeys(x.timelines)) for x in layouts]
        takes = {spec: narrowed.before for spec, narrowed in narrowings.items()}
        return Step(gives, run, takes, Fill.ANYTHING, Needs.KERAS_MASK)

    def _plan_layer(
        self, site: Site, renamed: dict[Spec, Spec], narrowings: dict[Spec, Narrowing]
    ) -> tuple[Plan | None, dict[Spec, list[Spec]]]:
        """The layer's plan, and for each input those whose steps it lines up with that one's."""
        partners = {spec: [spec] for spec in renamed}
        if self.layer is None:
            self.check_no_arguments(site.kwargs)
            return None, partners
        planner, earlier = site.planner, len(site.planner.alignments)
        plan = planner.plan(self.layer, *substitute((site.args, site.kwargs), renamed))
        own = {spec: narrowings[spec].after.timelines[self._axes[1]] for spec in renamed}
        for alignment in (each for each in planner.alignments[earlier:] if each[0].grid is GIVEN):
            met = [
                spec for spec in own if any(own[spec] in timeline.sources for timeline in alignment)
            ]
            group = list(dict.fromkeys(other for spec in met for other in partners[spec]))
            partners |= dict.fromkeys(group, group)
        return plan, partners

    def get_config(self) -> dict[str, Any]:
        # JSON has no NaN or infinity.
        values = tree.map_structure(
            lambda v: v if v is None or math.isfinite(v) else str(v), self.mask_value
        )
        config = {**super().get_config(), "mask_value": values if self.searches_masked else "auto"}
        if self.time_axis:
            config |= {"data_format": None, "time_axis": self.time_axis}
        return config if self.keep_mask else config | {"keep_mask": False}

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        values = tree.map_structure(
            lambda v: float(v) if isinstance(v, str) and v != "auto" else v, config["mask_value"]
        )
        return {**super().arguments_from_config(config), "mask_value": values}


def _checked_value(value: Any) -> float | None:
    if value is not None and not isinstance(value, Real):
        raise ValueError(f"`mask_value` must be a number or None. Received: mask_value={value!r}")
    return value if value is None else int(value) if isinstance(value, Integral) else float(value)


def _zeroed(run: Run, outputs: Any, layouts: Sequence[Layout]) -> Any:
    pairs = zip(tree.flatten(settled(run, outputs, layouts)), layouts, strict=True)
    return tree.pack_sequence_as(
        outputs, [y if y is None else ops.copy(run.fill(y, x.home)) for y, x in pairs]
    )
