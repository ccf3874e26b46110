"""Measure the paper's method, its variants and its claims, as `bnc benchmark` does."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from benchmarks.harness import (
    BACKBONES,
    Cells,
    EmptySelectionError,
    Experiment,
    Job,
    Record,
    format_percents,
    run_script,
)
from benchmarks.shifts import DIGITS, OFFICE, PACS
from bnc.backbones import DEFAULT_BACKBONE
from bnc.benchmark import SCENARIOS, load_domains, run_on_features
from bnc.benchmark.figures import draw_figures, format_findings

_SEED_COUNT = 3
"""`run_on_features` runs all of them, so each shift is one job."""


def tabulate_scenarios(experiment: Experiment) -> Cells:
    """Accuracy in %: the mean over shifts ± its standard deviation over three seeds."""
    records = experiment.collect(measure_scenarios, OFFICE | PACS | DIGITS, BACKBONES)
    cells = [["shifts, backbone, method", *SCENARIOS]]
    for group, group_records in records.groupby("group", sort=False):
        for (backbone, method), rows in group_records.groupby(["backbone", "method"], sort=False):
            accuracies = [_format_accuracy(rows[rows.scenario == name]) for name in SCENARIOS]
            cells.append([f"{group}, {backbone}, {method}", *accuracies])
    return cells


def tabulate_variants(experiment: Experiment) -> Cells:
    """Accuracy in % on Office-31's whole targets with `resnet50`.

    Each is ± the standard deviation over three seeds. A is amazon, D dslr and W webcam.
    """
    records, shifts = experiment.collect(measure_variants, OFFICE, ["resnet50"]), OFFICE["office31"]
    cells = [["method", *(f"{s.source[0]}→{s.target[0]}".upper() for s in shifts), "mean"]]
    for method, rows in records.groupby("method", sort=False):
        accuracies = [_format_accuracy(rows[rows["shift"] == str(shift)]) for shift in shifts]
        cells.append([method, *accuracies, _format_accuracy(rows)])
    return cells


def tabulate_claims(experiment: Experiment) -> Cells:
    """Each measure is taken on the target after adapting, with `resnet50`.

    It is a mean over Office-31's six shifts and three seeds.
    """
    if not experiment.is_selected(Job(experiment, OFFICE["office31"][0], "resnet50", 0)):
        raise EmptySelectionError
    domains = load_domains(experiment.locate_data_set("office31"), backbone="resnet50")
    with tempfile.TemporaryDirectory() as directory:
        markdown = format_findings(draw_figures(domains, directory, seeds=_SEED_COUNT))
    header, _, *rows = (line for line in markdown.splitlines() if line.startswith("|"))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in (header, *rows)]


def measure_scenarios(job: Job) -> Iterator[Record]:
    """Run the paper's method and SHOT on every scenario."""
    if job.shift.data_set != "digits" or job.backbone == DEFAULT_BACKBONE:
        yield from _run_benchmark(job, ["bnc", "shot"], SCENARIOS)


def measure_variants(job: Job) -> Iterator[Record]:
    """Run each variant on the whole target."""
    return _run_benchmark(job, ["no-bn", "bnc", "cotrained", "shot"], ["full"])


def _run_benchmark(job: Job, methods: Sequence[str], scenarios: Sequence[str]) -> Iterator[Record]:
    directory = job.experiment.locate_data_set(job.shift.data_set)
    domains = {each.name: each for each in load_domains(directory, backbone=job.backbone)}
    pair = [domains[job.shift.source], replace(domains[job.shift.target], is_source=False)]
    for result in run_on_features(pair, methods=methods, scenarios=scenarios, seeds=_SEED_COUNT):
        yield {key: result[key] for key in ("method", "scenario", "seed", "accuracy")}


def _format_accuracy(records: pd.DataFrame) -> str:
    by_seed = records.groupby("seed").accuracy.mean()
    return " ±".join(format_percents(by_seed.mean(), by_seed.std()))


if __name__ == "__main__":
    run_script(tabulate_scenarios, tabulate_variants, tabulate_claims)
