import numpy as np
import pytest

from bnc._utils.arrays import normalize_rows, softmax
from bnc.head import Layer
from bnc.methods.distillation import cross_validate_student, fit_student

CLASS_COUNT, WIDTH = 5, 48
LABELS = np.arange(200) % CLASS_COUNT
ZERO_LAYER = Layer(np.zeros((WIDTH, CLASS_COUNT), "f4"), np.zeros(CLASS_COUNT, "f4"))


def make_features(classes):
    """Unit rows in a cluster for each class."""
    rng = np.random.default_rng(0)
    return normalize_rows(rng.normal(np.eye(WIDTH)[classes] + 0.3, 0.15)).astype("f4")


def compute_accuracy(logits, classes):
    return np.mean(logits.argmax(axis=1) == classes)


def test_a_student_keeps_the_classes_that_the_data_lacks():
    initial = Layer(20 * np.eye(WIDTH, CLASS_COUNT, dtype="f4"), np.zeros(CLASS_COUNT, "f4"))
    two_classes = LABELS % 2
    student = fit_student(
        initial,
        make_features(two_classes),
        softmax(8 * np.eye(CLASS_COUNT, dtype="f4")[two_classes]),
        0,
    )
    assert compute_accuracy(student(make_features(LABELS)), LABELS) > 0.97


def test_agreement_is_measured_on_rows_that_were_held_out():
    initial, inputs = ZERO_LAYER, make_features(LABELS)[:40]
    noise = np.random.default_rng(2).integers(CLASS_COUNT, size=40)
    targets = np.eye(CLASS_COUNT, dtype="f4")
    assert compute_accuracy(fit_student(initial, inputs, targets[noise], 0)(inputs), noise) > 0.9
    assert cross_validate_student(initial, inputs, targets[noise], 0).agreement < 0.5
    assert cross_validate_student(initial, inputs, targets[LABELS[:40]], 0).agreement > 0.95


@pytest.mark.parametrize(("error_count", "is_replaced"), [(0, False), (3, False), (12, True)])
def test_a_layer_is_replaced_only_by_a_student_that_is_significantly_better(
    error_count, is_replaced
):
    initial, inputs = ZERO_LAYER, make_features(LABELS)[:40]
    held_out = cross_validate_student(
        initial, inputs, np.eye(CLASS_COUNT, dtype="f4")[LABELS[:40]], 0
    )
    assert held_out.is_better_than(np.arange(40) >= error_count) == is_replaced
