"""Protects the layers that subclassed code calls, though its own ops between them drop all masks.

Two runs at different sizes show which axis of each argument is whose. The trial then confirms it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from keras import backend, ops, tree

from keras_seqlayers import internals
from keras_seqlayers.padding.custom.samples import Signature
from keras_seqlayers.padding.custom.sandbox import without_noise
from keras_seqlayers.padding.masks.real_steps import masks_from
from keras_seqlayers.padding.plan.plans import Plan, settled
from keras_seqlayers.padding.plan.run import Run
from keras_seqlayers.padding.plan.steps import Site, Spec, is_tensor, tensors_in
from keras_seqlayers.padding.plan.timelines import Axis, Layout, RowAxis
from keras_seqlayers.types import Tensor

Shapes = list[tuple[int, ...]]
# For each tensor that goes into a call, and each that comes out: the signature of every axis.
Signatures = tuple[list[list[Signature]], list[list[Signature]]]
_MASK_OF = 0  # stands for `mask_of` among the ids of the layers


class Watch:
    """Lets each inner call through as Keras would make it, and notes its shapes.

    Args:
        is_masked: Whether the rows stand for masked ones, in which `MaskZero` seeks no zeros.
    """

    def __init__(self, is_masked: bool = False) -> None:
        self.is_masked = is_masked
        self.calls: dict[int, list[tuple[Shapes, Shapes]]] = defaultdict(list)
        self.reads_masks = False

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_quiet = layer.supports_masking or not layer.built
        op = layer if is_quiet else internals.without_masks(layer)
        given = without_noise(layer, kwargs)
        may_search = not getattr(layer, "searches_masked", True) and args and is_tensor(args[0])
        if self.is_masked and may_search:
            grid = [args[0].shape[axis] for axis in layer.mask_axes(len(args[0].shape))[:2]]
            given = {"mask": ops.ones(grid, "bool")} | given
        with masks_from(self._all_real):
            outputs = op(*args, **given)
        self.calls[id(layer)].append((_shapes((args, kwargs)), _shapes(outputs)))
        return outputs

    def mask_of(self, tensor: Tensor) -> Tensor | None:
        self.calls[_MASK_OF].append((_shapes(tensor), []))
        return self._all_real(tensor)

    def _all_real(self, tensor: Tensor) -> Tensor | None:
        self.reads_masks = True
        return all_real(tensor)


def all_real(tensor: Tensor) -> Tensor | None:
    """The mask of what looks like a sequence, in a run that has no padding."""
    is_sequence = len(tensor.shape) > 1 + backend.is_float_dtype(tensor.dtype)
    return ops.ones(ops.shape(tensor)[:2], "bool") if is_sequence else None


def _shapes(structure: Any) -> Shapes:
    return [tuple(tensor.shape) for tensor in tensors_in(structure)]


def paired(first: Shapes, second: Shapes) -> list[list[Signature]]:
    return [list(zip(a, b, strict=False)) for a, b in zip(first, second, strict=False)]


class Schedule:
    """The inner calls of one custom layer, and the plans that have been made for them."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.signatures: dict[tuple[bool, int], list[Signatures]] = {}
        self.plans: dict[Any, tuple[Plan, list[Spec]]] = {}

    def learn(self, training: bool, first: Watch, second: Watch) -> None:
        for key, calls in first.calls.items():
            # A layer that is called once for each step has more calls in the longer run.
            pairs = list(zip(calls, second.calls[key], strict=False))
            pairs = pairs if len(calls) == len(second.calls[key]) else pairs[:1]
            self.signatures[training, key] = [
                (paired(a[0], b[0]), paired(a[1], b[1])) for a, b in pairs
            ]


class Scope:
    """One protected run of a custom layer. Between inner calls, steps are in their places.

    Args:
        role_of: What an axis of the inputs is, given its signature and its position.
    """

    def __init__(
        self,
        schedule: Schedule,
        run: Run,
        training: bool | None,
        role_of: Callable[[Signature, int], Axis],
        is_trial: bool,
    ) -> None:
        self.schedule, self.run, self.training = schedule, run, training
        self.role_of, self.is_trial = role_of, is_trial
        self.known: dict[int, tuple[Tensor, Layout]] = {}
        self.latest: dict[Signature, Axis] = {}
        self.counts: Counter[int] = Counter()

    def layout(self, tensor: Tensor, signatures: Sequence[Signature]) -> Layout:
        if id(tensor) in self.known:
            return self.known[id(tensor)][1]
        axes = [
            self.latest.get(sizes) or self.role_of(sizes, i) for i, sizes in enumerate(signatures)
        ]
        rows = sum(isinstance(axis, RowAxis) for axis in axes)
        if rows != 1 or len(axes) != len(tensor.shape):
            return Layout.plain(len(tensor.shape))
        self.run.suspect[id(tensor)] = tensor
        return Layout(tuple(axes))

    def _next_call(self, key: int) -> tuple[int, Signatures]:
        """Which call of a layer this is, or -1 past those that were watched, and its signatures."""
        calls = self.schedule.signatures.get((bool(self.training), key), [])
        turn = self.counts[key] if self.counts[key] < len(calls) else -1
        self.counts[key] += 1
        return turn, calls[turn] if calls else ([], [])

    def mask_of(self, tensor: Tensor) -> Tensor | None:
        takes, _ = self._next_call(_MASK_OF)[1]
        layout = self.layout(tensor, takes[0] if takes else [])
        return self.run.keras_mask(layout) if layout.timelines else None

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with masks_from(None):
            return self._call(
                layer, args, without_noise(layer, kwargs) if self.is_trial else kwargs
            )

    def _call(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors, (turn, (takes, gives)) = tensors_in((args, kwargs)), self._next_call(id(layer))
        if len(takes) != len(tensors) or not tensors:
            return layer(*args, **kwargs)
        layouts = {id(x): self.layout(x, sizes) for x, sizes in zip(tensors, takes, strict=True)}
        order = list(layouts)
        described = tree.map_structure(
            lambda x: order.index(id(x)) if is_tensor(x) else repr(x), (args, kwargs)
        )
        key = (id(layer), turn, repr(described), *layouts.values())
        if key not in self.schedule.plans:
            specs = {id(x): Spec.of(x, layouts[id(x)]) for x in tensors}
            arguments = tree.map_structure(lambda x: specs.get(id(x), x), (args, kwargs))
            plan = self.schedule.site.planner.plan(layer, *arguments)
            self.schedule.plans[key] = plan, list(specs.values())
        plan, inputs = self.schedule.plans[key]
        values = dict(zip(inputs, {id(x): x for x in tensors}.values(), strict=True))
        outputs = settled(self.run, plan(self.run, values, self.training), plan.gives)
        results = [
            pair
            for pair in zip(tree.flatten(outputs), plan.gives, strict=True)
            if is_tensor(pair[0])
        ]
        for (output, layout), signatures in zip(results, gives, strict=False):
            if layout.is_padded:
                self.known[id(output)] = output, layout.home
            for axis, timeline in layout.home.timelines.items():
                if signatures[axis][0] != signatures[axis][1]:
                    self.latest[signatures[axis]] = timeline
        return outputs
