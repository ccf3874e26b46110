"""Simulate `check`, `calibrate` and `suggest --class`, for docs/results/gate.md.

A population is one scenario of one shift, with a model adapted to it without labels. The true
figures are those of all its rows.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from benchmarks.harness import Cells, Experiment, Job, Record, format_percents, run_script
from benchmarks.shifts import REAL, SPECIALISED, Shift
from bnc.benchmark import SCENARIOS
from bnc.errors import BncError
from bnc.estimation.gate import Check, Requirements
from bnc.features import FeatureSet
from bnc.pipeline.calibration import Objective, calibrate_model
from bnc.pipeline.checking import check_model, predict_baseline
from bnc.pipeline.suggestion import suggest_rows

_SHIFTS = {"all": list(dict.fromkeys(s for group in (REAL | SPECIALISED).values() for s in group))}
_SOLAR = {"solar": [Shift("solar", "mono", "poly"), Shift("solar", "poly", "mono")]}
_LABEL_COUNTS = (10, 30, 100, 300)
_RUN_COUNT = 12
_FIGURES = ("accuracy", "recall", "precision", "prevalence", "difference")
_RARE_PREVALENCE = 0.05
_MISS_COST = 20


def tabulate_intervals(experiment: Experiment) -> Cells:
    """In % of runs: how often each 90% interval holds, over every scenario and 10 to 300 labels.

    A class's figures are those of one class, drawn at random in each run. The difference is from
    the unadapted model. Width is the mean ratio of the accuracy interval's width to
    Clopper-Pearson's on the same labels.
    """
    records = experiment.collect(measure_random_samples, _SHIFTS)
    columns = [f"{figure} holds" for figure in _FIGURES]
    cells = [["labels", "runs", *_FIGURES, "width"]]
    for key in "data_set", "labels":
        for name, rows in records.groupby(key):
            coverage = format_percents(*rows[columns].mean())
            cells.append([str(name), f"{len(rows):,}", *coverage, f"{rows.width.mean():.2f}"])
    return cells


def tabulate_false_passes(experiment: Experiment) -> Cells:
    """In % of the same runs: passes of a requirement that is just above the true figure.

    For the baseline, it is how often the lower bound exceeds the true difference. The last two
    columns are for a required accuracy 5 points above the true one: how often `check` gives a
    confidence level, and how often it gives one whose predictions miss the requirement.
    """
    records = experiment.collect(measure_random_samples, _SHIFTS)
    names = ["accuracy", "recall", "precision", "baseline"]
    columns = [*(f"{name} passes" for name in names), "level given", "level false"]
    cells = [["labels", *names, "level given", "level false"]]
    for key in "data_set", "labels":
        for name, rows in records.groupby(key):
            cells.append([str(name), *format_percents(*rows[columns].mean())])
    return cells


def tabulate_selected(experiment: Experiment) -> Cells:
    """In % of runs: how often each interval holds when labels were chosen by `suggest`.

    `check` gets the labels alone, with no record of how they were chosen. The targets are whole.
    """
    records = experiment.collect(measure_selected_samples, _SHIFTS)
    columns = [f"{figure} holds" for figure in _FIGURES[:-1]]
    cells = [["labels", "runs", *_FIGURES[:-1]]]
    for name, rows in records.groupby("labels", sort=False):
        cells.append([str(name), f"{len(rows):,}", *format_percents(*rows[columns].mean())])
    return cells


def tabulate_calibration(experiment: Experiment) -> Cells:
    """In % of runs: how often `calibrate` sets a point, and how often that point delivers.

    The labels are 10 to 300 random ones from one half of each scenario, and the class is that of a
    random image. The point is scored on every image that was not labelled. Where `calibrate` sets
    none, it says why.
    """
    records = experiment.collect(measure_calibration, _SHIFTS)
    cells = [["objective", "runs", "sets a point", "delivers"]]
    for name, rows in records.groupby("objective", sort=False):
        figures = format_percents(rows.delivers.notna().mean(), rows.delivers.mean())
        cells.append([str(name), f"{len(rows):,}", *figures])
    return cells


def tabulate_cost(experiment: Experiment) -> Cells:
    """Cost per 100 unlabelled solar cells, where a missed defect costs 20 false alarms.

    The model has learnt 50 suggested labels, and is calibrated on further random ones. The best
    threshold is chosen with every label.
    """
    records = experiment.collect(measure_cost, _SOLAR)
    means = records.groupby(["shift", "labels"])[["before", "after", "best"]].mean()
    rows = [
        [f"{shift}, {count}", *(f"{100 * x:.0f}" for x in row)]
        for (shift, count), row in means.iterrows()
    ]
    return [["labels", "uncalibrated", "calibrated", "best threshold"], *rows]


def tabulate_rare_class(experiment: Experiment) -> Cells:
    """How many times as many of a class as chance `suggest --class` finds.

    The class is thinned to 5% of the target, which the model is then adapted to, without labels.
    There are as many suggestions as images of the class, so the most possible is 20. Each figure is
    a mean over eight draws of the class and its images.
    """
    records = experiment.collect(measure_rare_class, _SHIFTS)
    means = records.groupby("shift", sort=False).lift.mean()
    return [["shift", "times chance"], *([str(name), f"{x:.1f}"] for name, x in means.items())]


def measure_random_samples(job: Job) -> Iterator[Record]:
    """Check random samples against requirements that are just false."""
    rng = np.random.default_rng(job.seed)
    for scenario in SCENARIOS:
        features, truth = job.task.sample(scenario)
        model, target = job.task.adapt(features), FeatureSet.from_array(features)
        predictions, confidence = model.head.predict_with_confidence(features)
        baseline = predict_baseline(model, job.task.model, target, {})
        difference = np.mean(predictions == truth) - np.mean(baseline.predictions == truth)
        for count in (count for count in _LABEL_COUNTS if count < len(truth)):
            for _ in range(_RUN_COUNT):
                rows, index = rng.permutation(len(truth))[:count], rng.choice(np.unique(truth))
                true = _compute_figures(predictions, truth, index) | {"difference": difference}
                minimum = min(true["accuracy"] + 0.05, 1)
                check = check_model(
                    model,
                    target,
                    _select_labels(truth, rows),
                    requirements=Requirements(minimum),
                    baseline=baseline,
                )
                intervals = _get_intervals(check, str(model.classes[index]))
                record = {"labels": count, **_score_intervals(intervals, true)}
                for name in "accuracy", "recall", "precision", "difference":
                    is_passed = bool(intervals[name]) and intervals[name][0] > true[name]
                    record[f"{name.replace('difference', 'baseline')} passes"] = is_passed
                level, is_correct = check.gate.min_confidence, predictions == truth
                is_false = level is not None and is_correct[confidence >= level].mean() < minimum
                width = check.estimate.high - check.estimate.low
                yield record | {
                    "level given": level is not None,
                    "level false": is_false,
                    "width": width / _compute_exact_width(is_correct[rows].sum(), count),
                }


def measure_selected_samples(job: Job) -> Iterator[Record]:
    """Check labels from `suggest` and `suggest --class`, alone and with a random sample."""
    rng, truth = np.random.default_rng(job.seed), job.task.labels
    model, target = job.task.adapt(job.task.features), FeatureSet.from_array(job.task.features)
    predictions = model.head.predict(target.features)
    for run in range(_RUN_COUNT):
        index, count = rng.choice(np.unique(truth)), (10, 20, 50)[run % 3]
        true = _compute_figures(predictions, truth, index)
        for command, output in ("suggest", None), ("suggest --class", index):
            chosen = suggest_rows(model, target, count, model.training.seed, output=output)
            for random_count in 0, 80:
                rows = [*chosen, *rng.permutation(len(truth))[:random_count]]
                check = check_model(model, target, _select_labels(truth, np.array(rows)))
                name = f"10 to 50 from `{command}`{', and 80 random' if random_count else ''}"
                intervals = _get_intervals(check, str(model.classes[index]))
                yield {"labels": name, **_score_intervals(intervals, true)}


def measure_calibration(job: Job) -> Iterator[Record]:
    """Calibrate on a sample of one half of each scenario."""
    rng = np.random.default_rng(job.seed)
    for scenario in SCENARIOS:
        features, truth = job.task.sample(scenario)
        model = job.task.adapt(features)
        for count in (count for count in _LABEL_COUNTS if count <= len(truth) // 2):
            for _ in range(_RUN_COUNT):
                half = rng.permutation(len(truth))[: len(truth) // 2]
                index, others = rng.choice(truth), np.setdiff1d(np.arange(len(truth)), half[:count])
                target, labels = (
                    FeatureSet.from_array(features[half]),
                    dict(enumerate(truth[half[:count]])),
                )
                for figure, minimum in (
                    ("recall", 0.8),
                    ("recall", 0.9),
                    ("recall", 0.95),
                    ("precision", 0.8),
                ):
                    objective, delivers = (
                        Objective(f"min_{figure}", model.classes[index], minimum),
                        np.nan,
                    )
                    with suppress(BncError):
                        head = calibrate_model(model, target, labels, objective).head
                        true = _compute_figures(
                            head.predict(features[others]), truth[others], index
                        )
                        delivers = float(not true[figure] < minimum)
                    yield {"objective": f"{figure} {minimum:.0%}", "delivers": delivers}


def measure_cost(job: Job) -> Iterator[Record]:
    """Calibrate for a cost, after learning suggested labels. Class 0 is "defective"."""
    task, rng = job.task, np.random.default_rng(job.seed)
    target, truth, model = (
        FeatureSet.from_array(task.features),
        task.labels,
        task.adapt(task.features),
    )
    learnt = np.array(suggest_rows(model, target, 50, job.seed))
    model = task.adapt(task.features, model, labels=_select_labels(truth, learnt))
    margins = model.head.compute_margins(task.features, np.array([0]))[:, 0]
    for count in 0, 30, 100:
        for _ in range(_RUN_COUNT if count else 1):
            order = rng.permutation(np.setdiff1d(np.arange(len(truth)), learnt))
            objective = Objective("miss_cost", model.classes[0], _MISS_COST)
            point = calibrate_model(
                model, target, _select_labels(truth, order[:count]), objective
            ).operating_point
            scores, is_defective = margins[order[count:]], truth[order[count:]] == 0
            is_flagged = scores >= np.array([0, -point.offset, *scores])[:, None]
            costs = np.where(is_defective, _MISS_COST * ~is_flagged, is_flagged).mean(axis=1)
            yield {"labels": count, "before": costs[0], "after": costs[1], "best": costs.min()}


def measure_rare_class(job: Job) -> Iterator[Record]:
    """Thin one class, and search for it. Of the solar cells, it is always the defects."""
    task, rng = job.task, np.random.default_rng(job.seed)
    for _ in range(8):
        index = 0 if job.shift.data_set == "solar" else rng.choice(task.labels)
        rare, others = (
            rng.permutation(np.flatnonzero(x)) for x in (task.labels == index, task.labels != index)
        )
        rare = rare[: round(len(others) * _RARE_PREVALENCE / (1 - _RARE_PREVALENCE))]
        rows = np.append(rare, others[: round(len(rare) / _RARE_PREVALENCE) - len(rare)])
        model, target = task.adapt(task.features[rows]), FeatureSet.from_array(task.features[rows])
        chosen = suggest_rows(model, target, len(rare), job.seed, output=index)
        yield {"lift": np.mean(np.array(chosen) < len(rare)) * len(rows) / len(rare)}


def _select_labels(truth: np.ndarray, rows: np.ndarray) -> dict[int, int]:
    return dict(zip(rows.tolist(), truth[rows].tolist(), strict=True))


def _compute_figures(predictions: np.ndarray, truth: np.ndarray, index: int) -> dict[str, float]:
    is_correct = pd.Series(predictions == truth)  # The mean of no rows is NaN, with no warning.
    return {
        "accuracy": is_correct.mean(),
        "recall": is_correct[truth == index].mean(),
        "precision": is_correct[predictions == index].mean(),
        "prevalence": np.mean(truth == index),
    }


def _get_intervals(check: Check, name: str) -> dict[str, tuple[float, float] | None]:
    figures = check.per_class[name]
    return {
        "accuracy": (check.estimate.low, check.estimate.high),
        "recall": figures.recall_interval,
        "precision": figures.precision_interval,
        "prevalence": figures.prevalence_interval,
        "difference": check.accuracy_difference_interval,
    }


def _score_intervals(
    intervals: dict[str, tuple[float, float] | None], true: dict[str, float]
) -> Record:
    """An interval that was not given is not counted."""
    return {
        f"{name} holds": float(bounds[0] <= true[name] <= bounds[1]) if bounds else np.nan
        for name, bounds in intervals.items()
    }


def _compute_exact_width(correct_count: int, count: int) -> float:
    low = betaincinv(correct_count, count - correct_count + 1, 0.05) if correct_count else 0
    is_perfect = correct_count == count
    return (1 if is_perfect else betaincinv(correct_count + 1, count - correct_count, 0.95)) - low


if __name__ == "__main__":
    run_script(
        tabulate_intervals,
        tabulate_false_passes,
        tabulate_selected,
        tabulate_calibration,
        tabulate_cost,
        tabulate_rare_class,
    )
