"""Learning from a few labels in one adaptation."""

from unittest.mock import patch

import numpy as np
import pytest
from synthetic import GaussianClasses, load_pixel_digits

from bnc import Classifier
from bnc.methods import views


def test_suggested_labels_reduce_the_error_more_than_random_ones():
    source, targets, y = load_pixel_digits()
    model, errors = Classifier().fit(*source), []
    for X in targets.values():
        adapted, row = model.adapt(X), []
        for seed, random in enumerate((False, True, True, True)):
            rows = [int(path) for path in adapted.suggest(X, 20, random=random, random_state=seed)]
            supervised = model.adapt(X, labels={row: y[row] for row in rows})
            row.append(np.delete(supervised.predict(X) != y, rows).mean())
        errors.append([1 - adapted.score(X, y), row[0], np.mean(row[1:])])
    unsupervised, suggested, random = np.mean(errors, axis=0)
    assert suggested < min(0.75 * unsupervised, random)
    assert random < unsupervised


def test_labelled_rows_get_their_labels_and_other_rows_stay_correct():
    classes = GaussianClasses(separation=10)
    model, (X, y) = Classifier().fit(*classes.sample(30)), classes.sample(50, shift=0.3)
    labels = {0: 5, 120: 7, 300: 6}
    predicted = model.adapt(X, labels=labels).predict(X)
    assert predicted[list(labels)].tolist() == list(labels.values())
    assert np.mean(predicted == y) > 0.96


def test_suggestions_are_distinct_and_cover_every_class():
    classes = GaussianClasses(separation=12)
    model, (X, y) = Classifier().fit(*classes.sample(30)), classes.sample(30, shift=0.3)
    assert len({y[int(path)] for path in model.suggest(X, 20)}) == 10
    assert sorted(map(int, model.suggest(X, 1000))) == list(range(300))


def test_labels_do_not_affect_similar_unlabelled_classes():
    classes = GaussianClasses(class_count=60, separation=7)
    classes.means[1::2] = 0.6 * classes.means[::2] + 0.8 * classes.means[1::2]
    model, (X, y) = Classifier().fit(*classes.sample(20)), classes.sample(10, shift=0.4)
    rows = np.arange(0, 400, 20)
    adapted = model.adapt(X), model.adapt(X, labels={row: y[row] for row in rows.tolist()})
    unsupervised, supervised = (np.delete(m.predict(X) == y, rows).mean() for m in adapted)
    assert supervised >= unsupervised - 0.01


def test_few_labels_correct_swapped_classes():
    classes = GaussianClasses(class_count=4, separation=12)
    model, (X, y) = Classifier().fit(*classes.sample(50)), classes.sample(100, shift=0.3)
    y = np.array([1, 0, 2, 3])[y]
    supervised = model.adapt(X, labels={row: y[row] for row in range(0, 400, 20)})
    assert model.adapt(X).score(X, y) < 0.55
    assert supervised.score(X, y) > 0.95
    assert (
        supervised.adaptation_.estimate.low
        <= supervised.score(X, y)
        <= supervised.adaptation_.estimate.high
    )


@pytest.mark.parametrize("selection", ["errors", "one class"])
def test_biased_labels_do_not_reduce_accuracy(selection):
    classes = GaussianClasses(class_count=2, separation=2.5)
    model, (X, y) = Classifier().fit(*classes.sample(200)), classes.sample(200, shift=0.4)
    was_correct = model.adapt(X).predict(X) == y
    rows = classes.rng.permutation(
        np.flatnonzero(y == 0 if selection == "one class" else ~was_correct)
    )[:12]
    supervised = model.adapt(X, labels={row: y[row] for row in rows.tolist()})
    assert (
        np.delete(supervised.predict(X) == y, rows).mean()
        >= np.delete(was_correct, rows).mean() - 0.03
    )


def test_representative_labels_of_one_class_relabel_a_single_class_target():
    classes = GaussianClasses(separation=8)
    model, (X, y) = Classifier().fit(*classes.sample(50)), classes.sample(200, shift=0.3)
    X = X[y == 0]
    assert model.adapt(X, labels=dict.fromkeys(range(20), 3)).score(X, np.full(200, 3)) > 0.9


def test_labels_and_unknown_detection_reuse_the_feature_graph():
    classes = GaussianClasses(separation=10)
    model, (X, y) = Classifier().fit(*classes.sample(30)), classes.sample(30, shift=0.3)
    with patch.object(views, "FeatureGraph", wraps=views.FeatureGraph) as graph:
        model.adapt(X, labels={0: y[0], 100: y[100]}, unknown=True)
    assert graph.call_count == 1


def test_labels_overrule_a_source_that_misleads():
    classes = GaussianClasses(class_count=5, separation=8)
    model, (X, y) = Classifier().fit(*classes.sample(30)), classes.sample(60, shift=0.3)
    y = (y + 1) % 5
    assert model.adapt(X).score(X, y) < 0.05
    assert model.adapt(X, labels={row: y[row] for row in range(0, 300, 6)}).score(X, y) > 0.9


def test_earlier_labels_count_only_in_data_like_that_which_they_were_given_in():
    classes = GaussianClasses(class_count=5, separation=11)
    model, (X, y) = Classifier().fit(*classes.sample(30)), classes.sample(60, shift=1.5)
    labelled = model.adapt(X, labels={row: (y[row] + 1) % 5 for row in range(0, 300, 6)})
    same, original = classes.sample(60, shift=1.5)[0], classes.sample(60)[0]
    assert labelled.adapt(same).score(same, (y + 1) % 5) > 0.9
    assert (
        labelled.adapt(original).score(original, y)
        > model.adapt(original).score(original, y) - 0.03
    )
