"""Deeplearning4j's files and forward pass, in its own layouts, in NumPy's float64."""

import json
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

rng = np.random.default_rng(0)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


ACTIVATIONS = {
    "Cube": lambda x: x**3,
    "ELU": lambda x, alpha=1: np.where(x > 0, x, alpha * np.expm1(x)),
    "HardSigmoid": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "HardTanH": lambda x: np.clip(x, -1, 1),
    "Identity": lambda x: x,
    "LReLU": lambda x, alpha=0.01: np.where(x > 0, x, alpha * x),
    "Mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "RectifiedTanh": lambda x: np.maximum(np.tanh(x), 0),
    "ReLU": lambda x: np.maximum(x, 0),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "SELU": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softmax": softmax,
    "SoftPlus": lambda x: np.log1p(np.exp(x)),
    "SoftSign": lambda x: x / (1 + np.abs(x)),
    "Swish": lambda x: x / (1 + np.exp(-x)),
    "TanH": np.tanh,
}


@dataclass
class Piece:
    """A layer, vertex or preprocessor. Recurrent ones also take a (batch, time) `mask`."""

    config: dict
    run: Callable
    parameters: tuple = ()


def typed(kind, **fields):
    return {"@class": f"org.deeplearning4j.nn.conf.{kind}", **fields}


def function(name, **options):
    return {"@class": f"org.nd4j.linalg.activations.impl.Activation{name}", **options}


def sized(kind, n_in, n_out, activation, **fields):
    fields = {"activationFn": function(activation), **fields}
    return typed(f"layers.{kind}", nin=n_in, nout=n_out, **fields)


def weights(*shape):
    return rng.normal(0, 0.5, shape).astype("float32").astype("float64")


def flat(*arrays):
    return tuple(array.ravel("F") for array in arrays)


def as_rows(x):
    return x.transpose(0, 2, 1).reshape(-1, x.shape[1], order="F")


def as_steps(rows, batch):
    return rows.reshape(batch, -1, rows.shape[1], order="F").transpose(0, 2, 1)


def lstm(n_in, n, kind="LSTM", activation="TanH", gate="Sigmoid", **fields):
    w, b = weights(n_in, 4 * n), weights(4 * n)
    rw = weights(n, 4 * n + (0 if kind == "LSTM" else 3))
    to_forget, to_output, to_input = (0, 0, 0) if kind == "LSTM" else rw[:, 4 * n :].T
    squash, open_gate = ACTIVATIONS[activation], ACTIVATIONS[gate]

    def run(x, mask=None):
        h = c = np.zeros((len(x), n))
        y = np.zeros((len(x), n, x.shape[2]))
        for t in range(x.shape[2]):
            new, forget, output, admit = np.split(x[:, :, t] @ w + h @ rw[:, : 4 * n] + b, 4, 1)
            c = open_gate(forget + c * to_forget) * c + open_gate(admit + c * to_input) * squash(
                new
            )
            h = open_gate(output + c * to_output) * squash(c)
            if mask is not None:
                h, c = h * mask[:, t, None], c * mask[:, t, None]
            y[:, :, t] = h
        return y

    config = sized(kind, n_in, n, activation, gateActivationFn=function(gate), **fields)
    return Piece(config, run, flat(w, rw, b))


def simple_rnn(n_in, n, **fields):
    w, rw, b = weights(n_in, n), weights(n, n), weights(n)

    def run(x, mask=None):
        states = [np.zeros((len(x), n))]
        for t in range(x.shape[2]):
            h = np.tanh(x[:, :, t] @ w + states[-1] @ rw + b)
            states.append(h if mask is None else h * mask[:, t, None])
        return np.stack(states[1:], 2)

    return Piece(sized("recurrent.SimpleRnn", n_in, n, "TanH", **fields), run, flat(w, rw, b))


def bidirectional(forward, backward, mode="CONCAT"):
    def run(x, mask=None):
        a = forward.run(x, mask)
        b = backward.run(x[:, :, ::-1], None if mask is None else mask[:, ::-1])
        b = b[:, :, ::-1] if b.ndim == 3 else b
        merged = {"CONCAT": np.hstack([a, b]), "ADD": a + b, "MUL": a * b, "AVERAGE": (a + b) / 2}
        return merged[mode]

    halves = {"fwd": forward.config, "bwd": backward.config}
    config = typed("layers.recurrent.Bidirectional", mode=mode, **halves)
    return Piece(config, run, forward.parameters + backward.parameters)


