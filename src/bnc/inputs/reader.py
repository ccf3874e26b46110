"""Read any `DataSource`: dispatch on its form, concatenate its parts, and clean its labels."""

# Paths stay strings here: a Path for each of a million rows costs seconds.
# ruff: noqa: PTH111, PTH112, PTH119, PTH122

import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, compress
from typing import Any
from zipfile import BadZipFile

import numpy as np
from PIL.Image import Image

from bnc._utils.logging import logger, silence_logger
from bnc.errors import BncError
from bnc.inputs import names
from bnc.inputs.arrays import split_rows, stack_blocks, to_features
from bnc.inputs.columns import read_table_dataset
from bnc.inputs.dataset import Data, Dataset, DataSource, align_columns, parse_backbone, to_data
from bnc.inputs.directories import find_sorted_copies, read_directory
from bnc.inputs.image_collections import read_collection
from bnc.inputs.names import (
    deduplicate_labels,
    format_truncated_list,
    is_label,
    make_row_paths,
    normalize_label,
)
from bnc.inputs.tables import SUFFIXES, is_data_frame

_UNLABELLED = ("no label", "no-label", "nolabel", "unlabeled", "unlabelled")
_NUMPY_SUFFIXES = (".npz", ".npy")


def read(data: DataSource, *, labelled: bool) -> Dataset:
    """Read data without opening any image.

    Args:
        data: Any form listed in docs/data.md.
        labelled: If true, rows without a label are omitted. If false, labels are not read.

    Returns:
        The rows, in a stable order.

    Raises:
        BncError: If the data is missing, malformed or ambiguous, or lacks required labels.
    """
    dataset, name = _read_source(to_data(data), labelled)
    return select_labelled_rows(dataset, name) if labelled else replace(dataset, labels=None)


def read_with_any_labels(data: DataSource) -> Dataset:
    """Read every row, with labels if the data has valid ones.

    Args:
        data: Any form listed in docs/data.md.

    Returns:
        All rows. If only some have a label, labels are strings and the others' is empty.

    Raises:
        BncError: If the data cannot be read even without labels.
    """
    data, dataset = to_data(data), None
    try:
        dataset, name = _read_source(data, labelled=True)
        with silence_logger():
            present, has_label = _clean_labels(dataset, name)
    except BncError:
        return read(dataset or data, labelled=False)
    labels = np.full(len(has_label), "", present.astype(str).dtype)
    labels[has_label] = present
    return replace(dataset, labels=present if all(has_label) else labels)


def select_labelled_rows(dataset: Dataset, name: str) -> Dataset:
    """Omit the rows without a label, with a warning, and unify the spellings of each class.

    Args:
        dataset: Rows with labels as stored.
        name: The name of the data in messages.

    Returns:
        The labelled rows. Labels are integers, booleans or strings.

    Raises:
        BncError: If no row has a label, an image has two, or a label is a fraction.
    """
    labels, has_label = _clean_labels(dataset, name)
    if unlabelled := format_truncated_list(compress(dataset.paths, np.logical_not(has_label))):
        logger.warning("omitted rows of %s that have no label: %s", name, unlabelled)
    return replace(dataset.filter_rows(has_label), labels=labels)


def list_labels(dataset: Dataset) -> list[Any]:
    """List a dataset's labels, with `clean_class_name` applied to strings.

    Args:
        dataset: Rows with labels as stored.

    Returns:
        One value per row, or an empty list if `dataset.labels` is None. A placeholder such as
        `no_label`, or -1 among names, becomes the empty string.
    """
    labels = [] if dataset.labels is None else dataset.labels.tolist()
    cleaned = {x: names.clean_class_name(x) for x in set(labels) if isinstance(x, str)}
    keys = {x: normalize_label(x) for x in set(labels) if is_label(x)}
    others = set(keys.values()) - {"-1", *_UNLABELLED}
    placeholders = [x for x, key in keys.items() if key not in others]
    if "-1" in keys.values() and all(map(names.is_number, others)):
        placeholders = [x for x in placeholders if keys[x] != "-1"]
        if len(others) > 1:
            logger.warning("the label -1 is read as a class: leave it empty if it means no label")
    if placeholders:
        logger.warning("%s is read as no label", format_truncated_list(placeholders))
    cleaned |= dict.fromkeys(placeholders, "")
    return [cleaned.get(label, label) for label in labels]


