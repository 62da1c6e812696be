"""The memory-mapped package (.pbmm): raw tensors, then a GraphDef, then a directory of both."""

from pathlib import Path

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.util.memmapped_file_system_pb2 import MemmappedFileSystemDirectory

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.nodes import Graph, const_node
from keras_seqlayers.convert.graph.tensors import from_bytes, known_sizes
from keras_seqlayers.convert.readers.messages import parse_binary
from keras_seqlayers.convert.readers.protos import decode_graph

_GRAPH_REGION = "memmapped_package://."
_TRAILER = 8  # the directory's offset


def find_regions(path: Path) -> dict[str, slice] | None:
    """Where each region lies, or `None` if the file is no package."""
    end = path.stat().st_size - _TRAILER
    with path.open("rb") as file:
        file.seek(max(end, 0))
        start = int.from_bytes(file.read(), "little")
        if not 0 < start < end:
            return None
        file.seek(start)
        directory = parse_binary(file.read(end - start), MemmappedFileSystemDirectory)
    elements = sorted(directory.element if directory else (), key=lambda element: element.offset)
    ends = [*(element.offset for element in elements[1:]), start]
    # Old files give no lengths: a region then reaches to the next.
    regions = {
        element.name: slice(
            element.offset, element.offset + element.length if element.length else end
        )
        for element, end in zip(elements, ends, strict=False)
    }
    return regions if _GRAPH_REGION in regions else None


def read_package(path: Path, regions: dict[str, slice]) -> Graph:
    data = memoryview(path.read_bytes())
    graph_def = parse_binary(bytes(data[regions[_GRAPH_REGION]]), GraphDef)
    if graph_def is None:
        raise GraphImportError("The graph within the package is damaged.")
    graph = decode_graph(graph_def)
    for node in list(graph.nodes.values()):
        if node.op == "ImmutableConst":
            region = node.attrs["memory_region_name"]
            if region not in regions:
                raise GraphImportError(f"The package lacks {region!r}, the value of {node.name!r}.")
            shape = known_sizes(node.attrs["shape"])
            value = from_bytes(data[regions[region]], node.dtypes[0], shape, padded=True)
            graph.nodes[node.name] = const_node(node.name, value)
    return graph
