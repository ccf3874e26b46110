"""Convert JSON, and the equivalent Python objects, to the rows of a table."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from bnc.inputs.names import is_any_image

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_SCORES_KEY = re.compile(r"(?i)score|prob|predict|confid")

type _Record = dict[str, Any]


def parse_literal(text: str) -> object:
    """Parse JSON, YAML or a printed Python list or dictionary, without running any code.

    Args:
        text: The document.

    Returns:
        Its value. Except in JSON, every scalar is a string, so that a class `no` is not `False`.

    Raises:
        ValueError: If the text is none of those.
    """
    import yaml

    try:
        return json.loads(text)
    except ValueError:
        try:
            return yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(str(error)) from error


def tabulate(document: object) -> tuple[list[str] | None, list[Sequence[Any]]]:
    """Arrange a document as rows.

    Args:
        document: A list of records, rows or scalars; a mapping from key to any of those; a mapping
            from column name to cells; or a mapping that wraps one of these.

    Returns:
        The header, or None if the document has no column names, and the cells of each row.
    """
    if isinstance(document, Mapping):
        nested = [x for x in document.values() if isinstance(x, list | dict)]
        is_keyed = any(str(key).isdecimal() or is_any_image(str(key)) for key in document)
        if len(nested) == 1 and not is_keyed:
            return tabulate(nested[0])
        if len(nested) == len(document) and len(set(map(len, nested))) == 1 and not is_keyed:
            columns = (x.values() if isinstance(x, dict) else x for x in nested)
            return list(map(str, document)), list(zip(*columns, strict=True))
        if nested and all(_to_records(x) for x in document.values()):
            return tabulate([{"id": key, "scores": x} for key, x in document.items()])
        return None, [(key, *_to_cells(x)) for key, x in document.items()]
    items: list[Any] = document if isinstance(document, list) else [document]
    if not _to_records(items):
        return None, list(map(_to_cells, items))
    records = list(chain.from_iterable(map(_flatten_record, items)))
    header = list(dict.fromkeys(chain.from_iterable(records)))
    return header, [list(map(record.get, header)) for record in records]


def _to_cells(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _to_records(value: object) -> list[_Record]:
    """Return a record or a list of records as a list, and any other value as an empty one."""
    items: list[Any] = value if isinstance(value, list) else [value]
    return items if all(isinstance(item, dict) for item in items) else []


def _flatten_record(record: _Record) -> list[_Record]:
    """Lift the fields of nested records. The scores of several classes become a row each."""
    if isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list):
        return list(_flatten_label_studio_task(record))
    rows = [{key: x for key, x in record.items() if not isinstance(x, dict)}]
    for key, value in record.items():
        items = _to_records(value)
        is_numeric = isinstance(value, dict) and {*map(type, value.values())} <= {int, float}
        if is_numeric and _SCORES_KEY.search(key) and not any(map(_SCORES_KEY.search, value)):
            items = [{"predicted": name, "confidence": x} for name, x in value.items()]
        elif isinstance(value, list) and not all(any(map(_SCORES_KEY.search, x)) for x in items):
            continue
        elif items and "label" in record:  # The outer label is not that of the nested scores.
            items = [
                {k if k != "label" else f"{key}_label": v for k, v in x.items()} for x in items
            ]
        if items:
            rows = [{k: x for k, x in row.items() if k != key} for row in rows]
            rows = [item | row if not is_numeric else row | item for row in rows for item in items]
    return rows


def _flatten_label_studio_task(task: _Record) -> Iterator[_Record]:
    """Yield the task's image, then a row for each choice, in a column named after its control."""
    data = {key: x for key, x in task["data"].items() if is_any_image(str(x).partition("?")[0])}
    data = data or task["data"]
    rows = [
        data | {result.get("from_name", "label"): choice}
        for annotation in _to_records(task["annotations"])
        if not annotation.get("was_cancelled")
        for result in _to_records(annotation.get("result"))
        for value in _to_records(result.get("value"))
        for choice in _to_cells(value.get("choices", []))
    ]
    yield from rows or [data]
