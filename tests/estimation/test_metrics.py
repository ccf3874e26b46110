import numpy as np
import pytest

from bnc.estimation.metrics import ClassScore, Confusion, evaluate_predictions


def test_evaluation_has_per_class_recall_and_confusions_by_frequency():
    result = evaluate_predictions(np.array(list("bbaaaaaa")), np.array(list("baaaaabb")))
    assert (result.accuracy, result.n) == (5 / 8, 8)
    assert result.balanced_accuracy == pytest.approx((4 / 6 + 1 / 2) / 2)
    assert result.interval == pytest.approx((0.3057, 0.8632), abs=1e-4)
    assert result.per_class == {"a": ClassScore(4 / 6, 6, 4 / 5), "b": ClassScore(1 / 2, 2, 1 / 3)}
    assert result.confusions == [Confusion("a", "b", 2), Confusion("b", "a", 1)]
