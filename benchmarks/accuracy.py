"""Measure `auto` against not adapting and logistic regression, for docs/results/accuracy.md."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import pandas as pd
from sklearn.linear_model import LogisticRegression

from benchmarks.harness import (
    BACKBONES,
    Cells,
    EmptySelectionError,
    Experiment,
    Job,
    Record,
    average_records,
    format_changes,
    format_percents,
    run_script,
)
from benchmarks.shifts import ALL_GROUPS, DRAW_COUNT, REAL, SPECIALISED, score_model
from bnc import Classifier
from bnc.backbones import DEFAULT_BACKBONE
from bnc.benchmark import SCENARIOS

_METHODS = ["logistic", "none", "auto"]


def tabulate_shifts(experiment: Experiment) -> Cells:
    """With `siglip-base`.

    The first three columns are accuracy in % on the whole target, and the others are `auto` less
    `none`, in points.
    """
    records = experiment.collect(measure_scenarios, REAL | SPECIALISED, seed_count=DRAW_COUNT)
    cells = [["shift", *_METHODS, *SCENARIOS[1:]]]
    for shift, rows in records.groupby("shift", sort=False):
        means = _average_scenarios(rows)
        gains = means["auto"] - means["none"]
        accuracies = format_percents(*means.loc["full", _METHODS])
        cells.append([shift, *accuracies, *format_changes(*gains.iloc[1:])])
    return cells


def tabulate_scenarios(experiment: Experiment) -> Cells:
    """Each cell is the accuracy in % of `logistic` / `none` / `auto`, as a mean over shifts.

    "Worst" is `auto` less `none` in the worst shift and scenario.
    """
    frames = [experiment.collect(measure_scenarios, ALL_GROUPS, seed_count=DRAW_COUNT)]
    with suppress(EmptySelectionError):
        frames.append(experiment.collect(measure_scenarios, SPECIALISED, BACKBONES[1:], DRAW_COUNT))
    cells = [["shifts", *SCENARIOS, "worst"]]
    for (group, backbone), rows in pd.concat(frames).groupby(["group", "backbone"], sort=False):
        means = _average_scenarios(rows)[_METHODS].to_numpy()
        accuracies = [" / ".join(format_percents(*values)) for values in means]
        by_shift = average_records(rows, "shift", "scenario")
        worst = (by_shift["auto"] - by_shift["none"]).min()
        cells.append([f"{group}, {backbone}", *accuracies, *format_changes(worst)])
    return cells


def tabulate_class_names(experiment: Experiment) -> Cells:
    """Accuracy in % on the whole target, as a mean over shifts."""
    means = average_records(experiment.collect(measure_without_names, ALL_GROUPS), "group")
    rows = [
        [f"{row.group}, {DEFAULT_BACKBONE}", *format_percents(row.none, row.auto)]
        for row in means.itertuples()
    ]
    return [["shifts", "without: none", "without: auto"], *rows]


def tabulate_linear(experiment: Experiment) -> Cells:
    """Points gained by adapting scikit-learn's default logistic regression from its weights alone.

    With `siglip-base` and five draws.
    """
    records = experiment.collect(measure_linear_classifier, ALL_GROUPS, seed_count=5)
    cells = [["shifts", *SCENARIOS, "worst"]]
    for group, rows in records.groupby("group", sort=False):
        worst = average_records(rows, "shift", "scenario").gain.min()
        cells.append([group, *format_changes(*_average_scenarios(rows).gain, worst)])
    return cells


def measure_scenarios(job: Job) -> Iterator[Record]:
    """Score the three methods on one draw of each scenario."""
    task = job.task
    for scenario in _list_scenarios(job):
        features, labels = task.sample(scenario, job.seed)
        models = {"logistic": task.logistic, "none": task.model, "auto": task.adapt(features)}
        accuracies = {name: score_model(model, features, labels) for name, model in models.items()}
        yield {"scenario": scenario, **accuracies}


def measure_without_names(job: Job) -> Iterator[Record]:
    """Score a model that was trained without the class names, on the same draw of `full`."""
    task = replace(job.task, source=replace(job.task.source, name_vectors=None))
    features, labels = task.sample("full")
    models = {"none": task.model, "auto": task.adapt(features)}
    yield {name: score_model(model, features, labels) for name, model in models.items()}


def measure_linear_classifier(job: Job) -> Iterator[Record]:
    """Adapt an imported logistic regression to one draw of each scenario."""
    task = job.task.drop_views()
    linear = LogisticRegression(max_iter=500).fit(task.source.features, task.source.labels)
    model = Classifier.from_linear(linear).model_
    for scenario in _list_scenarios(job):
        features, labels = task.sample(scenario, job.seed)
        before, after = (
            score_model(m, features, labels) for m in (model, task.adapt(features, model))
        )
        yield {"scenario": scenario, "gain": after - before}


def _list_scenarios(job: Job) -> tuple[str, ...]:
    """`full` has only one draw."""
    return SCENARIOS if job.seed == 0 else SCENARIOS[1:]


def _average_scenarios(records: pd.DataFrame) -> pd.DataFrame:
    return records.groupby("scenario").mean(numeric_only=True).reindex(list(SCENARIOS))


if __name__ == "__main__":
    run_script(tabulate_shifts, tabulate_scenarios, tabulate_class_names, tabulate_linear)
