"""A class prior that the user states."""

import logging

import numpy as np
import pytest
from synthetic import GaussianClasses

from bnc import BncError, Classifier


@pytest.fixture(scope="module")
def biased():
    """Two overlapping classes, and a target of 80% class 0 that a shift moves toward class 1."""
    classes = GaussianClasses(class_count=2, separation=4)
    model, (X, y) = Classifier().fit(*classes.sample(200)), classes.sample([400, 100])
    direction = classes.means[1] - classes.means[0]
    offset = 0.7 * direction + classes.rng.normal(size=len(direction)) / 2
    return model, (X + offset).astype("f4"), y


def test_a_stated_prior_corrects_a_bias_that_the_data_cannot_show(biased):
    model, X, y = biased
    stated = model.adapt(X, class_prior={0: 80, 1: 20})
    assert stated.score(X, y) > max(0.92, model.adapt(X).score(X, y) + 0.1)
    assert stated.adaptation_.class_prior == pytest.approx({"0": 0.8, "1": 0.2})
    assert stated.adaptation_.prior_status is None


def test_the_unit_of_the_shares_does_not_matter(biased):
    model, X, _ = biased
    percent, fraction = (model.adapt(X, class_prior={0: 4 * x, 1: x}) for x in (20, 0.2))
    np.testing.assert_allclose(percent.predict_proba(X), fraction.predict_proba(X), atol=1e-5)


def test_mixed_is_the_uniform_prior_for_a_model_of_features(biased):
    model, X, _ = biased
    mixed, uniform = model.adapt(X, mixed=True), model.adapt(X, class_prior={0: 1, 1: 1})
    np.testing.assert_array_equal(mixed.predict_proba(X), uniform.predict_proba(X))
    with pytest.raises(BncError, match="not both"):
        model.adapt(X, mixed=True, class_prior={0: 1, 1: 1})


def test_without_a_shift_a_stated_prior_moves_the_threshold():
    classes = GaussianClasses(class_count=2, separation=2.5)
    model, (X, y) = Classifier().fit(*classes.sample(500)), classes.sample([950, 50])
    assert model.adapt(X, class_prior={0: 95, 1: 5}).score(X, y) > model.score(X, y) + 0.04


def test_an_ambiguous_target_recommends_stating_the_prior(biased, caplog):
    model, X, _ = biased
    with caplog.at_level(logging.INFO, "bnc"):
        assert model.adapt(X).adaptation_.prior_status == "ambiguous"
    assert "--class-prior" in caplog.text


def test_data_that_contradicts_the_prior_is_reported_and_wins(caplog):
    classes = GaussianClasses(separation=10)
    model, (X, y) = Classifier().fit(*classes.sample(30)), classes.sample(40, shift=0.5)
    adapted = model.adapt(X, class_prior=dict.fromkeys(range(10), 1) | {0: 91})
    assert adapted.adaptation_.prior_status == "contradicted by data"
    assert "contradicts the stated class prior" in caplog.text
    assert adapted.score(X, y) > 0.95


def test_labels_that_contradict_the_prior_are_reported_and_win(biased):
    model, X, y = biased
    labels = {row: y[row] for row in range(0, len(y), 10)}
    adapted = model.adapt(X, class_prior={0: 10, 1: 90}, labels=labels)
    assert adapted.adaptation_.prior_status == "contradicted by labels"
    assert adapted.score(X, y) > 0.9


def test_only_auto_takes_a_prior(biased):
    model, X, _ = biased
    with pytest.raises(BncError, match="needs the method auto"):
        model.adapt(X, method="none", mixed=True)
