"""Confidence bounds from a random sample of labels. They assume nothing about the model.

With equal weights they are Clopper-Pearson bounds, which are exact. With unequal weights, the
weighted counts of successes and of failures are each approximated by a gamma distribution with the
same mean and variance, and the bound is a quantile of their ratio.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bnc.estimation.intervals import TAIL_PROBABILITY, Interval

MAX_LABEL_COUNT = 1_000_000
"""The limit of `count_required_trials`."""
_MAX_UNSAMPLED_FRACTION = 0.05
"""There is no point estimate if a larger fraction of the rows could not have been drawn."""
_DRAW_COUNT = 20_000


@dataclass(frozen=True)
class Trials:
    """Labelled rows, each of which represents some rows of the data.

    Attributes:
        weights: The number of rows that each represents; shape `(trial_count,)`.
        copy_counts: The size of each one's cluster of near-duplicates, which is one observation.
        max_weight: The largest weight that a further label could have.
        unsampled_weight: The number of rows that no trial represents.
    """

    weights: np.ndarray
    copy_counts: np.ndarray
    max_weight: float = 1.0
    unsampled_weight: float = 0.0

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def is_binomial(self) -> bool:
        """Whether the trials are independent and equally weighted."""
        is_uniform = (self.weights == self.max_weight).all() and (self.copy_counts == 1).all()
        return bool(is_uniform and not self.unsampled_weight)

    @property
    def unseen_weight(self) -> float:
        """The weight of the one adverse observation that every bound allows for."""
        copy_count = float(self.copy_counts.mean()) if len(self) else 1
        return self.max_weight * copy_count + self.unsampled_weight

    def select(self, selection: np.ndarray) -> Trials:
        """Keep some of the trials.

        Args:
            selection: Their mask or indices.

        Returns:
            The trials of a subpopulation.
        """
        return replace(
            self, weights=self.weights[selection], copy_counts=self.copy_counts[selection]
        )

    def compute_mean(self, values: np.ndarray) -> float:
        """Estimate the mean of a value over the rows of the data.

        Args:
            values: The value of each trial.

        Returns:
            The weighted mean, or NaN if the trials represent too few of the rows.
        """
        total = self.weights.sum()
        if self.unsampled_weight >= _MAX_UNSAMPLED_FRACTION * (total + self.unsampled_weight):
            return math.nan
        return round(float(self.weights @ values / total), 12)


def compute_lower_bound(
    trials: Trials, is_success: np.ndarray, tail: float = TAIL_PROBABILITY
) -> float:
    """Bound a proportion from below.

    Args:
        trials: The sample.
        is_success: The outcome of each trial.
        tail: The maximum probability that the bound exceeds the true proportion.

    Returns:
        The bound, in [0, 1).
    """
    from scipy.special import betaincinv

    if not is_success.any():
        return 0.0
    success_shape, success_scale = _fit_gamma(trials.select(is_success))
    failure_shape, failure_scale = _fit_gamma(trials.select(~is_success), trials.unseen_weight)
    quantile = float(betaincinv(success_shape, failure_shape, tail))
    return success_scale * quantile / (success_scale * quantile + failure_scale * (1 - quantile))


def compute_proportion_interval(trials: Trials, is_success: np.ndarray) -> Interval:
    """Estimate a proportion.

    Args:
        trials: The sample.
        is_success: The outcome of each trial.

    Returns:
        An interval that errs with probability at most `TAIL_PROBABILITY` on each side. Its
        estimate is that of `Trials.compute_mean`.
    """
    low, high = compute_lower_bound(trials, is_success), compute_lower_bound(trials, ~is_success)
    return Interval(trials.compute_mean(is_success), low, 1 - high)


def compute_accuracy_interval(trials: Trials, is_correct: np.ndarray) -> Interval:
    """Estimate a proportion whose lower bound matters most.

    Counts are discrete, so the lower bound errs less often than it may. The upper bound takes the
    remainder, which narrows the interval and keeps its coverage at 90% for every true value.

    Args:
        trials: The sample.
        is_correct: The outcome of each trial.

    Returns:
        An interval with the lower bound of `compute_proportion_interval`, and no wider.
    """
    from scipy.special import bdtr, bdtrc, betaincinv

    interval = compute_proportion_interval(trials, is_correct)
    count, correct_count = len(trials), int(is_correct.sum())
    if not trials.is_binomial or correct_count == count:
        return interval
    start = betaincinv(correct_count + 1, count - correct_count, 1 - 2 * TAIL_PROBABILITY)
    outcomes = np.arange(correct_count + 1, min(count, correct_count + 4 * math.isqrt(count)) + 1)
    lower_bounds = betaincinv(outcomes, count - outcomes + 1, TAIL_PROBABILITY)
    grid = np.union1d(np.linspace(start, interval.high, 200), lower_bounds)
    grid = grid[(grid >= start) & (grid <= interval.high)]
    # At each true value, the probability of the outcomes whose lower bound is not under it.
    too_high = bdtrc(correct_count + np.searchsorted(lower_bounds, grid), count, grid)
    is_accepted = too_high + bdtr(correct_count, count, grid) > 2 * TAIL_PROBABILITY
    first_rejected = np.flatnonzero(is_accepted).max(initial=0) + 1
    return interval._replace(high=float(grid[min(first_rejected, len(grid) - 1)]))


def compute_difference_interval(
    trials: Trials, differences: np.ndarray, disagreement_count: int, row_count: int
) -> Interval:
    """Estimate the difference between two classifiers' accuracies on the same data.

    It is the fraction of rows on which they disagree, which needs no label, times the mean
    difference on those rows. The bounds are quantiles of the product of the two factors'
    conservative confidence distributions.

    Args:
        trials: The labelled rows on which the classifiers disagree.
        differences: For each, 1 if only the first is correct, -1 if only the second, and else 0.
        disagreement_count: The number of rows, labelled or not, on which they disagree.
        row_count: The number of rows that were compared.

    Returns:
        The first accuracy minus the second, in [-1, 1]. The estimate is NaN if no label tells.
    """
    rng = np.random.default_rng(0)

    def draw_total(selected: Trials, extra_weight: float = 0) -> np.ndarray:
        return rng.gamma(*_fit_gamma(selected, extra_weight), _DRAW_COUNT)

    def compute_bound(signs: np.ndarray) -> float:
        wins, ties = draw_total(trials.select(signs > 0)), draw_total(trials.select(signs == 0))
        losses = draw_total(trials.select(signs < 0), trials.unseen_weight)
        means = (wins - losses) / (wins + ties + losses)
        agreeing = rng.gamma(row_count - disagreement_count + (means >= 0))
        disagreeing = rng.gamma(disagreement_count + (means < 0))
        return float(np.quantile(means * disagreeing / (disagreeing + agreeing), TAIL_PROBABILITY))

    mean = trials.compute_mean(differences) if disagreement_count else 0.0
    estimate = mean * disagreement_count / row_count
    return Interval(estimate, compute_bound(differences), -compute_bound(-differences))


def find_precision_threshold(
    trials: Trials, scores: np.ndarray, is_success: np.ndarray, minimum: float
) -> float | None:
    """Find a low score from which the proportion of successes is shown to reach a minimum.

    The proportion need not rise with the score. Thresholds are tested from the highest down, by
    the fallback procedure: a test that passes hands its error probability to the next, and up to
    three restarts share `TAIL_PROBABILITY`.

    Args:
        trials: The sample.
        scores: The score of each trial.
        is_success: The outcome of each trial.
        minimum: The required proportion.

    Returns:
        The threshold, which is `-inf` if all rows qualify; or None.
    """
    first = count_required_trials(1, minimum, TAIL_PROBABILITY / 3) or MAX_LABEL_COUNT
    restarts = [count for count in (first, 3 * first, 9 * first) if count <= len(trials)]
    restarts = restarts or [len(trials)]
    # Consecutive counts would end the sequence at the first chance cluster of failures.
    steps = np.geomspace(max(restarts[0], 1), max(len(trials), 1), 40).round().astype(int)
    descending = np.append(np.sort(scores)[::-1], -np.inf).astype(float)
    tail, threshold = 0.0, None
    for count in np.union1d(steps.clip(max=len(trials)), restarts).tolist():
        tail += TAIL_PROBABILITY / len(restarts) * (count in restarts)
        # Given the next score, the trials above it are a random sample of the rows above it.
        is_above = scores > descending[count]
        bound = compute_lower_bound(trials.select(is_above), is_success[is_above], tail)
        if tail and is_above.any() and bound >= minimum:
            threshold = float(descending[count])
        else:
            tail = 0.0
    return threshold


def find_recall_threshold(trials: Trials, scores: np.ndarray, minimum: float) -> float | None:
    """Find the highest score that a minimum proportion of the rows is shown to reach.

    Args:
        trials: A sample of one class.
        scores: The score of each trial.
        minimum: The required proportion.

    Returns:
        One of `scores`, or None if there are too few trials.
    """
    descending = np.sort(scores)[::-1]
    index = _find_first(
        lambda index: compute_lower_bound(trials, scores >= descending[index]) >= minimum,
        len(scores),
    )
    return None if index is None else float(descending[index])


def count_required_trials(
    proportion: float, minimum: float, tail: float = TAIL_PROBABILITY, failure_count: float = 0
) -> int | None:
    """Compute the size of a sample whose lower bound would reach a minimum.

    Args:
        proportion: The assumed proportion of successes.
        minimum: The required lower bound.
        tail: The error probability of the bound.
        failure_count: The number of failures that the sample has at least.

    Returns:
        The smallest such size, or None if it exceeds `MAX_LABEL_COUNT`.
    """
    from scipy.special import betaincinv

    def is_sufficient(count: int) -> bool:
        failures = max(count * (1 - proportion), failure_count)
        return count > failures and betaincinv(count - failures, failures + 1, tail) >= minimum

    return _find_first(is_sufficient, MAX_LABEL_COUNT)


def _fit_gamma(trials: Trials, extra_weight: float = 0) -> tuple[float, float]:
    """Return the shape and scale for the trials' total weight, with one more observation."""
    mean = float(trials.weights.sum()) + extra_weight
    variance = float(np.square(trials.weights) @ trials.copy_counts) + extra_weight**2
    return (mean**2 / variance, variance / mean) if mean else (0.0, 1.0)


def _find_first(predicate: Callable[[int], bool], limit: int) -> int | None:
    """Return the first integer under `limit` that satisfies a monotone predicate."""
    index = bisect.bisect_left(range(limit), True, key=predicate)
    return index if index < limit else None
