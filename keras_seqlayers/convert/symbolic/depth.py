"""How many layers lie on a path through the values."""

from keras_seqlayers.convert.symbolic.values import Value, walk

# Keras walks a model's layers recursively, so a deeper one is made of nested models.
MAX_DEPTH = 200


def stands_alone(value: Value) -> bool:
    """Whether a value gets a layer to itself: a native one, an LSTM, a loop or a cond."""
    return value.op in ("layer", "lstm") or "binds" in value.params


def is_deep(outputs: list[Value]) -> bool:
    """Whether a path may lead through more layers than one Keras model can have on it."""
    depths: dict[Value, int] = {}
    for value in walk(outputs):
        before = max((depths[arg] for arg in value.args), default=1)
        depths[value] = before + 2 * stands_alone(value)  # itself, and the ops that follow it
    return max(depths.values()) > MAX_DEPTH
