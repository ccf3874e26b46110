"""The label history: each label is counted once, and persists across adaptations."""

import numpy as np
import pytest
import safetensors.numpy
from synthetic import GaussianClasses

import bnc
from bnc import BncError, Classifier
from bnc.serialization import describe_model

SWAPPED = np.array([1, 0, 2, 3])


@pytest.fixture
def batches():
    """A model, and two target batches in which the labels of two classes are swapped."""
    classes = GaussianClasses(class_count=4, separation=12)
    model = Classifier().fit(*classes.sample(50))
    return model, *((X, SWAPPED[y]) for X, y in (classes.sample(60, 0.3), classes.sample(60, 0.3)))


def select_labels(y, start=0):
    return {row: y[row] for row in range(start, len(y), 12)}


def test_labels_persist_through_the_file_without_their_images(batches, tmp_path):
    model, (X, y), later = batches
    model.adapt(X, labels=select_labels(y)).save(tmp_path / "model")
    readapted = bnc.load(tmp_path / "model").adapt(later[0])
    assert model.adapt(later[0]).score(*later) < 0.55
    assert readapted.score(*later) > 0.9
    assert readapted.adaptation_.n_labelled == 20


def test_two_rounds_on_the_same_data_equal_both_at_once(batches):
    model, (X, y), _ = batches
    sequential = model.adapt(X, labels=select_labels(y)).adapt(X, labels=select_labels(y, 5))
    combined = model.adapt(X, labels=[select_labels(y), select_labels(y, 5)])
    np.testing.assert_allclose(sequential.predict_proba(X), combined.predict_proba(X), atol=1e-3)


def test_repeating_labels_or_adaptation_is_idempotent(batches):
    model, (X, y), (later, _) = batches
    once = model.adapt(X, labels=select_labels(y))
    twice = once.adapt(X, labels=select_labels(y))
    assert twice.adaptation_ == once.adaptation_
    assert once.adapt(later).adapt(later).adaptation_ == once.adapt(later).adaptation_


@pytest.mark.parametrize("kept", [slice(None), slice(0, 100)], ids=["all rows", "subset"])
def test_a_later_label_corrects_an_earlier_one(batches, kept):
    model, (X, y), _ = batches
    mislabelled = model.adapt(X, labels=select_labels(y) | {0: 3})
    corrected = mislabelled.adapt(X[kept], labels={0: y[0]})
    assert (mislabelled.predict(X[:1]), corrected.predict(X[:1])) == (3, y[0])
    assert corrected.adaptation_.n_labelled == 20


def test_copies_of_a_row_are_one_label(batches):
    model, (X, y), _ = batches
    copied = np.vstack([X[:1]] * 5 + [X])
    assert model.adapt(copied, labels=dict.fromkeys(range(6), y[0])).adaptation_.n_labelled == 1


@pytest.mark.parametrize("unknown", [False, True])
def test_a_label_of_a_new_class_adds_it_permanently(unknown):
    classes, names = GaussianClasses(class_count=5, separation=12), np.array(list("abcde"))
    (X, y), (target, true_labels), (later, _) = (
        classes.sample(40),
        classes.sample(40, 0.2),
        classes.sample(40, 0.2),
    )
    model = Classifier().fit(X[y < 4], names[y[y < 4]])
    labelled = model.adapt(target, labels={0: "a", 160: "e", 170: "e", 180: "e"}, unknown=unknown)
    readapted = labelled.adapt(later)
    assert readapted.classes_.tolist() == [*names, *["unknown"] * unknown]
    assert labelled.score(target, names[true_labels]) > 0.9
    assert readapted.score(later, names[true_labels]) > 0.85
    assert labelled.adapt(later, method="none").predict_proba(later).shape == (200, 5)


@pytest.mark.parametrize(("label", "output"), [(4, 4), ("unknown", -1)])
def test_labels_of_only_a_new_class_preserve_the_other_classes(label, output):
    classes = GaussianClasses(class_count=5, separation=5)
    (X, y), (target, true_labels) = classes.sample(40), classes.sample(20, 0.2)
    model = Classifier().fit(X[y < 4], y[y < 4])
    labels = dict.fromkeys(np.flatnonzero(true_labels == 4)[:8].tolist(), label)
    is_new = model.adapt(target, labels=labels).predict(target) == output
    assert is_new[true_labels == 4].mean() > 0.6
    assert is_new[true_labels < 4].mean() < 0.25


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [[0], [0, 1, 2], [0] * 8], ids=["one", "three", "identical"])
def test_a_label_on_a_tiny_target_preserves_earlier_labels(batches, rows):
    model, (X, y), (later, true_labels) = batches
    labelled = model.adapt(X, labels=select_labels(y))
    tiny = labelled.adapt(later[rows], labels={0: 9})
    assert tiny.predict(later[:1]) == 9
    others = true_labels != true_labels[0]
    assert tiny.score(later[others], true_labels[others]) > 0.9
    readapted = tiny.adapt(later)
    assert readapted.score(later[others], true_labels[others]) > 0.9
    assert not readapted.adaptation_.estimate.out_of_scope
    assert readapted.model_.history.statistics.class_means.shape == (5, X.shape[1])
    assert len(labelled.suggest(later[rows], 1)) == 1


