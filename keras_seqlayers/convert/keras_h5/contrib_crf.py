"""The CRF of keras-contrib, which has a dense layer in it, and energies in place of scores."""

import keras
import numpy as np
from keras import ops

from keras_seqlayers.convert.keras_h5.configs import Upgrade
from keras_seqlayers.convert.keras_h5.entries import Entry
from keras_seqlayers.convert.keras_h5.flow import Flow
from keras_seqlayers.convert.keras_h5.weights import Arrays, Taker
from keras_seqlayers.layers.crf import CRF
from keras_seqlayers.runtime.unbroken_steps import UnbrokenSteps

_OR_OURS = (
    "To decode by the exact algorithm instead, which may give other tags, pass "
    "`custom_objects={'CRF': keras_seqlayers.CRF}` to `import_model`."
)


def is_one(entry: Entry) -> bool:
    return entry.kind == "CRF" and {"learn_mode", "test_mode", "use_boundary"} <= set(entry.config)


class ContribCRF:
    """Ours, behind a dense layer. With a mask, keras-contrib never adds its right boundary."""

    def __init__(self, entry: Entry, upgrade: Upgrade, is_masked: bool) -> None:
        self.entry, self.is_masked, config = entry, is_masked, entry.config
        is_soft = config["test_mode"] == "marginal"
        if upgrade.stand_in(entry) is CRF:
            upgrade.record("custom", "Decodes by the exact algorithm", entry.name)
        elif is_soft:
            raise entry.refusal("computes marginals that are not those of a CRF", _OR_OURS)
        elif not is_masked:
            raise entry.refusal("has no mask, and then does not find the best last tag", _OR_OURS)
        self.dense = keras.layers.Dense(
            config["units"],
            upgrade.activation(entry, config["activation"]),
            config["use_bias"],
            name=upgrade.free_name(f"{entry.name}_energies"),
        )
        self.crf = CRF(return_marginals=is_soft, name=upgrade.free_name(entry.name))

    def __call__(self, x: Flow) -> Flow:
        scores = ops.negative(self.dense(x.exact))
        if x.mask is None:
            return self._one_hot(Flow(self.crf(scores)))
        # A masked step between real ones would cut the chain there.
        tags = self.crf(UnbrokenSteps()([scores, x.mask]), mask=x.mask)
        return self._one_hot(Flow(tags, x.mask, (x.mask,)))

    def _one_hot(self, y: Flow) -> Flow:
        return (
            y if self.crf.return_marginals else Flow(ops.one_hot(y.exact, self.dense.units), y.mask)
        )

    def taker(self) -> Taker:
        config = self.entry.config
        count = 2 + bool(config["use_bias"]) + 2 * bool(config["use_boundary"])
        variables = [*self.dense.weights, *self.crf.weights]
        return Taker(self.entry, variables, count, self._converted)

    def _converted(self, arrays: Arrays) -> Arrays:
        kernel, chain, *rest = arrays
        bias = [rest.pop(0)] if self.dense.use_bias else []
        left, right = rest or np.zeros((2, len(chain)))
        return [kernel, *bias, -chain, -left, np.zeros_like(right) if self.is_masked else -right]
