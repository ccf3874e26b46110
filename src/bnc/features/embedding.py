"""Compute the features of images through the cache, so each distinct image is embedded once."""

import hashlib
import math
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np
from PIL.Image import Image

from bnc._utils.arrays import iterate_blocks
from bnc._utils.files import PathLike
from bnc._utils.logging import logger, track_progress
from bnc._utils.runtime import count_available_cores
from bnc.backbones import (
    DEFAULT_BACKBONE,
    Backbone,
    BackboneSource,
    RuntimeConfig,
    Transform,
    infer_view_widths,
    resolve_backbone,
)
from bnc.backbones.extractor import ExtractionResult, Extractor, ImageSource, create_extractor
from bnc.errors import BncError
from bnc.features.cache import FeatureCache
from bnc.features.feature_set import FeatureSet
from bnc.inputs import Dataset, DataSource, read_with_any_labels
from bnc.inputs.images import (
    OUT_OF_MEMORY_MESSAGE,
    ImageItem,
    LazyImage,
    UnreadableImageError,
    count_extra_pages,
    open_image,
)
from bnc.inputs.names import format_truncated_list
from bnc.outputs.directories import check_destination
from bnc.outputs.tables import write_features

_AUTO_RUNTIME = RuntimeConfig()
_FILES_PER_QUERY = 500
_MAX_FILE_BYTES = 2_000_000_000
_BATCH_NORM_BATCH_SIZE = 32


@dataclass
class ReadIssues:
    """The problems found while reading images.

    Attributes:
        errors: A message for each unreadable image.
        extra_pages: The number of ignored pages of each multi-page TIFF file, by path.
    """

    errors: list[str] = field(default_factory=list)
    extra_pages: dict[str, int] = field(default_factory=dict)

    def log_summary(self, image_count: int) -> None:
        """Log a warning for each type of problem that occurred.

        Args:
            image_count: The number of images, readable or not.
        """
        if self.errors:
            logger.warning("%d of %d images could not be read", len(self.errors), image_count)
        if self.extra_pages:
            message = "only the first page of a TIFF file is read, which left out %d more in %s"
            paths = format_truncated_list(sorted(self.extra_pages))
            logger.warning(message, sum(self.extra_pages.values()), paths)


def embed(
    X: DataSource,
    file: PathLike | None = None,
    *,
    backbone: BackboneSource = DEFAULT_BACKBONE,
    preprocess: Transform | None = None,
    precision: str = "auto",
    device: str = "auto",
    ray: str | None = None,
) -> Dataset | None:
    """Compute the features of images. The result, or its file, can replace the images anywhere.

    Args:
        X: The images, with or without labels. Unreadable ones are logged and omitted.
        file: An `.npz` or `.parquet` file to write; with `ray`, a directory for Parquet shards.
        backbone: The name or directory of a pretrained network, or a PyTorch module.
        preprocess: For a module, the function that converts a PIL image to its input tensor.
        precision: "auto", "int8", "fp16" or "fp32".
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        ray: The address of a Ray cluster to run on, or "local" to start one.

    Returns:
        The features, with their paths, any labels and the backbone's identity. None with `ray`.

    Raises:
        BncError: If `X` holds features or no readable image, or `file` must not be replaced.
    """
    check_destination(file, "features", ray)
    dataset = read_with_any_labels(X)
    if dataset.images is None:
        raise BncError("embed takes images, and this data already holds features")
    resolved, runtime = resolve_backbone(backbone, preprocess), RuntimeConfig(precision, device)
    if ray and file:
        from bnc.features.distributed import write_feature_shards

        write_feature_shards(dataset, resolved, ray, file, runtime)
        return None
    rows = load_features(dataset, resolved, runtime)
    result = Dataset(rows.paths, rows.labels, features=rows.features, backbone=resolved.to_dict())
    if file:
        write_features(file, result)
    return result


def load_features(
    dataset: Dataset, backbone: Backbone | None, runtime: RuntimeConfig = _AUTO_RUNTIME
) -> FeatureSet:
    """Run `embed_dataset`, validating its input and its result.

    Args:
        dataset: Images or features.
        backbone: The network that embeds the images, or that must have computed the features.
        runtime: Its precision and device.

    Returns:
        The readable rows; at least one.

    Raises:
        BncError: If the features come from another backbone, or no image is readable.
    """
    check_backbone(dataset, backbone)
    feature_set = embed_dataset(dataset, backbone, runtime)
    feature_set.check_not_empty()
    return feature_set


