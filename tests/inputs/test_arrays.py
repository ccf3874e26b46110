import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from bnc.errors import BncError
from bnc.inputs import arrays, read

X = np.array([[0, 1.5], [2, 0], [-4, 8]], np.float32)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "data",
    [
        X,
        X.tolist(),
        list(X),
        X.astype(object),
        X.astype(np.float16),
        sparse.coo_array(X),
        sparse.csc_matrix(X),
        pd.DataFrame(X, columns=["x", "y"]),
        pd.DataFrame({"a": X[:, 0], "Label": [1, 2, 3], "b": X[:, 1]}, index=[7, 5, 9]),
        pd.DataFrame({"features": list(X)}),
        pd.Series(list(X)),
    ],
    ids=lambda data: type(data).__name__,
)
def test_every_matrix_type_gives_the_same_rows(data):
    dataset = read(data, labelled=False)
    assert (dataset.paths, dataset.labels) == (["0", "1", "2"], None)
    assert dataset.features.dtype in (np.float32, np.float64)
    np.testing.assert_array_equal(dataset.features, X)


def test_tensors_of_any_dtype_and_layout_are_read():
    import torch

    tensor = torch.tensor(X, requires_grad=True)
    for data in tensor, tensor.bfloat16(), tensor.to_sparse():
        np.testing.assert_array_equal(read(data, labelled=False).features, X, strict=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X[0], "Reshape your data"),
        (X[None], r"shape \(1, 3, 2\)"),
        (X[:0], "no rows"),
        (X[:, :0], r"0 feature\(s\) \(shape=\(3, 0\)\) while a minimum of 1 is required."),
        (X * 1j, "Complex data not supported"),
        ([[1, 2], [3]], "not all the same length"),
        ([[1, 2], [3, np.nan]], "NaN in row 1, column 1"),
        ([[1, 2], [None, 3]], "NaN in row 1, column 0"),
        (np.ma.masked_equal(X, 8), "NaN in row 2, column 1"),
        (sparse.csr_array([[0, -np.inf]]), "infinite.* row 0, column 1"),
        ([[1, 1e300]], "too large value in row 0, column 1"),
        ([[1, 1e18]], r"too large value in row 0, column 1.*within ±1e\+15"),
        ([[1, "cat"]], "no number in row 0, column 1"),
        ([[1, {}]], "row 0, column 1.*argument must be .* string.* number"),
        (sparse.coo_array((100_000, 100_000)), "over the limit"),
    ],
)
def test_invalid_matrix_raises_with_cause_and_location(data, message):
    with pytest.raises(BncError, match=message):
        read(data, labelled=False)


def test_large_array_is_fully_validated_without_copy_or_mask():
    large = np.zeros((10_000, 1024), np.float32)
    dataset, peak = measure_peak_bytes(lambda: read(large, labelled=False))
    assert dataset.features is large
    assert peak < large.size / 4
    large[-1, 5] = np.nan
    with pytest.raises(BncError, match="row 9999, column 5"):
        read(large, labelled=False)


def test_unwritable_cache_directory_raises_with_its_path(monkeypatch, create_files):
    create_files("file")
    monkeypatch.setenv("BNC_CACHE_DIR", "file/cache")
    monkeypatch.setattr(arrays, "_MAX_IN_MEMORY_BYTES", 1)
    with pytest.raises(BncError, match="cannot store the features in file/cache"):
        read(X.astype(int), labelled=False)
