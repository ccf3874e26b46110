"""The structure of an unlabelled set of rows: its principal axes and its nearest-neighbor graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from bnc._utils import arrays
from bnc._utils.arrays import build_sparse_rows, iterate_blocks, normalize_rows
from bnc._utils.linalg import compute_principal_axes

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_EXACT_SEARCH_ROWS = 8192
_MAX_CELL_SIZE = 2048


@dataclass(frozen=True)
class GraphConfig:
    """Hyperparameters of `FeatureGraph`.

    Attributes:
        variance_floor: Added to each feature's variance before standardizing, as a fraction of
            the mean variance, so that rarely active features are not amplified into noise.
        axis_count: The number of principal axes, or the class count if that is larger.
        ridge: The regression's penalty, in units of a standardized row's mean squared norm.
        neighbor_count: The number of outgoing edges per row.
        edge_exponent: An edge's weight is its cosine to this power.
        edge_weight: The factor on each directed edge. A mutual edge gets twice as much again.
        max_duplicate_count: The number of neighbors that are tested for being near-duplicates.
        duplicate_cosine: The cosine, after whitening, from which two rows are near-duplicates.
        self_weight: The fraction of a row's own influence that its leave-one-out prediction
            keeps, which protects rare classes.
        distance_whitening: For distances, from raw coordinates (0) to fully whitened ones (1).
        distance_smoothing: For distances, the weight of the graph-smoothed coordinates.
        distance_logit_weight: The fraction of a squared distance that comes from the logits.
    """

    variance_floor: float = 0.3
    axis_count: int = 192
    ridge: float = 1.5
    neighbor_count: int = 4
    edge_exponent: int = 3
    edge_weight: float = 0.75
    max_duplicate_count: int = 12
    duplicate_cosine: float = 0.55
    self_weight: float = 0.3
    distance_whitening: float = 0.4
    distance_smoothing: float = 0.4
    distance_logit_weight: float = 0.2


GRAPH_CONFIG = GraphConfig()


class FeatureGraph:
    """Predicts each row's value from the other rows, by ridge regression or label propagation.

    Attributes:
        center: The mean of the inputs.
        whitened: The rows' principal coordinates, scaled so that the regression's hat matrix is
            `whitened @ whitened.T`.
        shrinkage: The sum of squares of each column of `whitened`, in [0, 1].
        adjacency: The symmetric edge weights.
        degree: The row sums of `adjacency`, as a column.
        excluded: The entries of the hat matrix that leave-one-out predictions exclude: those
            between a row and itself or its near-duplicates, which are no independent evidence.
        retained: One minus the row sums of `excluded`, as a column.
    """

    def __init__(
        self, inputs: np.ndarray, class_count: int, seed: int, config: GraphConfig = GRAPH_CONFIG
    ) -> None:
        self._config, self.center = config, inputs.mean(axis=0)
        variances = arrays.compute_variances(inputs, self.center)
        self._scale = (variances + config.variance_floor * variances.mean() + 1e-20) ** -0.5
        rows = inputs - self.center
        rows *= self._scale
        self._fit_rows(rows, variances @ self._scale**2, class_count, seed)

    @classmethod
    def join(
        cls, graphs: Sequence[FeatureGraph], weights: np.ndarray, class_count: int, seed: int
    ) -> FeatureGraph:
        """Return the graph of the concatenated inputs, with `weights` as their shares of variance.

        It is computed from the principal coordinates, so its cost is independent of the widths.
        """
        blocks = [graph.coordinates for graph in graphs]
        gains = np.sqrt(weights / [block.var(axis=0).sum() + 1e-20 for block in blocks]).tolist()
        joint = cls.__new__(cls)
        joint._config = graphs[0]._config
        joint.center = np.concatenate([graph.center for graph in graphs])
        joint._scale = np.concatenate([x * g._scale for x, g in zip(gains, graphs, strict=True)])
        rows = np.hstack([gain * block for gain, block in zip(gains, blocks, strict=True)])
        joint._fit_rows(rows, 1.0, class_count, seed)
        parts = np.split(joint._axes, np.cumsum([block.shape[1] for block in blocks])[:-1])
        joint._axes = np.vstack([g._axes @ part for g, part in zip(graphs, parts, strict=True)])
        return joint

    @property
    def coordinates(self) -> np.ndarray:
        """The standardized rows' principal coordinates."""
        return self.whitened / self._whitening

    def fit_ridge(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Regress zero-mean `values`; return the coefficients and leave-one-out predictions."""
        coefficients = self.whitened.T @ values
        return coefficients, (self.whitened @ coefficients - self.excluded @ values) / self.retained

    def map_to_inputs(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert coefficients on `whitened` to a weight and a bias on the inputs."""
        weight = self._axes @ (self._whitening[:, None] * coefficients)
        weight *= self._scale[:, None]
        return weight, -self.center @ weight

    def compute_selective_weights(self, inputs: np.ndarray) -> np.ndarray:
        """Return a weight column per input, which responds to it and little to the other rows."""
        rows = (inputs - self.center) * self._scale
        return ((rows - (rows @ self._axes * self.shrinkage) @ self._axes.T) * self._scale).T

    def smooth_values(self, values: np.ndarray, adjacency: csr_array | None = None) -> np.ndarray:
        """Apply two steps of label propagation. A row without close neighbors keeps its value.

        For shortlisted values, pass `expand_to_shortlists(self.adjacency, classes)`.
        """
        adjacency = self.adjacency if adjacency is None else adjacency
        for _ in range(2):
            received = adjacency @ values.reshape(adjacency.shape[1], -1)
            values = (values + received.reshape(values.shape)) / (1 + self.degree)
        return values

    def compute_distances(self, logits: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return half the squared distance from every row to the rows at `indices`.

        Rows are close if their features, neighbors and `logits` are. Unrelated rows give about 1.
        """
        config, features = self._config, self.coordinates
        deviations = features.std(axis=0) + 1e-12
        features = normalize_rows(features / deviations**config.distance_whitening)
        smoothing = config.distance_smoothing * (self.smooth_values(features) - features)
        features = normalize_rows(features + smoothing)
        logits = arrays.center_logits(logits - logits.mean(axis=0))
        logits = logits / (arrays.compute_rms(logits) * logits.shape[1] ** 0.5)
        weight = config.distance_logit_weight
        points = np.hstack([(1 - weight) ** 0.5 * features, weight**0.5 * logits], dtype="f4")
        half_squares = np.square(points).sum(axis=1) / 2
        distances = points @ -points[indices].T
        distances += half_squares[:, None]
        distances += half_squares[indices]
        return distances.clip(0, out=distances)

    def _fit_rows(self, rows: np.ndarray, variance: float, class_count: int, seed: int) -> None:
        """Find the axes and the edges of centered `rows`, whose total variance is `variance`."""
        config = self._config
        axis_count = max(config.axis_count, class_count)
        eigenvalues, self._axes = compute_principal_axes(rows, axis_count, seed)
        self._whitening = (eigenvalues + config.ridge * variance) ** -0.5
        self.shrinkage = eigenvalues * self._whitening**2
        coordinates = _project_in_place(rows, self._axes)

        neighbors, cosines = find_nearest_neighbors(coordinates, config.max_duplicate_count, seed)
        weights = cosines[:, : config.neighbor_count].clip(0) ** config.edge_exponent
        edges = build_sparse_rows(neighbors[:, : config.neighbor_count], weights, len(rows))
        mutual = edges.minimum(edges.T)
        self.adjacency = config.edge_weight * (edges + edges.T) + 2 * config.edge_weight * mutual
        self.degree = self.adjacency.sum(axis=1)[:, None]

        self.whitened = np.multiply(coordinates, self._whitening, out=coordinates)
        self.excluded = (1 - config.self_weight) * self._compute_duplicate_influence(neighbors)
        self.retained = 1 - self.excluded.sum(axis=1)[:, None]

    def _compute_duplicate_influence(self, neighbors: np.ndarray) -> csr_array:
        """Return the hat matrix's entries between each row, itself and its near-duplicates."""
        columns = np.column_stack([np.arange(len(neighbors)), neighbors])
        influence = arrays.multiply_selected(self.whitened, self.whitened, columns)
        leverage = influence[:, :1]
        threshold = self._config.duplicate_cosine * np.sqrt(leverage * leverage[columns, 0])
        influence = influence * (influence >= threshold)
        influence /= np.maximum(influence.sum(axis=1, keepdims=True), 1)
        return build_sparse_rows(columns, influence, len(neighbors))


def expand_to_shortlists(matrix: csr_array, classes: np.ndarray) -> csr_array:
    """Return the matrix that applies `matrix` to each class of flattened, shortlisted values.

    Row `i` has values only for `classes[i]`; its other classes count as 0.
    """
    from scipy.sparse import csr_array

    edges, length, parts = matrix.tocoo(), classes.shape[1], []
    for block in iterate_blocks(edges.nnz, length**2):
        rows, columns = edges.row[block], edges.col[block]
        is_shared = classes[rows, :, None] == classes[columns, None, :]
        edge, row_rank, column_rank = np.unravel_index(np.flatnonzero(is_shared), is_shared.shape)
        indices = rows[edge] * length + row_rank, columns[edge] * length + column_rank
        parts.append((edges.data[block][edge], *np.array(indices, "i4")))
    if not parts:
        return csr_array((classes.size, classes.size), dtype="f4")
    weights, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    return csr_array((weights, (rows, columns)), (classes.size, classes.size))


def find_nearest_neighbors(
    points: np.ndarray, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each row's nearest other rows, nearest first, and their cosines.

    Above `MAX_EXACT_SEARCH_ROWS`, only the row's cell of a principal axis tree is searched, which
    keeps the cost linear in the row count.
    """
    indices, count = np.arange(len(points)), min(count, len(points) - 1)
    neighbors, cosines = np.empty((len(points), count), int), np.empty((len(points), count), "f4")
    is_exact = len(points) <= MAX_EXACT_SEARCH_ROWS
    for cell in [indices] if is_exact else _split_into_cells(points, indices, seed):
        directions = normalize_rows(points[cell])
        for start in range(0, len(cell), 256):
            similarities = directions[start : start + 256] @ directions.T
            rows, queries = np.arange(len(similarities)), cell[start : start + 256]
            similarities[rows, start + rows] = -np.inf
            for rank in range(count):  # For a small count, this is faster than argpartition.
                best = similarities.argmax(axis=1)
                neighbors[queries, rank] = cell[best]
                cosines[queries, rank] = similarities[rows, best]
                similarities[rows, best] = -np.inf
    return neighbors, cosines


def _split_into_cells(points: np.ndarray, indices: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """Halve `indices` recursively along the first principal axis, found by power iteration."""
    if len(indices) <= _MAX_CELL_SIZE:
        yield indices
        return
    sampled = indices[arrays.sample_indices(len(indices), _MAX_CELL_SIZE // 2, seed)]
    sample = normalize_rows(points[sampled])
    sample -= sample.mean(axis=0)
    axis = sample[0]
    for _ in range(8):
        axis = sample @ normalize_rows(axis) @ sample
    blocks = (points[indices[block]] for block in iterate_blocks(len(indices), points.shape[1]))
    positions = np.concatenate([rows @ axis / arrays.compute_norms(rows)[:, 0] for rows in blocks])
    for half in np.array_split(indices[np.argsort(positions, kind="stable")], 2):
        yield from _split_into_cells(points, half, seed)


def _project_in_place(rows: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return `rows @ axes`, in the memory of `rows` if the shapes are equal."""
    result = rows if rows.shape[1] == axes.shape[1] else np.empty((len(rows), axes.shape[1]), "f4")
    for block in iterate_blocks(*rows.shape):
        result[block] = rows[block] @ axes
    return result
