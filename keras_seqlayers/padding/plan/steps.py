"""What a rule is given and what it returns.

A rule looks at a `Site`, one call of a layer or op, before anything runs. It returns a `Step`,
which says where time is in the results and how to compute them, or it raises a refusal.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Protocol, TypeVar

import keras
from keras import tree

from keras_seqlayers import internals
from keras_seqlayers.padding.errors import PaddingError, describe
from keras_seqlayers.padding.plan.run import Run
from keras_seqlayers.padding.plan.timelines import Layout, Timeline
from keras_seqlayers.types import Shape, Tensor

END_THE_MASK = (
    "If it should instead treat the padding as real steps of zeros, put `MaskZero(mask_value=None, "
    "keep_mask=False)` before it."
)


@dataclass(frozen=True, eq=False)
class Spec:
    """A tensor, as a rule sees it. One that is built into the graph has its `constant` value."""

    shape: Shape
    dtype: str
    layout: Layout
    constant: Any = None

    @classmethod
    def of(cls, tensor: Tensor, layout: Layout | None = None, constant: Any = None) -> "Spec":
        shape = tuple(size if type(size) is int else None for size in tensor.shape)
        dtype = keras.backend.standardize_dtype(tensor.dtype)
        return cls(shape, dtype, layout or Layout.plain(len(shape)), constant)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def having(self, layout: Layout) -> "Spec":
        return replace(self, layout=layout)


def is_tensor(leaf: Any) -> bool:
    """Symbolic ones and arrays too."""
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def tensors_in(structure: Any) -> list[Tensor]:
    return list(filter(is_tensor, tree.flatten(structure)))


def specs_in(structure: Any) -> list[Spec]:
    """Each once."""
    return list(dict.fromkeys(leaf for leaf in tree.flatten(structure) if isinstance(leaf, Spec)))


def substitute(structure: Any, values: Mapping[Spec, Any]) -> Any:
    if isinstance(structure, Spec):
        return values.get(structure, structure)
    if not isinstance(structure, list | tuple | dict):
        return structure
    return tree.map_structure(lambda leaf: substitute(leaf, values), structure)


class Planning(Protocol):
    """What a rule may ask of the `Planner`, which knows all rules."""

    tolerate: Callable[[str], None] | None
    outer_training_wins: bool
    is_unwrapped: bool
    alignments: list[Sequence[Timeline]]
    masking: list[Any]

    def plan(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: Any = None
    ) -> Any:
        """The `Plan` of another call."""

    def by_trial(self, site: "Site") -> "Step":
        """For a case that only a trial can settle."""

    def inside_graph(self) -> "Planning":
        """The planner for the nodes of a model."""


@dataclass
class Site:
    """A call, with a `Spec` for each tensor. A layer has only its first argument by position."""

    planner: Planning
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    known_outputs: list[keras.KerasTensor] | None = None

    @cached_property
    def specs(self) -> list[Spec]:
        return specs_in((self.args, self.kwargs))

    @property
    def x(self) -> Spec:
        """The first tensor."""
        return self.specs[0]

    @cached_property
    def outputs(self) -> list[keras.KerasTensor]:
        """The flat results, for their shapes."""
        if self.known_outputs is not None:
            return self.known_outputs
        return tree.flatten(self.structure)

    @cached_property
    def structure(self) -> Any:
        """The results as the call nests them."""
        symbolic = {spec: keras.KerasTensor(spec.shape, spec.dtype) for spec in self.specs}
        args, kwargs = substitute((self.args, self.kwargs), symbolic)
        if "training" not in getattr(self.op, "call_signature_parameters", ()):
            kwargs.pop("training", None)
        op = self.op
        if hasattr(op, "unprotected_call"):  # its `call` would ask for this very plan
            op = internals.variant(op, call=op.unprotected_call)
        return op.compute_output_spec(*args, **kwargs)

    @property
    def ranks(self) -> list[int]:
        return [0 if output is None else len(output.shape) for output in self.outputs]

    def axes(self, axis: int | Iterable[int] | None, rank: int | None = None) -> list[int]:
        """An `axis` argument as a list of non-negative axes of the first tensor."""
        rank = self.x.rank if rank is None else rank
        listed = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
        return [each % rank for each in listed]

    def refusal(self, reason: str, remedy: str = END_THE_MASK) -> PaddingError:
        return PaddingError(f"Padding would reach {describe(self.op)}: {reason}. {remedy}")


class Fill(Enum):
    """What a step needs at the padded steps of its arguments."""

    ANYTHING = auto()  # it copes even with NaN, and with a Keras mask
    FINITE = auto()
    ZEROS = auto()
    ONES = auto()  # it, or its gradient, is infinite at zero


class Needs(Enum):
    """What it takes for a call to give unpadded results, with each step left in its place."""

    NOTHING = auto()
    KERAS_MASK = auto()
    WRAPPER = auto()


@dataclass
class Call:
    """A site at run time."""

    run: Run
    site: Site
    values: dict[Spec, Tensor]
    training: bool | None

    @property
    def x(self) -> Tensor:
        return self.values[self.site.x]

    def __call__(self, x: Tensor = None, *, op: Any = None, **kwargs: Any) -> Any:
        """Makes the call, or one with another first tensor, another op or further arguments."""
        site, values = self.site, self.values if x is None else self.values | {self.site.x: x}
        args = [substitute(arg, values) for arg in site.args]
        kwargs = {key: substitute(value, values) for key, value in site.kwargs.items()} | kwargs
        if self.training is not None and isinstance(site.op, keras.Layer):
            kwargs["training"] = self.training
        return (site.op if op is None else op)(*args, **kwargs)

    def with_masks(self, x: Tensor = None, **masks: Any) -> Any:
        """The same, for a layer that is handed masks and must not pass them on."""
        return self(x, op=internals.without_masks(self.site.op), **masks)


@dataclass
class Step:
    """How to make a call.

    Attributes:
        gives: The layout of each flat result.
        run: Computes the results.
        takes: The layouts to move some of the arguments to first.
        visits: For a model's graph, a `Visit` with the plan of each node.
    """

    gives: Sequence[Layout]
    run: Callable[[Call], Any] = Call.__call__
    takes: Mapping[Spec, Layout] = field(default_factory=dict)
    fill: Fill = Fill.FINITE
    needs: Needs = Needs.WRAPPER
    visits: Sequence[Any] | None = None


def unchanged(site: Site, layout: Layout | None = None, fill: Fill = Fill.FINITE) -> Step:
    """The step of a call that treats each step by itself."""
    return Step([layout or Layout(site.x.layout.axes)], fill=fill, needs=Needs.NOTHING)


Rule = Callable[[Site], Step]
AnyRule = TypeVar("AnyRule", bound=Rule)

# By the name of a class of Keras's, since its ops' classes cannot be imported.
LAYER_RULES: dict[str, Rule] = {}
OP_RULES: dict[str, Rule] = {}


def rule(layers: str = "", ops: str = "") -> Callable[[AnyRule], AnyRule]:
    """Registers a rule for the layers and ops whose names these strings list."""

    def register(function: AnyRule) -> AnyRule:
        for table, names in (LAYER_RULES, layers), (OP_RULES, ops):
            for name in names.split():
                if table.setdefault(name, function) is not function:
                    raise ValueError(f"{name} has two rules: {table[name]} and {function}.")
        return function

    return register
