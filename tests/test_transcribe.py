"""examples/transcribe.py on its user's own files."""

import importlib
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scipy.io import wavfile

from tests.convert.files.helpers import memmapped

pytestmark = pytest.mark.one_backend
v1 = tf.compat.v1


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("transcribe")


@pytest.fixture
def run(example, monkeypatch, capsys):
    def with_arguments(*arguments):
        monkeypatch.setattr(sys, "argv", ["transcribe.py", *map(str, arguments)])
        example.main()
        return dict(line.split(": ") for line in capsys.readouterr().out.splitlines())

    return with_arguments


@pytest.fixture
def graph_def(example):
    return v1.GraphDef.FromString(example.deepspeech.TONE_MODEL.read_bytes())


def speak(example, text, rate=16000):
    return example.tones.speak(text, np.random.default_rng(0), rate=rate)


def test_a_package_and_each_kind_of_wav(example, run, graph_def):
    Path("model.pbmm").write_bytes(memmapped(graph_def, with_lengths=True))
    right = speak(example, "stereo", 44100)
    wavfile.write("stereo", 44100, np.int16(np.stack([0 * right, right], 1) * 32767))
    wavfile.write("float", 22050, speak(example, "float", 22050))
    wavfile.write("byte", 16000, np.uint8(np.round(speak(example, "byte") * 128 + 128)))
    with wave.open("wide", "wb") as file:
        file.setparams((1, 3, 48000, 0, "NONE", ""))
        samples = (speak(example, "wide", 48000) * 2**23).astype("<i4")
        file.writeframes(samples[:, None].view("uint8")[:, :3].tobytes())
    empty = {"none": 0, "short": 100, "silence": 16000}
    for name, count in empty.items():
        wavfile.write(name, 16000, np.zeros(count, "int16"))
    spoken = {name: name for name in ("stereo", "float", "byte", "wide")}
    assert run("model.pbmm", *spoken, *empty) == spoken | dict.fromkeys(empty, "")


@pytest.mark.parametrize("content", [b"", b"ID3 and more", b"RIFF", b"RIFF\4\0\0\0WAVE"])
def test_what_is_no_wav_is_named(example, content):
    Path("song.wav").write_bytes(content)
    with pytest.raises(SystemExit, match=r"song\.wav is not a WAV file"):
        example.read_wav("song.wav", 16000)


def test_release_0_5_has_its_state_in_variables_and_no_alphabet(example, run, graph_def):
    with tf.Graph().as_default() as graph:
        names = [f"previous_state_{part}" for part in "ch"]
        states = {n: v1.get_variable(n, [1, 48], use_resource=False) for n in names}
        kept = v1.graph_util.extract_sub_graph(
            graph_def, ["logits", "new_state_c", "new_state_h", "mfccs"]
        )
        renamed = {"logits": "Softmax"} | {name: f"unused_{name}" for name in names}
        for node in kept.node:
            node.name = renamed.get(node.name, node.name)
            node.input[:] = [renamed.get(name, name) for name in node.input]
        fed = {f"unused_{name}": state.value() for name, state in states.items()}
        ends = ["Softmax:0", "new_state_c:0", "new_state_h:0"]
        scores, *new = tf.import_graph_def(kept, fed, ends, name="")
        with tf.control_dependencies(list(map(v1.assign, states.values(), new))):
            tf.identity(scores, "logits")
        resets = [v1.assign(state, tf.zeros([1, 48])) for state in states.values()]
        tf.group(resets, name="initialize_state")
    old = v1.graph_util.extract_sub_graph(
        graph.as_graph_def(), ["logits", "mfccs", "initialize_state"]
    )
    settings = old.node.add(name="model_metadata", op="NoOp").attr
    for name, value in ("sample_rate", 16000), ("feature_win_len", 32), ("feature_win_step", 20):
        settings[name].i = value
    Path("old.pb").write_bytes(old.SerializeToString())
    Path("alphabet.txt").write_text("\n".join(["# A comment", *example.tones.ALPHABET, ""]))
    for text in ("one", "and two"):
        wavfile.write(text, 16000, speak(example, text))
    with pytest.raises(SystemExit, match="--alphabet"):
        run("old.pb", "one")
    heard = run("old.pb", "one", "and two", "--alphabet", "alphabet.txt")
    assert heard == {"one": "one", "and two": "and two"}
