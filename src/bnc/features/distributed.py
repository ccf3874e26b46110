"""Run `embed` and `predict` on Ray, writing a directory of Parquet shards.

A shard is a fixed range of rows with a fixed file name. If its worker dies, another worker writes
the same rows to the same name, so no row is lost or duplicated. Shards are plain Ray tasks, which
unlike Ray Data also work through a `ray://` client.
"""

import logging
import math
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bnc._utils.files import PathLike, atomic_write
from bnc._utils.logging import logger, silence_libraries, summarize_error, track_progress
from bnc._utils.runtime import count_available_cores
from bnc.backbones import Backbone, RuntimeConfig
from bnc.backbones.extractor import create_extractor
from bnc.errors import BncError
from bnc.features.embedding import ReadIssues, embed_dataset
from bnc.features.feature_set import FeatureSet
from bnc.features.sampling import take_rows
from bnc.head import Head
from bnc.inputs import Dataset, Label
from bnc.outputs.directories import SHARD_NAME, write_shard_directory
from bnc.outputs.overwrite import ShardKind
from bnc.outputs.tables import build_feature_table, build_prediction_table

_MAX_SHARD_ROWS = 4096
_SHARDS_PER_WORKER = 4  # Small shards limit the idle time while the last one finishes.
_MAX_ATTEMPTS = 4
_MIN_QUEUED_TASKS = 64  # An autoscaler adds nodes only for queued tasks.
_NODE_TIMEOUT_MINUTES = 20
_CLIENT_PORT = 10001
_INSTALL_RAY = "run pip install '.[ray]' in your clone of bnc"
_NOT_SHARED = "a Ray worker does not share the output directory: mount it at one path on every node"


def write_feature_shards(
    dataset: Dataset,
    backbone: Backbone,
    address: str,
    directory: PathLike,
    runtime: RuntimeConfig,
) -> None:
    """Write the features of every readable image.

    Args:
        dataset: The images, which every node must see at the same paths.
        backbone: The network.
        address: The address of a Ray cluster, or "local" to start one.
        directory: The directory of shards to create or replace, shared by every node.
        runtime: The workers' precision and device.

    Raises:
        BncError: If Ray or a worker fails, or `directory` must not be replaced.
    """

    def build_table(_: Dataset, rows: FeatureSet) -> pa.Table:
        return build_feature_table(rows.paths, rows.features, rows.labels, backbone.to_dict())

    _run_job(_Job("features", backbone, runtime, build_table), dataset, address, directory)


def write_prediction_shards(
    dataset: Dataset,
    backbone: Backbone | None,
    head: Head,
    classes: Sequence[Label],
    address: str,
    directory: PathLike,
    runtime: RuntimeConfig,
    *,
    top_k: int = 1,
    min_confidence: float | None = None,
) -> None:
    """Write a prediction for every row; an unreadable image gets empty cells.

    Args:
        dataset: Features, or images that every node sees at the same paths.
        backbone: The network that embeds images.
        head: The classifier.
        classes: The label of each of its outputs.
        address: The address of a Ray cluster, or "local" to start one.
        directory: The directory of shards to create or replace, shared by every node.
        runtime: The workers' precision and device.
        top_k: The number of labels per row.
        min_confidence: The threshold of the column `accepted`, or None to omit it.

    Raises:
        BncError: If Ray or a worker fails, or `directory` must not be replaced.
    """

    def build_table(shard: Dataset, rows: FeatureSet) -> pa.Table:
        probabilities = rows.compute_probabilities(head)
        return build_prediction_table(
            shard.paths, probabilities, classes, top_k=top_k, min_confidence=min_confidence
        )

    _run_job(_Job("predictions", backbone, runtime, build_table), dataset, address, directory)


@dataclass(frozen=True)
class _Job:
    # The arguments that all shards share.
    kind: ShardKind
    backbone: Backbone | None
    runtime: RuntimeConfig
    build_table: Callable[[Dataset, FeatureSet], pa.Table]


@dataclass(frozen=True)
class _Workers:
    # The number of concurrent tasks, and the resources of each.
    count: int
    core_count: int
    gpu_count: int
    device: str


@dataclass(frozen=True)
class _ShardResult:
    file: Path
    row_count: int
    issues: ReadIssues
    missing_paths: list[str]  # The images that the worker's node cannot open.


