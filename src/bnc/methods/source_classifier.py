"""The classifier that `auto` starts from: the nearest class mean, after whitening.

It has a closed form, so it is fully trained on any source, however small or imbalanced.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from bnc._utils import arrays
from bnc._utils.arrays import center_logits, compute_mean_top_logit, compute_rms, sample_indices
from bnc._utils.linalg import compute_principal_axes, find_root
from bnc.methods.base import SourceData
from bnc.methods.config import AUTO_CONFIG, SourceConfig
from bnc.statistics import DomainStatistics

type _Estimator = Callable[[_TrainingSet], DomainStatistics]
type _Fold = tuple[_TrainingSet, np.ndarray]
"""The training rows, and the indices of the held-out rows."""


def fit_source_classifier(
    source: SourceData, seed: int, config: SourceConfig = AUTO_CONFIG.source
) -> DomainStatistics:
    """Fit a classifier to each view of the source.

    Args:
        source: The labelled features.
        seed: Determines the folds and samples.
        config: The hyperparameters.

    Returns:
        The first view's classifier and statistics, with the weights of the other views.
    """
    if not source.view_widths:
        return _fit_view(source, seed, config)
    fitted: list[DomainStatistics] = []
    for view in np.split(source.features, np.cumsum(source.view_widths)[:-1], axis=1):
        # A head scales all views at once, so even LDA must take them at unit length.
        inputs = arrays.normalize_rows(np.asarray(view, np.float32))
        names = None if fitted else source.name_vectors
        fitted.append(_fit_view(replace(source, features=inputs, name_vectors=names), seed, config))
    top_logits = [each.estimate_source_top_logit(each.bias) for each in fitted]
    return replace(
        fitted[0],
        normalise=True,
        view_widths=np.array(source.view_widths),
        inner_weight=np.vstack([each.weight for each in fitted[1:]]).astype("f4"),
        view_top_logits=np.array(top_logits, "f4"),
    )


def _fit_view(source: SourceData, seed: int, config: SourceConfig) -> DomainStatistics:
    """Select an estimator by cross-validation, fit it, add zero-shot logits, and calibrate it."""
    folds = _split_folds(source, seed, config)
    held_out = np.concatenate([indices for _, indices in folds])
    labels = source.labels[held_out]
    estimator, logits, residuals = _select_estimator(source, folds, labels, config)
    result = estimator(_TrainingSet(source, np.arange(len(source.labels)), seed, config))

    if source.name_vectors is not None and result.normalise:
        similarities = result.prepare_inputs(source.features[held_out]) @ source.name_vectors.T
        weight = _compute_name_weight(result, source.name_vectors, similarities, labels, config)
        result = replace(result, weight=result.weight + weight * source.name_vectors.T)
        logits = logits + weight * center_logits(similarities)

    scale, counts = _fit_inverse_temperature(logits, labels), np.bincount(source.labels) + 1
    result = replace(
        result,
        weight=scale * center_logits(result.weight),
        bias=scale * center_logits(result.bias),
        class_prior=(counts / counts.sum()).astype("f4"),
    )
    if residuals.any():  # They are all zero if no row could be held out.
        result = replace(result, variance_per_axis=compute_rms(residuals @ result.axes) ** 2)
    # The memory order affects rounding, and a model must give the same results once it is saved.
    return replace(result, weight=np.ascontiguousarray(result.weight))


@dataclass
class _TrainingSet:
    """The estimators for a subset of the source. The cosine ones share their statistics.

    Attributes:
        source: All rows.
        indices: The rows to fit.
        seed: Determines the covariance sample.
        config: The hyperparameters.
    """

    source: SourceData
    indices: np.ndarray
    seed: int
    config: SourceConfig

    def fit_cosine(self, ridge: float) -> DomainStatistics:
        # The cosine to whitened class means was the most robust to shift of the estimators tried.
        means, variance, whitener = self._normalized_statistics
        center = means.mean(axis=0)
        weight = whitener(arrays.normalize_rows(whitener(means - center, ridge)), ridge).T
        return DomainStatistics(weight, -center @ weight, True, means, variance)

    def fit_lda(self) -> DomainStatistics:
        # Linear discriminant analysis suits features whose length or units matter.
        means, variance, residuals = self._compute_statistics(normalize=False)
        center, ridge = means.mean(axis=0), self.config.lda_ridge
        deviations = np.sqrt(residuals.var(axis=0) + 0.01 * means.var(axis=0))
        deviations[deviations <= 1e-6 * np.abs(center)] = np.inf  # Ignore constant features.
        whitener = _Whitener(residuals / deviations, self.config.axis_count, self.seed)
        whitened = whitener((means - center) / deviations, ridge)
        weight = (whitener(whitened, ridge) / deviations).T
        bias = -center @ weight - np.square(whitened).sum(axis=1) / 2
        return DomainStatistics(weight, bias, False, means, variance)

    @cached_property
    def _normalized_statistics(self) -> tuple[np.ndarray, float, _Whitener]:
        means, variance, residuals = self._compute_statistics(normalize=True)
        return means, variance, _Whitener(residuals, self.config.axis_count, self.seed)

    def _compute_statistics(self, *, normalize: bool) -> tuple[np.ndarray, float, np.ndarray]:
        """Return the class means, the within-class variance, and a sample of the residuals."""
        source, indices = self.source, self.indices

        def read_rows(selection: np.ndarray) -> np.ndarray:
            rows = np.asarray(source.features[selection], np.float32)  # Always a copy.
            return np.divide(rows, arrays.compute_norms(rows), out=rows) if normalize else rows

        sums = np.zeros((source.class_count, source.features.shape[1]))
        for block in arrays.iterate_blocks(len(indices)):
            rows = read_rows(indices[block])
            sums += arrays.sum_by_class(rows, source.labels[indices[block]], source.class_count)
        means = (sums / np.bincount(source.labels[indices])[:, None]).astype("f4")
        sample_size = self.config.covariance_sample_size
        sample = indices[sample_indices(len(indices), sample_size, self.seed)]
        if not len(rows) == len(sample) == len(indices):  # A small source is read only once.
            rows = read_rows(sample)
        rows -= means[source.labels[sample]]
        # The floor replaces the variance that a source with one row per class lacks.
        floor = max(1e-3 * float(means.var(axis=0).sum()), 1e-30)
        return means, max(float(np.vdot(rows, rows)) / len(rows), floor), rows


class _Whitener:
    """Shrinks the axes with the most within-class variance, and treats the rest as isotropic.

    Args:
        residuals: Rows minus their class means.
        axis_count: The number of axes to shrink.
        seed: Determines the randomized SVD.
    """

    def __init__(self, residuals: np.ndarray, axis_count: int, seed: int) -> None:
        self._eigenvalues, self._axes = compute_principal_axes(residuals, axis_count, seed)
        total, width = np.vdot(residuals, residuals), residuals.shape[1]
        self._mean = total / width
        tail_count = max(width - len(self._eigenvalues), 1)
        self._tail = max(total - self._eigenvalues.sum(), 0) / tail_count

    def __call__(self, rows: np.ndarray, ridge: float) -> np.ndarray:
        floor = ridge * self._mean + self._tail + 1e-20
        shrinkage = 1 - (1 + np.maximum(self._eigenvalues - self._tail, 0) / floor) ** -0.5
        return rows - (rows @ self._axes * shrinkage) @ self._axes.T


def _split_folds(source: SourceData, seed: int, config: SourceConfig) -> list[_Fold]:
    """Return as few stratified folds as hold out enough rows.

    A class's only row is never held out. If that is every row, all are on both sides.
    """
    order = np.random.default_rng(seed).permutation(len(source.labels))
    order = order[np.argsort(source.labels[order], kind="stable")]
    fold_count = max(config.fold_count, len(order) // config.covariance_sample_size)
    assigned = np.empty(len(order), int)
    assigned[order] = np.arange(len(order)) % fold_count
    assigned[np.bincount(source.labels)[source.labels] == 1] = -1
    masks = [(assigned != k, assigned == k) for k in range(config.fold_count) if k in assigned]
    limit, folds = arrays.compute_max_logit_rows(source.class_count), []
    for is_training, is_held_out in masks or [(assigned < 0, assigned < 0)]:
        held_out = np.flatnonzero(is_held_out)
        held_out = held_out[sample_indices(len(held_out), limit, seed)]
        folds.append((_TrainingSet(source, np.flatnonzero(is_training), seed, config), held_out))
        if sum(len(indices) for _, indices in folds) >= config.held_out_count:
            break
    return folds


def _select_estimator(
    source: SourceData, folds: list[_Fold], labels: np.ndarray, config: SourceConfig
) -> tuple[_Estimator, np.ndarray, np.ndarray]:
    """Return the most robust estimator that no other clearly beats, and its `_cross_validate`."""
    estimators: list[tuple[_Estimator, float]] = [
        (partial(_TrainingSet.fit_cosine, ridge=ridge), 0.0) for ridge in config.cosine_ridges
    ]
    (best, _), *alternatives = *estimators, (_TrainingSet.fit_lda, config.lda_min_gain)
    logits, residuals = _cross_validate(best, source, folds)
    for estimator, min_gain in alternatives:
        errors = logits.argmax(axis=1) != labels
        if errors.sum() <= max(min_gain * len(labels), 4):  # Too few errors for a clear gain.
            continue
        new_logits, new_residuals = _cross_validate(estimator, source, folds)
        new_errors = new_logits.argmax(axis=1) != labels
        standard_error = np.sqrt((errors != new_errors).sum())  # McNemar's test.
        if errors.sum() - new_errors.sum() > max(min_gain * len(labels), 2 * standard_error):
            best, logits, residuals = estimator, new_logits, new_residuals
    return best, logits, residuals


def _cross_validate(
    estimator: _Estimator, source: SourceData, folds: list[_Fold]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the held-out rows' logits, and their residuals from the class means."""
    logits, residuals = [], []
    for training_set, held_out in folds:
        fitted = estimator(training_set)
        inputs = fitted.prepare_inputs(source.features[held_out])
        logits.append(fitted.compute_logits(inputs))
        residuals.append(inputs - fitted.class_means[source.labels[held_out]])
    return np.concatenate(logits), np.concatenate(residuals)


