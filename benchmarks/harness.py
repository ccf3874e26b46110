"""Run the jobs behind a table, cache their records, and print or record the table.

A job measures one shift with one backbone and one seed. A script defines a function from a `Job`
to its records, and functions named `tabulate_<table>` that aggregate them. The docstring of the
latter is the table's method in the docs.
"""

import argparse
import hashlib
import inspect
import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import pandas as pd

import bnc
from benchmarks.hardware import describe_hardware, get_python_version
from benchmarks.results import Table, format_markdown, record_table
from benchmarks.shifts import DATA_SETS, Shift, Task, load_task
from bnc._utils.files import atomic_write
from bnc.backbones import CATALOGUE, DEFAULT_BACKBONE
from bnc.cli.demo import write_digits

BACKBONES = tuple(CATALOGUE)

type Record = dict[str, str | float]
type Cells = list[list[str]]
"""A table's header, followed by its rows."""


class EmptySelectionError(Exception):
    """The command's filters exclude every job of a table."""


@dataclass(frozen=True)
class Experiment:
    """The options of one run of a script. An empty filter selects everything."""

    data_directory: Path
    work_directory: Path
    data_sets: Sequence[str] = ()
    backbones: Sequence[str] = ()
    seeds: Sequence[int] = ()
    is_shipped: bool = False
    bfloat16: bool = False

    def locate_data_set(self, name: str) -> Path:
        """Return a data set's directory. The digits are generated if the data lacks them."""
        directory = self.data_directory / name
        if name == "digits" and not directory.exists():
            return _generate_digits(self.work_directory / name)
        return directory

    def load_task(self, shift: Shift, backbone: str) -> Task:
        """Return the arrays of a shift."""
        directory = self.locate_data_set(shift.data_set)
        return load_task(directory, shift, backbone, is_shipped=self.is_shipped)

    def collect(
        self,
        measure: Callable[[Job], Iterable[Record]],
        groups: Mapping[str, Sequence[Shift]],
        backbones: Sequence[str] = (DEFAULT_BACKBONE,),
        seed_count: int = 1,
    ) -> pd.DataFrame:
        """Run each selected job that is not in the cache, and return the records of all of them.

        The frame also has the columns `group`, `data_set`, `shift`, `backbone` and `seed`.
        """
        jobs = [
            (group, Job(self, shift, backbone, seed))
            for backbone in backbones
            for group, shifts in groups.items()
            for shift in shifts
            for seed in range(seed_count)
        ]
        records = []
        for group, job in jobs:
            if self.is_selected(job):
                keys = {"group": group, "data_set": job.shift.data_set, "shift": str(job.shift)}
                keys |= {"backbone": job.backbone, "seed": job.seed}
                records += [keys | record for record in self._run_job(measure, job)]
        if not records:
            raise EmptySelectionError
        return pd.DataFrame(records)

    def is_selected(self, job: Job) -> bool:
        """Return whether the filters select `job`."""
        filters = self.data_sets, self.backbones, self.seeds
        values = job.shift.data_set, job.backbone, job.seed
        return all(
            value in (allowed or [value]) for value, allowed in zip(values, filters, strict=True)
        )

    def _run_job(self, measure: Callable[[Job], Iterable[Record]], job: Job) -> list[Record]:
        script = Path(inspect.getfile(measure)).stem
        name = f"{script}.{measure.__name__}, {job.shift}, {job.backbone}, seed {job.seed}"
        file = self._cache_directory / f"{name}.json"
        if not file.exists():
            start = time.perf_counter()
            text = json.dumps(list(measure(job)), default=float)
            with atomic_write(file) as temporary_file:
                temporary_file.write_text(text)
            print(f"{name}: {time.perf_counter() - start:.1f} s", file=sys.stderr)
        return json.loads(file.read_text())

    @cached_property
    def _cache_directory(self) -> Path:
        """A directory for this code, machine and data path, so that no stale record is reused."""
        context = describe_hardware(), sys.version, self.data_directory.resolve()
        digest = hashlib.sha256(repr((*context, self.is_shipped, self.bfloat16)).encode())
        package, scripts = Path(bnc.__file__).parent, Path(__file__).parent
        files = [*package.rglob("*.py"), *scripts.glob("*.py"), *scripts.glob("held_out_*.json")]
        for file in sorted(files):
            digest.update(file.read_bytes())
        directory = self.work_directory / "records" / digest.hexdigest()[:16]
        directory.mkdir(parents=True, exist_ok=True)
        return directory


