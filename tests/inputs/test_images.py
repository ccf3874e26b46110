import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from bnc.inputs.images import UnreadableImageError, count_extra_pages, open_image

RED, BLUE, WHITE = (200, 30, 30), (30, 30, 200), (255, 255, 255)


def make_two_colour_image(size=(64, 32)):
    """Red on the left, blue on the right."""
    image = Image.new("RGB", size, RED)
    image.paste(BLUE, (size[0] // 2, 0, *size))
    return image


def encode_image(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def make_png_with_size(width, height):
    data = bytearray(encode_image(Image.new("1", (1, 1)), "PNG"))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def assert_colour(image, point, colour):
    assert image.mode == "RGB"
    assert image.getpixel(point) == pytest.approx(colour, abs=8)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "HEIF", "AVIF"])
def test_format_is_detected_by_content(tmp_path, format):
    file = tmp_path / "photo.jpg"
    file.write_bytes(encode_image(make_two_colour_image(), format))
    for source in str(file), file.read_bytes():
        image = open_image(source)
        assert_colour(image, (8, 16), RED)
        assert_colour(image, (56, 16), BLUE)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_exif_orientation_is_applied_once(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encode_image(make_two_colour_image(), format, exif=exif.tobytes())
    for source in data, Image.open(io.BytesIO(data)):
        image = open_image(source)
        assert image.size == (32, 64)
        assert_colour(image, (16, 8), RED)


def test_damaged_metadata_is_ignored():
    data = encode_image(make_two_colour_image(), "PNG", exif=b"Exif\0\0not a TIFF header")
    assert_colour(open_image(data), (8, 16), RED)


def test_source_image_is_not_modified():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    original = Image.open(
        io.BytesIO(encode_image(make_two_colour_image((640, 320)), "JPEG", exif=exif))
    )
    open_image(original, min_side=16)
    assert original.size == (640, 320)
    assert original.getexif()[ExifTags.Base.Orientation] == 6


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (Image.new("RGB", (8, 8), RED).convert("CMYK"), "JPEG", RED),
        (Image.new("RGB", (8, 8), RED).quantize(), "PNG", RED),
        (Image.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Image.new("1", (8, 8), 1), "PNG", WHITE),
        (Image.new("I;16", (8, 8), 90 * 257), "PNG", (90, 90, 90)),
        (Image.new("I;16", (8, 8), 90 * 257), "PPM", (90, 90, 90)),
        (Image.new("I;16B", (8, 8), 90 * 257), "TIFF", (90, 90, 90)),
        (Image.new("F", (8, 8), 0.5), "TIFF", (128, 128, 128)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", WHITE),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 128)), "PNG", (127, 127, 127)),
        (Image.new("LA", (8, 8), (0, 0)), "PNG", WHITE),
    ],
    ids=lambda value: getattr(value, "mode", None),
)
def test_every_colour_mode_converts_to_rgb(image, format, colour):
    assert_colour(open_image(encode_image(image, format)), (4, 4), colour)


@pytest.mark.parametrize(
    ("mode", "format", "key"),
    [("P", "GIF", 0), ("P", "PNG", 0), ("I;16", "PNG", 0), ("RGB", "PNG", (0, 0, 0))],
)
def test_transparent_colour_becomes_white(mode, format, key):
    data = encode_image(Image.new(mode, (8, 8)), format, transparency=key)
    assert_colour(open_image(data), (4, 4), WHITE)


def test_jpeg_is_decoded_at_reduced_size_of_at_least_min_side():
    data = encode_image(make_two_colour_image((2000, 1000)), "JPEG")
    assert open_image(data, min_side=224).size == (500, 250)
    assert open_image(data).size == (2000, 1000)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "HEIF", "AVIF"])
def test_truncated_file_is_unreadable(format):
    noise = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)
    data = encode_image(Image.fromarray(noise), format)
    with pytest.raises(UnreadableImageError):
        open_image(data[: len(data) // 2], min_side=16)


@pytest.mark.parametrize("data", [b"", b"<html>Not found</html>", b"%!PS-Adobe-3.0 EPSF-3.0"])
def test_empty_or_non_image_file_is_unreadable(data):
    with pytest.raises(UnreadableImageError, match="not an image"):
        open_image(data)


def test_missing_file_is_unreadable(tmp_path):
    with pytest.raises(UnreadableImageError, match="No such file"):
        open_image(str(tmp_path / "gone.png"))


@pytest.mark.parametrize("pillow_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_image_over_200_megapixels_raises_before_decoding(monkeypatch, pillow_limit):
    data = make_png_with_size(20_000, 10_001)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(UnreadableImageError, match="200 megapixels"):
        open_image(data)


def test_image_just_under_200_megapixels_is_read():
    data = encode_image(Image.new("L", (16_320, 12_240), 90), "JPEG")
    assert_colour(open_image(data, min_side=224), (4, 4), (90, 90, 90))


def test_pillow_limit_and_warning_filters_are_restored():
    program = """
import io, warnings, numpy, pillow_heif
from PIL import Image
before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
from bnc.inputs.images import open_image
Image.new("L", (16_320, 12_240)).save(file := io.BytesIO(), "JPEG")
open_image(file.getvalue(), min_side=224)
assert before == (Image.MAX_IMAGE_PIXELS, warnings.filters)
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "AVIF"])
@pytest.mark.parametrize("limit", [100, 2000, 3000])
def test_image_over_the_pillow_limit_is_read(monkeypatch, format, limit):
    data = encode_image(make_two_colour_image(), format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    assert open_image(data).size == (64, 32)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_memory_error_makes_an_image_unreadable(monkeypatch):
    def raise_memory_error(_):
        raise MemoryError

    data = encode_image(make_two_colour_image(), "PNG")
    monkeypatch.setattr(ImageFile.ImageFile, "load", raise_memory_error)
    with pytest.raises(UnreadableImageError, match="does not fit in memory"):
        open_image(data)


def test_heic_is_not_decoded_from_its_thumbnail():
    data = encode_image(make_two_colour_image((512, 256)), "HEIF", thumbnails=[128])
    assert Image.open(io.BytesIO(data)).info["thumbnails"]
    assert open_image(data, min_side=32).size == (512, 256)


@pytest.mark.parametrize("big_tiff", [False, True])
def test_thumbnails_are_not_counted_as_extra_pages(big_tiff):
    options = {
        "save_all": True,
        "append_images": [make_two_colour_image()] * 2,
        "big_tiff": big_tiff,
    }
    assert count_extra_pages(encode_image(make_two_colour_image(), "TIFF", **options)) == 2
    assert (
        count_extra_pages(
            encode_image(make_two_colour_image(), "TIFF", **options, tiffinfo={254: 1})
        )
        == 0
    )
