"""Combine data with labels that are passed separately: scikit-learn's `y`, or a `LabelSource`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bnc._utils.logging import logger
from bnc.errors import BncError
from bnc.inputs import reader
from bnc.inputs.columns import Purpose, read_table_dataset
from bnc.inputs.dataset import Data, Dataset, DataSource, Label, LabelSource, to_data
from bnc.inputs.label_records import LabelRecord, compute_fingerprint, match_records, read_records
from bnc.inputs.names import format_truncated_list, is_label, normalize_label, normalize_unicode
from bnc.inputs.tables import get_file_path, is_data_frame


class LabelledDataset(NamedTuple):
    """A dataset in which some rows have a label.

    Attributes:
        dataset: The rows of the data, then the labelled images that are outside it.
        labels: Maps a row index of `dataset` to its label.
        appended: The row indices of the images that are outside the data.
        records: The record behind each label and each withdrawal, by row index.
        orphans: The records whose images are gone or have changed.
    """

    dataset: Dataset
    labels: dict[int, Label]
    appended: range
    records: Mapping[int, LabelRecord] = {}
    orphans: Sequence[LabelRecord] = ()


def attach_labels(data: DataSource, labels: LabelSource | None) -> LabelledDataset:
    """Read data, and match separate labels to its rows.

    Args:
        data: The data, whose own labels are ignored. Its options also apply to the tables.
        labels: The labels. A later table overrides an earlier one, unless its record is stale.

    Returns:
        The rows and their labels.

    Raises:
        BncError: If a labelled path matches no row or several, or one table contradicts itself.
    """
    options = to_data(data)
    dataset = reader.read(options, labelled=False)
    paths = list(dataset.paths)
    latest: dict[int, LabelRecord] = {}
    orphans: list[LabelRecord] = []
    external_rows: dict[str, int] = {}
    for item in labels if isinstance(labels, list | tuple) else [] if labels is None else [labels]:
        table = item if isinstance(item, Data) else replace(options, source=item)
        records, file = _read_label_source(table, dataset), get_file_path(table.source)
        if file and not records:
            logger.warning("%s has no label filled in", file)
        pairs = []
        for record, match in match_records(records, dataset, file):
            row = (
                match if not isinstance(match, str) else external_rows.get(os.path.realpath(match))
            )
            if row is None and isinstance(match, str) and record.label is not None:
                row = external_rows[os.path.realpath(match)] = len(paths)
                paths.append(match)
            if row is None:
                fingerprint = record.fingerprint or compute_fingerprint(match)
                orphans.append(replace(record, fingerprint=fingerprint))
            else:
                pairs.append((row, record))
        name = file or "the table"
        reader.deduplicate_labels(((paths[row], x.label) for row, x in pairs), name)
        _merge_records(latest, pairs, name)
    warn_of_orphans(orphans)
    by_row = {row: record.label for row, record in latest.items() if record.label is not None}
    appended = range(len(dataset.paths), len(paths))
    if added := paths[appended.start :]:
        logger.info("%d labelled images are outside the data, such as %s", len(added), added[0])
        dataset = replace(dataset, paths=paths, images=[*(dataset.images or ()), *added])
    return LabelledDataset(dataset, by_row, appended, latest, orphans)


def warn_of_orphans(orphans: Sequence[LabelRecord]) -> None:
    """Log the labels that are not applied, since no image has their content.

    Args:
        orphans: The records that `match_records` found no image for.
    """
    if paths := [record.path for record in orphans if record.label is not None]:
        logger.warning(
            "omitted %d labels whose images are gone, or have changed since they were labelled: "
            "%s; to apply them by path, clear any bnc_fingerprint and save their file again",
            len(paths),
            format_truncated_list(paths),
        )


def read_labels(table: LabelSource, purpose: Purpose = "labels") -> dict[str, Label]:
    """Read one table of labels.

    Args:
        table: A file or a data frame, optionally in a `Data`.
        purpose: `labels`, or `labels by index` to require an explicit path column.

    Returns:
        Maps each path, as written, to its label. Rows without a label are skipped.

    Raises:
        BncError: If the table is malformed or ambiguous, or gives a path two labels.
    """
    options = to_data(table)
    dataset = read_table_dataset(options.source, options, purpose)
    pairs = zip(dataset.paths, reader.list_labels(dataset), strict=True)
    return reader.deduplicate_labels(pairs, get_file_path(options.source) or "the data frame")


def read_labelled_subset(data: DataSource, labels: LabelSource) -> Dataset:
    """Read only the rows that `labels` names.

    Args:
        data: The data, whose own labels are ignored.
        labels: The labels.

    Returns:
        The labelled rows.

    Raises:
        BncError: If no row has a label.
    """
    dataset, by_row, *_ = attach_labels(data, labels)
    if not by_row:
        raise BncError("no row has a label to measure against")
    subset = dataset.filter_rows([row in by_row for row in range(len(dataset.paths))])
    return replace(subset, labels=np.array([by_row[row] for row in sorted(by_row)]))


def read_with_corrections(
    data: DataSource, y: np.typing.ArrayLike | None, labels: LabelSource
) -> Dataset:
    """Read labelled data, in which `labels` overrides and extends the existing labels.

    Args:
        data: The data.
        y: One label per row, or None for the data's own.
        labels: The corrections and additions.

    Returns:
        The rows that have a label from either.
    """
    original = reader.read_with_any_labels(data) if y is None else read_with_labels(data, y)
    dataset, by_row, appended, *_ = attach_labels(replace(to_data(data), source=original), labels)
    existing = {} if original.labels is None else dict(enumerate(original.labels.tolist()))
    classes = {normalize_label(label) for row, label in by_row.items() if row not in appended}
    if y is None and classes and classes.isdisjoint(map(normalize_label, set(existing.values()))):
        existing = {}  # The directories, such as `batch1`, are not classes.
    merged = np.fromiter(map((existing | by_row).get, range(len(dataset.paths))), object)
    return reader.select_labelled_rows(replace(dataset, labels=merged), "the data")


def read_with_labels(data: DataSource, y: np.typing.ArrayLike | None) -> Dataset:
    """Read data with one label per row, as scikit-learn's `fit` takes it.

    Args:
        data: The data.
        y: Labels of shape `(row_count,)`, whose spellings are kept; None for the data's own.

    Returns:
        The labelled rows.

    Raises:
        BncError: If `y` has the wrong length or type, or a missing value.
    """
    if y is None:
        return reader.read(data, labelled=True)
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import column_or_1d

    dataset = reader.read(data, labelled=False)
    try:
        # scikit-learn would convert pandas' categorical and nullable columns to floats.
        labels = column_or_1d(np.asarray(y.cpu() if hasattr(y, "cpu") else y), warn=True)
        with np.errstate(invalid="ignore"), warnings.catch_warnings():
            # A small sample of many classes does not indicate a regression problem here.
            warnings.filterwarnings("ignore", "The number of unique classes")
            check_classification_targets(labels)
    except (TypeError, ValueError) as error:
        raise BncError(f"y must hold one class label for each row. {error}") from error
    if labels.dtype.kind not in "biufUO":
        raise BncError(f"y must hold text, whole numbers or booleans, not {labels.dtype}")
    if len(labels) != len(dataset.paths):
        raise BncError(f"the data has {len(dataset.paths)} rows, but y has {len(labels)} labels")
    if labels.dtype.kind in "UO":
        if not all(map(is_label, np.asarray(y, object).ravel())):
            raise BncError("y holds NaN or empty text: omit the rows that have no label")
        labels = np.array([normalize_unicode(str(label)) for label in labels], labels.dtype.kind)
    return replace(dataset, labels=labels)


def _merge_records(
    latest: dict[int, LabelRecord], pairs: list[tuple[int, LabelRecord]], name: str
) -> None:
    """Apply one table's records to those of earlier tables, in place."""
    stale = []
    # Within one table, a label takes precedence over a withdrawal of the same image.
    for row, record in (dict(pairs) | {row: x for row, x in pairs if x.label is not None}).items():
        if (earlier := latest.get(row)) is None:
            latest[row] = record
        elif not record.can_replace(earlier.label) or record.is_older_than(earlier):
            stale += [] if record.label == earlier.label else [record.path]
        elif record.history and not earlier.is_older_than(record):
            latest[row] = replace(record, history=(*earlier.history, *record.history))
        else:
            latest[row] = record
    if stale:
        logger.warning(
            "refused stale labels in %s, which an earlier table has since changed: %s",
            name,
            format_truncated_list(stale),
        )


def _read_label_source(table: Data, dataset: Dataset) -> list[LabelRecord]:
    source: Any = table.source
    is_indexed = dataset.paths[0].isdigit()
    if isinstance(source, str | os.PathLike) or is_data_frame(source):
        if (records := read_records(source, table)) is not None:
            return [record for record in records if not record.is_blank]
        by_path = read_labels(table, "labels by index" if is_indexed else "labels")
        return [LabelRecord(*pair) for pair in by_path.items()]
    if not hasattr(source, "keys"):
        raise BncError(
            "labels must be a table, a mapping from path or row index to label, "
            f"or a list of those, not {type(source).__name__}"
        )
    # An integer key is a row index, unless the rows' own paths are integers.
    paths = {} if is_indexed else dict(enumerate(dataset.paths))
    pairs = ((paths.get(key, str(key)), label) for key, label in source.items())
    return [LabelRecord(*pair) for pair in reader.deduplicate_labels(pairs, "the mapping").items()]
