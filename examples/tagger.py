"""Finds names in sentences of raw words, through their characters, a BiLSTM and a CRF.

The sentences are made up here, and so is every name in them. People and places are spelt alike, so
the model needs both the characters of a word and its neighbours.
"""

import keras
import numpy as np

import keras_seqlayers as ksl

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
PHRASES = ["PER lives in LOC", "we met PER near LOC", "the road to LOC is long", "PER thanked PER"]
rng = np.random.default_rng(0)


def make_sentence():
    words, tags = [], []
    for part in " and ".join(rng.choice(PHRASES, rng.integers(1, 4))).split():
        if part.islower():
            words, tags = [*words, part], [*tags, "O"]
            continue
        for prefix in "BII"[: rng.integers(1, 4)]:
            words.append("".join(rng.choice(list("aeiklmnorstu"), rng.integers(3, 9))).title())
            tags.append(f"{prefix}-{part}")
    return words, tags


def encode(sentences):
    """Each word as its bytes."""
    return [[list(word.encode()) for word in words] for words in sentences]


def make_data(count):
    sentences, tags = zip(*(make_sentence() for _ in range(count)), strict=True)
    return encode(sentences), [[TAGS.index(tag) for tag in row] for row in tags]


def entities(words, ids):
    found = []
    for word, tag in zip(words, (TAGS[index] for index in ids), strict=True):
        found += [(tag[2:], [])] if tag[0] == "B" else []
        if tag != "O":  # the CRF puts no I before a B
            found[-1][1].append(word)
    return [f"{' '.join(name)} ({kind})" for kind, name in found]


keras.utils.set_random_seed(0)
model = ksl.Sequential(
    [
        keras.Input((None, None), dtype="int32"),  # words, and the characters of each
        keras.layers.Embedding(256, 16),
        ksl.TimeDistributedFF(ksl.Bidirectional(ksl.BlockLSTM(16, return_sequences=False))),
        ksl.Bidirectional(ksl.BlockLSTM(24)),
        keras.layers.Dense(len(TAGS)),
        ksl.CRF(tags=TAGS),
    ]
)
model.compile(keras.optimizers.Adam(0.02), ksl.losses.CRF(), metrics=[ksl.metrics.EntityF1(TAGS)])
model.fit(*make_data(640), epochs=4, verbose=2)
model.save("tagger.keras")

model = keras.saving.load_model("tagger.keras")
_, f1 = model.evaluate(*make_data(200), verbose=0)
words = ["we", "met", "Koru", "Talim", "near", "Sena"]
found = entities(words, model.predict(encode([words]), verbose=0)[0])
print(f"F1 on new names: {f1:.3f}. In {' '.join(words)!r}:", *found, sep="\n  ")
assert f1 > 0.98
assert found == ["Koru Talim (PER)", "Sena (LOC)"]