def graves_bidirectional(n_in, n):
    both = bidirectional(lstm(n_in, n, "GravesLSTM"), lstm(n_in, n, "GravesLSTM"), "ADD")
    return Piece(sized("GravesBidirectionalLSTM", n_in, n, "TanH"), both.run, both.parameters)


def wrapper(kind, inner, run, **fields):
    return Piece(typed(f"layers.{kind}", underlying=inner.config, **fields), run, inner.parameters)


def mask_zero(inner, value=0.0):
    def run(x, mask=None):
        return inner.run(x, (x != value).any(1))

    return wrapper("util.MaskZeroLayer", inner, run, maskingValue=value)


def last_time_step(inner):
    def run(x, mask=None):
        if "maskingValue" in inner.config:
            mask = (x != inner.config["maskingValue"]).any(1)
        ends = [-1] * len(x) if mask is None else [np.flatnonzero(row)[-1] for row in mask]
        return inner.run(x, mask)[np.arange(len(x)), :, ends]

    return wrapper("recurrent.LastTimeStep", inner, run)


def time_distributed(inner, **fields):
    def run(x):
        return as_steps(inner.run(as_rows(x)), len(x))

    return wrapper("recurrent.TimeDistributed", inner, run, **fields)


def frozen(inner):
    return Piece(typed("layers.misc.FrozenLayer", layer=inner.config), inner.run, inner.parameters)


def channels_last(piece):
    """A piece that was given `rnnDataFormat="NWC"`."""

    def run(x):
        y = piece.run(x.transpose(0, 2, 1))
        return y.transpose(0, 2, 1) if y.ndim == 3 else y

    return Piece(piece.config, run, piece.parameters)


def dense(n_in, n, activation="TanH", kind="DenseLayer", has_bias=True, options=None, **fields):
    w, b, options = weights(n_in, n), weights(n) * has_bias, options or {}
    fields["activationFn"] = function(activation, **options)
    config = sized(kind, n_in, n, activation, hasBias=has_bias, **fields)
    parameters = flat(w, b) if has_bias else flat(w)
    return Piece(config, lambda x: ACTIVATIONS[activation](x @ w + b, **options), parameters)


def rnn_output(n_in, n, **fields):
    rows = dense(n_in, n, "Softmax", "RnnOutputLayer", **fields)
    return Piece(rows.config, time_distributed(rows).run, rows.parameters)


def activation(name, kind="ActivationLayer"):
    return Piece(typed(f"layers.{kind}", activationFn=function(name)), ACTIVATIONS[name])


def dropout():
    config = typed("layers.DropoutLayer", activationFn=function("Sigmoid"), idropout={"p": 0.5})
    return Piece(config, lambda x: x)


def embedding(ids, n):
    table, b = weights(ids, n), weights(n)
    config = sized("EmbeddingLayer", ids, n, "TanH")
    return Piece(config, lambda x: np.tanh(table[x[:, 0].astype(int)] + b), flat(table, b))


def embedding_sequence(ids, n):
    table = weights(ids, n)
    config = sized("EmbeddingSequenceLayer", ids, n, "Identity", hasBias=False)
    return Piece(config, lambda x: table[x].transpose(0, 2, 1), flat(table))


