"""Choose which images to embed when a random sample is as informative as the whole dataset."""

import hashlib
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bnc._utils.logging import logger
from bnc.errors import BncError
from bnc.features.feature_set import FeatureSet
from bnc.inputs.dataset import Dataset
from bnc.inputs.names import normalize_unicode

_MIN_READABLE_FRACTION = 0.9


@dataclass(frozen=True)
class SamplingPlan:
    """Which rows of a dataset to embed. A dataset of features is never sampled.

    Attributes:
        dataset: The population to sample, followed by `appended_count` other rows.
        size: The number of images to draw. More are drawn if over a tenth are unreadable.
        seed: The seed of the order in which rows are drawn.
        appended_count: The number of trailing rows that are labelled images from another source.
        required_rows: Rows to embed even if they are not drawn, as extra rows.
        min_readable: The sample grows until it has this many readable images, if possible.
    """

    dataset: Dataset
    size: int
    seed: int
    appended_count: int = 0
    required_rows: Collection[int] = ()
    min_readable: int = 0

    @property
    def population_size(self) -> int:
        """The number of rows that can be drawn."""
        return len(self.dataset.paths) - self.appended_count

    @property
    def is_exhaustive(self) -> bool:
        """Whether every row is used."""
        size = max(self.size, self.min_readable)
        return self.dataset.features is not None or size >= self.population_size

    @cached_property
    def order(self) -> np.ndarray:
        """The order in which rows are drawn, computed once.

        Returns:
            A permutation of the population's row indices.
        """
        return compute_sample_order(self.dataset.paths[: self.population_size], self.seed)

    def select_sample(self) -> Dataset:
        """Select the first `size` rows that are drawn, without reading any.

        Returns:
            Those rows in dataset order, or the whole dataset if the plan is exhaustive.
        """
        if self.is_exhaustive:
            return self.dataset
        return take_rows(self.dataset, np.sort(self.order[: self.size]))

    def embed_sample(self, embed: Callable[[Dataset], FeatureSet]) -> FeatureSet:
        """Embed the sample, and then the required and appended rows that it lacks.

        Args:
            embed: Returns the features of the readable rows of a dataset, which may be none.

        Returns:
            The readable rows, whose `indices` refer to `dataset`.

        Raises:
            BncError: If no drawn image is readable.
        """
        if self.is_exhaustive:
            result, drawn_count = embed(self.dataset), self.population_size
            extra_count = int((result.indices >= drawn_count).sum())
        else:
            parts, drawn_count = self._draw(embed)
            appended = range(self.population_size, len(self.dataset.paths))
            required = np.array([*self.required_rows, *appended], int)
            extra_count = 0
            if len(extra_rows := np.setdiff1d(required, self.order[:drawn_count])):
                parts.append(self._embed_rows(embed, extra_rows))
                extra_count = len(parts[-1].indices)
            result = self._concatenate(parts)
        if len(result.indices) == extra_count:
            raise BncError(f"none of the {drawn_count} images could be read")
        unsampled_count = self.population_size - drawn_count
        return replace(result, extra_count=extra_count, unsampled_count=unsampled_count)

    def _draw(self, embed: Callable[[Dataset], FeatureSet]) -> tuple[list[FeatureSet], int]:
        """Embed batches until enough images are readable; return them and the drawn row count."""
        size, total = max(self.size, self.min_readable), self.population_size
        min_readable = max(_MIN_READABLE_FRACTION * self.size, self.min_readable)
        logger.info("Using a random sample of %s of the %s images", f"{size:,}", f"{total:,}")
        parts, drawn_count, readable_count = [], 0, 0
        while readable_count < min_readable and drawn_count < total:
            # The shortfall, divided by the fraction of images that were readable so far.
            batch_size = (size - readable_count) * (drawn_count + 1) // (readable_count + 1)
            batch = np.sort(self.order[drawn_count : drawn_count + batch_size])
            parts.append(self._embed_rows(embed, batch))
            drawn_count += len(batch)
            readable_count += len(parts[-1].indices)
        return parts, drawn_count

    def _embed_rows(self, embed: Callable[[Dataset], FeatureSet], rows: np.ndarray) -> FeatureSet:
        part = embed(take_rows(self.dataset, rows))
        return replace(part, indices=rows[part.indices])

    def _concatenate(self, parts: list[FeatureSet]) -> FeatureSet:
        indices = np.concatenate([part.indices for part in parts])
        features = np.concatenate([part.features for part in parts])
        unreadable_count = sum(part.unreadable_count for part in parts)
        rows = take_rows(self.dataset, indices)
        return FeatureSet(rows.paths, features, indices, rows.labels, rows.images, unreadable_count)


def compute_sample_order(paths: Sequence[str], seed: int) -> np.ndarray:
    """Order rows by a hash of the seed and each path below their common directory.

    Any prefix of the order is a uniform sample. It is unchanged when the directory moves, and
    changes little when files are added, so most of a later sample is found in the cache.

    Args:
        paths: The path of each row.
        seed: Selects one of many independent orders.

    Returns:
        A permutation of the row indices.
    """
    paths = [normalize_unicode(path).replace("\\", "/") for path in paths]
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    digests = b"".join(hashlib.sha256(f"{seed} {p[start:]}".encode()).digest()[:8] for p in paths)
    return np.argsort(np.frombuffer(digests, "<u8"), kind="stable")


def take_rows(dataset: Dataset, indices: np.ndarray) -> Dataset:
    """Copy some rows of a dataset.

    Args:
        dataset: Images or features.
        indices: The rows to copy.

    Returns:
        Those rows, in the order of `indices`.
    """
    return replace(
        dataset,
        paths=[dataset.paths[index] for index in indices],
        labels=None if dataset.labels is None else dataset.labels[indices],
        images=dataset.images and [dataset.images[index] for index in indices],
        features=None if dataset.features is None else np.asarray(dataset.features[indices]),
    )
