"""What `check` requires, what it finds, and why a requirement is not shown to hold.

A requirement holds if the lower bound of its 90% interval reaches it. A pass needs all of them to
hold, so its error probability is at most that of one: 5%.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np

from bnc.errors import BncError, check_fraction
from bnc.estimation.accuracy import Estimate
from bnc.estimation.bounds import count_required_trials
from bnc.estimation.wording import format_count, format_difference
from bnc.statistics import ShiftLevel

MAX_BASELINE_LOSS = 0.02
"""The loss of accuracy against a baseline that the interval must exclude."""
_SHIFT_LEVELS = get_args(ShiftLevel.__value__)

type Bounds = tuple[float, float]


@dataclass(frozen=True)
class Requirements:
    """What a model must be shown to reach. The object is false if it requires nothing.

    Attributes:
        min_accuracy: In [0, 1].
        min_recall: By class, the fraction of its images that the model must find.
        min_precision: By class, the fraction of its predictions that must be correct.
        max_shift: "none", "small" or "moderate". It is the only requirement that needs no labels.
    """

    min_accuracy: float | None = None
    min_recall: Mapping[str, float] = field(default_factory=dict)
    min_precision: Mapping[str, float] = field(default_factory=dict)
    max_shift: str | None = None

    def __post_init__(self) -> None:
        check_fraction("min_accuracy", self.min_accuracy)
        for name in "min_recall", "min_precision":
            for label, minimum in getattr(self, name).items():
                check_fraction(f"{name} of {label}", minimum)
        if self.max_shift not in (None, *_SHIFT_LEVELS[:-1]):
            raise BncError(f"max_shift must be none, small or moderate, got {self.max_shift!r}")

    def __bool__(self) -> bool:
        return self != Requirements()


@dataclass(frozen=True)
class Gate:
    """The verdict on the requirements.

    Attributes:
        min_accuracy: The required accuracy, if any.
        passed: Whether every requirement is shown to hold, in every group.
        min_confidence: Predictions at least this confident are shown to meet `min_accuracy`. None
            if no level is.
        accepted_share: The fraction of predictions that are at least that confident.
        failure_reasons: For each requirement that is not shown to hold, why, and how many labels
            could settle it.
    """

    min_accuracy: float | None
    passed: bool
    min_confidence: float | None
    accepted_share: float
    failure_reasons: list[str]


@dataclass(frozen=True)
class ClassFigures:
    """What the labels show of one class. A figure is None where no label tells.

    Attributes:
        n: The number of labels of the class.
        n_found: How many of those the model predicts correctly.
        recall: The fraction of the class's images that the model finds.
        recall_interval: Its 90% interval.
        precision: The fraction of the predictions of the class that are correct.
        precision_interval: Its 90% interval.
        prevalence: The fraction of the data that truly is of the class.
        prevalence_interval: Its 90% interval.
    """

    n: int = 0
    n_found: int = 0
    recall: float | None = None
    recall_interval: Bounds | None = None
    precision: float | None = None
    precision_interval: Bounds | None = None
    prevalence: float | None = None
    prevalence_interval: Bounds | None = None


@dataclass(frozen=True, kw_only=True)
class Check:
    """The result of `check`, for all the data or for one group.

    Attributes:
        n: The number of rows in the data, less any that were found unreadable.
        n_sampled: How many of those were used.
        n_labelled: The number of labels that measured the model.
        n_selected: How many of those are not a random sample, and so count only for their own rows.
        n_learnt: The number of labels left out because the model has learnt from their images or
            from near-duplicates, in training, adapting or calibrating.
        estimate: The accuracy and its interval.
        shift: From the data that the model was adapted to, or else from its source.
        class_mix: The fraction of rows predicted as each label.
        earlier_class_mix: The same when the model was adapted, or calibrated after that.
        per_class: The figures by class name.
        majority_class: The commonest class, by the labels.
        majority_accuracy: The accuracy of always answering that class.
        beats_majority: Whether the accuracy's interval lies above that.
        accuracy_difference: The accuracy minus the baseline's, if there is one and labels tell.
        accuracy_difference_interval: Its 90% interval, if there is a baseline.
        groups: A result for each group, by name, if the data was grouped.
        gate: The verdict, if anything was required.
    """

    n: int
    n_sampled: int
    n_labelled: int
    n_selected: int
    n_learnt: int
    estimate: Estimate
    shift: ShiftLevel | None
    class_mix: dict[str, float]
    earlier_class_mix: dict[str, float] | None
    per_class: dict[str, ClassFigures]
    majority_class: str | None
    majority_accuracy: float | None
    beats_majority: bool | None
    accuracy_difference: float | None = None
    accuracy_difference_interval: Bounds | None = None
    groups: dict[str, Check] | None = None
    gate: Gate | None = None

    def to_json(self) -> dict[str, Any]:
        """Convert to the output of `bnc check --json`.

        Returns:
            The attributes by name, with those of `estimate` and `gate` inlined.
        """
        fields = self.estimate.to_json() | vars(self) | (vars(self.gate) if self.gate else {})
        fields["source_shift"] = self.estimate.shift
        fields["per_class"] = {name: vars(x).copy() for name, x in self.per_class.items()}
        del fields["estimate"], fields["gate"], fields["groups"]
        if self.accuracy_difference_interval is None:
            del fields["accuracy_difference"], fields["accuracy_difference_interval"]
        if self.groups is not None:
            fields["groups"] = {name: group.to_json() for name, group in self.groups.items()}
        return fields


def list_failures(check: Check, requirements: Requirements, share: float = 1) -> list[str]:
    """Explain each requirement that a result does not show to hold.

    Args:
        check: The figures. Its groups are not examined.
        requirements: The requirements, whose class names are keys of `check.per_class`.
        share: The fraction of the data that `check` describes, which scales the label counts.

    Returns:
        A few sentences for each such requirement.
    """
    random_count, estimate = check.n_labelled - check.n_selected, check.estimate
    reasons = []

    def require(
        name: str, minimum: float, value: float | None, bounds: Bounds | None, rate: float
    ) -> None:
        # `rate` is the fraction of random labels that bear on the figure.
        if bounds and bounds[0] >= minimum:
            return
        reason = f"The {name} is not shown to reach {100 * minimum:g}%: "
        reason += f"it is likely {_format_bounds(bounds)}." if bounds else "no label measures it."
        if bounds and bounds[1] < minimum:
            reasons.append(f"{reason} More labels are unlikely to change that: improve the model.")
            return
        trial_count = rate * random_count if value is not None else 0
        is_promising = value is not None and minimum < value < 1
        required = count_required_trials(
            value if value and is_promising else 1,
            minimum,
            failure_count=trial_count * (1 - (value or 0)),
        )
        count = required and rate and max(required - trial_count, 1) / rate / share
        reasons.append(f"{reason} {format_label_request(count, is_minimum=not is_promising)}")

    if (minimum := requirements.min_accuracy) is not None:
        bounds = (estimate.low, estimate.high) if check.n_labelled else None
        require("accuracy", minimum, estimate.accuracy if random_count else None, bounds, 1)
    for name, minimum in requirements.min_recall.items():
        figures = check.per_class[name]
        rate = figures.prevalence
        rate = rate or (1 / (random_count + 1) if random_count else check.class_mix[name])
        rate = rate or 1 / len(check.per_class)
        require(f'recall of "{name}"', minimum, figures.recall, figures.recall_interval, rate)
    for name, minimum in requirements.min_precision.items():
        figures, rate = check.per_class[name], check.class_mix[name]
        bounds = figures.precision_interval
        if rate:
            require(f'precision of "{name}"', minimum, figures.precision, bounds, rate)
        else:
            reasons.append(f'The precision of "{name}" is undefined: the model never predicts it.')
    if reason := _explain_shift(check.shift, requirements.max_shift):
        reasons.append(reason)
    if reason := _explain_difference(check, random_count, share):
        reasons.append(reason)
    return reasons


def format_label_request(count: float | None, *, is_minimum: bool) -> str:
    """Say how many random labels to add, and with which command.

    Args:
        count: The number of labels, or None if no feasible number would do.
        is_minimum: Whether the count assumes that the model is correct on all of them.

    Returns:
        A sentence.
    """
    if not count:
        return "No feasible number of labels could settle it."
    rounded = math.ceil(count - 1e-6) if count < 100 else 10 * math.ceil(count / 10)
    return (
        f"{'At least' if is_minimum else 'About'} {format_count(rounded, 'more random label')} "
        f"could settle it: `bnc suggest MODEL DATA --random -n {rounded}`."
    )


def _explain_shift(shift: ShiftLevel | None, maximum: str | None) -> str | None:
    if maximum is None:
        return None
    if shift is None:
        return "The shift cannot be measured: that needs 4 images, and a trained or adapted model."
    if _SHIFT_LEVELS.index(shift) > _SHIFT_LEVELS.index(maximum):
        return f"The shift is {shift}, over the maximum of {maximum}: adapt again, then check."
    return None


def _explain_difference(check: Check, random_count: int, share: float) -> str | None:
    bounds, difference = check.accuracy_difference_interval, check.accuracy_difference
    if bounds is None or (check.n_labelled and bounds[0] > -MAX_BASELINE_LOSS):
        return None
    reason = f"A loss of {100 * MAX_BASELINE_LOSS:g} points against the baseline is not excluded: "
    if not check.n_labelled:
        return f"{reason}no label measures it. {format_label_request(30 / share, is_minimum=True)}"
    reason += f"the difference is {format_difference(bounds)}."
    if bounds[1] < -MAX_BASELINE_LOSS:
        return f"{reason} More labels are unlikely to change that: keep the baseline."
    # The distance to the bound shrinks with the square root of the label count.
    center = difference or 0.0
    ratio = (center - bounds[0]) / max(abs(center + MAX_BASELINE_LOSS), 0.005)
    count = np.clip(random_count * (ratio**2 - 1), 30, None) / share
    return f"{reason} {format_label_request(count, is_minimum=not random_count)}"


def _format_bounds(bounds: Bounds) -> str:
    """Round outward, so that a bound just under a requirement never appears to reach it."""
    low, high = math.floor(1000 * bounds[0]) / 10, math.ceil(1000 * bounds[1]) / 10
    return f"{low:g}% to {high:g}%"
