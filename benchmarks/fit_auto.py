"""Fit the weights of the accuracy estimate, on all data sets and without each one.

With `--evidence`, it first fits those of `auto`, on the pooled view. It prints the weights fitted
on all the data sets: the defaults of `EstimateConfig` and `PriorConfig`.
"""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special

from benchmarks.harness import BACKBONES, Experiment, build_parser, get_work_directory
from benchmarks.shifts import (
    ALL_SHIFTS,
    DATA_SETS,
    DRAW_COUNT,
    HELD_OUT_AUTO,
    OFFICE,
    PACS,
    REAL,
    SPECIALISED,
    FittedWeights,
    Task,
    build_auto_config,
    load_auto_config,
    write_held_out,
)
from benchmarks.training_tasks import (
    derive_class_subsets,
    derive_mild_shifts,
    generate_synthetic_tasks,
)
from bnc._utils.graph import FeatureGraph
from bnc.backbones import DEFAULT_BACKBONE
from bnc.benchmark import SCENARIOS
from bnc.estimation.accuracy import EstimateConfig, compute_estimate_terms, compute_interval
from bnc.estimation.intervals import TAIL_PROBABILITY, from_log_odds
from bnc.features import FeatureSet
from bnc.methods.class_priors import build_candidates, compute_evidence
from bnc.methods.self_training import TargetSummary
from bnc.pipeline.adaptation import Hyperparameters, adapt_model

_EVIDENCE_DATA_SETS = ["aerial", "blood", "grocery", "solar", *OFFICE, *PACS, "digits", "synthetic"]
"""Adding the other data sets to the fit of the evidence weights made held-out scenarios unsafe."""
_APPLIED_DATA_SETS = {s.data_set for shifts in (REAL | SPECIALISED).values() for s in shifts}
_MAX_ROW_COUNT = 1000
_MAX_DISPUTED_COUNT = 60
_SCENARIO_IMPORTANCE = {"full": 6, "long-tail": 3, "partial": 3, "single": 1, "tiny": 1}
_MARGIN_SLOPE = 12
"""Of the sigmoid that approximates whether a row is correct."""
_TOLERATED_LOSS = 0.005
_LOSS_PENALTY = 7
_RIDGE = 3e-4
_ESTIMATE_RIDGE = 5e-5
_ESTIMATE_FIELDS = "center_weights", "below_weights", "above_weights"


class _Cell(NamedTuple):
    """Identifies the draws that are averaged before a loss is penalized."""

    data_set: str
    backbone: str
    task_name: str
    scenario: str


class _Target(NamedTuple):
    """One draw of a scenario."""

    cell: _Cell
    importance: float
    task: Task
    features: np.ndarray
    labels: np.ndarray


class _Outcome(NamedTuple):
    """The regressors of the estimate for one target, and the true accuracy."""

    cell: _Cell
    importance: float
    terms: dict[str, float]
    accuracy: float


@dataclass(frozen=True)
class _Trial:
    """What the fit of the evidence weights needs of one target.

    Attributes:
        cell: The target's cell.
        importance: The weight of that cell.
        evidence: Shape `(candidate_count, weight_count)`.
        margins: The true class's margin under each candidate, for a sample of the rows that only
            some candidates classify correctly.
        row_fraction: The fraction of the target that each row of `margins` represents.
    """

    cell: _Cell
    importance: float
    evidence: np.ndarray
    margins: np.ndarray
    row_fraction: float


def main() -> None:
    """Run both fits, and optionally store the held-out weights."""
    parser = build_parser(__doc__)
    data_sets = [*DATA_SETS, "synthetic"]
    parser.add_argument("--data-set", nargs="+", choices=data_sets, default=data_sets)
    parser.add_argument("--evidence", action="store_true", help="also fit the evidence weights")
    parser.add_argument("--backbone", nargs="+", choices=BACKBONES, default=[DEFAULT_BACKBONE])
    parser.add_argument("--record", action="store_true", help=f"write {HELD_OUT_AUTO.name}")
    arguments = parser.parse_args()
    if len(arguments.data_set) < 2:
        parser.error("--data-set needs two or more data sets, since each is left out in turn")
    logging.getLogger("bnc").setLevel(logging.ERROR)
    experiment = Experiment(
        arguments.data, get_work_directory(arguments), arguments.data_set, arguments.backbone
    )

    fitted: dict[str, FittedWeights] = {
        excluded: {"evidence_weights": dict(load_auto_config(excluded).priors.evidence_weights)}
        for excluded in (*arguments.data_set, "")
    }
    if arguments.evidence:
        everything = replace(experiment, data_sets=_EVIDENCE_DATA_SETS, backbones=BACKBONES)
        trials = list(map(_build_trial, _sample_targets(everything)))
        for excluded, fields in fitted.items():
            weights = _fit_evidence([trial for trial in trials if trial.cell.data_set != excluded])
            fields["evidence_weights"] = dict(zip(fields["evidence_weights"], weights, strict=True))

    # The estimate learns from how `auto` does on data that it was not fitted on.
    outcomes = [_adapt_target(t, fitted[t.cell.data_set]) for t in _sample_targets(experiment)]
    for excluded, fields in _fit_estimates(outcomes).items():
        fitted[excluded] |= fields

    for name, weights in fitted.pop("").items():
        print(f"{name} = {json.dumps(weights)}")
    if arguments.record:
        write_held_out(HELD_OUT_AUTO, fitted)


