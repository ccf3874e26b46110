"""The resize, crop and normalization of a network's input, and how to read them from a config."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from bnc.errors import BncError

BLANK_IMAGE = Image.new("RGB", (256, 256))
LUMA = (0.299, 0.587, 0.114)
"""Pillow's weights for converting RGB to greyscale."""
_MAX_IMAGE_SIZE = 4096


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, divide by 255, then subtract `mean` and divide by `std`.

    Attributes:
        resize: Width and height in pixels. With `keep_aspect`, the minimum of each.
        keep_aspect: Whether resizing preserves the aspect ratio.
        crop: Width and height in pixels.
        interpolation: The name of a Pillow filter, such as "bicubic".
        mean: One value per channel: one for a greyscale network, and otherwise three.
        std: One value per channel.
        floor_offset: Round the crop's offset down, as transformers does. timm rounds to nearest.
    """

    resize: tuple[int, int]
    keep_aspect: bool
    crop: tuple[int, int]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    floor_offset: bool = False

    def apply(self, image: Image.Image) -> np.ndarray:
        """Resize and crop. Scaling and normalization are part of the network.

        Args:
            image: An RGB image.

        Returns:
            Shape `(crop height, crop width, 3)`, in uint8.
        """
        width, height = self.resize
        if self.keep_aspect:
            width = max(self.resize[0], self.resize[1] * image.width // image.height)
            height = max(self.resize[1], self.resize[0] * image.height // image.width)
        to_integer = math.floor if self.floor_offset else round
        left, top = to_integer((width - self.crop[0]) / 2), to_integer((height - self.crop[1]) / 2)
        # Resizing only the cropped region is faster, and bounds memory for extreme aspect ratios.
        x, y = max(left, 0), max(top, 0)
        size = min(self.crop[0], width), min(self.crop[1], height)
        box = (
            x * image.width / width,
            y * image.height / height,
            (x + size[0]) * image.width / width,
            (y + size[1]) * image.height / height,
        )
        image = image.resize(size, Image.Resampling[self.interpolation.upper()], box)
        left, top = left - x, top - y  # Negative if the crop is the larger, which pads with black.
        return np.asarray(image.crop((left, top, left + self.crop[0], top + self.crop[1])))

    def describe(self) -> str:
        """Put the steps in words.

        Returns:
            One line, such as "resize to 96×96 (bilinear); mean 0.5; std 0.5".
        """
        resize, crop = ("×".join(map(str, size)) for size in (self.resize, self.crop))
        if self.keep_aspect:
            is_square = self.resize[0] == self.resize[1]
            resize = f"the shorter side to {self.resize[0]}" if is_square else f"to cover {resize}"
        steps = [f"resize {resize if self.keep_aspect else f'to {resize}'} ({self.interpolation})"]
        if self.keep_aspect or self.crop != self.resize:
            steps.append(f"crop the centre {crop}")
        if len(self.mean) == 1:
            steps.append("greyscale")
        for name, values in ("mean", self.mean), ("std", self.std):
            distinct = values[:1] if len(set(values)) == 1 else values
            steps.append(f"{name} {','.join(f'{value:.4g}' for value in distinct)}")
        return "; ".join(steps)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Deserialize from JSON.

        Args:
            fields: The attributes, with lists in place of tuples.

        Returns:
            The preprocessing.
        """
        values: dict[str, Any] = {k: tuple(v) if type(v) is list else v for k, v in fields.items()}
        return cls(**values)


