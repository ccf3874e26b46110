import numpy as np
import pytest
from scipy import sparse

from bnc._utils.arrays import normalize_rows
from bnc._utils.graph import MAX_EXACT_SEARCH_ROWS, expand_to_shortlists, find_nearest_neighbors


def test_search_is_exact_for_few_rows():
    points = np.random.default_rng(0).standard_normal((300, 8), "f4")
    cosines = normalize_rows(points) @ normalize_rows(points).T - 9 * np.eye(300)
    neighbors, neighbor_cosines = find_nearest_neighbors(points, 3, 0)
    np.testing.assert_array_equal(neighbors, np.argsort(-cosines)[:, :3])
    np.testing.assert_allclose(neighbor_cosines, -np.sort(-cosines)[:, :3], atol=1e-6)


def test_approximate_search_finds_most_near_duplicates():
    rng, half = np.random.default_rng(0), MAX_EXACT_SEARCH_ROWS // 2 + 1
    points = np.tile(rng.standard_normal((half, 32), "f4"), (2, 1))
    neighbors, _ = find_nearest_neighbors(
        points + 0.05 * rng.standard_normal(points.shape, "f4"), 1, 0
    )
    assert np.mean(neighbors[:half, 0] == half + np.arange(half)) > 0.9


def test_identical_rows_are_not_their_own_neighbors():
    neighbors, _ = find_nearest_neighbors(np.zeros((MAX_EXACT_SEARCH_ROWS + 1, 2), "f4"), 2, 0)
    assert (neighbors != np.arange(len(neighbors))[:, None]).all()


@pytest.mark.parametrize("density", [0.1, 0])
def test_expanded_matrix_acts_on_each_shortlisted_class_separately(density):
    rng = np.random.default_rng(0)
    classes, values = np.argsort(rng.random((70, 12)), axis=1)[:, :4], rng.random((70, 4), "f4")
    dense = np.zeros((70, 12), "f4")
    np.put_along_axis(dense, classes, values, axis=1)
    matrix = sparse.csr_array(rng.random((70, 70)) * (rng.random((70, 70)) < density))
    result = expand_to_shortlists(matrix, classes) @ values.ravel()
    expected = np.take_along_axis(matrix @ dense, classes, axis=1)
    np.testing.assert_allclose(result.reshape(70, 4), expected, rtol=1e-5)
