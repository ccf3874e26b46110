"""Self-training with distribution alignment to a given class prior.

The paper's last batch norm gives every class's logit the same mean and standard deviation, which
is correct for a uniform prior. Here each class gets the mean and deviation that its prior implies.
`_self_train_with_prior` is the algorithm. `_ShortlistLogits` only makes it scale to many classes.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from bnc._utils import arrays
from bnc._utils.arrays import center_logits, compute_class_frequencies, compute_rms, softmax
from bnc._utils.graph import FeatureGraph, expand_to_shortlists
from bnc.head import Layer
from bnc.methods.config import SelfTrainingConfig
from bnc.statistics import DomainStatistics, compute_target_weight


class TargetSummary:
    """The source classifier's view of a target. All its logits together may not fit in memory.

    Args:
        statistics: The source classifier.
        inputs: Prepared target rows; shape `(row_count, feature_count)`.
        graph: The graph of `inputs`.
    """

    def __init__(
        self, statistics: DomainStatistics, inputs: np.ndarray, graph: FeatureGraph
    ) -> None:
        self.statistics, self.inputs, self.graph = statistics, inputs, graph
        self.shift, self.inner_fraction = statistics.measure_shift(inputs), 0.0
        self.weight = center_logits(statistics.weight).astype("f4", copy=False)
        self.mean_logits = statistics.compute_logits(graph.center)
        self.top_logit, self.unadapted_top_logit = self._measure_logits()

    def replace_deviations(
        self, inputs: np.ndarray, graph: FeatureGraph, weight: np.ndarray, inner_fraction: float
    ) -> TargetSummary:
        """Let other inputs decide how each row's logits deviate from `mean_logits`.

        Args:
            inputs: The same rows, with further columns.
            graph: The graph of `inputs`.
            weight: Maps centered `inputs` to deviations of the same scale as the present ones.
            inner_fraction: The weight, in [0, 1], that the further columns have in it.

        Returns:
            A summary with the same shift, mean logits and top logits.
        """
        result = copy.copy(self)
        result.inputs, result.graph, result.weight = inputs, graph, weight
        result.inner_fraction = inner_fraction
        result._measure_logits()
        return result

    def iterate_deviations(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Compute the source logits minus `mean_logits`, in blocks of rows.

        Yields:
            The rows of a block, and their deviations.
        """
        for block in arrays.iterate_blocks(len(self.inputs), max(self.weight.shape)):
            yield block, (self.inputs[block] - self.graph.center) @ self.weight

    @cached_property
    def source_coefficients(self) -> np.ndarray:
        """The coefficients of the graph's ridge regression of the deviations.

        Returns:
            A row per column of `graph.whitened`, and a column per class.
        """
        graph, blocks = self.graph, arrays.iterate_blocks(*self.inputs.shape)
        products = (graph.whitened[b].T @ (self.inputs[b] - graph.center) for b in blocks)
        return reduce(np.add, products) @ self.weight

    def _measure_logits(self) -> tuple[float, float]:
        """Set the class statistics; return the mean top logit without and with the prior."""
        class_count = self.statistics.class_count
        self.sum_of_squares = np.zeros(class_count, "f4")  # Of the deviations.
        top_logits, adjusted_top_logits, predicted = [], [], []
        for _, logits in self.iterate_deviations():
            self.sum_of_squares += np.einsum("ij,ij->j", logits, logits)
            logits += self.mean_logits
            top_logits.append(logits.max(axis=1))
            logits += self.statistics.prior_logits
            adjusted_top_logits.append(logits.max(axis=1))
            predicted.append(logits.argmax(axis=1))
        self.frequencies = compute_class_frequencies(np.concatenate(predicted), class_count)
        top, adjusted = (float(np.concatenate(x).mean()) for x in (top_logits, adjusted_top_logits))
        return top + 1e-12, adjusted + 1e-12


@dataclass(frozen=True)
class Candidate:
    """A classifier for the target under one class prior.

    Attributes:
        layer: Scaled to a mean top logit of 1, so that candidates can be averaged.
        prior: The class prior that it assumes.
        frequencies: The fraction of the target that each class gets in leave-one-out predictions.
        skewness: Of each class's leave-one-out logit. It is high for a well-separated cluster.
    """

    layer: Layer
    prior: np.ndarray
    frequencies: np.ndarray
    skewness: np.ndarray


