"""Open-set adaptation: rows of unknown classes form a cluster whose top logits are low."""

import numpy as np

from bnc._utils.arrays import center_logits
from bnc._utils.graph import FeatureGraph
from bnc.head import Head, Layer
from bnc.methods.config import AutoConfig, OpenSetConfig
from bnc.statistics import DomainStatistics


def detect_unknown_rows(
    statistics: DomainStatistics,
    inputs: np.ndarray,
    predicted: np.ndarray,
    graph: FeatureGraph,
    config: AutoConfig,
) -> tuple[np.ndarray, Layer]:
    """Threshold a novelty score, and refine the result by regression and label propagation.

    Args:
        statistics: The source classifier.
        inputs: Prepared target rows; shape `(row_count, feature_count)`.
        predicted: Each row's class after closed-set adaptation.
        graph: The graph of `inputs`.
        config: The hyperparameters.

    Returns:
        The mask of unknown rows, and a one-output layer that is about 1 on them and 0 elsewhere.
    """
    if statistics.is_out_of_distribution(inputs, config.outliers):
        novelty = np.ones(len(inputs))
    else:
        novelty = _compute_novelty_scores(statistics, inputs, predicted, graph, config.open_set)
    scores = novelty[:, None]
    for _ in range(config.open_set.round_count):
        is_unknown = scores > 0.5
        mean = is_unknown.mean()
        coefficients, predictions = graph.fit_ridge((is_unknown - mean).astype("f4"))
        scores = (novelty[:, None] + graph.smooth_values(predictions + mean)) / 2
    weight, bias = graph.map_to_inputs(coefficients)
    return is_unknown[:, 0], Layer(weight, bias + mean)


def append_unknown_output(
    layer: Layer, inputs: np.ndarray, is_unknown: np.ndarray, detector: Layer, config: OpenSetConfig
) -> Layer:
    """Add an output that wins on rows like the unknown ones, and where every logit is low.

    Args:
        layer: The classifier of the known classes.
        inputs: Prepared target rows.
        is_unknown: The mask from `detect_unknown_rows`.
        detector: The layer from `detect_unknown_rows`.
        config: The hyperparameters.

    Returns:
        A layer with one more output.
    """
    weight, bias = center_logits(layer.weight), center_logits(layer.bias)
    _, top_logits = Head((Layer(weight, bias),)).predict_with_logit(inputs)
    typical = 2 * top_logits.max() if is_unknown.all() else np.median(top_logits[~is_unknown])
    # With few classes, a low top logit indicates a row between two classes, not an unknown one.
    floor = config.floor_logit * typical * (1 - 2 / len(bias))
    gain = config.unknown_logit * typical - floor
    weight = np.hstack([weight, gain * detector.weight])
    return Layer(weight, np.append(bias, floor + gain * detector.bias))


def _compute_novelty_scores(
    statistics: DomainStatistics,
    inputs: np.ndarray,
    predicted: np.ndarray,
    graph: FeatureGraph,
    config: OpenSetConfig,
) -> np.ndarray:
    """Return scores in [0, 1]. A shift weakens classes unequally, so each has its own reference."""
    logits = statistics.compute_relative_logits(*_predict_smoothed(statistics, inputs, graph))
    quantile = config.reference_quantile
    floor = config.unimodal_threshold * np.quantile(logits, quantile) + 1e-12
    references = np.full(len(logits), floor)
    for label in np.unique(predicted):
        is_member = predicted == label
        references[is_member] = references[is_member].clip(np.quantile(logits[is_member], quantile))
    ratios = (logits / references).clip(0, 1.1)
    threshold, bimodality = _compute_otsu_threshold(ratios)
    # Rows that are only difficult form the tail of one mode, and must not be rejected.
    is_bimodal = bimodality > config.min_bimodality
    limit = config.bimodal_threshold if is_bimodal else config.unimodal_threshold
    novelty = np.clip(0.5 + 2 * (min(threshold, limit) - ratios), 0, 1)
    if statistics.has_class_means:
        # With fewer classes a low logit is weaker evidence, so a row must also be more distant.
        distances = graph.smooth_values(statistics.compute_distances(inputs)[:, None])[:, 0]
        typical = np.median(distances[ratios >= np.quantile(ratios, 0.75)])
        novelty[distances < (1 + 1 / statistics.class_count) * typical] = 0
    return novelty


def _predict_smoothed(
    statistics: DomainStatistics, inputs: np.ndarray, graph: FeatureGraph
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's top class and logit after smoothing, holding 128 classes at a time."""
    weight, bias = center_logits(statistics.weight), center_logits(statistics.bias)
    classes, top_logits = np.zeros(len(inputs), int), np.full(len(inputs), -np.inf, "f4")
    for start in range(0, statistics.class_count, 128):
        block = slice(start, start + 128)
        logits = graph.smooth_values(inputs @ weight[:, block] + bias[block])
        classes = np.where(logits.max(axis=1) > top_logits, start + logits.argmax(axis=1), classes)
        top_logits = np.maximum(top_logits, logits.max(axis=1))
    return classes, top_logits


def _compute_otsu_threshold(values: np.ndarray) -> tuple[float, float]:
    """Return the threshold, and the fraction of the variance that it explains."""
    ordered = np.sort(values).astype(float)
    if len(ordered) < 2:
        return ordered[0], 0
    low_counts = np.arange(1, len(ordered))
    low_means = np.cumsum(ordered)[:-1] / low_counts
    high_means = (ordered.sum() - low_means * low_counts) / low_counts[::-1]
    explained = low_counts * low_counts[::-1] * ((high_means - low_means) / len(ordered)) ** 2
    best = explained.argmax()
    return (low_means[best] + high_means[best]) / 2, explained[best] / (ordered.var() + 1e-12)
