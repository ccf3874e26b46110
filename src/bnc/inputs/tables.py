"""The one table reader, for delimited text, list files, JSON, workbooks, Parquet and frames.

It has three levels:

- `iterate_chunks` and `read_table` turn any container into a `Table`. In text and workbooks they
  locate the header below any title. A new container is one more branch of `iterate_chunks`.
- `iterate_records`, `parse_records` and `parse_text_table` return cells as stored, from a file
  whose first line is its header. They serve code that verifies or edits a file.
- `_parse_delimited` is the only CSV parser.

What the columns mean is decided elsewhere: in `columns`, `predictions` and `classes`.
"""

import csv
import io
import json
import os
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate, batched, chain, islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

import numpy as np

from bnc._utils.files import PathLike
from bnc.errors import BncError
from bnc.inputs import documents, names
from bnc.inputs.dataset import Data
from bnc.inputs.images import LazyImage
from bnc.inputs.names import is_any_image, is_number, normalize_column_name

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from pandas import DataFrame

BACKBONE_KEY = b"bnc.backbone"
"""The key of a Parquet schema's metadata that holds the backbone, as JSON."""
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON_SUFFIXES = (".json", *documents.JSON_LINES_SUFFIXES)
SUFFIXES = (
    ".csv",
    ".tsv",
    ".txt",
    ".list",
    ".lst",
    ".parquet",
    *_JSON_SUFFIXES,
    *WORKBOOK_SUFFIXES,
)
_SAMPLE_LINE_COUNT = 50
_TEXT_CHUNK_SIZE = 256
_BINARY_CHUNK_SIZE = 2048

_NON_SPACE = re.compile(r"\S")
_IMAGE_FIELD = re.compile(r"(?i)image|img|photo|picture|jpe?g|png|webp|bytes|content")
_DELIMITERS = ("\t", ";", ",")
# A list file has no delimiter. After its path comes either one label, or a cell per word.
_PATH_AND_LABEL, _PATH_AND_WORDS = "path and label", "path and words"
_SUFFIX_PATTERN = "|".join(map(re.escape, names.ANY_IMAGE_SUFFIXES))
_LIST_LINE = re.compile(rf'("?)(.*(?:{_SUFFIX_PATTERN}))\1(?:\s+(.*))?', re.IGNORECASE)
# Two integers, a fraction, or whitespace that aligns columns.
_MULTIPLE_CELLS = re.compile(r"(?<!\S)(-?\d+\s(.*\s)?-?\d+|-?\d*\.\d+)(?!\S)|\s\s|\t")
# Leading apostrophes match too, which makes escaping reversible. A negative integer, as in the
# classes -1 and 1, is not a formula, and other programs must read it unchanged.
FORMULA_PATTERN = re.compile(r"'*(?!-[0-9]+\Z)[=+\-@\s]")

type TableSource = PathLike | list[str] | DataFrame
"""A file, the paths of Parquet shards, or a data frame."""
type _Row = tuple[int, list[str]]
"""The number, from 1, of the line on which a row ends, and its cells."""


class Table(NamedTuple):
    """Consecutive rows of a table, stored by column.

    Attributes:
        name: The file's path, or `the data frame`.
        header: The column names; `column 1 of 3` and so on if the file has no header.
        columns: The cells of each column. Text files and workbooks give stripped strings.
        line_numbers: The line of each row, from 1, if the container has lines.
        delimiter: The delimiter of a text file.
        backbone: The Parquet metadata under `BACKBONE_KEY`.
    """

    name: str
    header: list[str]
    columns: Sequence[Any]
    line_numbers: Sequence[int] | None = None
    delimiter: str | None = None
    backbone: bytes | None = None


