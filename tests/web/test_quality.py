"""The report's section on each class, the operating point, the groups and the baseline."""

import html
import re

import numpy as np
import pytest
import samples
from synthetic import GaussianClasses

from bnc import Classifier
from bnc.features import FeatureSet
from bnc.pipeline.checking import check_model
from bnc.web.quality import compute_recall_curve

NAMES = np.array(["<b>defect", "good"])


@pytest.fixture(scope="module")
def classes():
    return GaussianClasses(class_count=2, width=32, separation=2.5)


@pytest.fixture(scope="module")
def model(classes):
    X, y = classes.sample(100)
    return Classifier().fit(X, NAMES[y])


def read_section(file):
    return re.search(r'<section id="quality">.*?</section>', file.read_text(), re.DOTALL)[0]


def test_the_curve_rises_through_the_models_own_point(model, classes):
    X, y = classes.sample([100, 400])
    arguments = model.model_, FeatureSet.from_array(X), dict(enumerate(y))
    curve = compute_recall_curve(*arguments, check_model(*arguments))
    is_class, is_predicted = NAMES[y] == curve.label, model.predict(X) == curve.label
    assert curve.chosen == pytest.approx(
        (is_predicted[~is_class].mean(), is_predicted[is_class].mean())
    )
    assert (curve.points[0], curve.points[-1]) == ((0, 0), (1, 1))
    assert (np.diff(curve.points, axis=0) >= 0).all()


def test_the_section_has_the_figures_of_check(model, classes, tmp_path):
    X, y = classes.sample([20, 40])
    calibrated = model.calibrate(X, labels=dict(enumerate(NAMES[y])), miss_cost={NAMES[0]: 20})
    X, y = classes.sample([20, 40])
    np.savez(tmp_path / "data.npz", X=X, site=np.array(["north", "south"] * 30))
    options = {"labels": dict(enumerate(NAMES[y])), "group_by": "site", "baseline": model}
    calibrated.report(tmp_path / "data.npz", tmp_path / "page.html", **options)
    check, section = (
        calibrated.check(tmp_path / "data.npz", **options),
        read_section(tmp_path / "page.html"),
    )
    assert "<b>" not in section
    expected = [
        'a missed "<b>defect" that costs as much as 20',
        f"{check.per_class[NAMES[0]].n_found} of 20",
        f"{100 * check.accuracy_difference_interval[0]:+.1f} to",
        "south",
        "<polyline",
    ]
    assert [text for text in expected if text not in html.unescape(section)] == []


def test_a_sorted_tree_is_reported_as_unlabelled(tiny_backbone, tmp_path, caplog):
    studio, field = samples.write_photos(tmp_path, per_class=4)
    model = Classifier(tiny_backbone).fit(studio)
    model.write_predictions(field, tmp_path / "table.csv", sort_into=tmp_path / "sorted")
    model.report(tmp_path / "sorted", tmp_path / "page.html")
    assert "only a count of predictions" in read_section(tmp_path / "page.html")
    assert "own predictions" in caplog.text
