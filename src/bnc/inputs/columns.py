"""Interpret a table as images, features or labels, by the same rules for every container.

`assign_roles` decides what each column holds. `read_table_dataset` then streams the rows.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from typing import Any, Literal, NamedTuple

import numpy as np

from bnc._utils.logging import logger
from bnc.errors import BncError
from bnc.inputs import arrays, names, paths
from bnc.inputs.dataset import Data, Dataset, parse_backbone
from bnc.inputs.images import LazyImage, find_image
from bnc.inputs.names import format_truncated_list, is_label, normalize_column_name, quote_value
from bnc.inputs.tables import Table, TableSource, get_file_path, iterate_chunks

_SECONDARY_LABEL = re.compile(r"(class|label|category)(id|name|index)|.*labels?|choices?")
_INDEX_NAMES = ("", "index", "idx", "unnamed:0", "indexlevel0", "#", "row", "no")
_ID_NAME = re.compile(r"(?i:(^|[\W_])u?id)$|[a-z]I[dD]$")
_SERIAL_NUMBER_NAME = re.compile(r"(?i)(^|[\W_])(no|nr|num|number|index)\.?$")
_FEATURE_STEM = re.compile(r"f|feat(ure)?s?|emb(edding)?s?|vec(tor)?s?|dim|pixel")
# Permissive, so that a malformed number is an error rather than a silently dropped column.
_NUMERIC_CELL = re.compile(r"(?!\d+[-/:]\d)[^\w]{0,2}\d|nan$|-?inf$", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_FLAGS = {"1": 1, "1.0": 1, "true": 1, "0": 0, "0.0": 0, "false": 0, "": 0}
_SUMMARY_ROW = re.compile(r"(?i)((grand |sub-?)?totals?|sum|mean|average|count)\b[^\d./\\]*")
_SAMPLE_ROW_COUNT = 100

type Purpose = Literal["rows", "labelled rows", "labels", "labels by index"]
"""What a table is read for. The last two label other data: its files, or its row indices."""


class ColumnRoles(NamedTuple):
    """The role of each column of a table, as column indices.

    Attributes:
        path: The column of image paths or row identifiers, if any.
        labels: The column of labels, or the one-hot column of each class; none if not needed.
        features: One column of vectors, or the columns of numbers in feature order.
        unused: The non-empty columns without a role, except those named as an index or a label.
    """

    path: int | None
    labels: list[int]
    features: list[int]
    unused: list[int]


def read_table_dataset(source: TableSource, options: Data, purpose: Purpose) -> Dataset:
    """Read a table, and log one line on how it was interpreted.

    Args:
        source: The table.
        options: The column options and exclusions.
        purpose: What the table must provide.

    Returns:
        Its rows, with labels as stored. A table of labels has neither images nor features.

    Raises:
        BncError: If the table is malformed or ambiguous, or all its rows are excluded.
    """
    file, chunks = get_file_path(source), iterate_chunks(source, options)
    first = next(chunks)
    roles = assign_roles(first, options, purpose)
    decimal = _detect_decimal_separator(first, roles.features)
    row_paths: list[str] = []
    labels: list[Any] = []
    images: list[LazyImage] = []
    has_pixels = (
        roles.path is not None and _classify_cells(first.columns[roles.path][:9]) == "pixels"
    )

    def iterate_features(shard: Iterable[Table]) -> Iterator[np.ndarray]:
        # Paths and labels are collected here too, so that the table is read in one pass.
        for chunk in shard:
            if has_pixels:
                cells = chunk.columns[roles.path or 0]
                images.extend(x if isinstance(x, LazyImage) else LazyImage([x], 0) for x in cells)
            elif roles.path is not None:
                row_paths.extend(_parse_paths(chunk, roles.path))
            if roles.labels:
                labels.extend(_parse_labels(chunk, roles.labels))
            if roles.features:
                yield _parse_features(chunk, roles.features, decimal, first)

    if file is None and len(roles.features) == len(first.header) > 1 and decimal == ".":
        # A data frame of only features is equivalent to its array.
        roles = roles._replace(features=sorted(roles.features))
        features = arrays.to_features(source, first.name)
    else:
        shards = groupby(chain([first], chunks), lambda chunk: chunk.name)
        blocks = (arrays.validate_blocks(iterate_features(shard), name) for name, shard in shards)
        features = arrays.stack_blocks(chain.from_iterable(blocks))

    label_array = np.fromiter(labels, object) if labels else None
    dataset = Dataset(
        row_paths or names.make_row_paths(len(images or features)), label_array, images or None
    )
    if roles.features:
        backbone = parse_backbone(first.backbone, first.name) if first.backbone else None
        is_named = file or first.header != names.make_row_paths(len(first.header))
        header = [first.header[i] for i in roles.features] if is_named else []
        columns = header if header[1:] else None
        dataset = replace(dataset, features=features, backbone=backbone, columns=columns)
        if labels and _is_total_row(features, labels[-1]):
            logger.warning("omitted the last row of %s, which is the sum of the others", first.name)
            dataset = dataset.filter_rows([True] * (len(features) - 1) + [False])
    elif row_paths:
        dataset = dataset.filter_rows(find_image_rows(row_paths, first.name))
    if options.exclude and row_paths:
        dataset = dataset.filter_rows([not options.is_excluded(path) for path in dataset.paths])
    if not dataset.paths:
        raise BncError(f"--exclude omits every row of {first.name}")
    if "rows" in purpose and not roles.features and not images:
        files = paths.locate_images(dataset.paths, file)
        dataset = replace(dataset, paths=files, images=files)
    _log_interpretation(first, roles, dataset)
    return dataset


def find_image_rows(cells: Sequence[Any], name: str) -> list[bool]:
    """Tell the rows of images from those that a spreadsheet appends, with a warning for those.

    Args:
        cells: A table's column of paths.
        name: The name of the table in the warning.

    Returns:
        For each row, False if it is named like `Total`, or is a mere word among image files.
    """
    texts = list(map(str, cells))
    has_files = 2 * sum(map(names.is_any_image, texts)) > len(texts)
    summaries = set()
    for row in {0, *range(len(texts))[-5:]} if texts else ():
        is_word = (
            has_files and re.fullmatch(r"[^\d./\\]+", texts[row]) and names.is_label(cells[row])
        )
        if is_word or (row and _SUMMARY_ROW.fullmatch(texts[row])):
            summaries.add(row)
    if found := format_truncated_list(texts[row] for row in sorted(summaries)):
        logger.warning("omitted rows of %s that are summaries, not images: %s", name, found)
    return [row not in summaries for row in range(len(texts))]


def assign_roles(table: Table, options: Data, purpose: Purpose) -> ColumnRoles:
    """Give each column its role: by an option, else by its name, else by its content.

    Args:
        table: The first rows of a table.
        options: The column options.
        purpose: What the table must provide.

    Returns:
        The roles.

    Raises:
        BncError: If a required role has no candidate column, or several.
    """
    pool = ColumnPool(table, options, purpose)
    keys, kinds = pool.keys, pool.kinds
    path = pool.take_option("path", options.path_column)
    label = pool.take_option("label", options.label_column)

    primary, secondary = pool.primary, [i for i in pool.free if _SECONDARY_LABEL.fullmatch(keys[i])]
    path = pool.take_path() if path is None else path
    one_hot = _find_one_hot_columns(pool) if path is not None and label is None else []
    if label is None and not one_hot:
        exact = [i for i in primary if keys[i] == "label" and kinds[i] != "empty"]
        label = pool.take("label", exact, primary, secondary)

    # A column that may hold labels is never a feature, even if labels are not needed.
    candidates = (i for i in pool.free if i not in primary + secondary and kinds[i] != "empty")
    pool.free = [i for i in candidates if keys[i] not in _INDEX_NAMES]
    if path is None and purpose == "labels" and len(pool.free) + (label is not None) <= 2:
        path = pool.take("path", pool.free[:1])  # A table of two columns starts with its paths.
    elif path is None and purpose == "labels":  # Otherwise, the one column that never repeats.
        cells = {i: table.columns[i] for i in pool.free}
        path = pool.take("path", [i for i, x in cells.items() if len(set(map(str, x))) == len(x)])

    stem, series = _find_longest_series({i: keys[i] for i in pool.free})
    is_sole = purpose == "labelled rows" and [kinds[i] for i in pool.free].count("numbers") == 1
    ids = [i for i in pool.free if i not in series and _is_id_column(table, i, is_sole)]
    rest = [i for i in pool.free if i not in ids]
    has_features = "rows" in purpose and (path is None or kinds[path] != "pixels")
    features = _select_features(pool, path, rest, stem, series) if has_features else []
    if path is None and not features:
        problem = "neither image paths nor features" if "rows" in purpose else "no path column"
        raise pool.build_error("path", problem)
    if features and one_hot:
        label, one_hot = next((i for i in primary if i in one_hot), None), []
    if label is None and not one_hot and purpose != "rows":
        class_ids = [i for i in ids if path is not None and keys[i] != "id"]
        leftover = sorted(set(rest) - set(features))
        text = [i for i in pool.free if kinds[i] == "text"]
        has_box = len(text) == 1 and [kinds[i] for i in pool.free].count("numbers") == 4
        if (label := pool.take("label", text if has_box else leftover, class_ids)) is None:
            raise pool.build_error("label", "no labels")
    labels = [] if purpose == "rows" else one_hot if label is None else [label]
    return ColumnRoles(path, labels, features, sorted(set(pool.free) - set(features)))


class ColumnPool:
    """The columns of a table, from which one is taken for each role.

    Args:
        table: The first rows of a table, or all.
        options: The column options.
        purpose: What the table must provide.
    """

    # `free` indexes the columns that have no role yet, `reserved` the model's own features, and
    # `primary` the columns with the name of a label.

    def __init__(self, table: Table, options: Data, purpose: Purpose) -> None:
        feature_columns = options.feature_columns if "rows" in purpose else None
        model_keys = set(map(normalize_column_name, feature_columns or ()))
        self.table = table
        self.required_roles = ("path",) if purpose == "rows" else ("path", "label")
        self.keys = list(map(normalize_column_name, table.header))
        self.kinds = [_classify_cells(cells[:_SAMPLE_ROW_COUNT]) for cells in table.columns]
        if "rows" not in purpose or "features" in self.keys:  # Images in the table are not needed.
            self.kinds = [kind.replace("pixels", "empty") for kind in self.kinds]
        self.reserved = [i for i, key in enumerate(self.keys) if key in model_keys]
        self.free = [i for i, key in enumerate(self.keys) if key not in model_keys]
        label_names = set(names.LABEL_NAMES) - ({"y"} if {"x", "y"} <= set(self.keys) else set())
        self.primary = [i for i in self.free if self.keys[i] in label_names]

    def take(self, role: str, *tiers: list[int]) -> int | None:
        """Take the only free column of the first tier that has any.

        Args:
            role: `path` or `label`.
            *tiers: Column indices, in order of preference.

        Returns:
            Its index, or None if no tier has a free column.

        Raises:
            BncError: If that tier has several, and the role is required.
        """
        matches = next(filter(None, ([i for i in tier if i in self.free] for tier in tiers)), [])
        if matches[1:] and role in self.required_roles:
            header = format_truncated_list(self.table.header[i] for i in matches)
            raise self.build_error(role, f"several possible {role}s, {header}")
        return self.free.pop(self.free.index(matches[0])) if matches else None

    def take_path(self) -> int | None:
        """Take the column of paths, by its name or its content.

        Returns:
            Its index, if there is one.
        """
        keys, kinds = self.keys, self.kinds
        pixels = [i for i in self.free if kinds[i] == "pixels"]
        images = [i for i in self.free if kinds[i] == "images" and i not in self.primary]
        aliases = [i for i in self.free if keys[i] in names.PATH_NAMES and kinds[i] != "vectors"]
        exact = [i for i in aliases if i in pixels] or [i for i in aliases if keys[i] == "path"]
        return self.take("path", exact, pixels, images, aliases)

    def take_option(self, role: str, option: str | int | None) -> int | None:
        """Take the column that an option selects.

        Args:
            role: `path` or `label`.
            option: The column's name, or else its number from 1.

        Returns:
            Its index, or None if the option does not apply.

        Raises:
            BncError: If there is no such column, and the role is required.
        """
        if option is None or (self.keys == ["path", "label"] and str(option) not in ("1", "2")):
            return None
        by_name = [i for i in self.free if self.keys[i] == normalize_column_name(str(option))]
        index = self.take(role, by_name, [i for i in self.free if str(i + 1) == str(option)])
        if index is None and role in self.required_roles:
            raise self.build_error(role, f"no column {quote_value(option)}")
        return index

    def build_error(self, role: str, problem: str) -> BncError:
        """Build an error that names the option for a role, and lists the columns.

        Args:
            role: `path` or `label`.
            problem: What the table has.

        Returns:
            The error to raise.
        """
        return BncError(
            f"{self.table.name} has {problem}: pass a column's name or number as --{role}-column; "
            f"its columns are {format_truncated_list(self.table.header, 20)}"
        )


def _find_one_hot_columns(pool: ColumnPool) -> list[int]:
    """Return the columns beside the path, if they have names and mark one class in each row."""
    header, free = pool.table.header, [i for i in pool.free if pool.keys[i] not in ("", "id")]
    if not free[1:] or any(pool.keys[i] == "label" or " of " in header[0] for i in free):
        return []
    flags = [[_FLAGS.get(str(x).lower(), 9) for x in pool.table.columns[i][:256]] for i in free]
    counts = np.sum(flags, axis=0)
    # Beside a column such as `target`, flags are classes only if they complement it.
    is_valid = (counts == 1).all() if set(free) & set(pool.primary) else np.max(flags) == 1
    return free if is_valid else []


def _select_features(
    pool: ColumnPool, path: int | None, candidates: list[int], stem: str, series: list[int]
) -> list[int]:
    """Return one column of vectors if there is one, else the columns of numbers."""
    table, keys = pool.table, pool.keys
    numbers = sorted(pool.reserved + [i for i in candidates if pool.kinds[i] == "numbers"])
    vectors = [i for i in candidates if pool.kinds[i] == "vectors"]
    vectors = [i for i in vectors if keys[i] == "features"] or vectors
    if path is not None:
        sample = list(map(str, table.columns[path][:_SAMPLE_ROW_COUNT]))
        has_files = paths.has_existing_file(sample, table.name)
        vectors = [i for i in vectors if _is_embedding(keys[i], [table.columns[i]], has_files)]
        is_majority = len(series) > max(1, len(candidates) / 2)
        cells = [table.columns[i] for i in series]
        is_embedding = is_majority and _is_embedding(stem, cells, has_files)
        numbers = pool.reserved or (series if is_embedding else [])
    if vectors[1:]:
        raise BncError(f"{table.name} has several columns of lists: name exactly one 'features'")
    return vectors or (series if set(numbers) == set(series) else numbers)


def _classify_cells(cells: Sequence[Any]) -> str:
    """Return `numbers`, `vectors`, `images` (their paths), `pixels`, `text` or `empty`."""
    if isinstance(cells[0], LazyImage) or (
        not isinstance(cells[0], str | bytes | list) and find_image(cells[0]) is not None
    ):
        return "pixels"
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biufc":
        return "numbers" if (cells == cells).any() else "empty"
    if (first := next((x for x in cells if isinstance(x, list | np.ndarray)), None)) is not None:
        return "vectors" if np.asarray(first).dtype.kind in "biuf" else "empty"
    texts = [str(x) for x in cells if not isinstance(x, bytes | dict) and is_label(x)]
    if any(map(names.is_any_image, texts)):
        return "images"
    if texts and arrays.VECTOR_CELL.match(texts[0]):
        return "vectors"
    return "numbers" if any(map(_NUMERIC_CELL.match, texts)) else "text" if texts else "empty"


def _is_embedding(stem: str, columns: list[Any], has_files: bool) -> bool:
    """Numbers beside paths may be tags or boxes, so require a feature name or two indications."""
    has_fractions = any(re.search(r"\d[.,]0*[1-9]", str(x)) for c in columns for x in c[:20])
    is_wide = (len(columns) if columns[1:] else len(arrays.parse_vector(columns[0][0]))) >= 64
    return bool(_FEATURE_STEM.fullmatch(stem)) or has_fractions + is_wide + (not has_files) >= 2


def _is_id_column(table: Table, index: int, is_sole: bool) -> bool:
    """Check for an ID by name, or for distinct integers that are unlikely to be measurements."""
    name, cells = table.header[index], table.columns[index]
    if _ID_NAME.search(name):
        return True
    texts = [str(cell).removesuffix(".0") for cell in cells] if np.ndim(cells[0]) == 0 else []
    if len(set(texts)) < max(5, len(texts)) or not all(map(str.isdecimal, texts)):
        return False
    # Measurements in so narrow a range would probably contain a duplicate.
    is_dense = np.ptp(np.array(texts, float)) < max(len(texts), len(texts) ** 2 / 20)
    is_padded = any(text[1:] and text[0] == "0" for text in texts)
    return bool(is_sole or is_dense or is_padded or _SERIAL_NUMBER_NAME.search(name))


def _find_longest_series(keys: dict[int, str]) -> tuple[str, list[int]]:
    """Return the most common stem of names such as `f0, f1`, and its columns in numeric order."""
    by_stem = defaultdict(list)
    for index, key in keys.items():
        if match := re.fullmatch(r"(\D*)(\d{1,9})", key):
            by_stem[match[1]].append((int(match[2]), index))
    stem = max(by_stem, key=lambda stem: len(by_stem[stem]), default="")
    return stem, [index for _, index in sorted(by_stem[stem])]


def _format_location(chunk: Table, row: int) -> str:
    position = f"line {chunk.line_numbers[row]}" if chunk.line_numbers else "a row"
    return f"{chunk.name}: {position}"


def _parse_paths(chunk: Table, index: int) -> Iterator[str]:
    for row, cell in enumerate(chunk.columns[index]):
        if not is_label(cell):
            raise BncError(f"{_format_location(chunk, row)} has no path")
        yield str(cell)


def _parse_labels(chunk: Table, indices: list[int]) -> Iterator[Any]:
    """Yield each row's label, from a cell, a list of one, or one-hot columns."""
    if not indices[1:]:
        rows = list(chunk.columns[indices[0]])
    else:
        rows = [[] for _ in chunk.columns[0]]
        for index in indices:
            for row, cell in enumerate(chunk.columns[index]):
                if (flag := _FLAGS.get(str(cell).lower())) is None:
                    location = f"{_format_location(chunk, row)}, {quote_value(chunk.header[index])}"
                    raise BncError(f"{location} holds {quote_value(cell)}, not a one-hot 0 or 1")
                rows[row] += [chunk.header[index]] * flag
    for row, cell in enumerate(rows):
        cell = cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
        labels = cell if isinstance(cell, list) else [cell]
        if labels[1:] or (labels and isinstance(labels[0], list | dict)):
            raise BncError(
                f"{_format_location(chunk, row)} has several labels, "
                f"{format_truncated_list(labels)}: keep one, or select another --label-column"
            )
        yield labels[0] if labels else None


