"""Outputs that are directories: images sorted by class, and the Parquet shards of a Ray job."""

import filecmp
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path

from bnc._utils import files as filesystem
from bnc._utils.files import PathLike
from bnc._utils.logging import track_progress
from bnc.errors import BncError
from bnc.inputs.directories import record_sorted_copies
from bnc.inputs.names import normalize_unicode
from bnc.outputs.overwrite import ShardKind, check_output, is_shard
from bnc.outputs.tables import FEATURE_SUFFIXES, PREDICTION_SUFFIXES

SHARD_NAME = "part-{:07d}.parquet"
"""The format of a shard's file name, given its index."""
_SHARD_FILE = re.compile(r"part-\d{7,}\.parquet")
_FILE_MANAGER_FILE = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|\.directory")
# Characters that some file system forbids or hides, and a "%" that would parse as an escape.
_UNSAFE_CHARACTER = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$|%(?=[0-9A-F]{2})')
_WINDOWS_DEVICE = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\..*)?", re.I)
_COPY_NUMBERS = re.compile(r"( \(\d+\))+$")


def sort_into_directories(
    directory: PathLike, files: Iterable[object], labels: Iterable[object], *, copy: bool
) -> None:
    """Link or copy each file into `directory/<label>/`, adding only what is missing.

    No file is moved, replaced or deleted.

    Args:
        directory: The parent of the class directories.
        files: The path of each image.
        labels: The label of each image. An image whose label is None or empty is skipped.
        copy: Whether to copy the files instead of creating symbolic links.

    Raises:
        BncError: If an item of `files` is not a file, an image is already sorted into another
            class, or `directory` cannot be written.
    """
    root = Path(directory).resolve()
    try:
        labelled = [
            (_resolve_source(file), str(label))
            for file, label in zip(files, labels, strict=True)
            if label not in (None, "")
        ]
        class_directories = _name_class_directories(root, {label for _, label in labelled})
        targets = _assign_targets((source, class_directories[label]) for source, label in labelled)
        _check_single_class(root, targets)
        record_sorted_copies(root, targets)
        with track_progress("Sorting", len(targets), "images") as advance:
            for source, target in targets.items():
                if not os.path.lexists(target):
                    _create_entry(source, target, copy)
                advance(1)
    except OSError as error:
        raise BncError(f"cannot sort images into {directory}: {error}") from error


def check_destination(path: PathLike | None, kind: ShardKind, ray: str | None) -> None:
    """Validate the output of `embed` or `predict` before any image is read.

    Args:
        path: A file, a directory of shards if `ray` is given, or None for no file.
        kind: What will be written.
        ray: The Ray address, or None for a job in this process.

    Raises:
        BncError: If `path` cannot be written, must not be replaced, or is None for a Ray job.
    """
    if ray:
        if path is None:
            raise BncError("a run on Ray needs a directory for its Parquet shards: pass it with -o")
        _check_shard_directory(path, kind)
    elif path is not None:
        check_output(path, kind, FEATURE_SUFFIXES if kind == "features" else PREDICTION_SUFFIXES)


@contextmanager
def write_shard_directory(path: PathLike, kind: ShardKind) -> Iterator[Path]:
    """Replace a directory of shards atomically, keeping a file manager's metadata files.

    Args:
        path: The directory to create or replace.
        kind: What the shards contain.

    Yields:
        A temporary directory, for files named by `SHARD_NAME`.

    Raises:
        BncError: If `path` cannot be written, or holds anything but shards of `kind`.
    """
    with filesystem.atomic_write_directory(path, lambda: _check_shard_directory(path, kind)) as new:
        yield new
        for partial_shard in new.glob(".*"):  # From a killed worker.
            partial_shard.unlink()
        for file in Path(path).glob("*"):
            if _FILE_MANAGER_FILE.fullmatch(file.name):
                shutil.copy(file, new)


