"""Models from names, with a mock text tower that maps each prompt to known axes."""

import numpy as np
import pytest

from bnc import Classifier
from bnc.features.prompts import embed_classes
from bnc.inputs import ClassDescription
from bnc.methods.teacher import TeacherConfig
from bnc.pipeline import zero_shot

NAMES, CLASSES, AXES = ["cat", "dog", "owl"], np.arange(120) % 3, np.eye(64, dtype="f4")
SKETCH, PHOTO = 10, 11


@pytest.fixture(autouse=True)
def text_tower(tiny_teacher, empty_cache, monkeypatch):
    """A name has an axis, and in a sketch a second one too."""

    def encode_text(text):
        is_sketch = "sketch" in text
        named = sum(AXES[i] + is_sketch * AXES[3 + i] for i, x in enumerate(NAMES) if x in text)
        return AXES[SKETCH if is_sketch else PHOTO] + named

    monkeypatch.setattr("bnc.features.prompts.encode_texts", lambda _, x: map(encode_text, x))


def make_image_features(kind, signal):
    rows = AXES[kind] + signal * AXES[CLASSES]
    return np.random.default_rng(0).normal(rows, 0.005).astype("f4")


@pytest.mark.parametrize("kind", [SKETCH, PHOTO])
def test_the_prompt_template_matches_the_image_style(tiny_teacher, kind):
    vectors = embed_classes(
        tiny_teacher, dict.fromkeys(NAMES, ClassDescription()), make_image_features(kind, 0.3)
    )
    assert (vectors[:, kind] > 0.5).all() and not vectors[:, SKETCH + PHOTO - kind].any()


def test_adapting_selects_prompts_for_the_current_target_and_does_not_drift():
    named, photos = Classifier.from_names(NAMES), make_image_features(PHOTO, 0.3)
    adapted = named.adapt(make_image_features(SKETCH, 0.3))
    assert adapted.model_.source.weight[SKETCH].all()
    readapted, once = (model.adapt(photos).predict_proba(photos) for model in (adapted, named))
    assert (readapted == once).all()


def test_name_trust_is_computed_on_a_sample_of_a_large_target(monkeypatch):
    shapes, compute_name_trust = [], zero_shot.compute_name_trust

    def record_shape(similarities, config):
        shapes.append(similarities.shape)
        return compute_name_trust(similarities, config)

    monkeypatch.setattr(zero_shot, "compute_name_trust", record_shape)
    rows = np.repeat(make_image_features(SKETCH, 0.3), 100, axis=0)
    model = zero_shot.select_prompt_template(
        Classifier.from_names(NAMES).model_, rows, TeacherConfig()
    )
    assert shapes == [(5000, len(NAMES))]
    assert model.source.weight[SKETCH].all()


def test_a_model_whose_names_match_no_row_is_not_adapted():
    named, rows = Classifier.from_names(NAMES), make_image_features(SKETCH, 0)
    adapted = named.adapt(rows)
    assert (adapted.predict(rows) == named.predict(rows)).all()
    assert adapted.adaptation_.estimate.shift is None and not adapted.adaptation_.estimate.trusted
