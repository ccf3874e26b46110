"""Measure a model as it stands on new data, and pass or fail it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from bnc._utils import arrays
from bnc._utils.logging import logger, silence_logger
from bnc.backbones import RuntimeConfig
from bnc.errors import BncError
from bnc.estimation import bounds
from bnc.estimation.accuracy import Estimate
from bnc.estimation.bounds import Trials, compute_proportion_interval
from bnc.estimation.design import DuplicateFinder
from bnc.estimation.gate import Bounds, Check, ClassFigures, Gate, Requirements, list_failures
from bnc.estimation.intervals import Interval
from bnc.features import FeatureSet
from bnc.history import UNKNOWN_INDEX, deduplicate_rows
from bnc.inputs import DataSource, LabelSource, to_data
from bnc.inputs.groups import DIRECTORY, read_groups
from bnc.inputs.names import format_truncated_list
from bnc.model import Model
from bnc.pipeline.adaptation import (
    DEFAULT_HYPERPARAMETERS,
    Hyperparameters,
    build_estimate,
    compute_class_mix,
    merge_labels,
    run_auto,
)
from bnc.pipeline.evidence import (
    NO_LABEL,
    Evidence,
    LabelSample,
    collect_evidence,
    is_training_data,
    read_evidence,
)
from bnc.pipeline.suggestion import find_learnt_rows
from bnc.pipeline.target import embed_target, read_target, sample_target

MAX_GROUP_COUNT = 200
_NO_REQUIREMENTS = Requirements()


@dataclass(frozen=True)
class Baseline:
    """Another model's answers for the rows of a target.

    Attributes:
        predictions: Its predictions, as outputs of the model under test; shape `(row_count,)`.
        learnt: The class index of each row whose label it has learnt.
    """

    predictions: np.ndarray
    learnt: Mapping[int, int]


class CheckedData(NamedTuple):
    """The result of `check_data`.

    Attributes:
        check: The figures and the verdict.
        target: The rows that were used.
        labels: The class index, or `UNKNOWN_INDEX`, of the labelled ones.
    """

    check: Check
    target: FeatureSet
    labels: dict[int, int]


def check_data(
    model: Model,
    data: DataSource,
    runtime: RuntimeConfig,
    *,
    labels: LabelSource | None = None,
    requirements: Requirements = _NO_REQUIREMENTS,
    group_by: str | None = None,
    baseline: Model | None = None,
    use_own_labels: bool = True,
) -> CheckedData:
    """Read, sample and embed some data, and check a model on it.

    Args:
        model: The model.
        data: The data.
        runtime: The backbone's precision and device.
        labels: Labels that correct or add to the data's own.
        requirements: What must be shown to hold.
        group_by: A column of the data's table, or "directory".
        baseline: A model that this one must be shown to be about as accurate as.
        use_own_labels: Whether the data's own labels are read.

    Returns:
        The result, with its input.
    """
    requirements, data = _resolve_classes(model, requirements), to_data(data)
    if group_by == DIRECTORY and data.class_level is None:
        data = replace(data, class_level=-1)  # The first level holds the groups.
    groups = None if group_by is None else read_groups(data, group_by, labels)
    plan, target, class_indices = read_evidence(
        model, data, labels, runtime, use_own_labels=use_own_labels
    )
    answers = None
    if baseline:
        other = target
        if baseline.backbone != model.backbone or baseline.feature_columns != model.feature_columns:
            with silence_logger():
                other = plan.embed_sample(partial(baseline.embed, runtime=runtime))
        answers = predict_baseline(model, baseline, other, class_indices)
    present = None if groups is None else groups[target.indices]
    check = check_model(
        model, target, class_indices, requirements=requirements, groups=present, baseline=answers
    )
    if groups is not None and (absent := set(groups.tolist()) - {"", *(check.groups or ())}):
        reason = f"No readable image of {format_truncated_list(sorted(absent))} is in the sample: "
        reason += "label some, or check each of those groups on its own."
        logger.warning("%s", reason)
        if gate := check.gate:
            reasons = [*gate.failure_reasons, reason]
            check = replace(check, gate=Gate(gate.min_accuracy, False, None, 0.0, reasons))
    return CheckedData(check, target, class_indices)


def check_model(
    model: Model,
    target: FeatureSet,
    labels: Mapping[int, int] | None = None,
    *,
    requirements: Requirements = _NO_REQUIREMENTS,
    groups: np.ndarray | None = None,
    baseline: Baseline | None = None,
    config: Hyperparameters = DEFAULT_HYPERPARAMETERS,
) -> Check:
    """Measure a model on the labels that it has not learnt from, or estimate its accuracy.

    Args:
        model: The model.
        target: The features.
        labels: The class index, or `UNKNOWN_INDEX`, of some rows.
        requirements: What must be shown to hold.
        groups: The name of each row's group, or "" if it is not known.
        baseline: The answers of a model to compare with.
        config: The hyperparameters of the estimate without labels.

    Returns:
        The result.

    Raises:
        BncError: If there are over `MAX_GROUP_COUNT` groups, or a requirement names no class.
    """
    requirements = _resolve_classes(model, requirements)
    labels, learnt = labels or {}, dict(baseline.learnt) if baseline else {}
    if labels and groups is not None:
        learnt |= _find_source_group(model, target, labels, groups)
    evidence = collect_evidence(model, target, labels, learnt)
    checker = _Checker(model, target, evidence, requirements, baseline, config)
    every_row = np.ones(len(target.features), bool)
    if groups is None:
        return checker.check_rows(every_row)
    names, indices = np.unique(groups, return_inverse=True)
    if len(names) > MAX_GROUP_COUNT:
        raise BncError(
            f"--group-by gives {len(names):,} groups, over the limit of {MAX_GROUP_COUNT}"
        )
    whole = checker.check_rows(every_row, indices)
    results = {str(x): checker.check_rows(indices == i) for i, x in enumerate(names) if x != ""}
    if not whole.gate:
        return replace(whole, groups=results)
    gates = {name: result.gate for name, result in results.items() if result.gate}
    reasons = [f"{name}: {x}" for name, gate in gates.items() for x in gate.failure_reasons]
    # What holds in every group holds in their union, which leaves only rows of no group to cover.
    if "" in names:
        reasons += whole.gate.failure_reasons
    is_accepted = not reasons and requirements.min_accuracy is not None
    level = 0.0 if is_accepted else None
    gate = Gate(requirements.min_accuracy, not reasons, level, float(is_accepted), reasons)
    return replace(whole, groups=results, gate=gate)


def predict_baseline(
    model: Model, baseline: Model, target: FeatureSet, labels: Mapping[int, int]
) -> Baseline:
    """Run a baseline, and match its classes to a model's by name.

    Args:
        model: The model under test.
        baseline: The model to compare with.
        target: The rows, as the baseline's features.
        labels: The labelled rows.

    Returns:
        The baseline's answers.

    Raises:
        BncError: If the baseline takes other features, or shares no class with `model`.
    """
    if target.features.shape[1] != baseline.head.feature_count:
        raise BncError("the baseline takes other features than the model: check both on images")
    outputs = model.find_class_indices(baseline.classes)
    if (outputs < 0).all():
        raise BncError("the baseline has none of the model's classes")
    # Any class that the model lacks is one class here, which can only favour the baseline.
    outputs = np.append(outputs, UNKNOWN_INDEX)
    learnt = find_learnt_rows(baseline, target, labels)
    predictions = outputs[baseline.head.predict(target.features)]
    predictions[predictions == UNKNOWN_INDEX] = len(model.classes)
    return Baseline(predictions, {row: int(outputs[index]) for row, index in learnt.items()})


def estimate_data(model: Model, data: DataSource, runtime: RuntimeConfig) -> Estimate:
    """Estimate a model's accuracy without labels.

    Args:
        model: The model.
        data: The data, whose own labels are never read.
        runtime: The backbone's precision and device.

    Returns:
        The estimate.
    """
    target, _ = embed_target(model, sample_target(model, read_target(model, data)), {}, runtime)
    return check_model(model, target).estimate


@dataclass(frozen=True)
class _Checker:
    # Computes the result for all the rows of a target, or for one group.
    model: Model
    target: FeatureSet
    evidence: Evidence
    requirements: Requirements
    baseline: Baseline | None
    config: Hyperparameters

    def check_rows(self, is_member: np.ndarray, groups: np.ndarray | None = None) -> Check:
        model, target, evidence = self.model, self.target, self.evidence
        sample = evidence.build_sample(is_member, groups)
        sampled_rows = np.flatnonzero(is_member & evidence.is_sampled)
        share = max(len(sampled_rows), 1) / target.sample_count
        rows = sampled_rows if len(sampled_rows) else np.flatnonzero(is_member)
        seed, adaptation = model.training.seed, model.adaptation
        features = target.features[
            rows[arrays.sample_evaluation_indices(len(rows), len(model.classes), seed)]
        ]
        copies = sample.rows[sample.trials.copy_counts > 1].tolist()
        label_count = len(sample.rows) - len(copies) + len(deduplicate_rows(target, copies))
        if label_count:
            estimate = build_estimate(model, features, self._measure_accuracy(sample), label_count)
            estimate = replace(estimate, is_measured=True)
        else:
            estimate = self._estimate_without_labels(rows, features)
        per_class = self._measure_classes(sample, is_member)
        prevalences = {name: x.prevalence for name, x in per_class.items() if x.prevalence}
        majority = max(prevalences, key=lambda name: prevalences[name], default=None)
        reference = (adaptation and adaptation.statistics) or model.source
        summary = adaptation.summary if adaptation else None
        check = Check(
            n=len(sampled_rows) + round(share * target.unsampled_count),
            n_sampled=len(sampled_rows),
            n_labelled=label_count,
            n_selected=min(sample.selected_count, label_count),
            n_learnt=int((is_member & ~evidence.is_fresh & (evidence.truth != NO_LABEL)).sum()),
            estimate=estimate,
            shift=reference.classify_shift(reference.prepare_inputs(features)),
            class_mix=compute_class_mix(model, evidence.predictions[rows]),
            earlier_class_mix=(model.operating_point or summary).class_mix if summary else None,
            per_class=per_class,
            majority_class=majority,
            majority_accuracy=None if majority is None else prevalences[majority],
            beats_majority=None if majority is None else estimate.low > prevalences[majority],
        )
        if self.baseline:
            difference, interval = _split_interval(self._compare(self.baseline, sample))
            check = replace(
                check,
                accuracy_difference=difference if label_count else None,
                accuracy_difference_interval=interval,
            )
        if not (self.requirements or self.baseline):
            return check
        reasons = list_failures(check, self.requirements, share)
        level = self._find_confidence_level(check, sample)
        accepted = 0.0 if level is None else float(np.mean(evidence.confidence[rows] >= level))
        gate = Gate(self.requirements.min_accuracy, not reasons, level, accepted, reasons)
        return replace(check, gate=gate)

    @cached_property
    def _is_correct(self) -> np.ndarray:
        return self.evidence.predictions == self.evidence.truth

    def _measure_accuracy(self, sample: LabelSample) -> Interval:
        trials, is_correct = sample.trials, self._is_correct[sample.rows]
        interval = bounds.compute_accuracy_interval(trials, is_correct)
        if not math.isnan(interval.estimate):
            return interval
        # Only the point estimate may rest on the model's confidence for the unsampled rows.
        expected = self.evidence.confidence[np.isinf(sample.row_weights)].sum()
        total = trials.weights.sum() + trials.unsampled_weight
        accuracy = (trials.weights @ is_correct + expected) / total
        return interval._replace(estimate=float(np.clip(accuracy, interval.low, interval.high)))

    def _estimate_without_labels(self, rows: np.ndarray, features: np.ndarray) -> Estimate:
        model, target = self.model, self.target
        if len(rows) < target.sample_count:
            target = target.select_rows(rows)
            predictions = self.evidence.predictions[rows]
        else:
            predictions = self.evidence.predictions
        if target.sample_count <= arrays.ADAPTATION_SAMPLE_SIZE:  # Beyond, the size has no effect.
            finder = DuplicateFinder(target.features, predictions)
            distinct = finder.find_distinct_rows(np.arange(target.sample_count))
            if len(distinct) < 0.9 * target.sample_count:
                kept = {*model.history.find_rows(target), *distinct.tolist()}
                target = target.select_rows(np.array(sorted(kept)))
        unknown = model.detects_unknown or model.history.has_unknown
        labels = merge_labels(model, target, {})
        summary = model.adaptation and model.adaptation.summary
        stated = summary and summary.class_prior
        prior = np.array([stated.get(x, 0) for x in model.described_classes]) if stated else None
        result = run_auto(model, target, labels, model.training.seed, unknown, self.config, prior)
        interval = result.estimate_head_accuracy(model.head).interval
        return build_estimate(model, features, interval, result.measured_label_count)

    def _measure_classes(
        self, sample: LabelSample, is_member: np.ndarray
    ) -> dict[str, ClassFigures]:
        evidence, trials = self.evidence, sample.trials
        names = self.model.output_labels.astype(str).tolist()
        if not len(trials):
            return dict.fromkeys(names, ClassFigures())
        truth, is_correct = evidence.truth[sample.rows], self._is_correct[sample.rows]
        # The learnt images are part of the data, and may hold most of a rare class.
        is_learnt = is_member & evidence.is_sampled & (evidence.learnt_truth != NO_LABEL)
        all_truth, ones = (
            np.append(truth, evidence.learnt_truth[is_learnt]),
            np.ones(is_learnt.sum()),
        )
        all_trials = replace(
            trials,
            weights=np.append(trials.weights, ones),
            copy_counts=np.append(trials.copy_counts, ones),
        )
        predictions, figures = evidence.predictions[sample.rows], {}
        for index, name in enumerate(names):
            is_class, is_predicted = truth == index, predictions == index
            predicted = trials.select(is_predicted)
            if len(predicted):
                predicted = sample.restrict(evidence.predictions == index)
            figures[name] = ClassFigures(
                int(is_class.sum()),
                int(is_correct[is_class].sum()),
                *_measure_proportion(trials.select(is_class), is_correct[is_class]),
                *_measure_proportion(predicted, is_correct[is_predicted]),
                *_measure_proportion(all_trials, all_truth == index),
            )
        return figures

    def _compare(self, baseline: Baseline, sample: LabelSample) -> Interval:
        evidence = self.evidence
        disagrees = evidence.predictions != baseline.predictions
        rows = sample.rows[disagrees[sample.rows]]
        was_correct = baseline.predictions[rows] == evidence.truth[rows]
        is_compared = evidence.is_sampled & (sample.row_weights > 0)
        return bounds.compute_difference_interval(
            sample.restrict(disagrees),
            self._is_correct[rows].astype(int) - was_correct,
            int(disagrees[is_compared].sum()),
            max(int(is_compared.sum()), 1),
        )

    def _find_confidence_level(self, check: Check, sample: LabelSample) -> float | None:
        minimum = self.requirements.min_accuracy
        if minimum is None or not check.n_labelled:
            return None
        if check.estimate.low >= minimum:
            return 0.0
        # A predictions file has six digits, and `accepted` compares those.
        confidence = self.evidence.confidence[sample.rows].astype(float).round(6)
        is_correct = self._is_correct[sample.rows]
        level = bounds.find_precision_threshold(sample.trials, confidence, is_correct, minimum)
        return None if level is None or level < 0 else round(level + 1e-6, 6)


def _find_source_group(
    model: Model, target: FeatureSet, labels: Mapping[int, int], groups: np.ndarray
) -> dict[int, int]:
    """Return the labels of any group that is the model's training set."""
    names, sizes = np.unique(groups[: target.sample_count], return_counts=True)
    for name in names[np.isclose(sizes, model.training.row_count, 0.02)]:
        rows = np.flatnonzero(groups == name)
        if is_training_data(model, target.select_rows(rows)):
            logger.warning(
                "the model was trained on the group %s, so its labels are left out", name
            )
            return {row: labels[row] for row in rows.tolist() if row in labels}
    return {}


def _measure_proportion(
    trials: Trials, is_success: np.ndarray
) -> tuple[float | None, Bounds | None]:
    if not len(trials):
        return None, None
    return _split_interval(compute_proportion_interval(trials, is_success))


def _split_interval(interval: Interval) -> tuple[float | None, Bounds]:
    estimate, low, high = interval
    return None if math.isnan(estimate) else estimate, (low, high)


def _resolve_classes(model: Model, requirements: Requirements) -> Requirements:
    """Spell each class as the model does."""

    def resolve_names(minimums: Mapping[str, float]) -> dict[str, float]:
        return {str(model.output_labels[model.find_output(x)]): minimums[x] for x in minimums}

    return replace(
        requirements,
        min_recall=resolve_names(requirements.min_recall),
        min_precision=resolve_names(requirements.min_precision),
    )