def iterate_chunks(source: TableSource, options: Data) -> Iterator[Table]:
    """Stream a table from any container, which is selected by the file's suffix.

    Args:
        source: The table. A file with an unknown suffix is read as text.
        options: Column options, which help to identify the header.

    Yields:
        At least one chunk. All have the same header, and none is empty.

    Raises:
        BncError: If the table is unreadable, malformed or has no rows.
    """
    file = get_file_path(source)
    if hasattr(source, "with_format"):
        chunks = _read_hugging_face(source)
    elif file is None:
        chunks = _read_data_frame(source)
    elif file.lower().endswith(".parquet"):
        chunks = _read_parquet(source if isinstance(source, list) else [file])
    elif file.lower().endswith(_JSON_SUFFIXES):
        chunks = _read_json(file)
    elif file.lower().endswith(WORKBOOK_SUFFIXES):
        chunks = _read_workbook(file, options)
    else:
        chunks = _read_text(file, options)
    if (first := next(chunks, None)) is None:
        raise BncError(f"{file or 'the data frame'} is empty: it has no rows")
    yield from chain([first], chunks)


def read_table(source: TableSource, options: Data, *, is_compact: bool = False) -> Table:
    """Load a whole table into memory.

    Args:
        source: The table, as for `iterate_chunks`.
        options: Column options, which help to identify the header.
        is_compact: Whether to store the cells of a text file in arrays, in a quarter of the memory.

    Returns:
        The table, with a list or an array for each column.
    """
    chunks = iterate_chunks(source, options)
    first = next(chunks)
    parts = (chunk.columns for chunk in chain([first], chunks))
    if is_compact and first.delimiter:
        columns = list(np.hstack([np.array(part, "T") for part in parts]))
    else:
        columns = [list(chain(*cells)) for cells in zip(*parts, strict=True)]
    return Table(first.name, first.header, columns)


