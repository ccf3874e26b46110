"""`Classifier`: training, adapting and predicting."""

import shutil

import numpy as np
import pytest
import samples
from PIL import Image

import bnc
from bnc import BncError, Classifier, methods
from bnc.features import cache

X, Y, TARGET = samples.make_features()
NAMES = np.array(["cat", "dog", "fox"])


@pytest.fixture(scope="module")
def model():
    return Classifier().fit(X, NAMES[Y])


@pytest.fixture
def photos(tmp_path, tiny_backbone):
    studio, field = samples.write_photos(tmp_path)
    return Classifier(tiny_backbone).fit(studio), studio, field


def serialize_model(classifier, directory):
    classifier.save(directory / "model")
    return (directory / "model").read_bytes()


@pytest.mark.parametrize("method", methods.METHOD_NAMES)
def test_every_method_trains_adapts_and_round_trips_through_the_model_file(method, tmp_path):
    X, y, target = samples.make_features(2000)
    adapted = Classifier(method=method).fit(X, y, target=target)
    assert adapted.adaptation_.method == method
    assert adapted.score(target, y) > 0.9
    adapted.save(tmp_path / "model")
    loaded = bnc.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(target), adapted.predict_proba(target))
    np.testing.assert_allclose(
        loaded.adapt(target).predict_proba(target), adapted.predict_proba(target), atol=1e-4
    )


@pytest.mark.parametrize("method", ["auto", "bnc"])
def test_adapting_modifies_neither_the_classifier_nor_the_data(method, tmp_path):
    first, target = Classifier(method=method).fit(X, Y), TARGET.copy()
    before = serialize_model(first, tmp_path)
    assert serialize_model(first.adapt(target), tmp_path) != before
    assert serialize_model(first, tmp_path) == before
    assert not hasattr(first, "adaptation_")
    np.testing.assert_array_equal(target, TARGET)


@pytest.mark.parametrize("method", ["auto", "bnc"])
def test_adapting_again_does_not_drift(method, tmp_path):
    first = Classifier(method=method).fit(X, Y)
    readapted = first.adapt(X[:, ::-1]).adapt(TARGET).adapt(TARGET)
    assert serialize_model(readapted, tmp_path) == serialize_model(first.adapt(TARGET), tmp_path)


def test_the_method_none_undoes_adapting(model, tmp_path):
    undone = model.adapt(TARGET).adapt(TARGET, method="none")
    assert undone.adaptation_.changed == 0
    assert serialize_model(undone, tmp_path) == serialize_model(model, tmp_path)


def test_adapting_never_uses_labels_found_in_the_data(model, tmp_path):
    np.savez(tmp_path / "wrong.npz", X=TARGET, y=np.roll(NAMES[Y], 1))
    with_labels = model.adapt(tmp_path / "wrong.npz")
    assert serialize_model(with_labels, tmp_path) == serialize_model(model.adapt(TARGET), tmp_path)


def test_the_seed_determines_the_model(tmp_path):
    files = [
        serialize_model(Classifier(None, "bnc", seed).fit(X, Y), tmp_path) for seed in (1, 1, 2)
    ]
    assert files[0] == files[1] != files[2]


def test_predictions_are_independent_of_the_batch(model):
    adapted = model.adapt(TARGET)
    individual = [adapted.predict_proba(row[None])[0] for row in TARGET]
    np.testing.assert_allclose(individual, adapted.predict_proba(TARGET), atol=1e-5)


@pytest.mark.parametrize("method", methods.METHOD_NAMES)
def test_a_last_batch_of_one_a_class_of_one_and_a_target_of_one_work(method):
    X, y, target = samples.make_features(257)
    y[0] = 3
    adapted = Classifier(method=method).fit(X, y, target=target[:1])
    np.testing.assert_allclose(adapted.predict_proba(target).sum(axis=1), 1, atol=1e-5)
    assert adapted.classes_.tolist() == [0, 1, 2, 3]


def test_classes_are_matched_by_name_when_some_are_missing(model):
    result = model.evaluate(X[Y > 0][::-1], NAMES[Y][Y > 0][::-1])
    assert (result.accuracy, list(result.per_class)) == (1, ["dog", "fox"])


def test_a_class_that_the_model_lacks_is_named_and_never_renumbered(model, caplog):
    result = model.evaluate(X, np.array(["ant", "dog", "fox"])[Y])
    assert "lacks the classes 'ant'" in caplog.text
    assert [score.accuracy for score in result.per_class.values()] == [0, 1, 1]
    assert (result.confusions[0].true, result.confusions[0].predicted) == ("ant", "cat")


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        ([2, 10], ["2", "10"]),
        (["2", "10"], [2.0, 10.0]),
        ([2.0, 10.0], ["2", "10"]),
        ([False, True], ["FALSE", "TRUE"]),
        (["caf\u00e9", "tea"], ["cafe\u0301", "tea"]),
        (["a", "a "], ["a", "a "]),
    ],
)
def test_labels_match_classes_across_types_and_unicode_forms(trained, given):
    X, y, _ = samples.make_features(class_count=2)
    model = Classifier().fit(X, np.array(trained)[y])
    assert model.score(X, np.array(given)[y]) == 1
    assert model.adapt(X, labels=dict(enumerate(given))).adaptation_.n_labelled == 2


