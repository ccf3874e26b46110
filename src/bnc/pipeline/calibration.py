"""Set a model's operating point: how readily it predicts one class.

The point is an offset on that class's logit. It is part of the head, so every prediction and export
honours it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bnc._utils.arrays import softmax
from bnc._utils.logging import logger
from bnc.backbones import RuntimeConfig
from bnc.errors import BncError
from bnc.estimation import bounds
from bnc.estimation.gate import format_label_request
from bnc.features import FeatureSet
from bnc.history import LabelHistory
from bnc.inputs import DataSource, Label, LabelSource
from bnc.model import Criterion, Model, OperatingPoint
from bnc.pipeline.adaptation import compute_class_mix
from bnc.pipeline.evidence import Evidence, LabelSample, collect_evidence, read_evidence

_ROUNDING_MARGIN = 1e-4
"""Keeps the row at the threshold on its side of it, in float32."""


@dataclass(frozen=True)
class CostConfig:
    """The Bayesian Platt scaling that estimates a class's probability from its margin.

    Attributes:
        bin_count: The number of quantile bins of the margin.
        log_slope_deviation: The prior's standard deviation for the logarithm of the slope.
        intercept_deviation: The same for the intercept. The prior is centered on the model.
        curve_weight: The number of labels in a bin that outweigh the fitted curve there.
    """

    bin_count: int = 200
    log_slope_deviation: float = 0.7
    intercept_deviation: float = 2.0
    curve_weight: float = 20


COST_CONFIG = CostConfig()


@dataclass(frozen=True)
class Objective:
    """What an operating point is chosen for.

    Attributes:
        criterion: "min_recall", "min_precision" or "miss_cost".
        label: The class.
        value: The required fraction, or the number of false alarms that one miss costs.
    """

    criterion: Criterion
    label: Label
    value: float

    def __post_init__(self) -> None:
        if self.criterion == "miss_cost" and not 0 < self.value < np.inf:
            raise BncError(f"miss_cost must be a positive number, got {self.value}")
        if self.criterion != "miss_cost" and not 0 < self.value < 1:
            raise BncError(f"{self.criterion} must be in (0, 1), such as 0.9, got {self.value}")


def select_objective[Name: Label](
    min_recall: Mapping[Name, float] | None,
    min_precision: Mapping[Name, float] | None,
    miss_cost: Mapping[Name, float] | None,
) -> Objective:
    """Take the one objective among the arguments of `calibrate`.

    Args:
        min_recall: A class and its required recall.
        min_precision: A class and its required precision.
        miss_cost: A class and the number of false alarms that missing it costs.

    Returns:
        The objective.

    Raises:
        BncError: If there is not exactly one.
    """
    given: dict[Criterion, Mapping[Name, float] | None] = {
        "min_recall": min_recall,
        "min_precision": min_precision,
        "miss_cost": miss_cost,
    }
    objectives = [Objective(key, *item) for key, x in given.items() for item in (x or {}).items()]
    if len(objectives) != 1:
        raise BncError(
            "give exactly one of --min-recall, --min-precision and --miss-cost, for one class; "
            f"got {len(objectives)}"
        )
    return objectives[0]


def calibrate_data(
    model: Model,
    data: DataSource,
    objective: Objective,
    runtime: RuntimeConfig,
    labels: LabelSource | None = None,
) -> Model:
    """Read, sample and embed some data, and set a model's operating point on it.

    Args:
        model: The model. An earlier operating point is replaced.
        data: The data.
        objective: What the point is chosen for.
        runtime: The backbone's precision and device.
        labels: The labels to use. By default, the data's own.

    Returns:
        The model with its new operating point.
    """
    model.find_output(objective.label)
    _, target, class_indices = read_evidence(
        model, data, labels, runtime, use_own_labels=labels is None
    )
    return calibrate_model(model, target, class_indices, objective)


def calibrate_model(
    model: Model, target: FeatureSet, labels: Mapping[int, int], objective: Objective
) -> Model:
    """Set a model's operating point, from the labels that it has not learnt from.

    If they are a random sample, a required recall or precision holds with 95% confidence on images
    like the target's. A cost is minimized in expectation, with no guarantee.

    Args:
        model: The model. An earlier operating point is replaced.
        target: The features.
        labels: The class index, or `UNKNOWN_INDEX`, of some rows.
        objective: What the point is chosen for.

    Returns:
        The model with its new operating point.

    Raises:
        BncError: If the labels are too few to show the requirement at any point.
    """
    model, output = model.remove_operating_point(), model.find_output(objective.label)
    evidence = collect_evidence(model, target, labels)
    sample, name = evidence.build_sample(), str(model.output_labels[output])
    margins = model.head.compute_margins(target.features, np.array([output]))[:, 0].astype(float)
    is_class = evidence.truth[sample.rows] == output
    if objective.criterion == "miss_cost":
        if not len(sample.rows) and not len(model.history):
            raise BncError(
                f"no label measures the model. {format_label_request(50, is_minimum=False)}"
            )
        if not len(sample.rows):
            logger.warning("there are no new labels, so the point rests on the model's confidence")
        population = margins[evidence.is_sampled]
        threshold = _minimize_cost(population, margins[sample.rows], is_class, objective.value)
    else:
        find = _find_recall_point if objective.criterion == "min_recall" else _find_precision_point
        if (found := find(sample, margins[sample.rows], is_class, objective.value)) is None:
            raise BncError(_explain_refusal(evidence, sample, output, name, objective))
        threshold = found
    used = {row: labels[row] for row in sample.rows.tolist()}
    head = model.head.shift_output(output, -threshold)
    point = OperatingPoint(
        label=name,
        criterion=objective.criterion,
        value=float(objective.value),
        offset=-threshold,
        class_mix=compute_class_mix(model, head.predict(target.features[: target.sample_count])),
        labels=LabelHistory().add_labels(target, used, {}),
    )
    return replace(model, head=head, operating_point=point)


def _find_recall_point(
    sample: LabelSample, margins: np.ndarray, is_class: np.ndarray, minimum: float
) -> float | None:
    limit = bounds.find_recall_threshold(sample.trials.select(is_class), margins[is_class], minimum)
    if limit is None:
        return None
    # A lower threshold only adds recall, and down to the next other label it adds no false alarm.
    below = margins[~is_class & (margins < limit)]
    return float(limit + (below.max() if len(below) else limit)) / 2 - _ROUNDING_MARGIN


def _find_precision_point(
    sample: LabelSample, margins: np.ndarray, is_class: np.ndarray, minimum: float
) -> float | None:
    limit = bounds.find_precision_threshold(sample.trials, margins, is_class, minimum)
    if limit is None:
        return None
    return float(margins[margins > limit].min()) - _ROUNDING_MARGIN


def _minimize_cost(
    population: np.ndarray,
    margins: np.ndarray,
    is_class: np.ndarray,
    miss_cost: float,
    config: CostConfig = COST_CONFIG,
) -> float:
    """Labels that were selected by their margin do not bias this, since it conditions on it."""
    from scipy.special import expit, log_expit

    edges = np.unique(np.quantile(population, np.linspace(0, 1, config.bin_count + 1)))
    edges = np.append(edges[:-1] if len(edges) > 1 else edges, edges[-1] + _ROUNDING_MARGIN)

    def count_by_bin(values: np.ndarray) -> np.ndarray:
        return np.histogram(values.clip(edges[0], edges[-1]), edges)[0]

    positives, negatives = count_by_bin(margins[is_class]), count_by_bin(margins[~is_class])
    slopes, intercepts = np.mgrid[-4:4:41j, -4:4:81j].reshape(2, -1, 1)  # In standard deviations.
    logits = np.exp(config.log_slope_deviation * slopes) * (edges[:-1] + edges[1:]) / 2
    logits += config.intercept_deviation * intercepts
    log_likelihood = log_expit(logits) @ positives + log_expit(-logits) @ negatives
    curve = softmax(log_likelihood - (slopes**2 + intercepts**2)[:, 0] / 2) @ expit(logits)
    rates = (positives + config.curve_weight * curve) / (
        positives + negatives + config.curve_weight
    )
    # The cost of leaving each bin below the threshold, less that of flagging it.
    extra_costs = count_by_bin(population) * (miss_cost * rates - (1 - rates))
    return float(edges[np.append(0, extra_costs.cumsum()).argmin()]) - _ROUNDING_MARGIN / 2


def _explain_refusal(
    evidence: Evidence, sample: LabelSample, output: int, name: str, objective: Objective
) -> str:
    is_class = evidence.truth[sample.rows] == output
    count, required = int(is_class.sum()), bounds.count_required_trials(1, objective.value) or 0
    figure = objective.criterion.removeprefix("min_")
    reason = f"no operating point is shown to reach a {figure} of {100 * objective.value:g}% "
    reason += f'for "{name}": '
    if figure == "precision" and count >= 2 * required > 0:
        return f"{reason}too many of its likeliest images are of other classes. Improve the model"
    prevalence = sample.trials.compute_mean(is_class) if count else np.nan
    if np.isnan(prevalence):
        predicted_share = np.mean(evidence.predictions == output) or 0.05
        prevalence = 1 / len(is_class) if len(is_class) > sample.selected_count else predicted_share
    reason += f"that needs at least {required} random labels of the class that the model has not "
    reason += f"learnt from, and there are {count}"
    if sample.selected_count:
        reason += f"; {sample.selected_count} of all the labels are not a random sample"
        count = int((is_class & (sample.trials.weights == sample.trials.max_weight)).sum())
        count *= not sample.trials.unsampled_weight
    missing = required and max(required * (1 + (figure == "precision")) - count, 3) / prevalence
    return f"{reason}. {format_label_request(missing, is_minimum=False)}"
