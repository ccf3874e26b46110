"""The accuracy estimate, without labels."""

import numpy as np
import pytest
from synthetic import GaussianClasses, load_pixel_digits

from bnc import Classifier
from bnc.estimation.accuracy import Estimate
from bnc.estimation.wording import format_advice


def expect_failure(*values, reason):
    mark = pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason)
    return pytest.param(*values, marks=mark)


@pytest.fixture(scope="module")
def digit_results():
    """By target: the estimate, the true accuracy, and the unadapted model's mean confidence."""
    source, targets, labels = load_pixel_digits()
    model, results = Classifier().fit(*source), {}
    for name, X in targets.items():
        adapted, confidence = model.adapt(X), model.predict_proba(X).max(axis=1).mean()
        results[name] = adapted.adaptation_.estimate, adapted.score(X, labels), confidence
    return results


def test_estimate_on_digits_is_accurate_without_shift_and_never_too_high(digit_results):
    errors = {name: x.accuracy - truth for name, (x, truth, _) in digit_results.items()}
    assert abs(errors["clean"]) < 0.03
    assert max(errors.values()) < 0.03


@pytest.mark.parametrize(
    "name",
    [
        "clean",
        expect_failure("blurred", reason="the estimate is further under the accuracy"),
        "moved",
        expect_failure("hazy", reason="the estimate is further under the accuracy"),
    ],
)
def test_estimate_on_digits_has_a_smaller_error_than_the_confidence(digit_results, name):
    estimate, truth, confidence = digit_results[name]
    assert abs(estimate.accuracy - truth) < abs(confidence - truth)


@pytest.mark.parametrize(
    "name",
    [
        "clean",
        expect_failure("blurred", reason="the upper bound is under the accuracy"),
        "moved",
        "hazy",
    ],
)
def test_interval_on_digits_covers_the_accuracy(digit_results, name):
    estimate, truth, _ = digit_results[name]
    assert estimate.low <= truth <= estimate.high


def test_separable_target_is_trusted_and_noise_is_not():
    classes = GaussianClasses(separation=10)
    model, (X, _) = Classifier().fit(*classes.sample(50)), classes.sample(50)
    easy = model.adapt(X).adaptation_.estimate
    assert (easy.trusted, easy.shift) == (True, "none")
    assert easy.accuracy > 0.95
    noise = model.adapt(classes.rng.normal(3, 1, X.shape)).adaptation_.estimate
    assert not noise.trusted
    assert noise.shift in ("moderate", "large")


def test_estimate_is_low_when_the_papers_method_is_confidently_wrong():
    classes = GaussianClasses(separation=10)
    model, (X, y) = Classifier(method="bnc").fit(*classes.sample(100)), classes.sample(1500)
    X, y = X[y < 2], y[y < 2]
    adapted = model.adapt(X)
    truth, estimate = adapted.score(X, y), adapted.adaptation_.estimate
    assert truth < 0.6
    assert estimate.accuracy == pytest.approx(truth, abs=0.05)
    assert not estimate.trusted


def test_two_classes_collapsed_by_a_shift_are_not_trusted():
    classes = GaussianClasses(class_count=2, separation=10)
    model, (X, y) = Classifier().fit(*classes.sample(100)), classes.sample(100)
    # The classes almost merge, and move beyond the first class mean.
    X = X - 0.9 * classes.means[y] + 1.5 * classes.means[0] + classes.rng.normal(size=96)
    adapted = model.adapt(X)
    estimate = adapted.adaptation_.estimate
    assert estimate.low <= adapted.score(X, y) < 0.7
    assert estimate.accuracy < 0.8
    assert not estimate.trusted


def test_estimate_without_shift_equals_the_source_accuracy():
    classes = GaussianClasses(separation=5.5)
    model, (X, y) = Classifier().fit(*classes.sample(100)), classes.sample(200)
    estimate = model.adapt(X).adaptation_.estimate
    assert estimate.trusted
    assert estimate.accuracy == pytest.approx(model.score(X, y), abs=0.04)


def test_near_duplicates_do_not_raise_the_estimate():
    classes = GaussianClasses(separation=5)
    model, (X, _) = Classifier().fit(*classes.sample(50)), classes.sample(15, shift=0.8)
    copies = np.repeat(X, 8, axis=0) + classes.rng.normal(0, 0.1, (8 * len(X), X.shape[1]))
    once, repeated = (model.adapt(rows).adaptation_.estimate.accuracy for rows in (X, copies))
    assert repeated <= once + 0.02


def test_outlier_cluster_lowers_the_estimate_without_affecting_other_rows():
    classes = GaussianClasses(separation=7, center=3)
    model, (X, y) = Classifier().fit(*classes.sample(50)), classes.sample(15, shift=0.6)
    outlier_mean = 3 * classes.means[0] + classes.rng.normal(3, 4, 96)
    mixed = np.vstack([X, classes.rng.normal(outlier_mean, 0.1, (50, 96))])
    clean, contaminated = model.adapt(X), model.adapt(mixed)
    assert contaminated.adaptation_.estimate.accuracy < 0.8 * clean.adaptation_.estimate.accuracy
    assert contaminated.score(X, y) == clean.score(X, y)


def test_out_of_distribution_data_is_flagged():
    classes = GaussianClasses(separation=10, center=3)
    model, (X, _) = Classifier().fit(*classes.sample(50)), classes.sample(30, shift=0.5)
    estimate = model.adapt(
        classes.rng.normal(classes.rng.normal(3, 3, 96), 1, X.shape)
    ).adaptation_.estimate
    assert (estimate.out_of_scope, estimate.low) == (True, 0)
    assert estimate.accuracy <= 0.1
    assert "none of the model's classes" in format_advice(estimate)
    assert not model.adapt(X).adaptation_.estimate.out_of_scope


@pytest.mark.parametrize(
    ("interval", "label_count", "expected"),
    [
        ((0.97, 0.92, 1.0), 0, 0),
        ((0.5, 0.2, 0.85), 0, 170),
        ((0.2, 0.1, 0.4), 0, 90),
        ((0.8, 0.62, 0.92), 10, 90),
        ((0.75, 0.7, 0.8), 300, 0),
    ],
)
def test_required_label_count_follows_the_interval(interval, label_count, expected):
    estimate = Estimate(*interval, "small", label_count)
    assert estimate.labels_wanted == expected


def test_imported_weights_collapsed_by_a_shift_are_not_trusted():
    classes = GaussianClasses(separation=10)
    model = Classifier.from_linear((classes.means, -np.square(classes.means).sum(axis=1) / 2))
    X, y = classes.sample(30)
    X += 5 * classes.means[0] - 0.8 * classes.means[y]
    adapted = model.adapt(X)
    estimate = adapted.adaptation_.estimate
    assert not estimate.trusted
    assert estimate.low <= adapted.score(X, y) < 0.6