def _detect_decimal_separator(table: Table, indices: list[int]) -> str:
    columns = (table.columns[i] for i in indices if isinstance(table.columns[i][0], str))
    texts = list(map(str, chain.from_iterable(columns)))
    with_comma = [text for text in texts if "," in text]
    if table.delimiter == ";":
        return "." if not with_comma and any("." in text for text in texts) else ","
    return "." if all(map(_THOUSANDS.fullmatch, with_comma)) else ","


def _parse_features(chunk: Table, indices: list[int], decimal: str, first: Table) -> np.ndarray:
    """Return shape `(row_count, feature_count)`. The first chunk sets the length of vectors."""
    columns = [chunk.columns[i] for i in indices]
    if not indices[1:] and _classify_cells(first.columns[indices[0]][:1]) == "vectors":
        size = len(arrays.parse_vector(first.columns[indices[0]][0]))
        vectors = list(map(arrays.parse_vector, columns[0]))
        if sizes := set(map(len, vectors)) - {size}:
            raise BncError(f"{chunk.name} has rows of {size} and of {min(sizes)} features")
        return np.stack(vectors)
    if not any(isinstance(column[0], str) for column in columns):
        return np.column_stack(columns)
    with suppress(TypeError, ValueError):  # Parsing cell by cell is many times slower.
        if decimal == "." and np.isfinite(matrix := np.array(columns, float).T).all():
            return matrix
    rows = range(len(columns[0]))
    return np.array([[_parse_number(chunk, row, i, decimal) for i in indices] for row in rows])


