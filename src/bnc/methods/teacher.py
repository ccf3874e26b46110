"""Soft targets for a classifier that came without its training data.

The teacher combines three sets of logits for each image: the classifier's, zero-shot logits from
the class names, and self-training on the features of a backbone with a text encoder. As in
co-training, the classifier's weight is its agreement with the other two, so an accurate classifier
is kept and a collapsed one is overridden. `bnc.methods.distillation` fits a layer to the result.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bnc._utils.arrays import (
    center_logits,
    compute_class_frequencies,
    compute_mean_top_logit,
    compute_rms,
    compute_total_variation,
    softmax,
    sum_by_class,
)
from bnc._utils.graph import FeatureGraph

ZERO_SHOT_SCALE = 100.0
"""Converts cosine similarities to logits: about the inverse temperature of CLIP and SigLIP."""


@dataclass(frozen=True)
class TeacherConfig:
    """The teacher's hyperparameters. docs/results/own-classifier.md says how they were chosen.

    Each of the first five ranges gives a factor of trust, which rises linearly from 0 at its lower
    end to 1 at its upper end.

    Attributes:
        contrast_range: For how much more similar a row is to its best name than the mean row is.
            A target of one class, or names that the backbone does not recognize, give less.
        correlation_range: For the correlation between the names' and the classifier's logits.
            Names that denote other classes give none.
        separation_range: For the cosine similarity of a row to the rest of its predicted class.
            It replaces the contrast where the names are codes, or are not used.
        group_size_range: For the mean number of rows per predicted class. Clusters alone cannot
            correct a class with one or two rows.
        row_count_range: For the number of rows.
        name_top_similarity: The typical cosine similarity of the true name, less the mean name's.
        probability_floor: The total mass added to the classifier's probabilities, so that its most
            confident errors can still be overridden.
        self_weight: The weight, in [0, 1], of a row's own classifier logits. The remainder goes to
            their leave-one-out prediction from the other rows.
        classifier_weight: The weight of a classifier that fully agrees with names and clusters.
        cluster_weight: The weight of the self-training logits, given unlimited rows.
        rows_per_cluster: The number of rows per class at which that weight is halved.
        sharpness_range: The inverse temperature of the pseudo-labels in the first and last round.
        round_count: The number of self-training rounds.
        target_top_logit: The mean top logit of the targets, relative to their mean logit.
        prior_accuracy: The accuracy toward which an estimate shrinks when names are not trusted.
        uncertainty: The distance, in log-odds, from the accuracy to each end of its interval.
        uncertainty_without_names: The same distance when the names are not trusted.
        min_trust: The trust from which batch norm statistics are estimated again, prompts are
            reworded, and an earlier student is replaced.
        batch_norm_row_range: The minimum and maximum number of images for batch norm statistics.
        batch_norm_trial_rows: The number of images needed to tell whether new statistics are
            better. With fewer, only `--mixed` uses them.
        agreement_tolerance: The loss of held-out agreement that is attributed to noise.
    """

    contrast_range: tuple[float, float] = (0.01, 0.02)
    correlation_range: tuple[float, float] = (0.0, 0.2)
    separation_range: tuple[float, float] = (0.045, 0.09)
    group_size_range: tuple[float, float] = (2, 5)
    row_count_range: tuple[float, float] = (8, 40)
    name_top_similarity: float = 0.1
    probability_floor: float = 0.07
    self_weight: float = 0.6
    classifier_weight: float = 2.0
    cluster_weight: float = 2.0
    rows_per_cluster: float = 10
    sharpness_range: tuple[float, float] = (4.0, 8.0)
    round_count: int = 6
    target_top_logit: float = 8.0
    prior_accuracy: float = 0.6
    uncertainty: float = 1.2
    uncertainty_without_names: float = 5.5
    min_trust: float = 0.5
    batch_norm_row_range: tuple[int, int] = (32, 384)
    batch_norm_trial_rows: int = 64
    agreement_tolerance: float = 0.01


TEACHER_CONFIG = TeacherConfig()


@dataclass(frozen=True)
class TeacherOutput:
    """Soft targets for a student, and their expected accuracy.

    Attributes:
        targets: Class probabilities, of shape `(row_count, class_count)`.
        trust: The teacher's weight, in [0, 1]. At 0, `targets` are the classifier's own.
        accuracy: The expected accuracy of `targets`.
        uncertainty: The distances, in log-odds, from `accuracy` to the ends of its interval.
        name_trust: The part of `trust` that rests on the class names.
    """

    targets: np.ndarray
    trust: float
    accuracy: float
    uncertainty: tuple[float, float]
    name_trust: float = 0.0

    @classmethod
    def from_probabilities(
        cls, probabilities: np.ndarray, config: TeacherConfig = TEACHER_CONFIG
    ) -> Self:
        """Use a classifier's own output as the targets.

        Args:
            probabilities: Shape `(row_count, class_count)`.
            config: The hyperparameters.

        Returns:
            An output whose `trust` is 0.
        """
        confidence = float(probabilities.max(axis=1).mean())
        return cls(probabilities, 0.0, *discount_accuracy(confidence, 0.0, config))


def compute_teacher_targets(
    features: np.ndarray,
    similarities: np.ndarray,
    probabilities: np.ndarray,
    seed: int,
    *,
    class_prior: np.ndarray | None = None,
    config: TeacherConfig = TEACHER_CONFIG,
) -> TeacherOutput:
    """Correct a classifier's output, as far as the rows evidently hold several classes.

    A classifier that predicts one class for every row may be right, or may have collapsed under the
    shift. It is overridden only if the names or the clusters show that the classes differ.

    Args:
        features: Unit-length rows from the teacher's backbone; shape `(row_count, feature_count)`.
        similarities: Their cosine similarities to the class names, or zeros to use no names; shape
            `(row_count, class_count)`.
        probabilities: The classifier's output, of the same shape.
        seed: Seeds the principal axes and the neighbour search.
        class_prior: The fraction of the rows in each class, if stated. The teacher then needs no
            evidence that there are several classes.
        config: The hyperparameters.

    Returns:
        The soft targets.
    """
    class_count = probabilities.shape[1]
    similarities = center_logits(similarities)
    logits = center_logits(np.log(probabilities + config.probability_floor / class_count))
    logits /= compute_mean_top_logit(logits)

    name_trust = compute_name_trust(similarities, config)
    name_trust *= _rescale(_compute_correlation(logits, similarities), config.correlation_range)
    mix_trust = 1.0
    if class_prior is None:
        mix_trust = max(name_trust, _compute_cluster_trust(features, logits, config))
    size_trust = _rescale(len(features), config.row_count_range)
    trust = mix_trust * size_trust
    if not trust:
        return TeacherOutput.from_probabilities(probabilities, config)

    name_logits = name_trust / mix_trust / config.name_top_similarity * similarities
    graph = FeatureGraph(features, class_count, seed)
    combined = _cotrain(graph, name_logits, logits, class_prior, config)
    blended = trust * combined / compute_mean_top_logit(combined) + (1 - trust) / 2 * logits
    targets = sharpen_logits(blended, config.target_top_logit)

    # A prediction is about as likely to be right as the more confident of the two sources says.
    support = np.maximum(softmax(ZERO_SHOT_SCALE * similarities), probabilities)
    confidence = float(support[np.arange(len(targets)), targets.argmax(axis=1)].mean())
    name_trust *= size_trust
    accuracy, uncertainty = discount_accuracy(confidence, name_trust, config)
    return TeacherOutput(targets, trust, accuracy, uncertainty, name_trust)


def compute_name_trust(similarities: np.ndarray, config: TeacherConfig = TEACHER_CONFIG) -> float:
    """Measure how clearly the class names separate the rows into different classes.

    Args:
        similarities: Cosine similarities to the names; shape `(row_count, class_count)`.
        config: The hyperparameters.

    Returns:
        A weight in [0, 1].
    """
    similarities = center_logits(similarities)
    baseline = similarities.mean(axis=0)[similarities.argmax(axis=1)].mean()
    return _rescale(float(similarities.max(axis=1).mean() - baseline), config.contrast_range)


def discount_accuracy(
    confidence: float, name_trust: float, config: TeacherConfig = TEACHER_CONFIG
) -> tuple[float, tuple[float, float]]:
    """Estimate the accuracy of a classifier that no labelled source has calibrated.

    Args:
        confidence: Its mean probability for the predicted class.
        name_trust: In [0, 1]. At 0, the interval covers nearly every accuracy.
        config: The hyperparameters.

    Returns:
        The accuracy, and the distances in log-odds to the lower and upper ends of its interval.
    """
    accuracy = confidence + (1 - name_trust) * (config.prior_accuracy - confidence) / 2
    width = name_trust * config.uncertainty + (1 - name_trust) * config.uncertainty_without_names
    return accuracy, (width, width)


def sharpen_logits(
    logits: np.ndarray, top_logit: float = TEACHER_CONFIG.target_top_logit
) -> np.ndarray:
    """Convert logits to soft targets whose confidence does not depend on the logits' scale.

    Args:
        logits: Shape `(row_count, class_count)`.
        top_logit: The mean top logit, relative to the mean logit, after rescaling.

    Returns:
        Probabilities of the same shape, in float32.
    """
    return softmax(top_logit / compute_mean_top_logit(logits) * logits).astype(np.float32)


def append_named_classes(probabilities: np.ndarray, similarities: np.ndarray) -> np.ndarray:
    """Give the classes that a classifier lacks their zero-shot probabilities.

    Args:
        probabilities: The classifier's output; shape `(row_count, known_class_count)`.
        similarities: Cosine similarities to the names of the known classes, then of the new ones;
            shape `(row_count, class_count)`.

    Returns:
        Probabilities of shape `(row_count, class_count)`.
    """
    new = softmax(ZERO_SHOT_SCALE * similarities)[:, probabilities.shape[1] :]
    return np.hstack([(1 - new.sum(axis=1, keepdims=True)).clip(0) * probabilities, new])


def _cotrain(
    graph: FeatureGraph,
    name_logits: np.ndarray,
    logits: np.ndarray,
    class_prior: np.ndarray | None,
    config: TeacherConfig,
) -> np.ndarray:
    """Alternate self-training with reweighting the classifier's `logits`; return their sum."""
    row_count, class_count = logits.shape
    means, self_weight = logits.mean(axis=0), config.self_weight
    residuals = logits - means
    residuals = self_weight * residuals + (1 - self_weight) * graph.fit_ridge(residuals)[1]
    combined, uniform = name_logits + residuals / 3, np.full(class_count, 1 / class_count)
    pseudo_count = config.rows_per_cluster * np.count_nonzero(_compute_predicted_prior(combined))
    cluster_weight = config.cluster_weight * row_count / (row_count + pseudo_count)
    for sharpness in np.geomspace(*config.sharpness_range, config.round_count).tolist():
        # The more uniform the classes are, the more of a class's mean logit must be bias.
        imbalance = compute_total_variation(_compute_predicted_prior(combined), uniform)
        bias_fraction = (1 - imbalance) ** 2
        cluster_logits = _compute_cluster_logits(graph, combined, sharpness)
        combined = name_logits - bias_fraction * name_logits.mean(axis=0)
        combined = combined + cluster_weight * cluster_logits
        classifier_weight = config.classifier_weight * _compute_agreement(logits, combined)
        combined += classifier_weight * (residuals + (1 - bias_fraction) * means)
        if class_prior is not None:
            combined = _align_to_prior(combined, class_prior, sharpness)
    return combined