def _check_shard_directory(path: PathLike, kind: ShardKind) -> None:
    directory = Path(path).resolve()
    filesystem.check_writable_directory(directory.parent)
    with filesystem.wrap_write_errors(path):
        if not directory.exists():
            return
        files = [f for f in directory.iterdir() if not _FILE_MANAGER_FILE.fullmatch(f.name)]
        for file in sorted(files):
            if not (_SHARD_FILE.fullmatch(file.name) and file.is_file() and is_shard(file, kind)):
                raise BncError(
                    f"will not replace {path}: it holds other files than bnc's shards of {kind}, "
                    f"such as {file.name}"
                )
        if any(map(filesystem.is_read_only, [directory, *files])):
            raise BncError(f"will not replace {path}: it is read-only")


def _resolve_source(file: object) -> Path:
    if not isinstance(file, str | os.PathLike) or not Path(file).is_file():
        raise BncError(f"only image files can be sorted into directories, got {file}")
    return Path(file).parent.resolve() / Path(file).name


def _name_class_directories(root: Path, labels: set[str]) -> dict[str, Path]:
    """Map labels to portable names that stay distinct under case folding and normalization."""
    existing = sorted(path.name for path in root.glob("*") if path.is_dir())
    owners = {normalize_unicode(name).casefold(): name for name in existing}
    directories = {}
    for label in sorted(labels):
        name = _UNSAFE_CHARACTER.sub(lambda match: _percent_encode(match[0]), label)
        if _WINDOWS_DEVICE.fullmatch(name):
            name = _percent_encode(name[0]) + name[1:]
        owner = owners.setdefault(normalize_unicode(name).casefold(), name)
        if name not in existing and normalize_unicode(owner) != normalize_unicode(name):
            pairs = zip_longest(name, owner[: len(name)])
            name = "".join(new if new == old else _percent_encode(new) for new, old in pairs)
        directories[label] = root / name
    return directories


def _percent_encode(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in os.fsencode(character))


def _assign_targets(assignments: Iterable[tuple[Path, Path]]) -> dict[Path, Path]:
    """Map each source to a path that is free or already holds it: `a.jpg`, then `a (2).jpg`."""
    targets: dict[Path, Path] = {}
    reserved: set[str] = set()  # Case-folded, for case-insensitive file systems.
    attempts: Counter[Path] = Counter()
    for source, class_directory in assignments:
        if source.parent == class_directory:
            targets[source] = source
        base = class_directory / source.name
        while source not in targets:
            attempts[base] += 1
            count = attempts[base]
            target = base.with_stem(f"{base.stem} ({count})") if count > 1 else base
            key = str(target).casefold()
            if key not in reserved and (not os.path.lexists(target) or _is_copy(target, source)):
                targets[source] = target
                reserved.add(key)
    return targets


def _is_copy(target: Path, source: Path) -> bool:
    """Return whether `target` links to `source` or has the same content."""
    if not target.is_file():
        return False
    return target.samefile(source) if target.is_symlink() else filecmp.cmp(target, source, False)


def _check_single_class(root: Path, targets: dict[Path, Path]) -> None:
    """Reject an image that is already in another class, where the user may have moved it."""
    known = {*targets, *targets.values()}
    others = [file for file in root.glob("*/*") if file not in known and file.is_file()]
    if not others:
        return
    sources = defaultdict(list)
    for source in targets:
        sources[_get_copy_key(source)].append(source)
    for other in others:
        for source in sources[_get_copy_key(other)]:
            if other.parent != targets[source].parent and _is_copy(other, source):
                raise BncError(
                    f"{source.name} is already in {other.parent} and now belongs in "
                    f"{targets[source].parent.name}; sort into a new directory"
                )


def _get_copy_key(file: Path) -> tuple[str, int]:
    """Return the stem and size, which a file shares with its numbered copies."""
    return _COPY_NUMBERS.sub("", file.stem), file.stat().st_size


def _create_entry(source: Path, target: Path, copy: bool) -> None:
    if copy:
        with filesystem.atomic_write(target) as temporary:
            shutil.copyfile(source, temporary)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.symlink_to(source)
    except OSError as error:  # Windows requires a privilege, and some file systems have no links.
        raise BncError(
            f"cannot make a symbolic link in {target.parent}: {error.strerror}; try --copy"
        ) from error