@dataclass(frozen=True)
class PreprocessingOptions:
    """The parts of a classifier's preprocessing that its user specifies. None leaves one as it is.

    Attributes:
        image_size: Resize to a square of this side or, with `crop_size`, resize the shorter side.
        crop_size: The side of the centre crop.
        mean: One value, or one per channel, for pixels in [0, 1].
        std: Likewise.
        interpolation: The name of a Pillow filter.
    """

    image_size: int | None = None
    crop_size: int | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    interpolation: str | None = None

    def __post_init__(self) -> None:
        for name, size in ("image_size", self.image_size), ("crop_size", self.crop_size):
            if size is not None and size not in range(1, _MAX_IMAGE_SIZE + 1):
                raise BncError(f"{name} must be an integer from 1 to {_MAX_IMAGE_SIZE}, got {size}")
        filters = [member.name.lower() for member in Image.Resampling]
        if self.interpolation not in (None, *filters):
            raise BncError(
                f"interpolation must be one of {', '.join(filters)}, got {self.interpolation!r}"
            )

    def __bool__(self) -> bool:
        return any(value is not None for value in astuple(self))

    def resolve(
        self,
        name: str,
        recorded: Preprocessing | None = None,
        channel_count: int = 3,
        fixed_size: tuple[int, int] | None = None,
    ) -> Preprocessing:
        """Override what a classifier records, and require what it does not.

        Args:
            name: The classifier's name, for messages.
            recorded: Its own preprocessing, if it has any.
            channel_count: The number of its input channels, if `recorded` is None.
            fixed_size: The only width and height that it accepts, if that is known.

        Returns:
            The preprocessing. Resizing is bilinear by default, as in torchvision.

        Raises:
            BncError: If a required option is missing, or a value does not fit the network.
        """
        if recorded is None:
            size = self.image_size or (None if self.crop_size else fixed_size)
            required = {"--image-size": size, "--mean": self.mean, "--std": self.std}
            if missing := [option for option, value in required.items() if value is None]:
                raise BncError(
                    f"{name} does not record its preprocessing: give {', '.join(missing)} as in "
                    "training (ImageNet's are --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225; "
                    "pixels in [0, 1] are --mean 0 --std 1, and in [0, 255] --mean 0 --std 1/255)"
                )
            size, zeros = fixed_size or (0, 0), (0.0,) * channel_count
            recorded = Preprocessing(size, False, size, "bilinear", zeros, zeros)
        result = replace(
            recorded,
            interpolation=self.interpolation or recorded.interpolation,
            mean=_parse_channels("mean", self.mean, recorded.mean),
            std=_parse_channels("std", self.std, recorded.std),
        )
        if self.image_size:
            size, has_crop = (int(self.image_size),) * 2, bool(self.crop_size)
            result = replace(result, resize=size, crop=size, keep_aspect=has_crop)
        if self.crop_size:
            if self.crop_size > min(result.resize):
                raise BncError(
                    f"crop_size {self.crop_size} exceeds image_size {min(result.resize)}"
                )
            result = replace(result, crop=(int(self.crop_size),) * 2)
        if min(result.std) <= 0:
            raise BncError(f"std must be positive, got {self.std}")
        if self.mean is not None and max(result.mean) > 1:
            raise BncError(
                f"mean is for pixels in [0, 1], got {self.mean}: divide it and std by 255"
            )
        if fixed_size not in (None, result.crop):
            expected, actual = ("×".join(map(str, x or ())) for x in (fixed_size, result.crop))
            raise BncError(f"{name} takes {expected} pixels, but the options give {actual}")
        return result


def read_timm_preprocessing(config: dict[str, Any]) -> Preprocessing:
    """Read the evaluation transform of a timm model.

    Args:
        config: Its parsed `config.json`.

    Returns:
        The equivalent preprocessing.

    Raises:
        ValueError: If the crop mode or the number of channels is not supported.
    """
    from timm.data import resolve_data_config

    data = resolve_data_config(pretrained_cfg=config.get("pretrained_cfg", config))
    if data["crop_mode"] not in ("center", "squash"):
        raise ValueError(f"crop_mode must be center or squash, got {data['crop_mode']}")
    channel_count, height, width = data["input_size"]
    arguments = config.get("model_args") or {}
    channel_count = arguments.get("in_chans") or channel_count
    is_fixed = not arguments.get("dynamic_img_size") and arguments.get("strict_img_size", True)
    if is_fixed and arguments.get("img_size"):  # Older exports kept the pretrained `input_size`.
        height, width = np.broadcast_to(arguments["img_size"], 2).tolist()
    if channel_count not in (1, 3):
        raise ValueError(f"the number of input channels must be 1 or 3, got {channel_count}")
    return Preprocessing(
        resize=(math.floor(width / data["crop_pct"]), math.floor(height / data["crop_pct"])),
        keep_aspect=data["crop_mode"] == "center",
        crop=(width, height),
        interpolation=data["interpolation"],
        mean=_broadcast_channels(data["mean"], channel_count),
        std=_broadcast_channels(data["std"], channel_count),
    )


def read_transformers_preprocessing(directory: Path) -> Preprocessing:
    """Read the image processor of a transformers model, and verify the result against it.

    Args:
        directory: Contains the processor's config.

    Returns:
        The equivalent preprocessing.

    Raises:
        ValueError: If the processor has further steps, such as swapping channels.
    """
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
    preprocessing = _parse_processor_settings(processor.to_dict())

    def run_processor(image: Image.Image) -> np.ndarray:
        return processor(image, return_tensors="np").pixel_values[0].transpose(1, 2, 0)

    # Processors rescale, offset and normalize in many ways, which all amount to one affine map.
    black, white = (run_processor(Image.new("RGB", (64, 64), x)) for x in ("black", "white"))
    centre = len(black) // 2, black.shape[1] // 2
    std = 1 / (white[centre] - black[centre]).astype(float)
    mean = -black[centre] * std
    if not np.allclose([mean, std], [preprocessing.mean, preprocessing.std], rtol=1e-3):
        mean_values, std_values = (tuple(float(f"{x:.6g}") + 0 for x in row) for row in (mean, std))
        preprocessing = replace(preprocessing, mean=mean_values, std=std_values)
    gradient = Image.linear_gradient("L")
    channels = gradient, gradient.rotate(90), gradient.point(lambda _: 200)
    image = Image.merge("RGB", channels).resize((384, 256))
    actual = preprocessing.apply(image) / 255
    expected = run_processor(image) * preprocessing.std + preprocessing.mean
    if expected.shape != actual.shape or abs(expected - actual).mean() > 0.01:
        raise ValueError(f"{type(processor).__name__} does more than resize, crop and normalize")
    return preprocessing


