"""Measure what a few labels and a stated class prior do, for docs/results/labels.md."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from benchmarks.estimate import evaluate_estimate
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
from benchmarks.shifts import DRAW_COUNT, PACS, REAL, SPECIALISED, score_model
from bnc.benchmark import SCENARIOS
from bnc.features import FeatureSet
from bnc.pipeline.suggestion import suggest_rows

_GROUPS = REAL | SPECIALISED
_LABEL_COUNT = 50


def tabulate_gain(experiment: Experiment) -> Cells:
    """Accuracy in % on the images that were not labelled.

    It is a mean over three seeds for suggested labels and ten for random ones. Those images differ
    from row to row, and so does the accuracy without labels. At most three quarters of a target are
    labelled. The last three columns describe the estimate.
    """
    frames = [experiment.collect(measure_random_labels, _GROUPS, seed_count=10)]
    with suppress(EmptySelectionError):
        frames.insert(0, experiment.collect(measure_suggested_labels, _GROUPS, seed_count=3))
    cells = [["labels", "without", "with", "worst shift", "error", "coverage", "width"]]
    for group, records in pd.concat(frames).groupby("group", sort=False):
        for labels, rows in records.groupby("labels", sort=False):
            shifts = average_records(rows, "shift")
            accuracies = format_percents(shifts.before.mean(), shifts.after.mean())
            worst = format_changes((shifts.after - shifts.before).min())
            estimate = format_percents(*shifts[["error", "coverage", "width"]].mean())
            cells.append([f"{group}, {labels}", *accuracies, *worst, *estimate])
    return cells


def tabulate_shifts(experiment: Experiment) -> Cells:
    """Accuracy in % with `siglip-base`.

    The prior is the true one, rounded to 5%. With random labels, it is a mean over ten draws, on
    the other images.
    """
    priors = experiment.collect(measure_priors, _GROUPS).groupby("shift", sort=False)
    records = experiment.collect(measure_random_labels, _GROUPS, seed_count=10)
    labelled = records.pivot_table("after", "shift", "labels", sort=False).iloc[:, 1:]
    means = priors[["none", "auto", "true prior"]].mean().join(labelled)
    rows = [[shift, *format_percents(*values)] for shift, values in means.iterrows()]
    return [["shift", *means.columns], *rows]


def tabulate_priors(experiment: Experiment) -> Cells:
    """Accuracy in % on the whole target, as a mean over shifts. The true prior is rounded to 5%."""
    frames = [
        experiment.collect(measure_priors, SPECIALISED, BACKBONES),
        experiment.collect(measure_priors, REAL),
        experiment.collect(measure_priors, PACS, ["resnet50"]),
    ]
    means = pd.concat(frames).groupby(["group", "backbone"], sort=False).mean(numeric_only=True)
    means = means.drop(columns="seed")
    rows = [[", ".join(keys), *format_percents(*values)] for keys, values in means.iterrows()]
    return [["shifts", *means.columns], *rows]


def tabulate_scenarios(experiment: Experiment) -> Cells:
    """Points gained over adapting without labels, on the other images, as a mean of ten draws.

    50 random images are labelled, or half of a smaller target.
    """
    records = experiment.collect(measure_scenarios, _GROUPS, seed_count=DRAW_COUNT)
    means = records.pivot_table("gain", "shift", "scenario", sort=False)
    rows = [[shift, *format_changes(*values)] for shift, values in means.iterrows()]
    return [["shift", *means.columns], *rows]


def tabulate_settings(experiment: Experiment) -> Cells:
    """Points that a model with earlier labels gains, once the labelled images are gone.

    It is trained on half of the source, and adapted to half of the target with 50 random labels.
    On the target's other half, the baseline is giving those labels again. On the source's other
    half, and on both together, it is the model without labels. Means over three seeds; a source of
    one image per class is not split.
    """
    records = experiment.collect(measure_settings, _GROUPS, seed_count=3)
    means = average_records(records, "shift").drop(columns="seed").set_index("shift")
    rows = [[shift, *format_changes(*values)] for shift, values in means.iterrows()]
    return [["shift", *means.columns], *rows]


def measure_suggested_labels(job: Job) -> Iterator[Record]:
    """Label the rows that `suggest` selects."""
    return _measure_labels(job, is_random=False)


def measure_random_labels(job: Job) -> Iterator[Record]:
    """Label the rows that `suggest --random` selects."""
    return _measure_labels(job, is_random=True)


def measure_priors(job: Job) -> Iterator[Record]:
    """Adapt without a prior, with the true one and with the uniform one."""
    task, class_count = job.task, job.task.source.class_count
    features, labels = task.sample("full")
    rounded = np.round(20 * np.bincount(labels, minlength=class_count) / len(labels))
    uniform = np.full(class_count, 1 / class_count)
    stated = rounded / rounded.sum() if rounded.any() else uniform
    models = {
        "none": task.model,
        "auto": task.adapt(features),
        "true prior": task.adapt(features, class_prior=stated),
        "`--mixed`": task.adapt(features, class_prior=uniform),
    }
    yield {name: score_model(model, features, labels) for name, model in models.items()}


def measure_scenarios(job: Job) -> Iterator[Record]:
    """Label the first rows of one draw of each scenario, whose order is random."""
    for scenario in SCENARIOS[1:]:
        features, labels = job.task.sample(scenario, job.seed)
        count = min(_LABEL_COUNT, len(labels) // 2)
        before, after = (
            score_model(job.task.adapt(features, labels=given), features[count:], labels[count:])
            for given in ({}, _select_labels(labels, range(count)))
        )
        yield {"scenario": scenario, "gain": after - before}


def measure_settings(job: Job) -> Iterator[Record]:
    """Adapt a labelled model to more of the same data, to the source's domain, and to both."""
    rng, source = np.random.default_rng(job.seed), job.task.source
    order = rng.permutation(len(source.labels))
    is_training = np.isin(np.arange(len(order)), order[::2])
    is_training[np.unique(source.labels, return_index=True)[1]] = True
    task = job.task.select_classes(np.arange(source.class_count), is_training)
    held_out = is_training if is_training.all() else ~is_training
    first, second = np.array_split(rng.permutation(len(task.labels)), 2)
    rows = first[: min(_LABEL_COUNT, len(first) // 2)]
    labelled = task.adapt(task.features[first], labels=dict(enumerate(task.labels[rows].tolist())))

    same = task.features[second], task.labels[second]
    original = source.features[held_out], source.labels[held_out]
    both = tuple(map(np.concatenate, zip(same, original, strict=True)))
    again = task.adapt(task.features[[*rows, *second]], labels=dict(enumerate(task.labels[rows])))
    baselines = {
        "same setting": (again, same),
        "source's domain": (task.adapt(original[0]), original),
        "both": (task.adapt(both[0]), both),
    }
    yield {
        name: score_model(task.adapt(data[0], labelled), *data) - score_model(baseline, *data)
        for name, (baseline, data) in baselines.items()
    }


def _measure_labels(job: Job, is_random: bool) -> Iterator[Record]:
    task, target = job.task, FeatureSet.from_array(job.task.features)
    for count in (10, 50, 200) if is_random else (10, 50):
        limit = min(count, len(task.labels) * 3 // 4)
        rows = suggest_rows(task.adapted, target, limit, job.seed, random=is_random)
        updated = task.adapt(task.features, labels=_select_labels(task.labels, rows))
        unlabelled = np.delete(task.features, rows, axis=0), np.delete(task.labels, rows)
        before, after = (score_model(model, *unlabelled) for model in (task.adapted, updated))
        kind = "random" if is_random else "suggested"
        record = {"labels": f"{count} {kind}", "before": before, "after": after}
        yield record | evaluate_estimate(updated, after)


def _select_labels(labels: np.ndarray, rows: Iterable[int]) -> dict[int, int]:
    return {row: int(labels[row]) for row in rows}


if __name__ == "__main__":
    run_script(
        tabulate_gain, tabulate_shifts, tabulate_priors, tabulate_scenarios, tabulate_settings
    )