def _align_to_prior(logits: np.ndarray, prior: np.ndarray, sharpness: float) -> np.ndarray:
    """Offset each class's logit, by Sinkhorn iterations, until the pseudo-labels match `prior`."""
    scale, floor = sharpness / compute_mean_top_logit(logits), 1 / len(logits)
    for _ in range(20):
        frequencies = softmax(scale * logits).mean(axis=0)
        logits = logits + np.log((prior + floor) / (frequencies + floor), dtype="f4") / scale
    return center_logits(logits)


def _compute_cluster_logits(
    graph: FeatureGraph, logits: np.ndarray, sharpness: float
) -> np.ndarray:
    """Predict the pseudo-labels by leave-one-out ridge, variance-normalized per class."""
    smoothed = center_logits(graph.smooth_values(logits))
    pseudo_labels = softmax(sharpness / compute_mean_top_logit(smoothed) * smoothed)
    prior = pseudo_labels.mean(axis=0)
    residuals = pseudo_labels - prior
    predicted = graph.fit_ridge(residuals)[1]
    deviations = predicted.std(axis=0) + 1e-6
    predicted *= deviations.mean() / (deviations + 0.1 * deviations.mean())
    predicted = center_logits(predicted + prior * compute_rms(predicted) / compute_rms(residuals))
    return predicted / compute_mean_top_logit(predicted)


