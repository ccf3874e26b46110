"""Classify and normalize the names of files, columns and classes, and format them for messages."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from bnc._utils.files import encode_utf8
from bnc.errors import BncError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".heic", ".heif", ".avif", ".jp2", ".ppm", ".pgm", ".pbm"),
)
_UNSUPPORTED = {
    "camera raw": "3fr arw cr2 cr3 crw dng iiq nef nrw orf pef raf raw rw2 srw x3f",
    "DICOM": "dcm dicom ima",
    "microscope or scanner": "czi dm3 dm4 fits lif lsm mha mrc mrxs nd2 ndpi nii nii.gz nrrd svs",
    "drawing": "ai emf eps psd svg wmf xcf",
    "other image": "dds exr hdr ico j2k jpf jpx jxl jxr mpo pcx pnm qoi tga",
}
UNSUPPORTED_FORMATS = {f".{x}": kind for kind, names in _UNSUPPORTED.items() for x in names.split()}
"""Maps the suffix of each image format that is recognized but not decoded to its category."""
ANY_IMAGE_SUFFIXES = (*IMAGE_SUFFIXES, *UNSUPPORTED_FORMATS)
_SYSTEM_FILES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_README_FILES = {"readme", "readme.md", "readme.txt"}

_PATH_STEMS = ("file", "image", "img", "photo", "picture")
_PATH_ENDINGS = ("", "path", "file", "name", "filename", "id", "no", "number", "url")
PATH_NAMES = ("path", *(stem + ending for stem in _PATH_STEMS for ending in _PATH_ENDINGS))
"""Normalized names of a column of image paths."""
LABEL_NAMES = ("label", "labels", "class", "classname", "category", "target", "y")
"""Normalized names of a column of labels."""


def is_image(name: str) -> bool:
    """Check whether a file name has the suffix of a supported image format.

    Args:
        name: A file name or path, in any letter case.

    Returns:
        True if the suffix is in `IMAGE_SUFFIXES`.
    """
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_any_image(name: str) -> bool:
    """Check whether a file name has the suffix of an image format, supported or not.

    Args:
        name: A file name or path, in any letter case.

    Returns:
        True if the suffix is in `ANY_IMAGE_SUFFIXES`.
    """
    return name.lower().endswith(ANY_IMAGE_SUFFIXES)


def is_ignored_name(name: str) -> bool:
    """Check whether a directory entry is never data.

    Args:
        name: The base name of a file or directory.

    Returns:
        True for hidden entries, README files and operating system metadata.
    """
    is_hidden = name.startswith(".") and name not in (".", "..")
    return is_hidden or name.lower() in _SYSTEM_FILES or name.lower() in _README_FILES


def is_label(value: object) -> bool:
    """Check whether a cell holds a value.

    Args:
        value: A cell of any type.

    Returns:
        False for None, the empty string, NaN and `pandas.NA`.
    """
    # NaN differs from itself, and a comparison with pandas.NA has no truth value.
    return value is not None and str(value == value) == "True" and value != ""


def is_number(value: object) -> bool:
    """Check whether a cell converts to a float.

    Args:
        value: A cell of any type.

    Returns:
        True if `float(value)` succeeds.
    """
    try:
        float(value)  # type: ignore[arg-type]
    except TypeError, ValueError:
        return False
    return True


def normalize_unicode(text: str) -> str:
    """Convert text to valid NFC Unicode; macOS stores file names as NFD.

    Args:
        text: Text that may hold surrogates, as an undecodable file name does.

    Returns:
        The composed text, with each surrogate as a backslash escape.
    """
    return unicodedata.normalize("NFC", encode_utf8(text).decode())


def normalize_characters(text: str) -> str:
    """Replace compatibility characters, such as full-width digits, and the Unicode minus sign.

    Args:
        text: A label or a number as typed.

    Returns:
        The NFKC form, with U+2212 as a hyphen.
    """
    return unicodedata.normalize("NFKC", text).replace("−", "-")


def normalize_column_name(name: str) -> str:
    """Compute the key by which column names are compared: `File name` gives `filename`.

    Args:
        name: A header cell.

    Returns:
        The name in lower case, without whitespace, `_`, `-` or a trailing full stop.
    """
    return re.sub(r"[\s_-]", "", name).rstrip(".").lower()


def clean_class_name(text: str) -> str:
    """Convert a label to the form in which a class name is stored.

    Args:
        text: A label as written.

    Returns:
        NFC text without NUL characters or surrounding whitespace.
    """
    return normalize_unicode(text).replace("\0", "").strip()


def to_class_name(cell: object) -> str:
    """Convert a cell to a class name.

    Args:
        cell: A cell of any type. Missing values turn a column of integers into floats.

    Returns:
        The result of `clean_class_name`, or the empty string for a missing value.
    """
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        cell = int(cell)
    return clean_class_name(str(cell)) if is_label(cell) else ""


def normalize_label(label: object) -> str:
    """Compute the key by which labels are compared: `Desk lamp.` equals `desk_lamp`, `1.0` is `1`.

    Args:
        label: A label of any type.

    Returns:
        The key. A single character keeps its case, so `a` and `A` differ.
    """
    name = re.sub(r"^(-?\d+)[.,]0+$", r"\1", clean_class_name(normalize_characters(str(label))))
    if len(name) == 1:
        return name
    return " ".join(name.casefold().replace("_", " ").rstrip(".").split()) or name


def match_classes(labels: Iterable[object], classes: np.ndarray) -> np.ndarray:
    """Find the class of each label, by exact name or else by an unambiguous `normalize_label` key.

    Args:
        labels: Labels of any type.
        classes: Class names, shape `(class_count,)`.

    Returns:
        An index into `classes` for each label, or -1 where no class matches.
    """
    keys = list(map(normalize_label, classes.tolist()))
    key_counts = Counter(keys)
    by_key = {key: index for index, key in enumerate(keys) if key_counts[key] == 1}
    if classes.dtype == bool:
        by_key |= {str(int(name)): index for index, name in enumerate(classes)}
    by_name = {str(name): index for index, name in enumerate(classes.tolist())}
    values = labels.tolist() if isinstance(labels, np.ndarray) else list(labels)
    indices = {}
    for label in set(values):
        fallback = by_key.get(str(int(label)), -1) if isinstance(label, bool) else -1
        indices[label] = by_name.get(str(label), by_key.get(normalize_label(label), fallback))
    return np.array([indices[label] for label in values], int)


def deduplicate_labels(pairs: Iterable[tuple[str, Any]], name: str) -> dict[str, Any]:
    """Map each path to its single label.

    Args:
        pairs: Paths with their labels. Missing labels are skipped.
        name: The name of their table in the error message.

    Returns:
        The first label of each path.

    Raises:
        BncError: If a path has labels of two classes.
    """
    labels: dict[str, Any] = {}
    for path, label in pairs:
        if not is_label(label):
            continue
        first = labels.setdefault(path, label)
        if first != label and normalize_label(first) != normalize_label(label):
            path, first, label = map(quote_value, (path, first, label))
            raise BncError(f"{name} labels {path} both {first} and {label}")
    return labels


def make_row_paths(row_count: int) -> list[str]:
    """Build the identifiers of rows that have no file.

    Args:
        row_count: The number of rows.

    Returns:
        The row indices as strings, from `"0"`.
    """
    return list(map(str, range(row_count)))


def quote_value(value: object) -> str:
    """Quote a name or a cell for a message.

    Args:
        value: Any value.

    Returns:
        The quoted text, with its middle elided if it exceeds 100 characters.
    """
    text = str(value)
    return repr(text if len(text) <= 100 else f"{text[:40]}...{text[-50:]}")


def format_truncated_list(values: Iterable[object], limit: int = 5) -> str:
    """Format the start of a list for a one-line message.

    Args:
        values: The values to list.
        limit: The maximum number of values shown.

    Returns:
        The quoted values, then the count of those omitted.
    """
    items = list(values)
    omitted = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(quote_value, items[:limit])) + omitted