def _compute_name_weight(
    statistics: DomainStatistics,
    name_vectors: np.ndarray,
    similarities: np.ndarray,
    labels: np.ndarray,
    config: SourceConfig,
) -> float:
    """Weigh the zero-shot logits by their accuracy on the source.

    The optimal weight on the source itself is near zero, since the class means already fit it.
    Names help under shift, but only names that nearly solve the task alone.
    """
    is_correct, chance = similarities.argmax(axis=1) == labels, 1 / len(name_vectors)
    balanced_accuracy = np.average(is_correct, weights=1 / np.bincount(labels)[labels])
    skill = max(balanced_accuracy - chance, 0) / (1 - chance)
    means = statistics.class_means
    name_top_logit = compute_mean_top_logit((means - means.mean(axis=0)) @ name_vectors.T)
    unit = compute_mean_top_logit(statistics.compute_logits(means)) / name_top_logit
    return float(config.name_weight * skill**config.name_exponent * unit)


def _fit_inverse_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Maximize the likelihood. One pseudo-count keeps the result finite if there is no error."""
    normalized = logits / compute_rms(logits)
    true_logit = normalized[np.arange(len(labels)), labels].sum(dtype=float) / (len(labels) + 1)

    def compute_gradient(log_scale: float) -> float:
        probabilities = arrays.softmax(np.float32(np.exp(log_scale)) * normalized)
        expected_logit = np.einsum("ij,ij->i", probabilities, normalized).mean(dtype=float)
        return float(expected_logit - true_logit)

    return float(np.exp(find_root(compute_gradient, -4, 4))) / compute_rms(logits)
