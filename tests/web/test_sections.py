"""The selection of rows, the confusion matrix and the projection."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

from bnc.web.sections import _compute_tsne, build_sections


def test_each_gallery_holds_the_rows_of_its_criterion(make_content):
    content = make_content(200)
    sections = build_sections(content)
    confidence = content.model.head.compute_probabilities(content.target.features).max(axis=1)
    assert sections.uncertain_rows == np.argsort(confidence)[:24].tolist()
    assert len(set(sections.changed_rows)) == 24
    assert max(sections.changed_rows) < 50
    for summary in sections.classes:
        assert summary.unadapted_count == (content.unadapted_predictions == summary.index).sum()
        assert [row % 3 for row in summary.example_rows] == [summary.index] * 8
        assert (np.diff(content.confidence[summary.example_rows]) < 0).all()


def test_a_large_confusion_matrix_keeps_the_classes_with_errors(make_content):
    classes = [f"c{index:03}" for index in range(100)]
    predictions = np.arange(200) % 100
    predictions[99] = 98
    content = make_content(
        200, classes, labels=np.array(classes * 2), features=np.eye(100)[predictions]
    )
    matrix = build_sections(content).confusion_matrix
    assert (matrix.omitted_count, matrix.names[-2:]) == (60, ["c098", "c099"])
    assert matrix.counts[-1, -3:].tolist() == [1, 1, 0]
    assert (matrix.counts.sum(axis=1) == 2).all()


def test_tsne_preserves_neighbours_and_is_deterministic():
    features = load_digits().data[:300]
    points = _compute_tsne(features)
    assert trustworthiness(features, points) > 0.99  # Two principal components give 0.87.
    assert (_compute_tsne(features) == points).all()


@pytest.mark.parametrize("row_count", [1, 2, 3, 50])
@pytest.mark.filterwarnings("error")
def test_tsne_is_finite_for_few_rows_duplicates_and_huge_values(row_count):
    collinear = np.outer(range(row_count), [1e20, 1e20])
    for features in np.eye(row_count, 3), np.repeat(np.eye(2), row_count, axis=0), collinear:
        points = _compute_tsne(features)
        assert points.shape == (len(features), 2)
        assert np.isfinite(points).all()