def _run_job(job: _Job, dataset: Dataset, address: str, path: PathLike) -> None:
    row_count, issues, is_local = len(dataset.paths), ReadIssues(), address == "local"
    runtime = job.runtime if dataset.images else replace(job.runtime, device="cpu")
    with (
        write_shard_directory(path, job.kind) as directory,
        _connect(address, runtime.device) as ray,
    ):
        workers = _choose_workers(ray, runtime, is_local=is_local)
        job = replace(job, runtime=replace(runtime, device=workers.device))
        if is_local and job.backbone and dataset.images and not workers.gpu_count:
            # Convert the backbone in this process, whose messages the user sees.
            create_extractor(job.backbone, job.runtime).prepare_graph()
        size = min(_MAX_SHARD_ROWS, math.ceil(row_count / (_SHARDS_PER_WORKER * workers.count)))
        with (
            track_progress("Embedding", row_count, "images") as advance,
            closing(
                _run_tasks(ray, workers, job, _split_rows(dataset, size), directory)
            ) as results,
        ):
            for shard, result in results:
                _verify_shard(result)
                for message in result.issues.errors:
                    logger.warning(message)
                issues.errors += result.issues.errors
                issues.extra_pages |= result.issues.extra_pages
                advance(len(shard.paths))
        if len(issues.errors) == row_count:
            raise BncError(f"none of the {row_count} images could be read")
    issues.log_summary(row_count)


def _split_rows(dataset: Dataset, size: int) -> Iterator[Dataset]:
    """Yield shards with absolute image paths, since workers have other working directories."""
    directory, row_count = Path.cwd(), len(dataset.paths)
    for start in range(0, row_count, size):
        shard = take_rows(dataset, np.arange(start, min(start + size, row_count)))
        images = [str(directory / x) if isinstance(x, str) else x for x in shard.images or ()]
        yield replace(shard, images=images or None)


def _run_tasks(
    ray: ModuleType, workers: _Workers, job: _Job, shards: Iterable[Dataset], directory: Path
) -> Generator[tuple[Dataset, _ShardResult]]:
    """Yield each shard with its result, in order of completion, retrying if a worker dies."""
    # By default, a process that used a GPU exits after each task, and retries are not logged.
    resources = {"num_cpus": workers.core_count, "num_gpus": workers.gpu_count}
    task = ray.remote(**resources, max_calls=0, max_retries=0)(_write_shard)
    job_reference, unsubmitted, failures = ray.put(job), enumerate(shards), Counter[int]()
    running: dict[Any, tuple[int, Dataset]] = {}

    def submit_shard(index: int, shard: Dataset) -> None:
        file = directory / SHARD_NAME.format(index)
        running[task.remote(job_reference, shard, file, workers.core_count)] = index, shard

    try:
        while True:
            queue_size = max(_MIN_QUEUED_TASKS, 2 * _count_capacity(ray, workers))
            for index, shard in islice(unsubmitted, max(0, queue_size - len(running))):
                submit_shard(index, shard)
            if not running:
                return
            finished = _wait_for_task(ray, workers, list(running))
            index, shard = running.pop(finished)
            try:
                yield shard, ray.get(finished)
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, BncError):
                    raise BncError(str(error.cause)) from None
                raise BncError(f"a Ray worker failed: {summarize_error(error.cause)}") from error
            except ray.exceptions.RayError as error:
                failures[index] += 1
                message, reason = f"shard {index} lost its worker", summarize_error(error)
                if failures[index] == _MAX_ATTEMPTS:
                    raise BncError(f"{message} {_MAX_ATTEMPTS} times: {reason}") from error
                logger.warning("%s and is retried: %s", message, reason)
                submit_shard(index, shard)
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)


def _write_shard(job: _Job, shard: Dataset, file: Path, core_count: int) -> _ShardResult:
    """Run on a worker, whose process keeps the backbone loaded between shards."""
    if not file.parent.is_dir():
        raise BncError(_NOT_SHARED)
    issues = ReadIssues()
    rows = embed_dataset(shard, job.backbone, job.runtime, issues=issues, core_count=core_count)
    table = job.build_table(shard, rows)
    with atomic_write(file) as temporary, temporary.open("wb") as stream:
        pq.write_table(table, stream)
    paths = [image for image in shard.images or () if isinstance(image, str)]
    missing = [path for path in paths if not os.access(path, os.R_OK)] if issues.errors else []
    return _ShardResult(file, len(table), issues, missing)


def _verify_shard(result: _ShardResult) -> None:
    """Detect a worker with its own file system, which would lose rows and still succeed."""
    for path in result.missing_paths:
        if os.access(path, os.R_OK):
            raise BncError(f"a Ray worker cannot open {path}: every node must see the images")
    with suppress(FileNotFoundError, ValueError), result.file.open("rb") as stream:
        if pq.read_metadata(stream).num_rows == result.row_count:
            return
    raise BncError(_NOT_SHARED)