def _read_source(data: Data, labelled: bool) -> tuple[Dataset, str]:
    """Return all rows with labels as stored, and the name of the data in messages."""
    source: Any = data.source
    if isinstance(source, Dataset):
        return source, "the data"
    if isinstance(source, Mapping) and hasattr(source, "column_names"):
        raise BncError(f"the data holds splits: pass one of {format_truncated_list(source)}")
    if is_data_frame(source):
        dataset = read_table_dataset(source, data, "labelled rows" if labelled else "rows")
        return dataset, "the data frame"
    if (items := _list_items(data)) is None:
        if collection := read_collection(source, labelled):
            return collection, "the data"
        features = to_features(source, "the data")
        if labelled:
            raise BncError(  # scikit-learn's estimator checks prescribe this wording.
                "the data has no labels, so it requires y to be passed, but the target y is None"
            )
        return Dataset(make_row_paths(len(features)), features=features), "the data"
    try:
        parts = [
            Dataset([str(index)], images=[item])
            if isinstance(item, Image)
            else _read_path(item, data, labelled, is_only_item=len(items) == 1)
            for index, item in enumerate(items)
        ]
    except OSError as error:
        raise BncError(f"cannot read {error.filename or 'the data'}: {error.strerror}") from error
    if parts[1:]:
        return _concatenate_parts(parts, items), "the data"
    return parts[0], items[0] if isinstance(items[0], str) else "the data"


def _list_items(data: Data) -> list[str | Image] | None:
    """Return the paths and images that the source is or lists; None if it is a matrix."""
    item_type = str | os.PathLike | Image
    source: Any = [data.source] if isinstance(data.source, item_type) else data.source
    is_sequence = isinstance(source, list | tuple) or getattr(source, "ndim", None) == 1
    if not is_sequence or not isinstance(next(iter(source), None), item_type):
        return None
    for index, item in enumerate(source):
        if not isinstance(item, item_type) or item == "":
            raise BncError(f"item {index} of the data, {item!r:.40}, is not a path or an image")
    items = [item if isinstance(item, Image) else str(os.fspath(item)) for item in source]
    if items[1:]:  # A shell glob such as `photos/*` also matches system files.
        items = [item for item in items if isinstance(item, Image) or not _is_omitted(item, data)]
    if not items:
        raise BncError("no images in the data: every path is excluded, hidden or a system file")
    return items


def _is_omitted(path: str, options: Data) -> bool:
    name = os.path.basename(path)
    is_ignored = names.is_ignored_name(name) and (name == "__MACOSX" or not os.path.isdir(path))
    return is_ignored or options.is_excluded(path, path.removesuffix(name))


def _read_path(path: str, options: Data, labelled: bool, *, is_only_item: bool) -> Dataset:
    if path.startswith("~") and not os.path.lexists(path):
        path = os.path.expanduser(path)
    if not os.path.lexists(path):
        raise BncError(f"{path:.300} does not exist")
    if os.path.isdir(path):
        return read_directory(path, options, labelled)
    suffix = os.path.splitext(path)[1].lower()
    if suffix in SUFFIXES:
        return read_table_dataset(path, options, "labelled rows" if labelled else "rows")
    if suffix in _NUMPY_SUFFIXES:
        return _read_numpy(path, labelled)
    if is_only_item and suffix in names.UNSUPPORTED_FORMATS:
        raise BncError(f"{path} is in an unsupported format: {names.UNSUPPORTED_FORMATS[suffix]}")
    if is_only_item and suffix and not names.is_image(path):
        suffixes = ", ".join(SUFFIXES + _NUMPY_SUFFIXES)
        raise BncError(f"{path} is not a directory, an image or one of {suffixes}")
    return Dataset([path], images=[path])


