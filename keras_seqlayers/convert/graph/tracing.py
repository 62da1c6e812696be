"""Families of ops, and where a tensor comes from. Shared by the passes."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref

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
