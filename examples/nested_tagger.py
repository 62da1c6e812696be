"""Tag words from their characters and their neighbours, with padding at both levels.

The language is made up here. A word's ending gives its tag, except for "-s", which marks a noun
after a determiner or an adjective and a verb after a noun. Stems are random, so the test words are
new: the model needs both the characters and the sentence.
"""

import string

import keras
import numpy as np

import keras_seqlayers as ksl

ENDINGS = {
    "determiner": ["the"],
    "adjective": ["ful", "ive"],
    "noun": ["ion", "s"],
    "verb": ["ed", "s"],
    "adverb": ["ly"],
}
TAGS = list(ENDINGS)
rng = np.random.default_rng(0)


def make_word(tag):
    letters = 0 if tag == "determiner" else rng.integers(2, 6)
    return "".join(rng.choice(list(string.ascii_lowercase), letters)) + rng.choice(ENDINGS[tag])


def make_sentence():
    def noun_phrase():
        return ["determiner", *["adjective"] * rng.integers(3), "noun"]

    tags = [*noun_phrase(), "verb", *noun_phrase() * rng.integers(2), *["adverb"] * rng.integers(2)]
    return [(make_word(tag), tag) for tag in tags]


def encode(sentences, words=10, characters=8):
    """Character ids (sentence, word, character) with 0 as padding, and tags (sentence, word)."""
    ids = np.zeros((len(sentences), words, characters), "int32")
    tags = np.zeros(ids.shape[:2], "int32")
    for row, sentence in enumerate(sentences):
        for position, (word, tag) in enumerate(sentence):
            ids[row, position, : len(word)] = [ord(letter) - ord("a") + 1 for letter in word]
            tags[row, position] = TAGS.index(tag)
    return ids, tags


keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((None, None), dtype="int32"),
        # The mask is (sentence, word, character)...
        ksl.TimeDistributedFF(keras.layers.Embedding(27, 16, mask_zero=True)),
        # ...and from here on (sentence, word): a word is real if any of its characters is.
        ksl.TimeDistributedFF(ksl.LastTimeStep(ksl.BlockLSTM(24))),
        ksl.Bidirectional(ksl.BlockLSTM(16)),
        ksl.TimeDistributedFF(keras.layers.Dense(len(TAGS), activation="softmax")),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(*encode([make_sentence() for _ in range(640)]), epochs=4, verbose=0)

test = [make_sentence() for _ in range(192)]
_, accuracy = model.evaluate(*encode(test), verbose=0)
print(f"{accuracy:.1%} of the words in {len(test)} new sentences are tagged correctly")

words = [word for word, _ in test[0]]
tight = model.predict_on_batch(encode(test[:1], len(words), max(map(len, words)))[0])[0]
loose = model.predict_on_batch(encode(test[:1], 30, 20)[0])[0, : len(words)]
print(*(f"{word}/{TAGS[tag]}" for word, tag in zip(words, tight.argmax(-1), strict=True)))
difference = np.abs(tight - loose).max()
print(f"Padding it to 30 words of 20 characters changes the probabilities by {difference:.0e}")
if accuracy < 0.98 or not difference < 1e-5:
    raise SystemExit("The tagger did not learn its task, or padding changed its result.")
