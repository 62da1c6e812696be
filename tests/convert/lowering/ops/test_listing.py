"""The list in docs/ops.md. To renew it: `python -m tests.convert.lowering.ops.test_listing`."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

from keras_seqlayers.convert.importer import supported_ops
from keras_seqlayers.convert.lowering.ops import OPS

PAGE = Path(__file__).parents[4] / "docs" / "ops.md"
FAMILIES = {
    "recurrent": "Recurrent",
    "cudnn": "cuDNN",
    "networks": "Convolution, pooling, normalisation",
    "audio": "Audio",
    "arithmetic": "Arithmetic, reductions, products",
    "division": "Quotients and rounding",
    "arrays": "Shapes and rearranging",
    "indexing": "Slices and gathers",
    "lists": "TensorArrays and tensor lists",
    "structure": "Values, loops and conds",
}
COMPOSITE = {"BatchNormalization", "Dropout", "GreedyLabels"}  # passes make these


def family_of(name):
    if name not in OPS:
        return "structure"
    translate = OPS[name].translate
    return getattr(translate, "func", translate).__module__.rpartition(".")[2]


def current_page():
    names = defaultdict(list)
    for name in sorted(supported_ops() - COMPOSITE):
        names[FAMILIES[family_of(name)]].append(f"`{name}`")
    rows = "".join(f"| {title} | {', '.join(names[title])} |\n" for title in FAMILIES.values())
    page, count = re.subn(r"(\| Family \| Ops \|\n.*\n)(\|.*\n)*", rf"\1{rows}", PAGE.read_text())
    assert count == 1
    return page


@pytest.mark.one_backend
def test_the_docs_list_the_table():
    assert PAGE.read_text() == current_page(), __doc__


if __name__ == "__main__":
    PAGE.write_text(current_page())