@dataclass(frozen=True)
class Job:
    """The unit of measurement and of caching."""

    experiment: Experiment
    shift: Shift
    backbone: str
    seed: int

    @cached_property
    def task(self) -> Task:
        """The arrays of the shift."""
        return self.experiment.load_task(self.shift, self.backbone)


def run_script(*tabulators: Callable[[Experiment], Cells]) -> None:
    """Parse the command line, and print or record the selected tables."""
    tables = {each.__name__.removeprefix("tabulate_"): each for each in tabulators}
    module = inspect.getmodule(tabulators[0])
    script = Path(inspect.getfile(module)).stem
    parser = build_parser(module.__doc__)
    parser.add_argument("--table", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--data-set", nargs="+", choices=DATA_SETS, default=())
    parser.add_argument("--backbone", nargs="+", choices=BACKBONES, default=())
    parser.add_argument("--seed", nargs="+", type=int, default=())
    parser.add_argument("--shipped", action="store_true", help="use no held-out constants")
    parser.add_argument("--record", action="store_true", help="write results.json and the docs")
    arguments = parser.parse_args()
    filters = arguments.data_set, arguments.backbone, arguments.seed
    if arguments.record and (any(filters) or arguments.shipped):
        parser.error("--record excludes --data-set, --backbone, --seed and --shipped")
    experiment = Experiment(
        arguments.data,
        get_work_directory(arguments),
        *filters,
        arguments.shipped,
        arguments.bfloat16,
    )
    logging.getLogger("bnc").setLevel(logging.ERROR)
    for name in arguments.table:
        try:
            header, *rows = tables[name](experiment)
        except EmptySelectionError:
            print(f"{name}: the filters select none of its jobs\n")
            continue
        print(f"{name}\n\n{format_markdown(header, rows)}\n", flush=True)
        if arguments.record:
            method = " ".join(inspect.getdoc(tables[name]).split())
            command = f"python -m benchmarks.{script} DATA --table {name}"
            command += " --bfloat16" * arguments.bfloat16
            table = Table(method, command, describe_hardware(), get_python_version(), header, rows)
            record_table(f"{script}.{name}", table)


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the options that every script on the data sets takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="holds <data set>/<domain>/<class>/ directories")
    parser.add_argument("--work", type=Path, help="keeps job records and fine-tuned networks")
    parser.add_argument("--bfloat16", action="store_true", help="fine-tune networks in bfloat16")
    return parser


def get_work_directory(arguments: argparse.Namespace) -> Path:
    """Return `--work`, or else a directory named after the data, which git ignores."""
    return arguments.work or Path(__file__).with_name("work") / arguments.data.resolve().name


def average_records(frame: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """Return the mean of each numeric column for each value of `keys`, in order of appearance."""
    return frame.groupby(list(keys), sort=False, as_index=False).mean(numeric_only=True)


def format_percents(*fractions: float) -> list[str]:
    """Format fractions in %, and NaN as a blank."""
    return ["" if pd.isna(x) else f"{100 * x:z.1f}".replace("-", "−") for x in fractions]


def format_changes(*fractions: float) -> list[str]:
    """Format differences in points, with a sign unless they round to zero."""
    cells = format_percents(*fractions)
    return [cell if cell in ("", "0.0") or cell[0] == "−" else f"+{cell}" for cell in cells]


@cache
def _generate_digits(directory: Path) -> Path:
    write_digits(directory, full=True)
    return directory
