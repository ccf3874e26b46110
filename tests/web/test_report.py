"""The report's HTML, without a browser."""

from dataclasses import replace

import numpy as np
import pytest
import samples
from PIL import Image

from bnc import Classifier
from bnc.estimation.accuracy import Estimate
from bnc.web.paths import Invocation
from bnc.web.report import render_report

LABELS = ["cat", "dog", "fox"] * 8


@pytest.mark.parametrize("labels", [None, np.array(LABELS), np.array(LABELS[:3] + [""] * 21)])
@pytest.mark.parametrize("low", [0.84, 0.5], ids=["trusted", "untrusted"])
def test_every_verdict_states_when_the_model_is_not_adapted(
    make_content, render_unescaped, labels, low
):
    content = make_content(
        labels=labels,
        estimate=Estimate(0.9, low, 0.95, "small"),
        invocation=Invocation("a.model", ["field"]),
        features=np.zeros((24, 3)),
    )
    assert "not adapted" not in render_unescaped(content)
    page = render_unescaped(replace(content, unadapted_predictions=None))
    assert "This model is not adapted" in page
    assert "<pre>bnc adapt a.model field -o a-adapted.safetensors</pre>" in page


def test_accuracy_is_measured_on_the_labelled_rows_of_partly_labelled_data(tmp_path):
    X, y, target = samples.make_features()
    labels = np.array(["", *map(str, y[1:])])
    np.savez(tmp_path / "field.npz", X=target, y=labels)
    Classifier().fit(X, y).report(tmp_path / "field.npz", tmp_path / "report.html")
    assert "measured on 89 labels" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("row_count", [1, 2, 5])
@pytest.mark.parametrize("scale", [0, 1])
def test_few_rows_are_projected_even_if_they_are_identical(make_content, row_count, scale):
    page = render_report(make_content(row_count, features=scale * np.eye(row_count, 3)))
    assert page.count("<circle") == 2 * row_count
    assert '"nan"' not in page


def test_a_missing_image_is_replaced_by_its_path(make_content, tmp_path, caplog):
    page = render_report(make_content(1, images=[str(tmp_path / "missing.png")]))
    assert ">field/0.png</button>" in page
    assert "missing.png" in caplog.text


def test_100_000_incompressible_images_stay_under_10_mb(make_content, monkeypatch):
    row_count, classes = 100_000, [f"a class with quite a long name {n}" for n in range(125)]
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 2, (160, 160, 3), np.uint8) * 255)
    content = make_content(row_count, classes, images=[noise] * row_count, suggested_rows=range(60))
    monkeypatch.setattr("bnc.web.sections._compute_tsne", lambda features: features[:, :2])
    page = render_report(content)
    assert page.count("<img") == 1108
    assert len(page.encode()) < 10_000_000


def test_the_displayed_command_keeps_unknown_and_selects_a_method_that_accepts_labels(
    make_content, render_unescaped
):
    content = make_content(4, method="bnc")
    head = content.model.head.insert_outputs(range(3, 4))
    content = replace(content, model=replace(content.model, head=head))
    assert 'labels="labels.csv", method="auto", unknown=True)' in render_unescaped(content)
    page = render_unescaped(replace(content, invocation=Invocation("a.model", ["field"])))
    assert "labels.csv --method auto --unknown -o" in page


def test_the_shift_is_omitted_for_a_model_without_source_statistics(make_content):
    assert "Difference from" in render_report(make_content())
    content = make_content(estimate=Estimate(0.9, 0.84, 0.95, None))
    assert "Difference from" not in render_report(content)
