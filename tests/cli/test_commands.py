"""Each command, with valid input."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest

from bnc import __version__, load
from bnc.backbones import CATALOGUE, DEFAULT_BACKBONE
from bnc.cli import demo
from bnc.cli.app import build_program

COMMANDS = list(build_program().commands)


def parse_table(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_train_adapt_predict_and_evaluate_on_directories(bnc, tiny_backbone):
    assert bnc(f"train photos/studio -o a.model --backbone {tiny_backbone}").out == ""
    summary = bnc("adapt a.model photos/field -o b.model").out
    assert all(part in summary for part in ("Shift", "Class mix", "Changed", "Accuracy"))
    rows = parse_table(bnc("predict b.model photos/field").out)
    assert list(rows[0]) == ["path", "label", "confidence"]
    assert [row["path"] for row in rows] == sorted(map(str, Path().glob("photos/field/*/*")))
    assert all(row["label"] == Path(row["path"]).parent.name for row in rows)
    result = json.loads(bnc("evaluate b.model photos/field --json").out)
    assert (result["accuracy"], result["balanced_accuracy"], result["n"]) == (1, 1, 24)


def test_adapt_gives_its_estimate_as_json(bnc):
    result = json.loads(bnc("adapt day.model night.npz -o night.model --json").out)
    low, high = result["estimated_range"]
    assert 0 <= low <= result["estimated_accuracy"] <= high <= 1
    before, after = (load(name).predict("night.npz") for name in ("day.model", "night.model"))
    assert result["changed"] == np.mean(before != after)


def test_adapt_defaults_to_the_method_and_seed_of_the_model(bnc):
    bnc("train day.npz -o a.model --method bnc --seed 5")
    bnc("adapt a.model night.npz -o b.model")
    bnc("adapt a.model night.npz -o c.model --method bnc --seed 5")
    bnc("adapt a.model night.npz -o d.model --seed 6")
    b, c, d = (Path(f"{name}.model").read_bytes() for name in "bcd")
    assert b == c != d


def test_train_with_a_target_adapts_at_once(bnc):
    assert "with cotrained" in bnc("train day.npz -o a --method cotrained --target night.npz").out
    assert json.loads(bnc("info a --json").out)["adapted_with"] == "cotrained"


def test_the_row_index_is_the_path_of_an_array_row(bnc):
    rows = parse_table(bnc("predict day.model day.npz --top-k 2").out)
    assert [(row["path"], row["label"]) for row in rows[:2]] == [("0", "0"), ("1", "1")]
    assert float(rows[0]["confidence"]) > float(rows[0]["confidence_2"])


def test_a_tables_features_are_matched_by_name(bnc):
    Path("day.csv").write_text("width,height,label\n9,1,flat\n8,2,flat\n1,9,tall\n2,8,tall\n")
    Path("night.csv").write_text("Label,Height,Width\nflat,1,7\ntall,7,1\n")
    bnc("train day.csv -o out.model")
    assert json.loads(bnc("evaluate out.model night.csv day.csv --json").out)["accuracy"] == 1


def test_predictions_are_the_same_in_every_format(bnc):
    expected = [
        (r["path"], r["label"]) for r in parse_table(bnc("predict studio.model photos").out)
    ]
    for suffix in "csv", "jsonl", "parquet":
        assert bnc(f"predict studio.model photos -o out.{suffix}").out == ""
    for rows in (
        parse_table(Path("out.csv").read_text()),
        map(json.loads, Path("out.jsonl").read_text().splitlines()),
        pq.read_table("out.parquet").to_pylist(),
    ):
        assert [(row["path"], row["label"]) for row in rows] == expected


def test_numbered_classes_and_unknown_share_a_parquet_column(bnc):
    bnc("adapt day.model night.npz -o open.model --unknown")
    bnc("predict open.model night.npz -o out.parquet --top-k 4")
    row = pq.read_table("out.parquet").to_pylist()[0]
    assert {row[name] for name in row if "label" in name} == {"0", "1", "2", "unknown"}


@pytest.mark.parametrize("option", ["", "--copy"])
def test_sorting_leaves_the_originals_in_place(bnc, option):
    bnc(f"predict studio.model photos/field --sort-into sorted {option}")
    assert Path("sorted/red/0.png").read_bytes() == Path("photos/field/red/0.png").read_bytes()
    assert Path("sorted/red/0.png").is_symlink() == (not option)
    assert len(list(Path("sorted").glob("*/*"))) == 24


def test_an_unreadable_image_is_named_and_keeps_its_row(bnc):
    Path("photos/field/blue/0.png").write_text("not an image")
    printed = bnc("predict studio.model photos/field")
    assert printed.out.splitlines()[1] == "photos/field/blue/0.png,,"
    assert "cannot read photos/field/blue/0.png" in printed.err
    assert "1 of 24 images" in printed.err


def test_evaluate_shows_each_class_and_the_confusions(bnc):
    Path("photos/field/red/0.png").rename("photos/field/blue/red.png")
    lines = [line.split() for line in bnc("evaluate studio.model photos/field").out.splitlines()]
    assert ["blue", "88.9%", "100.0%", "9"] in lines
    assert ["blue", "red", "1"] in lines


def test_control_characters_in_names_are_escaped(bnc):
    directory = Path("photos/field/red").rename("photos/field/\x1b[2Jred")
    (directory / "0.png").write_bytes(b"")
    printed = bnc("evaluate studio.model photos/field")
    assert all("\x1b" not in text and r"\x1b[2Jred" in text for text in printed)


@pytest.mark.parametrize(("model", "data"), [("studio", "photos/field"), ("day", "night.npz")])
def test_suggested_rows_once_labelled_are_accepted_by_adapt_and_evaluate(bnc, model, data):
    true_labels = {
        row["path"]: row["label"] for row in parse_table(bnc(f"predict {model}.model {data}").out)
    }
    bnc(f"suggest {model}.model {data} -n 6 -o labels.csv")
    rows = parse_table(Path("labels.csv").read_text())
    assert [row["label"] for row in rows] == [""] * 6
    filled = "".join(f"{row['path']},{true_labels[row['path']]}\n" for row in rows)
    Path("labels.csv").write_text(f"path,label\n{filled}")
    for command, key in ("adapt -o out.model", "n_labelled"), ("evaluate", "n"):
        printed = bnc(f"{command} {model}.model {data} --labels labels.csv --json")
        assert json.loads(printed.out)[key] == 6


@pytest.mark.parametrize("file", ["studio.npz", "studio.parquet"])
def test_a_model_trained_from_embedded_features_takes_images(bnc, tiny_backbone, file):
    bnc(f"embed photos/studio -o {file} --backbone {tiny_backbone}")
    bnc(f"train {file} -o out.model")
    assert Path("out.model").read_bytes() == Path("studio.model").read_bytes()


def test_the_report_uses_labels_only_if_they_are_the_models_classes(bnc):
    bnc("report studio.model photos/field -o labelled.html")
    bnc("report studio.model photos -o unlabelled.html")
    assert "Measured accuracy" in Path("labelled.html").read_text()
    assert "Estimated accuracy" in Path("unlabelled.html").read_text()


def test_export_gives_the_models_probabilities(bnc):
    bnc("export day.model -o day.onnx")
    rows = np.load("night.npz")["X"]
    (exported,) = onnxruntime.InferenceSession("day.onnx").run(None, {"features": rows})
    np.testing.assert_allclose(exported, load("day.model").predict_proba(rows), atol=1e-5)


def test_benchmark_keeps_standard_output_to_json(bnc):
    for name in "day.npz", "night.npz":
        Path(name).rename(f"photos/{name}")
    Path("photos/studio").rename("studio")
    Path("photos/field").rename("field")
    printed = bnc("benchmark photos --methods none,bnc --seeds 1 --json -o runs.csv --figures fig")
    runs = json.loads(printed.out)
    assert len(runs) == len(parse_table(Path("runs.csv").read_text())) == 4
    assert runs[0].keys() >= {"source", "target", "method", "scenario", "seed", "accuracy"}
    assert "Figure 2" in printed.err
    assert len(list(Path("fig").glob("*.png"))) == 4


def test_the_demo_writes_images_models_and_a_report(bnc, tiny_backbone, monkeypatch):
    monkeypatch.setattr(demo, "_HANDWRITTEN_STEP", 15)
    printed = bnc(f"demo --backbone {tiny_backbone}").out
    for stage, name in ("before ", "printed"), ("after  ", "handwritten"):
        accuracy = load(f"bnc-demo/{name}.safetensors").score("bnc-demo/handwritten")
        assert f"{stage} {accuracy:.1%}" in printed
    assert "Measured accuracy" in Path("bnc-demo/report.html").read_text()


def test_info_describes_a_model(bnc):
    printed = bnc("info studio.model").out
    assert all(part in printed for part in ("tiny", "64", "auto", "3: blue, green, red"))


def test_backbones_lists_sizes_and_licences_with_the_default_first(bnc):
    lines = bnc("backbones").out.splitlines()[1:]
    assert lines[0].startswith(DEFAULT_BACKBONE)
    for line, entry in zip(lines, CATALOGUE.values(), strict=False):
        assert f"{entry.download_mb} MB" in line
        assert entry.licence in line


def test_cache_shows_and_clears_features(bnc, empty_cache):
    bnc("predict studio.model photos/field")
    assert "24 vectors" in bnc("cache").out
    assert "vectors" not in bnc("cache --clear").out


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_no_python_types(bnc, command):
    printed = bnc(f"{command} --help").out
    assert f"\n  bnc {command}" in printed
    assert not [word for word in ("{", "<str", "<int", "<path", "<list") if word in printed]


def test_no_arguments_give_help_and_version_gives_the_version(bnc):
    assert bnc("").out == bnc("--help").out
    assert bnc("--version").out == f"bnc {__version__}\n"


@pytest.mark.parametrize("file", ["studio.npz", "studio.parquet"])
def test_an_unlabelled_image_does_not_discard_the_other_labels(bnc, tiny_backbone, file):
    shutil.copy("photos/field/red/0.png", "photos/studio/cover.png")
    bnc(f"embed photos/studio -o {file} --backbone {tiny_backbone}")
    assert len(parse_table(bnc(f"predict studio.model {file}").out)) == 25
    assert "cover.png" in bnc(f"train {file} -o out.model").err
    assert Path("out.model").read_bytes() == Path("studio.model").read_bytes()
    bnc(f"report studio.model {file} -o report.html")
    assert "Measured accuracy" in Path("report.html").read_text()


def test_a_report_on_embedded_features_shows_their_images(bnc, tiny_backbone):
    bnc(f"embed photos/field -o field.npz --backbone {tiny_backbone}")
    bnc("report studio.model photos/field -o images.html")
    bnc("report studio.model field.npz -o features.html")
    pages = (Path(name).read_text() for name in ("features.html", "images.html"))
    from_features, from_images = (re.findall(r"base64,[\w+/]+", page) for page in pages)
    assert from_features == from_images != []


def test_labels_are_normalized_and_unmatched_ones_are_reported(bnc):
    Path("labels.csv").write_text("path,label\nred/0.png,Red\nblue/0.png,BLUE.\nred/1.png,rde\n")
    printed = bnc("adapt studio.model photos/field --labels labels.csv --unknown -o open.model")
    assert "add classes that the model lacked: 'rde'" in printed.err
    printed = bnc("evaluate open.model photos/field --labels labels.csv --json")
    assert list(json.loads(printed.out)["per_class"]) == ["blue", "rde", "red"]


def test_a_table_with_negative_classes_keeps_them_and_exports_its_columns(bnc):
    Path("day.csv").write_text("width,height,label\n9,1,-1\n8,2,-1\n1,9,1\n2,8,1\n")
    bnc("train day.csv -o out.model")
    labels = [row["label"] for row in parse_table(bnc("predict out.model day.csv").out)]
    assert labels == ["-1", "-1", "1", "1"]
    bnc("export out.model -o out.onnx")
    metadata = onnxruntime.InferenceSession("out.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["columns"]) == ["width", "height"]


def test_a_private_output_stays_private_when_it_is_replaced(bnc):
    Path("out.csv").touch(mode=0o600)
    bnc("predict day.model night.npz -o out.csv")
    assert Path("out.csv").stat().st_mode & 0o777 == 0o600
