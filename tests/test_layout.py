"""The rules of docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

import bnc

PACKAGE = Path(bnc.__file__).parent
LAYERS = [
    *("errors", "_utils", "head", "nn", "inputs", "backbones", "outputs", "features"),
    *("statistics", "estimation", "methods", "history", "origins", "model", "serialization"),
    *("export", "pipeline", "web", "benchmark", "classifier", "cli", "__main__"),
]
AUTO_INTERNALS = {"source_classifier", "views", "self_training", "few_shot", "open_set"}
MODULES = [file for file in sorted(PACKAGE.rglob("*.py")) if file != PACKAGE / "__init__.py"]


def get_layer(file):
    return file.relative_to(PACKAGE).with_suffix("").parts[0]


def list_imports(file):
    """Return the parts after `bnc.` of each name that `file` imports from the package."""
    names = []
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    return [name.split(".")[1:] for name in names if name.startswith("bnc.")]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_earlier_layers(layer):
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], "__version__"}
    for file in (file for file in MODULES if get_layer(file) == layer):
        assert {parts[0] for parts in list_imports(file)} <= allowed, file


def test_every_module_belongs_to_a_layer():
    assert set(map(get_layer, MODULES)) == set(LAYERS)


def test_the_architecture_page_lists_the_layers_in_order():
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text(encoding="utf-8")
    section = page.split("## Layers")[1].split("\n## ")[0]
    cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    assert [*re.findall(r"`(\w+)", cells), "__main__"] == LAYERS


def test_only_methods_import_the_internals_of_auto():
    assert {file.stem for file in MODULES if get_layer(file) == "methods"} >= AUTO_INTERNALS
    for file in (file for file in MODULES if get_layer(file) != "methods"):
        imported = {parts[1] for parts in list_imports(file) if parts[0] == "methods" and parts[1:]}
        assert imported.isdisjoint(AUTO_INTERNALS), file
