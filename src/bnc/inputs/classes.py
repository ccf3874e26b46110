"""Read a list of classes, with optional indices and descriptions."""

import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from bnc._utils.logging import logger
from bnc.errors import BncError
from bnc.inputs import documents, tables
from bnc.inputs.dataset import ClassDescription, ClassSource, Data
from bnc.inputs.names import (
    format_truncated_list,
    normalize_column_name,
    normalize_label,
    to_class_name,
)

_NAME_COLUMNS = ("label", "class", "classname", "name", "labelname", "category", "categoryname")
_PLURAL_COLUMNS = ("labels", "classes", "classnames", "names", "categories")
_INDEX_COLUMN = re.compile(r"(label|class|category)?(id|idx|index|no|number)?")
_LEADING_INDEX = re.compile(r"(\d+)(\s*[,;:=\t]\s*|[.)]?\s+)\"?(.+?)\"?")
_TRAILING_INDEX = re.compile(r"\"?(.+?)\"?(\s*[,;:=\t]\s*|\s+)(\d+)")

type _Rows = tuple[Sequence[str] | None, Sequence[Sequence[Any]]]
"""The header, if any, and the cells of each row."""


class ClassList(dict[str, ClassDescription]):
    """The description of each class by name, in order.

    Attributes:
        first_index: The index that the list gives its first class: 0, or 1.
    """

    first_index = 0


def read_classes(source: ClassSource) -> ClassList:
    """Read a list of classes, and log the names that a file holds.

    Args:
        source: A file, a data frame, a mapping, or names.

    Returns:
        The classes in the order of their indices, or else of `source`.

    Raises:
        BncError: If the list is malformed, repeats a class, or has fewer than two.
    """
    file = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    name = file or "the list of classes"
    header, rows = _read_file(file) if file else _read_object(source, name)
    indices, entries = _select_columns(header, rows, name)
    classes = ClassList()
    if indices:
        classes.first_index = min(indices[0], 1, *indices)
        expected = range(classes.first_index, classes.first_index + len(indices))
        if missing := format_truncated_list(sorted(set(expected).difference(indices))):
            raise BncError(f"the indices in {name} must count from 0 or 1, but lack {missing}")
        entries = [entry for _, entry in sorted(zip(indices, entries, strict=True))]
    if any(not entry[0] for entry in entries):
        raise BncError(f"{name} has a description or an index with no label")
    labels = [entry[0] for entry in entries]
    counts = Counter(map(normalize_label, labels))
    if repeated := [label for label in labels if counts[normalize_label(label)] > 1]:
        raise BncError(f"{name} repeats a class: {format_truncated_list(repeated)}")
    if len(labels) < 2:
        raise BncError(f"{name} must name two classes or more, not {len(labels)}")
    classes.update((label, ClassDescription(*fields)) for label, *fields in entries)
    if file:
        logger.info(f"{file}: {len(labels):,} classes: {format_truncated_list(labels, 10)}")
    return classes


def filter_described(classes: Mapping[str, ClassDescription]) -> dict[str, ClassDescription]:
    """Select the classes that have a description or a kind.

    Args:
        classes: The result of `read_classes`.

    Returns:
        The entries with a non-empty field.
    """
    return {label: description for label, description in classes.items() if any(description)}


def _read_object(source: object, name: str) -> _Rows:
    if tables.is_data_frame(source) or isinstance(source, Path):
        table = tables.read_table(source, Data())
        return table.header, list(zip(*table.columns, strict=True))
    if isinstance(source, str) or not isinstance(source, Iterable):
        raise BncError(f"classes must be a file, a list or a mapping, not {type(source).__name__}")
    if isinstance(source, Mapping) and any(
        isinstance(x, ClassDescription) for x in source.values()
    ):
        return ("name", *ClassDescription._fields), documents.tabulate(source)[1]
    if not isinstance(source, Mapping):
        return documents.tabulate(sorted(source) if isinstance(source, Set) else list(source))
    # A checkpoint's configuration, an Ultralytics data set or a COCO file.
    wrapped = (source.get(key) for key in ("id2label", *_PLURAL_COLUMNS[1:]))
    return documents.tabulate(next((x for x in wrapped if isinstance(x, list | dict)), source))


def _read_file(file: str) -> _Rows:
    """Without a header each line is one name, because names such as ImageNet's contain commas."""
    suffix = Path(file).suffix.lower()
    if suffix in (".parquet", *documents.JSON_LINES_SUFFIXES):
        return _read_object(Path(file), file)
    if suffix in tables.WORKBOOK_SUFFIXES:
        rows = [cells for _, cells in tables.read_sheet(file)]
        start = _find_header(rows, is_table=True)
        return (None, rows) if start is None else (rows[start], rows[start + 1 :])
    with tables.wrap_read_errors(file):
        text = Path(file).read_text("utf-8-sig").strip()
        if suffix in (".json", ".yaml", ".yml") or re.fullmatch(
            r"(?s)\{.*\}|\[[^\]\n]*[,\n].*\]", text
        ):
            return _read_object(documents.parse_literal(text), file)
    lines = re.sub(r"\A(\"?sep=.*\n|#[\s#].*\n|\s*\n)+", "", text).split("\n")
    rows = [[cell.strip('" ') for cell in re.split("[,;\t]", line)] for line in lines]
    if (start := _find_header(rows, is_table=suffix in (".csv", ".tsv"))) is None:
        stripped = (line.rstrip(",;\t ").strip() for line in lines)  # A spreadsheet pads its rows.
        return None, _split_indices([re.sub(r'^"([^"]*)"$', r"\1", x) for x in stripped if x])
    records = list(tables.parse_records(io.StringIO("\n".join(lines[start:])), file))
    return list(records[0]) if records else None, [list(x.values()) for x in records]


