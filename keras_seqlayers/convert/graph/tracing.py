"""Where a tensor comes from, and its value if that is fixed. Shared by the passes."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.graph.tensors import numpy_dtype

LSTM_OPS = ("BlockLSTM", "BlockLSTMV2", "LSTMBlockCell")
CUDNN_OPS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
CANONICAL_OPS = ("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2")
VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")
WHILE_OPS = ("While", "StatelessWhile")
IF_OPS = ("If", "StatelessIf")
RECURRENT_OPS = (*LSTM_OPS, *CUDNN_OPS, *WHILE_OPS, "Exit")
# By the start of their names: the ops through which an input pipeline delivers a batch.
FEED_OPS = ("IteratorGetNext", "MultiDeviceIteratorGetNext", "QueueDequeue")
DECODER_OPS = ("CTCBeamSearchDecoder", "CTCGreedyDecoder")
FUSED_NORM_OPS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
ADD_OPS = ("Add", "AddV2")
DIVIDE_OPS = ("RealDiv", "Div")
CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")
# These hand on their first input after checking or printing it.
CHECKS = ("CheckNumerics", "CheckNumericsV2", "DebugIdentity", "DebugIdentityV2", "Print")
SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
SELECT_OPS = ("Select", "SelectV2")
# The ops by which a tensor enters a cond or a loop unchanged.
CARRIERS = ("Identity", "Enter", "Switch")
# The ops between a flag's placeholder and the predicate that it makes.
FLAG_OPS = (*CARRIERS, "Squeeze", "LogicalNot", "Cast")

_WRITE_OPS = re.compile(
    r"(Resource)?(Assign|Scatter(?!Nd$)|(Sparse)?Apply|CountUpTo|Strided.*Assign)"
)
_LARGEST_CONSTANT = 2**16
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(ADD_OPS, np.add),
    **dict.fromkeys(SELECT_OPS, np.where),
    **dict.fromkeys(["Identity", "Enter", "Cast"], np.asarray),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Pow": np.power,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "LogicalNot": np.logical_not,
    "Squeeze": np.squeeze,
    "Pack": lambda *values: np.stack(values),
    "StridedSlice": lambda vector, index: vector[index.item()],
}


def both_ways(node: Node) -> list[tuple[Ref, Ref]]:
    """The operands of a commutative op, in either order."""
    first, second = node.inputs
    return [(first, second), (second, first)]


def is_loop_merge(graph: Graph, node: Node) -> bool:
    return node.op == "Merge" and any(
        graph.nodes[r.node].op == "NextIteration" for r in node.inputs
    )


def downstream(
    followers: Mapping[str, list[Node]], names: Iterable[str], stop: Collection[str] = ()
) -> set[str]:
    """`names` and all that follows from them, short of the ops in `stop`."""
    found = set(names)
    stack = list(found)
    while stack:
        for node in followers.get(stack.pop(), ()):
            if node.name not in found and node.op not in stop:
                found.add(node.name)
                stack.append(node.name)
    return found


def from_data(graph: Graph) -> set[str]:
    """The nodes that depend on the values of an input, as against its shape or a setting."""
    nodes = graph.nodes.values()
    inputs = (n.name for n in nodes if n.op == "Placeholder" and n.attrs["shape"] != ())
    return downstream(graph.consumers(), inputs, SHAPE_OPS)


def is_scalar(placeholder: Node) -> bool:
    shape = placeholder.attrs["shape"]
    return shape == () or (shape is None and placeholder.dtypes == ["bool"])


def is_write(node: Node) -> bool:
    """Whether a node changes the variable that is its first input."""
    return bool(_WRITE_OPS.match(node.op) and node.inputs)


def used_by(graph: Graph, roots: Iterable[Ref]) -> set[Ref]:
    """The tensors that `roots` are computed from. A loop or cond may ignore some that it takes."""
    found, pending = set(), list(roots)
    while pending:
        if (ref := pending.pop()) in found:
            continue
        found.add(ref)
        node = graph.nodes[ref.node]
        if node.op not in WHILE_OPS + IF_OPS:
            pending += node.inputs
            continue
        is_loop = node.op in WHILE_OPS
        pending.append(node.inputs[ref.port if is_loop else 0])
        for function in node.functions():
            is_condition = function is node.attrs.get("cond")
            inner = used_by(function, [function.outputs[0 if is_condition else ref.port]])
            ports = (port for port, argument in enumerate(function.inputs) if argument in inner)
            pending += (Ref(node.name, p) if is_loop else node.inputs[p + 1] for p in ports)
    return found


def arguments(node: Node) -> Iterator[tuple[Graph, dict[Ref, Ref]]]:
    """Each function of a loop or cond, with the outer tensor that each fixed argument equals."""
    for function in node.functions():
        given = node.inputs if node.op in WHILE_OPS else node.inputs[1:]
        pairs = list(zip(function.inputs, given, strict=False))
        if node.op in WHILE_OPS:
            body = node.attrs["body"]
            carried = zip(pairs, body.inputs, body.outputs, strict=False)
            pairs = [pair for pair, before, after in carried if body.origin(after) == before]
        yield function, dict(pairs)


class Constants:
    """Works out scalars and vectors that do not depend on the model's inputs.

    `given` supplies values. With `branch`, every cond takes that side: 0 if false, 1 if true.
    """

    def __init__(
        self, graph: Graph, given: Mapping[Ref, Any] | None = None, branch: int | None = None
    ) -> None:
        self.graph, self.branch = graph, branch
        self.known = {ref: np.asarray(value) for ref, value in (given or {}).items()}
        self.unknown: set[Ref] = set()
        self.outermost = True

    def value(self, ref: Ref) -> np.ndarray | None:
        stack = [ref]
        while stack:
            if stack[-1] in self.known or stack[-1] in self.unknown:
                stack.pop()
                continue
            node = self.graph.nodes[stack[-1].node]
            operands = self._operands(node)
            if pending := [r for r in operands if r not in self.known and r not in self.unknown]:
                stack.extend(pending)
            elif (value := self._compute(node, operands)) is None:
                self.unknown.add(stack.pop())
            else:
                self.known[stack.pop()] = value
        return self.known.get(ref)

    def computes(self, ref: Ref) -> bool:
        """Whether a value would be known if its operands were."""
        return bool(self._operands(self.graph.nodes[ref.node]))

    def scalar(self, ref: Ref) -> float | None:
        value = self.value(ref)
        return None if value is None or value.ndim else float(value)

    def scopes(self) -> Iterator["Constants"]:
        """The constants of this graph, then those of each function within it."""
        yield self
        for node in list(self.graph.nodes.values()):
            for function, outer in arguments(node):
                values = {inner: self.value(ref) for inner, ref in outer.items()}
                given = {ref: value for ref, value in values.items() if value is not None}
                within = Constants(function, given)
                within.outermost = False
                yield from within.scopes()

    def _operands(self, node: Node) -> list[Ref]:
        if node.op == "Switch":
            return node.inputs[:1]
        if node.op == "StridedSlice":  # only `vector[index]`
            masks = [node.attrs[f"{kind}_mask"] for kind in ("shrink_axis", "ellipsis", "new_axis")]
            return node.inputs[:2] if masks == [1, 0, 0] and not node.attrs["begin_mask"] else []
        if node.op == "Merge" and self.branch is not None and not is_loop_merge(self.graph, node):
            return node.inputs[self.branch :][:1]
        return node.inputs if node.op in _FUNCTIONS else []

    def _compute(self, node: Node, operands: list[Ref]) -> np.ndarray | None:
        if node.op == "Const":
            value = node.attrs["value"]
            usable = value is not None and value.dtype != object and value.ndim < 2
            return value if usable and value.size <= _LARGEST_CONSTANT else None
        if not operands or any(ref in self.unknown for ref in operands):
            return None
        values = [self.known[ref] for ref in operands]
        if node.op == "Pack" and any(value.ndim for value in values):
            return None
        try:
            with np.errstate(all="ignore"):
                result = _FUNCTIONS.get(node.op, np.asarray)(*values)
                return np.asarray(result).astype(numpy_dtype(node.dtypes[0]))
        except (IndexError, TypeError, ValueError):  # operands that TensorFlow would refuse as well
            return None


def is_flag(constants: Constants, ref: Ref) -> bool:
    """Whether a predicate is a constant, or a placeholder that should be given one."""
    if constants.scalar(ref) is not None:
        return True
    source = constants.graph.producer(ref, FLAG_OPS)
    # Arguments of functions are placeholders too, but their values come from the caller.
    return source.op == "Placeholder" and not source.attrs["shape"] and constants.outermost
