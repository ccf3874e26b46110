import numpy as np
import pytest

from bnc._utils.arrays import normalize_rows, softmax
from bnc.methods.teacher import TeacherConfig, append_named_classes, compute_teacher_targets

CLASS_COUNT, WIDTH = 5, 48


def make_features(classes, name_noise=0.01):
    """Unit rows in a cluster for each class, and their similarities with the names."""
    rng = np.random.default_rng(0)
    inputs = normalize_rows(rng.normal(np.eye(WIDTH)[classes] + 0.3, 0.15)).astype("f4")
    return inputs, rng.normal(0.1 * np.eye(CLASS_COUNT)[classes], name_noise).astype("f4")


def make_probabilities(classes, margin, bias=0.0):
    logits = np.random.default_rng(1).normal(margin * np.eye(CLASS_COUNT)[classes])
    return softmax(logits + bias * np.eye(CLASS_COUNT)[0]).astype("f4")


def compute_accuracy(logits, classes):
    return np.mean(logits.argmax(axis=1) == classes)


LABELS = np.arange(200) % CLASS_COUNT
UNIFORM = np.bincount(LABELS) / len(LABELS)


def test_a_collapsed_classifier_is_overridden():
    probabilities = make_probabilities(LABELS, margin=2, bias=6)
    output = compute_teacher_targets(*make_features(LABELS), probabilities, 0)
    assert (
        compute_accuracy(probabilities, LABELS) < 0.3
        and compute_accuracy(output.targets, LABELS) > 0.97
    )


def test_a_classifier_that_is_better_than_the_names_is_kept():
    inputs, similarities = make_features(LABELS, name_noise=0.08)
    output = compute_teacher_targets(inputs, similarities, make_probabilities(LABELS, margin=8), 0)
    assert compute_accuracy(similarities, LABELS) < 0.7 and output.trust == 1
    assert compute_accuracy(output.targets, LABELS) > 0.97


def test_a_single_class_target_is_unchanged_even_if_the_names_are_wrong():
    classes = np.zeros(200, int)
    inputs, similarities = make_features(classes)
    probabilities = make_probabilities(classes, margin=5)
    output = compute_teacher_targets(inputs, np.roll(similarities, 1, axis=1), probabilities, 0)
    assert output.trust == 0 and (output.targets == probabilities).all()


def test_names_that_denote_other_classes_are_not_trusted():
    inputs, similarities = make_features(LABELS)
    probabilities = make_probabilities(LABELS, margin=5)
    wrong, none = (
        compute_teacher_targets(inputs, names, probabilities, 0).targets
        for names in (np.roll(similarities, 1, axis=1), 0 * similarities)
    )
    assert (wrong == none).all()


def test_without_names_a_collapse_is_undone_if_its_clusters_are_well_separated():
    inputs, probabilities = make_features(LABELS)[0], make_probabilities(LABELS, margin=3, bias=3.5)
    output = compute_teacher_targets(inputs, 0 * probabilities, probabilities, 0)
    assert compute_accuracy(output.targets, LABELS) > compute_accuracy(probabilities, LABELS) + 0.3
    assert min(output.uncertainty) > max(
        compute_teacher_targets(*make_features(LABELS), probabilities, 0).uncertainty
    )


def test_close_clusters_change_the_targets_only_if_a_prior_is_stated():
    inputs, probabilities = (
        normalize_rows(make_features(LABELS)[0] + 0.5),
        make_probabilities(LABELS, margin=3, bias=3.5),
    )
    kept, mixed = (
        compute_teacher_targets(inputs, 0 * probabilities, probabilities, 0, class_prior=prior)
        for prior in (None, UNIFORM)
    )
    assert (kept.targets == probabilities).all()
    assert compute_accuracy(mixed.targets, LABELS) > compute_accuracy(probabilities, LABELS) + 0.3


def test_the_names_find_a_class_that_the_classifier_lacks():
    probabilities = softmax(np.log(make_probabilities(LABELS, margin=6)[:, :-1]))
    extended = append_named_classes(probabilities, make_features(LABELS)[1])
    assert (
        extended.sum(axis=1) == pytest.approx(1, abs=1e-5)
        and compute_accuracy(extended, LABELS) > 0.97
    )


def test_trust_follows_the_row_count_range_of_the_config():
    arguments = *make_features(LABELS), make_probabilities(LABELS, margin=5), 0
    config = TeacherConfig(row_count_range=(0, 2 * len(LABELS)))
    assert compute_teacher_targets(*arguments, class_prior=UNIFORM, config=config).trust == 0.5
