"""Gives another size to an axis that does not come from the inputs: a zero state, a range, a tile.

One constant may serve as the rows here and as the steps there, so each use stretches its own.
"""

import numpy as np

from keras_seqlayers.convert.sizing.freed_axes import FixedSizeError, is_whole, spread, with_shape
from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.axes import Place, reshaped
from keras_seqlayers.convert.symbolic.constants import uniform
from keras_seqlayers.convert.symbolic.following import origins
from keras_seqlayers.convert.symbolic.shapes import with_size
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.traits import TRAITS
from keras_seqlayers.convert.symbolic.values import Value, give_name


class Stretcher:
    """Stretches values along the steps or, if not `are_steps`, along the rows.

    Attributes:
        states: The places that each loop's state has been asked for, by its scope and index.
        met: Each value that a stretched one was combined with, and that axis's old and new size.
    """

    def __init__(self, are_steps: bool) -> None:
        self.are_steps = are_steps
        self.states: dict[tuple[str, int], dict[Place, Dim]] = {}
        self.met: dict[Value, tuple[Dim, Dim]] = {}
        self._done: dict[tuple[Value, Place, Dim], Value] = {}

    def __call__(self, value: Value, place: Place, size: Dim) -> Value:
        """`value`, with `size` for the whole of the place's axis."""
        if value.shape[place.axis] == size:
            return value
        if (key := (value, place, size)) not in self._done:
            self._done[key] = give_name(self._stretched(value, place, size), value.name)
        return self._done[key]

    def _stretched(self, value: Value, place: Place, size: Dim) -> Value:
        axis = place.axis
        shape = with_size(value.shape, axis, size)
        if value.op == "state":
            self.states.setdefault((value["scope"], value["index"]), {})[place] = size
            return with_shape(value, [self(value.args[0], place, size)], shape)
        if (number := uniform(value)) is not None and not value.scopes:
            return build.full(shape, number, value.dtype)
        if value.shape[axis] == place.outer * place.inner:  # one row, which serves for all
            apart = (*value.shape[:axis], place.outer, 1, place.inner, *value.shape[axis + 1 :])
            count = size // value.shape[axis]
            rows = build.broadcast_to(
                build.reshape(value, apart), with_size(apart, axis + 1, count)
            )
            return build.reshape(rows, shape)
        if value.op in ("constant", "weight"):
            return self._stored(value, place, shape)
        if value.op == "arange" and self.are_steps and is_whole(place):
            return build.arange(size)
        if value.op == "reshape":
            (x,) = value.args
            if not isinstance(source := reshaped(value.shape, x.shape, place), Place):
                raise FixedSizeError(value, "splits that axis")
            count = size // (place.outer * place.inner)
            return build.reshape(self(x, source, spread(source, count)), shape)
        return self._through(value, place, shape)

    def _stored(self, value: Value, place: Place, shape: tuple[Dim, ...]) -> Value:
        data, axis = value.data, place.axis
        is_learnt = self.are_steps and value.params.get("trainable")
        if not is_learnt and np.all(data == data.take([0], axis)):
            return build.broadcast_to(build.cut(value, axis, 0, 1), shape)
        line = [-1 if other == axis else 1 for other in range(value.rank)]
        counts_up = np.all(data == np.arange(data.shape[axis]).reshape(line))
        if not (self.are_steps and counts_up and is_whole(place)):
            raise FixedSizeError(
                value, f"holds different values for each of its {data.shape[axis]} positions"
            )
        steps = build.cast(build.arange(shape[axis]), value.dtype)
        return build.broadcast_to(build.reshape(steps, with_size(line, axis, shape[axis])), shape)

    def _through(self, value: Value, place: Place, shape: tuple[Dim, ...]) -> Value:
        """Stretches the arguments that the axis comes from."""
        old, size, args = value.shape[place.axis], shape[place.axis], list(value.args)
        if value.op in ("input", "item"):
            raise FixedSizeError(value, f"keeps the size {old} on its axis {place.axis}")
        for index, arg in enumerate(value.args):
            for axis in origins(value, index, place.axis):
                args[index] = self(arg, place._replace(axis=axis), size)
            if args[index] is arg and is_whole(place):
                self.met[arg] = old, size
        if value.op == "broadcast_to":
            return build.broadcast_to(args[0], shape)
        if value.op == "tile" and args[0].shape[place.axis] == 1:
            return build.make("tile", *args, repeats=with_size(value["repeats"], place.axis, size))
        if args == list(value.args):
            raise FixedSizeError(value, f"makes an axis of size {old}")
        return (
            build.rebuild(value, args) if TRAITS[value.op].shape else with_shape(value, args, shape)
        )
