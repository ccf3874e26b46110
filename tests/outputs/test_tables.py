import csv
import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bnc.errors import BncError
from bnc.inputs import match_rows, read, read_labels
from bnc.inputs.dataset import Dataset
from bnc.inputs.tables import escape_cell, unescape_cell
from bnc.outputs.tables import build_prediction_table, write_labels, write_predictions

PATHS = ["a.png", "broken.png", "c.png"]
CLASSES = np.array(["cat", "dog", "fox"])
PROBABILITIES = np.array([[0.1, 0.7, 0.2], [np.nan] * 3, [0.5, 0.5, 0]], np.float32)
SPECIAL_NAMES = [
    "=1+1",
    "-5+1",
    "'quoted",
    "'=x",
    "@a",
    "+1",
    "<script>",
    'a,"b";c',
    "007",
    "NA",
    "猫",
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_csv_goes_to_standard_output_and_unreadable_images_keep_their_rows(capsys):
    write_predictions(None, PATHS, PROBABILITIES, CLASSES)
    expected = "path,label,confidence\na.png,dog,0.7\nbroken.png,,\nc.png,cat,0.5\n"
    assert capsys.readouterr().out == expected
    write_predictions("p.TSV", PATHS, PROBABILITIES, CLASSES)
    assert Path("p.TSV").read_text() == expected.replace(",", "\t")


@pytest.mark.parametrize("classes", [CLASSES, np.array([-1, 0, 7])])
def test_json_lines_and_parquet_preserve_label_types(classes):
    for file in "p.jsonl", "p.parquet":
        write_predictions(file, PATHS, PROBABILITIES, classes, top_k=2)
    rows = [json.loads(line) for line in Path("p.jsonl").read_text().splitlines()]
    assert rows == pq.read_table("p.parquet").to_pylist()
    assert list(rows[0]) == ["path", "label", "confidence", "label_2", "confidence_2"]
    assert [list(row.values()) for row in rows] == [
        ["a.png", classes[1], 0.7, classes[2], 0.2],
        ["broken.png", None, None, None, None],
        ["c.png", classes[0], 0.5, classes[1], 0.5],
    ]


def test_top_k_is_capped_at_the_class_count():
    assert build_prediction_table(PATHS, PROBABILITIES, CLASSES, top_k=9).num_columns == 7
    with pytest.raises(BncError, match="at least 1"):
        write_predictions("p.csv", PATHS, PROBABILITIES, CLASSES, top_k=0)


def test_shard_of_only_unreadable_images_has_the_same_schema():
    unreadable = build_prediction_table(PATHS[1:2], PROBABILITIES[1:2], CLASSES)
    assert unreadable.schema == build_prediction_table(PATHS, PROBABILITIES, CLASSES).schema


def test_blocks_are_written_in_order_under_one_header():
    paths = list(map(str, range(20_000)))
    write_predictions("p.csv", paths, np.eye(3)[np.arange(20_000) % 3], CLASSES)
    assert list(read_labels("p.csv").items()) == [(p, CLASSES[int(p) % 3]) for p in paths]


@settings(derandomize=True, database=None)
@given(st.text("'=+-@ \tab"))
def test_cell_escaping_is_reversible_and_leaves_no_formula(text):
    assert unescape_cell(escape_cell(text)) == text
    assert not escape_cell(text).startswith(("=", "+", "-", "@", " ", "\t"))


@pytest.mark.parametrize("file", ["p.csv", "p.tsv", "p.parquet"])
def test_special_characters_round_trip(file):
    paths = [f"{name}.png" for name in SPECIAL_NAMES]
    for path in paths:
        Path(path).touch()
    write_predictions(file, paths, np.eye(len(paths)), SPECIAL_NAMES, top_k=3)
    dataset = read(file, labelled=True)
    assert (dataset.images, dataset.labels.tolist()) == (paths, SPECIAL_NAMES)


def test_special_characters_are_not_formulas_in_a_labels_file():
    write_labels("s.csv", SPECIAL_NAMES, SPECIAL_NAMES)
    assert read_labels("s.csv") == {name: name for name in SPECIAL_NAMES}
    with Path("s.csv").open(encoding="utf-8") as file:
        assert not any(cell[0] in "=+-@" for row in csv.reader(file) for cell in row)


@pytest.mark.parametrize("name", ["p.csv", "p.parquet"])
def test_table_in_another_directory_has_absolute_paths(tmp_path, monkeypatch, name):
    Path("out").mkdir()
    for path in [*PATHS, "out/a.png"]:
        Path(path).touch()
    write_predictions(f"out/{name}", PATHS, PROBABILITIES, CLASSES)
    write_labels("out/s.csv", PATHS[:1], ["cat"])
    assert match_rows(read_labels("out/s.csv"), read(".", labelled=False), Path("out")) == [0]
    monkeypatch.chdir("out")
    assert read(name, labelled=True).images == [str(tmp_path / "a.png"), str(tmp_path / "c.png")]


def test_feature_row_identifiers_are_written_unchanged():
    write_labels("out/s.csv", ["7", "doc-1"], ["a", None])
    assert Path("out/s.csv").read_text() == "path,label\n7,a\ndoc-1,\n"


@pytest.mark.parametrize("file", ["p.csv", "p.jsonl", "p.parquet"])
def test_undecodable_file_name_is_escaped(file):
    write_predictions(file, ["caf\udce9.png"], PROBABILITIES[:1], CLASSES)
    assert rb"caf\udce9.png" in Path(file).read_bytes()


@pytest.mark.parametrize("file", ["p.csv", "p.parquet"])
def test_full_disk_leaves_only_the_previous_output(monkeypatch, file):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_predictions(file, PATHS[:1], PROBABILITIES[:1], CLASSES)
    old = Path(file).read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(BncError, match="No space left"):
        write_predictions(file, PATHS, PROBABILITIES, CLASSES)
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [(file, old)]


def test_unknown_suffix_is_rejected():
    with pytest.raises(BncError, match=r"p\.xlsx.*\.csv, \.tsv, \.jsonl, \.parquet"):
        write_predictions("p.xlsx", PATHS, PROBABILITIES, CLASSES)
    with pytest.raises(BncError, match=r"s\.jsonl.*\.csv, \.tsv$"):
        write_labels("s.jsonl", PATHS, CLASSES)


def test_reading_an_image_and_writing_csv_import_no_heavy_library():
    Path("a.png").touch()
    program = """
import sys, numpy, bnc.inputs.images, bnc.inputs, bnc.outputs.tables
paths = bnc.inputs.read("a.png", labelled=False).paths
bnc.outputs.tables.write_predictions("p.csv", paths, numpy.ones((1, 1)), ["cat"])
print(sorted({"pyarrow", "pandas", "scipy", "sklearn", "torch"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_undecodable_file_name_can_be_labelled():
    dataset = Dataset(["a.png", "caf\udce9/b\udcff.png"])
    write_labels("s.csv", dataset.paths[1:], ["cat"])
    assert match_rows(read_labels("s.csv"), dataset, None) == [1]


@pytest.mark.parametrize("file", ["p.csv", "p.tsv"])
def test_newline_in_a_file_name_does_not_split_its_row(file):
    paths = ["a\rb.png", "c\r\nd.png", "e\nf.png"]
    for _ in range(2):
        write_predictions(file, paths, PROBABILITIES, CLASSES)
    with Path(file).open(newline="") as text:
        rows = csv.DictReader(text, delimiter="\t" if file == "p.tsv" else ",")
        assert [row["path"] for row in rows] == paths


@pytest.mark.parametrize("directory", ["run:1", "caf\udce9"])
def test_parquet_is_written_to_a_directory_of_any_name(directory):
    for _ in range(2):
        write_predictions(f"{directory}/p.parquet", PATHS, PROBABILITIES, CLASSES)
    with Path(directory, "p.parquet").open("rb") as file:
        assert pq.read_table(file)["path"].to_pylist() == PATHS
