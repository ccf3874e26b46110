"""Score a model on labelled data."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from bnc import inputs
from bnc.backbones import RuntimeConfig
from bnc.estimation.metrics import Evaluation, evaluate_predictions
from bnc.inputs import DataSource, LabelSource
from bnc.model import Model
from bnc.pipeline.evidence import check_not_predictions, collect_evidence


def evaluate_data(
    model: Model,
    data: DataSource,
    runtime: RuntimeConfig,
    *,
    y: ArrayLike | None = None,
    labels: LabelSource | None = None,
) -> Evaluation:
    """Compare a model's predictions with the labels that it has not learnt from.

    If it has learnt them all, they are scored nevertheless, and the result says so.

    Args:
        model: The model.
        data: The data.
        runtime: The backbone's precision and device.
        y: A label for each row, in place of the data's own.
        labels: If given, only the rows that it names are scored.

    Returns:
        The accuracy, overall and by class.
    """
    data = inputs.set_feature_columns(data, model.feature_columns)
    dataset = inputs.read_with_labels(
        data if labels is None else inputs.read_labelled_subset(data, labels), y
    )
    model.check_labels(np.asarray(dataset.labels))
    model = model.match_views(dataset)
    target = model.embed(dataset, runtime)
    target.check_not_empty()
    if y is None:
        check_not_predictions(
            model, dataset, target, data if labels is None else labels, is_data=labels is None
        )
    true_labels = np.asarray(target.labels)
    evidence = collect_evidence(
        model, target, dict(enumerate(model.find_class_indices(true_labels).tolist()))
    )
    is_scored = evidence.is_fresh if evidence.is_fresh.any() else ~evidence.is_fresh
    predictions = model.output_labels.astype(str)[evidence.predictions[is_scored]]
    result = evaluate_predictions(model.map_true_labels(true_labels[is_scored]), predictions)
    learnt_count = int((~evidence.is_fresh).sum())
    return replace(result, n_learnt=learnt_count, is_held_out=learnt_count < len(is_scored))


def score_data(
    model: Model,
    data: DataSource,
    runtime: RuntimeConfig,
    *,
    y: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Compute a model's accuracy.

    Args:
        model: The model.
        data: The data.
        runtime: The backbone's precision and device.
        y: A label for each row, in place of the data's own.
        sample_weight: A weight for each row.

    Returns:
        The weighted accuracy on the readable rows.
    """
    dataset = inputs.read_with_labels(inputs.set_feature_columns(data, model.feature_columns), y)
    if y is None:  # A cross-validation fold may hold only a class that training lacked.
        model.check_labels(np.asarray(dataset.labels))
    model = model.match_views(dataset)
    target = model.embed(dataset, runtime)
    target.check_not_empty()
    truth = model.map_true_labels(np.asarray(target.labels))
    predictions = model.output_labels.astype(str)[model.head.predict(target.features)]
    weights = None if sample_weight is None else np.asarray(sample_weight)[target.indices]
    return float(np.average(truth == predictions, weights=weights))
