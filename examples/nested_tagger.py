"""Tag words from their characters and their neighbours, with uneven lengths at both levels.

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


def encode(sentences):
    """For each sentence, a list of character ids for each word, and a list of tags."""
    ids = [[[ord(letter) - ord("a") for letter in word] for word, _ in each] for each in sentences]
    return ids, [[TAGS.index(tag) for _, tag in each] for each in sentences]


keras.utils.set_random_seed(0)
model = ksl.Sequential(
    [
        keras.Input((None, None), dtype="int32"),  # words, and the characters of each
        keras.layers.Embedding(26, 16),
        ksl.TimeDistributedFF(ksl.BlockLSTM(24, return_sequences=False)),
        ksl.Bidirectional(ksl.BlockLSTM(16)),
        keras.layers.Dense(len(TAGS), activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(*encode([make_sentence() for _ in range(640)]), epochs=4, verbose=0)

test = [make_sentence() for _ in range(192)]
_, accuracy = model.evaluate(*encode(test), verbose=0)
print(f"{accuracy:.1%} of the words in {len(test)} new sentences are tagged correctly")

words = [word for word, _ in test[0]]
alone, in_batch = (model.predict(encode(part)[0], verbose=0)[0] for part in (test[:1], test))
print(*(f"{word}/{TAGS[tag]}" for word, tag in zip(words, alone.argmax(-1), strict=True)))
difference = np.abs(alone - in_batch).max()
print(f"In a batch with other sentences, its probabilities change by {difference:.0e}")
if accuracy < 0.98 or not difference < 1e-5:
    raise SystemExit("The tagger did not learn its task, or padding changed its result.")
