"""Decode an image to upright 8-bit RGB, as a viewer displays it."""

import io
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps, TiffImagePlugin, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from bnc.errors import BncError
from bnc.inputs import bit_depth
from bnc.inputs.names import is_image

CHANNEL_COUNTS = (1, 3, 4)
OUT_OF_MEMORY_MESSAGE = "it does not fit in memory"
_MAX_PIXELS = 200_000_000
_TOO_LARGE_MESSAGE = f"it is over the limit of {_MAX_PIXELS // 1_000_000} megapixels"
# Detected by content, not by suffix. Some of Pillow's other formats run external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "HEIF", "JPEG2000")
_STRIP_PIXELS = 4_000_000
_large_image_lock = threading.Lock()

Image.preinit()
pillow_heif.register_heif_opener()


class UnreadableImageError(BncError):
    """An image cannot be decoded. The message is only the cause; the caller adds the path."""


@dataclass(frozen=True, slots=True, eq=False)
class LazyImage:
    """An image inside an array, a dataset or a Parquet file, which is fetched on each use.

    Attributes:
        container: The collection, whose items `find_image` accepts.
        index: The image's index in it.
    """

    container: Any
    index: int

    def __repr__(self) -> str:
        return f"image {self.index}"

    def __reduce__(self) -> tuple[type, tuple[list[object], int]]:
        # A Ray worker receives this image, not the whole container.
        return LazyImage, ([self.load()], 0)

    def load(self) -> str | bytes | Image.Image:
        """Fetch the image.

        Returns:
            Its path, its encoded bytes or its pixels.

        Raises:
            UnreadableImageError: If the item holds no image, or its container cannot read it.
        """
        try:
            image = find_image(self.container[self.index])
        except OSError as error:
            raise UnreadableImageError(" ".join(str(error).split())) from error
        if image is None:
            raise UnreadableImageError("it holds no image")
        return image if isinstance(image, str | bytes | Image.Image) else _convert_array(image)


type ImageItem = str | Image.Image | LazyImage
"""One image of a dataset: a path relative to the working directory, or an image in memory."""


def find_image(item: object) -> str | bytes | Image.Image | np.ndarray | None:
    """Find the image in a value, without decoding it.

    Args:
        item: An image in any form, or a tuple or a record, whose first image is taken. A record's
            file name counts only if it has no pixels.

    Returns:
        The image, or None if there is none.
    """
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    if isinstance(item, str | os.PathLike):
        return str(item) if is_image(str(item)) else None
    if isinstance(item, Mapping | tuple | list):
        values: Sequence[object] = list(item.values()) if isinstance(item, Mapping) else item[:1]
        found = (image for image in map(find_image, values) if image is not None)
        return min(found, key=lambda image: isinstance(image, str), default=None)
    shape = getattr(item, "shape", ())
    if len(shape) in (2, 3) and sum(side > max(CHANNEL_COUNTS) for side in shape) == 2:
        return np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)
    return item if isinstance(item, Image.Image) else None


def open_image(source: ImageItem | bytes, *, min_side: int | None = None) -> Image.Image:
    """Decode an image, applying its orientation and compositing any transparency on white.

    Args:
        source: A path, a file's bytes, or an image, which is not modified.
        min_side: If given, a file may be decoded at a reduced size whose sides both have at least
            this many pixels.

    Returns:
        An RGB image.

    Raises:
        UnreadableImageError: If the image is missing, damaged, too large or out of memory.
    """
    source = source.load() if isinstance(source, LazyImage) else source
    try:
        with suppress(Image.DecompressionBombError, Image.DecompressionBombWarning, MemoryError):
            return _decode_image(source, min_side)
        with _raise_pixel_limit():
            return _decode_image(source, min_side)
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(_TOO_LARGE_MESSAGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("it is empty, damaged or not an image") from error
    except MemoryError:
        raise UnreadableImageError(OUT_OF_MEMORY_MESSAGE) from None
    except Exception as error:  # Decoders raise many types on damaged data.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImageError(" ".join(cause.split())) from error


def count_extra_pages(content: bytes) -> int:
    """Count the pages of a TIFF file that `open_image` does not read.

    Args:
        content: The bytes of any file.

    Returns:
        The number of pages after the first, without thumbnails and masks; 0 for other formats.
    """
    if not content.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return 0
    file, offsets, page_count = io.BytesIO(content), set(), 0
    with suppress(Exception):  # Decoding reports a damaged file.
        tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if 43 in content[2:4] else 8])
        while tags.next and tags.next < len(content) and tags.next not in offsets:
            offsets.add(file.seek(tags.next))
            tags.load(file)
            page_count += len(offsets) > 1 and not tags.get(ExifTags.Base.NewSubfileType, 0) & 0b101
    return page_count


