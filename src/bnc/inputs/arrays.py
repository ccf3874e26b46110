"""Convert arrays, tensors, sparse matrices and nested lists to validated feature matrices."""

import math
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from bnc._utils.files import get_cache_directory
from bnc.errors import BncError
from bnc.inputs.names import is_number, quote_value

_NUMBER = r"[-+]?\d*\.?\d+\.?(e[-+]?\d+)?"
VECTOR_CELL = re.compile(
    rf"(?i)[\[({{]+\s*{_NUMBER}[,;\s]|({_NUMBER}[;\s]+){{2}}{_NUMBER}|(-?\d+\.\d+(e-?\d+)?,\s*){{2}}"
)
"""Matches the start of a text cell that holds a list of numbers."""
_MAX_SPARSE_VALUES = 2_000_000_000
_BLOCK_VALUE_COUNT = 1 << 20
_MAX_IN_MEMORY_BYTES = 1 << 27
_MAX_MAGNITUDE = np.float32(1e15)  # Sums of squares must stay within float32.


class _NonNumericError(BncError, TypeError):
    """Also a TypeError, as scikit-learn's estimator contract requires."""


def to_features(data: object, name: str) -> np.ndarray:
    """Convert an in-memory matrix to finite floats.

    Args:
        data: An array, tensor, sparse matrix, data frame or nested list.
        name: The name of `data` in error messages.

    Returns:
        Shape `(row_count, feature_count)`. A float32 or float64 array is not copied; any other
        type becomes float32.

    Raises:
        BncError: If `data` is not a non-empty matrix of real numbers within the limits.
    """
    is_sparse = hasattr(data, "tocsr")
    matrix: Any = data if is_sparse else _to_array(data, name)
    _check_shape(matrix.shape, name)
    if matrix.dtype.kind == "c":
        raise BncError(f"Complex data not supported: {name} must hold real numbers")
    if is_sparse and math.prod(matrix.shape) > _MAX_SPARSE_VALUES:
        raise BncError(
            f"{name} has shape {matrix.shape}, over the limit of {_MAX_SPARSE_VALUES:,} values "
            "for a sparse matrix; reduce its width first, as TruncatedSVD does"
        )
    matrix = matrix.tocsr() if is_sparse else matrix
    blocks = (matrix[rows] for rows in split_rows(matrix.shape))
    validated = validate_blocks((x.toarray() for x in blocks) if is_sparse else blocks, name)
    if is_sparse or matrix.dtype not in (np.float32, np.float64):
        return stack_blocks(validated)
    for _ in validated:
        pass
    return matrix


def parse_vector(cell: object) -> np.ndarray:
    """Convert a cell that holds a list of numbers, possibly as text.

    Args:
        cell: A sequence, text such as `[0.5, 1]` or `0.5 1`, or None.

    Returns:
        The numbers; none for None.

    Raises:
        BncError: If the text holds anything else.
    """
    if not isinstance(cell, str):
        return np.ravel(np.array([] if cell is None else cell))
    try:
        return np.array(re.findall(r"[^\s,;()\[\]{}]+", cell), float)
    except ValueError as error:
        remedy = "NumPy abbreviates long arrays, so save lists" if "..." in cell else error
        raise BncError(f"{quote_value(cell)} is not a list of numbers: {remedy!s:.100}") from error


def split_rows(shape: tuple[int, ...]) -> Iterator[slice]:
    """Partition a matrix into blocks of a few megabytes, however wide its rows are.

    Args:
        shape: `(row_count, feature_count)`.

    Returns:
        Consecutive row ranges.
    """
    size = max(1, _BLOCK_VALUE_COUNT // shape[1])
    return (slice(start, start + size) for start in range(0, shape[0], size))


def validate_blocks(blocks: Iterable[np.ndarray], name: str) -> Iterator[np.ndarray]:
    """Check consecutive blocks of rows as they are consumed.

    Args:
        blocks: Arrays of shape `(block_size, feature_count)`, of any dtype.
        name: The name of the matrix in error messages.

    Yields:
        Each block, with a numeric dtype.

    Raises:
        BncError: At the first value that is not a finite number within ±1e15.
    """  # noqa: DOC501
    start = 0
    for block in blocks:
        try:
            block = block if block.dtype.kind in "biuf" else block.astype(np.float64)
        except (TypeError, ValueError) as error:
            row, column = next(index for index, x in np.ndenumerate(block) if not is_number(x))
            location = f"row {start + row}, column {column} (from 0)"
            raise _NonNumericError(f"{name} has no number in {location}: {error!s:.120}") from error
        # NaN fails both comparisons, and neither allocates a mask.
        if not (block.min() >= -_MAX_MAGNITUDE and block.max() <= _MAX_MAGNITUDE):
            row, column = np.argwhere(~(np.abs(block) <= _MAX_MAGNITUDE))[0]
            value = "NaN" if np.isnan(block[row, column]) else "an infinite or too large value"
            raise BncError(
                f"{name} has {value} in row {start + row}, column {column} (from 0): "
                f"features must be numbers within ±{_MAX_MAGNITUDE:.0e}"
            )
        start += len(block)
        yield block


def stack_blocks(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate blocks of rows, spilling to a self-deleting temporary file above 128 MB.

    Args:
        blocks: Arrays of shape `(block_size, feature_count)`.

    Returns:
        A float32 array or memory map; shape `(0, 0)` if there are no blocks.

    Raises:
        BncError: If the temporary file cannot be written.
    """
    remaining = (np.ascontiguousarray(block, np.float32) for block in blocks)
    buffered, byte_count = [], 0
    for block in remaining:
        buffered.append(block)
        byte_count += block.nbytes
        if byte_count > _MAX_IN_MEMORY_BYTES:
            break
    else:
        return np.concatenate(buffered) if buffered else np.empty((0, 0), np.float32)
    # Not the system's temporary directory, which is often backed by memory.
    directory = get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as file:
            file.writelines(x.data for x in buffered)
            buffered.clear()
            file.writelines(x.data for x in remaining)
            file.flush()
            return np.memmap(file, np.float32, "r").reshape(-1, block.shape[1])
    except OSError as error:
        raise BncError(
            f"cannot store the features in {directory}: {error.strerror}; "
            "set BNC_CACHE_DIR to a writable directory with free space"
        ) from error


def _to_array(data: object, name: str) -> np.ndarray:
    if isinstance(data, np.memmap):
        return data
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.filled(data.astype(float), np.nan)
    if hasattr(data, "requires_grad"):  # A tensor, possibly on a GPU or of a dtype NumPy lacks.
        tensor = data.detach().cpu().to_dense()  # type: ignore[attr-defined]
        data = tensor.float() if tensor.element_size() < 4 else tensor
    try:
        array = np.asarray(data)
        is_column_of_vectors = array.ndim == 1 and array.dtype == object
        return np.array(array.tolist()) if is_column_of_vectors else array
    except ValueError as error:
        raise BncError(f"the rows of {name} are not all the same length") from error


def _check_shape(shape: tuple[int, ...], name: str) -> None:
    # scikit-learn's estimator checks match parts of these messages.
    if len(shape) == 0:
        raise BncError(f"{name} is not a path, an image, a list of them or a table of numbers")
    if shape[0] == 0:
        raise BncError(f"{name} has no rows")
    if len(shape) != 2:
        raise BncError(
            f"{name} has shape {shape}, but features need two dimensions. Reshape your data to "
            "one row per sample, or pass images of shape (height, width, 3)"
        )
    if shape[1] == 0:
        raise BncError(f"{name} has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
