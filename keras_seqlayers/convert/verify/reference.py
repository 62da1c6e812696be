"""Runs the file's own nodes in TensorFlow. No op with an effect outside the session reaches it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.encode import Encoded
from keras_seqlayers.convert.graph.ledger import Carry, Ledger
from keras_seqlayers.convert.graph.nodes import Ref
from keras_seqlayers.convert.graph.pure_ops import PURE_OPS, READ_OPS, VARIABLE_OPS
from keras_seqlayers.convert.verify.file_graph import FileGraph
from keras_seqlayers.convert.verify.without_effects import TRAP, without_effects

_TIMEOUT_MS = 600_000


class RejectedInputError(GraphImportError):
    """TensorFlow itself does not run the graph on these inputs."""


class Reference:
    """What TensorFlow computes, on the CPU and with no graph optimisation.

    Args:
        tensors: The addresses of the tensors to compute, in place of the model's outputs.
    """

    def __init__(self, ledger: Ledger, tensors: Sequence[Ref] = ()) -> None:
        file = self._file = FileGraph(ledger)
        self._inputs = ledger.inputs
        self._outputs = list(map(file.find, tensors or ledger.outputs))
        if any(ref.node not in file.graph.nodes for ref in self._outputs):
            raise GraphImportError(
                "Only the file's tensors, outside its functions, can be fetched."
            )
        carried = [] if tensors else [edit for edit in ledger.edits if isinstance(edit, Carry)]
        self._state = [file.variables[edit.variable][2] for edit in carried if edit.is_new_output]
        self.output_count = len(self._outputs) + len(self._state)
        own = [ref for variable, nodes in file.variables.items() for ref in (variable, *nodes)]
        # A write within a cond runs as a part of that.
        self._writes = [ref for ref in file.writes if ref.node in file.graph.nodes]
        trusted = {ref.node for ref in (*own, *file.writes)}
        graph = without_effects(file.graph, [*self._outputs, *self._writes, *own], trusted)
        self._encoded = Encoded(graph, PURE_OPS | READ_OPS | VARIABLE_OPS)
        try:
            self._loaded = self._encoded.load()
        except (ValueError, tf.errors.OpError) as error:
            problem = self._encoded.explain(error)
            raise GraphImportError(f"TensorFlow itself refuses the graph: {problem}") from None

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs for one array for each of the model's inputs."""
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        config.operation_timeout_in_ms = _TIMEOUT_MS
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
        try:
            with tf.compat.v1.Session(graph=self._loaded, config=config) as session:
                results = self._run(session, arrays, self._outputs)
                if (
                    self._state
                ):  # apart, so that no output can see a write that it does not wait for
                    self._run(session, arrays, self._outputs, self._writes)
                    results += session.run(list(map(self._encoded.tensor, self._state)))
        except (ValueError, tf.errors.OpError) as error:
            problem = self._encoded.explain(error)
            if TRAP in problem:
                raise GraphImportError(f"TensorFlow needs more than the model: {problem}") from None
            raise RejectedInputError(problem) from None
        return [np.asarray(result) for result in results]

    def _run(
        self,
        session: Any,
        arrays: Sequence[np.ndarray],
        fetches: Sequence[Ref],
        targets: Sequence[Ref] = (),
    ) -> list[Any]:
        file, encoded = self._file, self._encoded
        values = file.values | dict(zip(self._inputs, arrays, strict=True))
        for variable, (fed, write, _) in file.variables.items():
            # A copy, since TensorFlow may take the buffer over and write to it.
            session.run(encoded.node(write), {encoded.tensor(fed): np.array(values[variable])})
        fed_inputs = (ref for ref in self._inputs if ref not in file.variables)
        feeds = {encoded.tensor(file.find(ref)): values[ref] for ref in fed_inputs}
        wanted = list(map(encoded.tensor, fetches)), list(map(encoded.node, targets))
        return session.run(wanted, feeds | encoded.feeds)[0]
