"""Makes a padding-safe copy of a stock Keras model."""

from typing import Any

import keras
from keras import layers, tree

from keras_seqlayers import internals
from keras_seqlayers.layers.bidirectional import Bidirectional
from keras_seqlayers.layers.block_lstm import BlockLSTM
from keras_seqlayers.layers.mask_zero import MaskZero
from keras_seqlayers.layers.time_distributed import TimeDistributedFF
from keras_seqlayers.layers.wrapper import Wrapper
from keras_seqlayers.lstm import Form
from keras_seqlayers.models.copies import WRAP_INSTEAD, blank_copy, config_for_copy, copy_state
from keras_seqlayers.models.model import Model
from keras_seqlayers.models.paddings import masking_for
from keras_seqlayers.models.sequential import Sequential
from keras_seqlayers.models.traits import overrides
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.errors import PaddingError, describe
from keras_seqlayers.padding.plan.graphs import nodes_before
from keras_seqlayers.padding.plan.steps import Spec
from keras_seqlayers.padding.plan.stock import extends_ours, stock_class
from keras_seqlayers.padding.planner import Planner

_MODEL_METHODS = {
    *("call", "train_step", "test_step", "predict_step"),
    *("compute_loss", "compute_metrics", "predict"),
}
_LSTM_OPTIONS = [
    *("units", "return_sequences", "return_state", "go_backwards", "stateful"),
    *("activation", "recurrent_activation", "dropout", "recurrent_dropout"),
    *(
        f"{weight}_{option}"
        for weight in ("kernel", "recurrent", "bias")
        for option in ("initializer", "regularizer", "constraint")
    ),
]


def from_keras(model: keras.Model, mask_value: Any = "auto") -> Model:
    """Returns a copy of `model` whose results padding cannot change.

    The copy has the same weights and layer names, and the same results on data without padding.
    Our layers take the place of `LSTM`, `Bidirectional`, `TimeDistributed` and `Masking` where
    they compute the same. All other layers stay, and are protected as `MaskZero` protects them.
    `model` is left as it was, and the copy is not compiled.

    Args:
        model: A built Sequential or Functional model.
        mask_value: By default, padding is what the model masks, with `Masking` or
            `Embedding(mask_zero=True)`. For a model that masks no steps, give the value that its
            inputs are padded with, or a list with a value for each input. Give None if it will get
            lists of rows, a `mask` argument or no padding.

    Returns:
        A `Sequential` for a Sequential model, and a `Model` for a Functional one.

    Raises:
        PaddingError: If padding would reach a layer that cannot be protected, or if the model masks
            no steps and has no `mask_value`.

    Example:
        >>> stages = [keras.layers.Masking(), keras.layers.GlobalMaxPooling1D()]
        >>> safe = from_keras(keras.Sequential([keras.Input((None, 1)), *stages]))
        >>> float(safe(np.array([[[-1.0], [-3.0], [0.0]]]))[0, 0])
        -1.0
    """
    if internals.keras_sequential(model) is not None and not model.built:
        raise ValueError(
            "`model` must be built. Start it with a `keras.Input`, or call it once. "
            f"Received: model={model!r}"
        )
    if not _is_plain_graph(model):
        raise ValueError(
            "`model` must be a Sequential or Functional model with no `call` or training step of "
            f"its own. {WRAP_INSTEAD} Received: model={model!r}"
        )
    is_stated = not (isinstance(mask_value, str) and mask_value == "auto")
    if not is_stated and not _masks_steps(model):
        raise PaddingError(
            f"{describe(model)} masks no steps, so padding would also change the results of its "
            "copy. Pass the value that its inputs are padded with, as in `from_keras(model, "
            "mask_value=0)`, or `mask_value=None` for lists of rows or data without padding."
        )
    conversion = _Conversion(is_stated)
    with masks.keeping_masks():
        copy = conversion.layer(model)
    copy_state(list(conversion.pairs.values()))
    if is_stated and mask_value is not None:
        copy.mask_inputs(**masking_for(copy, mask_value))
    try:
        copy.output_layouts()  # which raises now what the first call would
    except PaddingError as error:
        if is_stated or not conversion.masks_pixels:
            raise
        raise PaddingError(
            f"{describe(model)} masks single pixels and not whole steps, and its later layers "
            "cannot apply such a mask. Pass the padding value, as in `from_keras(model, "
            "mask_value=0)`."
        ) from error
    return copy


def _masks_steps(model: Any) -> bool:
    """Whether any layer finds padding along time, or is told of it by another."""
    graph, planner = internals.graph_of(model), Planner(lambda _: None)
    planner.plan(model, [tree.map_structure(Spec.of, internals.input_structure(graph))], {})
    return bool(planner.masking)


def _is_plain_graph(model: Any) -> bool:
    return internals.graph_of(model) is not None and not overrides(model, *_MODEL_METHODS)