def embed_dataset(
    dataset: Dataset,
    backbone: Backbone | None,
    runtime: RuntimeConfig = _AUTO_RUNTIME,
    *,
    issues: ReadIssues | None = None,
    core_count: int | None = None,
) -> FeatureSet:
    """Return a dataset's own features, after `drop_unused_views`, or else embed its images.

    Args:
        dataset: Images or features.
        backbone: The network that embeds images.
        runtime: Its precision and device.
        issues: If given, it collects the problems with images, and nothing is logged.
        core_count: The number of CPU cores to use; all available ones by default.

    Returns:
        The readable rows, which may be none, with their paths and labels.

    Raises:
        BncError: If `dataset` holds images and `backbone` is None.
    """
    if dataset.features is not None:
        features = drop_unused_views(dataset, backbone).features
        assert features is not None
        indices = np.arange(len(features))
        return FeatureSet(dataset.paths, features, indices, dataset.labels, dataset.images)
    if backbone is None:
        raise BncError(
            "this model was trained on features with no backbone, so it cannot take images"
        )
    assert dataset.images is not None
    result = embed_images(dataset.images, backbone, runtime, issues=issues, core_count=core_count)
    labels = None if dataset.labels is None else dataset.labels[result.indices]
    return replace(result, paths=[dataset.paths[row] for row in result.indices], labels=labels)


def embed_images(
    images: Sequence[ImageItem],
    backbone: Backbone,
    runtime: RuntimeConfig = _AUTO_RUNTIME,
    *,
    issues: ReadIssues | None = None,
    core_count: int | None = None,
) -> FeatureSet:
    """Look up each image in the cache, and run the backbone on the others.

    Args:
        images: File paths or PIL images.
        backbone: The network.
        runtime: Its precision and device.
        issues: If given, it collects the problems with images, and nothing is logged.
        core_count: The number of CPU cores to use; all available ones by default.

    Returns:
        The backbone's float32 features for the readable images, which may be none.

    Raises:
        BncError: If `runtime` or the cache is unusable, or the backbone's output is invalid.
    """
    extractor = create_extractor(backbone, runtime)
    pooled_width = next(iter(extractor.backbone.view_widths), None)
    # A user's module and transform are defined by their code, which no cache key can capture.
    is_module = backbone.source == "module"
    with (
        FeatureCache(extractor.key, pooled_width=pooled_width, temporary=is_module) as cache,
        track_progress("Embedding", len(images), "images") as advance,
    ):
        job = _EmbeddingJob(
            images, cache, advance, issues, None if backbone.views else pooled_width
        )
        return job.run(extractor, core_count or count_available_cores())


def resolve_dataset_backbone(
    dataset: Dataset, backbone: BackboneSource, preprocess: Transform | None = None
) -> Backbone | None:
    """Determine the backbone of a dataset's features.

    Args:
        dataset: Images or features.
        backbone: The backbone to use if `dataset` holds images.
        preprocess: Its transform, if it is a module.

    Returns:
        The backbone that will compute the features or that did; None if that was not recorded.
    """
    if dataset.features is None:
        return resolve_backbone(backbone, preprocess)
    recorded = Backbone.from_dict(dataset.backbone) if dataset.backbone else None
    if recorded and recorded.source == "module" and preprocess:
        return resolve_backbone(backbone, preprocess)  # Only a hash of the module was recorded.
    return recorded


def check_backbone(dataset: Dataset, expected: Backbone | None) -> None:
    """Reject features from another backbone, which may have the same feature count.

    Args:
        dataset: Images or features.
        expected: The model's backbone, if it has one.

    Raises:
        BncError: If both backbones are known and they differ, or both have views and those differ.
    """
    actual = Backbone.from_dict(dataset.backbone) if dataset.backbone and expected else None
    if not actual or not expected:
        return
    if actual != expected:
        raise BncError(
            f"these features come from the backbone {actual.key}, "
            f"but the model's come from {expected.key}"
        )
    if actual.views and expected.views and actual.views != expected.views:
        raise BncError(
            f"these features hold other views of {actual.name} than the model's; pass the images"
        )


