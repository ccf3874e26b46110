"""Generate the inputs of the timings. No two images have the same bytes, so none is a cache hit."""

import importlib
import io
import math
import pkgutil
import secrets
from pathlib import Path

import numpy as np
from PIL import Image

_SCENE_COUNT = 16
_LAZY_IMPORTS = (
    *("matplotlib.backends.backend_agg", "matplotlib.figure", "pyarrow.parquet", "sentencepiece"),
    *("sklearn.datasets", "sklearn.linear_model", "sklearn.manifold", "tqdm", "typer.main"),
    *("huggingface_hub.file_download", "huggingface_hub._snapshot_download"),
    "transformers.models.auto.image_processing_auto",
    "transformers.models.auto.tokenization_auto",
    *(f"transformers.models.{x}.modeling_{x}" for x in ("dinov2", "resnet", "siglip", "vit")),
    "benchmarks.networks",
)


def compile_bytecode() -> None:
    """Import every module that a timed process may import, so that none pays to compile it."""
    for package in map(importlib.import_module, ("bnc", "benchmarks.speed")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module.name.endswith(("__main__", "distributed")):  # The second needs Ray.
                importlib.import_module(module.name)
    for name in _LAZY_IMPORTS:
        importlib.import_module(name)


def write_photographs(directory: str, count: int, size: list[int], office31: str | None) -> None:
    """Write four classes of JPEGs: a uniform sample of `office31`, or else generated at `size`."""
    if office31:
        files = sorted(Path(office31).rglob("*.jpg"))
        originals = [files[index * len(files) // count].read_bytes() for index in range(count)]
    else:
        originals = [_generate_jpeg(size, seed) for seed in range(min(count, _SCENE_COUNT))]
    for index in range(count):
        file = Path(directory, f"class{index % 4}", f"{index}.jpg")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(originals[index % len(originals)] + secrets.token_bytes(8))


def write_digits(directory: str, count: int, is_shifted: bool, seed: int) -> None:
    """Write rotated, noisy handwritten digits. Shifted ones have less contrast and more noise."""
    from sklearn.datasets import load_digits

    digits, rng = load_digits(), np.random.default_rng(seed)
    contrast, noise = (10, 8) if is_shifted else (15, 4)
    for index, row in enumerate(rng.integers(len(digits.target), size=count)):
        image = Image.fromarray((digits.images[row] * contrast).astype(np.uint8)).resize((32, 32))
        pixels = rng.normal(image.rotate(rng.uniform(-10, 10)), noise).clip(0, 255)
        file = Path(directory, str(digits.target[row]), f"{index}.jpg")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(file)


def write_features(file: str, row_count: int, feature_count: int, is_shifted: bool) -> None:
    """Write generated features of 31 classes. Row `i` has the class `i % 31`."""
    features, labels = generate_features(row_count, feature_count, 31, is_shifted)
    np.savez(file, X=features, y=labels)


def generate_features(
    row_count: int, feature_count: int, class_count: int, is_shifted: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Sample overlapping Gaussian classes. The shift has a shared and a per-class component."""
    rng = np.random.default_rng(0)
    scale = (5 * math.log(class_count) / feature_count) ** 0.5  # Keeps the overlap constant.
    means, offsets = rng.standard_normal((2, class_count, feature_count), np.float32) * scale
    if is_shifted:
        means += offsets[0] + offsets / 2
    rng = np.random.default_rng(1 + is_shifted)
    features = rng.standard_normal((row_count, feature_count), np.float32)
    for index, mean in enumerate(means):
        features[index::class_count] += mean
    return features, np.arange(row_count) % class_count


def _generate_jpeg(size: list[int], seed: int) -> bytes:
    """Add sensor noise to a real photograph, since noise is what makes a camera's JPEGs large."""
    from sklearn.datasets import load_sample_images

    scene = Image.fromarray(load_sample_images().images[seed % 2]).resize(size).rotate(seed * 5)
    noise = np.random.default_rng(seed).integers(-6, 7, (size[1], size[0], 1), np.int16)
    file = io.BytesIO()
    Image.fromarray((scene + noise).clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)
    return file.getvalue()
