"""GraphDef to `Graph`. What comes out is well formed, so later stages can trust its edges."""

import re
from typing import Any

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph import limits
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, placeholder_node
from keras_seqlayers.convert.graph.op_defs import argument_dtypes, flat_dtypes, op_def
from keras_seqlayers.convert.graph.tensors import decode_dtype, decode_shape, decode_tensor
from keras_seqlayers.convert.readers import legacy

# Other ops' functions, such as those of datasets, are left as names.
_FUNCTION_OPS = {
    *("PartitionedCall", "StatefulPartitionedCall", "While", "StatelessWhile"),
    *("If", "StatelessIf", "Case", "StatelessCase"),
}
_REF_OPS = {f"Ref{op}" for op in ("Enter", "Exit", "Identity", "Merge", "NextIteration", "Switch")}
_ATTR_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}
_LIST_FIELDS = ("s", "i", "f", "b", "type", "shape", "tensor", "func")
# "node", "node:port" or, within a function, "node:argument:index".
_INPUT = re.compile(r"([^:]+)(?::([A-Za-z_]\w*))?(?::(\d{1,6}))?", re.ASCII)


def decode_graph(graph_def: Any) -> Graph:
    """Every node of a GraphDef. The graph has no inputs or outputs yet."""
    decoder = _Decoder(graph_def.library)
    decoder.count(graph_def.node, ())
    graph = decoder.graph(graph_def.node, Graph())
    legacy.upgrade(graph, graph_def.versions.producer)
    return graph


class _Decoder:
    def __init__(self, library: Any) -> None:
        self.functions = {function.signature.name: function for function in library.function}
        self.sizes: dict[str, int] = {}
        self.allowance = limits.Allowance()

    def count(self, node_defs: Any, callers: tuple[str, ...]) -> int:
        """The number of nodes once every call is expanded, found without expanding any."""
        total = len(node_defs)
        limits.check_node_count(total)
        for name in (name for node_def in node_defs for name in self.callees(node_def)):
            if name in callers or len(callers) >= limits.MAX_FUNCTION_DEPTH:
                raise GraphImportError(
                    f"Function {name!r} calls itself, or lies deeper than the limit of "
                    f"{limits.MAX_FUNCTION_DEPTH} calls."
                )
            if name not in self.functions:
                raise GraphImportError(f"Function {name!r} is called, but the file lacks it.")
            if name not in self.sizes:
                self.sizes[name] = self.count(self.functions[name].node_def, (*callers, name))
            total += self.sizes[name]
            limits.check_node_count(total)
        return total

    def callees(self, node_def: Any) -> list[str]:
        if node_def.op in self.functions:
            return [node_def.op]
        if node_def.op not in _FUNCTION_OPS:
            return []
        values = node_def.attr.values()
        single = [value.func for value in values if value.HasField("func")]
        return [f.name for f in single + [f for value in values for f in value.list.func]]

    def graph(self, node_defs: Any, graph: Graph) -> Graph:
        for node_def in node_defs:
            if node_def.name in graph.nodes:
                raise GraphImportError(f"Two nodes are named {node_def.name!r}.")
            try:
                graph.nodes[node_def.name] = self.node(node_def)
            except GraphImportError as error:
                raise GraphImportError(f"Node {node_def.name!r}: {error}") from None
        for node_def in node_defs:
            _connect(graph, graph.nodes[node_def.name], node_def.input)
        _refuse_cycles(graph)
        return graph

    def function(self, name: str) -> Graph:
        definition, graph = self.functions[name], Graph()
        for index, argument in enumerate(definition.signature.input_arg):
            attrs = definition.arg_attr[index].attr if index in definition.arg_attr else {}
            shapes = _recorded_shapes(attrs) or [None]
            dtype = decode_dtype(argument.type)
            graph.inputs.append(graph.add(placeholder_node(argument.name, dtype, shapes[0])))
        self.graph(definition.node_def, graph)
        for argument in definition.signature.output_arg:
            graph.outputs.append(_parse_input(graph, name, definition.ret.get(argument.name, "")))
        # What a call must run for its effects, such as assignments, hangs on one node.
        if effects := sorted(set(definition.control_ret.values()) & graph.nodes.keys()):
            graph.effects = graph.add(Node("effects", "NoOp", controls=effects)).node
        return graph

    def node(self, node_def: Any) -> Node:
        name, op = node_def.name, node_def.op
        if not name or ":" in name:
            raise GraphImportError("That is not a valid name.")
        if op in self.functions:
            body = self.function(op)
            takes, gives = ([body.dtype(r) for r in refs] for refs in (body.inputs, body.outputs))
            names = [argument.name for argument in self.functions[op].signature.output_arg]
            attrs = {"f": body, "Tin": takes, "Tout": gives, "output_names": names}
            return Node(name, "PartitionedCall", [], attrs, gives)
        node = Node(name, op.removeprefix("Ref") if op in _REF_OPS else op)
        definition = op_def(op)
        if definition is None:  # marked, so that it cannot pass for one of the composite ops
            node.op = f"{op} (not built into TensorFlow)"
        values = {key: value for key, value in node_def.attr.items() if not key.startswith("_")}
        for declared in definition.attr if definition else ():
            _check_attr(declared, values.setdefault(declared.name, declared.default_value))
        node.attrs = {key: self.attr(node, values[key]) for key in sorted(values)}
        node.dtypes = flat_dtypes(definition.output_arg, node.attrs) if definition else ["unknown"]
        if len(shapes := _recorded_shapes(node_def.attr)) == len(node.dtypes):
            node.shapes = shapes
        if op == "Const" and decode_dtype(values["value"].tensor.dtype) != node.dtypes[0]:
            raise GraphImportError(f"Its value is not of its dtype, {node.dtypes[0]}.")
        return node

    def attr(self, node: Node, value: Any) -> Any:
        field = value.WhichOneof("value")
        if field in ("list", None):
            listed = value.list
            return [self.item(node, f, item) for f in _LIST_FIELDS for item in getattr(listed, f)]
        return self.item(node, field, getattr(value, field))

    def item(self, node: Node, field: str, item: Any) -> Any:
        match field:
            case "s":
                return item.decode(errors="replace")
            case "type":
                return decode_dtype(item)
            case "shape":
                return decode_shape(item)
            case "tensor":
                return decode_tensor(node.name, item, self.allowance)
            case "func":
                return self.function(item.name) if node.op in _FUNCTION_OPS else item.name
        return item


