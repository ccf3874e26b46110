"""A labels file that several programs may edit at once, by the rules of `label_records`."""

import codecs
import csv
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from bnc._utils.files import atomic_write, check_writable, encode_utf8, is_read_only
from bnc._utils.logging import logger
from bnc.errors import BncError
from bnc.inputs import Dataset
from bnc.inputs.label_records import (
    RECORD_COLUMNS,
    LabelRecord,
    compute_match_fingerprint,
    match_records,
)
from bnc.inputs.names import format_truncated_list
from bnc.inputs.reader import deduplicate_labels
from bnc.inputs.tables import escape_cell, parse_text_table, unescape_cell

_LOCK_TIMEOUT_SECONDS = 10


class StaleLabelError(BncError):
    """A change that was made without knowledge of an image's current label."""


class LabelChange(NamedTuple):
    """A request to set, correct or withdraw one label.

    Attributes:
        path: The row's path in the data.
        label: The new class name, or None to withdraw the label.
        replaces: The label that the person saw, or None if there was none.
    """

    path: str
    label: str | None
    replaces: str | None


def check_labels_file(file: Path) -> None:
    """Validate a labels file before any expensive work.

    Args:
        file: The file, which need not exist.

    Raises:
        BncError: If labels could not be added to it without losing some of its content.
    """
    check_writable(file)
    if file.exists() and is_read_only(file):
        raise BncError(f"cannot add labels to {file}: it is read-only")
    _LabelTable(_read_bytes(file), file)


class LabelStore:
    """Edits label cells and appends records, and preserves the rest of the file.

    It is safe between processes, but not between threads: `ReviewSession` serializes access.

    Args:
        file: A .csv or .tsv file with `path` and `label` columns. The first label creates it.
        dataset: The data under review.
        learnt: The labels that the starting model has learnt, by row path.

    Attributes:
        file: The labels file.
        notice: What was last restored after another program overwrote it, or None.
    """

    file: Path
    notice: str | None

    def __init__(self, file: Path, dataset: Dataset, learnt: Mapping[str, str]) -> None:
        self.file, self.notice, self._dataset, self._learnt = file, None, dataset, learnt
        self._rows = {path: row for row, path in reversed(list(enumerate(dataset.paths)))}
        self._table, self._content = _LabelTable(b"", file), b""
        self._matches: dict[int, tuple[LabelRecord, str | None]] = {}  # By line of the table.
        self._needs_write = False
        self.reload_file()

    def get_records(self) -> dict[str, LabelRecord]:
        """Get the labels and withdrawals whose images exist, in the data or outside it.

        Returns:
            The records by resolved path, in the file's order.
        """
        pairs = [(path, x) for x, path in self._matches.values() if path and not x.is_blank]
        return dict(pairs) | {path: record for path, record in pairs if record.label is not None}

    def get_orphans(self) -> list[LabelRecord]:
        """Get the labels and withdrawals whose images are gone or have changed.

        Returns:
            The records, in the file's order.
        """
        return [x for x, path in self._matches.values() if not path and not x.is_blank]

    def get_labels(self) -> dict[str, str]:
        """Get the current labels: the model's, as changed by the records that are not stale.

        Returns:
            Class names by resolved path: the model's first, then in the file's order.
        """
        labels = dict(self._learnt)
        for path, record in self.get_records().items():
            if record.can_replace(labels.get(path)):
                labels.pop(path, None)
                labels |= {} if record.label is None else {path: str(record.label)}
        return labels

    def apply_changes(self, changes: Sequence[LabelChange]) -> None:
        """Apply all of the changes or none, and sync the file to disk.

        Args:
            changes: At most one for each row.

        Raises:
            StaleLabelError: If a row's label is not its change's `replaces`.
        """
        with self._lock_file():
            self.reload_file()
            labels, records = self.get_labels(), self.get_records()
            for path, _, replaces in changes:
                if (current := labels.get(path)) != replaces:
                    state = f"is now labelled {current}" if current else "now has no label"
                    raise StaleLabelError(f"{path} was changed elsewhere, and {state}")
            changes = [change for change in changes if change.label != change.replaces]
            updated = dict(self._matches)
            for path, label, replaces in changes:
                lines = [line for line, (_, match) in updated.items() if match == path]
                record = records.get(path, LabelRecord(path, None)).extend_history(replaces, label)
                for line in lines or [max([len(self._table.rows) - 1, *updated]) + 1]:
                    written = updated[line][0].path if lines else self._format_path(path)
                    updated[line] = replace(record, path=written, label=label), path
            if changes or self._needs_write:
                self._write_records(updated)

    def write_restored_records(self) -> None:
        """Write the records that the file has lost, if there are any."""
        if self._needs_write:
            self.apply_changes([])

    def reload_file(self) -> None:
        """Read the changes that other programs have made. An invalid file changes nothing."""
        if (content := _read_bytes(self.file)) == self._content:
            return
        if not content.strip():  # The file was renamed, deleted or truncated.
            self._content, self._needs_write = content, bool(self._matches)
            return
        table = _LabelTable(content, self.file)
        restored = self._restore_records(table)
        records = table.parse_records()
        matched = match_records(list(records.values()), self._dataset, self.file)
        paths = [self._dataset.paths[x] if isinstance(x, int) else x for _, x in matched]
        matches = [(record, path) for (record, _), path in zip(matched, paths, strict=True)]
        deduplicate_labels(((path, x.label) for x, path in matches if path), str(self.file))
        self._table, self._content, self._needs_write = table, content, bool(restored)
        self._matches = dict(zip(records, matches, strict=True))
        if restored:
            self.notice = (
                f"{self.file} was overwritten by an older copy, so the later labels of "
                f"{format_truncated_list(restored)} are kept; to withdraw one, clear its label cell"
            )
            logger.warning("%s", self.notice)

    def _restore_records(self, table: _LabelTable) -> list[str]:
        """Put back what an editor's stale buffer lacks: later versions, and the last records."""
        records, restored, missing = table.parse_records(), [], []
        lines = {(record.path, record.fingerprint): line for line, record in records.items()}
        fingerprints = {record.fingerprint for record in records.values()}
        for known in (record for record, _ in self._matches.values() if record.history):
            line = lines.get((known.path, known.fingerprint), lines.get((known.path, None)))
            if line is None and known.fingerprint not in fingerprints:
                missing.append(known)
                continue
            missing.clear()  # A later record survived, so those were deleted on purpose.
            if line is not None and (found := records[line]).label != known.label:
                was_typed = not found.fingerprint and found.label in (None, *known.history)
                if was_typed or found.is_older_than(known):
                    table.set_record(line, known)
                    restored.append(known.path)
        for known in missing:
            table.set_record(len(table.rows), known)
        return restored + [known.path for known in missing]

    def _write_records(self, matches: dict[int, tuple[LabelRecord, str | None]]) -> None:
        """Write the changed records, and give every typed label its image's fingerprint."""
        table = deepcopy(self._table)
        stored = table.parse_records()
        for line, (record, path) in matches.items():
            if path and not record.is_blank and not record.fingerprint:
                fingerprint = compute_match_fingerprint(self._dataset, self._rows.get(path, path))
                matches[line] = replace(record, fingerprint=fingerprint), path
            if matches[line][0] != stored.get(line):
                table.set_record(line, matches[line][0])
        content = table.serialize()
        with atomic_write(self.file) as temporary_path:
            temporary_path.write_bytes(content)
        _sync_directory(self.file.resolve().parent)
        self._table, self._content, self._matches = table, content, matches
        self._needs_write = False

    @contextmanager
    def _lock_file(self) -> Iterator[None]:
        file = self.file.resolve()
        try:
            with FileLock(file.with_name(f".{file.name}.lock"), _LOCK_TIMEOUT_SECONDS):
                yield
        except Timeout as error:
            raise BncError(f"another process holds the lock of {self.file}") from error

    def _format_path(self, row_path: str) -> str:
        """Return a path relative to the file, unless its other paths have a different base."""
        path, directory = Path(row_path), self.file.parent.resolve()
        if not path.exists():  # It identifies a row of features.
            return row_path
        # A symbolic link changes the meaning of a later "..", so only then are links resolved.
        absolute = path.parent.resolve() / path.name if os.pardir in path.parts else path.absolute()
        others = (record.path for record, match in self._matches.values() if match)
        has_same_base = all((directory / other).exists() for other in islice(others, 20))
        if has_same_base and absolute.drive == directory.drive:
            return os.path.relpath(absolute, directory)
        return str(absolute)