def convolution(n_in, n, width, mode, stride=1, padding=0, dilation=1, **fields):
    w, b, span = weights(n, n_in, width), weights(n), (width - 1) * dilation + 1

    def run(x):
        missing = (-(-x.shape[2] // stride) - 1) * stride + span - x.shape[2]
        margins = {"Same": (missing // 2, missing - missing // 2), "Causal": (span - 1, 0)}
        x = np.pad(x, [(0, 0), (0, 0), margins.get(mode, (padding, padding))])
        starts = range(0, x.shape[2] - span + 1, stride)
        windows = [x[:, :, t : t + span : dilation] for t in starts]
        return np.tanh(np.einsum("tbik,oik->bot", windows, w) + b[:, None])

    fields |= {"kernelSize": [width, 1], "stride": [stride, 1], "padding": [padding, 0]}
    fields |= {"dilation": [dilation, 1], "convolutionMode": mode}
    stored = w.T if fields.get("kernelOrder") == "width,in,out" else w
    return Piece(sized("Convolution1DLayer", n_in, n, "TanH", **fields), run, (b, stored.ravel()))


def pooling(kind, collapse=True, **fields):
    def run(x):
        reductions = {"MAX": np.max, "AVG": np.mean, "SUM": np.sum}
        y = np.linalg.norm(x, 3, axis=2) if kind == "PNORM" else reductions[kind](x, 2)
        return y if collapse else y[:, :, None]

    fields |= {"poolingType": kind, "pnorm": 3, "collapseDimensions": collapse}
    return Piece(typed("layers.GlobalPoolingLayer", **fields), run)


def to_rows():
    return Piece(typed("preprocessor.RnnToFeedForwardPreProcessor"), as_rows)


def to_steps(batch):
    config = typed("preprocessor.FeedForwardToRnnPreProcessor")
    return Piece(config, lambda rows: as_steps(rows, batch))


def text(string):
    return struct.pack(">H", len(string)) + string.encode()


def array_bytes(values, mode="MIXED_DATA_TYPES", kind="FLOAT", count=None):
    code, integer = ("i", "INT") if mode == "JAVACPP" else ("q", "LONG")
    count = len(values) if count is None else count
    shape = struct.pack(f">8{code}", 2, 1, count, 1, 1, 0, 1, ord("c"))
    data = np.asarray(values, {"FLOAT": ">f4", "DOUBLE": ">f8"}[kind]).tobytes()
    return b"".join(
        text(mode) + struct.pack(f">{code}", size) + text(name) + content
        for size, name, content in [(8, integer, shape), (count, kind, data)]
    )


def write(path, config, pieces, entries=None, **array_options):
    vector = np.concatenate([[], *(part for piece in pieces for part in piece.parameters)])
    contents = {
        "configuration.json": json.dumps(config),
        "coefficients.bin": array_bytes(vector, **array_options),
        **(entries or {}),
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return path


def stack_config(pieces):
    config = {"confs": [], "inputPreProcessors": {}}
    for piece in pieces:
        if piece.config["@class"].endswith("PreProcessor"):
            config["inputPreProcessors"][len(config["confs"])] = piece.config
        else:
            config["confs"].append({"layer": piece.config})
    return config


def run_stack(pieces, x):
    for piece in pieces:
        x = piece.run(x)
    return x


def graph_config(inputs, vertices, outputs):
    """`vertices` has `(piece, *sources)` by name."""

    def vertex(config):
        if config["@class"].endswith("PreProcessor"):
            return typed("graph.PreprocessorVertex", preProcessor=config)
        is_layer = ".layers." in config["@class"]
        return typed("graph.LayerVertex", layerConf={"layer": config}) if is_layer else config

    return {
        "networkInputs": inputs,
        "networkOutputs": outputs,
        "vertices": {name: vertex(piece.config) for name, (piece, *_) in vertices.items()},
        "vertexInputs": {name: sources for name, (_, *sources) in vertices.items()},
    }


def run_graph(vertices, inputs, name):
    if name in inputs:
        return inputs[name]
    piece, *sources = vertices[name]
    return piece.run(*(run_graph(vertices, inputs, source) for source in sources))


def swapped(x):
    """From NCW to (batch, time, features), or back."""
    return x.transpose(0, 2, 1) if x.ndim == 3 else x


def in_old_style(config):
    """With each type as a key around its fields, as before 1.0."""
    if not isinstance(config, dict):
        return [in_old_style(each) for each in config] if isinstance(config, list) else config
    fields = {key: in_old_style(value) for key, value in config.items() if key != "@class"}
    if "@class" not in config:
        return fields
    name = config["@class"].rpartition(".")[2].removeprefix("Activation")
    keys = {"RnnOutputLayer": "rnnoutput", "DenseLayer": "dense", "OutputLayer": "output"}
    if name.startswith("Graves") or name.endswith("PreProcessor"):
        name = name[0].lower() + name[1:].removesuffix("PreProcessor")
    return {keys.get(name, name): fields}
