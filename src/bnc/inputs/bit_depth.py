"""Reduce images of more than 8 bits per channel to 8, which Pillow would clip or truncate.

Files rarely declare their window, the values that map to black and white: a 12-bit camera writes
16-bit files, and floats have no range. The window is computed from each image alone, so that its
features do not depend on the other images.
"""

import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile, _Tile

type TiffTags = Mapping[int, Any]
type _Window = tuple[float, float]

_GDAL_NO_DATA_TAG = 42113
_SAMPLE_PIXEL_COUNT = 250_000
_BLOCK_SIZE = 1 << 20
_CHANNELS = ("RGB", "RGBA", "RGBX", "LA", "R")  # The last is the first plane of a planar file.
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

_UNSIGNED_WINDOWS = [(0, 2**bits - 1) for bits in (8, 10, 12, 14, 16, 32)]
_SIGNED_WINDOWS = [(-(2**bits), 2**bits - 1) for bits in (7, 9, 11, 13, 15, 31)]
_INTEGER_WINDOWS = [*_UNSIGNED_WINDOWS, (-1024, 3071), *_SIGNED_WINDOWS]  # With CT's Hounsfield.
_FLOAT_WINDOWS = [(0, 1), (-1, 1), *_INTEGER_WINDOWS]
_OUTLIER_FRACTION = 0.001
_OVERSHOOT = 0.05  # Resampling and dark-frame subtraction leave values slightly out of range.
_MIN_LEVEL_COUNT = 16


def is_16_bit_colour(image: Image.Image) -> bool:
    """Check for a colour file of 16 bits per channel.

    Args:
        image: An image that is not loaded yet; loading discards the bit depth.

    Returns:
        True if it must be decoded with `select_byte` and `reduce_colour`.
    """
    if not getattr(image, "tile", None) or image.mode not in ("RGB", "RGBA"):
        return False
    channels, _, depth = _get_raw_mode(image.tile[0]).partition(";")  # type: ignore[attr-defined]
    return channels in _CHANNELS and depth in ("16B", "16L", "16N")


def select_byte(image: ImageFile, *, low: bool) -> None:
    """Configure which byte of each 16-bit value Pillow loads; it keeps only one.

    Args:
        image: A 16-bit colour image that is not loaded yet. It is modified in place.
        low: Whether to load the low byte instead of the high byte.
    """
    image.info["is_grey"] = _get_raw_mode(image.tile[0]) == "LA;16B"
    for index, tile in enumerate(image.tile):
        mode = _get_raw_mode(tile)
        if low:
            # Read as four channels, grey with alpha has the grey's low byte in the second.
            mode = "RGBA" if mode == "LA;16B" else mode[:-1] + _OPPOSITE_BYTE_ORDER[mode[-1]]
        if tile.codec_name == "ppm":
            image.tile[index] = tile._replace(codec_name="raw", args=mode)
        else:
            args = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
            image.tile[index] = tile._replace(args=args)


def reduce_grey(image: Image.Image, tags: TiffTags) -> Image.Image:
    """Convert an integer or float greyscale image to 8 bits.

    Args:
        image: An image whose mode starts with `I` or `F`.
        tags: Its TIFF tags; empty for other formats.

    Returns:
        An image of mode `L`, with transparent pixels white.
    """
    values = np.asarray(image)
    if image.mode == "I" and tags and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,):
        values = values.view(np.uint32)  # Pillow loads these as signed.
    grey = apply_window(values, tags, image.info.get("transparency"))
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # White is zero.
        np.invert(grey, out=grey)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def reduce_colour(high: Image.Image, low: Image.Image, tags: TiffTags) -> Image.Image:
    """Convert 16-bit colour to 8 bits, with one window for all channels to keep their balance.

    Args:
        high: The high byte of each value, loaded after `select_byte`.
        low: The low byte of each value.
        tags: The TIFF tags; empty for other formats.

    Returns:
        An RGB or RGBA image.

    Raises:
        ValueError: If the image needs a low byte that Pillow cannot decode.
    """
    values = np.asarray(high)[..., :3].astype(np.uint16)
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2
    if is_planar and high.info["compression"] != "raw":  # Pillow decoded the high byte twice.
        if 0 < values.max() < 16:
            raise ValueError("it has 12 bits or fewer in compressed planes; save it interleaved")
        return high
    values <<= 8
    values |= np.asarray(low)[..., slice(1, 2) if low.info["is_grey"] else slice(3)]
    colours = apply_window(values, tags, None)
    if "transparency" in high.info:
        colours[(values == high.info["transparency"]).all(axis=2)] = 255
    image = Image.fromarray(colours)
    if high.mode == "RGBA":
        alpha = high.getchannel("A")
        if alpha.getextrema() not in ((3, 3), (15, 15), (63, 63)):  # Opaque in 10, 12 or 14 bits.
            image.putalpha(alpha)
    return image


