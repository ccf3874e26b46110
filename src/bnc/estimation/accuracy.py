"""Estimate accuracy without labels, from how strongly the source classifier supports a head.

Self-training makes a classifier confident whether it is correct or not, and near-duplicates agree
with each other whatever their class. So neither the head's confidence nor neighbors are used.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bnc._utils import arrays
from bnc._utils.arrays import compute_mean_top_logit, softmax
from bnc._utils.linalg import find_root
from bnc.estimation.design import DesignConfig, DuplicateFinder
from bnc.estimation.intervals import AccuracyPrior, Interval, PosteriorConfig, to_log_odds
from bnc.head import Head, Layer
from bnc.statistics import (
    MIN_ROW_COUNT,
    DomainStatistics,
    OutlierConfig,
    ShiftLevel,
    compute_target_weight,
)

MIN_TRUSTED_ACCURACY = 0.6
NARROW_INTERVAL_WIDTH = 0.15
"""No further labels are needed to measure an accuracy whose interval is this narrow."""


@dataclass(frozen=True)
class Estimate:
    """A classifier's accuracy on some data, as it is reported to the user.

    Attributes:
        accuracy: The point estimate, in [0, 1].
        low: The lower bound.
        high: The upper bound.
        shift: The shift from the source. None for very few rows, or without source statistics.
        n_labelled: The number of labels that measured the accuracy.
        out_of_scope: Whether most of the data resembles none of the classes.
        is_measured: Whether the interval rests only on labels that the model has not learnt from.
    """

    accuracy: float
    low: float
    high: float
    shift: ShiftLevel | None
    n_labelled: int = 0
    out_of_scope: bool = False
    is_measured: bool = False

    @property
    def trusted(self) -> bool:
        """Whether `low` is at least `MIN_TRUSTED_ACCURACY`."""
        return self.low >= MIN_TRUSTED_ACCURACY

    @property
    def labels_wanted(self) -> int:
        """About how many more labels would narrow the interval enough, or 0 if none would help."""
        width = self.high - self.low
        if width <= NARROW_INTERVAL_WIDTH:
            return 0 if self.accuracy >= 0.9 or self.n_labelled >= 200 else 20
        # The binomial sample size for the narrow width, minus that for the current width.
        variance = 4 * 1.96**2 * self.accuracy * (1 - self.accuracy)
        return max(10 * math.ceil(variance * (NARROW_INTERVAL_WIDTH**-2 - width**-2) / 10), 10)

    def to_json(self) -> dict[str, object]:
        """Convert to the keys of the commands' `--json` output.

        Returns:
            Values that `json.dumps` accepts.
        """
        return {
            "estimated_accuracy": self.accuracy,
            "estimated_range": [self.low, self.high],
            "trusted": self.trusted,
            "shift": self.shift,
            "out_of_scope": self.out_of_scope,
            "labels_wanted": self.labels_wanted,
        }


# Fitted by `python -m benchmarks.fit_auto`. `compute_estimate_terms` defines the keys.
_CENTER_WEIGHTS = {"constant": 0.14, "margin": 1.24, "top logit": 0.69, "collapse": -1.64}
_BELOW_WEIGHTS = {"constant": -0.6, "shifted": 0.94, "collapse": 1.33, "few rows": 2.47}
_ABOVE_WEIGHTS = {"constant": 0.57, "shifted": -0.9, "collapse": 1.77, "changed": 1.25}
_DUPLICATE_CONFIG = DesignConfig(max_exact_count=0, max_pair_count=500_000)  # A mean needs few.


@dataclass(frozen=True)
class EstimateConfig:
    """Hyperparameters of the accuracy estimate.

    Attributes:
        center_weights: A linear model, on `compute_estimate_terms`, of the accuracy's log-odds.
        below_weights: The same, of the logarithm of `AccuracyPrior.below`.
        above_weights: The same, of the logarithm of `AccuracyPrior.above`.
        min_top_logit_ratio: The lower limit of the target's mean top logit over the source's.
        collapse_shift: The shift from which one class may have moved entirely onto another.
        unknown_fraction: The fraction of unknown rows that the lower bound allows for, if the
            head has an output for them.
        unknown_logit_ratio: A rejected row whose top logit is this fraction of the accepted
            rows' median is of an unknown class with probability 0.5.
        unknown_slope: The slope of that probability's log-odds.
        vanished_class_ratio: A class with fewer accepted rows than this fraction of the mean
            count may have been rejected by mistake.
        out_of_distribution_precision: The precision of rejection on out-of-distribution data,
            which may also be the known classes under a very large shift.
        min_rejection_precision: The lower bound of that precision, for rows that are certainly
            of unknown classes.
        outliers: Which rows get no credit.
        duplicates: Which rows are near-duplicates, and so no further evidence.
        posterior: How labels update the estimate.
    """

    center_weights: Mapping[str, float] = field(default_factory=_CENTER_WEIGHTS.copy)
    below_weights: Mapping[str, float] = field(default_factory=_BELOW_WEIGHTS.copy)
    above_weights: Mapping[str, float] = field(default_factory=_ABOVE_WEIGHTS.copy)
    min_top_logit_ratio: float = 0.05
    collapse_shift: float = 0.1
    unknown_fraction: float = 0.4
    unknown_logit_ratio: float = 0.65
    unknown_slope: float = 8
    vanished_class_ratio: float = 0.25
    out_of_distribution_precision: float = 0.5
    min_rejection_precision: float = 0.8
    outliers: OutlierConfig = field(default_factory=OutlierConfig)
    duplicates: DesignConfig = _DUPLICATE_CONFIG
    posterior: PosteriorConfig = field(default_factory=PosteriorConfig)


ESTIMATE_CONFIG = EstimateConfig()


def estimate_accuracy(
    statistics: DomainStatistics,
    head: Head,
    sample: np.ndarray,
    features: np.ndarray,
    config: EstimateConfig = ESTIMATE_CONFIG,
) -> AccuracyPrior:
    """Estimate the accuracy of an adapted head from unlabelled rows.

    Args:
        statistics: What `head` was adapted from.
        head: An output after the last class of `statistics` rejects a row as unknown.
        sample: A sample of `features` whose logits fit in memory.
        features: The rows that `head` was adapted to; shape `(row_count, feature_count)`.
        config: The hyperparameters.

    Returns:
        The distribution of the accuracy.
    """
    inputs, predicted = statistics.prepare_inputs(sample), head.predict(sample)
    is_rejected, chance = predicted >= statistics.class_count, 1 / statistics.class_count
    is_inlier = ~is_rejected & ~statistics.find_outliers(inputs, config.outliers)
    accuracy, low, high = chance, 0.0, 1.0
    if is_inlier.sum() >= MIN_ROW_COUNT:
        inliers = arrays.select_rows(inputs, np.flatnonzero(is_inlier))
        terms = compute_estimate_terms(statistics, inliers, predicted[is_inlier], config)
        accuracy, low, high = compute_interval(terms, config)
        if statistics.is_out_of_distribution(inliers, config.outliers):
            accuracy, low, high = min(accuracy, chance), 0.0, min(high, (1 + chance) / 2)
    if head.output_count > statistics.class_count:
        # The user expects unknown classes, and their undetected rows are among the inliers.
        low *= 1 - max(config.unknown_fraction - is_rejected.mean(), 0)
    total = is_inlier.mean() * np.array([accuracy, low, high])
    # Outliers that were given a class count as correct in the upper bound only.
    total[2] += high * np.mean(~is_inlier & ~is_rejected)
    if is_rejected.any():
        precision = config.out_of_distribution_precision
        if not statistics.is_out_of_distribution(inputs, config.outliers):
            precision = _estimate_rejection_precision(statistics, inputs, is_rejected, config)
            precision *= _measure_class_retention(statistics, head, features, config) ** 2
        min_precision = config.min_rejection_precision * precision**2
        total += is_rejected.mean() * np.array([precision, min_precision, 1])
    return AccuracyPrior.from_interval(Interval(*total))


def compute_estimate_terms(
    statistics: DomainStatistics,
    inputs: np.ndarray,
    predicted: np.ndarray,
    config: EstimateConfig = ESTIMATE_CONFIG,
) -> dict[str, float]:
    """Compute the regressors of the accuracy estimate.

    Args:
        statistics: The source classifier.
        inputs: Prepared target rows, without outliers.
        predicted: The adapted head's class for each row.
        config: The hyperparameters.

    Returns:
        Each term by its name in the weights of `EstimateConfig`.
    """
    from scipy.special import expit

    shift, logits = statistics.measure_shift(inputs), statistics.compute_logits(inputs)
    rows, top_logit = np.arange(len(inputs)), compute_mean_top_logit(logits)
    frequencies = arrays.compute_class_frequencies(predicted, statistics.class_count)
    bias = statistics.estimate_logit_bias(frequencies, logits.mean(axis=0), top_logit, shift)
    debiased = logits - bias
    predicted_logits = debiased[rows, predicted]
    debiased[rows, predicted] = -np.inf
    runners_up = debiased.argmax(axis=1)
    margins = predicted_logits - debiased[rows, runners_up]
    # A margin must exceed the source's own noise, and a bias that grows with the shift.
    distances = np.square(statistics.weight.T[predicted] - statistics.weight.T[runners_up]).sum(1)
    noise = np.sqrt(distances * statistics.estimate_axis_variance(inputs) * (1 + shift)) + 1e-12
    top_logit_ratio = top_logit / statistics.estimate_source_top_logit(logits)
    unadapted = softmax(logits + statistics.prior_logits)
    concentration = arrays.compute_concentration(frequencies)
    copy_counts = DuplicateFinder(inputs, predicted, config.duplicates).count_copies(rows)
    return {
        "constant": 1,
        "margin": to_log_odds(expit(1.7 * margins / noise).mean()),  # About the normal CDF.
        "top logit": float(np.log(np.clip(top_logit_ratio, config.min_top_logit_ratio, 1))),
        "confidence": to_log_odds(unadapted[rows, predicted].mean()),
        "changed": float(np.mean(unadapted.argmax(axis=1) != predicted)) ** 0.5,
        "shift": shift,
        "class count": statistics.class_count,
        "concentration": concentration,
        "shifted": compute_target_weight(shift),
        # A target of one class looks the same as one that a shift has moved into that class.
        "collapse": concentration * min(shift, 1) ** 0.25,
        "few rows": float(np.mean(copy_counts) / len(rows)) ** 0.5,
    }


def calibrate_head(head: Head, features: np.ndarray, accuracy: float) -> Head:
    """Apply temperature scaling, with a known accuracy in place of labels.

    Args:
        head: The classifier to scale.
        features: Shape `(row_count, feature_count)`.
        accuracy: The mean confidence that the result should have on `features`.

    Returns:
        A head with the same predictions.
    """
    logits = head.compute_logits(features)
    top_logit = compute_mean_top_logit(logits)
    differences = (logits - logits.max(axis=1, keepdims=True)) / top_logit

    def compute_overconfidence(log_scale: float) -> float:
        exponentials = np.exp(np.float32(np.exp(log_scale)) * differences)
        return float(np.mean(1 / exponentials.sum(axis=1))) - accuracy

    scale = float(np.exp(find_root(compute_overconfidence, -1.0, 5.0))) / top_logit
    *first, last = head.layers
    return Head((*first, replace(last, weight=scale * last.weight, bias=scale * last.bias)))


def compute_interval(terms: Mapping[str, float], config: EstimateConfig) -> Interval:
    """Apply the estimate's linear models.

    Args:
        terms: The result of `compute_estimate_terms`.
        config: The models' weights.

    Returns:
        The accuracy on the rows that `terms` describes.
    """
    center, log_below, log_above = (
        sum(weight * terms[name] for name, weight in weights.items())
        for weights in (config.center_weights, config.below_weights, config.above_weights)
    )
    # Without a shift, the source classifier's calibrated confidence is the accuracy.
    center = terms["shifted"] * center + (1 - terms["shifted"]) * terms["confidence"]
    prior = AccuracyPrior(center, float(np.exp(log_below)), float(np.exp(log_above)))
    accuracy, low, high = prior.interval
    # With few classes, a shift easily moves one onto another, and no margin can exclude that.
    severity = min(terms["shift"] / config.collapse_shift, 1)
    merged_fraction = terms["concentration"] ** 2 * severity / terms["class count"]
    interval = Interval(min(accuracy, 1 - merged_fraction / 2), min(low, 1 - merged_fraction), high)
    return AccuracyPrior.from_interval(interval).interval


def _estimate_rejection_precision(
    statistics: DomainStatistics,
    inputs: np.ndarray,
    is_rejected: np.ndarray,
    config: EstimateConfig,
) -> float:
    """The lower a rejected row's top logit is, the likelier it is of an unknown class."""
    from scipy.special import expit

    logits = statistics.compute_logits(inputs)
    relative = statistics.compute_relative_logits(logits.argmax(axis=1), logits.max(axis=1))
    typical = 1 if is_rejected.all() else np.median(relative[~is_rejected])
    probabilities = expit(config.unknown_slope * (config.unknown_logit_ratio - relative / typical))
    is_outlier = statistics.find_outliers(inputs, config.outliers)
    return float(np.maximum(probabilities, is_outlier)[is_rejected].mean())


def _measure_class_retention(
    statistics: DomainStatistics, head: Head, features: np.ndarray, config: EstimateConfig
) -> float:
    """Return the fraction of known classes that rejection has not nearly emptied."""
    classes = statistics.build_head(Layer(statistics.weight, statistics.bias)).predict(features)
    is_accepted = head.predict(features) < statistics.class_count
    counts = np.bincount(classes[is_accepted], minlength=statistics.class_count)
    return float(np.mean(counts >= config.vanished_class_ratio * counts.mean()))