def _choose_workers(ray: ModuleType, runtime: RuntimeConfig, *, is_local: bool) -> _Workers:
    """Use one worker per GPU or one per core, and the same kind for the whole job."""
    gpu_nodes = [n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("GPU")]
    may_use_gpu = runtime.device == "auto" and runtime.precision != "int8"
    needs_gpu = runtime.device.startswith("cuda") or (may_use_gpu and runtime.precision == "fp16")
    if not needs_gpu and not (may_use_gpu and gpu_nodes):
        if may_use_gpu and not is_local:
            logger.info("No GPU is up, so CPUs are used; --device cuda has an autoscaler add GPUs")
        cpu_count = int(ray.cluster_resources().get("CPU", 0))
        device = "cpu" if runtime.device == "auto" else runtime.device
        return _Workers(max(1, cpu_count), 1, 0, device)
    if is_local and not gpu_nodes:
        raise BncError("Ray finds no GPU on this machine: omit --device and --precision")
    gpu_count = int(sum(node["GPU"] for node in gpu_nodes))
    core_count = int(min((node.get("CPU", 0) / node["GPU"] for node in gpu_nodes), default=1))
    # Ray hides the other GPUs from a worker, so its own always has index 0.
    return _Workers(max(1, gpu_count), max(1, core_count), 1, "cuda" if needs_gpu else "auto")


def _count_capacity(ray: ModuleType, workers: _Workers) -> int:
    return int(ray.cluster_resources().get("GPU" if workers.gpu_count else "CPU", 0))


def _wait_for_task(ray: ModuleType, workers: _Workers, running: list[Any]) -> object:
    """Return a finished task. Ray itself has no timeout for a node that is never added."""
    resource, deadline = "GPU" if workers.gpu_count else "CPU", None
    while not (finished := ray.wait(running, timeout=5)[0]):
        if _count_capacity(ray, workers):
            deadline = None
        elif deadline is None:
            logger.info("Waiting for the cluster to add a node with a %s", resource)
            deadline = time.monotonic() + 60 * _NODE_TIMEOUT_MINUTES
        elif time.monotonic() >= deadline:
            raise BncError(f"the cluster added no {resource} in {_NODE_TIMEOUT_MINUTES} minutes")
    return finished[0]


@contextmanager
def _connect(address: str, device: str = "auto") -> Iterator[ModuleType]:
    """Yield the connected `ray` module. A connection that the caller opened is left open."""
    try:
        import ray
    except ImportError as error:
        raise BncError(f"Ray is not installed: {_INSTALL_RAY}") from error
    gpu_index = device.removeprefix("cuda:") if device.startswith("cuda:") else None
    if gpu_index and (address != "local" or ray.is_initialized()):
        logger.warning("Ray assigns each worker's GPU, so %s is treated as cuda", device)
    if ray.is_initialized():
        yield ray
        return
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        stack.callback(ray.shutdown)
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if address == "local":
            # With a TPU count given, Ray does not query the cloud's metadata server for it.
            options |= {"num_cpus": count_available_cores(), "resources": {"TPU": 0}}
            options["include_dashboard"] = False
            _restrict_to_loopback(ray, stack)
            if gpu_index:
                gpu_id = _get_gpu_id(gpu_index)
                stack.enter_context(patch.dict(os.environ, CUDA_VISIBLE_DEVICES=gpu_id))
        try:
            _check_listening(address)
            with silence_libraries():
                ray.init(address, **options)
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            reason = summarize_error(error)
            raise BncError(f"cannot connect to Ray at {address}: {reason}") from error
        yield ray


def _restrict_to_loopback(ray: ModuleType, stack: ExitStack) -> None:
    """Patch Ray until `stack` exits. There is no public API, so pyproject.toml pins its version."""
    # Otherwise Ray looks up this machine's public address, and listens on every interface.
    stack.enter_context(patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
    try:
        stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and usage reports off, Ray starts an API server, whose only
        # remaining job is to probe cloud metadata addresses.
        stack.enter_context(patch("ray._private.node.Node.start_api_server"))
    except (AttributeError, ImportError) as error:
        message = f"cannot keep Ray {ray.__version__} off the network: {_INSTALL_RAY}"
        raise BncError(message) from error


def _get_gpu_id(index: str) -> str:
    """Map the N of `cuda:N`, an index into the visible GPUs, to a `CUDA_VISIBLE_DEVICES` value."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not index.isdigit():
        return index
    return dict(enumerate(visible.split(","))).get(int(index), "")


def _check_listening(address: str) -> None:
    """Fail fast on a dead address, which Ray itself would retry for many minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if port := parts.port or (_CLIENT_PORT if parts.scheme == "ray" else None):
        socket.create_connection((parts.hostname, port), timeout=10).close()
