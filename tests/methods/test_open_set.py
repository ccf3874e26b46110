"""Detecting rows of unknown classes."""

import numpy as np
import pytest
from synthetic import GaussianClasses

from bnc import Classifier


@pytest.fixture
def open_set():
    """A model of five classes, and a target that has five more."""
    classes = GaussianClasses(separation=14)
    X, y = classes.sample(40)
    return Classifier().fit(X[y < 5], y[y < 5]), *classes.sample(40, shift=0.2)


def test_rows_of_unknown_classes_are_rejected(open_set):
    model, X, y = open_set
    predicted = model.adapt(X, unknown=True).predict(X)
    assert np.mean(predicted[y < 5] == y[y < 5]) > 0.95
    assert np.mean(predicted[y >= 5] == -1) > 0.9


def test_closed_set_target_is_not_rejected(open_set):
    model, X, y = open_set
    assert model.adapt(X[y < 5], unknown=True).score(X[y < 5], y[y < 5]) > 0.97


def test_target_of_only_unknown_classes_is_mostly_rejected(open_set):
    model, X, y = open_set
    assert np.mean(model.adapt(X[y >= 5], unknown=True).predict(X[y >= 5]) == -1) > 0.8


def test_known_classes_weakened_by_a_shift_are_not_rejected():
    classes = GaussianClasses(separation=14)
    model, (X, y) = Classifier().fit(*classes.sample(40)), classes.sample(40)
    X = X - 0.6 * classes.means[y] * (y < 4)[:, None]
    adapted = model.adapt(X, unknown=True)
    assert adapted.score(X, y) >= model.adapt(X).score(X, y) - 0.05
    assert adapted.adaptation_.estimate.accuracy == pytest.approx(adapted.estimate(X).accuracy)


def test_false_rejections_do_not_get_a_trusted_overestimate():
    classes = GaussianClasses(separation=14)
    model, (X, y) = Classifier().fit(*classes.sample(40)), classes.sample(40)
    X = X - 0.9 * classes.means[y] * (y < 4)[:, None]
    adapted = model.adapt(X, unknown=True)
    truth, estimate = adapted.score(X, y), adapted.adaptation_.estimate
    assert truth < 0.8
    assert not estimate.trusted or estimate.accuracy <= truth + 0.15


def test_well_separated_unknown_classes_keep_the_estimate_high(open_set):
    model, X, _ = open_set
    estimate = model.adapt(X, unknown=True).adaptation_.estimate
    assert estimate.trusted
    assert estimate.accuracy > 0.9


def test_labels_override_the_detector(open_set):
    model, X, _ = open_set
    adapted = model.adapt(X, unknown=True, labels={0: "unknown", 399: 2})
    assert adapted.predict(X[[0, 399]]).tolist() == [-1, 2]


def test_outliers_do_not_reduce_accuracy_without_the_unknown_option(open_set):
    model, X, y = open_set
    contaminated = np.vstack([X[y < 5], 50 * X[y >= 5][::40]])
    clean, with_outliers = (
        model.adapt(rows).score(X[y < 5], y[y < 5]) for rows in (X[y < 5], contaminated)
    )
    assert with_outliers >= clean - 0.005
