"""A network or a graph of any version, as one list of nodes in the order of their weights."""

from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.layered import reading

_PACKAGES = ("org.deeplearning4j.nn.conf.", "org.nd4j.linalg.activations.impl.")
# Before 1.0, a type was a key around the fields, and these keys differ from the class's name.
_OLD_NAMES = {
    "activation": "ActivationLayer",
    "convolution1d": "Convolution1DLayer",
    "dense": "DenseLayer",
    "dropout": "DropoutLayer",
    "embedding": "EmbeddingLayer",
    "feedForwardToRnn": "FeedForwardToRnnPreProcessor",
    "GlobalPooling": "GlobalPoolingLayer",
    "gravesBidirectionalLSTM": "GravesBidirectionalLSTM",
    "gravesLSTM": "GravesLSTM",
    "loss": "LossLayer",
    "output": "OutputLayer",
    "rnnoutput": "RnnOutputLayer",
    "rnnToFeedForward": "RnnToFeedForwardPreProcessor",
}
_ALIASES = {**_OLD_NAMES, "Convolution1D": "Convolution1DLayer"}
_FREEZERS = {
    "FrozenLayer": "layer",
    "FrozenLayerWithBackprop": "underlying",
    "FrozenVertex": "underlying",
}
_WRAPPED = {
    "Bidirectional": "fwd",
    **dict.fromkeys(["LastTimeStep", "MaskZeroLayer", "TimeDistributed"], "underlying"),
}
_MOST_NODES = 1000


@dataclass(frozen=True)
class Part:
    """A layer, vertex, preprocessor or activation: its class's name and its fields."""

    kind: str
    fields: dict[str, Any]
    is_frozen: bool = False

    @classmethod
    def of(cls, config: dict[str, Any], is_frozen: bool = False) -> "Part":
        if "@class" in config:
            kind, fields = config["@class"], config
            # A user's class keeps its package, so that it is never taken for a stock one.
            kind = kind.rpartition(".")[2] if kind.startswith(_PACKAGES) else kind
        else:
            [(kind, fields)] = config.items()
        if kind in _FREEZERS:
            return cls.of(fields[_FREEZERS[kind]], True)
        return cls(_ALIASES.get(kind, kind), dict(fields), is_frozen)

    def get(self, field: str, default: Any = None) -> Any:
        value = self.fields.get(field)
        return default if value is None else value

    def inner(self, field: str = "underlying") -> "Part":
        return Part.of(self.fields[field], self.is_frozen)

    def nested(self) -> list["Part"]:
        """This part and those that it wraps, outermost first. It follows the forward direction."""
        return [self, *(self.inner(_WRAPPED[self.kind]).nested() if self.kind in _WRAPPED else [])]

    @property
    def sizes(self) -> tuple[int, int]:
        """Of the input and the output."""
        n_in, n_out = (self.get(name.lower(), self.get(name, 0)) for name in ("nIn", "nOut"))
        return int(n_in), int(n_out)


@dataclass(frozen=True)
class Vertex:
    name: str
    part: Part
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Network:
    inputs: list[str]
    nodes: list[Vertex]
    outputs: list[str]


def read_network(config: dict[str, Any]) -> Network:
    if len(config.get("confs") or config.get("vertices") or ()) not in range(1, _MOST_NODES):
        raise GraphImportError(
            f"configuration.json does not list between 1 and {_MOST_NODES - 1} layers. Save a "
            "MultiLayerNetwork or a ComputationGraph with `ModelSerializer.writeModel`."
        )
    network = _stack(config) if "confs" in config else _graph(config)
    known = set(network.inputs)
    for node in network.nodes:
        if node.name in known or not node.sources or not known.issuperset(node.sources):
            raise ValueError(f"{node.name!r} occurs twice, or does not come after its inputs")
        known.add(node.name)
    if not network.outputs or not known.issuperset(network.outputs):
        raise ValueError("the outputs are not among the vertices")
    return network


def _stack(config: dict[str, Any]) -> Network:
    nodes: list[Vertex] = []
    names = ["input"]
    for index, conf in enumerate(config["confs"]):
        with reading(f"Layer {index}"):
            part = Part.of(conf["layer"])
            name = str(part.get("layerName", f"layer{index}"))
            names.append(f"{name}_{index}" if name in names else name)  # a stack allows repeats
            preprocessor = (config.get("inputPreProcessors") or {}).get(str(index))
            nodes += _preprocessed(Vertex(names[-1], part, (names[-2],)), preprocessor)
    return Network(names[:1], nodes, names[-1:])


def _graph(config: dict[str, Any]) -> Network:
    inputs, vertices = list(config["networkInputs"]), config["vertices"]
    order = config.get("topologicalOrderStr") or _sorted(inputs, vertices, config["vertexInputs"])
    if sorted(order) != sorted([*inputs, *vertices]):
        raise ValueError("the vertices have no order in which each follows its inputs")
    nodes: list[Vertex] = []
    for name in (name for name in order if name in vertices):
        with reading(f"The vertex {name!r}"):
            part, preprocessor = Part.of(vertices[name]), None
            if part.kind == "LayerVertex":
                preprocessor = part.get("preProcessor")
                part = Part.of(part.fields["layerConf"]["layer"], part.is_frozen)
            elif part.kind == "PreprocessorVertex":
                part = part.inner("preProcessor")
            sources = tuple(config["vertexInputs"][name])
            nodes += _preprocessed(Vertex(name, part, sources), preprocessor)
    return Network(inputs, nodes, list(config["networkOutputs"]))


def _preprocessed(node: Vertex, preprocessor: dict[str, Any] | None) -> list[Vertex]:
    if preprocessor is None:
        return [node]
    first = Vertex(f"{node.name} (preprocessor)", Part.of(preprocessor), node.sources)
    return [first, replace(node, sources=(first.name,))]


def _sorted(
    inputs: list[str], vertices: dict[str, Any], sources: dict[str, list[str]]
) -> list[str]:
    """The order that Deeplearning4j computes where none is stored: breadth first."""
    names = [*inputs, *vertices]
    awaited = {name: set(sources.get(name) or ()) for name in names}
    order, ready = [], deque(name for name in names if not awaited[name])
    while ready:
        order.append(done := ready.popleft())
        for index in _as_java_set([i for i, name in enumerate(names) if done in awaited[name]]):
            awaited[names[index]].remove(done)
            if not awaited[names[index]]:
                ready.append(names[index])
    return order


def _as_java_set(indices: list[int]) -> list[int]:
    """The order in which a `HashSet` yields these, which decides between parallel branches."""
    buckets = 16
    while len(indices) > 0.75 * buckets:
        buckets *= 2
    return sorted(indices, key=lambda index: index % buckets)
