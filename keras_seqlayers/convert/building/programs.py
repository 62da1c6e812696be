"""Writes a group of values down as the program of a `GraphOps` layer."""

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.recurrence import scan_parts
from keras_seqlayers.convert.symbolic.sizes import Atom, Dim, Size
from keras_seqlayers.convert.symbolic.values import Value, item, walk, within
from keras_seqlayers.runtime.program import Program

_MAX_INLINE_ELEMENTS = 64  # a larger constant goes with the weights, not into the config


def is_stored(value: Value) -> bool:
    """Whether a value is kept in a variable."""
    if value.op == "weight":
        return bool(value["trainable"]) or value.data.size > _MAX_INLINE_ELEMENTS
    is_numbers = value.op == "constant" and value.data.dtype != object
    return is_numbers and value.data.size > _MAX_INLINE_ELEMENTS


@dataclass
class _Block:
    """The steps of a program or of a block within one, and all that they can refer to."""

    scopes: frozenset[str] = frozenset()
    names: ChainMap[Value, str] = field(default_factory=ChainMap)
    axes: ChainMap[Dim, list[Any]] = field(default_factory=ChainMap)
    steps: list[dict[str, Any]] = field(default_factory=list)

    def define(self, value: Value, name: str) -> str:
        self.names[value] = name
        for axis, size in enumerate(value.shape):
            self.axes.setdefault(size, ["axis", name, axis])
        return name

    def nested(self, scope: str) -> "_Block":
        return _Block(self.scopes | {scope}, self.names.new_child(), self.axes.new_child())


class ProgramWriter:
    """Writes the steps that compute `members`.

    Args:
        is_given: Whether another layer supplies a value.
        model_inputs: Where a size comes from that no tensor at hand has.
    """

    def __init__(
        self, members: list[Value], is_given: Callable[[Value], bool], model_inputs: Sequence[Value]
    ) -> None:
        self.inputs: list[Value] = []
        self.stored: list[Value] = []
        self._model_inputs, self._top, self._count = model_inputs, _Block(), itertools.count()
        for value in walk(members, lambda value: () if is_given(value) else value.args):
            if is_given(value):
                self._take(value)
            elif is_stored(value):
                self._top.define(value, f"w{len(self.stored)}")
                self.stored.append(value)
        self._write(self._top, members)
        if not self.inputs:  # Keras connects a layer to a model through its inputs
            self._take(model_inputs[0])

    def program(self, outputs: Sequence[Value]) -> Program:
        names = self._top.names
        inputs, results = ([names[value] for value in values] for values in (self.inputs, outputs))
        return {"inputs": inputs, "steps": self._top.steps, "outputs": results}

    def _take(self, value: Value) -> None:
        self._top.define(value, f"x{len(self.inputs)}")
        self.inputs.append(value)

    def _define(self, block: _Block, values: Iterable[Value]) -> list[str]:
        return [block.define(value, f"v{next(self._count)}") for value in values]

    def _write(self, block: _Block, results: Sequence[Value]) -> list[str]:
        """Adds the steps that the results need, but for those that belong to a scope within."""
        for value in walk(results, lambda value: () if value in block.names else value.args):
            if value in block.names or not value.scopes <= block.scopes:
                continue
            if value.op == "gate":
                block.names[value] = block.names[value.args[0]]
            elif value.op == "scan":
                self._scan(block, value)
            elif value.op == "cond":
                self._cond(block, value)
            elif value.op in ("constant", "weight"):
                params = {
                    "values": value.data.ravel().tolist(),
                    "shape": value.shape,
                    "dtype": value.dtype,
                }
                self._step(block, "constant", [], params, [value])
            else:
                self._step(block, value.op, value.args, value.params, [value])
        return [block.names[value] for value in results]

    def _step(
        self,
        block: _Block,
        op: str,
        args: Sequence[Value],
        params: dict[str, Any],
        results: Sequence[Value],
        **more: Any,
    ) -> None:
        encoded = {key: self._encode(block, value) for key, value in params.items()}
        inputs = [block.names[arg] for arg in args]
        step = {"op": op, "inputs": inputs, "outputs": self._define(block, results)}
        block.steps.append(step | {"params": encoded} | more)

    def _block(
        self, outer: _Block, scope: str, inputs: Sequence[Value], results: Sequence[Value]
    ) -> Program:
        block = outer.nested(scope)
        names = self._define(block, inputs)
        return {"inputs": names, "outputs": self._write(block, results), "steps": block.steps}

    def _cond(self, block: _Block, cond: Value) -> None:
        branches = zip(cond["binds"], cond.args, strict=True)
        blocks = [self._block(block, scope, [], [result]) for scope, result in branches]
        self._step(block, "cond", [], {"condition": cond["condition"]}, [cond], blocks=blocks)

    def _scan(self, block: _Block, scan: Value) -> None:
        (scope,), length = scan["binds"], scan["length"]
        states, updates, outputs = scan_parts(scan)
        own = [value for value in within(scope, scan.args) if value.params.get("scope") == scope]
        elements = [value for value in own if value.op == "element"]
        inputs = [Value("counter", dtype="int32", params={"scope": scope}), *states, *elements]
        body = self._block(block, scope, inputs, [*updates, *outputs])
        shapes = [state.shape for state in states] + [(length, *output.shape) for output in outputs]
        results = [item(scan, index, shape, "") for index, shape in enumerate(shapes)]
        specs = [(output.shape, output.dtype) for output in outputs]
        params = {"length": length, "states": len(states), "outputs": specs}
        operands = [value.args[0] for value in (*states, *elements)]
        self._step(block, "scan", operands, params, results, blocks=[body])
        block.names[scan] = ""

    def _encode(self, block: _Block, param: Any) -> Any:
        if isinstance(param, tuple | list):
            return [self._encode(block, element) for element in param]
        return {"size": self._size(block, param)} if isinstance(param, Size) else param

    def _size(self, block: _Block, size: Dim) -> Any:
        if isinstance(size, int):
            return size
        if size in block.axes:
            return block.axes[size]
        if atom := sizes.as_atom(size):
            return self._atom(block, atom)
        terms = [
            _chain(
                "multiply",
                [self._size(block, Size({(a,): 1})) for a in atoms]
                + [factor] * (factor != 1 or not atoms),
            )
            for atoms, factor in size.terms.items()
        ]
        return _chain("add", terms)

    def _atom(self, block: _Block, atom: Atom) -> Any:
        if atom.kind != "symbol":
            return [atom.kind, *(self._size(block, operand) for operand in atom.operands)]
        symbol = sizes.symbol(*atom.operands)
        self._take(next(x for x in self._model_inputs if symbol in x.shape))
        return block.axes[symbol]


def _chain(operator: str, operands: list[Any]) -> Any:
    return functools.reduce(lambda left, right: [operator, left, right], operands)
