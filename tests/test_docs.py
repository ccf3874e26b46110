"""The docs' links resolve, and their examples run, in order, with a tiny backbone under every name.

Each page starts in a directory that holds `photos/{studio,field}/<class>/*.png`, the models
`studio.safetensors` and `field.safetensors`, a checkpoint directory `my-checkpoint`, its
`their-predictions.csv`, `classes.txt` and the unlabelled images `next-week`. The page on
importing also gets the classifiers `my.pth` and `my.onnx`.
"""

import ast
import csv
import re
import runpy
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import samples
from PIL import Image, ImageOps

import bnc
from bnc import Classifier, backbones, cli, methods
from bnc.cli.app import build_program
from bnc.outputs.tables import write_labels

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https://)([^)#]*)#?([^)]*)\)")
README = ROOT / "README.md"
PAGES = {
    page: page.read_text(encoding="utf-8") for page in (README, *sorted(ROOT.glob("docs/**/*.md")))
}
# These need a cluster, a GPU, the hub, a browser, the user's own data or shell, so only their
# syntax is checked.
CANNOT_RUN = re.compile(
    r"--ray|--device (cuda|mps)|-completion|benchmark (?!photos )|\b[A-Z]{4}|\$"
    r"|^import \S+/|^review "
)


@pytest.fixture
def workspace(page, tmp_path, monkeypatch, tiny, tiny_teacher, tiny_checkpoint):
    for name, entry in backbones.CATALOGUE.items():
        if name != backbones.DEFAULT_BACKBONE:
            monkeypatch.setitem(backbones.CATALOGUE, name, replace(entry, backbone=tiny))
    monkeypatch.chdir(tmp_path)
    # The guide asks for as many labels as a reader should give.
    studio, field = samples.write_photos(tmp_path, per_class=120 if page.stem == "guide" else 8)
    Path("next-week").mkdir()
    for image in field.glob("*/[0-7].png"):
        ImageOps.mirror(Image.open(image)).save(f"next-week/{image.parent.name}-{image.name}")
    model = Classifier().fit(studio)
    model.save("studio.safetensors")
    model.adapt(field).save("field.safetensors")
    model.write_predictions("photos/field", "their-predictions.csv")
    shutil.copytree(tiny_checkpoint, "my-checkpoint")
    Path("classes.txt").write_text("\n".join(samples.COLOURS))
    if page.stem == "own-classifier":
        samples.write_classifier_files()


def test_every_link_resolves():
    broken = [
        f"{page.relative_to(ROOT)}: {file}#{anchor}"
        for page in PAGES
        for file, anchor in list_links(page)
        if not file.is_file() or (anchor and anchor not in list_anchors(file))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    assert not PAGES.keys() - {README, *(file for file, _ in list_links(README))}


def test_the_api_reference_is_current():
    generated = runpy.run_path(ROOT / "docs/generate_api.py")["render_reference"]()
    assert PAGES[ROOT / "docs/api.md"] == generated, "run `python docs/generate_api.py`"


def test_the_api_reference_covers_every_exported_name():
    assert {f"bnc{name.lower()}" for name in bnc.__all__} <= list_anchors(ROOT / "docs/api.md")


def test_the_example_method_can_be_registered_trained_saved_and_adapted(monkeypatch, tmp_path):
    text = PAGES[ROOT / "docs/architecture.md"]
    module = ModuleType("bnc.methods.recentre")
    exec(BLOCK.search(text)[2], vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    entry = ast.literal_eval(re.search(r'`"recentre": (.*?)`', text)[1])
    monkeypatch.setitem(methods._REGISTRY, "recentre", entry)
    X, y, _ = samples.make_features()
    target = X.copy()
    target[:, 0] += 6
    Classifier(method="recentre").fit(X, y).save(tmp_path / "model")
    model = bnc.load(tmp_path / "model")
    assert model.score(target, y) < 0.6 and model.adapt(target).score(target, y) == 1


def strip_code_blocks(page):
    return re.sub(r"^```.*?^```", "", PAGES[page], flags=re.MULTILINE | re.DOTALL)


def list_links(page):
    found = LINK.findall(strip_code_blocks(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def list_anchors(page):
    """Derive anchors from the headings, as GitHub does."""
    headings = re.findall(r"^#+ (.*)", strip_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page, text in PAGES.items() if BLOCK.search(text)], ids=lambda page: page.name
)
def test_the_examples_run(page, workspace):
    namespace = {}
    for language, code in BLOCK.findall(PAGES[page]):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        for line in re.findall(
            r"^(?:\.venv/bin/)?bnc (.*)", code.replace("\\\n", ""), re.MULTILINE
        ):
            run_command(shlex.split(line, comments=True))


def run_command(arguments):
    if CANNOT_RUN.search(" ".join([*arguments, ""])):
        check_syntax(arguments)
        return
    is_gate = arguments[0] == "check" and re.search("--(min-|max-|baseline)", " ".join(arguments))
    assert cli.run(arguments) in ((0, 3) if is_gate else (0,)), arguments
    if arguments[0] == "suggest" and "-o" in arguments:
        fill_label_form(Path(arguments[arguments.index("-o") + 1]))


def check_syntax(arguments):
    program = build_program()
    if arguments[0].startswith("-"):
        assert any(arguments[0] in option.opts for option in program.params)
    else:
        program.commands[arguments[0]].make_context(arguments[0], arguments[1:])


def fill_label_form(form):
    """Label the suggested images, as the reader would."""
    paths = [row["path"] for row in csv.DictReader(form.read_text().splitlines())]
    write_labels(form, paths, [Path(path).parent.name for path in paths])
