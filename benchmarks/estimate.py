"""Measure the label-free accuracy estimate and unknown classes, for docs/results/trust.md."""

from collections.abc import Iterator

import numpy as np
from sklearn.metrics import recall_score, roc_auc_score

from benchmarks.harness import (
    Cells,
    Experiment,
    Job,
    Record,
    average_records,
    format_percents,
    run_script,
)
from benchmarks.shifts import DRAW_COUNT, OFFICE, PACS, REAL, SPECIALISED, score_model
from bnc.benchmark import SCENARIOS
from bnc.estimation.accuracy import Estimate
from bnc.model import Model

_APPLIED = REAL | SPECIALISED
_ACADEMIC = {"Office-31 and PACS": [*OFFICE["office31"], *PACS["pacs-third"]]}
_ACADEMIC_DRAW_COUNT = 3
_MAIN_SCENARIOS = ["full", "long-tail", "partial"]
_METRICS = ["error", "coverage", "width", "trusted", "falsely trusted"]


def tabulate_summary(experiment: Experiment) -> Cells:
    """Over the scenarios `full`, `long-tail` and `partial`, unless a row says otherwise.

    The backbone is `siglip-base`. The error and the interval's width are in points, and
    the rest in % of runs. "Falsely trusted" is trusted while over 15 points too high.
    """
    records = experiment.collect(measure_estimates, _APPLIED | _ACADEMIC, seed_count=DRAW_COUNT)
    is_main = records.scenario.isin(_MAIN_SCENARIOS)
    is_applied = records.group.isin(list(_APPLIED))
    cells = [["shifts", *_METRICS]]
    for selection, keys in (
        (is_applied & is_main, ["data_set"]),
        (is_applied & is_main, ["group", "backbone"]),
        (is_applied & ~is_main, ["group", "scenario"]),
        (~is_applied, ["group"]),
    ):
        for values, rows in records[selection].groupby(keys, sort=False):
            means = average_records(rows, "shift", "scenario")[_METRICS].mean()
            cells.append([", ".join(values), *format_percents(*means)])
    return cells


def tabulate_shifts(experiment: Experiment) -> Cells:
    """Each shift's whole target, in %.

    AUROC is how well confidence separates correct predictions from wrong ones.
    """
    columns = ["estimate", "low", "high", "AUROC: none", "AUROC: auto"]
    means = (
        experiment.collect(measure_whole_target, _APPLIED)
        .groupby("shift", sort=False)[columns]
        .mean()
    )
    return [
        ["shift", *columns],
        *([shift, *format_percents(*row)] for shift, row in means.iterrows()),
    ]


def tabulate_out_of_distribution(experiment: Experiment) -> Cells:
    """The highest estimate in %, with images of each other real data set.

    A third as many of those are added to the target, and then they replace it.
    """
    records = experiment.collect(measure_other_data, _APPLIED).drop_duplicates(["shift", "other"])
    cells = [["shift", "with other images", "another data set", "reported out of scope"]]
    for shift, rows in records.groupby("shift", sort=False):
        estimates = format_percents(rows.mixed.max(), rows.alone.max())
        cells.append([shift, *estimates, f"{rows.is_reported.sum():.0f} of {len(rows)}"])
    return cells


def tabulate_unknown(experiment: Experiment) -> Cells:
    """In the first two columns, the model lacks a random third of the classes.

    The next two are the points that `--unknown` costs on a target with no unknown class. The last
    three describe the estimate in both cases.
    """
    records = experiment.collect(measure_unknown_classes, _APPLIED | _ACADEMIC)
    rates, metrics = ["known accuracy", "unknown recall"], ["error", "coverage", "falsely trusted"]
    cells = [["shifts", *rates, "closed-set cost", "worst cost", *metrics]]
    for group, group_records in records.groupby("group", sort=False):
        for backbone, rows in group_records.groupby("backbone", sort=False):
            means = rows.reindex(columns=[*rates, "cost", *metrics]).mean().tolist()
            figures = format_percents(*means[:3], rows.cost.max(), *means[3:])
            cells.append([f"{group}, {backbone}", *figures])
    return cells


def tabulate_office_open_set(experiment: Experiment) -> Cells:
    """Accuracy in % on Office-31, with the first 10 classes known and the last 11 unknown."""
    columns = ["known", "unknown", "harmonic mean"]
    records = experiment.collect(measure_office_open_set, OFFICE)
    means = records.groupby("backbone", sort=False)[columns].mean()
    return [
        ["backbone", *columns],
        *([name, *format_percents(*row)] for name, row in means.iterrows()),
    ]


