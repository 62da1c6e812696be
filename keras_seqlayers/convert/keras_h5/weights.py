"""Finds each layer's weights in the file, and brings them into today's layout."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_seqlayers import internals
from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.keras_h5 import keras1
from keras_seqlayers.convert.keras_h5.entries import Entry
from keras_seqlayers.convert.keras_h5.hdf5 import Stored
from keras_seqlayers.convert.keras_h5.writer import Writer
from keras_seqlayers.convert.layered import reading

Arrays = list[np.ndarray]

_MISMATCH = "If the file is damaged, get a whole copy. Its weights must be those of this model."


@dataclass
class Taker:
    """What takes the weights of one layer of the file.

    Attributes:
        trainable: How many of them come first, as those do that the file's Keras trained.
        convert: Makes values for `variables` of them.
    """

    entry: Entry
    variables: list[keras.Variable]
    count: int
    trainable: int
    convert: Callable[[Arrays], Arrays] = list

    @classmethod
    def of(cls, entry: Entry, layer: keras.Layer, writer: Writer) -> "Taker":
        factor = keras1.gates_apart(entry.kind, entry.config) if writer.number < (2,) else 1
        variables = [*layer.trainable_weights, *layer.non_trainable_weights]
        counts = factor * len(variables), factor * len(layer.trainable_weights)
        return cls(entry, variables, *counts, partial(_converted, entry, writer, factor > 1))

    def take(self, stored: list[Stored]) -> None:
        arrays = self.convert([each.array for each in stored])
        for variable, array, (name, _) in zip(self.variables, arrays, stored, strict=False):
            # Of weights that have one shape, only their names can show a wrong order.
            is_swapped = "/moving_" in name and not variable.name.startswith("moving_")
            if array.shape != tuple(variable.shape) or is_swapped:
                raise self.entry.refusal(
                    f"needs a {variable.name} of shape {tuple(variable.shape)}, and the file has "
                    f"{name!r} of shape {array.shape}",
                    _MISMATCH,
                )
            variable.assign(array)


def _converted(entry: Entry, writer: Writer, is_apart: bool, arrays: Arrays) -> Arrays:
    if is_apart:
        return keras1.joined_gates(entry.kind, arrays)
    if entry.kind.startswith("CuDNN"):
        return _from_cudnn(arrays, 4 if entry.kind == "CuDNNLSTM" else 3)
    if "Conv" not in entry.kind or not arrays:
        return arrays
    if writer.number < (2,):
        arrays = [keras1.convolution_kernel(arrays[0], entry.config), *arrays[1:]]
    if writer.is_theano:  # which convolves, where the others correlate
        arrays = [np.flip(x, tuple(range(x.ndim - 2))).copy() for x in arrays]
    return arrays


def _from_cudnn(arrays: Arrays, gates: int) -> Arrays:
    """cuDNN reads each gate's block as a matrix of the transposed shape, and has two biases."""

    def turned(weight: np.ndarray) -> np.ndarray:
        return np.hstack([x.reshape(x.shape[::-1]).T for x in np.hsplit(weight, gates)])

    kernel, recurrent, bias = arrays
    biases = bias.reshape(2, -1)
    return [turned(kernel), turned(recurrent), biases.sum(axis=0) if gates == 4 else biases]


class Weights:
    """The file's weights, and the layers that will take them."""

    def __init__(self, stored: dict[str, list[Stored]]) -> None:
        self.stored = stored
        self.takers: dict[Entry, list[Taker]] = {}
        self._room = 2 * sum(each.array.size for group in stored.values() for each in group)

    @contextlib.contextmanager
    def building(self, entry: Entry, layer: keras.Layer) -> Iterator[None]:
        """Keeps a layer from making more weights than the file can fill, and from drawing them."""

        def add_weight(part: Any, *args: Any, **kwargs: Any) -> keras.Variable:
            shape = kwargs["shape"] if "shape" in kwargs else args[0] if args else ()
            self._room -= math.prod(shape or ())
            if self._room < 0:
                raise entry.refusal("declares more weights than the file holds", _MISMATCH)
            zeros = {"initializer": "zeros"} if "initializer" in kwargs else {}
            return type(part).add_weight(part, *args, **kwargs | zeros)

        parts = [] if layer.built else [layer, *internals.sublayers(layer)]
        for part in parts:
            internals.set_untracked(part, add_weight=partial(add_weight, part))
        try:
            yield
        finally:
            for part in parts:
                del vars(part)["add_weight"]

    def assign(self, model: Entry) -> None:
        left = dict(self.stored)
        self._assign_parts(model, left)
        if unused := [name for name, group in left.items() if group]:
            raise GraphImportError(f"The model has no layers for the weights {unused}. {_MISMATCH}")

    def _assign_parts(self, model: Entry, left: dict[str, list[Stored]]) -> None:
        for entry in model.parts:
            is_flattened = entry.kind == "Merge" or (entry.is_model and entry.name not in left)
            if is_flattened:  # as the first releases saved a Sequential model in another
                self._assign_parts(entry, left)
            else:
                with reading(f"The weights of {entry.name!r}"):
                    self._assign_group(entry, left.pop(entry.name, []))

    def _assign_group(self, entry: Entry, stored: list[Stored]) -> None:
        """A group has the trainable weights of all its layers, and then the others."""
        takers = self._takers_in(entry)
        if (count := sum(each.count for each in takers)) != len(stored):
            raise entry.refusal(f"has {count} weights, and the file has {len(stored)}", _MISMATCH)
        remaining = iter(stored)
        firsts = [[next(remaining) for _ in range(each.trainable)] for each in takers]
        for taker, first in zip(takers, firsts, strict=True):
            taker.take(first + [next(remaining) for _ in range(taker.count - taker.trainable)])

    def _takers_in(self, entry: Entry) -> list[Taker]:
        if entry in self.takers:
            return self.takers[entry]
        return [taker for part in entry.parts for taker in self._takers_in(part)]
