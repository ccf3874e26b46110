import numpy as np
import pytest
from scipy.special import expit

from bnc.estimation.intervals import (
    AccuracyPosterior,
    AccuracyPrior,
    Interval,
    compute_wilson_interval,
    to_log_odds,
)

WIDE_PRIOR = AccuracyPrior.from_interval(Interval(0.6, 0.15, 0.95))


def simulate_predictions(seed, row_count=2000):
    """Return a generator, confidences, and whether each prediction is correct (about 80%)."""
    rng = np.random.default_rng(seed)
    confidence = rng.random(row_count)
    return rng, confidence, rng.random(row_count) < expit(5 * confidence - 0.6)


def test_posterior_with_all_labels_matches_the_wilson_interval():
    _, confidence, is_correct = simulate_predictions(0)
    _, *bounds = AccuracyPosterior(
        WIDE_PRIOR, confidence, np.arange(len(is_correct)), is_correct
    ).compute_interval()
    assert bounds == pytest.approx(
        compute_wilson_interval(is_correct.mean(), len(is_correct))[1:], abs=0.01
    )


def test_posterior_without_labels_matches_the_prior():
    _, confidence, is_correct = simulate_predictions(0)
    accuracy, low, high = AccuracyPosterior(
        WIDE_PRIOR, confidence, np.empty(0, int), is_correct[:0]
    ).compute_interval()
    assert accuracy == pytest.approx(0.6, abs=0.02)
    assert low < 0.15 < 0.95 < high


def test_posterior_covers_the_accuracy_for_a_random_sample():
    is_covered = []
    for seed in range(30):
        _, confidence, is_correct = simulate_predictions(seed)
        _, low, high = AccuracyPosterior(
            WIDE_PRIOR, confidence, np.arange(60), is_correct[:60]
        ).compute_interval()
        is_covered.append(low <= is_correct.mean() <= high)
    assert np.mean(is_covered) >= 0.9


def test_posterior_corrects_for_labels_selected_by_low_confidence():
    errors = []
    for seed in range(20):
        rng, confidence, is_correct = simulate_predictions(seed)
        rows = rng.choice(np.flatnonzero(confidence < 0.4), 60, replace=False)
        posterior = AccuracyPosterior(WIDE_PRIOR, confidence, rows, is_correct[rows])
        estimates = posterior.compute_interval().estimate, is_correct[rows].mean()
        errors.append(np.abs(np.array(estimates) - is_correct.mean()))
    error, naive_error = np.mean(errors, axis=0)
    assert error < 0.6 * naive_error


def test_widen_sets_a_minimum_distance_in_log_odds_and_never_narrows():
    interval = Interval(0.7, 0.6, 0.95).widen(below=1.5, above=0.1)
    assert (interval.estimate, interval.high) == (0.7, 0.95)
    assert to_log_odds(0.7) - to_log_odds(interval.low) == pytest.approx(1.5, abs=1e-4)
