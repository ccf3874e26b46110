"""Write predictions, label forms and features as CSV, TSV, JSON Lines, Parquet or NumPy files.

Predictions are computed and written in blocks, so that no array has all rows by all classes.
"""

# Paths stay strings here: a Path for each of a million rows costs seconds.
# ruff: noqa: PTH117, PTH118

import csv
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from bnc._utils.arrays import iterate_blocks
from bnc._utils.files import PathLike, encode_utf8
from bnc.errors import BncError
from bnc.inputs.dataset import Dataset, Label
from bnc.inputs.tables import BACKBONE_KEY, escape_cell
from bnc.outputs.overwrite import OutputKind, check_suffix, write_output

if TYPE_CHECKING:
    import pyarrow as pa

PREDICTION_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
LABEL_SUFFIXES = (".csv", ".tsv")
FEATURE_SUFFIXES = (".npz", ".parquet")

type _Labels = Sequence[Label | None] | np.ndarray
type _Block = dict[str, list[Any]]
"""Consecutive rows, as a list of Python values for each column. None is an empty cell."""


def write_predictions(
    path: PathLike | None,
    paths: Sequence[str],
    probabilities: np.ndarray | Callable[[slice], np.ndarray],
    classes: _Labels,
    *,
    top_k: int = 1,
    min_confidence: float | None = None,
) -> None:
    """Write the columns `path,label,confidence`, then `label_2,confidence_2` and so on.

    Args:
        path: A file with a suffix in `PREDICTION_SUFFIXES`, or None for CSV on standard output.
        paths: The path of each row.
        probabilities: An array of shape `(row_count, class_count)`, or a function that computes a
            slice of its rows. A row of NaN marks an unreadable image, which gets empty cells.
        classes: The label of each column of `probabilities`.
        top_k: The number of labels per row, capped at the class count.
        min_confidence: If given, a last column `accepted` says whether each row reaches it.

    Raises:
        BncError: If `top_k` is below 1, or `path` cannot be written or must not be replaced.
    """
    paths, labels = _anchor_paths(paths, path), _unify_label_types(classes)
    get_rows = probabilities if callable(probabilities) else probabilities.__getitem__
    blocks = (
        _rank_classes(paths[rows], get_rows(rows), labels, top_k, min_confidence)
        for rows in iterate_blocks(max(len(paths), 1), len(labels))
    )
    if path is not None and check_suffix(path, PREDICTION_SUFFIXES) == ".parquet":
        _write_parquet(path, (_to_arrow(block, labels[0]) for block in blocks), "predictions")
    else:
        _write_text(path, blocks, "predictions")


def write_labels(path: PathLike | None, paths: Sequence[str], labels: _Labels) -> None:
    """Write the columns `path,label`, which `adapt --labels` reads.

    Args:
        path: A file with a suffix in `LABEL_SUFFIXES`, or None for CSV on standard output.
        paths: The path of each row.
        labels: The label of each row, or None for a cell that the user fills in.

    Raises:
        BncError: If `path` cannot be written or must not be replaced.
    """
    if path is not None:
        check_suffix(path, LABEL_SUFFIXES)
    block: _Block = {"path": list(_anchor_paths(paths, path)), "label": list(labels)}
    _write_text(path, [block], "label form")


def write_features(path: PathLike, dataset: Dataset) -> None:
    """Write features in a form that `bnc.inputs.read` returns unchanged.

    Args:
        path: A file with a suffix in `FEATURE_SUFFIXES`.
        dataset: The features, with their paths, any labels, and the backbone's record.

    Raises:
        BncError: If `path` cannot be written or must not be replaced.
    """
    paths, features, labels = dataset.paths, dataset.features, dataset.labels
    assert features is not None
    if check_suffix(path, FEATURE_SUFFIXES) == ".parquet":

        def build_block(rows: slice) -> pa.Table:
            block_labels = None if labels is None else labels[rows]
            return build_feature_table(paths[rows], features[rows], block_labels, dataset.backbone)

        _write_parquet(path, map(build_block, iterate_blocks(max(len(paths), 1))), "features")
        return
    arrays: dict[str, Any] = {"X": features, "paths": np.array(paths, str)}
    if labels is not None:
        arrays["y"] = np.array(labels.tolist())  # An object array would be pickled.
    if dataset.backbone is not None:
        arrays["backbone"] = json.dumps(dataset.backbone)
    with write_output(path, "features") as temporary, temporary.open("wb") as file:
        np.savez(file, **arrays)


def build_prediction_table(
    paths: Sequence[str],
    probabilities: np.ndarray,
    classes: _Labels,
    *,
    top_k: int = 1,
    min_confidence: float | None = None,
) -> pa.Table:
    """Build the rows of `write_predictions` in memory.

    Args:
        paths: The path of each row.
        probabilities: Shape `(row_count, class_count)`; NaN for an unreadable image.
        classes: The label of each column of `probabilities`.
        top_k: The number of labels per row.
        min_confidence: The threshold of the column `accepted`, or None to omit it.

    Returns:
        An Arrow table whose schema does not depend on which rows are readable.
    """
    labels = _unify_label_types(classes)
    return _to_arrow(_rank_classes(paths, probabilities, labels, top_k, min_confidence), labels[0])


