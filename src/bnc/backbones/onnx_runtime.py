"""Convert a backbone to ONNX on first use, cache the graph, and run it on the CPU.

`onnx`, `onnxruntime` and torch are imported only where they are needed: a run whose features are
all cached loads none of them, and a run whose graph is cached loads only `onnxruntime`.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from bnc._utils.arrays import normalize_rows
from bnc._utils.files import atomic_write, get_backbone_directory, wrap_write_errors
from bnc._utils.logging import logger, summarize_error
from bnc._utils.runtime import MODEL_LIBRARIES, count_available_cores, require_torch
from bnc.backbones.onnx_session import create_session, get_runtime_errors
from bnc.backbones.preprocessing import BLANK_IMAGE, Preprocessing
from bnc.backbones.spec import Backbone, ConversionError, find_catalogue_entry
from bnc.backbones.weights import get_weights_directory, get_weights_file
from bnc.errors import BncError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

TEXT_VARIANT = "text"
"""The variant that is a backbone's text tower. The other variants are named by their precision."""

# Increment this with any change to decoding or conversion that alters features.
_CACHE_VERSION = 2
# The same for int8 graphs alone, except the catalogue's transformers, which are not traced.
_QUANTIZER_VERSION = 1
# An int8 graph is accepted if its centred features have these cosines with fp32's.
_MIN_MEAN_COSINE, _MIN_COSINE = 0.985, 0.9
_CHUNK_BYTES = 1 << 20


def prepare_graph(backbone: Backbone, variant: str) -> Path:
    """Convert a backbone, unless an intact graph is in the cache.

    Args:
        backbone: A backbone that is not a module.
        variant: "int8", "fp32" or `TEXT_VARIANT`.

    Returns:
        An ONNX file from `pixels`, of shape `(1, height, width, 3)`, or from `tokens`, to
        `features`, of shape `(1, feature_count)`.

    Raises:
        ConversionError: If the network cannot be represented in ONNX.
    """
    path = _get_graph_path(backbone, variant)
    if _is_intact(path):
        return path
    check_dependencies(backbone, variant)
    from filelock import FileLock

    # Conversion takes a gigabyte, so one process does it. The lock is released if that one dies.
    with ExitStack() as stack:
        with wrap_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if not _is_intact(path):
            _write_graph(backbone, variant, path)
    return path


def check_dependencies(backbone: Backbone, variant: str) -> None:
    """Fail early if a graph is not cached and building it needs libraries that are missing.

    Args:
        backbone: A backbone that is not a module.
        variant: "int8", "fp32" or `TEXT_VARIANT`.

    Raises:
        BncError: If the extra `torch` is needed and not installed.
    """
    if backbone.source == "onnx" or _is_intact(_get_graph_path(backbone, variant)):
        return
    if _needs_tracing(backbone):
        require_torch(f"the backbone {backbone.name}", *MODEL_LIBRARIES)
    elif variant == "fp32":
        require_torch("the precision fp32", *MODEL_LIBRARIES)


def get_cache_key(backbone: Backbone, variant: str) -> str:
    """Name a variant's graph and features in the cache.

    Args:
        backbone: Any backbone.
        variant: `TEXT_VARIANT`, or a precision with the device type appended for a GPU.

    Returns:
        A key that changes whenever the features do.
    """
    suffix = f".{_QUANTIZER_VERSION}" if variant == "int8" and _needs_tracing(backbone) else ""
    if backbone.views and variant != TEXT_VARIANT:
        layout = json.dumps(backbone.to_dict()["views"], sort_keys=True)
        suffix += f"-views-{zlib.crc32(layout.encode()):08x}"
    return f"{backbone.key}-{variant}-v{_CACHE_VERSION}{suffix}"


@lru_cache(maxsize=3)
def load_session(path: Path, thread_count: int) -> InferenceSession:
    """Load a prepared graph. Several threads may run the session at once, sharing its weights.

    Args:
        path: The result of `prepare_graph`.
        thread_count: The number of threads that one run uses.

    Returns:
        The session.

    Raises:
        BncError: If ONNX Runtime rejects the file.
    """
    try:
        return create_session(path, thread_count)
    except get_runtime_errors() as error:
        reason = summarize_error(error)
        raise BncError(f"cannot load {path}; delete it to have it rebuilt ({reason})") from error


def compute_features(session: InferenceSession, pixels: np.ndarray) -> np.ndarray:
    """Embed one image.

    Args:
        session: The session of an image graph.
        pixels: Shape `(height, width, 3)`, in uint8.

    Returns:
        Shape `(feature_count,)`, in float32.
    """
    return session.run(["features"], {"pixels": pixels[None]})[0][0]