class _Conversion:
    """Converts each layer once, so that a shared one stays shared."""

    def __init__(self, is_stated: bool) -> None:
        self.is_stated, self.masks_pixels = is_stated, False
        self.pairs: dict[int, tuple[Any, Any]] = {}  # each layer comes after those that it holds

    def _graph(self, model: Any) -> Any:
        graph = internals.graph_of(model)
        made = {id(x): _input_like(x) for x in graph.inputs}
        nodes = nodes_before(graph.outputs, lambda tensor: id(tensor) in made)
        if internals.keras_sequential(model) is not None:
            stages = [self.layer(node.op, node.args[0]) for node in nodes]
            return _with_masking(model, Sequential([*made.values(), *stages], name=model.name))

        def converted(structure: Any) -> Any:
            return tree.map_structure(lambda leaf: made.get(id(leaf), leaf), structure)

        for node in nodes:
            is_layer = isinstance(node.op, keras.Layer)
            op = self.layer(node.op, next(iter(node.args), None)) if is_layer else node.op
            outputs = op(*converted(node.args), **converted(node.kwargs))
            made.update(zip(map(id, node.outputs), tree.flatten(outputs), strict=True))
        ends = internals.input_structure(graph), internals.output_structure(graph)
        order = [layer.name for layer in model.layers]
        constants = getattr(model, "constants", None) if isinstance(model, Model) else None
        copy = Model(*map(converted, ends), name=model.name, layer_order=order, constants=constants)
        return _with_masking(model, copy)

    def layer(self, layer: Any, inputs: Any = None) -> Any:
        if id(layer) not in self.pairs:
            copy = self._convert(layer, inputs)
            self.pairs[id(layer)] = layer, copy
        return self.pairs[id(layer)][1]

    def _convert(self, layer: Any, inputs: Any) -> Any:
        kind = type(layer)
        common = {"name": layer.name, "activity_regularizer": layer.activity_regularizer}
        if _is_plain_graph(layer):
            return self._graph(layer)
        if kind is layers.LSTM and _is_standard(layer):
            options = {name: getattr(layer, name) for name in _LSTM_OPTIONS}
            options |= {"seed": layer.cell.seed, "dtype": layer.dtype_policy}
            return BlockLSTM(forget_bias=0, **options, **common)
        if kind in (layers.Bidirectional, Bidirectional):
            forward, backward = self.layer(layer.forward_layer), self.layer(layer.backward_layer)
            if not forward.built:  # or the constructor would copy it
                forward.build(next(iter(layer.forward_layer.get_build_config().values())))
            return Bidirectional(forward, layer.merge_mode, backward, **common)
        if kind is layers.TimeDistributed:
            merges = _acts_row_by_row(layer.layer)
            return (TimeDistributedFF if merges else kind)(self.layer(layer.layer), **common)
        if kind is layers.Masking and _masks_whole_steps(layer, inputs):
            return MaskZero(mask_value=layer.mask_value, **common)
        if kind is layers.Masking and getattr(inputs, "ndim", 3) != 3:
            self.masks_pixels = True
            if self.is_stated:  # the stated value masks whole steps in its place
                return layers.Activation("linear", dtype=layer.dtype_policy, name=layer.name)
        if isinstance(layer, Wrapper) and layer.layer is not None:
            config = config_for_copy(internals.variant(layer, layer=None))
            del config["format_version"]
            return kind(**kind.arguments_from_config(config) | {"layer": self.layer(layer.layer)})
        return blank_copy(layer)


def _with_masking(model: Any, copy: Model) -> Model:
    if isinstance(model, Model) and model.input_masking:
        copy.mask_inputs(**model.input_masking)
    return copy


def _input_like(x: keras.KerasTensor) -> keras.KerasTensor:
    source = internals.source_of(x)
    if not isinstance(source, layers.InputLayer):
        raise ValueError(f"The model starts at the output of {describe(source)}. {WRAP_INSTEAD}")
    return layers.InputLayer.from_config(source.get_config()).output


def _is_standard(lstm: layers.LSTM) -> bool:
    """Whether `BlockLSTM` has its equations, in training too."""
    drops_gates_apart = lstm.cell.implementation == 1 and (lstm.dropout or lstm.recurrent_dropout)
    form = Form(None, lstm.activation, lstm.recurrent_activation)
    return form.has_slopes and lstm.use_bias and not drops_gates_apart


def _acts_row_by_row(layer: Any) -> bool:
    """Whether one call on all steps gives what Keras's call on each step does."""
    return all(
        (stock_class(part) or extends_ours(part) or _is_plain_graph(part))
        and not isinstance(part, layers.BatchNormalization | layers.ActivityRegularization)
        and not (part.activity_regularizer or getattr(part, "stateful", False))
        for part in (layer, *internals.sublayers(layer))
    )


def _masks_whole_steps(masking: layers.Masking, inputs: Any) -> bool:
    """`Masking` looks along the last axis alone, and casts its input."""
    return getattr(inputs, "ndim", None) == 3 and inputs.dtype == masking.compute_dtype
