"""What a check measures, and when it passes."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from synthetic import GaussianClasses

from bnc import BncError, Classifier
from bnc.estimation.wording import summarize_check


@pytest.fixture(scope="module")
def classes():
    return GaussianClasses(class_count=2, width=32, separation=3)


@pytest.fixture(scope="module")
def model(classes):
    return Classifier().fit(*classes.sample(100))


@pytest.fixture(scope="module")
def target(classes):
    """600 rows, of which 5% are of class 0."""
    return classes.sample([30, 570])


def draw_labels(y, count, seed=0):
    return {row: y[row] for row in np.random.default_rng(seed).permutation(len(y))[:count].tolist()}


def test_without_labels_there_is_no_pass_and_no_confidence_level(model, target):
    result = model.check(target[0], min_accuracy=0.3)
    assert result.estimate.low > 0.3
    assert (result.gate.passed, result.gate.min_confidence) == (False, None)
    assert "`bnc suggest MODEL DATA --random -n 3`" in result.gate.failure_reasons[0]
    assert result.per_class["0"].prevalence is result.per_class["0"].recall_interval is None


def test_eight_correct_labels_of_ten_support_only_a_wide_interval(model, target):
    X, _ = target
    labels = draw_labels(model.predict(X), 10)
    labels |= {row: 1 - labels[row] for row in list(labels)[:2]}
    result = model.check(X, labels=labels, min_accuracy=0.9)
    assert (result.estimate.accuracy, result.gate.passed) == (0.8, False)
    assert result.estimate.low == pytest.approx(0.4931, abs=1e-4)


def test_a_requirement_just_above_the_truth_rarely_passes(model, classes):
    X, y = classes.sample(100)
    minimum = model.score(X, y) + 1e-6
    results = [
        model.check(X, labels=draw_labels(y, 50, s), min_accuracy=minimum) for s in range(40)
    ]
    assert np.mean([result.gate.passed for result in results]) <= 0.05


def test_the_requested_number_of_labels_settles_the_requirement(model, target):
    X, _ = target
    predictions = model.predict(X)
    labels = draw_labels(predictions, 10)
    (reason,) = model.check(X, labels=labels, min_accuracy=0.9).gate.failure_reasons
    count = 10 + int(re.search(r"-n (\d+)", reason)[1])
    gates = [
        model.check(X, labels=draw_labels(predictions, n), min_accuracy=0.9).gate
        for n in (count - 1, count)
    ]
    assert [gate.passed for gate in gates] == [False, True]


def test_high_accuracy_does_not_hide_a_missed_class(model, target):
    X, y = target
    missing = model.calibrate(X, labels=draw_labels(y, 10), miss_cost={0: 0.02})
    result = missing.check(X, labels=dict(enumerate(y)), min_accuracy=0.85, min_recall={0: 0.8})
    figures, verdict = result.per_class["0"], summarize_check(result)
    assert figures.recall == figures.n_found / figures.n < 0.5
    assert figures.prevalence == pytest.approx(0.05)
    assert [reason.split(" is ")[0] for reason in result.gate.failure_reasons] == [
        'The recall of "0"'
    ]
    assert f"finds only {figures.n_found} of the {figures.n}" in verdict.detail
    assert 'Always answering "1" scores 95%' in verdict.detail


def test_prevalence_follows_the_labels_and_not_the_predictions(model, classes):
    X, y = classes.sample([200, 400])
    biased = model.calibrate(X, labels=draw_labels(y, 10, seed=1), miss_cost={0: 0.01})
    result = biased.check(X, labels=draw_labels(y, 100))
    low, high = result.per_class["0"].prevalence_interval
    assert result.class_mix["0"] < low < 1 / 3 < high


def test_precision_is_gated_and_an_unknown_class_name_is_refused(model, target):
    X, y = target
    check = model.check(X, labels=dict(enumerate(y)), min_precision={1: 0.95, 0: 0.9})
    assert [reason.split(" is ")[0] for reason in check.gate.failure_reasons] == [
        'The precision of "0"'
    ]
    with pytest.raises(BncError, match="no class 'cat'; its classes are"):
        model.check(X, min_recall={"cat": 0.9})


@pytest.mark.parametrize(("shift", "passed"), [(0, True), (2, False)])
def test_max_shift_needs_no_labels(model, classes, shift, passed):
    assert model.check(classes.sample(100, shift)[0], max_shift="small").gate.passed is passed


def test_a_shift_that_cannot_be_measured_fails(model, target):
    assert (
        "cannot be measured" in model.check(target[0][:3], max_shift="none").gate.failure_reasons[0]
    )


def test_near_copies_do_not_raise_the_estimate_without_labels(model, classes):
    X, _ = classes.sample(30, shift=0.5)
    copies = X.repeat(8, axis=0) + np.random.default_rng(0).normal(0, 0.05, (480, 32))
    assert model.estimate(copies).low == pytest.approx(model.estimate(X).low, abs=0.015)
    once, repeated = (model.adapt(rows).adaptation_.estimate for rows in (X, copies))
    assert repeated.low < once.low + 0.015


def test_every_group_must_meet_every_requirement(model, classes, tmp_path):
    X, y = classes.sample(300)
    sites = np.where(np.arange(600) % 4, "north", "south")
    y = np.where((sites == "south") & (np.arange(600) % 8 == 0), 1 - y, y)
    np.savez(tmp_path / "sites.npz", X=X, y=y, site=sites)
    pd.DataFrame(X).add_prefix("f").assign(label=y, site=sites).to_csv(
        tmp_path / "s.csv", index=False
    )
    for file in tmp_path / "sites.npz", tmp_path / "s.csv":
        assert model.check(file, min_accuracy=0.7).gate.passed
        result = json.loads(
            json.dumps(model.check(file, min_accuracy=0.7, group_by="site").to_json())
        )
        groups = result.pop("groups")
        assert {name: (x["n"], x["passed"]) for name, x in groups.items()} == {
            "north": (450, True),
            "south": (150, False),
        }
        assert groups["south"].keys() == result.keys()
        assert (result["passed"], result["failure_reasons"][0][:7]) == (False, "south: ")
    with pytest.raises(BncError, match="got camera; the columns are"):
        model.check(tmp_path / "sites.npz", group_by="camera")


def test_equal_samples_of_unequal_groups_do_not_bias_the_whole(model, classes, tmp_path):
    X, _ = classes.sample(500)
    is_south = np.arange(1000) % 10 == 0
    y = np.where(is_south, 1 - model.predict(X), model.predict(X))
    np.savez(tmp_path / "sites.npz", X=X, site=np.where(is_south, "south", "north"))
    rng = np.random.default_rng(0)
    rows = [row for x in (is_south, ~is_south) for row in rng.choice(np.flatnonzero(x), 40, False)]
    result = model.check(
        tmp_path / "sites.npz", labels={row: y[row] for row in rows}, group_by="site"
    )
    assert result.estimate.accuracy == pytest.approx(0.9)


def test_a_baseline_passes_an_equal_model_and_fails_a_worse_one(model, classes):
    X, y = classes.sample(300)
    labels = draw_labels(y, 200)
    worse = model.calibrate(X, labels=draw_labels(y, 10, seed=1), miss_cost={0: 200})
    equal = model.check(X, labels=labels, baseline=model)
    assert (equal.gate.passed, equal.accuracy_difference) == (True, 0)
    assert not model.check(X, baseline=model).gate.passed
    result = worse.check(X, labels=labels, baseline=model)
    low, high = result.accuracy_difference_interval
    assert low < worse.score(X, y) - model.score(X, y) < high < -0.02
    assert "keep the baseline" in result.gate.failure_reasons[0]
    assert model.check(X, labels=labels, baseline=worse).gate.passed


def test_a_baseline_is_matched_by_class_name(model, classes, target):
    X, y = classes.sample(100)
    other_names = np.where(np.arange(200) < 3, "00 mistyped", y.astype(str))
    result = model.check(
        target[0], labels=draw_labels(target[1], 300), baseline=Classifier().fit(X, other_names)
    )
    assert abs(result.accuracy_difference) < 0.1
    with pytest.raises(BncError, match="none of the model's classes"):
        model.check(X, baseline=Classifier().fit(X, y + 5))
