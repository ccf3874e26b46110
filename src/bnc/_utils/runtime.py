"""The resources of this process: CPU cores, memory, and optional dependencies."""

import errno
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from bnc.errors import BncError

INSTALL_TORCH = "run pip install '.[torch]' in your clone of bnc"
MODEL_LIBRARIES = ("torchvision", "timm", "transformers")
"""The packages, besides torch, that loading a pretrained network requires."""
_OUT_OF_MEMORY_PHRASES = (
    "out of memory",
    "bad_alloc",
    "bad allocation",
    "failed to allocate",
    "can't allocate memory",
    "cannot allocate memory",
    "arena alloc failed",
    "alloc_failed",  # CUDA libraries.
    "invalid buffer size",  # Apple GPUs.
    "can't start new thread",  # No memory for a thread's stack.
    "pthread_create failed",
    "failed to map segment",  # No memory for a shared library.
)


class MissingExtraError(BncError, ModuleNotFoundError):
    """An extra is not installed. Code that tries an optional import expects an `ImportError`."""


def count_available_cores() -> int:
    """Return the size of the affinity mask, or the container's CPU quota if that is lower."""
    return math.ceil(min([os.process_cpu_count() or 1, *_read_cgroup_quotas(Path("/"))]))


@contextmanager
def open_thread_pool(thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield an executor that cancels its queued tasks on exit, and waits only for running ones.

    A plain `with ThreadPoolExecutor()` would run the whole buffer of a `map` after Ctrl-C.
    """
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error` or one of its causes is a failed allocation, in any library."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    # These errors quote file names and labels, which may contain any phrase.
    quotes_user_input = isinstance(error, ValueError) or getattr(error, "filename", None)
    message = "" if quotes_user_input else str(error).lower()
    has_phrase = any(phrase in message for phrase in _OUT_OF_MEMORY_PHRASES)
    return has_phrase or is_out_of_memory(error.__cause__)


def is_installed(*packages: str) -> bool:
    """Return whether all `packages` are installed, without importing them."""
    return all(find_spec(package) for package in packages)


def require_torch(purpose: str, *other_packages: str) -> None:
    """Raise `MissingExtraError`, naming `purpose`, unless torch and `other_packages` exist."""
    if not is_installed("torch", *other_packages):
        raise MissingExtraError(f"{purpose} needs the extra `torch`: {INSTALL_TORCH}")


def _read_cgroup_quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quotas, in cores, of this process's cgroup (v1 or v2) and its ancestors."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group_path = Path(group.lstrip("/"))
        for level in [group_path, *group_path.parents]:
            directory = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError):  # Most groups have no CPU controller.
                quota, period = " ".join((directory / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
