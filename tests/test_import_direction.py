"""The package's modules import one way."""

import ast
import graphlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.one_backend

PACKAGE = Path(__file__).parents[1] / "keras_seqlayers"
# Each may import only those after it.
PARTS = [
    *("cli", "convert", "models", "runtime", "losses", "metrics", "scoring", "layers", "ctc"),
    *("crf", "padding", "lstm", "loops", "packing", "faults", "export"),
]
PADDING = ["unwrapped", "boundary", "planner", "custom", "rules", "plan", "masks"]
STAGES = [
    *(
        "inspection",
        "verify",
        "formats",
        "keras_h5",
        "dl4j",
        "layered",
        "importer",
        "prepare",
        "sizing",
        "building",
        "folds",
        "lowering",
        "symbolic",
    ),
    *("readers", "graph", "report", "free_sizes", "errors"),
]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = [
    (
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts),
        name.removeprefix("keras_seqlayers."),
    )
    for path in sorted(PACKAGE.rglob("*.py"))
    for name in imported_by(path)
]


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize(
    "order",
    [PARTS, [f"padding.{part}" for part in PADDING], [f"convert.{part}" for part in STAGES]],
)
def test_no_part_imports_an_earlier_one(order):
    for index, part in enumerate(order):
        earlier = order[:index]
        names = [
            n for module, n in IMPORTS if within(module, part) and not within(module, *earlier)
        ]
        assert names
        assert [name for name in names if within(name, *earlier)] == []


@pytest.mark.parametrize(
    ("folder", "runner"),
    [("convert.prepare", "convert.prepare.pipeline"), ("convert.folds", "convert.folds.order")],
)
def test_passes_do_not_import_one_another(folder, runner):
    names = (name for module, name in IMPORTS if module == runner and within(name, folder))
    passes = {".".join(name.split(".")[:3]) for name in names}
    assert len(passes) > 1
    assert [pair for pair in IMPORTS if pair[0] in passes and within(pair[1], *passes)] == []


def test_only_the_importer_and_the_accelerators_import_a_backend():
    others = ["export", "lstm", "convert.verify.precision"]
    allowed = {"tensorflow": ["convert", "lstm", "loops", "export"], "jax": others}
    for backend in "tensorflow", "jax":
        allowed[backend] = [*allowed[backend], "models.accelerators"]
    allowed["torch"] = [*others, "padding.masks.on_torch"]
    for backend, parts in allowed.items():
        modules = {module for module, name in IMPORTS if within(name, backend)}
        assert [module for module in modules if not within(module, *parts)] == []


def test_one_package_holds_all_that_is_private_to_keras():
    modules = (module for module, name in IMPORTS if within(name, "keras.src"))
    assert {module.partition(".")[0] for module in modules} == {"internals"}


def test_no_modules_import_one_another_in_a_circle():
    modules = {module.removesuffix(".__init__") for module, _ in IMPORTS}
    graph = {module: set() for module in modules}
    for module, name in IMPORTS:
        importer = module.removesuffix(".__init__")
        graph[importer] |= {name if name in modules else name.rpartition(".")[0]} - {importer}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100
