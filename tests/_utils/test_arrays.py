import numpy as np

from bnc._utils.arrays import build_sparse_rows, multiply_selected


def test_operations_on_selected_columns_match_dense_ones():
    rng = np.random.default_rng(0)
    columns = np.argsort(rng.random((70, 12)), axis=1)[:, :4]
    rows, values, weight = (rng.random(shape, "f4") for shape in [(70, 5), (70, 4), (5, 12)])
    dense = np.zeros((70, 12), "f4")
    np.put_along_axis(dense, columns, values, axis=1)
    matrix = build_sparse_rows(columns, values, 12)
    np.testing.assert_allclose(matrix.sum(axis=0), dense.sum(axis=0), rtol=1e-5)
    np.testing.assert_allclose((matrix.T @ rows).T, rows.T @ dense, rtol=1e-5)
    expected = np.take_along_axis(rows @ weight, columns, axis=1)
    np.testing.assert_allclose(multiply_selected(rows, weight.T, columns), expected, rtol=1e-5)