def drop_unused_views(dataset: Dataset, backbone: Backbone | None) -> Dataset:
    """Reduce features with views to their pooled columns, if `backbone` has no views.

    Args:
        dataset: Images or features, which `check_backbone` accepts.
        backbone: The model's backbone, if it has one.

    Returns:
        A dataset that shares the memory of `dataset`; `dataset` itself if nothing is dropped.
    """
    if dataset.features is None or backbone is None or backbone.views:
        return dataset
    recorded = Backbone.from_dict(dataset.backbone) if dataset.backbone else None
    widths = recorded.view_widths if recorded else infer_view_widths(dataset.features)
    if not widths or (not recorded and widths != backbone.restore_views().view_widths):
        return dataset
    return replace(
        dataset,
        features=dataset.features[:, : widths[0]],
        backbone=recorded.drop_views().to_dict() if recorded else None,
        columns=dataset.columns and dataset.columns[: widths[0]],
    )


def adapt_batch_norm(
    backbone: Backbone, images: Sequence[ImageItem], device: str
) -> tuple[Backbone, np.ndarray] | None:
    """Re-estimate an imported network's batch norm statistics on target images.

    Args:
        backbone: The imported network.
        images: Readable images, shuffled so that every batch is representative.
        device: The device to run on, or "auto".

    Returns:
        The result of `bnc.backbones.torch_runtime.estimate_batch_norm`.

    Raises:
        BncError: If an image is no longer readable.
    """
    if backbone.source == "onnx":  # Exporters fold batch norm into the convolutions.
        return None
    from bnc.backbones.torch_runtime import estimate_batch_norm

    extractor = create_extractor(backbone, RuntimeConfig("fp32", device))
    batch_count = math.ceil(len(images) / _BATCH_NORM_BATCH_SIZE)

    def load_pixels(image: ImageItem | bytes) -> np.ndarray:
        image = image.load() if isinstance(image, LazyImage) else image
        pixels = extractor.preprocess_image(_read_file(image) if isinstance(image, str) else image)
        if isinstance(pixels, UnreadableImageError):
            raise pixels
        return pixels

    def iterate_batches() -> Iterator[list[np.ndarray]]:
        with track_progress("Batch norm statistics", len(images), "images") as advance:
            for rows in np.array_split(np.arange(len(images)), batch_count):
                yield [load_pixels(images[row]) for row in rows.tolist()]
                advance(len(rows))

    try:
        return estimate_batch_norm(backbone, iterate_batches(), extractor.device)
    except UnreadableImageError as error:
        raise BncError(f"an image changed during the run, and cannot be read: {error}") from error


