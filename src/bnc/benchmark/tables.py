"""Benchmark results as files, and as tables with a row per method and a column per shift."""

import csv
import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal

from bnc._utils.files import PathLike
from bnc.benchmark.protocol import Result
from bnc.inputs.tables import escape_cell
from bnc.outputs.overwrite import write_output

# What arXiv 2103.11642 publishes for Office-Home with ResNet-50, in percent.
_OFFICE_HOME_DOMAINS = {"art": "Ar", "clipart": "Cl", "product": "Pr", "realworld": "Rw"}
_OFFICE_HOME_SHIFTS = ["→".join(pair) for pair in permutations(_OFFICE_HOME_DOMAINS.values(), 2)]
_PUBLISHED_ACCURACIES = {  # For each shift, then the mean.
    "cotrained": (50.1, 73.7, 76.8, 65.5, 75.3, 75.9, 64.2, 51.3, 78.8, 67.4, 53.2, 78.5, 67.6),
    "bnc": (51.3, 74.7, 78.1, 65.2, 77.5, 77.4, 64.1, 52.3, 78.8, 66.9, 53.6, 78.6, 68.2),
}
_PUBLISHED_BASELINE_MEANS = {  # By the method that the paper compares them with.
    "cotrained": {"HAFN": 65.4, "CDAN+E": 65.8, "SAFN": 67.3, "BA3US": 68.7, "CADA": 70.2},
    "bnc": {"PrDA": 65.7, "BAIT": 71.6, "SHOT": 71.8},
}


def write_results(path: PathLike, results: Sequence[Result]) -> None:
    """Write results to a file, atomically.

    Args:
        path: The format is JSON if its suffix is `.json`, and otherwise CSV.
        results: The results of `run_on_features`.

    Raises:
        BncError: If `path` is not writable, or holds anything but benchmark results.
    """
    with (
        write_output(path, "benchmark results") as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        if Path(path).suffix.lower() == ".json":
            json.dump(results, file, indent=2)
            return
        writer = csv.DictWriter(file, list(Result.__annotations__), lineterminator="\n")
        writer.writeheader()
        for result in results:
            source, target = escape_cell(result["source"]), escape_cell(result["target"])
            writer.writerow({**result, "source": source, "target": target})


def format_tables(results: Sequence[Result]) -> str:
    """Tabulate accuracy as the mean and standard deviation over seeds.

    Args:
        results: The results of `run_on_features`.

    Returns:
        Markdown with a table for each scenario, and a summary if there are several. The scenario
        `full` on all of Office-Home also gets the published accuracies.
    """
    domains = sorted({*_group_by(results, "source"), *_group_by(results, "target")})
    office_home = _match_office_home(domains)
    abbreviations = office_home or _abbreviate_domains(domains)
    sections = ["Accuracy in %: mean ± standard deviation over seeds."]
    if legend := [f"{short} = {name}" for name, short in abbreviations.items() if short != name]:
        sections[0] += f"\n{', '.join(legend)}."
    results = [
        {**run, "source": abbreviations[run["source"]], "target": abbreviations[run["target"]]}
        for run in results
    ]
    scenarios = _group_by(results, "scenario")
    for scenario, runs in scenarios.items():
        shifts = list(_group_by_shift(runs))
        if office_home and scenario == "full" and set(shifts) == set(_OFFICE_HOME_SHIFTS):
            sections += _format_office_home_tables(runs)
        else:
            header, body = ["method", *shifts, "mean"], _format_rows(runs, shifts)
            sections.append(format_markdown_table(f"Scenario: {scenario}", header, body))
    if len(scenarios) > 1:
        body = [
            [method, *map(_format_cell, _group_by(runs, "scenario").values())]
            for method, runs in _group_by(results, "method").items()
        ]
        sections.append(format_markdown_table("Mean over shifts", ["method", *scenarios], body))
    return "\n\n".join(sections)


def format_markdown_table(title: str, header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    """Format a Markdown table whose columns also align in a terminal.

    Args:
        title: The line above the table.
        header: The column names.
        body: The rows. The first column is left-aligned, and the others right-aligned.

    Returns:
        The title and the table, without a final newline.
    """
    rows = [[cell.replace("|", r"\|") for cell in row] for row in (header, *body)]
    first_width, *widths = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first_width, *(":".rjust(width, "-") for width in widths)])
    lines = [title, ""]
    for first, *others in rows:
        cells = [first.ljust(first_width), *map(str.rjust, others, widths, strict=True)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _format_office_home_tables(results: list[Result]) -> list[str]:
    shifts = _OFFICE_HOME_SHIFTS
    header = ["method", *shifts, "mean"]
    sections = ["Tables II and III of arXiv 2103.11642. Published rows use ResNet-50."]
    for method, setting in (("cotrained", "with source data"), ("bnc", "source-free")):
        body = [
            [f"{name} (published)", *[""] * len(shifts), str(mean)]
            for name, mean in _PUBLISHED_BASELINE_MEANS[method].items()
        ]
        body.append([f"{method} (published)", *map(str, _PUBLISHED_ACCURACIES[method])])
        runs = [run for run in results if (run["method"] == "cotrained") == (method == "cotrained")]
        body += _format_rows(runs, shifts)
        sections.append(format_markdown_table(f"Office-Home, {setting}", header, body))
    return sections


def _format_rows(results: list[Result], shifts: list[str]) -> list[list[str]]:
    body = []
    for method, runs in _group_by(results, "method").items():
        by_shift = _group_by_shift(runs)
        cells = [_format_cell(by_shift[shift]) for shift in shifts]
        body.append([method, *cells, _format_cell(runs)])
    return body


def _format_cell(results: list[Result]) -> str:
    by_seed = _group_by(results, "seed").values()
    means = [100 * fmean(run["accuracy"] for run in runs) for runs in by_seed]
    return f"{fmean(means):.1f}" + (f" ±{stdev(means):.1f}" if len(means) > 1 else "")


def _group_by(
    results: Sequence[Result], key: Literal["source", "target", "method", "scenario", "seed"]
) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[str(result[key])].append(result)
    return groups


def _group_by_shift(results: list[Result]) -> dict[str, list[Result]]:
    return {
        f"{source}→{target}": runs
        for source, source_runs in _group_by(results, "source").items()
        for target, runs in _group_by(source_runs, "target").items()
    }


def _abbreviate_domains(domains: list[str]) -> dict[str, str]:
    """Use one or two letters if those are unique, as papers do, and otherwise the full names."""
    for length in (1, 2):
        abbreviations = {name: name[:length].capitalize() for name in domains}
        if len(set(abbreviations.values())) == len(domains):
            return abbreviations
    return {name: name for name in domains}


def _match_office_home(domains: list[str]) -> dict[str, str] | None:
    """Return the paper's abbreviations if `domains` are Office-Home's, in any spelling."""
    keys = {name: "".join(filter(str.isalpha, name)).lower() for name in domains}
    if sorted(keys.values()) != sorted(_OFFICE_HOME_DOMAINS):
        return None
    return {name: _OFFICE_HOME_DOMAINS[key] for name, key in keys.items()}
