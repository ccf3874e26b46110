"""Corrections and withdrawals in later rounds, stale records, and the models that hold labels."""

import logging
from pathlib import Path

import numpy as np
import pytest
import samples

import bnc
from bnc import BncError, Classifier, cli
from bnc.inputs.label_records import compute_fingerprint

NAMES = np.array(["cat", "dog", "fox"])


@pytest.fixture
def model(tmp_path, monkeypatch):
    """`all.npz` has the features of 30 files, and `part.npz` those of the first ten."""
    monkeypatch.chdir(tmp_path)
    X, y, target = samples.make_features(30)
    paths = [f"{row}.png" for row in range(30)]
    for path in paths:
        Path(path).write_text(f"image {path}")
    np.savez("all.npz", X=target, paths=paths)
    np.savez("part.npz", X=target[:10], paths=paths[:10])
    np.savez("source.npz", X=X, y=NAMES[y])
    return Classifier().fit(X, NAMES[y])


def write_records(*records, file="labels.csv"):
    lines = [f"{path},{x},{compute_fingerprint(path)},{history}" for path, x, history in records]
    Path(file).write_text("\n".join(["path,label,bnc_fingerprint,bnc_history", *lines]))
    return file


def assert_same_model(actual, expected):
    assert actual.classes_.tolist() == expected.classes_.tolist()
    assert actual.adaptation_.n_labelled == expected.adaptation_.n_labelled
    for data in "all.npz", "part.npz":  # The second starts from what the labels taught.
        probabilities = (x.adapt(data).predict_proba("all.npz") for x in (actual, expected))
        np.testing.assert_allclose(*probabilities, atol=1e-3)


@pytest.mark.parametrize("kept", [{}, {"1.png": "dog", "20.png": "bat"}], ids=["only", "one"])
@pytest.mark.parametrize("label", ["fox", "owl"], ids=["known class", "new class"])
@pytest.mark.parametrize("is_gone", [False, True])
def test_a_withdrawn_label_leaves_no_trace(model, kept, label, is_gone):
    labelled = model.adapt("all.npz", labels={"0.png": label} | kept)
    file = write_records(("0.png", "", label))
    if is_gone:
        with np.load("all.npz") as data:
            np.savez("all.npz", X=data["X"][1:], paths=data["paths"][1:])
        Path("0.png").unlink()
    assert_same_model(labelled.adapt("all.npz", labels=file), model.adapt("all.npz", labels=kept))


def test_a_mistyped_class_leaves_when_its_only_label_is_corrected(model):
    labelled = model.adapt("all.npz", labels={"0.png": "kat", "1.png": "dog", "20.png": "bat"})
    expected = model.adapt("all.npz", labels={"0.png": "cat", "1.png": "dog", "20.png": "bat"})
    assert_same_model(labelled.adapt("all.npz", labels={"0.png": "cat"}), expected)
    partial = labelled.adapt("part.npz", labels={"0.png": "cat"})
    assert partial.classes_.tolist() == [*NAMES, "bat"]
    assert partial.predict("all.npz")[0] == "cat"


def test_a_change_that_needs_missing_images_names_them(model, caplog):
    labelled = model.adapt("all.npz", labels={"0.png": "dog", "20.png": "fox", "21.png": "cat"})
    file = write_records(("0.png", "", "dog"), ("20.png", "fox", "fox"))
    with pytest.raises(BncError, match=r"without 2 other .*'20\.png', '1 labelled cat'"):
        labelled.adapt("part.npz", labels=file)
    with pytest.raises(BncError, match=r"cannot correct the label of 20\.png"):
        labelled.adapt("part.npz", labels=write_records(("20.png", "cat", "fox")))
    labelled.adapt("part.npz", labels={"0.png": "cat"})
    assert "some effect of the replaced labels remains" in caplog.text


def test_an_old_file_cannot_undo_a_correction_but_an_edit_of_it_can(model, caplog):
    old = write_records(("0.png", "dog", "dog"), file="old.csv")
    new = write_records(("0.png", "cat", "dog|cat"), file="new.csv")
    corrected = model.adapt("all.npz", labels=old).adapt("all.npz", labels=new)
    assert_same_model(corrected.adapt("all.npz", labels=old), corrected)
    assert "refused 1 stale labels" in caplog.text
    assert "0.png is cat" in caplog.text
    assert_same_model(model.adapt("all.npz", labels=[new, old]), corrected)
    edited = write_records(("0.png", "fox", "dog|cat"))
    assert corrected.adapt("all.npz", labels=edited).predict("all.npz")[0] == "fox"
    withdrawn = write_records(("0.png", "", "dog|"))
    assert model.adapt("all.npz", labels=[withdrawn, old]).adaptation_.n_labelled == 0


def test_a_blank_form_withdraws_nothing_and_says_that_no_label_is_new(model, caplog):
    caplog.set_level(logging.WARNING)
    labelled = model.adapt("all.npz", labels={"0.png": "cat", "1.png": "dog"})
    Path("form.csv").write_text("path,label\n0.png,\n1.png,dog\n")
    assert labelled.adapt("all.npz", labels="form.csv").adaptation_.n_labelled == 2
    assert "no label is new" in caplog.text


@pytest.mark.parametrize("is_typed", [False, True])
def test_a_label_follows_its_images_content(model, caplog, is_typed):
    write_records(("0.png", "dog", "dog"), ("1.png", "owl", "owl"))
    if is_typed:
        Path("labels.csv").write_text("path,label\n0.png,dog\n1.png,owl\n")
    assert model.adapt("all.npz", labels="labels.csv").adaptation_.n_labelled == 2
    Path("1.png").replace("7.png")
    for path in "0.png", "1.png":
        Path(path).write_text(f"a new picture at {path}")
    adapted = model.adapt("all.npz", labels="labels.csv")
    assert_same_model(adapted, model.adapt("all.npz", labels={"7.png": "owl"}))
    assert "have changed since they were labelled: '0.png'" in caplog.text


def test_no_command_replaces_a_model_with_one_that_lacks_its_labels(model, capsys):
    model.save("base")
    model.adapt("all.npz", labels={"0.png": "cat", "1.png": "dog"}).save("out")
    content, one = Path("out").read_bytes(), write_records(("0.png", "cat", "cat"))
    for command in (
        "train source.npz",
        "adapt base all.npz",
        f"adapt base all.npz --labels {one}",
        "review base all.npz --no-browser",
    ):
        assert cli.run([*command.split(), "-o", "out"]) == 2
        assert "of its 2 labels" in capsys.readouterr().err
        assert Path("out").read_bytes() == content
    write_records(("0.png", "", "cat"))
    assert cli.run(["adapt", "out", "all.npz", "--labels", "labels.csv", "-o", "out"]) == 0
    assert len(bnc.load("out").model_.history) == 1


def test_a_withdrawal_applies_to_an_output_that_an_earlier_run_wrote(model):
    model.adapt("all.npz", labels=write_records(("0.png", "cat", "cat"))).save("out")
    model.adapt("all.npz", labels=write_records(("0.png", "", "cat"))).save("out")
    assert len(bnc.load("out").model_.history) == 0
