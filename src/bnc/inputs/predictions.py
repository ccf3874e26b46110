"""Read another classifier's predictions as a probability for each image and class.

The whole table must fit one of three layouts, each with its own parser:

- A column per class, of probabilities, percentages or logits: `_parse_class_columns`.
- Labels with confidences, ranked across columns or in a row per class: `_parse_ranked_labels`.
- A binary classifier's single score: `_parse_binary_score`.
"""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bnc._utils.logging import logger
from bnc.errors import BncError
from bnc.inputs import names, tables
from bnc.inputs.arrays import parse_vector
from bnc.inputs.columns import ColumnPool, find_image_rows
from bnc.inputs.dataset import DataSource, to_data
from bnc.inputs.names import format_truncated_list, normalize_label, quote_value, to_class_name
from bnc.inputs.paths import locate_images

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# These match normalized column names. `top2_label`, `label_2` and `pred2` are all of rank 2.
_LABEL = r"(label|class|category)?(name|id|idx|index)?"
_PREDICTED = rf"(y?pred(icted|ictions?)?|yhat|top\d*){_LABEL}|{_LABEL}pred(icted)?"
_SCORE = r"(y?pred(icted|iction)?|top\d*|max)?(conf(idence)?|prob(a|ability)?|score)s?"
_TRUTH = r"y?true.*|target|gt|groundtruth|actual"
_UNNAMED = r"column\d+of\d+"
_METADATA = (
    rf"{_LABEL}|{_PREDICTED}|{_SCORE}|{_TRUTH}|unnamed:0|indexlevel0|y|accepted|correct|fold|rank"
    "|width|height|entropy|margin|loss|time|latency|max|sum|total"
)
_CLASS_AFFIX = re.compile(
    r"(?i)^(p[_:]|\.?(prob(a|ability)?|score|conf(idence)?|logit|pred)s?[_:. ])"
    r"|_(prob(a|ability)?|score|conf(idence)?|logit)$"
)
_MISSING = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "-")
_DEFAULT_CONFIDENCE = 0.9
"""The probability of a label that has no confidence."""

type _Parsed = tuple[list[str], list[str], csr_array]
"""The columns that were read, the class names, and the scores of each row."""