def _run_graph(graph: bytes, images: list[np.ndarray], outputs: list[str]) -> list[np.ndarray]:
    """Run a graph on each image, and return each of `outputs` stacked over the images."""
    session = create_session(graph, count_available_cores())
    results = [session.run(outputs, {"pixels": image[None]}) for image in images]
    return [np.stack(values) for values in zip(*results, strict=True)]


def _needs_tracing(backbone: Backbone) -> bool:
    entry = find_catalogue_entry(backbone)
    return entry is None or entry.needs_torch


def _get_graph_path(backbone: Backbone, variant: str) -> Path:
    return get_backbone_directory() / f"{get_cache_key(backbone, variant)}.onnx"


def _write_graph(backbone: Backbone, variant: str, path: Path) -> None:
    """Convert and write a graph. A failure is cached too, until a library's version changes."""
    failure_path = path.with_name(f"{path.stem}-{_get_library_versions()}.failed")
    if failure_path.exists():
        raise ConversionError(failure_path.read_text("utf-8", "replace"))
    if path.exists():
        logger.warning("%s is damaged, and will be rebuilt", path)
    description = "'s text tower" if variant == TEXT_VARIANT else f" in {variant}"
    logger.info("Preparing %s%s for the CPU; this is done once", backbone.name, description)
    try:
        graph = _convert_backbone(backbone, variant)
    except ConversionError as error:
        if not find_catalogue_entry(backbone):  # Those fail only if their download is corrupt.
            with atomic_write(failure_path) as temporary:
                temporary.write_text(str(error), "utf-8", "replace")
        raise
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        file.writelines([graph, _encode_checksum(zlib.crc32(graph))])


def _get_library_versions() -> str:
    from importlib.metadata import PackageNotFoundError, version

    versions = []
    for library in ("torch", "timm", "transformers", "onnxruntime"):
        with suppress(PackageNotFoundError):
            versions.append(version(library))
    return "-".join(versions)


def _encode_checksum(checksum: int) -> bytes:
    """Encode it as protobuf field 6, a model's `doc_string`, so that the file stays valid ONNX."""
    return b"\x32\x08" + f"{checksum:08x}".encode()


def _is_intact(path: Path) -> bool:
    """Verify the trailing checksum, since a corrupt graph may run and give wrong features."""
    try:
        status = path.stat()
        return _verify_checksum(path, status.st_size, (status.st_mtime_ns, status.st_ctime_ns))
    except OSError:
        return False


@lru_cache(maxsize=16)  # A process reads an unchanged file once.
def _verify_checksum(path: Path, size: int, _timestamps: tuple[int, int]) -> bool:
    checksum, end = 0, size - len(_encode_checksum(0))
    with path.open("rb") as file:
        for start in range(0, end, _CHUNK_BYTES):
            checksum = zlib.crc32(file.read(min(_CHUNK_BYTES, end - start)), checksum)
        return end > 0 and file.read() == _encode_checksum(checksum)


def _convert_backbone(backbone: Backbone, variant: str) -> bytes:
    """Outside the catalogue, whose int8 graphs are validated, int8 may fall back on fp32."""
    from bnc.backbones.quantize_vit import build_image_graph, build_text_graph

    preprocessing = backbone.preprocessing
    assert preprocessing
    if backbone.source == "onnx":
        from bnc.backbones.onnx_classifier import OnnxClassifier

        return OnnxClassifier(get_weights_file(backbone)).build_feature_graph(preprocessing)
    if variant == TEXT_VARIANT:
        return build_text_graph(get_weights_directory(backbone))
    if variant == "int8" and not _needs_tracing(backbone):
        return build_image_graph(get_weights_directory(backbone), preprocessing, backbone.views)
    reference = _trace_backbone(backbone, preprocessing.apply(BLANK_IMAGE))
    if variant == "fp32":
        return reference
    if find_catalogue_entry(backbone):
        return _quantize_traced_graph(reference, preprocessing, include_first_block=True)

    images = _generate_probe_images(preprocessing, round_count=3, seed=1)
    (expected,) = _run_graph(reference, images, ["features"])
    with suppress(ConversionError):  # Where it applies, this is the faster int8 graph.
        if backbone.is_file:
            raise ConversionError("it needs a transformers config")
        graph = build_image_graph(get_weights_directory(backbone), preprocessing, backbone.views)
        if _is_accurate(graph, images, expected):
            return graph
    try:
        graph = _quantize_traced_graph(reference, preprocessing, include_first_block=False)
        if _is_accurate(graph, images, expected):
            return graph
        reason = "its int8 features differ too much"
    except get_runtime_errors(ConversionError) as error:
        reason = summarize_error(error)
    logger.info("%s will run in fp32, not int8: %s", backbone.name, reason)
    return reference


