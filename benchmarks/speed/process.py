"""Run each measurement in a new process, so that its time and peak memory are its own."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
HEADER = ["task", "bnc", "peak memory", "baseline", "its time", "its memory", "baseline ÷ bnc"]
RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
"""The unit of `ru_maxrss`."""

type Timing = tuple[float, str]
"""What a function that times itself returns: seconds, and a note for the table."""


class ProcessError(Exception):
    """A process exited with a non-zero status."""


@dataclass(frozen=True)
class Measurement:
    """The time, peak memory and standard output of one process."""

    seconds: float
    peak_bytes: int
    output: str = ""
    note: str = ""

    def parse_timing(self) -> Measurement:
        """Replace the process's time with the `Timing` that its function returned."""
        seconds, note = json.loads(self.output.splitlines()[-1])
        return replace(self, seconds=seconds, note=note)

    def format_cells(self, name: str) -> list[str]:
        """Return the name, time and memory cells."""
        label = f"{name} ({self.note})" if self.note else name
        return [label, f"{_format_number(self.seconds)} s", f"{self.peak_bytes / 1e6:,.0f} MB"]


@dataclass(frozen=True)
class Row:
    """One row of a table: a measurement of bnc, and optionally one of a baseline."""

    task: str
    measurement: Measurement
    baseline_name: str = ""
    baseline: Measurement | None = None

    def format_cells(self) -> list[str]:
        """Return a cell for each column of `HEADER`."""
        cells = self.measurement.format_cells(self.task)
        if not self.baseline:
            return cells + [""] * (len(HEADER) - len(cells))
        ratio = self.baseline.seconds / self.measurement.seconds
        return [*cells, *self.baseline.format_cells(self.baseline_name), _format_number(ratio)]


@dataclass(frozen=True)
class Workspace:
    """Creates the inputs of a run in a temporary directory."""

    directory: Path
    office31: Path | None
    is_smoke_test: bool

    def scale_count(self, count: int) -> int:
        """Return `count`, or a small fraction of it in a smoke test."""
        return min(count, max(count // 200, 8)) if self.is_smoke_test else count

    def make_path(self, name: str) -> Path:
        """Return the path `name` in a new directory."""
        return Path(tempfile.mkdtemp(dir=self.directory), name)

    def remove_paths(self, *paths: Path) -> None:
        """Delete large inputs that came from `make_path`."""
        for path in paths:
            shutil.rmtree(path.parent)

    def write_photographs(self, count: int, size: tuple[int, int] | None = None) -> Path:
        """Write class directories of JPEGs. With `size`, they are always generated."""
        directory, office31 = self.make_path("photos"), None if size else self.office31
        run_function("inputs.write_photographs", directory, count, size or (500, 375), office31)
        return directory

    def write_features(self, row_count: int, feature_count: int, is_shifted: bool) -> Path:
        """Write generated, labelled features as `.npz`."""
        file = self.make_path("features.npz")
        run_function("inputs.write_features", file, row_count, feature_count, is_shifted)
        return file

    def write_lines(self, name: str, lines: Sequence[str]) -> Path:
        """Write a text file."""
        file = self.make_path(name)
        file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return file


def run_process(
    command: Sequence[object],
    environment: Mapping[str, object] | None = None,
    *,
    until_first_line: bool = False,
) -> Measurement:
    """Time a whole process, or time it until its first line of output and then terminate it."""
    arguments = list(map(str, command))
    variables = os.environ | {name: str(value) for name, value in (environment or {}).items()}
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        with subprocess.Popen(
            arguments, stdout=subprocess.PIPE, stderr=errors, env=variables, text=True
        ) as process:
            first_line = process.stdout.readline()
            first_line_time = time.perf_counter()
            if until_first_line:
                os.kill(process.pid, signal.SIGTERM)
            output = first_line + process.stdout.read()
            _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = (first_line_time if until_first_line else time.perf_counter()) - start
        if process.returncode:
            errors.seek(0)
            raise ProcessError(f"{' '.join(arguments)} failed:\n{errors.read()}")
    return Measurement(seconds, usage.ru_maxrss * RSS_UNIT_BYTES, output)


def build_command(*arguments: object) -> list[object]:
    """Return the command line of `bnc ARGUMENTS`."""
    return [sys.executable, "-m", "bnc", *arguments]


def run_command(*arguments: object) -> Measurement:
    """Time `bnc ARGUMENTS`."""
    return run_process(build_command(*arguments))


def run_function(name: str, *arguments: object) -> Measurement:
    """Time the whole of a process that calls `name`, which is "module.function" in this package."""
    command = [sys.executable, "-m", __name__, name, json.dumps(arguments, default=str)]
    return run_process(command, {"PYTHONPATH": REPOSITORY})


def time_function(name: str, *arguments: object) -> Measurement:
    """Like `run_function`, for a function that returns its own `Timing`."""
    return run_function(name, *arguments).parse_timing()


def measure_median(measure: Callable[[], Measurement], repeat_count: int) -> Measurement:
    """Return the measurement with the median time."""
    measurements = [measure() for _ in range(repeat_count)]
    return sorted(measurements, key=lambda each: each.seconds)[repeat_count // 2]


def time_call(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the seconds of the fastest call, in this process."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def time_best_batch_size(process_batch: Callable[[list[str]], object], paths: list[str]) -> Timing:
    """Time all `paths`, at the batch size that is fastest on the first 16."""

    def run_loop(paths: list[str], size: int) -> None:
        for start in range(0, len(paths), size):
            process_batch(paths[start : start + size])

    run_loop(paths[:2], 2)
    best = min((1, 2, 4, 8, 16), key=lambda size: time_call(lambda: run_loop(paths[:16], size)))
    return time_call(lambda: run_loop(paths, best)), f"best batch: {best}"


def list_photographs(directory: str) -> list[str]:
    """Return the JPEGs in the class directories of `directory`."""
    return sorted(map(str, Path(directory).glob("*/*.jpg")))


def _format_number(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


if __name__ == "__main__":
    module_name, function_name = sys.argv[1].split(".")
    function = getattr(importlib.import_module(f"benchmarks.speed.{module_name}"), function_name)
    print(json.dumps(function(*json.loads(sys.argv[2]))))
