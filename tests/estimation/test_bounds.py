"""Coverage is computed exactly where the sample is binomial, and otherwise simulated."""

import numpy as np
import pytest
from scipy import stats

from bnc.estimation import bounds
from bnc.estimation.bounds import Trials


def make_trials(count, weight=7.0):
    return Trials(np.full(count, weight), np.ones(count), weight)


@pytest.mark.parametrize(("success_count", "count"), [(0, 5), (8, 10), (17, 20), (300, 300)])
def test_equal_weights_give_the_clopper_pearson_interval(success_count, count):
    interval = bounds.compute_proportion_interval(
        make_trials(count), np.arange(count) < success_count
    )
    expected = stats.binomtest(success_count, count).proportion_ci(0.9, "exact")
    assert interval == pytest.approx((success_count / count, *expected))


@pytest.mark.parametrize("count", [1, 10, 37, 120])
def test_the_accuracy_interval_is_exact_and_no_wider_than_clopper_pearson(count):
    trials, outcomes = make_trials(count), np.arange(count + 1)
    samples = np.arange(count) < outcomes[:, None]
    _, low, high = np.array([bounds.compute_accuracy_interval(trials, x) for x in samples]).T
    _, _, exact_high = np.array([bounds.compute_proportion_interval(trials, x) for x in samples]).T
    truths = np.union1d(np.linspace(0, 1, 2001), np.append(low - 1e-9, high + 1e-9).clip(0, 1))
    probabilities = stats.binom.pmf(outcomes, count, truths[:, None])
    too_high, too_low = low > truths[:, None], high < truths[:, None]
    assert (probabilities * too_high).sum(axis=1).max() <= 0.05 + 1e-9
    assert (probabilities * (too_high | too_low)).sum(axis=1).max() <= 0.1 + 1e-9
    assert (high <= exact_high).all()
    assert count == 1 or (high < exact_high - 1e-4).any()


def test_a_stratified_sample_keeps_its_coverage():
    rng, weights = np.random.default_rng(0), np.repeat([1.0, 12.0], [40, 50])
    trials, rates = Trials(weights, np.ones(90), 12), np.repeat([0.6, 0.03], [40, 50])
    intervals = [
        bounds.compute_proportion_interval(trials, rng.random(90) < rates) for _ in range(500)
    ]
    _, low, high = np.array(intervals).T
    truth = np.average(rates, weights=weights)
    assert max(np.mean(low > truth), np.mean(high < truth)) <= 0.05


def test_a_cluster_of_copies_is_one_observation():
    is_correct = np.arange(20) < 17
    copies = Trials(np.ones(160), np.full(160, 8.0))
    expected = bounds.compute_proportion_interval(make_trials(20), is_correct)
    assert bounds.compute_proportion_interval(copies, is_correct.repeat(8)) == pytest.approx(
        expected
    )


def test_the_difference_interval_holds_and_errs_rarely_on_each_side():
    rng, errors = np.random.default_rng(0), []
    for _ in range(100):
        differences = rng.choice([1, 0, -1], rng.binomial(100, 0.1), p=[0.3, 0.2, 0.5])
        trials = make_trials(len(differences))
        _, low, high = bounds.compute_difference_interval(trials, differences, 100, 1000)
        errors.append((low > -0.02, high < -0.02))
    assert np.mean(errors, axis=0).max() <= 0.05


def test_classifiers_that_always_agree_differ_by_almost_nothing():
    estimate, low, high = bounds.compute_difference_interval(make_trials(0), np.ones(0), 0, 1000)
    assert estimate == 0
    assert (low, high) == pytest.approx((-0.003, 0.003), abs=2e-4)  # The rule of three.


def test_rows_above_the_threshold_meet_the_required_precision():
    is_met = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        scores = rng.random(300)  # A row with score s succeeds with probability 0.5 + s / 2.
        is_success = rng.random(300) < 0.5 + scores / 2
        threshold = bounds.find_precision_threshold(make_trials(300), scores, is_success, 0.85)
        if threshold is not None:
            is_met.append(0.75 + threshold / 4 >= 0.85)
    assert len(is_met) >= 20
    assert np.mean(is_met) >= 0.95


def test_uninformative_scores_give_no_threshold():
    scores, draws = np.random.default_rng(0).random((2, 300))
    assert bounds.find_precision_threshold(make_trials(300), scores, draws < 0.7, 0.9) is None


def test_the_recall_threshold_is_an_order_statistic_and_needs_29_trials_for_90_percent():
    assert bounds.count_required_trials(1, 0.9) == 29
    assert bounds.count_required_trials(1, 1) is None
    thresholds = [
        bounds.find_recall_threshold(make_trials(count), np.arange(count), 0.9)
        for count in (28, 29, 45, 46)
    ]
    assert thresholds == [None, 0, 0, 1]
