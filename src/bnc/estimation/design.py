"""Infer the sampling design of some labels: which are a random sample, and which are duplicates.

Labels arrive with no record of how their rows were chosen. Every test here reads only which rows
are labelled, never the labels, so none can favour an outcome.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bnc._utils.arrays import iterate_blocks, sample_indices


@dataclass(frozen=True)
class DesignConfig:
    """Hyperparameters of the inferred design.

    Attributes:
        significance: The probability with which each test mistakes a random sample for a selected
            one. Such a mistake only widens the intervals.
        skip_rate: The assumed fraction of a ranked list that its labeller skips.
        max_ranked_classes: The number of classes whose ranking is searched for labelled runs.
        duplicate_distance: The maximum squared distance of near-duplicates, as a fraction of the
            mean squared distance between rows of one predicted class.
        chance_duplicate_rate: The distance is lowered until Gaussian rows of the same effective
            dimension would be duplicates at most this often.
        max_exact_count: Among more rows than this, distances are measured in a random projection.
        projection_width: The dimension of that projection.
        max_pair_count: The limit on the pairs of rows that are compared.
    """

    significance: float = 5e-4
    skip_rate: float = 0.1
    max_ranked_classes: int = 20
    duplicate_distance: float = 0.07
    chance_duplicate_rate: float = 1e-4
    max_exact_count: int = 1000
    projection_width: int = 64
    max_pair_count: int = 10_000_000


DESIGN_CONFIG = DesignConfig()


def measure_labelled_run(
    is_labelled: np.ndarray, labelled_fraction: float, config: DesignConfig = DESIGN_CONFIG
) -> int:
    """Test whether the top of a ranking was selected for labelling, by a likelihood ratio.

    Args:
        is_labelled: Whether each row is labelled, in the order of the ranking.
        labelled_fraction: The fraction of all rows that are labelled, in (0, 1).
        config: The hyperparameters.

    Returns:
        The length of the selected prefix, or 0 if chance explains it.
    """
    labelled_ratio = (1 - config.skip_rate * (1 - labelled_fraction)) / labelled_fraction
    log_ratios = np.log(np.where(is_labelled, labelled_ratio, config.skip_rate)).cumsum()
    is_selected = log_ratios.max(initial=0) > -math.log(config.significance)
    return int(log_ratios.argmax()) + 1 if is_selected else 0


def is_unevenly_labelled(
    is_labelled: np.ndarray, categories: np.ndarray, significance: float
) -> bool:
    """Test whether some category has more or fewer labels than a random sample would give it.

    Args:
        is_labelled: A mask over the rows.
        categories: A non-negative integer for each row.
        significance: The maximum probability of a false positive.

    Returns:
        The result of binomial tests with a Bonferroni correction.
    """
    from scipy.special import bdtr, bdtrc

    sizes = np.bincount(categories)
    counts = np.bincount(categories[is_labelled], minlength=len(sizes))[sizes > 0]
    fractions, total = sizes[sizes > 0] / len(categories), int(counts.sum())
    tails = np.minimum(bdtr(counts, total, fractions), bdtrc(counts - 1, total, fractions))
    return bool(2 * len(tails) * tails.min() < significance)


def is_random_sample(
    is_labelled: np.ndarray,
    predictions: np.ndarray,
    confidence: np.ndarray,
    config: DesignConfig = DESIGN_CONFIG,
) -> bool:
    """Test whether the labelled rows resemble the others in predicted class and confidence.

    Args:
        is_labelled: A mask over the rows.
        predictions: Each row's predicted class.
        confidence: Each row's confidence.
        config: The hyperparameters.

    Returns:
        False if a binomial test on the classes or a rank-sum test on the confidence rejects.
    """
    from scipy.special import ndtr

    count, total = int(is_labelled.sum()), len(is_labelled)
    if count in (0, total):
        return True
    ordered, values = np.sort(confidence), confidence[is_labelled]
    ranks = (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / 2
    deviation = abs(ranks.sum() - count * total / 2)
    p_value = 2 * ndtr(-deviation / math.sqrt(count * (total - count) * (total + 1) / 12))
    return p_value >= config.significance and not is_unevenly_labelled(
        is_labelled, predictions, config.significance
    )


class DuplicateFinder:
    """Finds near-duplicates among the rows of one matrix.

    Args:
        features: Shape `(row_count, feature_count)`.
        predictions: Each row's predicted class, which sets the scale of distances.
        config: The hyperparameters.
    """

    def __init__(
        self, features: np.ndarray, predictions: np.ndarray, config: DesignConfig = DESIGN_CONFIG
    ) -> None:
        from scipy.special import chdtri

        self._config = config
        self._features = features[:, :: math.ceil(features.shape[1] / 1024)]
        width = self._features.shape[1]
        self._directions = np.eye(width, dtype="f4")
        if width > config.projection_width:
            shape = width, config.projection_width
            self._directions = np.random.default_rng(0).standard_normal(shape, "f4")
            self._directions /= math.sqrt(config.projection_width)
        rows = sample_indices(len(features), 2000, seed=0)
        self._center = np.asarray(self._features[rows], "f4").mean(axis=0)
        points = self._project(rows)
        _, classes, sizes = np.unique(predictions[rows], return_inverse=True, return_counts=True)
        means = np.zeros((len(sizes), points.shape[1]))
        np.add.at(means, classes, points / sizes[classes, None])  # Avoids importing scipy.sparse.
        residuals = points - means[classes]
        covariance = residuals.T @ residuals / max(len(rows) - len(sizes), 1)
        variance = np.trace(covariance)
        dimension = max(variance**2 / (np.square(covariance).sum() + 1e-300), 1)
        chance_distance = chdtri(dimension, 1 - config.chance_duplicate_rate) / dimension
        rounding_error = 1e-12 * np.square(points).sum(axis=1).max()
        self._max_distance = 2 * variance * min(config.duplicate_distance, chance_distance)
        self._max_distance += rounding_error

    def count_copies(self, rows: np.ndarray) -> np.ndarray:
        """Measure the size of each row's cluster of near-duplicates.

        Args:
            rows: The rows to compare with each other.

        Returns:
            For each, a count that includes itself. For very many rows, it is estimated on a sample.
        """
        if not len(rows):
            return np.ones(0)
        others = sample_indices(len(rows), self._config.max_pair_count // len(rows) + 1, seed=0)
        counts = self.count_neighbors(rows, rows[others])
        counts[others] -= 1
        return 1 + counts.clip(0) * (len(rows) / len(others))

    def count_neighbors(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Count near-duplicates among other rows.

        Args:
            rows: The rows to look up.
            others: The rows to compare them with.

        Returns:
            The number of `others` that are near each of `rows`.
        """
        counts = np.zeros(len(rows), int)
        for block, is_near in self._compare_rows(rows, others):
            counts[block] = is_near.sum(axis=1)
        return counts

    def find_distinct_rows(self, rows: np.ndarray) -> np.ndarray:
        """Drop each row that has an earlier near-duplicate.

        Args:
            rows: A few thousand rows at most, since all pairs are compared.

        Returns:
            The remaining rows.
        """
        first = np.concatenate([x.argmax(axis=1) for _, x in self._compare_rows(rows, rows)])
        return rows[first >= np.arange(len(rows))]

    def _compare_rows(
        self, rows: np.ndarray, others: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        is_exact = max(len(rows), len(others)) <= self._config.max_exact_count
        references = self._project(others, is_exact=is_exact)
        half_squares = np.square(references).sum(axis=1) / 2
        for block in iterate_blocks(len(rows) if len(others) else 0, len(others)):
            points = self._project(rows[block], is_exact=is_exact)
            limits = (np.square(points).sum(axis=1, keepdims=True) - self._max_distance) / 2
            yield block, points @ references.T - half_squares >= limits

    def _project(self, rows: np.ndarray, *, is_exact: bool = False) -> np.ndarray:
        centered = np.asarray(self._features[rows], "f4") - self._center
        return (centered if is_exact else centered @ self._directions).astype(float)
