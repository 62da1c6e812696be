"""Runs a graph in TensorFlow itself. Only the ops of `PURE_OPS` ever reach the session."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.encode import Encoded
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, const_node
from keras_seqlayers.convert.graph.pure_ops import PURE_OPS

_TIMEOUT_MS = 600_000
_UNSET_PORTS = (0, 2, 3, 4, 5)  # of a BlockLSTM, past `seq_len_max`


class RejectedInputError(GraphImportError):
    """TensorFlow itself does not run the graph on these inputs."""


class Reference:
    """What TensorFlow computes, on the CPU and with no graph optimisation."""

    def __init__(self, graph: Graph) -> None:
        graph = graph.copy()
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.cleared = _clear_unset_steps(graph)
        self.encoded = Encoded(graph, PURE_OPS)
        try:
            self.loaded = self.encoded.load()
        except (ValueError, tf.errors.OpError) as error:
            problem = self.encoded.explain(error)
            raise GraphImportError(f"TensorFlow itself refuses the graph: {problem}") from None

    def run(self, arrays: Sequence[np.ndarray], fetches: Sequence[Ref] = ()) -> list[np.ndarray]:
        """The values of `fetches`, by default the graph's outputs."""
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        config.operation_timeout_in_ms = _TIMEOUT_MS
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
        feeds = dict(zip(map(self.encoded.tensor, self.inputs), arrays, strict=True))
        names = [self.encoded.tensor(self.cleared.get(ref, ref)) for ref in fetches or self.outputs]
        try:
            with tf.compat.v1.Session(graph=self.loaded, config=config) as session:
                results = session.run(names, feeds | self.encoded.feeds)
        except (ValueError, tf.errors.OpError) as error:
            raise RejectedInputError(self.encoded.explain(error)) from None
        return [np.asarray(result) for result in results]


def _clear_unset_steps(graph: Graph) -> dict[Ref, Ref]:
    """The op leaves its gates uninitialised past `seq_len_max`. Imported models give zeros."""
    consumers = graph.consumers()
    cleared: dict[Ref, Ref] = {}
    for lstm in [node for node in graph.nodes.values() if node.op in ("BlockLSTM", "BlockLSTMV2")]:
        cleared |= _cleared_gates(graph, lstm)
        for node in consumers[lstm.name]:
            node.inputs = [cleared.get(ref, ref) for ref in node.inputs]
    return cleared


def _cleared_gates(graph: Graph, lstm: Node) -> dict[Ref, Ref]:
    def add(op: str, inputs: list[Ref], dtype: str, **attrs: str) -> Ref:
        return graph.add(Node(f"{lstm.name}/{op}", op, inputs, attrs, [dtype]))

    axis = const_node(f"{lstm.name}/axis", np.array(0, "int32"))
    axis.controls = [lstm.name]
    dtype, h = lstm.dtypes[0], Ref(lstm.name, 6)
    zeros = add("ZerosLike", [h], dtype, T=dtype)
    ones = add(
        "OnesLike", [add("Cast", [zeros], "int64", SrcT=dtype, DstT="int64")], "int64", T="int64"
    )
    steps = add("Cumsum", [ones, graph.add(axis)], "int64", T="int64")
    is_set = add("LessEqual", [steps, lstm.inputs[0]], "bool", T="int64")
    gates = [Ref(lstm.name, port) for port in _UNSET_PORTS]
    return {gate: add("Select", [is_set, gate, zeros], dtype, T=dtype) for gate in gates}