def _trace_backbone(backbone: Backbone, example: np.ndarray) -> bytes:
    from bnc.backbones.networks import load_network
    from bnc.backbones.torch_runtime import trace_network

    graph = trace_network(backbone.name, load_network(backbone), example)
    try:
        _run_graph(graph, [example], ["features"])
    except get_runtime_errors() as error:
        reason = summarize_error(error)
        raise ConversionError(f"ONNX Runtime cannot run {backbone.name} ({reason})") from error
    return graph


def _quantize_traced_graph(
    graph: bytes, preprocessing: Preprocessing, *, include_first_block: bool
) -> bytes:
    from bnc.backbones.onnx_graph import TracedGraph, quantize_linear_layers
    from bnc.backbones.quantize_cnn import quantize_convolutions

    traced = TracedGraph(graph)
    relu_count, matmul_count = traced.operators.count("Relu"), traced.operators.count("MatMul")
    # Only ReLU lets feature maps stay in uint8 from one convolution to the next.
    if 2 * relu_count >= sum(map(traced.is_convolution, traced.nodes)) > matmul_count:
        images = _generate_probe_images(preprocessing, round_count=5, seed=0)
        return quantize_convolutions(
            traced, images, _run_graph, include_first_block=include_first_block
        )
    is_depthwise = any(x.ndim == 4 and x.shape[1] == 1 for x in traced.weights.values())
    if is_depthwise or matmul_count:
        return quantize_linear_layers(traced)
    raise ConversionError("int8 would be no faster")


def _is_accurate(graph: bytes, images: list[np.ndarray], expected: np.ndarray) -> bool:
    """Compare cosines with `expected`, after removing the offset that all features share."""
    try:
        (actual,) = _run_graph(graph, images, ["features"])
    except get_runtime_errors():
        return False
    if actual.shape != expected.shape:  # A classifier may pool differently from its encoder.
        return False
    actual, expected = (normalize_rows((x - expected.mean(0))[:, 0]) for x in (actual, expected))
    cosines = (actual * expected).sum(axis=1)
    return cosines.mean() >= _MIN_MEAN_COSINE and cosines.min() >= _MIN_COSINE


def _generate_probe_images(
    preprocessing: Preprocessing, round_count: int, seed: int
) -> list[np.ndarray]:
    """Return six deterministic images per round, so that no graph depends on a user's data."""
    from sklearn.datasets import load_sample_images

    random = np.random.default_rng(seed)
    photos = [Image.fromarray(photo) for photo in load_sample_images().images]
    rounds = (_draw_probe_images(photos, random) for _ in range(round_count))
    return [preprocessing.apply(image) for images in rounds for image in images]


def _draw_probe_images(
    photos: list[Image.Image], random: np.random.Generator, side: int = 256
) -> Iterator[Image.Image]:
    """Yield a crop of each photo, a scene, a line drawing, and a letter at two resolutions."""
    from PIL import ImageDraw, ImageFilter, ImageOps

    for photo in photos:
        size = int(random.integers(photo.height // 3, photo.height))
        left, top = random.integers([photo.width - size, photo.height - size]).tolist()
        yield photo.crop((left, top, left + size, top + size))

    # Overlapping shapes whose sizes follow a power law have the statistics of natural scenes.
    scene = Image.new("RGB", (side, side), "white")
    canvas = ImageDraw.Draw(scene)
    for radius in np.minimum(4 * (1 + random.pareto(1.2, random.integers(20, 600))), side / 3):
        x, y = random.integers(side, size=2)
        draw = canvas.ellipse if random.random() < 0.5 else canvas.rectangle
        draw((x - radius, y - radius, x + radius, y + radius), tuple(random.integers(256, size=3)))
    yield scene.filter(ImageFilter.GaussianBlur(random.uniform(0, 1.5)))

    drawing = Image.new("RGB", (side, side), "white")
    vertices = random.integers(side, size=2 * random.integers(5, 30)).tolist()
    ImageDraw.Draw(drawing).line(vertices, "black", int(random.integers(1, 5)))
    yield drawing

    glyph = Image.new("RGB", (side, side))
    letter = chr(random.integers(ord("A"), ord("Z")))
    ImageDraw.Draw(glyph).text((side / 2, side / 2), letter, anchor="mm", font_size=200)
    glyph = ImageOps.invert(glyph) if random.random() < 0.5 else glyph
    yield glyph
    yield glyph.reduce(int(random.integers(8, 32)))