def _get_raw_mode(tile: _Tile) -> str:
    if tile.codec_name == "ppm" and tile.args == ("RGB", 65535):
        return "RGB;16B"
    mode = tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args
    return mode if isinstance(mode, str) else ""


def apply_window(values: np.ndarray, tags: TiffTags, no_data: float | None) -> np.ndarray:
    """Map values of any depth to 8 bits.

    Args:
        values: Shape `(height, width)` or `(height, width, channel_count)`.
        tags: The TIFF tags; empty for other formats.
        no_data: A value that does not affect the window.

    Returns:
        uint8 of the same shape.
    """
    with suppress(KeyError, ValueError):
        no_data = float(tags[_GDAL_NO_DATA_TAG])
    stride = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / _SAMPLE_PIXEL_COUNT))
    sample = values[::stride, ::stride]
    sample = sample[np.isfinite(sample) & (sample != no_data)]
    is_12_bit = tags.get(ExifTags.Base.BitsPerSample) == (12,)
    black, white = (0.0, 4095.0) if is_12_bit or not len(sample) else _select_window(sample)
    flat, result = values.reshape(-1), np.empty(values.size, np.uint8)
    for start in range(0, len(flat), _BLOCK_SIZE):  # A float copy of a large image may not fit.
        block = slice(start, start + _BLOCK_SIZE)
        scaled = (flat[block].astype(np.float64) - black) * (255 / (white - black))
        result[block] = np.rint(np.nan_to_num(scaled.clip(0, 255)))
    return result.reshape(values.shape)


def _select_window(values: np.ndarray) -> _Window:
    """Return a standard window if one fits these finite values, else their own range."""
    levels = _find_levels(values)
    low, high = float(levels[0]), float(levels[-1])
    standard = _FLOAT_WINDOWS if values.dtype.kind == "f" else _INTEGER_WINDOWS
    windows = sorted((x for x in standard if _is_within(x, low, high)), key=lambda x: x[1] - x[0])
    if saturated := [(black, white) for black, white in windows if white == high and black <= low]:
        return saturated[0]
    if width := _estimate_8_bit_width(levels):
        if matching := [x for x in windows if abs((x[1] - x[0]) / width - 1) < 0.02]:
            return matching[0]
        if len(levels) >= _MIN_LEVEL_COUNT:
            black = 0 if _is_within((0, width), low, high) else (low + high - width) / 2
            return black, black + width
    if windows:
        black, white = windows[0]
        is_dark = low - black <= (high - low) / 2 and high - black >= (white - black) / 5
        if low == high or is_dark or high - low >= 0.4 * (white - black):
            return black, white
    return (low, high) if low < high else (0, high) if high > 0 else (low, 0)


def _find_levels(values: np.ndarray) -> np.ndarray:
    """Return the sorted distinct values, without outliers or a no-data value at either end."""
    ordered = np.sort(values, axis=None)
    outlier_count = int(np.ceil(len(ordered) * _OUTLIER_FRACTION)) if len(ordered) >= 64 else 0
    levels = np.unique(ordered[outlier_count : len(ordered) - outlier_count]).astype(np.float64)
    if levels[0] == levels[-1]:  # The outliers are the only content.
        levels = np.unique(ordered).astype(np.float64)
    if len(levels) < _MIN_LEVEL_COUNT:
        return levels
    # No-data may cover any area, but it is a single value that is far from the others.
    span = levels[-2] - levels[1]
    start = int(levels[1] - levels[0] >= span)
    return levels[start : len(levels) - int(levels[-1] - levels[-2] >= span)]


def _estimate_8_bit_width(levels: np.ndarray) -> float | None:
    """Return the width of 255 steps, if the levels are evenly spaced and fit in it.

    This distinguishes a dark image scaled up from 8 bits from a bright one of fewer bits.
    """
    gaps = np.diff(levels)
    if not len(gaps) or gaps.min() < 0.7 * np.median(gaps):
        return None
    width = 255 * float(gaps[gaps < 1.5 * gaps.min()].mean())
    return width if levels[-1] - levels[0] <= width * (1 + _OVERSHOOT) else None


def _is_within(window: _Window, low: float, high: float) -> bool:
    margin = _OVERSHOOT * min(window[1] - window[0], high - low)
    return window[0] - margin <= low and high <= window[1] + margin
