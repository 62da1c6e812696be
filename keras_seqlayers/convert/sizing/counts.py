"""Numbers in a graph that stand for its number of steps, as in `minimum(lengths, 50)`."""

import math
from collections.abc import Callable, Collection

from keras_seqlayers.convert.sizing.freed_axes import FixedSizeError, Freed
from keras_seqlayers.convert.sizing.stretch import Stretcher
from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.axes import Place
from keras_seqlayers.convert.symbolic.constants import constant, uniform
from keras_seqlayers.convert.symbolic.patterns import as_comparison, range_size
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.traits import SCALINGS, copied, is_pointwise
from keras_seqlayers.convert.symbolic.values import Value, walk
from keras_seqlayers.runtime.kernels import REDUCTIONS

Steps = tuple[Dim, Dim]  # the file's number of them, and the model's
_ON_UNIFORM: dict[str, Callable[[list[float]], float]] = {
    "add": sum,
    "multiply": math.prod,
    **dict.fromkeys(["minimum", "min"], min),
    **dict.fromkeys(["maximum", "max", "cast", "reshape"], max),
}
_LEAST_TELLING = 4  # a smaller number is too common to be taken for a length


class Counts:
    """The values that count steps or add them up, and the constants that these meet.

    Args:
        order: All values, each after its arguments.
        from_shapes: The nodes that the file computes from the shape of a tensor.
    """

    def __init__(self, order: list[Value], from_shapes: Collection[str]) -> None:
        self.from_shapes = from_shapes
        self.of: dict[Value, Steps] = {}
        self.varying: set[Value] = set()
        for value in order:
            if value.op in ("input", "counter") or not self.varying.isdisjoint(value.args):
                self.varying.add(value)

    def mark(self, lengths: Value, steps: Steps) -> None:
        """Notes lengths, and the whole numbers that they are computed from."""

        def earlier(value: Value) -> list[Value]:
            return [x for x in value.args if "int" in x.dtype] if _hands_on(value) else []

        for value in walk([lengths], earlier):
            if value in self.varying:
                self.of.setdefault(value, steps)

    def follow(self, value: Value) -> None:
        steps = self._among_arguments(value)
        if steps and value.dtype != "bool" and _hands_on(value):
            self.of.setdefault(value, steps)

    def restated(self, value: Value, args: list[Freed], stretch: Stretcher) -> list[Freed]:
        """The arguments of an op, with the model's number of steps where the file has its own."""
        steps = self._among_arguments(value)
        if not (steps and is_pointwise(value)):
            return args
        return [
            new if old in self.varying else self._constant(value, old, steps, stretch)
            for old, new in zip(value.args, args, strict=True)
        ]

    def _among_arguments(self, value: Value) -> Steps | None:
        return next((self.of[arg] for arg in value.args if arg in self.of), None)

    def _constant(self, user: Value, given: Value, steps: Steps, stretch: Stretcher) -> Freed:
        old, new = steps
        if as_comparison(user) and given.rank and range_size(given) == old:
            place = Place(given.shape.index(old))
            return Freed(stretch(given, place, new), {place.axis: place})
        number = always(given)
        if number is None or not isinstance(old, int):
            return Freed(given, {})
        is_bound = user.op == "minimum" or as_comparison(user)
        if is_bound and not given.is_float and number in (old, old - 1) and number > 1:
            bound = constant(new - (old - int(number)), given.dtype)
            return Freed(build.broadcast_to(bound, given.shape), {})
        self.refuse_length(user, given, {n for n, _ in self.of.values() if isinstance(n, int)})
        return Freed(given, {})

    def refuse_length(self, user: Value, given: Value, lengths: Collection[int]) -> None:
        """Raises if an op computes with a constant that may be made from one of these lengths."""
        if given in self.varying or not (number := always(given)):
            return
        scales = user.op in SCALINGS or not given.is_float
        if (scales and stands_for(number, lengths)) or given.name in self.from_shapes:
            raise FixedSizeError(user, f"computes with {number:.6g}, which may come from that size")


def stands_for(number: float, lengths: Collection[int]) -> bool:
    """Whether a number is one of the forms in which a length enters a mean or a variance."""
    telling: list[float] = [
        n for length in lengths for n in (length, length - 1) if n >= _LEAST_TELLING
    ]
    roots = [root for n in telling if (root := n**0.5) % 1 or root >= _LEAST_TELLING]
    forms = [form for n in telling + roots for form in (n, 1 / n)]
    return any(math.isclose(number, form, rel_tol=1e-6) for form in forms)


def always(value: Value) -> float | None:
    """The number that every element is, also where a graph computes it, as in `ones * steps`."""
    if value.op not in _ON_UNIFORM:
        number = uniform(value)
        return number if isinstance(number, int | float) else None
    numbers = [number for number in map(always, value.args) if number is not None]
    return _ON_UNIFORM[value.op](numbers) if len(numbers) == len(value.args) else None


def _hands_on(value: Value) -> bool:
    return is_pointwise(value) or bool(copied(value)) or value.op in REDUCTIONS
