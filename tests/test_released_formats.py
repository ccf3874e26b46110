"""Model files of each released format load completely. Never regenerate the files in fixtures/."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import bnc
from bnc import serialization
from bnc.history import UNKNOWN_INDEX
from bnc.origins import CheckpointOrigin, NameOrigin, Origin, PredictionOrigin

FIXTURES = Path(__file__).parent / "fixtures"
# The origin, method and label count of each fixture of format 2.
FORMAT_2_MODELS = {
    "labels": (Origin, "auto", 12),
    "names": (NameOrigin, "auto", 0),
    "predictions": (PredictionOrigin, "auto", 0),
    "checkpoint": (CheckpointOrigin, "auto", 0),
    "bnc": (Origin, "bnc", 0),
}


@pytest.fixture(autouse=True)
def text_tower(empty_cache, monkeypatch):
    """Random text embeddings, so that adapting a zero-shot model downloads no weights."""
    rng = np.random.default_rng(0)
    monkeypatch.setattr(
        "bnc.features.prompts.encode_texts", lambda _, texts: rng.normal(size=(len(texts), 768))
    )


def read_expected(version, name):
    """Return features, and the released code's adapted and unadapted probabilities for them."""
    with np.load(FIXTURES / f"format-{version}-expected.npz") as arrays:
        features = arrays[f"{name}_features"].astype(np.float32)
        return features, arrays[f"{name}_adapted"], arrays[f"{name}_unadapted"]


def read_contents(file):
    with safetensors.safe_open(file, "numpy") as opened:
        return json.loads(opened.metadata()["bnc"]), safetensors.numpy.load_file(file)


def assert_same_predictions(model, version, name):
    X, adapted, unadapted = read_expected(version, name)
    np.testing.assert_allclose(model.predict_proba(X), adapted, atol=1e-5)
    np.testing.assert_allclose(model.adapt(X, method="none").predict_proba(X), unadapted, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "classes", "backbone"),
    [("auto", ["=1+1", "cat", "dög", "unknown"], "siglip-base"), ("bnc", [0, 10, 20], None)],
)
def test_format_1_gives_the_same_predictions_and_still_adapts(method, classes, backbone):
    model = bnc.load(FIXTURES / f"format-1-{method}.safetensors")
    assert (model.method, model.classes_.tolist(), model.backbone) == (method, classes, backbone)
    assert_same_predictions(model, 1, method)
    X = read_expected(1, method)[0]
    assert np.isfinite(model.adapt(X).predict_proba(X)).all()


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_format_2_gives_the_same_predictions(name):
    assert_same_predictions(bnc.load(FIXTURES / f"format-2-{name}.safetensors"), 2, name)


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_format_2_restores_the_origin_labels_and_adaptation_record(name):
    file = FIXTURES / f"format-2-{name}.safetensors"
    model, (description, _) = bnc.load(file).model_, read_contents(file)
    assert (type(model.origin), model.training.method, len(model.history)) == FORMAT_2_MODELS[name]
    assert model.classes.tolist() == description["classes"]
    record, summary = description["adaptation"], model.adaptation.summary
    assert (model.adaptation.date, summary.n) == (record["date"], record["n"])
    assert summary.estimate.accuracy == record["estimated_accuracy"]
    assert summary.class_mix == record["class_mix"]


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_format_2_round_trips_every_field_and_array(name, tmp_path):
    file = FIXTURES / f"format-2-{name}.safetensors"
    bnc.load(file).save(tmp_path / "model")
    description, tensors = read_contents(tmp_path / "model")
    expected_description, expected_tensors = read_contents(file)
    del expected_description["checksum"]
    expected_description["format_version"] = serialization.FORMAT_VERSION
    assert {key: description[key] for key in expected_description} == expected_description
    assert not any(tensors[key].size for key in tensors.keys() - expected_tensors.keys())
    for key, expected in expected_tensors.items():
        np.testing.assert_array_equal(tensors[key], expected, err_msg=key, strict=True)


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_format_2_still_adapts_and_keeps_its_origin_and_labels(name, tmp_path):
    original = bnc.load(FIXTURES / f"format-2-{name}.safetensors")
    X, expected, _ = read_expected(2, name)
    original.adapt(X).save(tmp_path / "model")
    adapted = bnc.load(tmp_path / "model")
    probabilities = adapted.predict_proba(X)
    assert probabilities.shape == expected.shape and np.isfinite(probabilities).all()
    model = adapted.model_
    assert (type(model.origin), model.adaptation.method, len(model.history)) == FORMAT_2_MODELS[
        name
    ]
    assert model.adaptation.summary.n == len(X)
    np.testing.assert_array_equal(model.history.fingerprints, original.model_.history.fingerprints)
    np.testing.assert_array_equal(
        model.history.class_indices, original.model_.history.class_indices
    )


def test_format_2_restores_descriptions_and_the_unknown_class():
    classifier = bnc.load(FIXTURES / "format-2-labels.safetensors")
    assert classifier.classes_.tolist() == ["bike", "keyboard", "mouse", "speaker", "unknown"]
    assert classifier.model_.descriptions["bike"].description == "two wheels"
    history = classifier.model_.history
    assert history.has_unknown and history.class_indices.tolist().count(UNKNOWN_INDEX) == 1
