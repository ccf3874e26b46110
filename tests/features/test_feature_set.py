import numpy as np
import pytest

from bnc.errors import BncError
from bnc.features import FeatureSet

FEATURES = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
ROWS = FeatureSet(["b", "c", "e"], FEATURES, np.array([1, 2, 4]), unreadable_count=3)


def test_reindex_preserves_order_and_drops_unreadable_rows():
    assert list(ROWS.reindex({4: "x", 0: "y", 1: "z"}).items()) == [(2, "x"), (0, "z")]
    assert ROWS.reindex({}) == {}


def test_expand_rows_changes_the_dtype_only_if_none_is_inserted():
    labels = np.array([7, 8, 9])
    assert ROWS.expand_rows(labels, None).tolist() == [None, 7, 8, None, 9, None]
    assert FeatureSet.from_array(FEATURES).expand_rows(labels, None) is labels


@pytest.mark.parametrize("rows", [slice(None), slice(0, 1), slice(1, 3), slice(2, 99)])
def test_probabilities_of_unreadable_rows_are_nan(head, rows):
    expected = np.full((6, 3), np.nan, np.float32)
    expected[[1, 2, 4]] = head.compute_probabilities(FEATURES)
    np.testing.assert_allclose(ROWS.compute_probabilities(head, rows), expected[rows], atol=1e-6)


def test_empty_set_reports_the_unreadable_count():
    empty = FeatureSet([], FEATURES[:0], np.arange(0), unreadable_count=2)
    with pytest.raises(BncError, match="none of the 2 images could be read"):
        empty.check_not_empty()
