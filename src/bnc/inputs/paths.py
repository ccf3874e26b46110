"""Resolve the paths in a table: to files on disk, or to the rows of a dataset."""

# Paths stay strings here: a Path for each of a million rows costs seconds.
# ruff: noqa: PTH110, PTH113, PTH118, PTH120, PTH122, PTH208

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from urllib.parse import unquote

from bnc._utils.files import PathLike
from bnc.errors import BncError
from bnc.inputs import names
from bnc.inputs.dataset import Dataset
from bnc.inputs.names import format_truncated_list, normalize_unicode, quote_value


def locate_images(paths: Sequence[str], file: str | None) -> list[str]:
    """Resolve the paths of a table of images.

    Args:
        paths: The paths as written.
        file: The table's path, or None for a data frame.

    Returns:
        One path per row, relative to the working directory. A missing file keeps its row.

    Raises:
        BncError: If none of the files exists.
    """
    resolved = _resolve_paths(paths, os.path.dirname(file or ""), os.path.isfile)
    if not any(map(os.path.isfile, resolved)):
        raise BncError(
            f"no image in {file or 'the table'} exists, such as {quote_value(resolved[0])}: "
            "pass their directory or their features as the data, and this file as --labels"
        )
    return resolved


def has_existing_file(paths: Sequence[str], file: str) -> bool:
    """Check whether a table's paths refer to files.

    Args:
        paths: The paths as written.
        file: The table's path.

    Returns:
        True if at least one resolves to a file.
    """
    return any(map(os.path.isfile, _resolve_paths(paths, os.path.dirname(file), os.path.isfile)))


def match_rows(
    paths: Iterable[str], dataset: Dataset, base_directory: PathLike | None
) -> list[int | str]:
    """Find the row that each path in a table of labels refers to.

    A path that resolves to a file refers to that file. Only the others are matched by name.

    Args:
        paths: The paths as written.
        dataset: The data that the table labels.
        base_directory: The table's directory, or None if it is not a file.

    Returns:
        For each path, a row index, or the path of an image outside `dataset`.

    Raises:
        BncError: If a path matches no image, or several.
    """
    paths = list(paths)
    matches = find_rows(paths, dataset, base_directory, reject_ambiguous=True)
    if missing := [path for path, match in zip(paths, matches, strict=True) if match is None]:
        raise BncError(
            f"labelled but not in the data: {format_truncated_list(missing)}; "
            f"its rows have paths such as {quote_value(dataset.paths[0])}"
        )
    return [match for match in matches if match is not None]


def find_rows(
    paths: Iterable[str],
    dataset: Dataset,
    base_directory: PathLike | None,
    *,
    reject_ambiguous: bool = False,
) -> list[int | str | None]:
    """Do as `match_rows`, for paths that need not match.

    Args:
        paths: The paths as written.
        dataset: The data that the table labels.
        base_directory: The table's directory, or None if it is not a file.
        reject_ambiguous: Whether a path that matches several images is an error.

    Returns:
        For each path, a row index, the path of an image outside `dataset`, or None.

    Raises:
        BncError: If `reject_ambiguous` is set, and a path matches several images.
    """
    resolve_directory = cache(lambda x: normalize_unicode(os.path.realpath(x)).replace("\\", "/"))

    def get_key(path: str) -> str:
        directory, name = os.path.split(path.replace("\\", "/"))
        return f"{resolve_directory(directory)}/{normalize_unicode(name)}"

    paths, keys = list(paths), list(map(get_key, dataset.paths))
    rows = {key: row for row, key in reversed(list(enumerate(keys)))}
    base = os.fspath(base_directory or "")
    resolved = _resolve_paths(paths, base, lambda x: get_key(x) in rows or os.path.isfile(x))
    matches = [rows.get(get_key(x), x if os.path.isfile(x) else None) for x in resolved]
    if any(isinstance(x, str) for x in matches):  # The file or a row may be a link to the other.
        real = {os.path.realpath(path): row for row, path in enumerate(dataset.paths)}
        matches = [real.get(os.path.realpath(x), x) if isinstance(x, str) else x for x in matches]

    if unmatched := [i for i, match in enumerate(matches) if match is None]:
        # If the table points to a directory of other images, search that instead of the data.
        parents = {i: os.path.dirname(get_key(resolved[i])) for i in unmatched}
        external = filter(os.path.isdir, set(parents.values()) - set(map(os.path.dirname, keys)))
        images = [f"{x}/{name}" for x in external for name in os.listdir(x) if names.is_image(name)]
        index = _NameIndex(images)
        if not all(index.find_files(paths[i]) for i in unmatched):
            # A file missing from such a directory is not the data's file of the same name.
            index, populated = _NameIndex(keys), set(map(os.path.dirname, images))
            has_external = any(isinstance(match, str) for match in matches)
            anchored = {i for i in unmatched if has_external or os.path.dirname(paths[i])}
            unmatched = [i for i in unmatched if i not in anchored or parents[i] not in populated]
        for i in unmatched:
            files = index.find_files(paths[i])
            if files[1:] and reject_ambiguous:
                raise BncError(
                    f"{quote_value(paths[i])} could be any of {format_truncated_list(files)}: "
                    "write more of its path, or omit the others with --exclude"
                )
            matches[i] = rows.get(files[0], files[0]) if len(files) == 1 else None
    valid_types = int if dataset.images is None else (int, str)
    return [match if isinstance(match, valid_types) else None for match in matches]