def _parse_number(chunk: Table, row: int, index: int, decimal: str) -> float:
    cell = str(chunk.columns[index][row])
    is_ambiguous = decimal not in cell and _THOUSANDS.fullmatch(cell)
    text = names.normalize_characters(cell.replace(decimal, "."))
    if not is_ambiguous and names.is_number(text) and abs(float(text)) < np.inf:
        return float(text)
    problem = "could be thousands or a fraction" if is_ambiguous else "is not a finite number"
    location = f"{_format_location(chunk, row)}, {quote_value(chunk.header[index])}"
    raise BncError(f"{location} holds {quote_value(cell)}, which {problem}")


def _log_interpretation(table: Table, roles: ColumnRoles, dataset: Dataset) -> None:
    """Log at warning level if a table of features has unused columns."""

    def format_columns(*indices: int) -> str:
        return format_truncated_list(table.header[index] for index in indices)

    message = f"{len(dataset.paths):,} {'images' if dataset.images else 'rows'}"
    if roles.path is not None:
        message += f" from {format_columns(roles.path)}"
    if dataset.features is not None:
        feature_count = dataset.features.shape[1]
        message += f", {feature_count:,} features from {format_columns(*roles.features)}"
        message += f" (not {format_columns(*roles.unused)})" if roles.unused else ""
    if roles.labels and dataset.labels is not None:
        classes = set(map(names.normalize_label, set(map(str, filter(is_label, dataset.labels)))))
        message += f", {len(classes):,} classes from {format_columns(*roles.labels)}"
    log = logger.warning if roles.features and roles.unused else logger.info
    log("%s: %s", table.name, message)


def _is_total_row(features: np.ndarray, label: object) -> bool:
    """Check that the last row is labelled as a total and equals the sum of the others."""
    is_named = len(features) > 2 and re.search(r"(?i)total|^sum", str(label)) is not None
    return is_named and np.allclose(features[:-1].sum(axis=0), features[-1])
