import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from bnc.inputs.images import open_image

RANDOM = np.random.default_rng(0)
COLOURS = RANDOM.integers(256, size=(48, 48, 3))
GREY = COLOURS[..., 0]
NOISE = RANDOM.uniform(-0.45, 0.45, GREY.shape)  # Detail between the 8-bit levels.


def encode_tiff(values, photometric=None, *, deflate=False, planar=False, order="<"):
    """Pillow writes neither 16-bit colour nor signed 16-bit files."""
    channels = values.shape[2] if values.ndim == 3 else 1
    stored = values.astype(values.dtype.newbyteorder(order))
    strips = [part.tobytes() for part in (np.moveaxis(stored, 2, 0) if planar else [stored])]
    strips = [zlib.compress(strip) for strip in strips] if deflate else strips
    sizes = [len(strip) for strip in strips]
    tags = {
        256: [values.shape[1]],
        257: [values.shape[0]],
        258: [8 * values.itemsize] * channels,
        259: [8 if deflate else 1],
        262: [(1 if channels == 1 else 2) if photometric is None else photometric],
        273: np.cumsum([8, *sizes[:-1]]).tolist(),
        277: [channels],
        279: sizes,
        284: [2 if planar else 1],
        339: ["uif".index(values.dtype.kind) + 1] * channels,
    }
    body, entries = b"".join(strips), b""
    for tag, numbers in tags.items():
        packed = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(packed) > 4:
            body, packed = body + packed, struct.pack(order + "I", 8 + len(body))
        entries += struct.pack(order + "HHI4s", tag, 3, len(numbers), packed)
    header = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(body))
    return header + body + struct.pack(order + "H", len(tags)) + entries + bytes(4)


def encode_png(values):
    def encode_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    colour_type = {2: 4, 3: 2, 4: 6}[values.shape[2]]
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (
        encode_chunk(b"IHDR", header) + encode_chunk(b"IDAT", rows) + encode_chunk(b"IEND", b"")
    )
    return b"\x89PNG\r\n\x1a\n" + chunks


def scale_values(expected, black, white, dtype):
    values = black + np.clip(expected, 0, 255) * ((white - black) / 255)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def assert_decodes_to(data, expected, where=...):
    for source in data, Image.open(io.BytesIO(data)):
        difference = np.asarray(open_image(source)) - np.atleast_3d(expected)
        assert np.abs(difference[where]).max() <= 2


RANGES = [
    *((0, 2**bits - 1, "u2") for bits in (10, 12, 14, 16)),
    (30_000, 31_000, "u2"),
    (1000, 2020, "u2"),
    (-32_768, 32_767, "i2"),
    (-1024, 3071, "i2"),
    (0, 2**32 - 1, "u4"),
    (0, 1, "f4"),
    (-1, 1, "f4"),
    (0, 255, "f4"),
    (0, 1e-3, "f4"),
    (290, 310, "f4"),
]


@pytest.mark.parametrize("noise", [0, NOISE], ids=["scale_values up", "native"])
@pytest.mark.parametrize("stored", RANGES, ids=str)
def test_every_value_range_decodes_to_the_same_image(stored, noise):
    assert_decodes_to(encode_tiff(scale_values(GREY + noise, *stored)), GREY)


@pytest.mark.parametrize("expected", [GREY // 32, GREY // 5, 100 + GREY // 8, 200 + GREY // 5])
@pytest.mark.parametrize("stored", [(0, 4095, "u2"), (0, 65_535, "u2"), (0, 1, "f4")], ids=str)
def test_low_contrast_image_is_not_stretched(stored, expected):
    assert_decodes_to(encode_tiff(scale_values(expected, *stored)), expected)


@pytest.mark.parametrize("stored", [(0, 4095, "u2"), (0, 65_535, "u2"), (0, 1, "f4")], ids=str)
def test_dark_image_from_a_high_bit_depth_sensor_stays_dark(stored):
    assert_decodes_to(encode_tiff(scale_values(GREY // 3 + NOISE, *stored)), GREY // 3)


@pytest.mark.parametrize("area", [1, 1500])
@pytest.mark.parametrize(
    ("white", "dtype", "outlier"),
    [(1, "f4", outlier) for outlier in (1.01, 1e6, -1, -9999, -3.4e38, np.nan, np.inf)]
    + [(4095, "u2", 65_535), (4095, "i2", -32_768)],
)
def test_outliers_and_no_data_do_not_affect_other_pixels(white, dtype, outlier, area):
    values = scale_values(GREY + NOISE, 0, white, dtype)
    is_outlier = np.arange(GREY.size).reshape(GREY.shape) < area
    values[is_outlier] = outlier
    assert_decodes_to(encode_tiff(values), GREY, ~is_outlier)


@pytest.mark.parametrize("stored", [(65_535, 0, "u2"), (4095, 0, "u2"), (1, 0, "f4")], ids=str)
def test_white_is_zero_tiff_is_inverted(stored):
    assert_decodes_to(encode_tiff(scale_values(GREY, *stored), photometric=0), GREY)


def test_mask_and_gradient_reach_white():
    for expected in 255 * (GREY > 99), np.tile(np.linspace(0, 255, 64), (64, 1)):
        assert_decodes_to(encode_tiff(scale_values(expected, 0, 4095, "u2")), expected)


@pytest.mark.parametrize("white", [1023, 4095, 65_535])
def test_16_bit_colour_keeps_its_low_byte_and_balance(white):
    expected = COLOURS // [1, 2, 5]
    values, opaque = scale_values(expected, 0, white, "u2"), np.full((48, 48, 1), 65_535, "u2")
    for data in (
        encode_png(values),
        encode_png(np.dstack([values, opaque])),
        b"P6 48 48 65535\n" + values.astype(">u2").tobytes(),
        encode_tiff(values),
        encode_tiff(values, planar=True),
        encode_tiff(values, order=">"),
        encode_tiff(values, deflate=True),
        encode_tiff(values, deflate=True, order=">"),
    ):
        assert_decodes_to(data, expected)
    assert_decodes_to(encode_png(np.dstack([values[..., 0], opaque])), GREY)


def test_compressed_planar_12_bit_colour_raises():
    assert_decodes_to(
        encode_tiff(scale_values(COLOURS, 0, 65_535, "u2"), deflate=True, planar=True), COLOURS
    )
    with pytest.raises(ValueError, match="save it interleaved"):
        open_image(encode_tiff(scale_values(COLOURS, 0, 4095, "u2"), deflate=True, planar=True))
