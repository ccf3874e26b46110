"""Which labels measure a model, however they reach it."""

import numpy as np
import pytest
from synthetic import GaussianClasses

from bnc import BncError, Classifier


@pytest.fixture(scope="module")
def classes():
    return GaussianClasses(class_count=2, width=32, separation=2.5)


@pytest.fixture(scope="module")
def source(classes):
    return classes.sample(100)


@pytest.fixture(scope="module")
def model(source):
    return Classifier().fit(*source)


@pytest.fixture(scope="module")
def target(classes):
    """600 rows, of which 5% are of class 0."""
    return classes.sample([30, 570])


def label_paths(paths, y):
    return {path: y[int(path)] for path in paths}


def test_labels_of_classes_that_the_model_lacks_are_errors(model, target, tmp_path):
    X, y = target
    y = np.where(np.arange(600) % 5 < 3, 7, y)
    np.savez(tmp_path / "other.npz", X=X, y=y)
    result = model.check(tmp_path / "other.npz", min_accuracy=0.5)
    assert result.estimate.accuracy == pytest.approx(np.mean(model.predict(X) == y))
    assert not result.gate.passed


def test_the_training_data_does_not_measure_the_model(model, source, classes):
    X, y = source
    result = model.check(X, labels=dict(enumerate(y)), min_accuracy=0.5)
    assert (result.n_labelled, result.n_learnt, result.gate.passed) == (0, 200, False)
    assert not model.evaluate(X, y).is_held_out
    assert model.evaluate(*classes.sample(100)).is_held_out


def test_evaluate_leaves_out_learnt_labels_or_says_that_it_has_no_others(model, target):
    X, y = target
    learnt = label_paths(model.suggest(X, 40), y)
    adapted = model.adapt(X, labels=learnt)
    result = adapted.evaluate(X, y)
    assert (result.n, result.n_learnt, result.is_held_out) == (560, 40, True)
    result = adapted.evaluate(X, labels=learnt)
    assert (result.n, result.n_learnt, result.is_held_out) == (40, 40, False)


def test_near_duplicates_are_not_fresh_evidence(model, classes):
    X, y = classes.sample(30)
    X, y = X.repeat(8, axis=0) + np.random.default_rng(0).normal(0, 0.05, (480, 32)), y.repeat(8)
    once, copies = (model.check(X[::n], labels=dict(enumerate(y[::n]))).estimate for n in (8, 1))
    assert copies.low == pytest.approx(once.low, abs=0.02)
    adapted = model.adapt(X, labels={row: y[row] for row in range(0, 480, 16)})
    assert adapted.check(X, labels=dict(enumerate(y))).n_learnt == 240


@pytest.mark.parametrize("options", [{}, {"class_": 0}])
def test_suggested_labels_alone_count_only_for_their_own_rows(model, target, options):
    X, y = target
    labels = label_paths(model.suggest(X, 30, **options), y)
    result = model.check(X, labels=labels, min_accuracy=0.3)
    low, high = result.per_class["0"].prevalence_interval
    assert (result.n_selected, result.gate.passed) == (30, False)
    assert result.per_class["0"].prevalence is None
    assert low < 0.05 < high


def test_labels_of_a_rare_class_do_not_bias_a_random_sample(model, target):
    X, y = target
    found, prevalences = label_paths(model.suggest(X, 30, class_=0), y), []
    assert np.mean(np.array(list(found.values())) == 0) >= 4 * 0.05
    found.pop(list(found)[3])  # The labeller skips one.
    for seed in range(20):
        sample = model.suggest(X, 100, labels=found, random=True, random_state=seed)
        result = model.check(X, labels=found | label_paths(sample, y))
        prevalences.append(result.per_class["0"].prevalence)
    assert np.mean(prevalences) == pytest.approx(0.05, abs=0.007)


def test_labels_of_confident_rows_do_not_pass(model, target):
    X, y = target
    confident = np.argsort(model.predict_proba(X).max(axis=1))[300::3].tolist()
    labels = {row: y[row] for row in confident}
    assert not model.check(X, labels=labels, min_accuracy=model.score(X, y)).gate.passed


def test_predictions_are_refused_as_labels_without_their_file(model, classes):
    X, _ = classes.sample(300)
    with pytest.raises(BncError, match="its own output"):
        model.check(X, labels=dict(enumerate(model.predict(X))))


def test_a_random_sample_is_shuffled_and_independent_of_the_last_one(model, target):
    X, y = target
    first = model.suggest(X, 50, random=True)
    second = model.adapt(X, labels=label_paths(first, y)).suggest(X, 50, random=True)
    first, second = np.array(first, int), np.array(second, int)
    assert abs(np.corrcoef(first, np.arange(50))[0, 1]) < 0.4
    assert (np.abs(second[:, None] - first).min(axis=1) <= 1).mean() < 0.35  # 0.16 by chance.
