import math

import numpy as np
import pytest
import torch

from bnc.head import Head, Layer
from bnc.methods.base import SourceData, TargetData
from bnc.methods.shot import ShotMethod, compute_mutual_information, compute_pseudo_labels

SHOT = ShotMethod()
LABELS = np.arange(300) % 3
FEATURES = np.random.default_rng(0).normal(8 * np.eye(12)[LABELS], 1).astype(np.float32)


@pytest.fixture(scope="module")
def state():
    return SHOT.train(SourceData(FEATURES, LABELS, 3), 0)


def test_mutual_information_matches_the_closed_form():
    logits = torch.tensor([[0.75, 0.25], [0.25, 0.75]]).log()
    row_entropy = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25))
    expected = math.log(2) - row_entropy
    assert compute_mutual_information(logits).item() == pytest.approx(expected, abs=1e-6)


def test_confident_predictions_of_one_class_carry_no_information():
    logits = torch.tensor([[30.0, 0.0]] * 4)
    assert compute_mutual_information(logits).item() == pytest.approx(0, abs=1e-6)


def test_label_smoothing_caps_confidence_on_the_source(state):
    confidence = SHOT.build_head(state).compute_probabilities(FEATURES).max(axis=1)
    assert confidence.mean() == pytest.approx(0.9 + 0.1 / 3, abs=0.02)


def test_only_the_bottleneck_adapts(state):
    before = SHOT.build_head(state).layers
    after = SHOT.adapt(state, TargetData(FEATURES + 1), 0).head.layers
    assert not np.allclose(before[0].weight, after[0].weight)
    np.testing.assert_array_equal(before[1].weight, after[1].weight)
    np.testing.assert_array_equal(before[1].bias, after[1].bias)


def test_pseudo_labels_follow_the_clusters_where_the_decision_boundary_splits_one():
    angles = np.radians([-30, -20, -10, 40, 50, 55, 60])
    points = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    head = Head((Layer(np.eye(2), np.zeros(2)), Layer(10 * np.eye(2), np.zeros(2))))
    assert head.compute_logits(points).argmax(axis=1).tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert compute_pseudo_labels(head, points).tolist() == [0, 0, 0, 1, 1, 1, 1]
