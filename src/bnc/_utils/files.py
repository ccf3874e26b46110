"""Cache locations, permission checks, and atomic writes of files and directories.

Nothing here inspects the file that it replaces. Write to a path that the user chose through
`bnc.outputs.overwrite`, which does.
"""

import hashlib
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import platformdirs

from bnc.errors import BncError

PathLike = str | os.PathLike[str]
_TEMPORARY_NAME = re.compile(r"\.bnc-([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{8}\.partial.*")
_ABANDONED_AFTER_SECONDS = 7 * 24 * 3600


def get_cache_directory() -> Path:
    """Return the directory of cached features and converted backbones."""
    return Path(os.environ.get("BNC_CACHE_DIR") or platformdirs.user_cache_dir("bnc"))


def get_backbone_directory() -> Path:
    """Return the directory of backbones converted for the CPU."""
    return get_cache_directory() / "backbones"


def encode_utf8(text: str) -> bytes:
    """Encode `text`, with backslash escapes for the undecodable bytes of a file name."""
    return text.encode("utf-8", "backslashreplace")


def is_read_only(path: Path) -> bool:
    """Test the mode bits as well as `os.access`, which always succeeds for the superuser."""
    return not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


def check_reachable(path: PathLike) -> None:
    """Reject a path in an inaccessible directory, which `Path.exists` would report as missing."""
    try:
        Path(path).stat()
    except PermissionError as error:
        raise BncError(f"cannot read {path}: {error.strerror}") from error
    except OSError, ValueError:
        pass  # The caller reports a missing path.


def check_writable(path: PathLike) -> None:
    """Raise `BncError` unless a file can be created at `path`. Creates nothing."""
    with wrap_write_errors(path):
        _probe_directory(_resolve_file(path).parent)


def check_writable_directory(directory: PathLike) -> None:
    """Raise `BncError` unless files can be created in `directory`. Creates nothing."""
    with wrap_write_errors(directory):
        _probe_directory(Path(directory).resolve())


@contextmanager
def atomic_write(path: PathLike, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block, and then `check`, succeed."""
    with wrap_write_errors(path):
        final = _resolve_file(path)
        temporary = make_temporary_path(final.parent, final.suffix)
        final.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_files_once(final.parent)
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            check()
            if final.exists():
                shutil.copymode(final, temporary)
            temporary.replace(final)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def atomic_write_directory(path: PathLike, check: Callable[[], None]) -> Iterator[Path]:
    """Yield an empty directory that replaces `path`, and its contents, if the block succeeds.

    `check` raises if `path` must not be replaced. It runs before the block and again after it,
    since files may have been added in between.
    """
    final = Path(path).resolve()
    temporary = make_temporary_path(final.parent)
    new, previous = temporary / "new", temporary / "previous"
    with wrap_write_errors(path):
        check()
        _remove_abandoned_files(final.parent)
        try:
            new.mkdir(parents=True)
            yield new
            check()
            if final.exists():
                shutil.copymode(final, new)
                final.rename(previous)
            new.rename(final)
        finally:
            if previous.exists() and not final.exists():
                previous.rename(final)
            shutil.rmtree(temporary, ignore_errors=True)


@contextmanager
def wrap_write_errors(path: PathLike) -> Iterator[None]:
    """Convert an `OSError` to a `BncError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise BncError(f"cannot write {path}: {error.strerror or error}") from error


def make_temporary_path(directory: Path, suffix: str = "") -> Path:
    """Return a path that names this host and process, so that a later run can clean it up."""
    return directory / f".bnc-{_get_host_id()}-{os.getpid()}-{secrets.token_hex(4)}.partial{suffix}"


def _resolve_file(path: PathLike) -> Path:
    """Follow symbolic links, and reject anything that exists and is not a regular file."""
    file = Path(path)
    if file.exists() and not file.is_file():
        file_type = "a directory" if file.is_dir() else "a device or a pipe, not a file"
        raise BncError(f"cannot write {path}: it is {file_type}")
    return file.resolve()


def _probe_directory(directory: Path) -> None:
    """Create and delete a file in `directory`, or in its nearest existing ancestor."""
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    # Not `tempfile`, which on Windows retries an unwritable directory two billion times.
    probe = make_temporary_path(existing)
    probe.touch(exist_ok=False)
    probe.unlink()


def _remove_abandoned_files(directory: Path) -> None:
    """Delete the temporary files and directories of killed processes."""
    with suppress(OSError):
        for path in directory.glob(".bnc-*"):
            match = _TEMPORARY_NAME.fullmatch(path.name)
            if match and _is_abandoned(path, host_id=match[1], process_id=int(match[2])):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


# Sorting images writes many files to one directory, which must not be listed for each of them.
_remove_abandoned_files_once = cache(_remove_abandoned_files)


def _is_abandoned(path: Path, host_id: str, process_id: int) -> bool:
    if host_id != _get_host_id() or os.name != "posix":  # On Windows, `os.kill` always signals.
        return time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS
    try:
        os.kill(process_id, 0)
    except OSError as error:  # A `PermissionError` means that another user's process is alive.
        return isinstance(error, ProcessLookupError)
    return False


def _get_host_id() -> str:
    """Hash the host name and the PID namespace, since containers may share a host name."""
    namespace = Path("/proc/self/ns/pid")
    identity = socket.gethostname(), namespace.exists() and namespace.stat().st_ino
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:8]
