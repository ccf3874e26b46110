"""Time every command and library call beside a baseline, for docs/results/speed.md."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.hardware import describe_hardware, get_cpu_family, get_python_version
from benchmarks.results import Table, format_markdown, record_table
from benchmarks.speed.process import HEADER, ProcessError, Workspace, run_function, run_process
from benchmarks.speed.tasks import TABLES, TimingTask


def main() -> None:
    """Print each selected table, and record it if all of its tasks succeed."""
    arguments = _parse_arguments()
    hardware, failed_names = describe_hardware(), []
    print(f"{hardware}, Python {get_python_version()}\n")
    with tempfile.TemporaryDirectory() as directory:
        _configure_environment(Path(directory))
        office31 = arguments.office31 and arguments.office31.resolve()
        workspace = Workspace(Path(directory), office31, arguments.smoke_test)
        for name in arguments.table:
            method, tasks = TABLES[name]
            tasks = [
                task for task in tasks if not arguments.task or task.__name__ in arguments.task
            ]
            rows, failures = _run_tasks(tasks, workspace)
            failed_names += failures
            if rows:
                print(f"{name}\n\n{format_markdown(HEADER, rows)}\n", flush=True)
            if arguments.record and rows and not failures:
                command = f"python -m benchmarks.speed --table {name} --office31 DATA/office31"
                device = f"{hardware}, and {_query_gpu_name()}" if name == "gpu" else hardware
                table = Table(method, command, device, get_python_version(), HEADER, rows)
                record_table(f"speed.{name}.{get_cpu_family()}", table)
    if failed_names:
        sys.exit(f"these tasks failed: {' '.join(failed_names)}")


def _parse_arguments() -> argparse.Namespace:
    task_names = [task.__name__ for _, tasks in TABLES.values() for task in tasks]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--task", nargs="+", choices=task_names, help="run only these tasks")
    parser.add_argument("--office31", type=Path, help="use its photographs, not generated ones")
    parser.add_argument("--smoke-test", action="store_true", help="use tiny inputs")
    parser.add_argument("--record", action="store_true", help="write results.json and the docs")
    arguments = parser.parse_args()
    if arguments.record and (arguments.task or arguments.smoke_test or not arguments.office31):
        parser.error("--record needs --office31, and excludes --task and --smoke-test")
    return arguments


def _configure_environment(directory: Path) -> None:
    """Use a private bnc cache, and compile bytecode as a user's first run does."""
    os.environ["BNC_CACHE_DIR"] = str(directory / "cache")
    os.environ.setdefault("PYTHONPYCACHEPREFIX", str(directory / "bytecode"))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    run_function("inputs.compile_bytecode")


def _run_tasks(tasks: list[TimingTask], workspace: Workspace) -> tuple[list[list[str]], list[str]]:
    """Return the rows, and the names of the tasks that failed. A failure stops no other task."""
    rows, failed_names = [], []
    for task in tasks:
        start = time.perf_counter()
        try:
            for row in task(workspace):
                rows.append(row.format_cells())
        except ProcessError as error:
            print(error, file=sys.stderr)
            failed_names.append(task.__name__)
        print(f"{task.__name__} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return rows, failed_names


def _query_gpu_name() -> str:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    return run_process(query).output.splitlines()[0]


if __name__ == "__main__":
    main()
