"""Read a directory tree: its images, the classes that its subdirectories name, or its shards."""

# Paths stay strings here: a Path for each of a million rows costs seconds.
# ruff: noqa: PTH110, PTH112, PTH118, PTH119, PTH120, PTH122

import filecmp
import json
import os
import re
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bnc._utils.files import atomic_write
from bnc._utils.logging import logger
from bnc.errors import BncError
from bnc.inputs import names
from bnc.inputs.columns import read_table_dataset
from bnc.inputs.dataset import Data, Dataset
from bnc.inputs.names import format_truncated_list, normalize_unicode

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
_SPLIT_SHARD = re.compile(r"(train|validation|test)-\d+-of-\d+")
_MASK = re.compile(r"[-_. ](masks?|seg|segmentation|gt)$|(?<=[/\\])(masks?|images?)[/\\]", re.I)
_LABEL_FILES = ("metadata.jsonl", "metadata.csv", "_classes.csv")
"""The tables that label their directory, in Hugging Face's and Roboflow's layouts."""
_MANIFEST_NAME = ".bnc-sorted.json"
"""Maps each original's path, relative to the sorted directory, to that of its link or copy.

Earlier versions recorded only the name of the link or copy, without its class directory.
"""


class _Directory(NamedTuple):
    parts: tuple[str, ...]  # The path from the root.
    images: list[str]
    other_files: list[str]


def read_directory(root: str, options: Data, labelled: bool) -> Dataset:
    """Read the images under a directory or, if it has none, its Parquet shards.

    Args:
        root: The directory.
        options: The exclusions, the class level and the column options.
        labelled: Whether to read labels.

    Returns:
        Rows ordered by directory, then by name. An image outside the classes has the label `""`.

    Raises:
        BncError: If there are neither images nor shards, or the class level is ambiguous.
    """
    directories = _walk_tree(root, options)
    other_files = [path for directory in directories for path in directory.other_files]
    unsupported = _format_unsupported_counts(other_files)
    if images := [path for directory in directories for path in directory.images]:
        labels = _assign_classes(root, directories, options.class_level) if labelled else None
        tables = filter(os.path.isfile, (os.path.join(root, name) for name in _LABEL_FILES))
        if labelled and labels is None and (file := next(tables, None)):
            table = read_table_dataset(file, options, "labels")
            pairs = zip(table.paths, np.asarray(table.labels).tolist(), strict=True)
            by_path = names.deduplicate_labels(((os.path.normpath(k), x) for k, x in pairs), file)
            labels = np.fromiter((by_path.get(os.path.relpath(x, root)) for x in images), object)
        _warn_about_masks(images)
        if unsupported:
            logger.warning("omitted images of %s in unsupported formats: %s", root, unsupported)
        return Dataset(images, labels, images=images)
    if shards := [path for path in other_files if path.lower().endswith(".parquet")]:
        splits = {x[1] for path in shards if (x := _SPLIT_SHARD.match(os.path.basename(path)))}
        if len(splits) > 1:
            found = format_truncated_list(sorted(splits))
            raise BncError(f"{root} holds the splits {found}: pass the shards of one")
        return read_table_dataset(shards, options, "labelled rows" if labelled else "rows")
    if unsupported:
        raise BncError(f"no images in {root}: these formats are unsupported: {unsupported}")
    raise BncError(f"no images in {root}: it is empty, or all its files are excluded or not images")


def record_sorted_copies(directory: Path, destinations: Mapping[Path, Path]) -> None:
    """Add to the manifest by which an image and its `--sort-into` link or copy are read once.

    Args:
        directory: The resolved directory that holds the class subdirectories.
        destinations: Maps the resolved path of each original to that of its link or copy.
    """
    manifest = _read_manifest(directory)
    for original, copy in destinations.items():
        if original != copy and original.drive == directory.drive:
            manifest[Path(os.path.relpath(original, directory)).as_posix()] = (
                f"{copy.parent.name}/{copy.name}"
            )
    with atomic_write(directory / _MANIFEST_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(manifest))


