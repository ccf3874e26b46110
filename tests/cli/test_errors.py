"""Invalid input prints one line on standard error, before any image is embedded."""

import os
from pathlib import Path

import numpy as np
import pytest

from bnc.features import embedding

EXPECTED_ERRORS = {
    "trian": "No such command 'trian'",
    "train day.npz": "Missing option",
    "train day.npz -o out --sed 1": "No such option",
    "train day.npz -o out --seed one": "--seed",
    "train day.npz -o out --seed -1": "seed must be from 0",
    "train missing -o out": "missing does not exist",
    "train empty -o out": "no images in empty",
    "train photos/studio/red -o out": "photos/studio/red",
    "train one-class.npz -o out": "one class",
    "train measured.npz -o out": "the label 0.5: a measurement",
    "predict day.model day.npz -o out.csv --sort-into sorted": "only image files",
    "train nan.npz -o out": "NaN in row 1, column 0",
    "train photos/studio -o out --method magic": "unknown method 'magic'",
    "train photos/studio -o out --method cotrained": "--target",
    "train photos/studio -o out --target missing": "missing does not exist",
    "train photos/studio -o out --backbone magic": "unknown backbone 'magic'",
    "train day.npz -o day.npz": "not a bnc model",
    "predict studio.model labels.csv -o labels.csv": "also an input",
    "evaluate studio.model labels.csv": "no label names a class of the model",
    "train photos/studio -o out --class-level 2": "--class-level must be -1 or in [1, 1]",
    "train many.npz -o out": "10,001 classes, over the limit of 10,000",
    "adapt missing photos/field -o out": "missing does not exist",
    "adapt photos/field studio.model -o out": "is a directory, not a model file",
    "adapt day.npz night.npz -o out": "not a bnc model",
    "adapt studio.model night.npz -o out": "12 features",
    "adapt studio.model photos/field -o out --method bnc": "train again",
    "adapt studio.model photos/field -o out --labels missing.csv": "missing.csv",
    "adapt studio.model photos/field -o out --labels labels.csv": "no label names a class",
    "predict day.model photos/field": "cannot take images",
    "predict studio.model photos/field -o out.xlsx": ".csv, .tsv, .jsonl, .parquet",
    "predict studio.model photos/field -k 0": "--top-k",
    "predict studio.model photos/field --copy": "--sort-into",
    "predict studio.model photos/field --ray local": "-o",
    "predict studio.model 'two\nlines'": r"two\nlines does not exist",
    "predict studio.model photos/field --sort-into day.npz": "cannot write day.npz",
    "evaluate studio.model photos/field/red/0.png": "has no labels",
    "evaluate day.model rows.csv": "their features as the data, and this file as --labels",
    "suggest studio.model photos/field -n 0": "at least 1",
    "suggest studio.model photos/field -n 2 -o labels.csv": "not a blank form",
    "report studio.model photos/field -o day.model": ".html",
    "embed day.npz -o out.npz": "already holds features",
    "embed photos/field -o out.csv": ".npz, .parquet",
    "export studio.model -o day.model": ".onnx",
    "benchmark photos --methods none,magic": "unknown method 'magic'",
    "benchmark photos --scenarios most": "unknown scenario 'most'",
    "benchmark photos --figures day.npz": "cannot write day.npz",
    "benchmark empty": "two or more domains",
    "train -o out": "or class names with --classes",
    "train --classes absent.txt -o out": "cannot read absent.txt",
    "train --classes absent.txt -o out --method bnc": "need a SOURCE",
    "import photos -o out": "has no config.json",
    "import studio.model -o out": "is already a bnc model",
    "import ./absent/directory -o out": "is not a directory, a table",
    "import absent.csv -o out": "cannot read absent.csv",
    "import photos -o out --mixed": "give it to `bnc adapt`",
    "export studio.model -o out --checkpoint": "only an imported checkpoint",
    "adapt day.model night.npz -o out --mixed --class-prior shares.csv": "not both",
    "info labels.csv": "not a bnc model",
    "cache --backbones": "--clear",
    "demo -o day.npz": "cannot write",
}
OUTPUT_SUFFIXES = {
    "train photos/studio": ".model",
    "adapt studio.model photos/field": ".model",
    "predict studio.model photos/field": ".csv",
    "suggest studio.model photos/field -n 2": ".csv",
    "report studio.model photos/field": ".html",
    "embed photos/field": ".npz",
    "export studio.model": ".onnx",
    "benchmark photos": ".csv",
}


@pytest.fixture
def assert_rejected(bnc, working_directory, monkeypatch):
    """Checks that a command line fails in one line, before any image, and changes no file."""
    Path("empty").mkdir()
    Path("labels.csv").write_text(
        "path,label\nphotos/field/red/0.png,pink\nphotos/field/red/1.png,teal\n"
    )
    Path("rows.csv").write_text("path,label\n3,0\n")
    np.savez("one-class.npz", X=np.eye(2), y=[1, 1])
    np.savez("measured.npz", X=np.eye(2), y=[1, 0.5])
    np.savez("many.npz", X=np.ones((10_001, 1)), y=np.arange(10_001))
    np.savez("nan.npz", X=[[0], [np.nan]], y=[0, 1])
    monkeypatch.setattr(
        embedding, "embed_images", lambda *_, **__: pytest.fail("images were embedded")
    )

    def snapshot_files():
        return {path: path.is_file() and path.read_bytes() for path in working_directory.rglob("*")}

    def check_command(line):
        before, printed = snapshot_files(), bnc(line, status=2)
        assert (printed.out, snapshot_files()) == ("", before)
        *notices, message = printed.err.splitlines()
        assert all(line.startswith("labels.csv: 2 ") for line in notices)
        assert message.startswith("error: ")
        return message

    return check_command


@pytest.mark.parametrize("line", EXPECTED_ERRORS)
def test_the_error_names_the_cause(assert_rejected, line):
    assert EXPECTED_ERRORS[line] in assert_rejected(line)


@pytest.mark.parametrize("line", OUTPUT_SUFFIXES)
def test_an_unwritable_output_is_rejected_first(assert_rejected, line):
    suffix = OUTPUT_SUFFIXES[line]
    Path(f"directory{suffix}").mkdir()
    os.mkfifo(f"pipe{suffix}")
    for stem in "directory", "pipe", "day.npz/inside":
        assert f"cannot write {stem}{suffix}" in assert_rejected(f"{line} -o {stem}{suffix}")


@pytest.mark.parametrize("option", ["--precision", "--device"])
def test_an_unknown_precision_or_device_is_named(bnc, option):
    (message,) = bnc(f"predict studio.model photos {option} magic", status=2).err.splitlines()
    assert "'magic'" in message