def _fit_evidence(trials: list[_Trial]) -> list[float]:
    """Maximize the mean gain over not adapting, less a steep penalty for each cell that loses."""
    _, first_trials, cells = np.unique([t.cell for t in trials], True, True, axis=0)
    mean_by_cell = sparse.csr_array((1 / np.bincount(cells)[cells], (cells, range(len(trials)))))
    importance = np.array([trials[index].importance for index in first_trials], float)
    importance /= importance.sum()
    row_trials = np.repeat(range(len(trials)), [len(t.margins) for t in trials])
    row_fractions = np.array([t.row_fraction for t in trials])[row_trials]
    positions, shape = (row_trials, range(len(row_trials))), (len(trials), len(row_trials))
    sum_by_trial = sparse.csr_array((row_fractions, positions), shape)
    margins = _MARGIN_SLOPE * np.concatenate([t.margins for t in trials])
    evidence = np.stack([t.evidence for t in trials])
    scales = evidence.std(axis=1).mean(axis=0)
    scales[scales < 1e-9] = 1  # A term is constant if, say, every source is balanced.
    evidence, unadapted = evidence / scales, special.expit(margins[:, 0])

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        mixture = special.softmax(evidence @ weights, axis=1)
        correct = special.expit(np.einsum("rc,rc->r", mixture[row_trials], margins))
        gains = mean_by_cell @ (sum_by_trial @ (correct - unadapted))
        losses = np.maximum(-gains - _TOLERATED_LOSS, 0)
        penalty = _LOSS_PENALTY * np.mean(losses + 30 * losses**2)
        loss = penalty - importance @ gains + _RIDGE * weights @ weights
        # Backpropagate through the gains, the mixture and its logits.
        gain_gradient = -importance - _LOSS_PENALTY * (losses > 0) * (1 + 60 * losses) / len(gains)
        slopes = sum_by_trial @ ((correct * (1 - correct))[:, None] * margins)
        mixture_gradient = (mean_by_cell.T @ gain_gradient)[:, None] * slopes
        mean_gradient = (mixture * mixture_gradient).sum(axis=1, keepdims=True)
        gradient = np.einsum("tc,tcw->w", mixture * (mixture_gradient - mean_gradient), evidence)
        return 100 * loss, 100 * (gradient + 2 * _RIDGE * weights)

    # The loss is not convex, so take the best of a few starts.
    results = [
        optimize.minimize(compute_loss_and_gradient, start, jac=True, method="BFGS", tol=1e-3)
        for start in np.random.default_rng(0).normal(0, 0.5, (3, len(scales)))
    ]
    return (min(results, key=lambda result: result.fun).x / scales).round(2).tolist()