@contextmanager
def _raise_pixel_limit() -> Iterator[None]:
    """Raise Pillow's lower, process-wide limit for one image at a time."""
    with _large_image_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, 2 * _MAX_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _decode_image(source: str | bytes | Image.Image, min_side: int | None) -> Image.Image:
    if isinstance(source, Image.Image):
        _check_size(source)
        file = getattr(source, "fp", None)
        if file and source.tell() == 0 and bit_depth.is_16_bit_colour(source):
            file.seek(0)
            return _decode_image(file.read(), min_side)
        return _convert_to_rgb(_load_upright(source.copy()), getattr(source, "tag_v2", {}))
    with _open_file(source) as image:
        _check_size(image)
        tags = getattr(image, "tag_v2", {})
        if bit_depth.is_16_bit_colour(image):
            with _open_file(source) as low:
                bit_depth.select_byte(image, low=False)
                bit_depth.select_byte(low, low=True)
                reduced = bit_depth.reduce_colour(_load_upright(image), _load_upright(low), tags)
            return _convert_to_rgb(reduced, {})
        if min_side and image.format != "HEIF":  # Its draft is a thumbnail, which may be stale.
            image.draft(None, (min_side, min_side))
        return _convert_to_rgb(_load_upright(image), tags)


def _convert_array(array: np.ndarray) -> Image.Image:
    """Take channels first or last, with floats in [0, 1] or any type in [0, 255]."""
    array = np.moveaxis(array, 0, -1) if len(array) in CHANNEL_COUNTS else array
    array = array[..., 0] if array.shape[2:] == (1,) else array
    low, high = array.min(), array.max()
    if array.dtype.kind == "f" and low < -0.1:  # Resampling may overshoot slightly.
        raise BncError(
            f"an image has the pixel value {low:.3g}: pass images before any normalization, in "
            "[0, 1] or [0, 255]"
        )
    if not (low > -1 and high < 256):
        return Image.fromarray(bit_depth.apply_window(array, {}, None))
    if array.dtype != np.uint8:
        scale = 255.0 if array.dtype.kind in "bf" and high < 1.1 else 1.0
        array = np.rint(array * scale).clip(0, 255).astype(np.uint8)
    return Image.fromarray(array)


def _open_file(source: str | bytes) -> ImageFile:
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS)


def _check_size(image: Image.Image) -> None:
    pixel_count = image.width * image.height
    if not 0 < pixel_count <= _MAX_PIXELS:
        raise UnreadableImageError(_TOO_LARGE_MESSAGE if pixel_count else "it has no pixels")
    # Pillow's AVIF decoder fails at half of its limit, with a generic exception type.
    limit = Image.MAX_IMAGE_PIXELS
    if image.format == "AVIF" and limit is not None and pixel_count > limit // 2:
        raise Image.DecompressionBombError


def _load_upright(image: Image.Image) -> Image.Image:
    image.load()
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:  # Viewers display an image whose metadata is damaged.
        pass
    return image


def _convert_to_rgb(image: Image.Image, tags: bit_depth.TiffTags) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = bit_depth.reduce_grey(image, tags)
    elif image.mode == "CMYK" and "icc_profile" in image.info:
        with suppress(ImageCms.PyCMSError):
            profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    # Composite in strips, because compositing allocates three more copies of its input.
    result, height = Image.new("RGB", image.size), max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, height):
        strip = image.crop((0, top, image.width, min(top + height, image.height))).convert("RGBA")
        result.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip), (0, top))
    return result
