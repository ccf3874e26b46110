"""The input types: what a caller may pass, the options for reading it, and the resulting rows."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from fnmatch import fnmatchcase
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from PIL.Image import Image

from bnc._utils.files import PathLike
from bnc.errors import BncError
from bnc.inputs.arrays import split_rows, stack_blocks
from bnc.inputs.images import ImageItem
from bnc.inputs.names import format_truncated_list, normalize_column_name

if TYPE_CHECKING:
    from pandas import DataFrame, Series
    from scipy.sparse import sparray, spmatrix

type Label = str | int | float | bool
"""The class of one row: a name, an integer (also as a float) or a boolean."""

type Matrix = np.typing.ArrayLike | sparray | spmatrix
"""An array, tensor, sparse matrix or nested list of shape `(row_count, feature_count)`."""

type DataSource = PathLike | Image | bytes | Iterable[object] | DataFrame | Matrix | Data | Dataset
"""Images or features, in any form listed in docs/data.md.

- A path: a directory of images or of Parquet shards, an image, a table, a list file, or an
  `.npy` or `.npz` file.
- A PIL image, or an iterable of paths and PIL images, which keeps its order.
- Images as encoded bytes, arrays or tensors: one, a list or a batch.
- A PyTorch or Hugging Face dataset, which brings its labels and class names.
- A data frame with a column of images or their paths, or with columns of features.
- A `Matrix` of features.
- A `Data`, which adds reading options to any of those, or a `Dataset` that was already read.
"""

type LabelSource = (
    PathLike | DataFrame | Mapping[Any, Label | None] | Series | Data | Sequence[LabelSource]
)
"""Labels for some rows of a `DataSource`.

- A table with a path column and a label column, as a file or a data frame.
- A mapping, or a pandas series, from an image path or a row index to its label.
- A `Data` around a table, which gives that table its own column options.
- A list or tuple of those, in which a later item overrides an earlier one.
"""

type ClassSource = (
    PathLike | DataFrame | Mapping[Any, int | str | ClassDescription | None] | Iterable[Label]
)
"""An ordered list of at least two classes. Any indices set the order.

- A text file with one name per line, optionally with its index.
- A table, as a file or a data frame, with the column `label` and optionally `index`,
  `description` and `kind`.
