"""Mutated files are read or refused. No other kind of exception gets out."""

import contextlib
import os
import random
import shutil

import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_seqlayers import GraphImportError
from keras_seqlayers.convert.prepare.load import load_graph
from tests.convert.files.helpers import ADDER, TF1, Nested, frozen_network, memmapped, normal, v1

pytestmark = pytest.mark.one_backend
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 60))
CONSTANTS = {"training": {"is_training": False}, "wrapped_cell": {"keep": 0.5}}
OPS = [
    *("Identity", "IdentityN", "Switch", "Merge", "Enter", "Exit", "NextIteration", "Const", "Mul"),
    *("Assign", "VariableV2", "Placeholder", "Floor", "Print", "NoOp", "If", "While", "Unknown"),
]


class Looping(tf.Module):
    def __init__(self):
        self.w, self.flag = tf.Variable(normal(2, 2)), tf.Variable(True, trainable=False)

    @tf.function(input_signature=[tf.TensorSpec([None, 2])])
    def serve(self, x):
        def step(i, y):
            return i + 1, tf.cond(self.flag, lambda: tf.nn.dropout(y, 0.5) @ self.w, lambda: y)

        return tf.while_loop(lambda i, _: i < 3, step, (0, x))[1]


def sample(name, folder):
    """Fills the folder with a model, and returns the file with its graph."""
    if (TF1 / name).is_dir():
        shutil.copytree(
            TF1 / name, folder, ignore=shutil.ignore_patterns("io.npz"), dirs_exist_ok=True
        )
        return next(path for path in folder.iterdir() if path.suffix in (".meta", ".pb"))
    if name in ("nested", "looping"):
        module = Nested() if name == "nested" else Looping()
        tf.saved_model.save(module, str(folder), module.serve)
        return folder / "saved_model.pb"
    contents = {
        "frozen.pb": ADDER.read_bytes,
        "text.pbtxt": lambda: str(frozen_network()[0]).encode(),
        "mapped.pbmm": lambda: memmapped(frozen_network()[0], with_lengths=True),
    }
    (folder / name).write_bytes(contents[name]())
    return folder / name


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 1, 4, 50])
        data[at : at + size] = rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size), b""])
    return data[: rng.randrange(len(data) + 1)] if rng.random() < 0.1 else data


def mutate_node(rng, nodes):
    """Changes that leave the file parsable, and mostly well typed, so that the passes see them."""
    node, other = rng.choice(nodes), rng.choice(nodes)
    match rng.randrange(7):
        case 0:
            node.op = rng.choice([other.op, *OPS])
        case 1 if node.input and other.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(other.input)
        case 2:
            node.input.append(f"^{other.name}")
        case 3:
            node.input.reverse()
        case 4 if node.attr and other.attr:
            value = other.attr[rng.choice(sorted(other.attr))]
            node.attr[rng.choice(sorted(node.attr))].CopyFrom(value)
        case 5 if node.op == "Const":
            tensor = node.attr["value"].tensor
            tensor.ClearField("tensor_content")
            del tensor.tensor_shape.dim[:]
            for _ in range(rng.randrange(3)):
                tensor.tensor_shape.dim.add(size=rng.choice([0, 1, 2, 3, -1, 2**31]))
        case 6 if node.op == "Const":
            node.attr["value"].tensor.int_val[:] = [rng.choice([0, -1, 7, 2**31 - 1])]
            node.attr["value"].tensor.float_val[:] = [
                rng.choice([0, -1, float("nan"), float("inf")])
            ]
        case _:
            mutate_node(rng, nodes)


def mutate_graph(rng, path, data):
    if path.suffix == ".meta":
        message = v1.MetaGraphDef.FromString(data)
        graph_def = message.graph_def
    elif path.name == "saved_model.pb":
        message = SavedModel.FromString(data)
        graph_def = message.meta_graphs[0].graph_def
    else:
        message = graph_def = v1.GraphDef.FromString(data)
    functions = sorted(graph_def.library.function, key=lambda function: function.signature.name)
    scopes = [graph_def.node, *(function.node_def for function in functions if function.node_def)]
    for _ in range(rng.randint(1, 2)):
        mutate_node(rng, rng.choice(scopes))
    return message.SerializeToString()


def load_or_refuse(path, name):
    with contextlib.suppress(GraphImportError):
        load_graph(path, constants=CONSTANTS.get(name))


GRAPHS = [
    "frozen.pb",
    "nested",
    "looping",
    "estimator",
    "partitioned_v1",
    "always_training",
    *CONSTANTS,
]


@pytest.mark.parametrize("name", ["text.pbtxt", "mapped.pbmm", *GRAPHS])
def test_mutated_bytes(tmp_path, name):
    rng, model = random.Random(name), sample(name, tmp_path)
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    for _ in range(ROUNDS):
        path = rng.choice(files)
        original = path.read_bytes()
        path.write_bytes(mutate_bytes(rng, original))
        load_or_refuse(rng.choice([model, tmp_path]), name)
        path.write_bytes(original)


@pytest.mark.parametrize("name", GRAPHS)
def test_mutated_graphs(tmp_path, name):
    rng, model = random.Random(name), sample(name, tmp_path)
    original = model.read_bytes()
    for _ in range(ROUNDS):
        model.write_bytes(mutate_graph(rng, model, original))
        load_or_refuse(model, name)
