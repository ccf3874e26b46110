"""`bnc check` as a release gate, and the commands around it."""

import csv
import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from synthetic import GaussianClasses


def test_the_exit_status_reports_whether_the_interval_meets_min_accuracy(bnc):
    passed = json.loads(bnc("check day.model night.npz --min-accuracy 0.8 --json").out)
    assert (passed["passed"], passed["accepted_share"], passed["n_labelled"]) == (True, 1, 90)
    failed = bnc("check day.model night.npz --min-accuracy 0.999", status=3).out
    assert ("failed" in failed, "Accept" in failed) == (True, False)
    assert "must be in [0, 1]" in bnc("check day.model day.npz --min-accuracy 90", status=2).err


def test_labels_of_images_outside_the_data_do_not_pass(bnc):
    rows = [f"{path},{path.parent.name}" for path in Path().glob("photos/field/*/*")]
    Path("last-week.csv").write_text("\n".join(["path,label", *rows]))
    shutil.copytree("photos/field/red", "this-week")
    result = bnc("check studio.model this-week --labels last-week.csv --min-accuracy 0.5 --json", 3)
    assert json.loads(result.out)["n_labelled"] == 0
    assert "left out 24 labels of images outside the data" in result.err


@pytest.mark.parametrize("is_redirected", [False, True])
def test_a_table_of_predictions_is_refused_until_it_is_edited(bnc, is_redirected):
    table = Path("predictions.csv")
    if is_redirected:
        table.write_text(bnc("predict studio.model photos/field --precision fp32").out)
    else:
        bnc(f"predict studio.model photos/field -o {table}")
    commands = [
        f"check studio.model photos/field --labels {table}",
        f"check studio.model {table}",
        f"evaluate studio.model photos/field --labels {table}",
        f"calibrate studio.model photos/field --labels {table} --miss-cost red=5 -o red.model",
    ]
    for command in commands:
        assert "bnc's own predictions" in bnc(command, status=2).err
    table.write_text(table.read_text().replace(",red,", ",blue,", 1))
    for command in commands:
        bnc(command)


def test_a_sorted_tree_is_refused_until_an_image_is_moved(bnc):
    bnc("predict studio.model photos/field --sort-into sorted --copy")
    for command in "check", "evaluate":
        assert "bnc's own predictions" in bnc(f"{command} studio.model sorted", status=2).err
    Path("sorted/blue/0.png").unlink()
    Path("sorted/red/7.png").replace("sorted/green/7.png")
    Path("sorted/red/0.png").replace("sorted/blue/0.png")
    assert json.loads(bnc("check studio.model sorted --json").out)["n_labelled"] == 22


def test_group_by_directory_reads_the_classes_below_the_groups(bnc):
    command = "check studio.model photos --group-by directory --min-recall red=0.5"
    groups = json.loads(bnc(f"{command} --json", status=3).out)["groups"]
    assert (groups["field"]["passed"], groups["studio"]["n_learnt"]) == (True, 24)
    assert {name: x["per_class"]["red"]["n"] for name, x in groups.items()} == {
        "field": 8,
        "studio": 0,
    }
    assert "field  " in bnc(f"{command} --baseline studio.model", status=3).out


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--min-recall 0.9", "expected CLASS=NUMBER"),
        ("--min-recall 0=0.9 --min-recall 0=0.8", "given twice"),
        ("--min-precision 0=90", "min_precision of 0 must be in [0, 1]"),
        ("--max-shift large", "must be none, small or moderate"),
        ("--group-by directory", "several directories"),
        ("--baseline studio.model", "features"),
    ],
)
def test_an_invalid_requirement_is_named(bnc, options, expected):
    assert expected in bnc(f"check day.model night.npz {options}", status=2).err


def test_calibrate_writes_a_model_that_info_describes(bnc):
    assert (
        "95% confidence" in bnc("calibrate day.model night.npz --min-recall 1=0.9 -o 1.model").out
    )
    assert 'for a recall of at least 90% on "1"' in bnc("info 1.model").out


def test_predict_accepts_the_fraction_that_check_reported(bnc):
    classes = GaussianClasses(separation=4)
    for name in "source", "target":
        X, y = classes.sample(100)
        np.savez(name, X=X, y=y)
    bnc("train source.npz -o hard.model")
    gate = json.loads(bnc("check hard.model target.npz --min-accuracy 0.9 --json", status=3).out)
    printed = bnc(f"predict hard.model target.npz --min-confidence {gate['min_confidence']}")
    rows = list(csv.DictReader(printed.out.splitlines()))
    accepted = np.array([{"true": True, "false": False}[row["accepted"]] for row in rows])
    is_correct = np.array([int(row["label"]) for row in rows]) == y
    assert 0.1 < accepted.mean() == gate["accepted_share"] < 1
    assert is_correct[accepted].mean() >= 0.9


def test_a_learnt_image_is_matched_at_another_path_and_precision(bnc):
    Path("labels.csv").write_text("path,label\nphotos/field/red/0.png,red\n")
    bnc("adapt studio.model photos/field --labels labels.csv -o labelled.model")
    Path("photos/field/red/0.png").rename("photos/field/red/renamed.png")
    result = json.loads(bnc("check labelled.model photos/field --precision fp32 --json").out)
    assert (result["n_learnt"], result["n_labelled"]) == (1, 23)


def test_info_reports_the_training_and_adaptation_records(bnc):
    Path("labels.csv").write_text("path,label\nphotos/field/red/0.png,red\n")
    bnc("adapt studio.model photos/field --labels labels.csv -o labelled.model")
    output = bnc("info labelled.model").out
    assert f"on {datetime.date.today()}, to 24 examples" in output
    assert "from 1 label" in output


def test_a_group_without_a_readable_image_fails(bnc):
    shutil.copytree("photos/field", "sites/north")
    Path("sites/south/red").mkdir(parents=True)
    Path("sites/south/red/0.png").write_text("truncated")
    output = bnc("check studio.model sites --group-by directory --min-accuracy 0.5", status=3).out
    assert "No readable image of 'south'" in output
