"""The labels that a model has learnt, identified by one-way hashes and file sizes only."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from bnc.features import FeatureSet
from bnc.inputs.label_records import Fingerprint, compute_fingerprint
from bnc.statistics import DomainStatistics

UNKNOWN_INDEX = -1
"""The class index of a label that names none of the model's classes."""


@dataclass(frozen=True)
class LabelHistory:
    """One entry for each labelled image, and the classifier that resulted from them.

    Attributes:
        fingerprints: Shape `(entry_count, 3)`: a hash of the image's features, a hash of its file,
            and the file's size in bytes, or 0 if unknown.
        class_indices: Each entry's class, or `UNKNOWN_INDEX`.
        statistics: The target's statistics when labels were last given. Adaptation starts from
            them if some labelled images are no longer available.
        has_unknown: Whether the last class of `statistics` is "unknown".
        withdrawn: The hashes of the entries that were removed on request. They are not saved:
            they permit `save_model` to replace a file that still has those entries.
    """

    fingerprints: np.ndarray = field(default_factory=lambda: np.empty((0, 3), np.uint64))
    class_indices: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    statistics: DomainStatistics | None = None
    has_unknown: bool = False
    withdrawn: frozenset[int] = frozenset()

    def __len__(self) -> int:
        return len(self.class_indices)

    def find_rows(self, target: FeatureSet, labelled_rows: Iterable[int] = ()) -> dict[int, int]:
        """Find the rows of `target` that have an entry.

        Features vary with the precision and the machine, so file hashes are compared too.

        Args:
            target: The rows to search.
            labelled_rows: Rows whose files are hashed even if no entry has their size.

        Returns:
            The index of the entry, by row.
        """
        if not len(self):
            return {}
        hashes = self.fingerprints[:, :2].tolist()
        entries = {digest: entry for entry, pair in enumerate(hashes) for digest in pair}
        digests = enumerate(map(_hash_features, target.features))
        found = {row: entries[digest] for row, digest in digests if digest in entries}
        candidates = list(labelled_rows)
        if target.images and len(set(found.values())) < len(self):
            candidates += self.find_files(target.images) or []
        for row in candidates:
            if (
                row not in found
                and (digest := compute_row_fingerprint(target, row).digest) in entries
            ):
                found[row] = entries[digest]
        return found

    def find_files(self, images: Sequence[object]) -> list[int] | None:
        """Find the images that have an entry, reading only the files whose size matches one.

        Args:
            images: Paths, or images in memory.

        Returns:
            Indices into `images`, or None if only their features could identify them.
        """
        if not len(self):
            return []
        paths = [image for image in images if isinstance(image, str)]
        if len(paths) < len(images) or not self.fingerprints[:, 2].all():
            return None
        missing, sizes = (set(column) for column in self.fingerprints[:, 1:].T.tolist())
        found = []
        for row, path in enumerate(paths):
            with suppress(OSError, ValueError):
                size = os.stat(path).st_size  # noqa: PTH116 (pathlib is slower)
                if size in sizes and (file := compute_fingerprint(path)) and file.digest in missing:
                    missing.remove(file.digest)
                    found.append(row)
            if not missing:
                break
        return found

    def add_labels(
        self, target: FeatureSet, labels: Mapping[int, int], entries: Mapping[int, int]
    ) -> LabelHistory:
        """Record labels, replacing the earlier entries of the same images.

        Args:
            target: The rows that `labels` and `entries` refer to.
            labels: The class index, by row.
            entries: The result of `find_rows`.

        Returns:
            The extended history, with `statistics` unchanged.
        """
        is_kept = np.ones(len(self), bool)
        is_kept[[entries[row] for row in labels if row in entries]] = False
        added = [
            (_hash_features(target.features[row]), *compute_row_fingerprint(target, row))
            for row in labels
        ]
        fingerprints = np.array(added, np.uint64).reshape(-1, 3)
        return replace(
            self,
            fingerprints=np.concatenate([self.fingerprints[is_kept], fingerprints]),
            class_indices=np.array([*self.class_indices[is_kept], *labels.values()], np.int64),
        )

    def remove_entries(self, entries: Iterable[int]) -> LabelHistory:
        """Remove entries on request.

        Args:
            entries: Their indices.

        Returns:
            The reduced history, with `statistics` unchanged.
        """
        is_removed = np.isin(np.arange(len(self)), list(entries))
        return replace(
            self,
            fingerprints=self.fingerprints[~is_removed],
            class_indices=self.class_indices[~is_removed],
            withdrawn=self.withdrawn | set(self.fingerprints[is_removed, :2].ravel().tolist()),
        )

    def count_missing(self, fingerprints: np.ndarray) -> int:
        """Count the entries of another history that this one lacks, and did not withdraw.

        Args:
            fingerprints: The other history's `fingerprints`.

        Returns:
            The number of labels that replacing the other with this one would lose.
        """
        known = self.withdrawn | set(self.fingerprints[:, :2].ravel().tolist())
        return sum(map(known.isdisjoint, fingerprints[:, :2].tolist()))

    def select_classes(self, indices: np.ndarray, class_count: int) -> LabelHistory:
        """Drop the entries of other classes, and renumber the rest.

        Args:
            indices: The classes to keep, in ascending order.
            class_count: The number of classes before the selection.

        Returns:
            The reduced history. Entries of "unknown" are kept.
        """
        is_dropped = ~np.isin(self.class_indices, [*indices, UNKNOWN_INDEX])
        history = self.remove_entries(np.flatnonzero(is_dropped))
        kept, outputs = history.class_indices, np.append(indices, class_count)
        return replace(
            history,
            class_indices=np.where(kept == UNKNOWN_INDEX, kept, np.searchsorted(indices, kept)),
            statistics=self.statistics and self.statistics.select_classes(outputs),
        )


def deduplicate_rows(target: FeatureSet, rows: Iterable[int]) -> list[int]:
    """Keep only the last of the rows that have identical features.

    Args:
        target: The features.
        rows: Indices into `target`.

    Returns:
        One row for each distinct feature vector, so that a copy does not count twice.
    """
    return list({_hash_features(target.features[row]): row for row in rows}.values())


def compute_row_fingerprint(target: FeatureSet, row: int) -> Fingerprint:
    """Identify a row's content.

    Args:
        target: The rows.
        row: An index into `target`.

    Returns:
        The fingerprint of its file, or of its features if it has no file.
    """
    image = (target.images or target.paths)[row]
    return cast(Fingerprint, compute_fingerprint(image, target.features[row]))


def _hash_features(vector: np.ndarray) -> int:
    return cast(Fingerprint, compute_fingerprint(None, vector)).digest