def measure_estimates(job: Job) -> Iterator[Record]:
    """Compare the estimate with the true accuracy, on one draw of each tabulated scenario."""
    is_academic = job.shift.data_set in OFFICE | PACS
    if is_academic and job.seed >= _ACADEMIC_DRAW_COUNT:
        return
    for scenario in _MAIN_SCENARIOS if is_academic else SCENARIOS:
        if scenario != "full" or job.seed == 0:
            features, labels = job.task.sample(scenario, job.seed)
            model = job.task.adapt(features)
            yield {"scenario": scenario} | evaluate_estimate(
                model, score_model(model, features, labels)
            )


def measure_whole_target(job: Job) -> Iterator[Record]:
    """Record the interval and the AUROC, on the draw of `full` that the accuracy tables use."""
    features, labels = job.task.sample("full")
    adapted = job.task.adapt(features)
    estimate = _get_estimate(adapted)
    record = {"estimate": estimate.accuracy, "low": estimate.low, "high": estimate.high}
    for name, model in ("none", job.task.model), ("auto", adapted):
        predicted, confidence = model.head.predict_with_confidence(features)
        record[f"AUROC: {name}"] = roc_auc_score(predicted == labels, confidence)
    yield record


def measure_other_data(job: Job) -> Iterator[Record]:
    """Adapt to the target mixed with one domain of each other real data set, and to that alone."""
    task, rng = job.task, np.random.default_rng(0)
    others = {s.data_set: s for s in REAL["real shifts"] if s.data_set != job.shift.data_set}
    for name, shift in others.items():
        other = job.experiment.load_task(shift, job.backbone).features
        mixed = np.vstack([task.features, rng.permutation(other)[: len(task.features) // 3]])
        alone = _get_estimate(task.adapt(other))
        yield {
            "other": name,
            "mixed": _get_estimate(task.adapt(mixed)).accuracy,
            "alone": alone.accuracy,
            "is_reported": float(alone.out_of_scope),
        }


def measure_unknown_classes(job: Job) -> Iterator[Record]:
    """Adapt with `unknown`, first with every class known, then twice with a third unknown."""
    task, class_count = job.task, job.task.source.class_count
    model = task.adapt(task.features, unknown=True)
    accuracy = score_model(model, task.features, task.labels)
    cost = score_model(task.adapt(task.features), task.features, task.labels) - accuracy
    yield {"cost": cost} | evaluate_estimate(model, accuracy)
    for draw in range(2 if class_count > 2 else 0):
        known = np.sort(
            np.random.default_rng(draw).permutation(class_count)[: class_count * 2 // 3]
        )
        is_known = np.isin(task.labels, known)
        # The output after the last class is "unknown".
        labels = np.where(is_known, np.searchsorted(known, task.labels), len(known))
        model = task.select_classes(known).adapt(task.features, unknown=True)
        is_correct = model.head.predict(task.features) == labels
        yield {
            "known accuracy": is_correct[is_known].mean(),
            "unknown recall": is_correct[~is_known].mean(),
        } | evaluate_estimate(model, is_correct.mean())


def measure_office_open_set(job: Job) -> Iterator[Record]:
    """Run the usual open-set protocol of Office-31."""
    task, known = job.task, np.arange(10)
    is_kept = (task.labels < 10) | (task.labels >= 20)
    features, labels = task.features[is_kept], task.labels[is_kept]
    predicted = task.select_classes(known).adapt(features, unknown=True).head.predict(features)
    known_recall = recall_score(labels, predicted, labels=known, average="macro")
    unknown_recall = np.mean(predicted[labels >= 20] == len(known))
    harmonic_mean = 2 * known_recall * unknown_recall / (known_recall + unknown_recall)
    yield {"known": known_recall, "unknown": unknown_recall, "harmonic mean": harmonic_mean}


def evaluate_estimate(model: Model, true_accuracy: float) -> Record:
    """Compare an adapted model's estimate with its true accuracy."""
    estimate = _get_estimate(model)
    return {
        "error": abs(estimate.accuracy - true_accuracy),
        "coverage": float(estimate.low <= true_accuracy <= estimate.high),
        "width": estimate.high - estimate.low,
        "trusted": float(estimate.trusted),
        "falsely trusted": float(estimate.trusted and true_accuracy < estimate.accuracy - 0.15),
    }


def _get_estimate(model: Model) -> Estimate:
    return model.adaptation.summary.estimate


if __name__ == "__main__":
    run_script(
        tabulate_summary,
        tabulate_shifts,
        tabulate_out_of_distribution,
        tabulate_unknown,
        tabulate_office_open_set,
    )