def find_sorted_copies(images: Collection[str]) -> set[str]:
    """Find the duplicates that `--sort-into` created.

    A copy that was moved to another class is still identified, by its name and content.

    Args:
        images: Image paths.

    Returns:
        Each link or copy whose original is also in `images`. If images were sorted into their own
        directory, the original is returned instead, so that the classes can be trained on.
    """
    resolved = {x: Path(x).resolve() for x in set(map(os.path.dirname, images))}
    manifests = {root: _read_manifest(root) for root in {x.parent for x in resolved.values()}}
    if not any(manifests.values()):
        return set()
    paths = {resolved[os.path.dirname(path)] / os.path.basename(path): path for path in images}
    originals = defaultdict(list)
    for root, manifest in manifests.items():
        for relative_path, name in manifest.items():
            if (original := Path(os.path.normpath(root / relative_path))) in paths:
                originals[root, os.path.basename(name)].append(original)
    return {
        paths[original if original.parent == copy.parent.parent else copy]
        for copy in paths
        if copy not in (candidates := originals[copy.parent.parent, copy.name])
        for original in candidates
        if _has_same_content(copy, original)
    }


def find_sorted_trees(images: Sequence[object]) -> list[tuple[Path, list[int], bool | None]]:
    """Find the images in class directories that `--sort-into` filled.

    Args:
        images: Paths, or images in memory.

    Returns:
        For each sorted directory: its path, the indices of its images, and whether any was put in
        its class by someone else. That is None if an earlier version wrote the manifest.
    """
    by_directory, by_root = defaultdict(list), defaultdict(list)
    for index, path in enumerate(images):
        if isinstance(path, str):
            by_directory[os.path.dirname(path)].append(index)
    for directory, indices in by_directory.items():
        by_root[Path(directory).resolve().parent].append((Path(directory).resolve().name, indices))
    trees = []
    for root, classes in by_root.items():
        if originals := {copy: root / original for original, copy in _read_manifest(root).items()}:
            copies = [
                f"{name}/{os.path.basename(str(images[i]))}" for name, x in classes for i in x
            ]
            is_edited = any(_is_replaced(root / copy, originals.get(copy)) for copy in copies)
            has_classes = all("/" in copy for copy in originals)
            rows = [index for _, indices in classes for index in indices]
            trees.append((root, rows, is_edited if has_classes else None))
    return trees


def _is_replaced(copy: Path, original: Path | None) -> bool:
    """Check whether a file is not the one that was sorted to its path."""
    return original is None or (original.exists() and not _has_same_content(copy, original))


def _walk_tree(root: str, options: Data) -> list[_Directory]:
    """Visit each directory once, and sort them independently of the file system."""
    directories, visited = [], set()
    root_prefix = "" if Path(root) == Path() else os.path.join(Path(root), "")
    pending: deque[tuple[str, tuple[str, ...]]] = deque([(root_prefix, ())])
    while pending:
        prefix, parts = pending.popleft()
        if (real_path := os.path.realpath(prefix)) in visited:
            logger.warning("skipped %s: it links to a directory that was already read", prefix)
            continue
        visited.add(real_path)
        directories.append(directory := _Directory(parts, [], []))
        for entry in _list_entries(prefix, is_root=not parts):
            path = prefix + entry.name
            if options.exclude and options.is_excluded(path, root_prefix):
                continue
            # Real directories go first, so that each is read under its own name, not a link's.
            if entry.is_dir(follow_symlinks=False):
                pending.appendleft((path + os.sep, (*parts, entry.name)))
            elif names.is_image(entry.name):
                # A broken link is kept so that it is reported. Reading a pipe would block.
                if (entry.is_symlink() and not os.path.exists(entry)) or entry.is_file():
                    directory.images.append(path)
            elif entry.name.lower().endswith((".parquet", *names.UNSUPPORTED_FORMATS)):
                directory.other_files.append(path)
            elif entry.is_symlink() and os.path.isdir(path) and not _is_ancestor(path, root):
                pending.append((path + os.sep, (*parts, entry.name)))
    copies = find_sorted_copies([path for x in directories for path in x.images])
    for directory in directories:
        directory.images[:] = [path for path in directory.images if path not in copies]
    return sorted(directories, key=lambda x: (list(map(normalize_unicode, x.parts)), x.parts))