def _compute_agreement(logits: np.ndarray, other_logits: np.ndarray) -> float:
    """Return Cohen's kappa, discounted by the distance between the two class distributions."""
    prior, other_prior = map(_compute_predicted_prior, (logits, other_logits))
    observed = np.mean(logits.argmax(axis=1) == other_logits.argmax(axis=1))
    expected = prior @ other_prior
    kappa = max(float((observed - expected) / (1.001 - expected)), 0)
    return kappa * float(np.exp(-compute_total_variation(prior, other_prior)))


def _compute_cluster_trust(
    features: np.ndarray, logits: np.ndarray, config: TeacherConfig
) -> float:
    """Measure how separate the debiased predicted classes are. Parts of one class differ little."""
    groups = (logits - logits.mean(axis=0)).argmax(axis=1)
    centered = features - features.mean(axis=0)
    other_sums = sum_by_class(centered, groups, logits.shape[1])[groups] - centered
    other_counts = (np.bincount(groups)[groups] - 1).clip(1)
    separation = float(np.mean(np.einsum("ij,ij->i", centered, other_sums) / other_counts))
    size_trust = _rescale(len(groups) / len(np.unique(groups)), config.group_size_range)
    return _rescale(separation, config.separation_range) * size_trust


def _compute_correlation(logits: np.ndarray, other_logits: np.ndarray) -> float:
    first, second = (values - values.mean(axis=0) for values in (logits, other_logits))
    return float(np.mean(first * second)) / compute_rms(first) / compute_rms(second)


def _compute_predicted_prior(logits: np.ndarray) -> np.ndarray:
    return compute_class_frequencies(logits.argmax(axis=1), logits.shape[1])


def _rescale(value: float, bounds: tuple[float, float]) -> float:
    """Map `bounds` linearly to [0, 1], and clip."""
    return float(np.interp(value, bounds, (0, 1)))