def test_unknown_is_the_correct_prediction_for_a_missing_class(model):
    model = model.adapt(X, unknown=True)
    assert model.classes_.tolist() == ["cat", "dog", "fox", "unknown"]
    result = model.evaluate(X, np.array(["ant", "dog", "fox"])[Y])
    assert list(result.per_class) == ["dog", "fox", "unknown"]


def test_only_the_rows_that_labels_name_are_scored(model):
    result = model.evaluate(X, labels={0: "cat", 1: "cat", 2: None})
    assert (result.n, result.accuracy) == (2, 0.5)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda m: Classifier().fit(X, ["cat"] * len(X)), "one class: cat"),
        (lambda m: Classifier().fit(X), "no labels"),
        (lambda m: Classifier().fit(X, Y[1:]), "90 rows, but y has 89"),
        (lambda m: Classifier().fit(X[:3], ["cat", "dog", np.nan]), "y holds NaN"),
        (lambda m: Classifier().fit(X, Y + 0.5), "one class label for each row"),
        (lambda m: Classifier().fit(X, Y.astype("datetime64[D]")), "not datetime64"),
        (lambda m: Classifier(method="magic").fit(X, Y), "unknown method 'magic'"),
        (lambda m: Classifier(method="cotrained").fit(X, Y), "--target"),
        (lambda m: Classifier(random_state=-1).fit(X, Y), "seed must be from 0"),
        (lambda m: Classifier().fit(X, Y, target=X[:, :5]), "5 features, but the source has 12"),
        (lambda m: m.predict(X[:, :5]), "5 features, .* expecting 12"),
        (lambda m: m.adapt(X[:, :5]), "5 features, .* expecting 12"),
        (lambda m: m.adapt(np.where(X[4, 7] == X, np.nan, X)), "NaN in row 4, column 7"),
        (lambda m: m.adapt(X, method="bnc"), "train again with --method bnc"),
        (lambda m: m.adapt(X, method="none", unknown=True), "only the method auto"),
        (lambda m: m.adapt(X, labels={90: "cat"}), "not in the data: '90'"),
        (lambda m: m.adapt(X, labels={0: "cat", "./0": "dog"}), "both 'cat' and 'dog'"),
        (lambda m: m.adapt(X, labels=Y), "a mapping from path or row index"),
        (lambda m: m.predict(Image.new("RGB", (8, 8))), "cannot take images"),
        (lambda m: m.evaluate(X, Y), "no label names a class"),
        (lambda m: m.suggest(X, 0), "at least 1"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(model, invalid_call, message):
    with pytest.raises(BncError, match=message):
        invalid_call(model)


def test_refitting_discards_the_earlier_adaptation(model):
    assert not hasattr(model.adapt(TARGET).fit(X, Y), "adaptation_")


def test_a_random_sample_is_repeatable_and_has_no_row_twice(model):
    sample = model.suggest(X, 20, random=True)
    assert len(set(sample)) == 20
    assert sample == model.suggest(X, 20, random=True)
    assert sample != model.suggest(X, 20, random=True, random_state=1)


def test_directories_paths_and_images_in_memory_give_the_same_labels(photos):
    model, _, field = photos
    adapted, files = model.adapt(field), sorted(field.glob("*/*.png"))
    expected = [file.parent.name for file in files]
    for data in field, files, [Image.open(file) for file in files]:
        assert adapted.predict(data).tolist() == expected


def test_an_unreadable_image_keeps_its_row_and_shifts_no_label(photos):
    model, _, field = photos
    (field / "blue/0.png").write_bytes(b"")
    assert model.predict(field)[:2].tolist() == [None, "blue"]
    assert np.isnan(model.predict_proba(field)).any(axis=1).tolist() == [True] + [False] * 23
    assert model.evaluate(field).n == 23

    labels = {field / "blue/0.png": "blue", field / "green/0.png": "red"}
    adapted = model.adapt(field, labels=labels)
    assert adapted.adaptation_.n_labelled == 1
    assert adapted.predict(field)[8] == "red"


def test_a_model_trained_on_embedded_features_still_takes_images(photos, tiny_backbone):
    model, studio, field = photos
    from_features = Classifier().fit(bnc.embed(studio, backbone=tiny_backbone))
    np.testing.assert_array_equal(from_features.predict_proba(field), model.predict_proba(field))


def test_features_from_another_backbone_of_the_same_width_are_refused(
    photos, tiny_backbone, tmp_path
):
    model, studio, field = photos
    other = bnc.embed(field, backbone=tiny_backbone)
    other.backbone["revision"] = "other weights"
    with pytest.raises(BncError, match="come from the backbone"):
        model.predict(other)
    with pytest.raises(BncError, match="come from the backbone"):
        Classifier(tiny_backbone).fit(studio, target=other)


def test_a_moved_backbone_directory_can_be_passed_to_load(tiny_backbone, tmp_path, empty_cache):
    studio, _ = samples.write_photos(tmp_path)
    old = shutil.copytree(tiny_backbone, tmp_path / "old")
    Classifier(old).fit(studio).save(tmp_path / "model")
    new = old.rename(tmp_path / "new")
    cache.clear_cache(backbones=True)
    with pytest.raises(BncError, match="old"):
        bnc.load(tmp_path / "model").predict(studio)
    assert bnc.load(tmp_path / "model", backbone=new).score(studio) == 1
