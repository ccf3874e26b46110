"""Features that join a backbone's pooled output and its inner views."""

import numpy as np
import pytest
from synthetic import GaussianClasses

import bnc
from bnc import BncError, Classifier
from bnc._utils.arrays import normalize_rows
from bnc.backbones import CATALOGUE

WIDTH, *_ = WIDTHS = CATALOGUE["dinov2-small"].backbone.view_widths


def make_domains(*separations, shift=0.5):
    """Return a source, a target and their labels. Each view has its own class separation."""
    views = [GaussianClasses(i, 5, WIDTH, x, center=1.0) for i, x in enumerate(separations)]
    source, target = (
        np.hstack([normalize_rows(view.sample(60, shift=size)[0]) for view in views])
        for size in (0, shift)
    )
    return source, target, np.repeat(range(5), 60)


@pytest.fixture(scope="module")
def informative():
    source, target, y = make_domains(3, 9, 0, 0)
    return Classifier().fit(source, y), Classifier().fit(source[:, :WIDTH], y), target, y


def test_an_informative_inner_view_is_used_without_labels(informative):
    joint, pooled, target, y = informative
    assert joint.adapt(target).score(target, y) > pooled.adapt(target).score(target, y) + 0.2


def test_the_unadapted_classifier_is_the_pooled_one(informative):
    joint, pooled, target, _ = informative
    np.testing.assert_allclose(joint.predict_proba(target), pooled.predict_proba(target), atol=1e-4)


def test_inner_views_of_noise_do_no_harm():
    source, target, y = make_domains(6, 0, 0, 0)
    joint, pooled = Classifier().fit(source, y), Classifier().fit(source[:, :WIDTH], y)
    for labels in None, {row: y[row] for row in range(0, len(y), 10)}:
        expected = pooled.adapt(target, labels=labels).score(target, y)
        assert joint.adapt(target, labels=labels).score(target, y) >= expected - 0.02


@pytest.fixture(scope="module")
def hidden_view_accuracies():
    """Without and with labels, on a target whose best view shows nothing in the source."""
    source, _, y = make_domains(3, 0, 0, 0)
    _, target, _ = make_domains(3, 0, 15, 0)
    model, labels = Classifier().fit(source, y), {row: y[row] for row in range(0, len(y), 6)}
    return [model.adapt(target, labels=given).score(target, y) for given in (None, labels)]


def test_labels_find_a_view_that_the_source_lacks(hidden_view_accuracies):
    unlabelled, labelled = hidden_view_accuracies
    assert labelled > unlabelled + 0.15


@pytest.mark.xfail(strict=True, reason="the view cannot predict the pooled classifier's errors")
def test_labels_make_full_use_of_a_view_that_the_source_lacks(hidden_view_accuracies):
    assert hidden_view_accuracies[1] > 0.9


def test_a_saved_model_keeps_its_views(informative, tmp_path):
    joint, _, target, _ = informative
    joint.save(tmp_path / "model")
    expected = joint.adapt(target).predict_proba(target)
    actual = bnc.load(tmp_path / "model").adapt(target).predict_proba(target)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_pooled_features_work_with_a_model_that_has_views(informative):
    joint, pooled, target, _ = informative
    features = target[:, :WIDTH]
    assert (joint.predict(features) == pooled.predict(features)).all()
    assert (joint.adapt(features).predict(target) == pooled.adapt(features).predict(target)).all()
    with pytest.raises(BncError, match="inner views"):
        joint.adapt(target).predict(features)


@pytest.mark.parametrize("method", ["logistic", "bnc"])
def test_other_methods_take_the_pooled_output_alone(method):
    source, target, y = make_domains(6, 6, 6, 6)
    model = Classifier(method=method).fit(source, y, target=target)
    assert model.n_features_in_ == WIDTH
    assert (model.predict(target) == model.predict(target[:, :WIDTH])).all()


def test_views_survive_unknown_classes_new_classes_and_later_rounds(informative):
    joint, _, target, y = informative
    labels = {row: 7 if y[row] == 4 else y[row] for row in range(0, len(y), 6)}
    first = joint.adapt(target, labels=labels, unknown=True)
    later = first.adapt(target[1::2])
    assert later.score(target[1::2], np.where(y == 4, 7, y)[1::2]) > 0.85
