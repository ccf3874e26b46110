"""Self-training on shortlists and samples, when all the logits would not fit in memory."""

import tracemalloc

import pytest
from synthetic import GaussianClasses

from bnc import Classifier
from bnc.methods.auto import AutoMethod
from bnc.methods.base import TargetData
from bnc.methods.config import AutoConfig, SelfTrainingConfig

CLASS_COUNT = 400


@pytest.fixture(scope="module")
def case():
    classes = GaussianClasses(class_count=CLASS_COUNT, width=64, separation=7.5)
    return Classifier().fit(*classes.sample(10)), *classes.sample(14, shift=0.5), classes


def test_shortlists_match_the_accuracy_of_dense_logits(case):
    model, X, y, _ = case
    X, y = X[::2], y[::2]
    dense = model.adapt(X).score(X, y)
    method = AutoMethod(AutoConfig(self_training=SelfTrainingConfig(max_dense_size=0)))
    head = method.adapt(model.model_.source, TargetData(X), 0).head
    assert dense > model.score(X, y) + 0.05
    assert (head.predict(X) == y).mean() == pytest.approx(dense, abs=0.015)


@pytest.mark.parametrize("present_count", [1, 10])
def test_target_with_few_classes_is_not_spread_over_the_others(case, present_count):
    model, *_, classes = case
    X, y = classes.sample(
        [600 // present_count] * present_count + [0] * (CLASS_COUNT - present_count), shift=0.5
    )
    assert model.adapt(X).score(X, y) >= model.score(X, y)


@pytest.mark.parametrize(("class_count", "shift"), [(20, 1), (100, 0.5), (100, 1), (200, 0.5)])
def test_large_single_class_target_is_not_split(class_count, shift):
    classes = GaussianClasses(class_count=class_count, width=64, separation=7.5)
    model = Classifier().fit(*classes.sample(10))
    X, y = classes.sample([600] + [0] * (class_count - 1), shift)
    assert model.adapt(X).score(X, y) >= model.score(X, y) - 0.03


def test_labels_change_only_their_own_classes():
    classes = GaussianClasses(class_count=800, width=48, separation=14)
    model, (X, y) = Classifier().fit(*classes.sample(4)), classes.sample([60, 60] + [6] * 798, 0.1)
    y[:120] = 1 - y[:120]
    supervised = model.adapt(X, labels={row: y[row] for row in range(0, 120, 6)})
    assert supervised.score(X[:120], y[:120]) > 0.45
    assert supervised.score(X[120:], y[120:]) > 0.97


def test_peak_memory_is_below_the_size_of_all_logits():
    classes = GaussianClasses(class_count=3000, width=16, separation=14)
    model, (X, _) = Classifier().fit(*classes.sample(2)), classes.sample(4, shift=0.2)
    tracemalloc.start()
    try:
        model.adapt(X, unknown=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * len(X) * 3000
