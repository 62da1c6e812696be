"""Each example checks its own result, and exits with an error if that is wrong."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
# One backend each, since all on all three would take a quarter of an hour. The rest run on Torch.
BACKENDS = {
    "quick_start": "tensorflow",
    "fine_tune": "tensorflow",
    "streaming": "jax",
    "transcribe": "jax",
}


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_succeeds(example, tmp_path):
    environment = os.environ | {"KERAS_BACKEND": BACKENDS.get(example.stem, "torch")}
    subprocess.run([sys.executable, example], cwd=tmp_path, env=environment, check=True)
