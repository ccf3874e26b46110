"""`FeatureSet`, the only input to adaptation and estimation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from bnc.errors import BncError
from bnc.head import Head
from bnc.inputs.images import ImageItem
from bnc.inputs.names import make_row_paths

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class FeatureSet:
    """The features of the readable rows of a dataset, or of a sample of it.

    The first `sample_count` rows are the whole dataset or a uniform random sample of it. Any
    further rows are included for their labels only, and must not count toward the class prior.

    Attributes:
        paths: The identifier of each row in outputs.
        features: Shape `(row_count, feature_count)`.
        indices: The index of each row in the input dataset, shape `(row_count,)`.
        labels: The label of each row, shape `(row_count,)`, or None.
        images: The path or in-memory image of each row, or None if the input was features.
        unreadable_count: The number of images that were omitted because reading them failed.
        extra_count: The number of trailing rows that are not part of the sample.
        unsampled_count: The number of input rows that the sample did not draw.
    """

    paths: Sequence[str]
    features: np.ndarray
    indices: np.ndarray
    labels: np.ndarray | None = None
    images: Sequence[ImageItem] | None = None
    unreadable_count: int = 0
    extra_count: int = 0
    unsampled_count: int = 0

    @classmethod
    def from_array(cls, features: np.ndarray, labels: np.ndarray | None = None) -> Self:
        """Wrap features that have no files.

        Args:
            features: Shape `(row_count, feature_count)`.
            labels: Shape `(row_count,)`, or None.

        Returns:
            A set whose paths are "0", "1" and so on.
        """
        return cls(make_row_paths(len(features)), features, np.arange(len(features)), labels)

    @property
    def sample_count(self) -> int:
        """The number of leading rows that represent the dataset's distribution."""
        return len(self.features) - self.extra_count

    def check_not_empty(self) -> None:
        """Require at least one readable row.

        Raises:
            BncError: If there is none.
        """
        if not len(self.features):
            raise BncError(f"none of the {self.unreadable_count} images could be read")

    def select_rows(self, rows: np.ndarray) -> FeatureSet:
        """Take a subset, as a data set of its own.

        Args:
            rows: Row indices in ascending order.

        Returns:
            A copy of those rows. Any that were not part of the sample are still not.
        """
        return FeatureSet(
            [self.paths[row] for row in rows],
            np.asarray(self.features[rows]),
            self.indices[rows],
            None if self.labels is None else self.labels[rows],
            self.images and [self.images[row] for row in rows],
            extra_count=int((rows >= self.sample_count).sum()),
        )

    def reindex[Value](self, by_input_row: Mapping[int, Value]) -> dict[int, Value]:
        """Convert the keys of a mapping from rows of the input dataset to rows of this set.

        Args:
            by_input_row: Values, such as labels, by index in the input dataset.

        Returns:
            The same values in the same order, without those of unreadable or unsampled rows.
        """
        rows = np.flatnonzero(np.isin(self.indices, list(by_input_row)))
        row_of = dict(zip(self.indices[rows].tolist(), rows.tolist(), strict=True))
        return {row_of[index]: value for index, value in by_input_row.items() if index in row_of}

    def expand_rows(self, values: np.ndarray, fill: float | None) -> np.ndarray:
        """Insert a placeholder for each unreadable image. This set must not be a sample.

        Args:
            values: An entry for each row of this set, along the first axis.
            fill: The placeholder. None makes the result an object array if any is inserted.

        Returns:
            An entry for each row of the input dataset.
        """
        if not self.unreadable_count:
            return values
        shape = (len(values) + self.unreadable_count, *values.shape[1:])
        expanded = np.full(shape, fill, object if fill is None else values.dtype)
        expanded[self.indices] = values
        return expanded

    def compute_probabilities(self, head: Head, rows: slice = slice(None)) -> np.ndarray:
        """Classify a range of input rows. This set must not be a sample.

        Args:
            head: The classifier.
            rows: Consecutive rows of the input dataset; all of them by default.

        Returns:
            Shape `(input_row_count, output_count)`, with NaN for each unreadable image.
        """
        start, stop, _ = rows.indices(len(self.features) + self.unreadable_count)
        readable = slice(*np.searchsorted(self.indices, [start, stop]))
        probabilities = head.compute_probabilities(self.features[readable])
        if len(probabilities) == stop - start:
            return probabilities
        expanded = np.full((stop - start, head.output_count), np.nan, probabilities.dtype)
        expanded[self.indices[readable] - start] = probabilities
        return expanded
