"""A padded sequence that is run in chunks equals one pass."""

import keras
import numpy as np
import pytest

import keras_seqlayers as ksl
from tests.helpers import (
    MASK,
    array,
    both_lstms,
    close,
    model_of,
    no_lost_masks,
    normal,
    padded,
    reloaded,
)

pytestmark = no_lost_masks

# The first chunk of one row and the second of another are all padding.
X = padded(normal(3, 3, 2), np.pad(MASK, [(0, 0), (0, 1)]), 0)
CHUNKS = np.split(X, 3, axis=1)


@both_lstms
def test_explicit_state(lstm):
    inputs = [keras.Input((None, 2)), keras.Input((2,)), keras.Input((2,))]
    layer = ksl.MaskZero(lstm(2, return_sequences=True, return_state=True))
    model = keras.Model(inputs, layer(inputs[0], initial_state=inputs[1:]))
    state, parts = [np.zeros((4, 2), "float32")] * 2, []
    whole, *final = model.predict_on_batch([X, *state])
    for chunk in CHUNKS:
        part, *state = model.predict_on_batch([chunk, *state])
        parts.append(part)
    close(np.concatenate(parts, 1), whole)
    close(np.stack(state), np.stack(final))


@both_lstms
def test_state_is_carried_reset_and_set(lstm, tmp_path):
    stack = keras.Sequential([lstm(2, return_sequences=True, stateful=True) for _ in range(2)])
    model = reloaded(model_of(ksl.MaskZero(stack), batch_size=4), tmp_path)
    layer = model.layers[-1]
    whole = model.predict(X, verbose=0)

    layer.reset_state()
    first = model.predict(CHUNKS[0], verbose=0)
    saved = [array(state).copy() for state in layer.states]
    for _ in range(2):
        rest = [model.predict_on_batch(chunk) for chunk in CHUNKS[1:]]
        close(np.concatenate([first, *rest], 1), whole)
        layer.reset_state(saved)
    with pytest.raises(ValueError, match=r"`states` must hold.*Received: shapes \[\(4, 2\)\]"):
        layer.reset_state(saved[:1])


@both_lstms
def test_both_directions_carry_their_state(lstm):
    layer = ksl.Bidirectional(lstm(2, return_sequences=True, stateful=True))
    model = model_of(ksl.MaskZero(), layer, batch_size=4)
    whole = model.predict_on_batch(X)
    assert all(array(state).any() for state in layer.states)
    layer.reset_state()
    chunks = np.concatenate([model.predict_on_batch(chunk) for chunk in CHUNKS], 1)
    close(chunks[..., :2], whole[..., :2])  # the backward half cannot see later chunks