class _EmbeddingJob:
    # Fills an array with a row per image, from the cache or from the extractor's results.
    # It keeps the first `max_width` values of each vector, or all of them if that is None.

    def __init__(
        self,
        images: Sequence[ImageItem],
        cache: FeatureCache,
        advance: Callable[[int], object],
        issues: ReadIssues | None,
        max_width: int | None,
    ) -> None:
        self.images, self.cache, self.advance, self.max_width = images, cache, advance, max_width
        self.issues, self.logs_issues = issues or ReadIssues(), issues is None
        self.features: np.ndarray | None = None
        self.is_filled = np.zeros(len(images), bool)
        self.working_directory = os.fsencode(Path.cwd())
        # The digest of each image that the extractor is processing, with the rows that share it.
        self.pending: OrderedDict[bytes, list[int]] = OrderedDict()

    def run(self, extractor: Extractor, core_count: int) -> FeatureSet:
        rows = self._load_unchanged_files()
        sources = self._iterate_uncached(rows)
        for result in extractor.extract_features(sources, core_count, len(rows)):
            self._store_result(result)
        if self.logs_issues:
            self.issues.log_summary(len(self.images))
        indices = np.flatnonzero(self.is_filled)
        if self.features is None:
            self.features = np.zeros((0, self.max_width or extractor.count_features()), np.float32)
        features = _compact_rows(self.features, indices)
        paths = [self._get_name(row) for row in indices.tolist()]
        images = list(compress(self.images, self.is_filled))
        return FeatureSet(paths, features, indices, None, images, len(self.images) - len(images))

    def _load_unchanged_files(self) -> list[int]:
        """Fill the rows of files whose stamp is cached, without reading them; return the others."""
        for start in range(0, len(self.images), _FILES_PER_QUERY):
            batch = enumerate(self.images[start : start + _FILES_PER_QUERY], start)
            keys = {row: self._get_key(path) for row, path in batch if isinstance(path, str)}
            cached = self.cache.get_files(list(keys.values()))
            for row, key in keys.items():
                if key in cached and cached[key][0] == _read_stamp(key):
                    _, vector, page_count = cached[key]
                    self._fill_row(row, vector)
                    if page_count:
                        self.issues.extra_pages[self._get_name(row)] = page_count
        return np.flatnonzero(~self.is_filled).tolist()

    def _iterate_uncached(self, rows: list[int]) -> Iterator[ImageSource]:
        """Read `rows`, and yield each image whose digest is neither cached nor pending."""
        for row in rows:
            try:
                source, digest = self._read_image(self.images[row])
            except UnreadableImageError as error:
                self._skip_row(row, error)
                continue
            if digest in self.pending:
                self.pending[digest].append(row)
            elif (vector := self.cache.get_vector(digest)) is not None:
                self._fill_row(row, vector)
            else:
                self.pending[digest] = [row]
                yield source

    def _store_result(self, result: ExtractionResult) -> None:
        """Store the extractor's result for the oldest pending image."""
        digest, rows = self.pending.popitem(last=False)
        if isinstance(result, UnreadableImageError):
            for row in rows:
                self._skip_row(row, result)
            return
        if not np.isfinite(result).all():
            raise BncError(f"the backbone gave NaN or infinity for {self._get_name(rows[0])}")
        vector = self.cache.put_vector(digest, result)
        for row in rows:
            self._fill_row(row, vector)

    def _get_name(self, row: int) -> str:
        """Return an image's path, or its index if it is in memory."""
        image = self.images[row]
        return image if isinstance(image, str) else f"image {row}"

    def _get_key(self, path: str) -> bytes:
        # pathlib is ten times slower.
        return os.path.join(self.working_directory, os.fsencode(path))  # noqa: PTH118

    def _read_image(self, image: ImageItem | bytes) -> tuple[ImageSource, bytes]:
        """Return the data to decode and its digest from a single read, so that they agree."""
        image = image.load() if isinstance(image, LazyImage) else image
        if isinstance(image, bytes):
            return image, hashlib.sha256(image).digest()
        if isinstance(image, Image):
            rgb = open_image(image)
            try:
                return rgb, hashlib.sha256(f"{rgb.size}".encode() + rgb.tobytes()).digest()
            except MemoryError:
                raise UnreadableImageError(OUT_OF_MEMORY_MESSAGE) from None
        key = self._get_key(image)
        stamp = _read_stamp(key)  # Before the content: a write in between then invalidates it.
        content = _read_file(image)
        digest = hashlib.sha256(content).digest()
        if page_count := count_extra_pages(content):
            self.issues.extra_pages[image] = page_count
        if stamp:
            self.cache.put_file(key, stamp, digest, page_count)
        return content, digest

    def _fill_row(self, row: int, vector: np.ndarray) -> None:
        vector = vector[: self.max_width]
        if self.features is None:
            self.features = np.zeros((len(self.images), len(vector)), np.float32)
        if len(vector) != self.features.shape[1]:
            raise BncError(
                f"the backbone gave features of different widths: {len(vector)} for "
                f"{self._get_name(row)}, after {self.features.shape[1]}"
            )
        self.features[row], self.is_filled[row] = vector, True
        self.advance(1)

    def _skip_row(self, row: int, error: UnreadableImageError) -> None:
        self.issues.errors.append(f"cannot read {self._get_name(row)}: {error}")
        if self.logs_issues:
            logger.warning(self.issues.errors[-1])
        self.advance(1)


def _compact_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `array[indices]`, for ascending `indices`, in place: a copy may not fit in memory."""
    if len(indices) == len(array):
        return array
    compacted = array[: len(indices)]
    for rows in iterate_blocks(*compacted.shape):
        compacted[rows] = array[indices[rows]]
    return compacted


def _read_file(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            if os.fstat(file.fileno()).st_size > _MAX_FILE_BYTES:
                raise UnreadableImageError("it is over the limit of 2 GB")
            return file.read()
    except OSError as error:
        raise UnreadableImageError(error.strerror or str(error)) from error
    except MemoryError:
        raise UnreadableImageError(OUT_OF_MEMORY_MESSAGE) from None


def _read_stamp(path: bytes) -> bytes | None:
    """Return a value that changes whenever the file does, or None if that is not guaranteed.

    It relies on the inode's change time, which unlike the modification time cannot be set back.
    Windows has no such time, and a file that just changed could change again in the same tick.
    """
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    has_coarse_clock = status.st_ctime_ns % 10**7 == 0
    if os.name == "nt" or time.time() - status.st_ctime < (3 if has_coarse_clock else 0.05):
        return None
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()
