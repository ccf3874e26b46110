import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from bnc._utils.arrays import normalize_rows
from bnc.methods import get_method
from bnc.methods.base import SourceData, TargetData


def make_source(class_count):
    labels = np.arange(60) % class_count
    features = np.random.default_rng(0).normal(2 * np.eye(8)[labels], 1).astype(np.float32)
    return SourceData(features, labels, class_count)


@pytest.mark.parametrize("class_count", [2, 3])
def test_logistic_gives_the_probabilities_of_scikit_learn(class_count):
    source, method = make_source(class_count), get_method("logistic")
    inputs = normalize_rows(source.features)
    regression = LogisticRegression(alpha=0.01, class_weight="balanced").fit(inputs, source.labels)
    actual = method.build_head(method.train(source, 0)).compute_probabilities(source.features)
    np.testing.assert_allclose(actual, regression.predict_proba(inputs), atol=1e-5)


def test_none_keeps_the_source_classifier_of_auto():
    source, none, auto = make_source(3), get_method("none"), get_method("auto")
    target = source.features + 1
    actual = none.adapt(none.train(source, 0), TargetData(target), 0).head
    expected = auto.build_head(auto.train(source, 0))
    np.testing.assert_array_equal(actual.compute_logits(target), expected.compute_logits(target))
