"""The classifier before adaptation: any features, any class sizes, and class names."""

import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.model_selection import cross_val_score
from synthetic import GaussianClasses

from bnc import Classifier
from bnc._utils.arrays import normalize_rows
from bnc.methods.base import SourceData
from bnc.methods.source_classifier import fit_source_classifier


def test_rare_source_class_has_high_recall():
    classes = GaussianClasses(class_count=3, width=32, separation=8)
    model = Classifier().fit(*classes.sample([1000, 1000, 8]))
    assert model.evaluate(*classes.sample(200)).per_class["2"].accuracy > 0.95


def test_columns_in_different_units_are_classified():
    assert cross_val_score(Classifier(), *load_wine(return_X_y=True)).mean() > 0.93


def test_classes_that_differ_only_in_norm_are_classified():
    y = np.arange(300) % 3
    X = 10.0 + 6 * y[:, None] + np.random.default_rng(0).normal(size=(300, 2))
    assert Classifier().fit(X, y).score(X, y) > 0.98


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_probabilities_are_invariant_to_the_feature_scale(unit):
    classes = GaussianClasses()
    (X, y), (target, _) = classes.sample(20), classes.sample(20, shift=0.5)
    expected = Classifier().fit(X, y).adapt(target).predict_proba(target)
    scaled = Classifier().fit(unit * X, y).adapt(unit * target).predict_proba(unit * target)
    np.testing.assert_allclose(scaled, expected, atol=0.02)


def compute_unadapted_logits(X, y, name_vectors, target):
    statistics = fit_source_classifier(SourceData(X, y, y.max() + 1, name_vectors), 0)
    return statistics.build_head().compute_logits(target)


def test_informative_names_increase_accuracy():
    classes = GaussianClasses(separation=6)
    (X, y), (target, truth) = classes.sample(2), classes.sample(100)
    named, plain = (
        np.mean(compute_unadapted_logits(X, y, vectors, target).argmax(axis=1) == truth)
        for vectors in (normalize_rows(classes.means), None)
    )
    assert named > plain + 0.1


@pytest.mark.parametrize("kind", ["random", "permuted"])
def test_uninformative_names_do_not_change_the_logits(kind):
    classes = GaussianClasses()
    X, y = classes.sample(30)
    vectors = np.roll(classes.means, 1, axis=0) if kind == "permuted" else GaussianClasses(1).means
    np.testing.assert_allclose(
        compute_unadapted_logits(X, y, normalize_rows(vectors), X),
        compute_unadapted_logits(X, y, None, X),
        atol=1e-4,
    )
