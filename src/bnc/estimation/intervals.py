"""Accuracy intervals: from a prior distribution, from labels, and from a binomial count.

SciPy is imported inside functions, because prediction imports this module and does not need it.
"""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from bnc._utils.arrays import softmax

TAIL_PROBABILITY = 0.05
"""The probability that the true accuracy lies beyond each end of a prior's interval."""
_SMOOTHING = 0.02
"""Keeps the log-odds of accuracies 0 and 1 finite, since both occur."""


class Interval(NamedTuple):
    """An accuracy with its uncertainty. All values are in [0, 1].

    Attributes:
        estimate: The point estimate.
        low: The lower bound.
        high: The upper bound.
    """

    estimate: float
    low: float
    high: float

    def merge(self, other: Interval) -> Interval:
        """Extend the bounds to cover another interval.

        Args:
            other: The interval to cover.

        Returns:
            An interval with the same `estimate` as this one.
        """
        return Interval(self.estimate, min(self.low, other.low), max(self.high, other.high))

    def widen(self, below: float, above: float) -> Interval:
        """Extend the bounds to a minimum distance from `estimate`.

        Args:
            below: The minimum distance of `low`, in log-odds.
            above: The minimum distance of `high`, in log-odds.

        Returns:
            An interval with the same `estimate` as this one.
        """
        return self.merge(AccuracyPrior(to_log_odds(self.estimate), below, above).interval)


@dataclass(frozen=True)
class AccuracyPrior:
    """A two-piece logistic distribution over the log-odds of an accuracy.

    Attributes:
        center: The median, in log-odds.
        below: The distance from `center` to the `TAIL_PROBABILITY` quantile.
        above: The distance from `center` to the `1 - TAIL_PROBABILITY` quantile.
    """

    center: float
    below: float
    above: float

    @classmethod
    def from_interval(cls, interval: Interval) -> Self:
        """Fit the distribution to an interval.

        Args:
            interval: The median and the two quantiles, as accuracies.

        Returns:
            The distribution.
        """
        center, low, high = map(to_log_odds, interval)
        return cls(center, max(center - low, 0), max(high - center, 0))

    @property
    def interval(self) -> Interval:
        """The median and the two quantiles, as accuracies."""
        log_odds = self.center + np.array([0, -self.below, self.above])
        return Interval(*from_log_odds(log_odds).round(6).tolist())

    def compute_cdf(self, accuracies: np.ndarray) -> np.ndarray:
        """Evaluate the cumulative distribution function.

        Args:
            accuracies: Values in [0, 1], of any shape.

        Returns:
            The probability that the true accuracy is below each.
        """
        from scipy.special import expit, logit

        deviations = to_log_odds(accuracies) - self.center
        widths = np.maximum(np.where(deviations < 0, self.below, self.above), 0.3)
        return expit(deviations / widths * logit(1 - TAIL_PROBABILITY))


@dataclass(frozen=True)
class PosteriorConfig:
    """The grid of curves on which `AccuracyPosterior` is computed.

    Attributes:
        bin_count: The number of quantile bins of the confidence.
        intercepts: The first and last intercept in log-odds, and the number of intercepts.
        slopes: Pairs of a slope and its prior probability. The unit is log-odds per standard
            deviation of the confidence's normal score.
        lapse_rates: Pairs of a lapse rate and its prior probability. It is the fraction of rows
            that are misclassified at any confidence.
    """

    bin_count: int = 50
    intercepts: tuple[float, float, int] = (-9, 11, 801)
    slopes: tuple[tuple[float, float], ...] = tuple(
        zip((0.0, 0.5, 0.9, 1.4, 2.0, 3.0), (0.1, 0.2, 0.25, 0.25, 0.15, 0.05), strict=True)
    )
    lapse_rates: tuple[tuple[float, float], ...] = ((0, 0.4), (0.02, 0.3), (0.06, 0.2), (0.15, 0.1))


POSTERIOR_CONFIG = PosteriorConfig()


