"""A language in which each character is a short tone of its own pitch."""

import numpy as np

ALPHABET = " abcdefghijklmnopqrstuvwxyz'"  # that of DeepSpeech's English models
RATE = 16000
PITCHES = 700 * (np.geomspace(1.5, 9, len(ALPHABET)) - 1)  # 350 to 5,600 Hz, even in mel


def random_text(rng, shortest=3, longest=8):
    return "".join(rng.choice(list(ALPHABET), rng.integers(shortest, longest + 1)))


def speak(text, rng, pitch=1.0, rate=RATE):
    """Samples between -1 and 1. Pace, loudness and noise vary. Another `pitch` is a new voice."""

    def span(shortest, longest):
        return np.arange(0, rng.uniform(shortest, longest), 1 / rate)

    parts = [0 * span(0, 0.15)]
    for character in text:
        hertz = pitch * PITCHES[ALPHABET.index(character)] * rng.uniform(0.99, 1.01)
        seconds = span(0.06, 0.12)
        fade = np.clip(np.minimum(seconds, seconds[::-1]) / 0.01, 0, 1)
        parts += [fade * np.sin(2 * np.pi * hertz * seconds), 0 * span(0.04, 0.08)]
    clean = np.concatenate([*parts, 0 * span(0, 0.15)])
    noise = rng.normal(0, 10 ** rng.uniform(-3.5, -1.3), len(clean))
    return (rng.uniform(0.1, 0.7) * (clean + noise)).astype("float32")