def self_train(
    target: TargetSummary,
    priors: list[np.ndarray],
    config: SelfTrainingConfig,
    prior_logits: np.ndarray | None = None,
) -> list[Candidate]:
    """Adapt the source classifier once for each class prior.

    Args:
        target: The target and the source classifier.
        priors: Class distributions, each of shape `(class_count,)`.
        config: The hyperparameters.
        prior_logits: The logit adjustment where there is no shift; by default the source's.

    Returns:
        A candidate for each prior.
    """
    statistics, shift, mean = target.statistics, target.shift, target.mean_logits
    prior_logits = statistics.prior_logits if prior_logits is None else prior_logits
    adjusted = mean + (1 - compute_target_weight(shift)) * prior_logits
    biases = (statistics.estimate_logit_bias(p, mean, target.top_logit, shift) for p in priors)
    layouts = _build_layouts(target, [adjusted - bias for bias in biases], config)
    # Unlike a loop variable, `map` releases each layout before it builds the next.
    return list(map(partial(_self_train_with_prior, target, config), priors, layouts, strict=True))


def _self_train_with_prior(
    target: TargetSummary, config: SelfTrainingConfig, prior: np.ndarray, layout: _DenseLogits
) -> Candidate:
    """In each round, predict every row's class from the other rows' soft pseudo-labels."""
    logits, classes = layout.source_logits, layout.classes
    rows_per_class = len(logits) * float(prior @ prior)
    weight = config.max_target_weight * rows_per_class / (rows_per_class + config.half_weight_rows)
    strength = compute_target_weight(target.shift) * weight / (1 - weight)
    strength *= layout.compute_top_logit(logits)
    prior_mean, prior_std = center_logits(prior), np.sqrt(prior * (1.001 - prior))

    for sharpness in np.geomspace(*config.inverse_temperatures, config.round_count).tolist():
        fit = layout.fit_regression(layout.compute_pseudo_labels(logits, sharpness))
        std = fit.std + 1e-6
        gains = fit.rms / compute_rms(prior_std) * prior_std / std
        aligned = fit.predictions * gains[classes] + prior_mean[classes]
        scale = strength / layout.compute_top_logit(aligned)
        logits = layout.source_logits + scale * aligned

    # Every term of the last round's logits is linear in the inputs, so they form one layer.
    target_weight, bias = target.graph.map_to_inputs(fit.coefficients * (scale * gains))
    source_weight = target.weight * (1 + fit.slope * scale * gains)
    bias += layout.offset + scale * prior_mean - target.graph.center @ source_weight
    unit, standardized = layout.compute_top_logit(logits), fit.predictions / std[classes]
    layer = Layer((target_weight + source_weight) / unit, bias / unit)
    predicted = np.broadcast_to(classes, logits.shape)[np.arange(len(logits)), logits.argmax(1)]
    skewness = layout.compute_class_means(standardized * standardized * standardized)
    return Candidate(layer, prior, compute_class_frequencies(predicted, len(prior)), skewness)


class _Regression(NamedTuple):
    """Fits what the source logits leave unexplained, so that an isolated row can keep its class.

    Attributes:
        slope: The coefficient of the source logits.
        coefficients: Those of the graph's whitened coordinates.
        predictions: Leave-one-out predictions of the centered pseudo-labels.
        std: The standard deviation of each class's predictions, over all rows.
        rms: The root mean square of all predictions.
    """

    slope: float
    coefficients: np.ndarray
    predictions: np.ndarray
    std: np.ndarray
    rms: float


class _DenseLogits:
    """The steps of a round, on matrices with a column for every class.

    Args:
        target: The target and the source classifier.
        offset: The mean that each class's source logit is translated to.
        classes: The class of each column.
        deviations: The source logits minus their means over the target, in those columns.
    """

    def __init__(
        self, target: TargetSummary, offset: np.ndarray, classes: np.ndarray, deviations: np.ndarray
    ) -> None:
        self.target, self.offset, self.classes = target, offset, classes
        self.deviations, self.source_logits = deviations, deviations + offset[classes]

    def compute_top_logit(self, logits: np.ndarray) -> float:
        return arrays.compute_mean_top_logit(logits)

    def compute_class_means(self, values: np.ndarray) -> np.ndarray:
        return values.mean(axis=0)

    def compute_pseudo_labels(self, logits: np.ndarray, sharpness: float) -> np.ndarray:
        # Half is not smoothed, since the neighbors of a small class are often of other classes.
        smoothed = center_logits(logits + self.target.graph.smooth_values(logits))
        return softmax(sharpness / compute_rms(smoothed) * smoothed)

    def fit_regression(self, pseudo_labels: np.ndarray) -> _Regression:
        values = pseudo_labels - self.compute_class_means(pseudo_labels)
        slope = self._fit_slope(values)
        coefficients, predictions = self.target.graph.fit_ridge(values - slope * self.deviations)
        predictions += slope * self.deviations
        std = predictions.std(axis=0)
        return _Regression(slope, coefficients, predictions, std, compute_rms(predictions))

    def _fit_slope(self, values: np.ndarray) -> float:
        sum_of_squares = float(self.target.sum_of_squares.sum()) + 1e-20
        return float(np.vdot(values, self.deviations)) / sum_of_squares


