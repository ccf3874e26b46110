"""The rules of a label: which image it belongs to, and which value it may replace.

`--labels`, the review and the report all follow them. A labels file that bnc writes has two
columns beyond `path` and `label`: the image's fingerprint, and every label that bnc wrote there.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from bnc._utils.files import PathLike, atomic_write, get_cache_directory
from bnc.errors import BncError
from bnc.inputs.dataset import Data, Dataset, Label
from bnc.inputs.names import clean_class_name, is_label, normalize_label, quote_value
from bnc.inputs.paths import find_rows, match_rows
from bnc.inputs.tables import TableSource, iterate_chunks, unescape_cell

RECORD_COLUMNS = ("path", "label", "bnc_fingerprint", "bnc_history")
_MAX_PINNED_LABELS = 5000  # A longer table describes a whole data set, and is slow to hash.


class Fingerprint(NamedTuple):
    """The identity of an image's content.

    Attributes:
        digest: The first 64 bits of the SHA-256 of its file, or of its features if it has no file.
        size: The file's size in bytes, or 0 for features.
    """

    digest: int
    size: int

    def __str__(self) -> str:
        return f"{self.digest:016x}-{self.size}"


@dataclass(frozen=True)
class LabelRecord:
    """One row of a labels file.

    Attributes:
        path: The image's path, as written.
        label: The class, or None if the cell is blank.
        fingerprint: The content that was labelled. None in a typed row, which trusts its path.
        history: The labels that this record has had, and may replace. Empty in a typed row.
    """

    path: str
    label: Label | None
    fingerprint: Fingerprint | None = None
    history: tuple[str, ...] = ()

    @classmethod
    def from_cells(cls, path: object, label: Label, fingerprint: object, history: object) -> Self:
        """Parse the cells of `RECORD_COLUMNS`.

        Args:
            path: The image's path.
            label: The class, or a blank.
            fingerprint: The text of a `Fingerprint`, or a blank.
            history: Labels separated by "|", or a blank.

        Returns:
            The record.

        Raises:
            BncError: If `fingerprint` is malformed.
        """
        digest, _, size = str(fingerprint).partition("-")
        try:
            parsed = Fingerprint(int(digest, 16), int(size)) if is_label(fingerprint) else None
        except ValueError:
            raise BncError(
                f"the bnc_fingerprint of {quote_value(path)} is malformed: restore or clear it"
            ) from None
        label = clean_class_name(label) if isinstance(label, str) else label
        names = tuple(unescape_cell(str(history)).split("|")) if is_label(history) else ()
        return cls(str(path), label if is_label(label) else None, parsed, names)

    @property
    def is_blank(self) -> bool:
        """Whether it neither gives a label nor withdraws one, as in an unfilled form."""
        return self.label is None and not self.history

    def can_replace(self, current: Label | None) -> bool:
        """Test whether this record was made with knowledge of an image's current label.

        Args:
            current: The label in the model or in an earlier table, or None.

        Returns:
            False if the record is blank or stale. A typed label replaces any.
        """
        if current is None or not self.history:
            return not self.is_blank
        known = [*self.history, *([] if self.label is None else [self.label])]
        return _normalize_version(current) in map(_normalize_version, known)

    def is_older_than(self, other: LabelRecord) -> bool:
        """Test whether this is an earlier version of a record for the same image.

        Args:
            other: The other record.

        Returns:
            Whether `other`'s history continues this one's.
        """
        count = len(self.history)
        return 0 < count < len(other.history) and other.history[:count] == self.history

    def extend_history(self, *labels: Label | None) -> Self:
        """Append labels to the history, without consecutive repeats.

        Args:
            *labels: Labels, oldest first. None is a withdrawal, written as an empty name.

        Returns:
            The extended record.
        """
        history = list(self.history)
        for name in ("" if label is None else str(label).replace("|", "/") for label in labels):
            if name != (history[-1] if history else ""):
                history.append(name)
        return replace(self, history=tuple(history))


def read_records(table: TableSource, options: Data) -> list[LabelRecord] | None:
    """Read a table that has a fingerprint or a history column.

    Args:
        table: Any table.
        options: The column options, which help to identify its header.

    Returns:
        Its rows, or None for any other table, or if `options` selects another label column.
    """
    records = []
    for chunk in iterate_chunks(table, options):
        columns = dict(zip((x.strip().lower() for x in chunk.header), chunk.columns, strict=True))
        if not {"path", "label"} <= columns.keys() or columns.keys().isdisjoint(RECORD_COLUMNS[2:]):
            return None
        if str(options.label_column).lower() in columns.keys() - {"label"}:
            return None
        blank = [""] * len(columns["path"])
        cells = (np.array(columns.get(name, blank), object).tolist() for name in RECORD_COLUMNS)
        rows = (row for row in zip(*cells, strict=True) if is_label(row[0]))
        records += [LabelRecord.from_cells(*row) for row in rows]
    return [record for record in records if not options.is_excluded(record.path)]


def match_records(
    records: Sequence[LabelRecord], dataset: Dataset, file: PathLike | None
) -> list[tuple[LabelRecord, int | str | None]]:
    """Find the image of each record: by its path if the content agrees, and else by content.

    Args:
        records: The rows of one table.
        dataset: The data that the table labels.
        file: The table's path, if it has one.

    Returns:
        Each record, with any fingerprint that was pinned for it, and its image: a row index, the
        path of an image outside `dataset`, or None if it is gone or has changed. A typed label
        whose path matches nothing is an error.
    """
    directory = Path(file).parent if file else None
    typed = [i for i, x in enumerate(records) if x.label is not None and not x.fingerprint]
    others = sorted(set(range(len(records))) - set(typed))
    matches: dict[int, int | str | None] = {}
    expected = {i: fingerprint for i in others if (fingerprint := records[i].fingerprint)}
    for indices, find in (typed, match_rows), (others, find_rows):
        if paths := [records[i].path for i in indices]:
            matches |= zip(indices, find(paths, dataset, directory), strict=True)
    if file and 0 < len(typed) <= _MAX_PINNED_LABELS:
        expected |= _pin_fingerprints(Path(file), {i: matches[i] for i in typed}, dataset)
    moved = {i: x for i, x in expected.items() if not _has_content(dataset, matches[i], x)}
    found = _search_rows(dataset, moved.values())
    matches |= {i: found.get(fingerprint) for i, fingerprint in moved.items()}
    return [
        (replace(record, fingerprint=expected[i]) if i in expected else record, matches[i])
        for i, record in enumerate(records)
    ]


def compute_fingerprint(image: object, features: np.ndarray | None = None) -> Fingerprint | None:
    """Identify an image's content.

    Args:
        image: Its path, or any other value if it has no file.
        features: Its features, shape `(feature_count,)`, if they are known.

    Returns:
        The fingerprint of its file, or else of its features, or else None.
    """
    with suppress(OSError, ValueError):
        if isinstance(image, str) and not image.isdigit() and Path(image).is_file():
            content = Path(image).read_bytes()
            return Fingerprint(_hash_bytes(content), len(content))
    if features is None:
        return None
    return Fingerprint(_hash_bytes(np.ascontiguousarray(features, "<f4").data), 0)


def compute_match_fingerprint(dataset: Dataset, match: int | str) -> Fingerprint | None:
    """Identify the content of a result of `match_records`.

    Args:
        dataset: The data.
        match: A row index, or the path of an image outside it.

    Returns:
        The result of `compute_fingerprint`.
    """
    if isinstance(match, str):
        return compute_fingerprint(match)
    features = None if dataset.features is None else dataset.features[match]
    return compute_fingerprint((dataset.images or dataset.paths)[match], features)


def _has_content(dataset: Dataset, match: int | str | None, expected: Fingerprint) -> bool:
    """Trust the path where only one side has a file, since nothing can then be compared."""
    if match is None:
        return False
    actual = compute_match_fingerprint(dataset, match)
    if actual is None:  # The file is gone, unless the image is in memory.
        return isinstance(match, int) and not isinstance((dataset.images or [""])[match], str)
    return actual == expected or bool(actual.size) != bool(expected.size)


def _search_rows(dataset: Dataset, fingerprints: Iterable[Fingerprint]) -> dict[Fingerprint, int]:
    """Index the rows that may have one of `fingerprints`, reading only files of their sizes."""
    sizes, found = {fingerprint.size for fingerprint in fingerprints}, {}
    for row, image in enumerate((dataset.images or dataset.paths) if sizes else ()):
        size = 0
        with suppress(OSError, ValueError):
            size = os.stat(image).st_size if isinstance(image, str) else 0  # noqa: PTH116 (faster)
        if size in sizes and (fingerprint := compute_match_fingerprint(dataset, row)):
            found[fingerprint] = row
    return found


def _pin_fingerprints(
    file: Path, matches: dict[int, int | str | None], dataset: Dataset
) -> dict[int, Fingerprint]:
    """Return the content that each typed row's file had when this version of `file` was first read.

    A typed file has no column for that, so it is recorded in the cache directory.
    """
    with suppress(OSError, ValueError, BncError):  # The cache directory may be read-only.
        version = os.fsencode(f"{file.resolve()} {file.stat().st_mtime_ns}") + file.read_bytes()
        record = get_cache_directory() / "labels" / f"{_hash_bytes(version):016x}.json"
        pinned = json.loads(record.read_bytes()) if record.exists() else {}
        paths = {i: dataset.paths[x] if isinstance(x, int) else x for i, x in matches.items()}
        keys = {i: f"{_hash_bytes(os.fsencode(Path(x).absolute()))}" for i, x in paths.items() if x}
        added = {key: compute_fingerprint(paths[i]) for i, key in keys.items() if key not in pinned}
        if added := {key: fingerprint for key, fingerprint in added.items() if fingerprint}:
            with atomic_write(record) as temporary_path:
                temporary_path.write_text(json.dumps(pinned | added), "ascii")
        return {i: Fingerprint(*pinned[key]) for i, key in keys.items() if key in pinned}
    return {}


def _normalize_version(label: Label) -> str:
    return normalize_label(str(label).replace("|", "/"))


def _hash_bytes(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")
