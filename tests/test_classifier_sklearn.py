"""`Classifier` among scikit-learn's tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
import samples
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import bnc
from bnc import BncError, Classifier

X, Y, TARGET = samples.make_features()


@parametrize_with_checks([Classifier()])
def test_the_estimator_contract(estimator, check):
    check(estimator)


def test_a_frames_features_are_matched_by_name(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcdefghijkl"))
    Classifier().fit(frame, Y).save(tmp_path / "model")
    model, reversed_frame = bnc.load(tmp_path / "model"), frame.iloc[:, ::-1]
    assert model.feature_names_in_.tolist() == list(frame)
    for data in reversed_frame, reversed_frame.assign(label=Y), frame.add_prefix("other "), X:
        assert model.score(data, Y) == 1
    assert (
        Classifier().fit(frame, Y, target=reversed_frame).adaptation_ == model.adapt(X).adaptation_
    )
    with pytest.raises(BncError, match="differ from the source's in 'a', 'z'"):
        model.predict(frame.rename(columns={"a": "z"}))
    assert not hasattr(model.fit(X, Y), "feature_names_in_")


def test_a_clone_has_the_parameters_and_not_the_model(tmp_path):
    Classifier(method="none", random_state=3).fit(X, Y).save(tmp_path / "model")
    cloned = clone(bnc.load(tmp_path / "model"))
    assert (cloned.method, cloned.random_state) == ("none", 3)
    assert not hasattr(cloned, "classes_")
    assert cloned.fit(X, Y).score(X, Y) == 1


def test_a_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), Classifier())
    grid = {"classifier__method": ["auto", "bnc"]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2, error_score="raise")
    best = search.fit(X, np.array(["cat", "dog", "fox"])[Y]).best_estimator_
    rows = best[:-1].transform(TARGET)
    assert best[-1].adapt(rows).predict(rows)[:3].tolist() == ["cat", "dog", "fox"]


def test_cross_validation_over_image_paths(tmp_path, tiny_backbone):
    files = sorted(samples.write_photos(tmp_path)[0].glob("*/*.png"))
    labels = [file.parent.name for file in files]
    scores = cross_val_score(Classifier(tiny_backbone), files, labels, cv=2, error_score="raise")
    assert scores.tolist() == [1, 1]


def test_a_pickled_classifier_predicts_and_adapts_identically():
    adapted = Classifier().fit(sparse.csr_array(X), Y).adapt(TARGET)
    copy = pickle.loads(pickle.dumps(adapted))
    assert copy.adaptation_ == adapted.adaptation_
    for classifier in copy, copy.adapt(TARGET):
        np.testing.assert_array_equal(
            classifier.predict_proba(TARGET), adapted.predict_proba(TARGET)
        )


@pytest.mark.parametrize(
    "classes", [["b", "a"], ["10", "9"], [10, -1], [2**62, 2**62 + 1], [True, False], [2.0, 7.0]]
)
@pytest.mark.parametrize("container", [np.array, list, pd.Series, pd.Categorical])
def test_labels_keep_their_type_through_the_model_file(classes, container, tmp_path):
    X, y, _ = samples.make_features(class_count=2)
    labels = [classes[index] for index in y]
    model = Classifier().fit(X, container(labels))
    model.save(tmp_path / "model")
    for classifier in model, bnc.load(tmp_path / "model").adapt(X):
        predicted = classifier.predict(X).tolist()
        assert predicted == labels
        assert type(predicted[0]) is type(labels[0])
        assert classifier.score(X, container(labels)) == 1


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "linear", [LogisticRegression(), RidgeClassifier(), LinearSVC(fit_intercept=False)]
)
def test_a_linear_model_is_imported_with_its_classes(linear, class_count):
    X, y, target = samples.make_features(class_count=class_count)
    names = np.array(["cat", "dog", "fox"])[y]
    linear = clone(linear).fit(X, names)
    model, noise = Classifier.from_linear(linear), np.random.default_rng(0).normal(size=X.shape)
    np.testing.assert_array_equal(model.predict(noise), linear.predict(noise))
    if hasattr(linear, "predict_proba"):
        expected = linear.predict_proba(noise)
        np.testing.assert_allclose(model.predict_proba(noise), expected, atol=1e-5)
    assert model.adapt(target).score(target, names) > 0.95


def test_one_versus_one_weights_are_rejected():
    with pytest.raises(BncError, match="pairs of classes"):
        Classifier.from_linear(SVC(kernel="linear").fit(X, Y))


@pytest.mark.parametrize(("first", "unknown"), [(0, -1), (-1, -2)])
def test_unknown_is_an_integer_among_integer_classes(first, unknown):
    model = Classifier().fit(X, Y + first).adapt(TARGET, unknown=True)
    assert model.classes_.tolist() == [first, first + 1, first + 2, unknown]
    assert accuracy_score(Y + first, model.predict(TARGET)) == model.score(TARGET, Y + first) > 0.5


def test_the_largest_features_allowed_work():
    large, target = (rows * np.float32(1e14) for rows in (X, TARGET))
    assert Classifier().fit(large, Y).adapt(target).score(target, Y) > 0.9


def test_all_columns_of_a_frame_are_features_when_y_is_given():
    frame = pd.DataFrame(X[:, :3], columns=["a", "y", "category"])
    model = Classifier().fit(frame, Y)
    assert (model.feature_names_in_.tolist(), model.score(frame, Y)) == (list(frame), 1)
    assert not hasattr(model.fit(pd.DataFrame(X), Y), "feature_names_in_")
