"""Numbers in a graph that stand for its number of steps, as in `minimum(lengths, 50)`."""

import math
from collections.abc import Collection

from keras_seqlayers.convert.sizing.places import FixedSizeError, Freed, HiddenSizeError
from keras_seqlayers.convert.sizing.stretch import Stretcher
from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.axes import Place
from keras_seqlayers.convert.symbolic.constants import constant, uniform
from keras_seqlayers.convert.symbolic.patterns import as_comparison, range_size
from keras_seqlayers.convert.symbolic.rules import copied, is_pointwise
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import Value, walk
from keras_seqlayers.runtime.kernels import REDUCTIONS

Steps = tuple[Dim, Dim]  # the file's number of them, and the model's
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
        steps = next((self.of[arg] for arg in value.args if arg in self.of), None)
        if steps and value.dtype != "bool" and _hands_on(value):
            self.of.setdefault(value, steps)

    def restated(self, value: Value, args: list[Freed], stretch: Stretcher) -> list[Freed]:
        """The arguments of an op, with the model's number of steps where the file has its own."""
        steps = next((self.of[arg] for arg in value.args if arg in self.of), None)
        if not (steps and is_pointwise(value)):
            return args
        return [
            new if old in self.varying else self._constant(value, old, steps, stretch)
            for old, new in zip(value.args, args, strict=True)
        ]

    def _constant(self, user: Value, given: Value, steps: Steps, stretch: Stretcher) -> Freed:
        old, new = steps
        if as_comparison(user) and given.rank and range_size(given) == old:
            place = Place(given.shape.index(old))
            return Freed(stretch(given, place, new), {place.axis: place})
        number = uniform(given)
        if not isinstance(number, int | float) or not isinstance(old, int):
            return Freed(given, {})
        is_bound = user.op == "minimum" or as_comparison(user)
        if is_bound and not given.is_float and number in (old, old - 1) and number > 1:
            bound = constant(new - (old - int(number)), given.dtype)
            return Freed(build.broadcast_to(bound, given.shape), {})
        lengths = {n - less for n, _ in self.of.values() if isinstance(n, int) for less in (0, 1)}
        forms = [form for n in lengths if n >= _LEAST_TELLING for form in (n, 1 / n)]
        scales = user.op in ("multiply", "divide") or not given.is_float
        is_length = scales and any(math.isclose(number, form, rel_tol=1e-6) for form in forms)
        if is_length or given.name in self.from_shapes:
            kind = FixedSizeError if given.name in self.from_shapes else HiddenSizeError
            raise kind(user, f"computes with {number:.6g}, which may come from that size")
        return Freed(given, {})


def _hands_on(value: Value) -> bool:
    return is_pointwise(value) or bool(copied(value)) or value.op in REDUCTIONS