class AccuracyPosterior:
    """The accuracy given some labels, which need not be a random sample.

    Rows that were selected for being difficult understate the accuracy. So the probability of a
    correct prediction is modelled as an increasing function of the confidence, and averaged over
    all rows.

    Args:
        prior: The distribution of the accuracy before the labels.
        confidence: Any measure of each prediction's confidence; shape `(row_count,)`.
        labelled_indices: The rows that have labels.
        is_correct: Whether each of those was predicted correctly.
        config: The grid of curves.
    """

    def __init__(
        self,
        prior: AccuracyPrior,
        confidence: np.ndarray,
        labelled_indices: np.ndarray,
        is_correct: np.ndarray,
        config: PosteriorConfig = POSTERIOR_CONFIG,
    ) -> None:
        from scipy.special import expit, ndtri

        levels = np.arange(config.bin_count) / config.bin_count
        self._edges = np.unique(np.quantile(confidence, levels, method="lower"))
        self._bins = np.searchsorted(self._edges, confidence, side="right") - 1
        self._sizes = self._count_by_bin(slice(None))
        self._correct = self._count_by_bin(labelled_indices[is_correct])
        self._incorrect = self._count_by_bin(labelled_indices[~is_correct])
        self._is_unlabelled = ~np.isin(np.arange(len(confidence)), labelled_indices)

        scores = ndtri((self._sizes.cumsum() - self._sizes / 2) / len(confidence))
        intercepts, curves, weights = np.linspace(*config.intercepts)[:, None], [], []
        for (slope, p_slope), (lapse, p_lapse) in product(config.slopes, config.lapse_rates):
            curves.append((1 - lapse) * expit(intercepts + slope * scores))
            cdf = prior.compute_cdf(curves[-1] @ self._sizes / len(confidence))
            weights.append(np.diff(cdf, prepend=0) * (p_slope * p_lapse))
        self._curves = np.concatenate(curves)  # A row per curve and a column per bin.
        log_likelihood = np.log(self._curves) @ self._correct
        log_likelihood += np.log1p(-self._curves) @ self._incorrect
        self._weights = softmax(np.log(np.concatenate(weights).clip(1e-12)) + log_likelihood)

    def compute_interval(self, selection: np.ndarray | slice = slice(None)) -> Interval:
        """Estimate the accuracy on some rows.

        Args:
            selection: Their indices or mask; all rows by default.

        Returns:
            The posterior median, with bounds that include the rows' binomial noise.
        """
        from scipy.special import ndtri

        sizes, tail = self._count_by_bin(selection), TAIL_PROBABILITY / 2
        accuracies = self._curves @ sizes / sizes.sum()
        low, median, high = self._compute_quantiles(accuracies, [tail, 0.5, 1 - tail])
        unlabelled_count = np.count_nonzero(self._is_unlabelled[selection])
        noise = ndtri(1 - tail) * (median * (1 - median) * unlabelled_count) ** 0.5 / sizes.sum()
        low = median - math.hypot(median - low, noise)
        high = median + math.hypot(high - median, noise)
        return Interval(median, max(low, 0.0), 1.0 if high > 0.995 else high)

    def _count_by_bin(self, selection: np.ndarray | slice) -> np.ndarray:
        return np.bincount(self._bins[selection], minlength=len(self._edges))

    def _compute_quantiles(self, values: np.ndarray, levels: list[float]) -> list[float]:
        return np.quantile(values, levels, weights=self._weights, method="inverted_cdf").tolist()


def compute_wilson_interval(accuracy: float, count: int) -> Interval:
    """Compute the 95% Wilson score interval, which remains valid near 0 and 1.

    Args:
        accuracy: The fraction of correct predictions in a random sample.
        count: The size of the sample.

    Returns:
        An interval whose `estimate` is `accuracy`.
    """
    z = 1.959964
    center = (accuracy + z**2 / (2 * count)) / (1 + z**2 / count)
    variance = accuracy * (1 - accuracy) / count + z**2 / (4 * count**2)
    half_width = z * variance**0.5 / (1 + z**2 / count)
    return Interval(accuracy, max(0.0, center - half_width), min(1.0, center + half_width))


def to_log_odds[T: (float, np.ndarray)](accuracy: T) -> T:
    """Apply a smoothed logit, which is finite on [0, 1].

    Args:
        accuracy: A number or an array.

    Returns:
        The log-odds.
    """
    from scipy.special import logit

    return logit((accuracy + _SMOOTHING) / (1 + 2 * _SMOOTHING))


def from_log_odds(log_odds: np.ndarray) -> np.ndarray:
    """Invert `to_log_odds`.

    Args:
        log_odds: Of any shape.

    Returns:
        Accuracies, clipped to [0, 1].
    """
    from scipy.special import expit

    return np.clip(expit(log_odds) * (1 + 2 * _SMOOTHING) - _SMOOTHING, 0, 1)