def _is_ancestor(link: str, root: str) -> bool:
    """Following such a link would add the root's siblings, such as another domain."""
    return Path(root).resolve().is_relative_to(Path(link).resolve())


def _list_entries(directory: str, *, is_root: bool) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory or ".") as listing:
            entries = [entry for entry in listing if not names.is_ignored_name(entry.name)]
    except OSError as error:
        if is_root:
            raise
        logger.warning("skipped %s: %s", directory, error.strerror)
        return []
    return sorted(entries, key=lambda entry: (normalize_unicode(entry.name), entry.name))


def _format_unsupported_counts(files: list[str]) -> str:
    formats = names.UNSUPPORTED_FORMATS
    counts = {suffix: sum(path.lower().endswith(suffix) for path in files) for suffix in formats}
    return ", ".join(f"{count:,} {formats[x]} ({x})" for x, count in counts.items() if count)


def _warn_about_masks(images: list[str]) -> None:
    by_stem = defaultdict(list)
    for path in images:
        by_stem[_MASK.sub("", os.path.splitext(path)[0])].append(path)
    if pairs := [" and ".join(paths[:2]) for paths in by_stem.values() if paths[1:]]:
        examples = format_truncated_list(pairs, 2)
        logger.warning("images come in pairs: %s; omit masks with --exclude", examples)


def _assign_classes(root: str, tree: list[_Directory], level: int | None) -> np.ndarray | None:
    """Return the class directory above each image, or None if the tree has no classes."""
    populated = [directory for directory in tree if directory.images]
    depth, max_level = _count_wrappers(populated), max(len(x.parts) for x in populated)
    if level is not None and not (level == -1 or 1 <= level <= max_level):
        raise BncError(f"--class-level must be -1 or in [1, {max_level}] for {root}, got {level}")
    if not (branches := [x.parts for x in populated if len(x.parts) > depth]):
        return None
    # A branch that ends above a level takes its last directory as its class there.
    classes = {n: sorted({x[:n][-1] for x in branches}) for n in range(1, max_level + 1)}
    is_nested, top = max_level > depth + 1, classes[depth + 1]
    if level is None and is_nested and top[1:] and set(map(str.lower, top)) <= _SPLIT_NAMES:
        splits = format_truncated_list(top)
        raise BncError(f"{root} holds splits, not classes: pass one of {splits}")
    level = max_level if level == -1 else level or depth + 1
    if is_nested:
        counts = ", ".join(f"level {n} has {len(classes[n]):,}" for n in classes if n != level)
        logger.warning(
            f"{root}: {len(classes[level]):,} classes from directory level {level} "
            f"({format_truncated_list(classes[level])}); {counts}. "
            "If these are domains or superclasses, select another level with --class-level"
        )
    parents = {parts[: level - 1] for parts in branches}
    siblings = {x.parts[-1] for x in tree if len(x.parts) == level and x.parts[:-1] in parents}
    if empty := format_truncated_list(sorted(siblings.difference(classes[level]))):
        logger.warning("omitted directories of %s that hold no images: %s", root, empty)
    labels = [x.parts[:level][-1] if len(x.parts) > depth else "" for x in populated]
    return np.repeat(labels, [len(x.images) for x in populated])


def _count_wrappers(directories: list[_Directory]) -> int:
    """Count the single-child levels above the classes: two in `amazon/images/<class>`.

    A single directory that directly holds most of its images is the only class, not a wrapper.
    """
    depth = 0
    while len({x.parts[depth] for x in directories if len(x.parts) > depth}) == 1:
        direct_count = sum(len(x.images) for x in directories if len(x.parts) == depth + 1)
        if direct_count >= sum(len(x.images) for x in directories if len(x.parts) > depth + 1):
            break
        depth += 1
    return depth


def _has_same_content(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
    return False


def _read_manifest(directory: Path) -> dict[str, str]:
    with suppress(OSError, TypeError, ValueError):
        return dict(json.loads((directory / _MANIFEST_NAME).read_bytes()))
    return {}