def _read_numpy(file: str, labelled: bool) -> Dataset:
    required = ("X", "paths", "backbone", "y") if labelled else ("X", "paths", "backbone")
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        with nullcontext({"X": loaded}) if isinstance(loaded, np.ndarray) else loaded as archive:
            keys = list(archive)
            arrays = {key: archive[key] for key in keys if key in required or not keys[1:]}
    except (ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise BncError(
            f"{file} is truncated, pickled or not a NumPy file: it must hold numbers and strings"
        ) from error
    if "X" not in keys and len(keys) != 1:
        found = format_truncated_list(keys)
        raise BncError(f"{file} needs its features in an array named X; it has {found}")
    matrix = arrays.pop("X" if "X" in keys else keys[0])
    rows = read_collection(matrix, labelled=False) if matrix.ndim > 2 else None
    features = None if rows else to_features(matrix, file)
    rows = rows or Dataset(make_row_paths(len(matrix)), features=features)
    backbone = parse_backbone(str(arrays.pop("backbone")), file) if "backbone" in arrays else None
    for key, values in arrays.items():
        if values.shape not in ((len(rows.paths),), (len(rows.paths), 1)):
            raise BncError(
                f"{key} in {file} has shape {values.shape}, "
                f"but needs one value for each of {len(rows.paths):,} rows"
            )
        arrays[key] = (np.strings.decode(values) if values.dtype.kind == "S" else values).ravel()
    paths = arrays.get("paths", np.array(rows.paths)).astype(str).tolist()
    return replace(rows, paths=paths, labels=arrays.get("y"), backbone=backbone)


def _concatenate_parts(parts: list[Dataset], items: list[str | Image]) -> Dataset:
    columns = next((part.columns for part in parts if part.columns), None)
    parts = [align_columns(part, columns) for part in parts]
    formats = [None if x.features is None else (x.features.shape[1], x.backbone) for x in parts]
    paths: list[str] = []
    for part, item, part_format in zip(parts, items, formats, strict=True):
        if part_format != formats[0]:
            raise BncError(
                f"cannot join {item} to {items[0]}: "
                "pass only images, or only features of one width and backbone"
            )
        is_numbered = part.paths == make_row_paths(len(part.paths))
        indices = range(len(paths), len(paths) + len(part.paths))
        paths.extend(map(str, indices) if is_numbered else part.paths)
    label_lists = ([None] * len(x.paths) if x.labels is None else x.labels.tolist() for x in parts)
    labels = np.fromiter(chain.from_iterable(label_lists), object)
    if matrices := [part.features for part in parts if part.features is not None]:
        features = stack_blocks(x[rows] for x in matrices for rows in split_rows(x.shape))
        return Dataset(paths, labels, None, features, parts[0].backbone, columns)
    images = [image for part in parts for image in part.images or ()]
    copies = find_sorted_copies(paths)
    return Dataset(paths, labels, images).filter_rows([path not in copies for path in paths])


def _clean_labels(dataset: Dataset, name: str) -> tuple[np.ndarray, list[bool]]:
    """Return the labels that are present, and whether each row has one."""
    labels = list_labels(dataset)
    if not any(has_label := list(map(is_label, labels))):
        raise BncError(
            f"{name} has no labels: use class directories, a table of labels with --labels, "
            "or an .npz that holds y"
        )
    if dataset.images:
        deduplicate_labels(zip(map(os.path.normpath, dataset.paths), labels, strict=True), name)
    present = np.array(list(compress(labels, has_label)))
    if present.dtype.kind == "f":  # Missing values turn a column of integers into floats.
        if len(invalid := present[(np.abs(present) >= 2**53) | (present != present.round())]):
            raise BncError(f"{name} has the label {invalid[0]}: a measurement, not a class")
        present = present.astype(int)
    elif present.dtype.kind not in "biu":
        present = _unify_spellings(present.astype(str).tolist(), name)
    return present, has_label


def _unify_spellings(labels: list[str], name: str) -> np.ndarray:
    """Replace labels of equal `normalize_label` with the shortest, then most frequent, of them."""
    counts, spellings = Counter(labels), defaultdict(list)
    for label in sorted(counts, key=lambda label: (len(label), -counts[label], label)):
        spellings[normalize_label(label)].append(label)
    if merged := format_truncated_list(" = ".join(x) for x in spellings.values() if x[1:]):
        logger.warning("%s spells some classes in several ways: %s", name, merged)
    canonical = {label: group[0] for group in spellings.values() for label in group}
    return np.array([canonical[label] for label in labels])
