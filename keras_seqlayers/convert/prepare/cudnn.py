"""Gives cuDNN's ops their parameters from the canonical tensors in the checkpoint.

The layout of the variable that holds them is cuDNN's secret, so its saver stores a kernel and a
bias for each LSTM, and has nodes that convert those back. These nodes take the variable's place.
"""

from keras_seqlayers.convert.graph.ledger import Give, Ledger, Restore, Substitute
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, const_node, identity_node
from keras_seqlayers.convert.graph.tracing import CUDNN_OPS, VARIABLE_OPS
from keras_seqlayers.convert.readers.variables import StoredVariables

_CHECKED = (
    "Runs cuDNN's LSTMs as BlockLSTM layers, which the check compares with TensorFlow's BlockLSTMV2"
)
_CANONICAL = "Takes cuDNN's parameters from the canonical tensors in the checkpoint"


def restore_canonical(graph: Graph, stored: StoredVariables, ledger: Ledger) -> None:
    """Call it before variables are frozen."""
    needed = graph.upstream(graph.outputs) if stored.conversions else []
    for node in needed:
        if node.op in VARIABLE_OPS and node.name in stored.conversions:
            _convert(graph, node, stored, ledger)


def _convert(graph: Graph, variable: Node, stored: StoredVariables, ledger: Ledger) -> None:
    params = stored.conversions[variable.name]
    converting = graph.upstream([params])
    edits: list[Give | Restore] = [Restore(*map(graph.in_file, (Ref(variable.name), params)))]
    moved = {}
    for ref in dict.fromkeys(ref for node in converting for ref in node.inputs):
        if found := stored.restored(ref):
            key, value = found
            trainable = stored.is_trainable(variable) is not False
            moved[ref] = graph.add(const_node(key, value, trainable))
            edits.append(Give(graph.in_file(ref), value))
    for node in converting:
        node.inputs = [moved.get(ref, ref) for ref in node.inputs]
    graph.nodes[variable.name] = identity_node(variable.name, params, graph.dtype(params))
    ledger.note("cudnn", _CANONICAL, [variable.name], *edits)


def list_stacks(graph: Graph, ledger: Ledger) -> None:
    """Lists the cuDNN ops that are left, which no CPU can run."""
    for scope in graph.scopes():
        for node in scope.nodes.values():
            if node.op not in CUDNN_OPS:
                continue
            ledger.note("cudnn", _CHECKED, [node.name], Substitute(scope.in_file(Ref(node.name))))
            if (rate := node.attrs["dropout"]) and node.attrs["is_training"]:
                off = f"Dropout with a rate of {rate:.3g} between layers is off, except in training"
                ledger.note("dropout", off, [node.name])