class _LabelTable:
    """A labels file's raw records, and the dialect to write them back in.

    Args:
        content: The file's bytes. Blank content gives a table with only a header.
        file: Its path, for the default delimiter and for messages.
    """

    def __init__(self, content: bytes, file: Path) -> None:
        default_delimiter = {".csv": b",", ".tsv": b"\t"}.get(file.suffix.lower())
        if not default_delimiter:
            raise BncError(f"cannot add labels to {file}: it must be a .csv or a .tsv file")
        if not content.strip():
            content = b"path" + default_delimiter + b"label"
        self._delimiter, records = parse_text_table(content, str(file))
        self._header, *self.rows = records or [[]]
        self._header += [""] * (max(map(len, self.rows), default=0) - len(self._header))
        columns = [name.strip().lower() for name in self._header]
        if not {"path", "label"} <= set(columns):
            raise BncError(
                f"cannot add labels to {file}: its first line must name the columns path and label"
            )
        self._terminator = "\r\n" if content.partition(b"\n")[0].endswith(b"\r") else "\n"
        self._byte_order_mark = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
        added = [name for name in RECORD_COLUMNS if name not in columns]
        self._header += added
        self._indices = [(columns + added).index(name) for name in RECORD_COLUMNS]
        self.rows = [row and row + [""] * (len(self._header) - len(row)) for row in self.rows]

    def parse_records(self) -> dict[int, LabelRecord]:
        records = {}
        for line, row in enumerate(self.rows):
            path, label, *others = (row[i].strip() if row else "" for i in self._indices)
            if path:
                cells = unescape_cell(path), unescape_cell(label), *others
                records[line] = LabelRecord.from_cells(*cells)
        return records

    def set_record(self, line: int, record: LabelRecord) -> None:
        if line == len(self.rows):
            self.rows.append([""] * len(self._header))
        cells = record.path, record.label, record.fingerprint, "|".join(record.history)
        for index, cell in zip(self._indices, cells, strict=True):
            self.rows[line][index] = escape_cell(str(cell or ""))

    def serialize(self) -> bytes:
        buffer = io.StringIO()
        writer = csv.writer(buffer, delimiter=self._delimiter, lineterminator=self._terminator)
        writer.writerows([self._header, *self.rows])
        return self._byte_order_mark + encode_utf8(buffer.getvalue())


def _read_bytes(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""


def _sync_directory(directory: Path) -> None:
    """Make a rename in `directory` durable across a power failure. Windows has no equivalent."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
