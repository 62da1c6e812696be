"""Finds each layer's weights in the file, and brings them into today's layout."""

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterator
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

_MISMATCH = (
    "If the file is damaged, or its weights are not this model's, get the right one. If the Keras "
    "that wrote it can load it, please report this."
)


@dataclass
class Taker:
    """What takes the weights of one layer of the file.

    Attributes:
        count: How many arrays the file has for it.
        convert: Makes values for `variables` of those.
    """

    entry: Entry
    variables: list[keras.Variable]
    count: int
    convert: Callable[[Arrays], Arrays]

    @classmethod
    def of(cls, entry: Entry, layer: keras.Layer, writer: Writer) -> "Taker":
        factor = keras1.gates_apart(entry.kind, entry.config) if writer.number < (2,) else 1
        convert = partial(_converted, entry, writer, factor > 1)
        return cls(entry, layer.weights, factor * len(layer.weights), convert)

    def take(self, stored: list[Stored]) -> None:
        arrays = self.convert([each.array for each in stored])
        for variable, array in zip(self.variables, arrays, strict=True):
            if array.shape != tuple(variable.shape):
                raise self.entry.refusal(
                    f"needs a {variable.name} of shape {tuple(variable.shape)}, and the file has "
                    f"one of shape {array.shape}",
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
        # With room for weights that a file lacks, such as the `start` and `end` of a CRF.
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

    def assign(self, model: Entry, unused: Collection[str]) -> None:
        """As in the file's own Keras, layers take the groups of weights by order, and not by name.

        Args:
            unused: The names of the layers that no output needs.
        """
        groups = [group for name, group in self.stored.items() if group and name not in unused]
        entries = [entry for entry in _saved_apart(model) if self._owners(entry)]
        if len(groups) != len(entries):
            raise GraphImportError(
                f"The model has {len(entries)} layers with weights, and the file has weights for "
                f"{len(groups)}. {_MISMATCH}"
            )
        for entry, group in zip(entries, groups, strict=True):
            with reading(f"The weights of {entry.name!r}"):
                owners = self._owners(entry)
                for owner, own in zip(owners, _shares(entry, owners, group), strict=True):
                    remaining = iter(own)
                    for taker in owner.takers:
                        taker.take([next(remaining) for _ in range(taker.count)])

    def _owners(self, entry: Entry, wrapper: str | None = None) -> list["_Owner"]:
        if entry in self.takers:
            owner = _Owner({entry.name, wrapper or entry.name}, self.takers[entry])
            return [owner] if owner.count else []
        wrapper = entry.name if entry.kind == "TimeDistributed" else None
        return [owner for part in entry.parts for owner in self._owners(part, wrapper)]


@dataclass
class _Owner:
    """A layer with weights. `Bidirectional` is one, with two takers."""

    names: set[str]  # under which its weights may have been made
    takers: list[Taker]

    @property
    def count(self) -> int:
        return sum(taker.count for taker in self.takers)


def _saved_apart(model: Entry) -> Iterator[Entry]:
    """The layers that have a group each. So do those of the models that an old `Merge` holds."""
    for entry in model.parts:
        for held in entry.parts if entry.kind == "Merge" else ():
            yield from _saved_apart(held) if held.is_model else [held]
        if entry.kind != "Merge":
            yield entry


def _shares(entry: Entry, owners: list[_Owner], group: list[Stored]) -> list[list[Stored]]:
    """Divides a group, which has the weights that trained and then the others.

    Not every release saved which those were, so the weights' names count first.
    """
    if (count := sum(owner.count for owner in owners)) != len(group):
        raise entry.refusal(f"has {count} weights, and the file has {len(group)}", _MISMATCH)
    if len(owners) == 1:
        return [group]
    for suffix in "", r"_\d+":  # TensorFlow numbers the scopes of a model that was made twice
        found = [_owner_by_name(each.name, owners, suffix) for each in group]
        shares = [[x for x, its in zip(group, found, strict=True) if its is o] for o in owners]
        if [len(share) for share in shares] == [owner.count for owner in owners]:
            return shares
    if entry.holds_frozen:
        raise entry.refusal(
            "has frozen layers, and the names of its weights do not show which layer each belongs "
            "to",
            "Load it in the Keras that wrote it, make all layers trainable, and save it again.",
        )
    fixed = [sum(not v.trainable for taker in o.takers for v in taker.variables) for o in owners]
    remaining = iter(group)
    trained = [
        [next(remaining) for _ in range(o.count - n)] for o, n in zip(owners, fixed, strict=True)
    ]
    return [
        own + [next(remaining) for _ in range(n)] for own, n in zip(trained, fixed, strict=True)
    ]


def _owner_by_name(path: str, owners: list[_Owner], suffix: str) -> _Owner | None:
    """Keras 2 has the layer's name as a scope. Keras 1 starts with it, or with a direction's."""

    def has(name: str) -> bool:
        return bool(re.search(rf"(^|/){re.escape(name)}{suffix}(/|_[a-zA-Z_]+(_\d+)?(:0)?$)", path))

    def names(owner: _Owner) -> set[str]:
        inner = (taker.entry.name for taker in owner.takers if len(owner.takers) > 1)
        return owner.names | {f"{way}_{name}" for name in inner for way in ("forward", "backward")}

    found = [owner for owner in owners if any(map(has, names(owner)))]
    return found[0] if len(found) == 1 else None
