"""Operations on feature matrices and on logits. Both have one row per image."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

ADAPTATION_SAMPLE_SIZE = 5000
"""More rows than this do not change a linear layer, unless there are many classes."""
MAX_LOGIT_COUNT = 2_000_000
"""Rows times classes. Above it, work is done on a sample of rows or a shortlist of classes."""


def iterate_blocks(row_count: int, width: int = 1) -> Iterator[slice]:
    """Yield row slices of about 2**19 values, so that temporary copies use little memory."""
    size = max(min(8192, 2**19 // max(width, 1)), 512)  # Matrix products are slower on fewer rows.
    return (slice(start, start + size) for start in range(0, row_count, size))


def sample_indices(row_count: int, limit: int, seed: int) -> np.ndarray:
    """Return all row indices, or `limit` random ones, in increasing order."""
    if row_count <= limit:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(seed).choice(row_count, limit, replace=False))


def sample_adaptation_indices(row_count: int, class_count: int, seed: int) -> np.ndarray:
    """Sample enough rows to fit a linear layer: 5,000, or 20 per class if that is more."""
    return sample_indices(row_count, max(ADAPTATION_SAMPLE_SIZE, 20 * class_count), seed)


def sample_evaluation_indices(row_count: int, class_count: int, seed: int) -> np.ndarray:
    """Sample enough rows to estimate a mean, and few enough to hold their logits in memory."""
    limit = min(compute_max_logit_rows(class_count), ADAPTATION_SAMPLE_SIZE)
    return sample_indices(row_count, limit, seed)


def compute_max_logit_rows(class_count: int) -> int:
    """Return the number of rows whose logits may be held in memory together."""
    return max(MAX_LOGIT_COUNT // class_count, 2000)


def select_rows(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `rows[indices]` for sorted, distinct `indices`, without a copy if all are selected."""
    return rows if len(indices) == len(rows) else rows[indices]


def find_distinct_rows(rows: np.ndarray) -> list[int]:
    """Return one index for each distinct row."""
    return list({hash(row.tobytes()): index for index, row in enumerate(rows)}.values())


def compute_variances(rows: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return each column's mean squared deviation from `center`, without copying `rows`."""
    deviations = (rows[block] - center for block in iterate_blocks(*rows.shape))
    return np.sum([np.einsum("ij,ij->j", x, x) for x in deviations], axis=0) / len(rows)


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Scale each row to unit length. A zero row stays zero."""
    return rows / compute_norms(rows)


def compute_norms(rows: np.ndarray) -> np.ndarray:
    """Return each row's Euclidean norm, at least 1e-12, as a column."""
    return np.maximum(np.sqrt(np.einsum("...i,...i->...", rows, rows)), 1e-12)[..., None]


def compute_rms(values: np.ndarray) -> float:
    """Return the root mean square of all entries, plus 1e-12 so that it can be a divisor."""
    return float(np.sqrt(np.vdot(values, values) / values.size)) + 1e-12


def encode_one_hot(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return a boolean matrix of shape `(len(labels), class_count)`."""
    return labels[:, None] == np.arange(class_count)


def sum_by_class(rows: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the sum of each class's rows; shape `(class_count, width)`."""
    return build_sparse_rows(labels[:, None], np.ones((len(labels), 1), "f4"), class_count).T @ rows


def build_sparse_rows(columns: np.ndarray, values: np.ndarray, width: int) -> csr_array:
    """Return the matrix whose row `i` has `values[i]` at `columns[i]`."""
    from scipy.sparse import csr_array

    row_count, entry_count = columns.shape
    starts = entry_count * np.arange(row_count + 1, dtype="i4")
    matrix = csr_array((values.flatten(), columns.flatten(), starts), (row_count, width))
    matrix.eliminate_zeros()
    return matrix


def multiply_selected(rows: np.ndarray, others: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the entries `columns[i]` of each row `i` of `rows @ others.T`."""
    others, products = np.ascontiguousarray(others), np.empty(columns.shape, "f4")
    for start in range(0, len(rows), 32):  # What is gathered for 32 rows fits in the CPU cache.
        block = slice(start, start + 32)
        products[block] = (others[columns[block]] @ rows[block, :, None])[..., 0]
    return products


def softmax(logits: np.ndarray) -> np.ndarray:
    """Convert logits to probabilities along the last axis. Prediction must not import SciPy."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    exponentials /= exponentials.sum(axis=-1, keepdims=True)
    return exponentials


def center_logits(logits: np.ndarray) -> np.ndarray:
    """Subtract the mean over the last axis, which does not affect the softmax."""
    return logits - logits.mean(axis=-1, keepdims=True)


def compute_mean_top_logit(logits: np.ndarray) -> float:
    """Return the mean of the rows' largest centered logits, which measures the logits' scale."""
    return float(logits.max(axis=1).mean() - logits.mean()) + 1e-12


def compute_class_frequencies(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the fraction of `labels` that equals each class index."""
    return (np.bincount(labels, minlength=class_count) / len(labels)).astype("f4")


def compute_concentration(frequencies: np.ndarray) -> float:
    """Return the normalized Herfindahl index: 0 for uniform frequencies, 1 for a single class."""
    return float((frequencies @ frequencies * len(frequencies) - 1) / (len(frequencies) - 1))


def compute_total_variation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the total variation distance between two class distributions."""
    return float(np.abs(first - second).sum() / 2)