@dataclass(frozen=True)
class Predictions:
    """Another classifier's output, in memory proportional to its table.

    Attributes:
        images: Distinct image paths, relative to the working directory.
        classes: The class names.
        scores: The probabilities that the table states, shape `(len(images), len(classes))`.
    """

    images: list[str]
    classes: list[str]
    scores: csr_array

    def compute_probabilities(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Divide each row's remaining probability equally among the classes that it omits.

        Args:
            rows: Indices into `images`.

        Returns:
            Float32 rows that sum to 1, shape `(row_count, len(classes))`.
        """
        result = self.scores[rows].toarray()
        for row in result:
            rest = max(0, 1 - row.sum()) / max(1, np.sum(row == 0))
            # An omitted class is less probable than every stated one, however low its confidence.
            row[row == 0] = min(rest, 0.9 * row[row > 0].min())
            row /= row.sum()
        return result


def is_table(data: DataSource) -> bool:
    """Check whether `read_predictions` accepts a container.

    Args:
        data: Any data.

    Returns:
        True for a data frame, or a path with a table's suffix that is not a directory.
    """
    source = to_data(data).source
    if isinstance(source, str | os.PathLike):
        return os.fspath(source).lower().endswith(tables.SUFFIXES) and not Path(source).is_dir()
    return tables.is_data_frame(source)


def read_predictions(data: DataSource, classes: Collection[str] | None = None) -> Predictions:
    """Read a table of predictions, and log one line on how it was interpreted.

    Args:
        data: A file or a data frame, optionally in a `Data`.
        classes: The class names, if known. A single score, or an ambiguous table, needs them.

    Returns:
        The images that have a prediction; `bnc predict` writes none for an unreadable image.

    Raises:
        BncError: If the table fits no layout or several, is empty, or none of its images exists.
    """
    options = to_data(data)
    if not is_table(options):
        raise BncError(f"predictions must be a data frame or a file: {', '.join(tables.SUFFIXES)}")
    table = tables.read_table(options.source, options, is_compact=True)
    pool = ColumnPool(table, replace(options, feature_columns=None), "labels")
    path = pool.take_option("path", options.path_column)
    label = pool.take_option("label", options.label_column)
    if path is None and (path := pool.take_path()) is None:
        raise pool.build_error("path", "no column of image paths")
    cells = table.columns[path]
    mask = [names.is_label(x) and not options.is_excluded(str(x)) for x in cells]
    mask = list(np.logical_and(mask, find_image_rows(cells, table.name)))
    paths = list(map(str, compress(cells, mask)))
    columns = _Columns(pool, mask, paths, [] if label is None else [label])
    given = None if label is None else table.header[label]
    used, found, scores = _parse_layout(columns, given, list(classes or ()))
    columns.warn_about_missing(used)

    rows: dict[str, int] = {}
    for row in np.flatnonzero(np.diff(scores.indptr)).tolist():
        first = rows.setdefault(paths[row], row)
        if first != row and (scores[[first]] != scores[[row]]).nnz:
            raise BncError(f"{table.name} has several predictions for {quote_value(paths[row])}")
    if not rows:
        raise BncError(f"{table.name} holds no predictions")
    logger.info(
        f"{table.name}: predictions for {len(rows):,} images from {format_truncated_list(used)}; "
        f"{len(found):,} classes: {format_truncated_list(found, 10)}"
    )
    images = locate_images(list(rows), tables.get_file_path(options.source))
    return Predictions(images, found, scores[list(rows.values())])


class _Columns:
    # The columns beside the paths, by name. `numbers` holds those that parse, with NaN for a
    # missing value, and `fractional` names those of them that cannot be labels or counts.

    def __init__(self, pool: ColumnPool, mask: list[bool], paths: list[str], extra: list[int]):
        self.pool, self.paths, self.name = pool, paths, pool.table.name
        self.cells: dict[str, Sequence[Any]] = {}
        for index in sorted(pool.free + extra):
            name, key, cells = pool.table.header[index], pool.keys[index], pool.table.columns[index]
            cells = cells if all(mask) else list(compress(cells, mask))
            if name and name in self.cells:
                raise BncError(f"{self.name} has several columns named {quote_value(name)}")
            is_list = any(isinstance(cell, list | np.ndarray) for cell in cells[:100])
            if pool.kinds[index] != "vectors" and not is_list:
                self.cells[name] = cells
            elif re.fullmatch(f"{_SCORE}|{_PREDICTED}|probabilities|logits|labels?|classes", key):
                # A list in each cell becomes a numbered column for each of its items.
                items = list(zip_longest(*map(parse_vector, cells)))
                is_label = any(isinstance(x, str | np.integer) for part in items[:1] for x in part)
                stem = "label" if is_label else "logit" if key == "logits" else "prob"
                self.cells |= {f"{stem}_{number}": part for number, part in enumerate(items)}
        parsed = {name: _parse_numbers(cells) for name, cells in self.cells.items()}
        self.numbers = {name: x for name, x in parsed.items() if x is not None}
        finite = {name: x[np.isfinite(x)] for name, x in self.numbers.items()}
        self.fractional = {name for name, x in finite.items() if (x != x.round()).any()}
        if "confidence" in self.cells:  # As `bnc predict` writes classes such as 0.5.
            self.fractional.discard("label")

    def find_names(self, pattern: str) -> list[str]:
        return [x for x in self.cells if re.fullmatch(pattern, names.normalize_column_name(x))]

    def get_classes(self, column: str) -> set[str]:
        return set(map(normalize_label, set(map(str, self.cells[column])))) - set(_MISSING)

    def warn_about_missing(self, used: list[str]) -> None:
        missing = [
            f"{self.cells[name][row]} in {name} of {Path(self.paths[row]).name}"
            for name in used
            for row in np.flatnonzero(np.isnan(self.numbers.get(name, ()))).tolist()
            if name in self.fractional and any(names.is_label(self.cells[x][row]) for x in used)
        ]
        if missing:
            logger.warning("%s has missing scores: %s", self.name, format_truncated_list(missing))


def _parse_layout(columns: _Columns, option: str | None, classes: list[str]) -> _Parsed:
    """Select the layout. `option` is the column that `--label-column` names."""
    if option is None and (parsed := _parse_class_columns(columns, classes)):
        return parsed
    label = option if option is not None else _find_label_column(columns)
    if label is not None and (option is None or label not in columns.fractional):
        is_certain = option is not None or bool(columns.find_names(rf"({_PREDICTED})[01]?"))
        return _parse_ranked_labels(columns, label, is_certain=is_certain)
    scores = [option] if option else [x for x in columns.cells if x in columns.fractional]
    if len(scores) != 1:
        raise columns.pool.build_error(
            "label",
            "neither a column of predicted labels, nor only a column per class with logits or "
            "probabilities that sum to 1 (--classes selects such columns by name)",
        )
    return _parse_binary_score(columns, scores[0], classes)


def _find_label_column(columns: _Columns) -> str | None:
    """Return the column of top predictions, or None if the prediction is not a label."""
    predicted = columns.find_names(rf"({_PREDICTED})[01]?")
    plain = columns.find_names(rf"((?=.){_LABEL}|labels|target|y|column2of[23])[01]?")
    plain = [x for x in plain if x not in columns.find_names("id|idx|index|name")]
    candidates = [x for x in predicted or plain if x not in columns.fractional]
    later = {x for first in candidates for x in _find_ranks(columns, first)[1:]}
    candidates = [x for x in candidates if x not in later]
    candidates = [x for x in candidates if x not in columns.numbers] or candidates
    if candidates and not predicted:  # `label` may be the truth, beside an unknown name.
        known, ranks = columns.get_classes(candidates[0]), _find_ranks(columns, candidates[0])
        excluded = {*columns.fractional, *ranks, *columns.find_names(_METADATA), *candidates}
        others = {x: columns.get_classes(x) for x in columns.cells if x not in excluded}
        candidates += [x for x, found in others.items() if len(found & known) > len(found) / 2]
    if candidates[1:]:
        problem = f"several possible predictions, {format_truncated_list(candidates)}"
        raise columns.pool.build_error("label", problem)
    return candidates[0] if candidates else None


def _find_ranks(columns: _Columns, first: str) -> list[str]:
    """Return `first`, then the columns whose names differ from it only in a higher number."""
    numbered = {x: int(match[0]) for x in columns.cells if (match := re.search(r"\d+", x))}
    stems = {x: re.sub(r"[\W_\d]", "", x).lower() for x in (first, *numbered)}
    start = numbered.get(first, 1)
    later = [x for x in numbered if stems[x] == stems[first] and numbered[x] > start]
    return [
        first,
        *sorted(set(later) - set(columns.find_names(_UNNAMED)), key=numbered.__getitem__),
    ]


def _parse_class_columns(columns: _Columns, classes: list[str]) -> _Parsed | None:
    """Return None unless some columns are scores of the classes that any labels also name."""
    labels = columns.find_names(rf"((?=.){_LABEL}|{_PREDICTED})\d*")
    labels = [
        x for x in labels if x not in {*columns.fractional, *columns.find_names("id|name|index")}
    ]
    if not (selection := _select_class_columns(columns, classes, labels)):
        return None
    used, probabilities = selection
    is_affixed = all(map(_CLASS_AFFIX.search, used))
    found = [_CLASS_AFFIX.sub("", x, count=1) if is_affixed else x for x in used]
    found = [names.clean_class_name(re.sub(r"(?i)^p(rob)?\((.+)\)$", r"\2", x)) for x in found]
    if set(used) <= set(columns.find_names(_UNNAMED)):
        found = names.make_row_paths(len(used))
    keys = list(map(normalize_label, found))
    if len(set(keys)) < len(keys):
        raise BncError(f"{columns.name} has several columns for the same class")
    if any(_find_ranks(columns, x)[1:] for x in labels) and _find_ranks(columns, min(used))[1:]:
        return None  # The confidences of ranked labels.

    # Labels must name these classes or index them. Otherwise the numbers are something else.
    is_related = [
        np.mean(columns.numbers[x] == probabilities.argmax(axis=1)) > 0.5 or is_affixed
        if x in columns.numbers and not set(keys) & columns.get_classes(x)
        else bool(set(keys) & columns.get_classes(x))
        for x in labels
        if columns.get_classes(x)
    ]
    is_listed = set(keys) <= set(map(normalize_label, classes)) or (classes and keys[0].isdecimal())
    if any(is_related) or not is_related or is_listed:
        return used, found, _to_sparse(probabilities)
    if set(columns.find_names(f"{_SCORE}|{_PREDICTED}")) - set(used):
        return None
    problem = f"labels that name none of its scores, {format_truncated_list(used)}"
    raise columns.pool.build_error("label", f"{problem} (--classes names numbered ones)")


def _select_class_columns(
    columns: _Columns, classes: list[str], labels: list[str]
) -> tuple[list[str], np.ndarray] | None:
    """Return the widest selection of columns that holds probabilities, or else logits."""
    from scipy.special import softmax

    numeric, listed = (
        [x for x in columns.numbers if x not in labels],
        set(map(normalize_label, classes)),
    )
    metadata = set(columns.find_names(_METADATA))
    plain = [x for x in numeric if x not in metadata]
    affixed = [x for x in plain if _CLASS_AFFIX.search(x)]
    named = [x for x in numeric if normalize_label(_CLASS_AFFIX.sub("", x)) in listed]
    # A class may have a reserved name, such as `accepted`, so those are tried too.
    widest = [x for x in numeric if x in columns.fractional or x not in metadata]
    for used in filter(lambda x: x[1:], (widest, plain, affixed, named, numeric)):
        values = np.column_stack([columns.numbers[x] for x in used])
        if (
            probabilities := _to_probabilities(values, is_strict=not used == plain == widest)
        ) is not None:
            return used, probabilities
    # Logits have no sum that could tell them from other numbers.
    used = named if len(named) == len(classes) > 0 else affixed if affixed[1:] else widest
    signed = {x for x in used if (columns.numbers[x] < 0).any() or "logit" in x.lower()}
    is_evident = used in (named, affixed) or set(used) <= (columns.fractional | signed) - metadata
    if not (used[1:] and is_evident and signed):
        return None
    return used, np.nan_to_num(softmax(np.column_stack([columns.numbers[x] for x in used]), axis=1))


def _to_probabilities(values: np.ndarray, *, is_strict: bool) -> np.ndarray | None:
    """Return None unless every row sums to 1, or to 100, within the error of rounding."""
    is_missing = np.isnan(values)
    sums, missing_counts = np.nansum(values, axis=1), is_missing.sum(axis=1)
    total = 100 if sums.max(initial=0) > 2 else 1
    tolerance = min(0.2, 0.01 + 0.005 * values.shape[1]) if is_strict else 0.2
    rest = 1 - sums / total
    is_short = (rest > tolerance) & (missing_counts == 0) & (sums > 0)
    if (values < 0).any() or (is_short | (rest < -tolerance)).any() or (rest > tolerance).all():
        return None
    shares = rest.clip(0) / missing_counts.clip(1) * (missing_counts < values.shape[1])
    filled = np.where(is_missing, shares[:, None], values / total)
    return filled / filled.sum(axis=1, keepdims=True).clip(1e-12)


def _parse_ranked_labels(columns: _Columns, label: str, *, is_certain: bool) -> _Parsed:
    """Collect each image's labels, from all the ranks of all its rows, in its first row."""
    ranks = _find_ranks(columns, label)
    first = columns.find_names(rf"({_SCORE}|column3of3)[01]?")
    first.sort(key=lambda x: (not x.lower().startswith("conf"), re.findall(r"\d", x)))
    scores = _find_ranks(columns, first[0])[: len(ranks)] if first else []
    for column in scores:
        values = columns.numbers.get(column)
        if columns.get_classes(column) and (
            values is None or ((values < 0) | (values > 100)).any()
        ):
            raise BncError(
                f"the confidences in {quote_value(column)} of {columns.name} must be numbers from "
                "0 to 1, or percentages"
            )
    confidences = np.full((len(ranks), len(columns.paths)), np.nan)
    for rank, column in enumerate(scores):
        confidences[rank] = columns.numbers.get(column, np.nan)
    confidences /= 100 if (confidences > 1.001).any() else 1
    labels = [list(map(to_class_name, columns.cells[column])) for column in ranks]
    keys = {name: normalize_label(name) for name in sorted(set().union(*labels) - {""})}
    classes = {key: name for name, key in reversed(keys.items())}
    indices = {key: index for index, key in enumerate(sorted(classes, key=classes.__getitem__))}
    others = set(columns.find_names(".*(score|prob|logit|pred).*")) & columns.fractional
    is_consistent = bool(scores) or not others
    if len(classes) == 2 and len(ranks) == 1 and len(set(columns.paths)) == len(columns.paths):
        # A binary classifier's score is under 0.5 for exactly the images of one class.
        is_low = confidences[0] < 0.5
        low, high = ({*compress(labels[0], mask)} - {""} for mask in (is_low, ~is_low))
        if len(low) == len(high) == 1:
            confidences[0, is_low] = 1 - confidences[0, is_low]
        elif low and high and scores != ["confidence"]:
            is_consistent = False
    # A column that is not named as a prediction may be the truth, beside a classifier's score.
    if not (is_certain or is_consistent):
        problem = (
            f"scores that may contradict {quote_value(label)}, {format_truncated_list(others)}"
        )
        raise columns.pool.build_error("label", problem)

    first_rows: dict[str, int] = {}
    entries: dict[tuple[int, int], float] = {}
    for rank, (cells, values) in enumerate(zip(labels, confidences.tolist(), strict=True)):
        default = _DEFAULT_CONFIDENCE * (1 - _DEFAULT_CONFIDENCE) ** rank
        for row, (path, name, value) in enumerate(zip(columns.paths, cells, values, strict=True)):
            if name:
                # Without confidences, rows are not merged, so that their conflict is detected.
                key = first_rows.setdefault(path, row) if scores else row, indices[keys[name]]
                value = default if value != value else max(value, 1e-6)
                if entries.setdefault(key, value) != value:
                    problem = f"several scores of {quote_value(name)} for {quote_value(path)}"
                    raise BncError(f"{columns.name} has {problem}")
    coordinates = np.array(list(entries), int).reshape(-1, 2).T
    shape = len(columns.paths), len(classes)
    matrix = _to_sparse((np.array(list(entries.values())), tuple(coordinates)), shape)
    return ranks + scores, sorted(classes.values()), matrix


def _parse_binary_score(columns: _Columns, column: str, classes: list[str]) -> _Parsed:
    """The score is that of the class that its column names, or else of the second class."""
    values, prefix = columns.numbers[column], f"{quote_value(column)} of {columns.name}"
    if len(classes) != 2:
        raise BncError(
            f"{prefix} is a single score: pass two names with --classes, of which the second has "
            "the high scores, or a column of predicted labels as --label-column"
        )
    if (values < 0).any():
        values = (1 + np.tanh(values / 2)) / 2
    if (values > 1).any():
        raise BncError(f"{prefix} must hold probabilities or logits, got {np.nanmax(values):g}")
    is_first = normalize_label(_CLASS_AFFIX.sub("", column)) == normalize_label(classes[0])
    probabilities = np.column_stack([values, 1 - values] if is_first else [1 - values, values])
    return [column], classes, _to_sparse(np.nan_to_num(probabilities))


def _parse_numbers(cells: Sequence[Any]) -> np.ndarray | None:
    """Return None unless the cells are all numbers or missing, or some of them are fractions."""
    texts = [str(cell).replace(",", ".") for cell in cells]
    with suppress(ValueError):  # Parsing cell by cell is many times slower.
        if np.isfinite(values := np.array(texts, float)).all():
            return values
    texts = [re.sub(r"\s*%$", "e-2", names.normalize_characters(x).lower()) for x in texts]
    values = np.array([x if names.is_number(x) and x != "inf" else "nan" for x in texts], float)
    is_clean = set(compress(texts, np.isnan(values))) <= set(_MISSING)
    finite = values[np.isfinite(values)]
    return values if (len(finite) and is_clean) or (finite != finite.round()).any() else None


def _to_sparse(values: object, shape: tuple[int, int] | None = None) -> csr_array:
    from scipy.sparse import csr_array

    return csr_array(values, shape, np.float32)
