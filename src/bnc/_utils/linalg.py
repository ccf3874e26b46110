"""Numerical solvers: truncated SVD, constrained least squares, softmax regression, root finding."""

from collections.abc import Callable
from functools import cache

import numpy as np

from bnc._utils.arrays import iterate_blocks


def compute_principal_axes(
    rows: np.ndarray, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` leading squared singular values, ascending, and their axes as columns.

    This is a randomized SVD that orthogonalizes through small Gram matrices. It takes under half
    the time of scikit-learn's, and loses only axes whose singular values are negligible.
    """
    if rows.shape[1] <= min(count, len(rows)):
        return _decompose_gram_matrix(rows)
    if len(rows) <= count:
        basis = rows.T
    else:
        sketch = np.random.default_rng(seed).standard_normal((len(rows), count), np.float32)
        basis = rows.T @ (rows @ _orthonormalize_columns(rows.T @ sketch))
    basis = _orthonormalize_columns(basis)
    eigenvalues, rotation = _decompose_gram_matrix(rows @ basis)
    return eigenvalues, basis @ rotation


def solve_simplex_least_squares(
    means: np.ndarray, point: np.ndarray, initial: np.ndarray, ridge: float = 0.0
) -> np.ndarray:
    """Return the distribution `p` that minimizes `|p @ means - point|² + ridge * |p - initial|²`.

    It uses accelerated projected gradient descent, whose steps are linear in `len(means)`.
    """
    center = means.mean(axis=0, dtype=float)
    means, point = means - center, point - center
    is_wide, linear_term = len(means) < means.shape[1], means @ point
    gram = means @ means.T if is_wide else means.T @ means
    step_size = 1 / (np.linalg.eigvalsh(gram)[-1] + ridge + 1e-300)
    solution = lookahead = initial.astype(float)
    for iteration in range(150):
        quadratic_term = gram @ lookahead if is_wide else means @ (lookahead @ means)
        gradient = quadratic_term - linear_term + ridge * (lookahead - initial)
        solution, previous = _project_onto_simplex(lookahead - step_size * gradient), solution
        if np.abs(solution - previous).sum() < 1e-5:
            break
        lookahead = solution + iteration / (iteration + 3) * (solution - previous)
    return solution.astype("f4")


def fit_softmax_regression(
    design: np.ndarray,
    offsets: np.ndarray,
    targets: np.ndarray,
    columns: np.ndarray | slice,
    *,
    ridge: float,
    max_iterations: int,
    scale_step: float = 0.0,
    scale_ridge: float = 0.0,
) -> tuple[float, np.ndarray]:
    """Fit logits to soft targets, by L-BFGS on the summed cross-entropy with an L2 penalty.

    The logits are `scale * offsets`, plus `design @ coefficients` in `columns`.

    Args:
        design: Shape `(row_count, width)`.
        offsets: The initial logits; shape `(row_count, class_count)`.
        targets: Probabilities, in the shape of `offsets`.
        columns: The classes that get coefficients.
        ridge: The penalty on the coefficients.
        max_iterations: The iteration limit of L-BFGS.
        scale_step: `scale` is `1 + scale_step * parameter`, so 0 fixes it at 1.
        scale_ridge: The penalty on that parameter.

    Returns:
        `scale`, and `coefficients` with a row per column of `design`.
    """
    from scipy import optimize

    shape = design.shape[1], offsets[0, columns].size
    penalties = np.append(scale_ridge, np.full(np.prod(shape), ridge))

    def unpack_parameters(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        return 1 + scale_step * float(parameters[0]), parameters[1:].reshape(shape).astype("f4")

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale, coefficients = unpack_parameters(parameters)
        logits = scale * offsets
        logits[:, columns] += design @ coefficients
        logits -= logits.max(axis=1, keepdims=True)
        log_probabilities = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        errors = np.exp(log_probabilities) - targets
        gradient = np.append(scale_step * np.vdot(errors, offsets), design.T @ errors[:, columns])
        cross_entropy = -(targets * log_probabilities).sum(dtype=float)
        return cross_entropy + penalties @ parameters**2 / 2, gradient + penalties * parameters

    options = {"maxiter": max_iterations, "maxcor": 5, "ftol": 1e-5}
    initial = np.zeros_like(penalties)
    result = optimize.minimize(compute_loss, initial, jac=True, method="L-BFGS-B", options=options)
    return unpack_parameters(result.x)


def find_root(function: Callable[[float], float], low: float, high: float) -> float:
    """Return the root of an increasing `function` in `[low, high]`, or else the nearer bound."""
    from scipy import optimize

    function = cache(function)  # Brent's method evaluates both bounds again.
    if function(low) >= 0:
        return low
    if function(high) <= 0:
        return high
    return optimize.brentq(function, low, high, xtol=1e-4)


def _orthonormalize_columns(matrix: np.ndarray) -> np.ndarray:
    eigenvalues, rotation = _decompose_gram_matrix(matrix)
    return matrix @ (rotation / np.sqrt(eigenvalues))


def _decompose_gram_matrix(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-negligible eigenvalues and eigenvectors of `matrix.T @ matrix`."""
    gram = np.zeros((matrix.shape[1],) * 2)
    for block in iterate_blocks(*matrix.shape):
        rows = matrix[block].astype(np.float64)
        gram += rows.T @ rows
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_kept = eigenvalues > max(1e-10 * eigenvalues.max(initial=0), 1e-30)
    return eigenvalues[is_kept].astype("f4"), eigenvectors[:, is_kept].astype("f4")


def _project_onto_simplex(values: np.ndarray) -> np.ndarray:
    descending = np.sort(values)[::-1]
    excess = (descending.cumsum() - 1) / np.arange(1, len(values) + 1)
    return np.maximum(values - excess.max(), 0)