def build_timm_settings(preprocessing: Preprocessing) -> dict[str, object]:
    """Invert `read_timm_preprocessing`.

    Args:
        preprocessing: Resizes to the aspect ratio of its crop.

    Returns:
        Entries for a `pretrained_cfg`.
    """
    resize, crop = preprocessing.resize[0], preprocessing.crop[0]
    return {
        "input_size": [len(preprocessing.mean), *preprocessing.crop[::-1]],
        "test_input_size": None,
        "crop_pct": 1.0 if resize == crop else crop / (resize + 0.5),  # timm rounds down.
        "test_crop_pct": None,
        "crop_mode": "center" if preprocessing.keep_aspect else "squash",
        "interpolation": preprocessing.interpolation,
        "mean": preprocessing.mean,
        "std": preprocessing.std,
    }


def build_processor_settings(preprocessing: Preprocessing) -> dict[str, object]:
    """Invert `read_transformers_preprocessing`, with a processor that has no further steps.

    Args:
        preprocessing: For RGB images.

    Returns:
        The content of a `preprocessor_config.json`.
    """
    size, crop = ({"width": x, "height": y} for x, y in (preprocessing.resize, preprocessing.crop))
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": size["width"]} if preprocessing.keep_aspect else size,
        "crop_size": crop,
        "resample": Image.Resampling[preprocessing.interpolation.upper()].value,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }


def _parse_channels(
    name: str, values: float | Sequence[float] | None, default: tuple[float, ...]
) -> tuple[float, ...]:
    """Return one value for each channel of `default`."""
    if values is None:
        return default
    try:
        numbers = np.array(values, float).ravel().tolist()
    except TypeError, ValueError:
        numbers = []
    if len(numbers) in (1, 3) and len(set(numbers)) == 1:
        numbers = numbers[:1] * len(default)
    if len(numbers) != len(default) or not np.isfinite(numbers).all():
        expected = "1 or 3 numbers" if len(default) == 3 else "1 number, for a greyscale network"
        raise BncError(f"{name} must be {expected}, got {values}")
    return tuple(numbers)


def _broadcast_channels(values: Sequence[float], channel_count: int) -> tuple[float, ...]:
    """If the length does not match, give every channel the mean, as timm's loader does."""
    if len(values) == channel_count:
        return tuple(values)
    return (sum(values) / len(values),) * channel_count


def _parse_processor_settings(settings: dict[str, Any]) -> Preprocessing:
    crop = resize = _parse_size(settings["size"])
    keep_aspect = bool(settings["size"].get("shortest_edge"))
    # In ConvNeXt's processor, `size` is the crop, and sizes from 384 ignore the aspect ratio.
    if settings.get("crop_pct"):
        keep_aspect = crop[0] < 384
        resize = (int(crop[0] / settings["crop_pct"]),) * 2 if keep_aspect else crop
    elif settings.get("do_center_crop"):
        crop = _parse_size(settings["crop_size"])
    if keep_aspect and settings.get("image_processor_type", "").startswith("Levit"):
        resize = (int(256 / 224 * resize[0]),) * 2
    normalizes = settings.get("do_normalize")
    return Preprocessing(
        resize=resize,
        keep_aspect=keep_aspect,
        crop=crop,
        interpolation=Image.Resampling(settings["resample"]).name.lower(),
        mean=_repeat_scalar(settings["image_mean"]) if normalizes else (0.0,) * 3,
        std=_repeat_scalar(settings["image_std"]) if normalizes else (1.0,) * 3,
        floor_offset=keep_aspect or crop != resize,
    )


def _repeat_scalar(values: float | Sequence[float]) -> tuple[float, ...]:
    return tuple(np.broadcast_to(values, 3).tolist())


def _parse_size(size: dict[str, int]) -> tuple[int, int]:
    side = size.get("shortest_edge")
    return (side, side) if side else (size["width"], size["height"])