@pytest.mark.filterwarnings("error")
def test_a_linear_model_accepts_one_labelled_row_without_storing_it():
    weight, row = np.eye(3, 20), np.linspace(1, 0.5, 20)[None]
    labelled = Classifier.from_linear((weight, np.zeros(3))).adapt(row, labels={0: 7})
    assert labelled.predict(row) == 7
    assert not labelled.model_.head.layers[0].weight[3:].round(5).any()


def test_the_estimate_counts_only_the_labels_that_measured_it(batches):
    model, (X, y), (later, true_labels) = batches
    labelled = model.adapt(X, labels=select_labels(y))
    baseline, extended = labelled.adapt(later), labelled.adapt(later, labels={0: true_labels[0]})
    counts = [x.adaptation_.estimate.n_labelled for x in (labelled, baseline, extended)]
    assert counts == [20, 0, 1]
    assert [
        describe_model(x.model_)["adaptation"]["n_measured"] for x in (labelled, baseline, extended)
    ] == counts


def test_a_new_class_must_have_the_type_of_the_existing_classes(batches):
    model, (X, _), _ = batches
    assert model.adapt(X, labels={0: "7"}).classes_.tolist() == [0, 1, 2, 3, 7]
    with pytest.raises(BncError, match="'ant' cannot join"):
        model.adapt(X, labels={0: "ant"})


def test_the_option_for_unknown_classes_is_kept(batches):
    model, (X, _), (later, _) = batches
    assert model.adapt(X, unknown=True).adapt(later).classes_.tolist() == [0, 1, 2, 3, -1]


def test_the_file_holds_no_per_row_features(batches, tmp_path):
    model, (X, y), _ = batches
    model.adapt(X, labels=select_labels(y) | {1: 9}).save(tmp_path / "model")
    rows = X / np.linalg.norm(X, axis=1, keepdims=True)
    for array in safetensors.numpy.load_file(tmp_path / "model").values():
        for vectors in (array, array.T) if array.ndim == 2 else ():
            if vectors.shape[1] == X.shape[1]:
                assert (vectors @ rows.T).max(axis=1).max() < 0.9 * np.linalg.norm(
                    vectors, axis=1
                ).max()


@pytest.mark.parametrize("random", [False, True])
def test_labelled_rows_are_never_suggested(batches, random):
    model, (X, y), _ = batches
    labelled = model.adapt(X, labels=select_labels(y))
    suggested = labelled.suggest(X, 1000, labels=select_labels(y, 1), random=random)
    assert sorted(map(int, suggested)) == [row for row in range(len(y)) if row % 12 > 1]


def test_check_excludes_learnt_labels(batches):
    model, (X, y), _ = batches
    result = model.adapt(X, labels=select_labels(y)).check(
        X, labels=[select_labels(y), select_labels(y, 1)]
    )
    assert (result.n_learnt, result.n_labelled) == (20, 20)


def test_labels_override_a_confident_estimate(batches):
    model, (X, y), _ = batches
    adapted = model.adapt(X)
    result = adapted.check(X, labels=dict(enumerate(y)), min_accuracy=0.8)
    assert adapted.adaptation_.estimate.low > 0.8
    assert result.estimate.low <= adapted.score(X, y) <= result.estimate.high < 0.6
    assert (result.gate.passed, result.gate.min_confidence) == (False, None)


def test_a_check_measures_the_shift_from_the_data_that_was_adapted_to():
    classes = GaussianClasses(separation=10)
    adapted = Classifier().fit(*classes.sample(50)).adapt(classes.sample(50, shift=1)[0])
    assert adapted.check(classes.sample(50, shift=1)[0]).shift == "none"
    assert adapted.check(classes.sample(50)[0]).shift != "none"


def test_report_matches_a_learnt_image_by_file_hash_when_its_features_differ(batches, tmp_path):
    model, (X, y), _ = batches
    paths = [str(tmp_path / f"{row}.png") for row in range(len(X))]
    (tmp_path / "0.png").write_text("the image")
    np.savez(tmp_path / "first.npz", X=X, paths=paths)
    np.savez(tmp_path / "second.npz", X=X + 1e-3, y=y, paths=paths)
    labelled = model.adapt(tmp_path / "first.npz", labels={paths[0]: y[0]})
    labelled.report(tmp_path / "second.npz", tmp_path / "report.html")
    assert f"the {len(X) - 1} labelled images" in (tmp_path / "report.html").read_text("utf-8")


def test_labelled_files_are_matched_at_another_precision(tiny_backbone, make_images, tmp_path):
    paths = make_images(12)
    model = Classifier(tiny_backbone).fit(paths, [0, 1] * 6)
    model.adapt(paths, labels=dict.fromkeys(paths[:6], 0)).save(tmp_path / "model")
    exact = bnc.load(tmp_path / "model", precision="fp32")
    assert sorted(exact.suggest(paths, 12, random=True)) == sorted(paths[6:])