def read_sheet(file: str) -> list[_Row]:
    """Read the first visible worksheet of a workbook.

    Args:
        file: The workbook.

    Returns:
        The number and the cells, as text, of each row that is not empty.
    """
    from python_calamine import CalamineError, SheetTypeEnum, SheetVisibleEnum, load_workbook

    with wrap_read_errors(file, CalamineError), Path(file).open("rb") as stream:
        book, expected = load_workbook(stream), (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        index = next(
            (i for i, x in enumerate(book.sheets_metadata) if (x.typ, x.visible) == expected), 0
        )
        sheet = book.get_sheet_by_index(index, load_merged_cells=False)
        values = sheet.to_python(skip_empty_area=False)
    # A workbook stores every number as a float.
    cells = ([f"{x:.16g}" if type(x) is float else str(x).strip() for x in row] for row in values)
    return [row for row in enumerate(cells, 1) if any(row[1])]


def iterate_records(file: Path) -> Iterator[dict[str, Any]]:
    """Stream the rows of a Parquet, JSON Lines or delimited file, detected by content.

    Args:
        file: An existing file.

    Yields:
        Each row, as for `parse_records`.
    """
    if is_parquet(file):
        import pyarrow as pa
        import pyarrow.parquet as pq

        with wrap_read_errors(file, pa.ArrowException), file.open("rb") as stream:
            for batch in pq.ParquetFile(stream).iter_batches(_BINARY_CHUNK_SIZE, use_threads=False):
                yield from batch.to_pylist()
    else:
        with file.open(encoding="utf-8-sig", newline="") as text:
            yield from parse_records(text, str(file))


def parse_records(text: TextIO, name: str) -> Iterator[dict[str, Any]]:
    """Stream the rows of JSON Lines, or of delimited text whose first line is the header.

    Args:
        text: A seekable stream at its start.
        name: The name of the file in error messages.

    Yields:
        A mapping from column name to the cell as stored. A missing cell is the empty string.
    """
    with wrap_read_errors(name):
        first_line = text.readline(1 << 16)  # A binary file may have no line terminator.
        text.seek(0)
        if first_line.startswith("{"):
            yield from (json.loads(line) for line in text if line.strip())
            return
        rows = _parse_delimited(text, _detect_header_delimiter(first_line))
        _, header = next(rows, (0, []))
        for row in rows:
            if row[1]:
                yield dict(zip(header, _pad_row(row, len(header)), strict=True))


def parse_text_table(content: bytes, name: str) -> tuple[str, list[list[str]]]:
    """Parse delimited text so that it can be edited and written back.

    Args:
        content: UTF-8 text whose first line is the header.
        name: The name of the file in error messages.

    Returns:
        The delimiter, and every row including the header and blank lines, with cells as stored.
    """
    with wrap_read_errors(name):
        lines = io.StringIO(content.decode("utf-8-sig"), newline="").readlines()
        delimiter = _detect_header_delimiter("".join(lines[:1]))
        return delimiter, [cells for _, cells in _parse_delimited(lines, delimiter)]


def get_file_path(source: object) -> str | None:
    """Get the file behind a table.

    Args:
        source: A `TableSource`, or any other value.

    Returns:
        The path, the first path of a list of shards, or None if `source` is neither.
    """
    source = source[0] if isinstance(source, list) else source
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def is_data_frame(source: object) -> bool:
    """Check for a data frame without importing its library.

    Args:
        source: Any value.

    Returns:
        True if it has `columns` or `column_names`, as pandas, Polars and Arrow tables do.
    """
    has_columns = hasattr(source, "columns") or hasattr(source, "column_names")
    return has_columns and hasattr(source, "__len__")


def is_parquet(file: Path) -> bool:
    """Check for a Parquet file by content.

    Args:
        file: An existing file.

    Returns:
        True if it starts with Parquet's magic number.
    """
    with file.open("rb") as stream:
        return stream.read(4) == b"PAR1"


def escape_cell(text: str) -> str:
    """Prevent a spreadsheet from evaluating a CSV cell as a formula.

    Args:
        text: The cell, before any quoting.

    Returns:
        `text`, with a leading apostrophe if it needs one.
    """
    return "'" + text if FORMULA_PATTERN.match(text) else text


def unescape_cell(cell: str) -> str:
    """Invert `escape_cell`.

    Args:
        cell: The cell as stored.

    Returns:
        The original text.
    """
    return cell[1:] if cell.startswith("'") and FORMULA_PATTERN.match(cell) else cell


@contextmanager
def wrap_read_errors(file: PathLike, parser_error: type[Exception] = ValueError) -> Iterator[None]:
    """Convert I/O, decoding and parsing errors to one-line messages.

    Args:
        file: The file being read.
        parser_error: The exception type that its parser raises.

    Yields:
        Nothing; the body reads the file.

    Raises:
        BncError: In place of the original error.
    """
    try:
        yield
    except UnicodeError as error:
        raise BncError(f'{file} is not UTF-8 text: save it as "CSV UTF-8"') from error
    except (parser_error, OSError) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise BncError(f"cannot read {file}: {cause:.200}") from error


# Containers


def _read_data_frame(frame: DataFrame) -> Iterator[Table]:
    if hasattr(frame, "items"):  # pandas, whose index may hold the paths.
        has_paths = frame.index.name and frame.index.dtype.kind == "O"
        items = [*([(frame.index.name, frame.index)] if has_paths else []), *frame.items()]
    else:
        items = [(key, frame[key]) for key in getattr(frame, "column_names", ()) or frame.columns]
    header, columns = [str(key) for key, _ in items], [np.asarray(cells) for _, cells in items]
    for start in range(0, len(frame), _BINARY_CHUNK_SIZE):
        rows = slice(start, start + _BINARY_CHUNK_SIZE)
        yield Table("the data frame", header, [column[rows] for column in columns])


def _read_parquet(files: list[str]) -> Iterator[Table]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    expected = None
    for file in files:
        with wrap_read_errors(file, pa.ArrowException), Path(file).open("rb") as stream:
            # Without these options, Arrow buffers a whole row group, which may be the whole file.
            shard = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
            schema = shard.schema_arrow
            backbone = (schema.metadata or {}).get(BACKBONE_KEY)
            expected = expected or (schema, backbone)
            if shard.metadata.num_rows and (schema, backbone) != expected:
                raise BncError(f"{file} differs from {files[0]} in its columns, width or backbone")
            images = {x: _ParquetColumn(file, x, shard) for x in _find_image_fields(schema)}
            others = [name for name in schema.names if name not in images] if images else None
            batches = shard.iter_batches(_BINARY_CHUNK_SIZE, columns=others, use_threads=False)
            yield from _convert_batches(file, schema, batches, images)


def _read_hugging_face(dataset: Any) -> Iterator[Table]:  # noqa: ANN401
    from datasets import Image

    schema, plain = dataset.features.arrow_schema, dataset.with_format(None)
    images = {name: plain.select_columns([name]) for name in _find_image_fields(schema)}
    for name, column in images.items():
        if isinstance(column.features[name], Image):  # Encoded bytes share a file's cache entry.
            images[name] = column.cast_column(name, Image(decode=False))
    others = plain.remove_columns(list(images)).with_format("arrow")
    # Without any column, a dataset has no rows either.
    batches = others.iter(_BINARY_CHUNK_SIZE) if others.column_names else [range(len(dataset))]
    return _convert_batches("the dataset", schema, batches, images)


def _find_image_fields(schema: pa.Schema) -> list[str]:
    """Return Hugging Face's image columns, and binary columns that are named as images."""
    return [
        field.name
        for field in schema
        if re.match(r"struct<bytes: \w*binary", str(field.type))
        or ("binary" in str(field.type) and _IMAGE_FIELD.search(field.name))
    ]


def _convert_batches(
    name: str, schema: pa.Schema, batches: Iterable[Any], images: dict[str, Any]
) -> Iterator[Table]:
    """Refer to each image without reading it, and replace class indices with their names."""
    metadata, start = schema.metadata or {}, 0
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for batch in batches:
        rows, columns = range(start, start := start + len(batch)), []
        for index, key in enumerate(schema.names):
            if key in images:
                columns.append([LazyImage(images[key], row) for row in rows])
                continue
            cells = batch.column(key if images else index).to_numpy(zero_copy_only=False)
            if isinstance(features.get(key), dict) and (classes := features[key].get("names")):
                cells = list(map(dict(enumerate(classes)).get, cells.tolist()))
            columns.append(cells)
        yield Table(name, schema.names, columns, backbone=metadata.get(BACKBONE_KEY))


class _ParquetColumn:
    # The cells of one column by row index. Only the row group that was last used is in memory.

    def __init__(self, file: str, name: str, shard: pq.ParquetFile) -> None:
        self.file, self.name, self.metadata = Path(file).absolute(), name, shard.metadata
        sizes = (self.metadata.row_group(i).num_rows for i in range(shard.num_row_groups))
        self.starts = [0, *accumulate(sizes)]

    def __getitem__(self, row: int) -> object:
        group = bisect_right(self.starts, row) - 1
        return _read_row_group(self, group)[row - self.starts[group]].as_py()


@lru_cache(maxsize=1)
def _read_row_group(column: _ParquetColumn, group: int) -> pa.ChunkedArray:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with wrap_read_errors(column.file, pa.ArrowException), column.file.open("rb") as stream:
        shard = pq.ParquetFile(stream, metadata=column.metadata, pre_buffer=False)
        return shard.read_row_group(group, [column.name], use_threads=False).column(0)


def _read_json(file: str) -> Iterator[Table]:
    with wrap_read_errors(file):
        text = Path(file).read_text("utf-8-sig")
        # The content decides, since pandas and Hugging Face write JSON Lines under either suffix.
        values, end, decoder = [], 0, json.JSONDecoder()
        while start := _NON_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
        is_one = len(values) == 1 and (file.lower().endswith(".json") or isinstance(value, list))
        header, rows = documents.tabulate(values[0] if is_one else values)
    if columns := list(zip_longest(*rows)):
        yield Table(file, header or _make_header(len(columns)), columns)


def _read_workbook(file: str, options: Data) -> Iterator[Table]:
    if rows := read_sheet(file):
        header, offset = _find_header(rows[:_SAMPLE_LINE_COUNT], options)
        with wrap_read_errors(file):
            yield from _chunk_rows(file, header, (row for row in rows if row[0] > offset))


def _read_text(file: str, options: Data) -> Iterator[Table]:
    with wrap_read_errors(file), Path(file).open(encoding="utf-8-sig", newline="") as text:
        remaining = _join_wrapped_lines(text)
        lines = list(islice(remaining, _SAMPLE_LINE_COUNT))
        delimiter = _detect_delimiter([line for line in lines if line.strip()], options)
        if sample := _sample_rows(lines, delimiter):
            header, offset = _find_header(sample, options)
            rows = _split_lines(chain(lines[offset:], remaining), delimiter, offset)
            yield from _chunk_rows(file, header, rows, delimiter)


def _chunk_rows(
    file: str, header: list[str] | None, rows: Iterator[_Row], delimiter: str | None = None
) -> Iterator[Table]:
    for chunk in batched(rows, _TEXT_CHUNK_SIZE, strict=False):
        width = len(header) if header else max(2, len(chunk[0][1]))
        header = header or _make_header(width)
        cells = (map(unescape_cell, _pad_row(row, width)) for row in chunk)
        line_numbers = [line_number for line_number, _ in chunk]
        yield Table(file, header, list(zip(*cells, strict=True)), line_numbers, delimiter)


def _make_header(width: int) -> list[str]:
    return [f"column {index + 1} of {width}" for index in range(width)]


def _pad_row(row: _Row, width: int) -> list[str]:
    line_number, cells = row
    if any(cells[width:]):
        raise ValueError(
            f"line {line_number} has {len(cells)} cells, not {width}; "
            "put quote marks around a value that contains the delimiter"
        )
    return (cells + [""] * width)[:width]


# Splitting text into cells


def _join_wrapped_lines(lines: Iterator[str]) -> Iterator[str]:
    """NumPy wraps an array that pandas writes into a cell; count such a row as one line."""
    for line in lines:
        while '"[' in line and re.search(r'"\[[^\]"]*\Z', line) and (rest := next(lines, "")):
            line = f"{line.rstrip()} {rest}"
        yield line


def _parse_delimited(lines: Iterable[str], delimiter: str, offset: int = 0) -> Iterator[_Row]:
    """Yield every row as stored. `offset` lines of the file precede `lines`."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = offset
    try:
        for cells in reader:
            line_number = offset + reader.line_num
            yield line_number, cells
    except csv.Error as error:
        raise ValueError(f"line {line_number + 1} has a stray quote mark ({error})") from error


def _split_lines(lines: Iterable[str], delimiter: str, offset: int) -> Iterator[_Row]:
    """Yield the non-empty rows of delimited text or of a list file, with stripped cells."""
    if delimiter not in (_PATH_AND_LABEL, _PATH_AND_WORDS):
        for line_number, cells in _parse_delimited(lines, delimiter, offset):
            if any(cells := [cell.strip() for cell in cells]):
                yield line_number, cells
        return
    for line_number, line in enumerate(map(str.strip, lines), offset + 1):
        match = _LIST_LINE.fullmatch(line)
        rest = (match[3] or "") if match else line
        is_one_label = match and delimiter == _PATH_AND_LABEL
        words = [rest] if is_one_label else re.findall(r'"[^"]*"|\S+', rest)
        words = [re.sub(r'^"(.*)"$', r"\1", word) for word in words if word]
        if line:
            yield line_number, [match[2], *words] if match else words


def _sample_rows(lines: list[str], delimiter: str) -> list[_Row]:
    """Split each line separately, so that an unbalanced quote in a title affects no other."""
    rows: list[_Row] = []
    for offset, line in enumerate(lines):
        with suppress(ValueError):
            rows.extend(_split_lines([line], delimiter, offset))
    return rows


# Detecting the delimiter and the header


def _detect_header_delimiter(line: str) -> str:
    """Return the delimiter that gives the most cells. A single column gets a tab."""
    return max(_DELIMITERS, key=lambda x: [len(cells) for _, cells in _sample_rows([line], x)])


def _detect_delimiter(lines: list[str], options: Data) -> str:
    """Return the delimiter that aligns the most image names, then the most rows of equal width."""

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        rows = [cells for _, cells in _sample_rows(lines, delimiter)]
        images = Counter(i for cells in rows for i, cell in enumerate(cells) if is_any_image(cell))
        widths = Counter(len(cells) for cells in rows if cells[1:])
        # Spaces also separate the words of titles and labels, so any delimiter takes precedence.
        if delimiter == _PATH_AND_LABEL and all(re.search("[\t;,]", line) for line in lines[-2:]):
            widths.clear()
        return max(images.values(), default=0), max(widths.values(), default=0)

    if (delimiter := max((_PATH_AND_LABEL, *_DELIMITERS), key=score_delimiter)) in _DELIMITERS:
        return delimiter
    # A list file: the text after the path is one label, unless there is evidence of columns.
    rows = [cells for _, cells in _sample_rows(lines, " ")]
    first_keys = map(normalize_column_name, rows[0]) if len(set(map(len, rows))) == 1 else ()
    is_path_later = is_number(options.path_column) and str(options.path_column) != "1"
    if is_path_later or any(key in names.PATH_NAMES for key in first_keys):
        return " "
    rows = [cells for _, cells in _sample_rows(lines, _PATH_AND_LABEL)]
    labels = [cells[1] for cells in rows if is_any_image(cells[0]) and cells[1:]]
    if options.label_column and len({len(label.split()) for label in labels}) == 1:
        return _PATH_AND_WORDS
    return _PATH_AND_WORDS if all(map(_MULTIPLE_CELLS.search, labels)) else _PATH_AND_LABEL


def _find_header(sample: list[_Row], options: Data) -> tuple[list[str] | None, int]:
    """Return the header, if any, and the number of lines above the first row of data.

    The header is the first row that has a known column name, else the row above the data.
    """
    rows = [cells for _, cells in sample]
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    comments = [i for i, cells in enumerate(rows) if cells[0].startswith("#")]
    comments = comments if comments[1:] else []  # A single one may be the header.
    wide = [i for i, cells in enumerate(rows) if len(cells) >= width and i not in comments]
    # Data starts at the first image name, else the first number, else the first digit.
    starts = [i for i, cells in enumerate(rows) if any(map(is_any_image, cells))]
    starts += [i for i in wide if any(is_number(cell.replace(",", ".")) for cell in rows[i])]
    starts += [i for i in wide if re.search(r"\d", "".join(rows[i]))]
    start = next(iter(starts + wide), 0)

    # A spreadsheet pads a title with empty cells, whereas pandas leaves only its index unnamed.
    cell_count = min(sum(map(bool, rows[start])), sum(map(bool, rows[-1])))
    complete = [i for i in wide if sum(map(bool, rows[i])) + (not rows[i][0]) >= cell_count]
    given = [str(x) for x in (options.path_column, options.label_column) if x and not is_number(x)]
    known = {*names.PATH_NAMES, *names.LABEL_NAMES, *map(normalize_column_name, given)}
    features = set(map(normalize_column_name, options.feature_columns or ()))
    for i, cells in enumerate(rows[: start + 1]):
        keys = [normalize_column_name(cell) for cell in cells if cell]
        matches = known.intersection(keys)
        if any(map(is_any_image, cells)) or (i not in complete and len(matches) < 2):
            continue
        if any(map(is_number, keys)):  # Among numbers, `y` more likely means yes.
            matches.discard("y")
        is_named = (matches and len(keys) >= min(width, 2)) or (features and features <= set(keys))
        if is_named or _is_numeric_header(cells, rows[i + 1 :]):
            return cells, sample[i][0]
    has_header = start - 1 in complete and len(rows[start - 1]) == len(rows[start])
    return rows[start - 1] if has_header else None, sample[start][0] - 1


def _is_numeric_header(cells: list[str], rows: list[list[str]]) -> bool:
    """Check for pandas' `0,1,2`, or increasing integers and a unique word: `400,410,420,kind`."""
    numbers = [float(cell) for cell in cells if is_number(cell)]
    if not (words := {cell for cell in cells if cell and not is_number(cell)}):
        return len(numbers) > 1 and list(filter(None, cells)) == names.make_row_paths(len(numbers))
    is_increasing = len(numbers) > 2 and numbers == sorted({number // 1 for number in numbers})
    return is_increasing and len(words) == 1 and len(rows) > 4 and all(map(words.isdisjoint, rows))
