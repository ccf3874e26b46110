"""Select the rows to label, by greedy variance reduction in a Gaussian process."""

from dataclasses import dataclass

import numpy as np

from bnc._utils.arrays import sample_indices, softmax
from bnc._utils.graph import FeatureGraph
from bnc.head import Head
from bnc.statistics import DomainStatistics


@dataclass(frozen=True)
class SelectionConfig:
    """Hyperparameters of `select_informative_rows`.

    Attributes:
        candidate_count: The size of the random sample that rows are selected from.
        max_count: The limit on the rows selected, and on the earlier labels conditioned on.
        kernel_rate: The kernel is `exp(-kernel_rate * distance)`.
        noise: The variance of a label, relative to the kernel's diagonal.
        min_uncertainty: Added to each row's uncertainty, since a whole cluster can be
            misclassified with high confidence.
    """

    candidate_count: int = 3000
    max_count: int = 1000
    kernel_rate: float = 2.2
    noise: float = 0.1
    min_uncertainty: float = 0.4


SELECTION_CONFIG = SelectionConfig()


def select_informative_rows(
    statistics: DomainStatistics,
    head: Head,
    features: np.ndarray,
    count: int,
    seed: int,
    labelled_indices: np.ndarray,
    config: SelectionConfig = SELECTION_CONFIG,
) -> list[int]:
    """Select uncertain rows whose labels would most reduce the uncertainty of the others.

    Args:
        statistics: The model's source, which defines the feature space.
        head: The current classifier.
        features: Shape `(row_count, feature_count)`.
        count: The number of rows to select.
        seed: Determines the samples.
        labelled_indices: Rows that have labels already, and are never selected.
        config: The hyperparameters.

    Returns:
        Up to `count` row indices, best first. Those after `config.max_count` are random.
    """
    unlabelled = np.setdiff1d(np.arange(len(features)), labelled_indices)
    labelled = labelled_indices[sample_indices(len(labelled_indices), config.max_count, seed)]
    candidates = list_candidate_rows(len(features), seed, labelled_indices, config)
    indices = np.concatenate([labelled, candidates])
    if not len(candidates) or (features[indices] == features[indices[0]]).all():
        return unlabelled[:count].tolist()
    logits = head.compute_logits(features[indices])
    graph = FeatureGraph(statistics.prepare_inputs(features[indices]), head.output_count, seed)
    kernel = np.exp(-config.kernel_rate * graph.compute_distances(logits, np.arange(len(indices))))
    uncertainty = 1 + config.min_uncertainty - softmax(logits).max(axis=1)
    greedy_count = min(count, len(candidates), config.max_count)
    best = indices[_select_greedily(kernel, uncertainty, len(labelled), greedy_count, config.noise)]
    others = np.setdiff1d(unlabelled, best)
    return best.tolist() + others[sample_indices(len(others), count - greedy_count, seed)].tolist()


def list_candidate_rows(
    row_count: int,
    seed: int,
    labelled_indices: np.ndarray,
    config: SelectionConfig = SELECTION_CONFIG,
) -> np.ndarray:
    """Sample the rows that `select_informative_rows` ranks.

    Args:
        row_count: The number of rows in the data.
        seed: Determines the sample.
        labelled_indices: Rows to leave out.
        config: The hyperparameters.

    Returns:
        Row indices in ascending order.
    """
    unlabelled = np.setdiff1d(np.arange(row_count), labelled_indices)
    return unlabelled[sample_indices(len(unlabelled), config.candidate_count, seed)]


def _select_greedily(
    kernel: np.ndarray, uncertainty: np.ndarray, labelled_count: int, count: int, noise: float
) -> list[int]:
    """Select `count` rows of `kernel`, whose first `labelled_count` rows have labels."""
    if labelled_count:
        labelled = kernel[:labelled_count]
        covariance = labelled[:, :labelled_count] + noise * np.eye(labelled_count, dtype="f4")
        kernel = kernel - labelled.T @ np.linalg.solve(covariance, labelled)
    variances, reductions = kernel.diagonal().copy(), uncertainty @ np.square(kernel)
    factors = np.empty((count, len(uncertainty)), "f4")
    selected: list[int] = []
    for step in range(count):
        gains = uncertainty * reductions / (variances + noise)
        gains[:labelled_count] = gains[selected] = -np.inf
        selected.append(row := int(gains.argmax()))
        # The posterior kernel is `kernel - previous.T @ previous`, which is never materialized.
        previous = factors[:step]
        factor = (kernel[row] - previous[:, row] @ previous) / np.sqrt(variances[row] + noise)
        weighted = uncertainty * factor
        overlap = kernel @ weighted - (previous @ weighted) @ previous
        reductions += factor * (factor * (factor @ weighted) - 2 * overlap)
        variances -= factor**2
        factors[step] = factor
    return selected
