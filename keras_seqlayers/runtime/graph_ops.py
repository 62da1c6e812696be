"""The layers that hold what an imported graph has besides native layers."""

import copy
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers import internals
from keras_seqlayers.export import refuse_tracing
from keras_seqlayers.runtime import program as programs
from keras_seqlayers.runtime.cut_guard import CutGuard
from keras_seqlayers.runtime.kernels import available
from keras_seqlayers.saved_format import VersionedLayer, register
from keras_seqlayers.types import Tensor

_ONLY_MOVE = ("reshape", "transpose", "copy", "cast", "beside")


@dataclass(frozen=True)
class _Definition:
    """Keeps the config's lists and dicts from Keras and TensorFlow, which would track each one."""

    program: programs.Program
    weight_specs: list[dict[str, Any]]
    output_specs: list[dict[str, Any]]
    input_shapes: list[list[int | None]] | None


@register
class GraphOps(VersionedLayer):
    """A connected run of a graph's ordinary ops. `import_tf_graph` makes these.

    Args:
        program: The steps, which can name only ops of the table. See `runtime.program`.
        weight_specs: The `name`, `shape`, `dtype` and `trainable` of each weight. The program
            knows them as `w0`, `w1` and so on.
        output_specs: The `shape` and `dtype` of each output, and as `mask` the index of the
            input whose mask it keeps, or None.
        whole_batch: Whether cutting a model's inputs along axis 0 may change this layer's result.
            `predict` then raises where it would cut them, whichever model holds the layer.
        fixed_batch_size: The only number of rows that the graph takes, if it has one. `predict`
            may cut the inputs into batches of that size.
        input_shapes: The shape of each input at that number of rows. Others are refused.

    Call arguments:
        inputs: A tensor or a list of them, as the program has inputs.
    """

    def __init__(
        self,
        program: programs.Program,
        weight_specs: list[dict[str, Any]],
        output_specs: list[dict[str, Any]],
        whole_batch: bool = False,
        fixed_batch_size: int | None = None,
        input_shapes: list[list[int | None]] | None = None,
        **kwargs: Any,
    ) -> None:
        # The graph's own dtypes hold, whatever the policy.
        super().__init__(**{"dtype": "float32", **kwargs, "autocast": False})
        programs.check(program)
        self._definition = _Definition(program, weight_specs, output_specs, input_shapes)
        self.whole_batch, self.fixed_batch_size = whole_batch, fixed_batch_size
        self.stored = [self._add_stored(**spec) for spec in weight_specs]
        self.built = True

    def _add_stored(self, name: str, shape: list[int], dtype: str, trainable: bool) -> Any:
        # TensorFlow has no int32 variables on a GPU.
        is_widened = dtype == "int32" and keras.backend.backend() == "tensorflow"
        return self.add_weight(
            shape=tuple(shape),
            initializer="zeros",
            dtype="int64" if is_widened else available(dtype),
            trainable=trainable,
            autocast=False,
            name=name,
        )

    @property
    def op_names(self) -> list[str]:
        """The op of every step, in order."""
        return [step["op"] for step in programs.all_steps(self._definition.program)]

    @property
    def last_kernels(self) -> list[str | None]:
        """For each output, the op that computes its values, before any that only move them."""
        makers = {y: step for step in self._definition.program["steps"] for y in step["outputs"]}
        found = []
        for name in self._definition.program["outputs"]:
            while name in makers and makers[name]["op"] in _ONLY_MOVE:
                name = makers[name]["inputs"][0]
            found.append(makers[name]["op"] if name in makers else None)
        return found

    @property
    def mask_sources(self) -> list[int | None]:
        """For each output, the input whose mask it keeps."""
        return [spec["mask"] for spec in self._definition.output_specs]

    @internals.keeping_weights
    def call(self, inputs: Any) -> Any:
        refuse_tracing()
        given = tree.flatten(inputs)
        self._check_sizes(given)
        if self.whole_batch:
            guard = CutGuard(self.name, self.fixed_batch_size)
            guard.watch_predict()
            if shapes := self._definition.input_shapes:
                given = list(map(guard.with_shape, given, shapes))
        pairs = enumerate(zip(self.stored, self._definition.weight_specs, strict=True))
        weights = {
            f"w{i}": ops.cast(ops.convert_to_tensor(w), available(spec["dtype"]))
            for i, (w, spec) in pairs
        }
        outputs: list[Tensor] = []
        results = programs.run(self._definition.program, weights, *given)
        for result, spec in zip(results, self._definition.output_specs, strict=True):
            output = ops.cast(result, available(spec["dtype"]))  # Keras's ops narrow 64-bit types
            # A step that changes nothing may return its argument, and with it that one's mask.
            shared = any(output is other for other in (*given, *weights.values(), *outputs))
            outputs.append(ops.copy(output) if shared else output)
        return _bare_if_single(outputs)

    def _check_sizes(self, given: list[Tensor]) -> None:
        """The program has the graph's fixed sizes built in. JAX's loops check no model's inputs."""
        for x, declared in zip(given, internals.declared_inputs(self), strict=False):
            sizes = zip(tuple(x.shape)[1:], declared.shape[1:], strict=False)
            if any(type(own) is type(size) is int and own != size for own, size in sizes):
                raise ValueError(
                    f"The imported layer {self.name!r} takes tensors of shape {declared.shape}. "
                    "For other lengths, import the file with None for that size in `inputs`. "
                    f"Received: a tensor of shape {tuple(x.shape)}"
                )

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if previous_mask is None:
            return None
        masks = tree.flatten(previous_mask)
        return _bare_if_single([None if i is None else masks[i] for i in self.mask_sources])

    def compute_output_spec(self, inputs: Any) -> Any:
        specs = self._definition.output_specs
        return _bare_if_single([keras.KerasTensor(s["shape"], s["dtype"]) for s in specs])

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **copy.deepcopy(vars(self._definition))}
        if self.whole_batch:
            return config | {"whole_batch": True, "fixed_batch_size": self.fixed_batch_size}
        del config["input_shapes"]
        return config


@register
class GraphLoop(GraphOps):
    """A graph's while loop, which scans its body over time. It owns the weights in that body."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Torch's compiler would unroll the loop for each length, taking a minute for a few steps.
        self.supports_jit = keras.backend.backend() != "torch"


def _bare_if_single(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items