class _ShortlistLogits(_DenseLogits):
    """The same steps on each row's best few classes, at a cost independent of the class count.

    Args:
        target: The target and the source classifier.
        offset: The mean that each class's source logit is translated to.
        classes: The class of each column; shape `(row_count, shortlist_length)`.
        deviations: The source logits minus their means over the target, in those columns.
    """

    def __init__(
        self, target: TargetSummary, offset: np.ndarray, classes: np.ndarray, deviations: np.ndarray
    ) -> None:
        super().__init__(target, offset, classes, deviations)
        self._adjacency = expand_to_shortlists(target.graph.adjacency, classes)
        self._excluded = expand_to_shortlists(target.graph.excluded, classes)
        # The RMS of all logits is assumed to stay proportional to that of the shortlisted ones.
        mean_square = np.mean(target.sum_of_squares / len(classes) + offset**2)
        self._rms_ratio = float(mean_square) ** 0.5 / compute_rms(self.source_logits)

    def compute_top_logit(self, logits: np.ndarray) -> float:
        return max(float(logits.max(axis=1).mean()), 0) + 1e-12

    def compute_class_means(self, values: np.ndarray) -> np.ndarray:
        sums = np.bincount(self.classes.ravel(), values.ravel(), len(self.offset))
        return sums.astype("f4") / len(values)

    def compute_pseudo_labels(self, logits: np.ndarray, sharpness: float) -> np.ndarray:
        smoothed = logits + self.target.graph.smooth_values(logits, self._adjacency)
        return softmax(sharpness / (self._rms_ratio * compute_rms(smoothed)) * smoothed)

    def fit_regression(self, pseudo_labels: np.ndarray) -> _Regression:
        target, graph, slope = self.target, self.target.graph, self._fit_slope(pseudo_labels)
        explained, source_part = slope * self.deviations, slope * target.source_coefficients
        sparse_labels = arrays.build_sparse_rows(self.classes, pseudo_labels, len(self.offset))
        coefficients = (sparse_labels.T @ graph.whitened).T - source_part
        fitted = arrays.multiply_selected(graph.whitened, coefficients.T, self.classes)
        values = pseudo_labels - self.compute_class_means(pseudo_labels)[self.classes] - explained
        excluded = (self._excluded @ values.ravel()).reshape(values.shape)
        predictions = (fitted - excluded) / graph.retained + explained

        # Outside its shortlist a row has no label to leave out, so the squares have a closed form.
        cross_terms = graph.shrinkage[:, None] * coefficients + 2 * source_part
        total = slope**2 * target.sum_of_squares + np.einsum("ij,ij->j", coefficients, cross_terms)
        outside = total / len(fitted) - self.compute_class_means(np.square(fitted + explained))
        inside = self.compute_class_means(np.square(predictions))
        std = np.sqrt(inside + outside.clip(0) * np.mean(graph.retained**-2))
        return _Regression(slope, coefficients, predictions, std, compute_rms(std))


def _build_layouts(
    target: TargetSummary, offsets: list[np.ndarray], config: SelfTrainingConfig
) -> Iterator[_DenseLogits]:
    """Return a layout for each of `offsets`, from one pass over the source logits."""
    row_count, class_count, length = len(target.inputs), len(offsets[0]), config.shortlist_length
    if row_count * class_count <= config.max_dense_size:
        dense = np.concatenate([values for _, values in target.iterate_deviations()])
        return (_DenseLogits(target, offset, np.arange(class_count), dense) for offset in offsets)
    shape = len(offsets), row_count, length
    classes, deviations = np.empty(shape, "i4"), np.empty(shape, "f4")
    for block, values in target.iterate_deviations():
        for index, offset in enumerate(offsets):
            best = classes[index, block] = (values + offset).argpartition(-length)[:, -length:]
            deviations[index, block] = np.take_along_axis(values, best, axis=1)
    return map(partial(_ShortlistLogits, target), offsets, classes, deviations, strict=True)
