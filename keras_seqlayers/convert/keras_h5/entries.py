"""The layers that a file lists, and the kinds of them that import."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from keras_seqlayers.convert.errors import GraphImportError

RECURRENT = {"LSTM", "GRU", "SimpleRNN", "CuDNNLSTM", "CuDNNGRU"}
MERGES = {"Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate"}
PASS_MASKS = {
    *("Dense", "Activation", "ActivityRegularization", "BatchNormalization", "LayerNormalization"),
    *("Dropout", "SpatialDropout1D", "SpatialDropout2D", "AlphaDropout", "GaussianDropout"),
    *("GaussianNoise", "ELU", "LeakyReLU", "PReLU", "ReLU", "ThresholdedReLU", "Softmax"),
}
ATTENTION = {"Attention", "AdditiveAttention"}
WINDOWS = {
    f"{kind}{rank}D"
    for kind in ("Conv", "SeparableConv", "DepthwiseConv", "MaxPooling", "AveragePooling")
    for rank in (1, 2)
}
# Those that compute in Keras 3 what they did before.
KNOWN = {
    *(RECURRENT | MERGES | PASS_MASKS | ATTENTION | WINDOWS),
    *("Embedding", "Masking", "Dot", "Flatten", "Reshape", "Permute", "RepeatVector"),
    *(
        f"{kind}{rank}D"
        for kind in ("GlobalMaxPooling", "GlobalAveragePooling", "ZeroPadding", "Cropping")
        for rank in (1, 2)
    ),
    *("UpSampling1D", "UpSampling2D", "Normalization"),
}


@dataclass(frozen=True, eq=False)
class Entry:
    """A layer or a model, as the file has it."""

    kind: str
    name: str
    config: Any

    @classmethod
    def of(cls, spec: dict[str, Any]) -> "Entry":
        kind, config = spec["class_name"], spec["config"]
        name = spec.get("name") or (isinstance(config, dict) and config.get("name")) or kind.lower()
        if (
            kind == "RNN"
            and (cell := config["cell"])["class_name"].removesuffix("Cell") in RECURRENT
        ):
            kind = cell["class_name"].removesuffix("Cell")
            config = cell["config"] | {key: config[key] for key in config if key != "cell"}
        return cls(kind, name, config)

    @property
    def is_model(self) -> bool:
        return self.kind in ("Sequential", "Model", "Functional")

    @cached_property
    def specs(self) -> list[dict[str, Any]]:
        """Those of the layers that it holds. An old `Merge` can hold whole models."""
        if isinstance(self.config, list):
            return self.config
        if self.is_model or self.kind == "Merge":
            return self.config.get("layers", [])
        if self.kind not in ("TimeDistributed", "Bidirectional"):
            return []
        return [self.config[key] for key in ("layer", "backward_layer") if self.config.get(key)]

    @cached_property
    def parts(self) -> list["Entry"]:
        return list(map(Entry.of, self.specs))

    @cached_property
    def makes_masks(self) -> bool:
        is_own = self.kind == "Masking" or (self.kind == "Embedding" and self.config["mask_zero"])
        return is_own or any(part.makes_masks for part in self.parts)

    @property
    def is_frozen(self) -> bool:
        return isinstance(self.config, dict) and not self.config.get("trainable", True)

    @property
    def holds_frozen(self) -> bool:
        return self.is_frozen or any(part.holds_frozen for part in self.parts)

    def refusal(self, reason: str, remedy: str = "") -> GraphImportError:
        remedy = remedy or (
            "Write it for Keras 3, as a layer or a function, and pass that to `import_model` as "
            f"`custom_objects={{{self.name!r}: ...}}`."
        )
        return GraphImportError(f"The layer {self.name!r} ({self.kind}) {reason}. {remedy}")