def _find_header(rows: list[list[str]], *, is_table: bool) -> int | None:
    """In a plain list, `name` and any word below the first line are classes like any other."""
    keys = [[normalize_column_name(cell) for cell in cells if cell] for cells in rows[:50]]
    for index, row in enumerate(keys):
        known = {*_NAME_COLUMNS, "description", "id", "idx", "index"}.intersection(row)
        if row[1:] and len(known) >= (1 if is_table or not index else 2):
            return index
    for index, row in enumerate(keys):
        is_below_title = index > 1 and sum(map(bool, keys[:index])) == 1 and not keys[index - 1]
        is_first = index < 2 if is_table else not index and row != ["name"]
        if (is_first or is_below_title) and row[:1] and row[0] in _NAME_COLUMNS + _PLURAL_COLUMNS:
            return index
    return None


def _split_indices(lines: list[str]) -> list[Sequence[str]]:
    """Split `0 red` or `red,0` if every line has that form; `grade 1` and `5 euro` are names."""
    for pattern, number, name in (_LEADING_INDEX, 1, 3), (_TRAILING_INDEX, 3, 1):
        for start in 0, 1:  # A first line without an index is a title or a header.
            matches = [match for line in lines[start:] if (match := pattern.fullmatch(line))]
            indices = sorted(int(match[number]) for match in matches)
            if not len({x[name] for x in matches}) == len(lines) - start > 1:
                continue
            is_delimited = all(match[2].strip(" .)") for match in matches)
            first = int(number == 1 and not start and indices[0] > 0)
            if (is_delimited and not start) or indices == list(range(first, first + len(indices))):
                return [(match[number], match[name]) for match in matches]
    return [(line,) for line in lines]


def _select_columns(
    header: Sequence[str] | None, cells: Sequence[Sequence[Any]], name: str
) -> tuple[list[int], list[list[str]]]:
    """Return each row's index, if it has one, and its name, description and kind."""
    cells = [row for row in cells if any(map(to_class_name, row))]
    width = max(map(len, cells), default=0)
    rows = [[*map(to_class_name, row), *[""] * (width + 1 - len(row))] for row in cells]
    keys = list(map(normalize_column_name, header or ()))
    is_index = [
        [bool(re.fullmatch(r"\d+(\.0+)?", x)) for x in column] for column in zip(*rows, strict=True)
    ]
    integers = [i for i in range(width) if all(is_index[i])]
    candidates = [i for i, key in enumerate(keys[:width]) if key.endswith(("id", "idx", "index"))]
    for i in candidates if header else range(width * (width > 1 and not integers)):
        if any(is_index[i]) and not all(is_index[i]) and (header or i):
            raise BncError(
                f"{name} has a class without an index: {rows[is_index[i].index(False)][:-1]}"
            )
    if header:
        integers = [i for i in integers if keys[i] and _INDEX_COLUMN.fullmatch(keys[i])]
        named = [keys.index(key) for key in (*_NAME_COLUMNS, *_PLURAL_COLUMNS) if key in keys]
        others = [i for i in range(width) if keys[i] not in ("", *ClassDescription._fields)]
        others = [i for i in others if i not in integers]
        named = [i for i in named if i not in integers] or named or (integers and others[:1])
        if not named or (others[1:] and keys[named[0]] not in _NAME_COLUMNS + _PLURAL_COLUMNS):
            columns = format_truncated_list(header, 20)
            raise BncError(f"{name} has no column 'label': its columns are {columns}")
        fields = [keys.index(key) if key in keys else width for key in ClassDescription._fields]
        integers, selected = [i for i in integers if i != named[0]], [named[0], *fields]
    else:
        # Where names are numbers too, the indices are those that are not stored as text.
        integers = sorted(integers if width > 1 else [], key=lambda i: isinstance(cells[0][i], str))
        selected = [i for i in range(width) if i not in integers[:1]]
        if selected[1:] and all(re.fullmatch(r"n\d{8}", row[selected[0]]) for row in rows):
            del selected[0]  # Keras lists ImageNet's WordNet IDs before the names.
        if selected[3:] or any(isinstance(x, list | dict) for row in cells for x in row):
            raise BncError(f"{name} must hold names, or map each index to a name or the reverse")
    indices = [int(float(row[integers[0]])) for row in rows] if integers else []
    return indices, [[row[i] for i in selected] for row in rows]
