"""Read the group of each row, such as its site or camera."""

# Paths stay strings here: a Path for each of a million rows costs seconds.
# ruff: noqa: PTH100, PTH112

import os
from dataclasses import replace
from typing import Any

import numpy as np

from bnc._utils.logging import logger, silence_logger
from bnc.errors import BncError
from bnc.inputs import reader
from bnc.inputs.dataset import Data, Dataset, LabelSource, to_data
from bnc.inputs.labels import attach_labels
from bnc.inputs.names import format_truncated_list, is_label, normalize_column_name
from bnc.inputs.tables import SUFFIXES, is_data_frame, iterate_chunks

DIRECTORY = "directory"
"""The value of `group_by` that groups rows by the first directory below the data."""


def read_groups(data: Data, group_by: str, labels: LabelSource | None = None) -> np.ndarray:
    """Name the group of each row of some data.

    Args:
        data: The data.
        group_by: A column of its table, an array of its .npz file, or `DIRECTORY`. A column of that
            name comes first.
        labels: Tables that are searched for the column if the data lacks it.

    Returns:
        A string for each row, which is empty if no table gives its group.

    Raises:
        BncError: If no table has the column.
    """
    sources = _list_sources(data.source)
    columns: list[str] = []
    by_source = [_read_column(replace(data, source=x), group_by, columns) for x in sources]
    values = [value for column in by_source for value in column or ()]
    if values and all(by_source) and not data.exclude:
        return _to_names(values)
    with silence_logger():
        dataset = reader.read(data, labelled=False)
    if not values:
        if group_by == DIRECTORY:
            return _name_directories(dataset, sources)
        sources = _list_sources(labels)
        by_source = [_read_column(to_data(x), group_by, columns) for x in sources]
    tables = [to_data(x) for x, column in zip(sources, by_source, strict=True) if column]
    if not tables:
        found = f"the columns are {format_truncated_list(columns)}" if columns else "there is none"
        raise BncError(
            f"--group-by takes `directory` or a column of a table, got {group_by}; {found}"
        )
    with silence_logger():
        tables = [replace(x, label_column=group_by, exclude=data.exclude) for x in tables]
        by_row = attach_labels(dataset, tables).labels
    return _to_names([by_row.get(row) for row in range(len(dataset.paths))])


def _list_sources(source: object) -> list[Any]:
    return list(source) if isinstance(source, list | tuple) else [source]


def _read_column(options: Data, name: str, columns: list[str]) -> list[object] | None:
    """Return the cells of a column, or None. The names of the other columns go into `columns`."""
    source: Any = options.source
    path = os.fspath(source).lower() if isinstance(source, str | os.PathLike) else ""
    if path.endswith(".npz"):
        with np.load(source) as archive:
            columns.extend(archive)
            return archive[name].ravel().astype(str).tolist() if name in archive else None
    if not (path.endswith(SUFFIXES) or is_data_frame(source)):
        return None
    cells: list[object] = []
    for chunk in iterate_chunks(source, options):
        keys = list(map(normalize_column_name, chunk.header))
        if normalize_column_name(name) not in keys:
            columns.extend(chunk.header)
            return None
        cells += np.array(chunk.columns[keys.index(normalize_column_name(name))], object).tolist()
    return cells


def _to_names(values: list[object]) -> np.ndarray:
    names = np.array([str(value) if is_label(value) else "" for value in values])
    if missing_count := int((names == "").sum()):
        logger.warning("%d rows have no group, so they count only toward the whole", missing_count)
    return names


def _name_directories(dataset: Dataset, sources: list[Any]) -> np.ndarray:
    """Use the first level below the one directory given, or else below the paths' common one."""
    directories = [path.replace("\\", "/").rpartition("/")[0] for path in dataset.paths]
    absolute = {directory: os.path.abspath(directory) for directory in set(directories)}
    source: Any = sources[0] if len(sources) == 1 else None
    is_tree = dataset.images and isinstance(source, str | os.PathLike) and os.path.isdir(source)
    root = os.path.abspath(source) if is_tree else os.path.commonpath(list(absolute.values()))
    names = {key: os.path.relpath(x, root).partition(os.sep)[0] for key, x in absolute.items()}
    if set(names.values()) == {"."}:
        raise BncError("--group-by directory needs images in several directories below the data")
    return np.array([names[directory] for directory in directories])
