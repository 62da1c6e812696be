"""Says why a model differs from TensorFlow: a later change, rounding, or a fault at some node."""

import copy
from dataclasses import replace

import numpy as np

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.contexts import outermost
from keras_seqlayers.convert.graph.ledger import Give, Ledger, Normalise
from keras_seqlayers.convert.graph.nodes import Graph, Ref
from keras_seqlayers.convert.graph.tracing import downstream
from keras_seqlayers.convert.importer import convert_graph
from keras_seqlayers.convert.prepare.pipeline import Prepared
from keras_seqlayers.convert.verify.closeness import difference
from keras_seqlayers.convert.verify.prediction import Arrays, predict
from keras_seqlayers.convert.verify.reference import Reference, RejectedInputError

_NUDGES = 3
# Another backend rounds differently at every op, and not just once at the input.
_ROUNDINGS = 16


class Diagnosis:
    def __init__(
        self, prepared: Prepared, arrays: Arrays, tolerance: float, batch_first: bool
    ) -> None:
        self.graph, self.ledger = prepared.graph, prepared.ledger
        self.arrays, self.tolerance, self.batch_first = arrays, tolerance, batch_first
        self.reference = Reference(self.ledger)
        self.expected = self.reference.run(arrays)

    def explain(self, output: Ref, gap: float) -> str:
        index = self.graph.outputs.index(output)
        if not self._differs(self.graph, index, self.expected[index]):
            return "A fresh import does match, so the model has changed or has another source."
        has_floats = any(_is_float(array) for array in self.arrays)
        # A large bias swallows the inputs' last bit, though its own may matter to what follows.
        for nudged in ["inputs"] * has_floats + ["weights"]:
            if (drift := self._drift(index, nudged)) * _ROUNDINGS >= gap and np.isfinite(gap):
                return (
                    "That is no sign of a fault in the import: TensorFlow's own result moves by "
                    f"{drift:.3g} when the last bit of the {nudged} changes, so no other program "
                    "can reproduce it. Check on real or shorter inputs with `data` (--data), or on "
                    "an earlier output, or skip the check (--no-verify)."
                )
        culprit = self._first_to_differ(output)
        return (
            "Rounding does not explain that, so please report it as a fault of the importer. The "
            f"first node that differs is {self.graph.label(culprit)!r} "
            f"({self.graph.nodes[culprit.node].op})."
        )

    def _drift(self, index: int, nudged: str) -> float:
        """How far a change in the last bit moves TensorFlow's own result."""
        rng, gaps = np.random.default_rng(0), [0.0]
        for _ in range(_NUDGES):
            if nudged == "inputs":
                reference, arrays = self.reference, [_nudged(x, rng) for x in self.arrays]
            else:
                reference, arrays = Reference(_nudged_weights(self.ledger, rng)), self.arrays
            try:
                moved = reference.run(arrays)[index]
            except RejectedInputError:
                continue
            gaps.append(difference(moved, self.expected[index], self.tolerance)[0])
        return max(gaps)

    def _first_to_differ(self, output: Ref) -> Ref:
        """Halves the graph until a tensor is left that differs while nothing before it does."""
        culprit, suspects = output, self._observable(output)
        while suspects:
            ref = suspects.pop(len(suspects) // 2)
            try:
                (wanted,) = Reference(self.ledger, [self.graph.in_file(ref)]).run(self.arrays)
                differs = self._differs(replace(self.graph, outputs=[ref]), 0, wanted)
            except GraphImportError:  # the file has no such tensor, or it cannot be an output
                continue
            earlier = {node.name for node in self.graph.upstream([ref])} - {ref.node}
            suspects = [other for other in suspects if (other.node in earlier) == differs]
            culprit = ref if differs else culprit
        return culprit

    def _observable(self, output: Ref) -> list[Ref]:
        """The tensors before `output` that come from the inputs, outside loops and conds."""
        graph, inputs = self.graph, {ref.node for ref in self.graph.inputs}
        nodes = graph.upstream([output])
        shown = (downstream(graph.consumers(), inputs) & outermost(graph)) - inputs
        position = {node.name: index for index, node in enumerate(nodes)}
        refs = {ref for node in nodes for ref in node.inputs if ref.node in shown}
        return sorted(refs, key=lambda ref: (position[ref.node], ref.port))

    def _differs(self, graph: Graph, index: int, wanted: np.ndarray) -> bool:
        model, report = convert_graph(graph, batch_first=self.batch_first)
        return not difference(predict(model, report, self.arrays)[index], wanted, self.tolerance)[1]


def _is_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f"


def _nudged(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each number, moved to one of its two neighbours. Whole ones are often codes, and stay."""
    if not _is_float(array) or not array.ndim:
        return array
    towards = np.where(rng.random(array.shape) < 0.5, -np.inf, np.inf).astype(array.dtype)
    return np.where(array == np.round(array), array, np.nextafter(array, towards))


def _nudged_weights(ledger: Ledger, rng: np.random.Generator) -> Ledger:
    nudged = copy.copy(ledger)
    nudged.variables = {ref: _nudged(value, rng) for ref, value in ledger.variables.items()}
    nudged.edits = list(ledger.edits)
    for position, edit in enumerate(ledger.edits):  # moving statistics are weights too
        if isinstance(edit, Give) and edit.value.size > 1:
            nudged.edits[position] = edit._replace(value=_nudged(edit.value, rng))
        elif isinstance(edit, Normalise):
            nudged.edits[position] = edit._replace(mean=_nudged(edit.mean, rng))
    nudged.file = ledger.file.copy()
    for node in nudged.file.nodes.values():
        # One repeated value may declare any size.
        if node.op == "Const" and any(getattr(node.attrs["value"], "strides", ())):
            node.attrs["value"] = _nudged(node.attrs["value"], rng)
    return nudged
