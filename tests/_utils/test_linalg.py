import numpy as np
import pytest

from bnc._utils.arrays import softmax
from bnc._utils.linalg import compute_principal_axes, find_root, fit_softmax_regression


@pytest.mark.parametrize("shape", [(300, 100), (10, 100), (300, 10)])
def test_principal_axes_match_an_exact_svd(shape):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=shape) / np.arange(1, shape[1] + 1)).astype("f4")
    eigenvalues, axes = compute_principal_axes(rows, 30, seed=0)
    _, singular, exact = np.linalg.svd(rows, full_matrices=False)
    np.testing.assert_allclose(eigenvalues[::-1][:5], singular[:5] ** 2, rtol=0.01)
    assert abs(axes[:, -1] @ exact[0]) > 0.999


@pytest.mark.parametrize("curve", [np.tanh, np.expm1, np.cbrt, lambda x: np.tanh(20 * x)])
@pytest.mark.parametrize("root", [-9, -3.9, 0, 0.37, 3.5, 9])
def test_find_root_returns_the_root_or_the_nearer_bound(curve, root):
    result = find_root(lambda x: float(curve(x - root)), -4, 4)
    assert result == pytest.approx(np.clip(root, -4, 4), abs=0.004)


@pytest.mark.parametrize("columns", [slice(2), np.array([1, 3])])
@pytest.mark.parametrize(("scale", "scale_step"), [(1, 0), (1.5, 0.1)])
def test_softmax_regression_recovers_the_generating_parameters(columns, scale, scale_step):
    rng = np.random.default_rng(0)
    design, offsets, expected = (rng.standard_normal(s, "f4") for s in [(200, 3), (200, 4), (3, 2)])
    logits = scale * offsets
    logits[:, columns] += design @ expected
    fitted_scale, coefficients = fit_softmax_regression(
        design, offsets, softmax(logits), columns, ridge=0, max_iterations=80, scale_step=scale_step
    )
    assert fitted_scale == pytest.approx(scale, abs=0.02)
    np.testing.assert_allclose(coefficients, expected, atol=0.02)
