import numpy as np
import pytest
from synthetic import GaussianClasses

from bnc.methods.base import SourceData
from bnc.methods.source_classifier import fit_source_classifier
from bnc.statistics import (
    DomainStatistics,
    attach_class_statistics,
    copy_class_statistics,
    summarize_domain,
)


@pytest.fixture
def classes():
    return GaussianClasses(separation=10)


@pytest.fixture
def source(classes):
    return fit_source_classifier(SourceData(*classes.sample(100), classes.class_count), seed=0)


def test_label_shift_alone_measures_no_shift(classes, source):
    imbalanced, _ = classes.sample([300, 30] + [0] * 8)
    shifted, _ = classes.sample(30, shift=1)
    assert source.classify_shift(source.prepare_inputs(imbalanced)) == "none"
    assert source.classify_shift(source.prepare_inputs(shifted)) in ("moderate", "large")


def test_attached_statistics_keep_the_classifier_and_measure_no_shift(classes, source):
    features, _ = classes.sample(30, shift=1)
    head = source.build_head()
    attached = attach_class_statistics(
        DomainStatistics(source.weight, source.layer.bias, source.normalise), features
    )
    assert attached.classify_shift(attached.prepare_inputs(features)) == "none"
    logits = attached.build_head().compute_logits(features)
    np.testing.assert_allclose(logits, head.compute_logits(features), atol=1e-4)


def test_copies_of_one_row_give_no_class_means(classes, source):
    features = np.tile(classes.sample(1)[0][0], (20, 1))
    summary = summarize_domain(source, source.build_head(), features)
    assert not summary.has_class_means
    combined = copy_class_statistics(source, summary)
    np.testing.assert_array_equal(combined.class_means, source.class_means)
    np.testing.assert_allclose(combined.layer.bias, summary.layer.bias, atol=1e-5)
