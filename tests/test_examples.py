"""Each example checks its own result, and exits with an error if that is wrong."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_succeeds(example, tmp_path):
    subprocess.run([sys.executable, example], cwd=tmp_path, check=True)
