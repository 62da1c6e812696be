"""Runs the code in the README, the manual and the docstrings."""

import doctest
import inspect
import re
import shlex
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_seqlayers as ksl
from keras_seqlayers import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
ONLY_ON = re.compile(r"# KERAS_BACKEND=(\w+)")
PUBLIC = {name: getattr(ksl, name) for name in ksl.__all__}
for module in "activations", "losses", "metrics", "padding_rules":
    PUBLIC |= {f"{module}.{n}": getattr(PUBLIC[module], n) for n in PUBLIC[module].__all__}

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))


@pytest.fixture
def _beside_the_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@every_page
@pytest.mark.usefixtures("_beside_the_examples")
def test_code_runs(page):
    namespace, text = {"__name__": page.stem}, page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "console":
            for line in re.findall(r"^\$ keras-seqlayers (.*)", code, re.MULTILINE):
                assert cli.main(shlex.split(line)) == 0
        elif (only := ONLY_ON.match(code)) is None or only[1] == keras.backend.backend():
            lines_before = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(lines_before + code, page, "exec"), namespace)


@every_page
@pytest.mark.one_backend
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", [name for name in PUBLIC if not inspect.ismodule(PUBLIC[name])])
@pytest.mark.usefixtures("_beside_the_examples")
def test_docstring_example_is_right(name):
    namespace = {"__name__": "example", "keras": keras, "np": np, **PUBLIC}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, namespace, name, None, 0)
    assert test.examples
    assert doctest.DocTestRunner().run(test).failed == 0
