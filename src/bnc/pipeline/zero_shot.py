"""Models made from class names alone."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from bnc._utils.arrays import compute_mean_top_logit, sample_evaluation_indices, select_rows
from bnc.backbones import Backbone
from bnc.features.prompts import embed_classes
from bnc.inputs import ClassDescription
from bnc.inputs.classes import filter_described
from bnc.methods.teacher import ZERO_SHOT_SCALE, TeacherConfig, compute_name_trust
from bnc.model import Model, TrainingRecord, check_class_count
from bnc.origins import NameOrigin
from bnc.statistics import DomainStatistics, attach_class_statistics


def import_names(classes: Mapping[str, ClassDescription], backbone: Backbone, seed: int) -> Model:
    """Build a zero-shot classifier.

    Args:
        classes: The classes by name.
        backbone: A backbone with a text encoder.
        seed: The model's seed.

    Returns:
        An unadapted model.
    """
    check_class_count(len(classes))
    statistics = _build_classifier(backbone, classes)
    return Model(
        classes=np.array(list(classes)),
        backbone=backbone,
        head=statistics.build_head(),
        source=statistics,
        training=TrainingRecord(seed=seed),
        origin=NameOrigin(statistics),
        descriptions=filter_described(classes),
    )


def select_prompt_template(
    model: Model, features: np.ndarray, config: TeacherConfig, *, has_prior: bool = False
) -> Model:
    """Word a zero-shot model's prompts for a target.

    Args:
        model: A model from `import_names`.
        features: The target's features.
        config: The thresholds for trusting the names.
        has_prior: Whether a class prior is stated, which gives adaptation something to go by.

    Returns:
        The model, with the source statistics from which to adapt to `features`.
    """
    source = model.origin.initial
    assert source and model.backbone
    rows = sample_evaluation_indices(len(features), source.class_count, model.training.seed)
    sample = select_rows(features, rows)
    similarities = source.compute_logits(source.prepare_inputs(sample)) / ZERO_SHOT_SCALE
    if compute_name_trust(similarities, config) >= config.min_trust:
        classes = dict(islice(model.described_classes.items(), source.class_count))
        source = _build_classifier(model.backbone, classes, sample)
    elif not has_prior and compute_mean_top_logit(similarities) < config.contrast_range[1]:
        # No name fits better than another, so adaptation would only replace one guess by another.
        source = attach_class_statistics(source, features)
    return replace(model, source=source)


def _build_classifier(
    backbone: Backbone, classes: Mapping[str, ClassDescription], features: np.ndarray | None = None
) -> DomainStatistics:
    weight = np.ascontiguousarray(ZERO_SHOT_SCALE * embed_classes(backbone, classes, features).T)
    classifier = DomainStatistics(weight, np.zeros(len(classes), "f4"), normalise=True)
    return classifier.attach_views(backbone.view_widths)
