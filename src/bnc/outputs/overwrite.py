"""The overwrite policy: an output replaces only an empty file or an unedited output of its kind.

A file's kind is detected from its content, never from its name. Users type labels into tables of
predictions, and CSV has no field for a checksum, so the digests of each written table are recorded
in the cache directory. A table with no record is judged by its format alone.
"""

import hashlib
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from bnc._utils import files
from bnc._utils.files import PathLike
from bnc.errors import BncError
from bnc.inputs.tables import BACKBONE_KEY, is_parquet, iterate_records

type ShardKind = Literal["predictions", "features"]
type OutputKind = (
    ShardKind
    | Literal[
        "model", "label form", "report", "export", "checkpoint", "benchmark results", "figure"
    ]
)

FIGURE_METADATA = {"Source": "bnc benchmark"}
"""The PNG text chunk that identifies a benchmark's figure."""
_PREDICTION_HEADER = re.compile(r"path,label,confidence(,label_\d+|,confidence_\d+|,accepted)*")
# A spreadsheet saves with a byte-order mark, another delimiter, or CRLF line terminators.
_PREDICTION_FIRST_LINE = re.compile(rb'(path[,\t]label[,\t]confidence|\{"path": )[^\r]*')
_RESULT_COLUMNS = {"source", "target", "method", "scenario", "seed", "draw", "n", "accuracy"}
_FINGERPRINT_ROW_COUNT = 10_000
_MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.


def check_output(path: PathLike, kind: OutputKind, suffixes: Sequence[str] = ()) -> None:
    """Fail early, before a long computation, if `write_output` would fail. Creates nothing.

    Args:
        path: The file that will be written.
        kind: What it will contain.
        suffixes: The allowed suffixes, in lower case. If empty, any suffix is allowed.

    Raises:
        BncError: If `path` is not writable, has another suffix, or must not be replaced.
    """
    files.check_writable(path)
    if suffixes:
        check_suffix(path, suffixes)
    _check_replaceable(path, kind)


@contextmanager
def write_output(path: PathLike, kind: OutputKind) -> Iterator[Path]:
    """Write a user-named file atomically, subject to the overwrite policy.

    The policy is checked after the block, since `path` may appear or change during it.

    Args:
        path: The file to create or replace.
        kind: What it will contain.

    Yields:
        A temporary path for the block to write.

    Raises:
        BncError: If `path` cannot be written or must not be replaced. It is then unchanged.
    """
    with files.atomic_write(path, lambda: _check_replaceable(path, kind)) as temporary:
        yield temporary
    if kind in ("predictions", "checkpoint"):
        with suppress(OSError, BncError):  # The cache directory may be read-only.
            file = Path(path)
            records = (
                [_get_content_record(file)] if kind == "checkpoint" else _get_record_paths(file)
            )
            for record in records:
                record.parent.mkdir(parents=True, exist_ok=True)
                record.touch()