- A mapping, also as JSON or YAML, from index to name, name to index, or name to description.
- An iterable of names. A set is sorted.
"""


class ClassDescription(NamedTuple):
    """Optional text that is added to a class name in its prompts.

    Attributes:
        description: A sentence on how the class looks, or the empty string.
        kind: The superclass, such as `apple` for `Granny Smith`, or the empty string.
    """

    description: str = ""
    kind: str = ""


@dataclass(frozen=True)
class Data:
    """Data or a table of labels, with the options for reading it.

    It is accepted wherever its `source` is, as in `Data("photos", class_level=2)`. The options
    of the data also apply to each table of labels that has no `Data` of its own.

    Attributes:
        source: The data, or one table of labels.
        path_column: The name, or the number from 1, of the column of image paths. None infers it.
        label_column: The same for the column of labels. A table with exactly the columns `path`
            and `label` ignores both options, unless they are 1 or 2.
        exclude: Case-insensitive glob patterns of the files and directories to omit.
        class_level: The directory level that names the classes: 1 is the subdirectories of
            `source`, and -1 is each image's own directory. None is the first level that branches.
        feature_columns: The names of columns that are features regardless of their name and
            content. A trained model sets them to its own.
    """

    source: DataSource | LabelSource | None = None
    _: KW_ONLY
    path_column: str | int | None = None
    label_column: str | int | None = None
    exclude: str | Sequence[str] = ()
    class_level: int | None = None
    feature_columns: Sequence[str] | None = None

    def is_excluded(self, path: str, root: str = "") -> bool:
        """Check a path against the `exclude` patterns.

        Args:
            path: The path of a file or directory.
            root: A prefix of `path` that a pattern without a slash does not match.

        Returns:
            True if a pattern matches consecutive whole components of `path`.
        """
        for pattern in [self.exclude] if isinstance(self.exclude, str) else self.exclude:
            pattern = pattern.replace("\\", "/").lower().removeprefix("./").strip("/")
            candidate = path if "/" in pattern else path.removeprefix(root)
            if fnmatchcase(f"/{candidate}/".replace("\\", "/").lower(), f"*/{pattern}/*"):
                return True
        return False


@dataclass(frozen=True)
class Dataset:
    """Rows in a stable order, as either `images` or `features`. Building it decodes no image.

    Attributes:
        paths: The identifier of each row in outputs: its file's path, or its index as a string.
        labels: The label of each row, shape `(row_count,)`, or None if labels were not read.
        images: For each row, a path relative to the working directory or an image in memory.
            None for a dataset of features.
        features: Finite floats, shape `(row_count, feature_count)`, possibly memory-mapped.
            None for a dataset of images.
        backbone: For features written by `embed`, the serialized backbone that computed them.
        columns: The name of each feature, if it came from a table with a column per feature.
    """

    paths: Sequence[str]
    labels: np.ndarray | None = None
    images: Sequence[ImageItem] | None = None
    features: np.ndarray | None = None
    backbone: dict[str, Any] | None = None
    columns: Sequence[str] | None = None

    def filter_rows(self, mask: Sequence[bool]) -> Self:
        """Select a subset of the rows, in order.

        Args:
            mask: For each row, whether to keep it.

        Returns:
            The selected rows, or this dataset itself if `mask` is all true.
        """
        if all(mask):
            return self
        features, selected = self.features, np.array(mask)
        if features is not None:
            blocks = split_rows(features.shape)
            features = stack_blocks(features[rows][selected[rows]] for rows in blocks)
        labels = None if self.labels is None else self.labels[selected]
        images = self.images and list(compress(self.images, mask))
        paths = list(compress(self.paths, mask))
        return replace(self, paths=paths, labels=labels, images=images, features=features)


def to_data(data: DataSource | LabelSource) -> Data:
    """Wrap a source in `Data`, unless it already is one.

    Args:
        data: Data or a table of labels.

    Returns:
        A `Data` that can be read repeatedly: an iterator, such as `Path.glob`, becomes a list.
    """
    data = data if isinstance(data, Data) else Data(data)
    return replace(data, source=list(data.source)) if isinstance(data.source, Iterator) else data


def set_feature_columns(data: DataSource, feature_columns: Sequence[str] | None) -> Data:
    """Declare which columns of a table are features.

    Args:
        data: The data to be read.
        feature_columns: A model's feature names, or None if it has none.

    Returns:
        `data` with `Data.feature_columns` set.
    """
    return replace(to_data(data), feature_columns=feature_columns)


def align_columns(dataset: Dataset, expected: Sequence[str] | None) -> Dataset:
    """Reorder features by name to match a model or another table.

    Args:
        dataset: Any dataset.
        expected: The feature names in the required order, or None.

    Returns:
        The reordered dataset. It is unchanged if either side has no names, or if the names are
        disjoint and one side's are only numbered, as `f0, f1, ...` are.

    Raises:
        BncError: If the names do not match one to one.
    """
    names, features = dataset.columns, dataset.features
    if not expected or not names or features is None or list(names) == list(expected):
        return dataset
    indices = {normalize_column_name(name): index for index, name in enumerate(names)}
    keys = list(map(normalize_column_name, expected))
    if indices.keys().isdisjoint(keys) and (_is_numbered(names) or _is_numbered(expected)):
        return dataset
    word_sets = list(map(_split_words, names))
    order = [
        indices[key] if key in indices else _match_words(_split_words(name), word_sets)
        for name, key in zip(expected, keys, strict=True)
    ]
    if sorted(order) != list(range(len(names))):
        unmatched = [name for name, index in zip(expected, order, strict=True) if index < 0]
        unmatched += [name for index, name in enumerate(names) if order.count(index) != 1]
        differences = format_truncated_list(unmatched)
        raise BncError(f"the feature columns differ from the source's in {differences}")
    reordered = stack_blocks(features[rows][:, order] for rows in split_rows(features.shape))
    return replace(dataset, features=reordered, columns=expected)


def parse_backbone(text: str | bytes, file: str) -> dict[str, Any]:
    """Parse the backbone that `embed` stores with its features.

    Args:
        text: A JSON object.
        file: The feature file, for the error message.

    Returns:
        The value of `Dataset.backbone`.

    Raises:
        BncError: If `text` is not a JSON object.
    """
    try:
        return {**json.loads(text)}
    except (TypeError, ValueError) as error:
        raise BncError(f"the backbone in {file} is not the JSON that `bnc embed` writes") from error


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower()))


def _match_words(words: set[str], word_sets: list[set[str]]) -> int:
    """Return the index of the only subset or superset, or -1: `Width (cm)` matches `width`."""
    matches = [index for index, other in enumerate(word_sets) if words <= other or other <= words]
    return matches[0] if len(matches) == 1 else -1


def _is_numbered(names: Sequence[str]) -> bool:
    """Check for `f0, f1, ...`, or for the generated names of a table without a header."""
    stem = re.sub(r"[01]$", "", names[0])
    series = ([f"{stem}{start + index}" for index in range(len(names))] for start in (0, 1))
    return list(names) in series or bool(re.fullmatch(r"column \d+ of \d+", names[0]))
