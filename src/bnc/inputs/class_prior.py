"""Read a stated class prior: the approximate share of each class in a target."""

import math
import os
from collections.abc import Mapping

import numpy as np

from bnc.errors import BncError
from bnc.inputs import tables
from bnc.inputs.dataset import Data, Label
from bnc.inputs.names import (
    format_truncated_list,
    is_label,
    match_classes,
    normalize_column_name,
    quote_value,
)

type PriorSource = Mapping[Label, float] | tables.TableSource


def read_class_prior(source: PriorSource, classes: np.ndarray) -> np.ndarray:
    """Read a share for each class, in any unit.

    Args:
        source: A mapping from class to share, or a table with the columns `label` and `share`.
        classes: The model's classes.

    Returns:
        The fraction of the total that each of `classes` has.

    Raises:
        BncError: If a share is not a non-negative number, or the labels are not exactly `classes`.
    """
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "class_prior"
    entries = list(source.items()) if isinstance(source, Mapping) else _read_entries(source, name)
    labels = [label for label, _ in entries]
    indices = match_classes(labels, classes)
    counts = np.bincount(indices[indices >= 0], minlength=len(classes))
    for problem, names in (
        ("names classes that the model lacks", np.array(labels, object)[indices < 0]),
        ("repeats a class", classes[counts > 1]),
        ("must give every class a share, which may be 0, and lacks", classes[counts == 0]),
    ):
        if len(names):
            raise BncError(f"{name} {problem}: {format_truncated_list(names.tolist())}")
    shares = np.zeros(len(classes))
    shares[indices] = [_parse_share(value, label, name) for label, value in entries]
    if not shares.any():
        raise BncError(f"every share in {name} is 0")
    return shares / shares.sum()


def _read_entries(source: tables.TableSource, name: str) -> list[tuple[Label, object]]:
    if not isinstance(source, str | os.PathLike) and not tables.is_data_frame(source):
        raise BncError(f"class_prior must be a mapping or a table, not {type(source).__name__}")
    table = tables.read_table(source, Data(label_column="label"))
    columns = dict(zip(map(normalize_column_name, table.header), table.columns, strict=True))
    if not {"label", "share"} <= columns.keys():
        header = format_truncated_list(table.header)
        raise BncError(f"{name} must have the columns 'label' and 'share', got {header}")
    rows = zip(columns["label"], columns["share"], strict=True)
    return [(label, share) for label, share in rows if is_label(label) or is_label(share)]


def _parse_share(value: object, label: Label, name: str) -> float:
    text = str(value).strip().removesuffix("%").strip()
    whole, comma, fraction = text.partition(",")
    # In "1,200" the comma may separate thousands or decimals, so that form is refused.
    if comma and (len(fraction) != 3 or whole == "0"):
        text = f"{whole}.{fraction}"
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 <= share < math.inf:
        raise BncError(
            f"the share of {quote_value(str(label))} in {name} must be a non-negative number, "
            f"with no thousands separator, got {quote_value(str(value))}"
        )
    return share