def check_suffix(path: PathLike, suffixes: Sequence[str]) -> str:
    """Validate the suffix that selects an output's format.

    Args:
        path: The file that will be written.
        suffixes: The allowed suffixes, in lower case.

    Returns:
        The suffix of `path`, in lower case.

    Raises:
        BncError: If it is not in `suffixes`.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in suffixes:
        raise BncError(f"cannot write {path}: the suffix must be one of {', '.join(suffixes)}")
    return suffix


def is_shard(file: Path, kind: ShardKind) -> bool:
    """Detect a Parquet shard from its schema alone, since a directory may hold thousands.

    Args:
        file: An existing file.
        kind: The expected content.

    Returns:
        Whether bnc wrote `file` as an output of that kind.
    """
    return _run_detector(_is_features if kind == "features" else _has_prediction_schema, file)


def _check_replaceable(path: PathLike, kind: OutputKind) -> None:
    file = Path(path)
    description, detector = _DETECTORS[kind]
    with files.wrap_write_errors(path):
        if not file.exists():
            return
        if files.is_read_only(file):
            reason = "it is read-only"
        elif kind == "predictions" and has_edited_predictions(file):
            reason = "its predictions were edited after bnc wrote them"
        elif file.stat().st_size and not _run_detector(detector, file):
            reason = f"it is not {description}"
        else:
            return
    raise BncError(f"will not replace {path}: {reason}; choose another name or delete it")


def has_prediction_header(file: Path) -> bool:
    """Check whether a file has the columns that `predict` writes.

    Args:
        file: A file of any format.

    Returns:
        True if it is a table with exactly those columns.
    """
    return _run_detector(
        lambda x: bool(_PREDICTION_HEADER.fullmatch(",".join(next(iterate_records(x))))), file
    )


def has_edited_predictions(file: Path) -> bool:
    """Check whether a file is a table that `predict` wrote, and someone then changed.

    Args:
        file: A file of any format.

    Returns:
        True if the cache has a record of its path or its other columns, but not of its content.
    """

    def is_edited(table: Path) -> bool:
        same_content, same_path, same_confidences = map(Path.exists, _get_record_paths(table))
        return (same_path or same_confidences) and not same_content

    return has_prediction_header(file) and _run_detector(is_edited, file)


def is_unchanged_table(file: Path) -> bool:
    """Check whether bnc wrote exactly this table.

    Args:
        file: A table.

    Returns:
        True if the cache has a record of its content.
    """
    return _get_record_paths(file)[0].exists()


def _run_detector(detector: Callable[[Path], bool], file: Path) -> bool:
    try:
        return detector(file)
    except MemoryError, PermissionError:
        raise
    except Exception:  # Parsers raise many types of error on a file of another format.
        return False


def _read_prefix(file: Path, size: int = 1 << 16) -> bytes:
    with file.open("rb") as stream:
        return stream.read(size)


def _get_record_paths(file: Path) -> list[Path]:
    """Return the marker files for a table's content, its path, and its non-label columns.

    The last one also matches a copy of the table in which only labels were changed.
    """
    rows = islice(iterate_records(file), _FINGERPRINT_ROW_COUNT)
    unlabelled = [[row[name] for name in row if not name.startswith("label")] for row in rows]
    keys = os.fsencode(file.resolve()), json.dumps(unlabelled).encode()
    return [_get_content_record(file), *map(_get_record, keys)]


def _get_content_record(file: Path) -> Path:
    with file.open("rb") as stream:
        return _get_record(hashlib.file_digest(stream, "sha256").digest())


def _get_record(key: bytes) -> Path:
    return files.get_cache_directory() / "written" / hashlib.sha256(key).hexdigest()[:32]


def _is_predictions(file: Path) -> bool:
    if is_unchanged_table(file):
        return True
    if is_parquet(file):
        has_format = _has_prediction_schema(file)
    else:
        has_format = bool(_PREDICTION_FIRST_LINE.fullmatch(_read_prefix(file).split(b"\n")[0]))
    return has_format and all(map(_is_prediction_row, iterate_records(file)))


def _has_prediction_schema(file: Path) -> bool:
    import pyarrow.parquet as pq

    with file.open("rb") as stream:
        footer = pq.read_metadata(stream)
    # pandas and Spark add their own metadata keys to the files that they save.
    is_from_arrow = set(footer.metadata or {}) == {b"ARROW:schema"}
    return is_from_arrow and bool(_PREDICTION_HEADER.fullmatch(",".join(footer.schema.names)))


def _is_prediction_row(row: Mapping[str, Any]) -> bool:
    """Reject a label with no confidence, a repeated label, or a reformatted confidence."""
    if not _PREDICTION_HEADER.fullmatch(",".join(row)):
        return False
    labels = [value for name, value in row.items() if name.startswith("label")]
    confidences = [value for name, value in row.items() if name.startswith("confidence")]
    if set(labels + confidences) <= {None, ""}:  # An unreadable image.
        return True
    return len(set(labels) - {None, ""}) == len(labels) and all(
        str(value) == repr(round(float(value), 6)) and 0 <= float(value) <= 1
        for value in confidences
    )


def _is_blank_form(file: Path) -> bool:
    header = _read_prefix(file).splitlines()[0].decode("utf-8-sig").rstrip()
    has_header = bool(re.fullmatch(r"path[,;\t]label", header))
    return has_header and not any(row["label"].strip() for row in iterate_records(file))


def _is_model(file: Path) -> bool:
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        return size < _MAX_HEADER_BYTES and "bnc" in json.loads(stream.read(size))["__metadata__"]


def _is_features(file: Path) -> bool:
    """Require the backbone's record, since another tool's features may have the same columns."""
    if is_parquet(file):
        import pyarrow.parquet as pq

        with file.open("rb") as stream:
            schema = pq.read_schema(stream)
        return BACKBONE_KEY in schema.metadata and {*schema.names} <= {"path", "label", "features"}
    with zipfile.ZipFile(file) as archive:
        return {*archive.namelist()} - {"y.npy"} == {"X.npy", "paths.npy", "backbone.npy"}


def _is_report(file: Path) -> bool:
    return b"<title>bnc report</title>" in _read_prefix(file, 2048)


def _is_export(file: Path) -> bool:
    import onnx

    model = onnx.load(file, format="protobuf", load_external_data=False)
    return (
        model.graph.name == "classifier"
        and "probabilities" in {output.name for output in model.graph.output}
        and "classes" in {entry.key for entry in model.metadata_props}
    )


def _is_benchmark_results(file: Path) -> bool:
    first_line = _read_prefix(file).splitlines()[0]
    if first_line.startswith(b"["):
        return all(row.keys() >= _RESULT_COLUMNS for row in json.loads(file.read_bytes()))
    return set(first_line.decode().strip().split(",")) >= _RESULT_COLUMNS


def _is_figure(file: Path) -> bool:
    from PIL import Image

    with Image.open(file, formats=["PNG"]) as image:
        return FIGURE_METADATA.items() <= image.info.items()


_DETECTORS: dict[OutputKind, tuple[str, Callable[[Path], bool]]] = {
    "model": ("a bnc model", _is_model),
    "predictions": ("a table of predictions as bnc writes them", _is_predictions),
    "label form": ("a blank form from `bnc suggest`", _is_blank_form),
    "features": ("a file of features from `bnc embed`", _is_features),
    "report": ("a bnc report", _is_report),
    "export": ("an ONNX file from `bnc export`", _is_export),
    "checkpoint": ("an untouched export", lambda file: _get_content_record(file).exists()),
    "benchmark results": ("a table of results from `bnc benchmark`", _is_benchmark_results),
    "figure": ("a figure from `bnc benchmark`", _is_figure),
}