def _fit_estimates(outcomes: list[_Outcome]) -> dict[str, FittedWeights]:
    """Fit the estimate without each data set, and on all of them under the key "".

    An interval covers less on a new data set than on those that it was fitted on. So each fit is
    widened by the least factors with which the intervals fitted without each of its own data sets
    cover 90% of that set.
    """
    cells, importance, terms, accuracies = zip(*outcomes, strict=True)
    draw_counts, data_sets = Counter(cells), np.array([cell.data_set for cell in cells])
    weights = np.divide(importance, [draw_counts[cell] for cell in cells])
    # Coverage matters most on the applied data sets.
    weights *= np.where(np.isin(data_sets, list(_APPLIED_DATA_SETS)), 2, 1)
    fits = {
        excluded: _fit_estimate(terms, np.array(accuracies), weights * (data_sets != excluded))
        for excluded in (*dict.fromkeys(data_sets.tolist()), "")
    }

    grid = np.arange(0, 1.01, 0.1).round(1).tolist()

    def measure_intervals(data_set: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the coverage and the width for each pair of log factors, below and above."""
        rows = np.flatnonzero(data_sets == data_set)
        configs = [EstimateConfig(**_widen_estimate(fits[data_set], x, x)) for x in grid]
        intervals = np.array([[compute_interval(terms[row], x) for row in rows] for x in configs])
        low, high = intervals[:, None, :, 1], intervals[None, :, :, 2]
        truth = np.take(accuracies, rows)
        return np.mean((low <= truth) & (truth <= high), axis=2), np.mean(high - low, axis=2)

    measured = {name: measure_intervals(name) for name in fits if name in DATA_SETS}
    widened = {}
    for excluded, fit in fits.items():
        coverages, widths = np.stack([x for name, x in measured.items() if name != excluded], 1)
        shortfall = np.maximum(1 - 2 * TAIL_PROBABILITY - coverages, 0).sum(axis=0)
        best = np.lexsort([widths.mean(axis=0).ravel(), shortfall.ravel()])[0]
        widened[excluded] = _widen_estimate(fit, *(grid[x] for x in divmod(best, len(grid))))
    return widened


def _widen_estimate(weights: FittedWeights, *log_factors: float) -> FittedWeights:
    return weights | {
        field: weights[field] | {"constant": round(weights[field]["constant"] + log_factor, 2)}
        for field, log_factor in zip(_ESTIMATE_FIELDS[1:], log_factors, strict=True)
    }


def _fit_estimate(
    terms: Sequence[dict[str, float]], accuracies: np.ndarray, importance: np.ndarray
) -> FittedWeights:
    """Minimize the smoothed pinball loss of the median and of both ends of the interval."""
    names = [list(getattr(EstimateConfig(), field)) for field in _ESTIMATE_FIELDS]
    center_terms, below_terms, above_terms, (shifted, confidence) = (
        np.array([[row[name] for row in terms] for name in group])
        for group in (*names, ("shifted", "confidence"))
    )
    *boundaries, weight_count = np.cumsum([len(group) for group in names])

    def compute_loss(weights: np.ndarray) -> float:
        center, below, above = np.split(weights, boundaries)
        median = shifted * (center @ center_terms) + (1 - shifted) * confidence
        low, high = median - np.exp(below @ below_terms), median + np.exp(above @ above_terms)
        total = 0.0
        for level, log_odds in (TAIL_PROBABILITY, low), (0.5, median), (1 - TAIL_PROBABILITY, high):
            errors = accuracies - from_log_odds(log_odds)
            total += importance @ ((level - 0.5) * errors + np.hypot(errors, 0.01) / 2)
        return 100 * (total / importance.sum() + _ESTIMATE_RIDGE * weights @ weights)

    best = optimize.minimize(compute_loss, np.zeros(weight_count), method="L-BFGS-B").x.round(2)
    groups = zip(_ESTIMATE_FIELDS, names, np.split(best, boundaries), strict=True)
    return {field: dict(zip(keys, x.tolist(), strict=True)) for field, keys, x in groups}


def _build_trial(target: _Target) -> _Trial:
    statistics = target.task.model.source
    inputs = statistics.prepare_inputs(target.features)
    inliers = inputs[~statistics.find_outliers(inputs)]
    summary = TargetSummary(statistics, inliers, FeatureGraph(inliers, statistics.class_count, 0))
    candidates = build_candidates(summary)
    is_true = np.eye(statistics.class_count, dtype=bool)[target.labels]
    logits = (candidate.layer(inputs) for candidate in candidates.values())
    margins = np.column_stack([x[is_true] - np.where(is_true, -np.inf, x).max(1) for x in logits])
    disputed = margins[(margins > 0).any(axis=1) & (margins <= 0).any(axis=1)]
    row_fraction = max(len(disputed) / _MAX_DISPUTED_COUNT, 1) / len(target.labels)
    sample = disputed[:_MAX_DISPUTED_COUNT]  # The rows are already shuffled.
    evidence = compute_evidence(summary, candidates)
    return _Trial(target.cell, target.importance, evidence, sample, row_fraction)


def _adapt_target(target: _Target, weights: FittedWeights) -> _Outcome:
    model, config = target.task.model, Hyperparameters(auto=build_auto_config(weights))
    adapted, _ = adapt_model(model, FeatureSet.from_array(target.features), config=config)
    inputs = model.source.prepare_inputs(target.features)
    predicted = adapted.head.predict(target.features)
    terms = compute_estimate_terms(model.source, inputs, predicted)
    return _Outcome(target.cell, target.importance, terms, np.mean(predicted == target.labels))


def _sample_targets(experiment: Experiment) -> Iterator[_Target]:
    for data_set in experiment.data_sets:
        for backbone, task, is_derived in _list_tasks(experiment, data_set):
            is_primary = not is_derived and data_set in (*_APPLIED_DATA_SETS, "digits")
            importance = 0.15 if is_derived else 1 if is_primary else 0.5
            importance *= 2 if backbone == DEFAULT_BACKBONE else 1
            # Derived tasks are many and small, so they get the scenarios that differ most.
            for scenario in ("full", "long-tail", "single") if is_derived else SCENARIOS:
                cell = _Cell(data_set, backbone, task.name, scenario)
                for draw in range(1 if scenario == "full" else DRAW_COUNT if is_primary else 4):
                    arrays = (array[:_MAX_ROW_COUNT] for array in task.sample(scenario, draw))
                    yield _Target(cell, importance * _SCENARIO_IMPORTANCE[scenario], task, *arrays)


def _list_tasks(experiment: Experiment, data_set: str) -> Iterator[tuple[str, Task, bool]]:
    """Yield each task's backbone, the task, and whether it is derived from another."""
    if data_set == "synthetic":
        yield from (("", task, False) for task in generate_synthetic_tasks())
    for backbone in experiment.backbones:
        for shift in (shift for shift in ALL_SHIFTS if shift.data_set == data_set):
            task = experiment.load_task(shift, backbone)
            yield backbone, task, False
            for derived in *derive_class_subsets(task), *derive_mild_shifts(task):
                yield backbone, derived, True


if __name__ == "__main__":
    main()
