"""Read images that are not files: arrays, encoded bytes, and PyTorch or iterable datasets.

No library is imported: each kind of object is recognized by its attributes.
"""

import copy
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bnc._utils.files import get_cache_directory
from bnc.errors import BncError
from bnc.inputs.dataset import Dataset
from bnc.inputs.images import CHANNEL_COUNTS, LazyImage, find_image, open_image
from bnc.inputs.names import LABEL_NAMES, is_image, make_row_paths


def read_collection(source: object, labelled: bool) -> Dataset | None:
    """List the images in a Python object. One that can be indexed is not copied.

    Args:
        source: One image, a batch, or a sequence or dataset whose items are images, pairs of an
            image and its label, or records that hold those.
        labelled: Whether to read labels, which takes a pass over the items.

    Returns:
        The rows, or None if `source` is not such an object.

    Raises:
        BncError: If `source` is ambiguous, or is a dataset whose items hold no image.
    """
    items: Any = source
    if hasattr(items, "batch_sampler"):
        raise BncError("a DataLoader may shuffle and batch its images: pass its dataset")
    if any(base.__name__ == "IterableDataset" for base in type(items).__mro__):
        return _spool_items(items)
    shape = tuple(getattr(items, "shape", ()))
    if len(shape) == 3 and shape[0] in (3, 4) and min(shape[1:]) > 4 and not hasattr(items, "cpu"):
        raise BncError(f"an array of shape {shape} may be one image or several: pass a list")
    is_single = len(shape) == 3 and not {shape[0], shape[2]}.isdisjoint(CHANNEL_COUNTS)
    if is_single or isinstance(items, bytes | bytearray | memoryview):
        items = [items]
    elif len(shape) == 2 or isinstance(items, Mapping) or not hasattr(items, "__getitem__"):
        return None
    items, indices = _unwrap_dataset(items.to_numpy() if hasattr(items, "to_numpy") else items)
    samples = getattr(items, "samples", ()) if hasattr(items, "loader") else ()
    if samples and all(is_image(str(samples[index][0])) for index in indices):  # An ImageFolder.
        paths = [str(samples[index][0]) for index in indices]
        return Dataset(paths, _name_labels(items, (samples[i][1] for i in indices)), paths)
    if not indices or find_image(items[indices[0]]) is None:
        if indices and not hasattr(items, "__array__") and not isinstance(items, list | tuple):
            raise BncError(f"the items of the {type(source).__name__} hold no image")
        return None
    has_labels = labelled and _find_label(items[indices[0]]) is not None
    labels = _name_labels(items, (_find_label(items[i]) for i in indices)) if has_labels else None
    return Dataset(make_row_paths(len(indices)), labels, [LazyImage(items, i) for i in indices])


def _unwrap_dataset(items: Any) -> tuple[Any, list[int]]:  # noqa: ANN401
    """Return the dataset below any `Subset`, and the selected indices."""
    if hasattr(items, "indices") and hasattr(items, "dataset"):
        inner, indices = _unwrap_dataset(items.dataset)
        return inner, [indices[index] for index in items.indices]
    if type(items).__module__.startswith("torchvision."):
        # The backbone has its own preprocessing, which starts from the original image.
        items = copy.copy(items)
        items.transform = items.target_transform = items.transforms = None
    is_sized = hasattr(items, "__len__") and getattr(items, "shape", None) != ()
    return items, list(range(len(items) if is_sized and not hasattr(items, "tocsr") else 0))


def _find_label(item: object) -> object:
    if isinstance(item, Mapping):
        return next((item[key] for key in LABEL_NAMES if key in item), None)
    return item[1] if isinstance(item, tuple | list) and item[1:] else None


def _name_labels(dataset: object, labels: Iterable[Any]) -> np.ndarray:
    """Replace each class index with the name that the dataset gives it, if any."""
    features = getattr(dataset, "features", None)
    classes = getattr(dataset, "classes", getattr(_find_label(features), "names", ()))
    names = dict(enumerate(classes)) | ({-1: None} if len(classes) else {})
    values = [np.ravel(label).tolist() for label in labels]
    if invalid := [value for value in values if len(value) != 1 or isinstance(value[0], dict)]:
        raise BncError(f"each item must have one label, got {invalid[0]!r:.60}: pass labels as y")
    return np.fromiter((names.get(value, value) for (value,) in values), object)


def _spool_items(items: Iterable[object]) -> Dataset:
    """Copy a stream to a self-deleting file, since images are sampled and read several times."""
    ends, labels = [], []
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=get_cache_directory()) as file:
        for item in items:
            if isinstance(image := LazyImage([item], 0).load(), bytes):
                file.write(image)
            else:
                open_image(image).save(file, "PNG", compress_level=1)
            ends.append(file.tell())
            labels.append(_find_label(item))
        if not ends:
            raise BncError("the data has no rows")
        file.flush()
        contents = [part.data for part in np.split(np.memmap(file, mode="r"), ends[:-1])]
    images = [LazyImage(contents, index) for index in range(len(ends))]
    return Dataset(make_row_paths(len(ends)), _name_labels(items, labels), images)