def _recorded_shapes(attrs: Any) -> list:
    shapes = attrs["_output_shapes"].list.shape if "_output_shapes" in attrs else ()
    return [decode_shape(shape) for shape in shapes]


def _check_attr(declared: Any, value: Any) -> None:
    kind = declared.type.removeprefix("list(").removesuffix(")")
    field, found = _ATTR_FIELDS.get(kind, kind), value.WhichOneof("value")
    if kind == declared.type:
        valid = found == field
    else:
        valid = found in ("list", None) and all(f.name == field for f, _ in value.list.ListFields())
    if not valid:
        raise GraphImportError(f"Attribute {declared.name!r} is missing or not a {declared.type}.")


def _parse_input(graph: Graph, consumer: str, text: str) -> Ref:
    match = _INPUT.fullmatch(text)
    if not match or match[1] not in graph.nodes:
        raise GraphImportError(f"{consumer!r} takes {text!r}, which is not in the graph.")
    producer, port = graph.nodes[match[1]], int(match[3] or 0)
    definition = op_def(producer.op)
    if definition is None:
        producer.dtypes += ["unknown"] * min(port + 1 - len(producer.dtypes), 1024)
    elif match[2] in (names := [argument.name for argument in definition.output_arg]):
        earlier = definition.output_arg[: names.index(match[2])]
        port += sum(map(len, argument_dtypes(earlier, producer.attrs).values()))
    elif match[2]:  # a function that is called as an op names its own outputs
        names = producer.attrs.get("output_names", [])
        port = names.index(match[2]) if match[2] in names else len(producer.dtypes)
    if port >= len(producer.dtypes):
        raise GraphImportError(f"{consumer!r} takes {text!r}, but that node has no such output.")
    return Ref(producer.name, port)


def _connect(graph: Graph, node: Node, inputs: Any) -> None:
    node.inputs = [_parse_input(graph, node.name, t) for t in inputs if not t.startswith("^")]
    # Tools that strip nodes leave control edges behind, and those carry no value.
    node.controls = [t[1:] for t in inputs if t.startswith("^") and t[1:] in graph.nodes]
    if (definition := op_def(node.op)) is None:
        return
    expected = flat_dtypes(definition.input_arg, node.attrs)
    if len(expected) != len(node.inputs):
        raise GraphImportError(
            f"Node {node.name!r} has {len(node.inputs)} inputs; {node.op} takes {len(expected)}."
        )
    for ref, dtype in zip(node.inputs, expected, strict=True):
        if graph.dtype(ref) == "unknown":
            graph.nodes[ref.node].dtypes[ref.port] = dtype
        # Freezing swaps a variable's handle for its value without always telling its consumers.
        elif dtype not in (graph.dtype(ref), "resource"):
            raise GraphImportError(
                f"Node {node.name!r} takes {dtype}, but {str(ref)!r} is {graph.dtype(ref)}."
            )


def _refuse_cycles(graph: Graph) -> None:
    """Only the edge from a loop's NextIteration to its Merge may lead backwards."""
    if cycle := graph.nodes.keys() - {node.name for node in graph.in_order()}:
        name, seen = min(cycle), set()
        while name not in seen:
            seen.add(name)
            name = min(cycle.intersection(graph.predecessors(graph.nodes[name])))
        raise GraphImportError(f"The graph has a cycle through {name!r} that is not a while loop.")