class _NameIndex:
    """An index of images by name, stem and number.

    Args:
        files: Absolute paths with forward slashes.
    """

    def __init__(self, files: list[str]) -> None:
        self._root = os.path.commonprefix(files).rpartition("/")[0]  # noqa: RUF071
        self._files: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._tails = {""}
        for file in filter(names.is_any_image, dict.fromkeys(files)):
            *parts, name = file.split("/")
            self._tails.update("/".join(["", *parts[start:]]) for start in range(len(parts)))
            stem = os.path.splitext(name)[0].casefold()
            keys = [("name", name), ("folded name", name.casefold()), ("stem", stem)]
            if number := re.search(r"0*(\d+)\D*$", stem):
                keys.append(("number" if stem.isdigit() else "last number", number[1]))
            for key in keys:
                self._files[key].append(file)

    def find_files(self, path: str) -> list[str]:
        """Look up a path that does not exist on disk.

        Args:
            path: The path as written in a table.

        Returns:
            The files that match its name and the longest tail of its directory.
        """
        *parts, name = re.split(r"[/\\]+|\?d=", normalize_unicode(path))
        tails = ("/".join(["", *parts[start:]]) for start in range(len(parts) + 1))
        tail = next(tail for tail in tails if tail in self._tails)
        # Labelling tools write URLs, and prefix the name of an upload with a hash.
        folded = re.sub(r"^[0-9a-f]{8}-", "", unquote(name)).casefold()
        number = re.sub(r"^0+(?=\d)", "", names.normalize_label(name))
        keys = [("name", name), ("folded name", folded), ("stem", name.casefold())]
        for key in *keys, ("number", number), ("last number", number):
            if files := [x for x in self._files.get(key, ()) if os.path.dirname(x).endswith(tail)]:
                return [x for x in files if x == "/".join([self._root, *parts, name])] or files
        return []


def _resolve_paths(paths: Sequence[str], start: str, exists: Callable[[str], bool]) -> list[str]:
    """Join all paths to `start`, the working directory or the parent of `start`: the best match."""
    sample = paths[:: len(paths) // 1000 + 1]
    bases = start, "", os.path.join(start, os.pardir)
    best = max(bases, key=lambda base: sum(exists(_join_path(base, path)) for path in sample))
    return [_join_path(best, path) for path in paths]


def _join_path(base: str, path: str) -> str:
    """Join in this file system's separators and Unicode form, whichever system wrote the table."""
    joined = os.path.join(base, path.replace("\0", ""))
    if (path.isascii() and "\\" not in path) or os.path.exists(joined):
        return joined
    # Output tables write an undecodable byte of a file name as a backslash escape.
    joined = re.sub(r"\\udc([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), joined)
    result = ""
    for part in re.split(r"(?<=/)", joined.replace("\\", "/")):
        forms = (result + unicodedata.normalize(form, part) for form in ("NFC", "NFD"))
        result = next(filter(os.path.exists, (result + part, *forms)), result + part)
    return result
