"""The adaptation engine: from a model and a target's features to an adapted model."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bnc._utils.arrays import sample_indices
from bnc._utils.logging import logger
from bnc.errors import BncError
from bnc.estimation.accuracy import Estimate
from bnc.estimation.intervals import Interval
from bnc.features import FeatureSet
from bnc.history import UNKNOWN_INDEX, deduplicate_rows
from bnc.methods import DEFAULT_METHOD, NO_ADAPTATION, get_method
from bnc.methods.auto import AutoMethod, AutoResult
from bnc.methods.base import TargetData, TargetLabels
from bnc.methods.config import AutoConfig
from bnc.methods.teacher import TeacherConfig
from bnc.model import UNKNOWN_LABEL, Adaptation, AdaptationRecord, Model

_MAX_COMPARED_ROWS = 10_000
_PRIOR_MESSAGES = {
    "ambiguous": (
        logging.INFO,
        "The predicted classes are uneven, and the data cannot tell a shift from a change of class "
        "prior, so adaptation was conservative. --class-prior or --mixed would settle it",
    ),
    "contradicted by data": (
        logging.WARNING,
        "the data contradicts the stated class prior, so it was given less weight",
    ),
    "contradicted by labels": (
        logging.WARNING,
        "the labels contradict the stated class prior, so it was ignored",
    ),
}


@dataclass(frozen=True)
class Hyperparameters:
    """The hyperparameters of adaptation. Only the scripts that fit them pass other values.

    Attributes:
        auto: Those of `auto` and of the accuracy estimate.
        teacher: Those of the teacher, for models that have no source data.
    """

    auto: AutoConfig = field(default_factory=AutoConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)


DEFAULT_HYPERPARAMETERS = Hyperparameters()


@dataclass(frozen=True)
class TransferResult:
    """What distillation did to a sample of the target, before adaptation.

    Attributes:
        features: The sample's features in the model's new backbone.
        predictions: The original model's predictions for it, in its own backbone.
        agreement: The student's held-out agreement with the teacher. None if none was trained.
    """

    features: np.ndarray
    predictions: np.ndarray
    agreement: float | None


def adapt_model(
    model: Model,
    target: FeatureSet,
    *,
    method: str | None = None,
    seed: int | None = None,
    labels: Mapping[int, int] | None = None,
    unknown: bool = False,
    class_prior: np.ndarray | None = None,
    transfer: TransferResult | None = None,
    config: Hyperparameters = DEFAULT_HYPERPARAMETERS,
) -> tuple[Model, Adaptation]:
    """Adapt a model to a target, and estimate the result's accuracy.

    `auto` always runs, because any other method's head is judged by its agreement with `auto`'s.

    Args:
        model: The model to start from.
        target: The target's features. Its own labels are never read.
        method: By default, the method that the model was trained for.
        seed: By default, the model's.
        labels: The class index, or `UNKNOWN_INDEX`, of some rows of `target`.
        unknown: Whether to add an output for rows of no known class.
        class_prior: The approximate fraction of the target in each of the first classes.
        transfer: The result of any preceding distillation, which has applied `class_prior`.
        config: The hyperparameters.

    Returns:
        The adapted model, and a summary of the adaptation.
    """
    model = discard_operating_point(model)
    method = method or model.training.method
    seed = model.training.seed if seed is None else seed
    # A method that trains its own head takes the pooled output alone.
    target = replace(target, features=target.features[:, : model.head.feature_count])
    features = target.features[: target.sample_count]
    merged = merge_labels(model, target, labels or {})
    unknown |= UNKNOWN_INDEX in merged.class_indices.values() or model.history.has_unknown
    unknown |= method == DEFAULT_METHOD and model.detects_unknown
    result = run_auto(
        model, target, merged, seed, unknown, config, None if transfer else class_prior
    )

    unadapted = model.build_unadapted_head()
    head, interval = result.head, result.interval
    if method != DEFAULT_METHOD:
        head = unadapted
        if method != NO_ADAPTATION:
            head = get_method(method).adapt(model.method_state, TargetData(features), seed).head
            head = model.pad_head(head)
        interval = result.estimate_head_accuracy(head).interval

    history = model.history
    if labels:
        history = history.add_labels(target, merged.class_indices, merged.history_entries)
        history = replace(history, statistics=result.build_next_statistics(), has_unknown=unknown)
    adapted = replace(model, head=head, history=history, adaptation=None)

    predictions = head.predict(features)
    if transfer:
        is_changed = head.predict(transfer.features) != transfer.predictions
    else:
        rows = sample_indices(len(features), _MAX_COMPARED_ROWS, seed)
        is_changed = predictions[rows] != unadapted.predict(features[rows])
    summary = Adaptation(
        method=method,
        n=target.sample_count + target.unsampled_count,
        n_sampled=target.sample_count,
        n_labelled=len(history),
        estimate=build_estimate(
            adapted, result.evaluation_features, interval, result.measured_label_count
        ),
        changed=float(is_changed.mean()),
        class_mix=compute_class_mix(adapted, predictions),
        agreement=transfer.agreement if transfer else None,
        class_prior=None
        if class_prior is None
        else dict(zip(map(str, model.classes), class_prior.tolist(), strict=False)),
        prior_status=result.prior_status if method == DEFAULT_METHOD else None,
    )
    if summary.prior_status:
        logger.log(*_PRIOR_MESSAGES[summary.prior_status])
    if method == NO_ADAPTATION:
        return adapted, summary
    record = AdaptationRecord(method, result.target_statistics, summary)
    return replace(adapted, adaptation=record), summary


@dataclass(frozen=True)
class MergedLabels:
    """A model's earlier labels and any new ones, for the rows of one target.

    Attributes:
        class_indices: The latest label of each distinct labelled row.
        history_entries: The index in `Model.history` of each row that was labelled before.
    """

    class_indices: dict[int, int]
    history_entries: dict[int, int]


def merge_labels(model: Model, target: FeatureSet, labels: Mapping[int, int]) -> MergedLabels:
    """Combine new labels with those that the model has learnt for the same images.

    Args:
        model: The model, with its history.
        target: The rows.
        labels: New class indices by row, which override earlier ones.

    Returns:
        The labels that apply to `target`.
    """
    entries = model.history.find_rows(target, labels)
    latest = {
        row: int(model.history.class_indices[entry])
        for row, entry in entries.items()
        if row not in labels
    }
    latest |= labels
    return MergedLabels({row: latest[row] for row in deduplicate_rows(target, latest)}, entries)


def run_auto(
    model: Model,
    target: FeatureSet,
    labels: MergedLabels,
    seed: int,
    unknown: bool,
    config: Hyperparameters,
    class_prior: np.ndarray | None = None,
) -> AutoResult:
    """Run `auto` from the right starting point.

    If every image that was ever labelled is in `target`, all is learnt again from the source.
    Otherwise it starts from the classifier that the earlier labels produced.

    Args:
        model: The model.
        target: The target's features.
        labels: The labels that apply to `target`.
        seed: The random seed.
        unknown: Whether the result has an output for rows of no known class.
        config: The hyperparameters.
        class_prior: The approximate fraction of the target in each of the first classes.

    Returns:
        The result of `auto`, with its interval widened for the model's origin.
    """
    history, class_count = model.history, len(model.classes)
    has_all_images = len(set(labels.history_entries.values())) == len(history)
    start, starts_with_unknown = model.source, False
    if history.statistics and not has_all_images:
        start, starts_with_unknown = history.statistics, history.has_unknown
    rows = np.array(list(labels.class_indices), int)
    classes = np.array(list(labels.class_indices.values()), int)
    data = TargetData(
        target.features,
        target.sample_count,
        TargetLabels(
            indices=rows,
            classes=np.where(classes == UNKNOWN_INDEX, class_count, classes),
            is_new=has_all_images | ~np.isin(rows, list(labels.history_entries)),
        ),
        unknown=unknown and not starts_with_unknown,
        new_classes=range(start.class_count - starts_with_unknown, class_count),
        class_prior=class_prior,
        original=None if start is model.source else model.source,
    )
    result = AutoMethod(config.auto).adapt(start, data, seed)
    label_count = max(result.measured_label_count, len(history))
    return model.origin.widen_interval(result, model.source, label_count, config.teacher)


def discard_operating_point(model: Model) -> Model:
    """Remove an operating point, which does not hold for a new head, and say so.

    Args:
        model: The model that is about to be adapted.

    Returns:
        The model as it was before `calibrate`.
    """
    if point := model.operating_point:
        logger.warning(
            "adapting discards the operating point: set it again with `bnc calibrate --%s %s=%g`",
            point.criterion.replace("_", "-"),
            point.label,
            point.value,
        )
    return model.remove_operating_point()


def select_method(model: Model, method: str | None, *, has_labels: bool, unknown: bool) -> str:
    """Choose the method, and reject impossible requests before any image is read.

    Args:
        model: The model to adapt.
        method: The requested method, if any.
        has_labels: Whether labels are given.
        unknown: Whether unknown classes are requested.

    Returns:
        The method's name.

    Raises:
        BncError: If the model was not trained for the method, or the method lacks a feature.
    """
    trained_for, has_history = model.training.method, model.history.statistics is not None
    method = method or (DEFAULT_METHOD if has_history or model.detects_unknown else trained_for)
    get_method(trained_for)  # Reports a missing extra.
    if method != trained_for and not get_method(method).uses_statistics:
        raise BncError(
            f"this model was trained for {trained_for}, and {method} trains a head of its own: "
            f"train again with --method {method}"
        )
    if method != DEFAULT_METHOD and (has_labels or unknown):
        raise BncError(
            f"only the method {DEFAULT_METHOD} takes labels or unknown classes, not {method}: "
            f"add --method {DEFAULT_METHOD}"
        )
    if method != DEFAULT_METHOD and has_history:
        logger.warning(
            "%s does not use the model's %d labels, which it keeps", method, len(model.history)
        )
    if unknown and UNKNOWN_LABEL in model.classes.tolist():
        raise BncError(
            f"the model already has a class named {UNKNOWN_LABEL!r}: rename it and retrain"
        )
    return method


def build_estimate(
    model: Model, features: np.ndarray, interval: Interval, label_count: int
) -> Estimate:
    """Complete an accuracy interval with the size of the shift.

    Args:
        model: The model that the interval is for.
        features: A sample of the data.
        interval: The accuracy interval.
        label_count: The number of labels that it rests on.

    Returns:
        The estimate.
    """
    source, shift = model.source, None
    if model.origin.has_source_domain:
        shift = source.classify_shift(source.prepare_inputs(features))
    known = model.history.statistics or source
    is_out_of_scope = known.is_out_of_distribution(known.prepare_inputs(features))
    return Estimate(*interval, shift, label_count, is_out_of_scope)


def compute_class_mix(model: Model, predictions: np.ndarray) -> dict[str, float]:
    """Count predictions.

    Args:
        model: The model that made them.
        predictions: Output indices.

    Returns:
        The fraction of the predictions that each label has, largest first.
    """
    fractions = np.bincount(predictions, minlength=model.head.output_count) / len(predictions)
    labels = model.output_labels
    return {str(labels[i]): float(fractions[i]) for i in np.argsort(-fractions, kind="stable")}