def build_feature_table(
    paths: Sequence[str],
    features: np.ndarray,
    labels: np.ndarray | None = None,
    backbone: Mapping[str, Any] | None = None,
) -> pa.Table:
    """Build the rows of `write_features` in memory.

    Args:
        paths: The path of each row.
        features: Shape `(row_count, feature_count)`.
        labels: Shape `(row_count,)`, or None to omit the column.
        backbone: The result of `Backbone.to_dict`, stored in the schema's metadata.

    Returns:
        An Arrow table with the columns `path`, `label` and `features` (float32).
    """
    import pyarrow as pa

    columns = {"path": _to_column(paths, "")}
    if labels is not None:
        is_text = labels.dtype.kind == "U"
        columns["label"] = _to_column(labels.tolist(), "") if is_text else pa.array(labels)
    values = pa.array(np.asarray(features, np.float32).ravel())
    columns["features"] = pa.FixedSizeListArray.from_arrays(values, features.shape[1])
    return pa.table(columns, metadata={BACKBONE_KEY: json.dumps(backbone)} if backbone else None)


def _anchor_paths(paths: Sequence[str], table_path: PathLike | None) -> Sequence[str]:
    """Make `paths` absolute for a table in another directory, where a reader resolves them."""
    if table_path is None or Path(table_path).parent.resolve() == Path.cwd():
        return paths
    if not any(not path.isdigit() and os.path.lexists(path) for path in paths[:100]):
        return paths  # They identify rows of features, not files.
    prefix = os.path.join(Path.cwd(), "")
    return [path if path.isdigit() or os.path.isabs(path) else prefix + path for path in paths]


def _unify_label_types(classes: _Labels) -> list[Any]:
    """Return Python values of one type: numeric classes become text next to "unknown"."""
    labels = [label.item() if isinstance(label, np.generic) else label for label in classes]
    return list(map(str, labels)) if any(isinstance(label, str) for label in labels) else labels


def _rank_classes(
    paths: Sequence[str],
    probabilities: np.ndarray,
    labels: list[Any],
    top_k: int,
    min_confidence: float | None,
) -> _Block:
    if top_k < 1:
        raise BncError(f"top_k must be at least 1, got {top_k}")
    is_unreadable = np.isnan(probabilities).any(axis=1)
    remaining, rows = np.array(probabilities, np.float64), np.arange(len(probabilities))
    block: _Block = {"path": list(paths)}
    for rank in range(1, min(top_k, len(labels)) + 1):
        best = remaining.argmax(axis=1)
        best_labels = np.array(labels, object)[best]
        confidences = remaining[rows, best].round(6).astype(object)
        best_labels[is_unreadable] = confidences[is_unreadable] = None
        suffix = f"_{rank}" if rank > 1 else ""
        block[f"label{suffix}"] = best_labels.tolist()
        block[f"confidence{suffix}"] = confidences.tolist()
        remaining[rows, best] = -1
    if min_confidence is not None:
        block["accepted"] = [x is not None and x >= min_confidence for x in block["confidence"]]
    return block


def _to_arrow(block: _Block, example_label: Label) -> pa.Table:
    import pyarrow as pa

    examples = {"path": "", "label": example_label, "confidence": 0.0, "accepted": False}
    return pa.table({name: _to_column(block[name], examples[name.split("_")[0]]) for name in block})


def _to_column(values: Sequence[Any], example: object) -> pa.Array:
    """Use the type of `example` even if all values are None, so that all shards share a schema."""
    import pyarrow as pa

    if isinstance(example, str):
        values = [text and encode_utf8(text) for text in values]
    return pa.array(values, pa.scalar(example).type)


def _write_parquet(path: PathLike, tables: Iterator[pa.Table], kind: OutputKind) -> None:
    import pyarrow.parquet as pq

    first = next(tables)
    with (
        write_output(path, kind) as temporary,
        temporary.open("wb") as file,  # Arrow parses some paths as URIs, and requires UTF-8.
        pq.ParquetWriter(file, first.schema) as writer,
    ):
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _write_text(path: PathLike | None, blocks: Iterable[_Block], kind: OutputKind) -> None:
    suffix = Path(path or "").suffix.lower()
    delimiter = "\t" if suffix == ".tsv" else ","
    chunks = _format_json_lines(blocks) if suffix == ".jsonl" else _format_csv(blocks, delimiter)
    if path is not None:
        with write_output(path, kind) as temporary, temporary.open("wb") as file:
            file.writelines(map(encode_utf8, chunks))
    elif hasattr(sys.stdout, "buffer"):  # Bytes, so that the table is UTF-8 in any locale.
        sys.stdout.flush()
        sys.stdout.buffer.writelines(map(encode_utf8, chunks))
        sys.stdout.buffer.flush()
    else:  # A notebook.
        sys.stdout.writelines(chunks)


def _format_csv(blocks: Iterable[_Block], delimiter: str) -> Iterator[str]:
    for index, block in enumerate(blocks):
        lines: list[str] = []
        # The writer quotes a carriage return only if its line terminator contains one.
        writer = csv.writer(SimpleNamespace(write=lines.append), delimiter=delimiter)
        if index == 0:
            writer.writerow(block)
        if "accepted" in block:  # Lower case as in JSON. A class named True keeps its spelling.
            block["accepted"] = [str(value).lower() for value in block["accepted"]]
        columns = (
            [escape_cell(value) if isinstance(value, str) else value for value in column]
            for column in block.values()
        )
        writer.writerows(zip(*columns, strict=True))
        yield "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def _format_json_lines(blocks: Iterable[_Block]) -> Iterator[str]:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for block in blocks:
        rows = zip(*block.values(), strict=True)
        yield "".join(encode(dict(zip(block, row, strict=True))) + "\n" for row in rows)
