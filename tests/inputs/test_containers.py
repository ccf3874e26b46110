"""A table has the same meaning in every container and formatting."""

import csv
import random
import zipfile
from html import escape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bnc.inputs import (
    align_columns,
    attach_labels,
    read,
    read_classes,
)
from bnc.inputs.predictions import read_predictions

X = np.array([[0, 1.5], [2, 0], [-4, 8]], np.float32)
CLASSES = [["cat", "thé vert", "a, b"], [1, 2, 30], ["007", "NA", "7"]]


def write_text(rows, rng):
    separator = rng.choice(",;\t")
    if separator == ";":
        rows = [[str(x).replace(".", ",") if type(x) is float else x for x in row] for row in rows]
    with Path("t.csv").open("w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as file:
        quoting, end = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n"])
        writer = csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=end)
        writer.writerows([*rng.choice([[], [["Survey 2"], []]]), *rows, []])
    return "t.csv"


def build_frame(rows, _):
    return pd.DataFrame(rows[1:], columns=rows[0])


def write_parquet(rows, rng):
    build_frame(rows, rng).to_parquet("t.parquet")
    return "t.parquet"


def write_json(rows, rng):
    orient, file = rng.choice(
        [("records", "t.json"), ("columns", "t.json"), ("records", "t.jsonl")]
    )
    build_frame(rows, rng).to_json(file, orient=orient, lines=file.endswith("l"))
    return file


def write_workbook(rows, rng):
    def format_cell(x):
        if isinstance(x, str):
            return f'<c t="inlineStr"><is><t>{escape(x)}</t></is></c>'
        return f"<c><v>{x}</v></c>"

    rows = [*rng.choice([[], [["Labels"], []]]), *rows]
    sheet = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
    kinds = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = f'<Relationships><Relationship Id="a" Type="{kinds}/%s" Target="%s"/></Relationships>'
    with zipfile.ZipFile("t.xlsx", "w") as book:
        book.writestr("_rels/.rels", link % ("officeDocument", "xl/workbook.xml"))
        hidden = f'<Relationship Id="b" Type="{kinds}/worksheet" Target="worksheets/h.xml"/></Rel'
        links = link.replace("</Rel", hidden) % ("worksheet", "worksheets/s.xml")
        book.writestr("xl/_rels/workbook.xml.rels", links)
        book.writestr("xl/worksheets/h.xml", "<worksheet><sheetData/></worksheet>")
        book.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns:r="{kinds}"><sheets><sheet name="h" state="hidden" r:id="b"/>'
            '<sheet name="s" r:id="a"/></sheets></workbook>',
        )
        book.writestr(
            "xl/worksheets/s.xml", f"<worksheet><sheetData>{sheet}</sheetData></worksheet>"
        )
    return "t.xlsx"


def iterate_containers(columns, rng):
    """The table in each container, with its columns in any order and their names in any case."""
    writers = write_text, write_text, build_frame, write_parquet, write_json, write_workbook
    for write_container in writers:
        names = rng.sample(list(columns), len(columns))
        header = [rng.choice([name, name.upper(), name.replace("_", " ")]) for name in names]
        yield write_container([header, *zip(*(columns[name] for name in names), strict=True)], rng)


@pytest.mark.parametrize("seed", range(20))
def test_image_table_is_identical_in_every_container(create_files, seed):
    rng = random.Random(seed)
    paths = [f"d/{number:03}.jpg" for number in range(rng.randint(2, 9))]
    create_files(*paths)
    labels = rng.choices(rng.choice(CLASSES), k=len(paths))
    expected = list(map(str, labels))
    other_columns = {rng.choice(["label", "class_label", "category"]): labels}
    other_columns |= {
        f"tag{n}": rng.choices([0, 1], k=len(paths)) for n in range(rng.randint(0, 3))
    }
    for table in iterate_containers(
        {rng.choice(["path", "img", "scan"]): paths, **other_columns}, rng
    ):
        dataset = read(table, labelled=True)
        assert (dataset.images, dataset.labels.astype(str).tolist()) == (paths, expected)
    names = rng.choice([range(len(paths)), [p[2:] for p in paths], [p[2:5] for p in paths]])
    for table in iterate_containers({"image_id": list(names), **other_columns}, rng):
        found = attach_labels("d", table).labels
        assert {row: str(label) for row, label in found.items()} == dict(enumerate(expected))


@pytest.mark.parametrize("seed", range(20))
def test_feature_table_is_identical_in_every_container(seed):
    rng = random.Random(seed)
    X = np.random.default_rng(seed).normal(size=(6, 2)).round(3)
    labels = rng.choices(rng.choice(CLASSES), k=6)
    columns = {"leaf_width": X[:, 0].tolist(), "height": X[:, 1].tolist(), "label": labels}
    columns |= rng.choice([{}, {"sample_id": [8, 3, 5, 1, 9, 2]}, {"specimen": range(100, 106)}])
    for table in iterate_containers(columns, rng):
        dataset = align_columns(read(table, labelled=True), ["leaf_width", "height"])
        np.testing.assert_allclose(dataset.features, X, rtol=1e-6)
        assert dataset.labels.astype(str).tolist() == list(map(str, labels))


@pytest.mark.parametrize("seed", range(4))
def test_classes_and_predictions_are_identical_in_every_container(create_files, seed):
    rng = random.Random(seed)
    for table in iterate_containers({"class_id": [2, 0, 1], "name": ["c", "a", "b"]}, rng):
        assert list(read_classes(table)) == ["a", "b", "c"]
    create_files("a.jpg", "b.jpg")
    columns = {"path": ["a.jpg", "b.jpg"], "y_pred": [7, 3], "label": [3, 3], "score": [0.75, 0.5]}
    for table in iterate_containers(columns, rng):
        predictions = read_predictions(table)
        assert (predictions.images, predictions.classes) == (["a.jpg", "b.jpg"], ["3", "7"])
        assert predictions.compute_probabilities()[0].tolist() == [0.25, 0.75]
