"""Select a backbone's device and precision, and run it on a stream of images."""

import platform
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from bnc._utils.logging import logger
from bnc._utils.runtime import (
    INSTALL_TORCH,
    MODEL_LIBRARIES,
    is_installed,
    open_thread_pool,
    require_torch,
)
from bnc.backbones import onnx_runtime
from bnc.backbones.preprocessing import BLANK_IMAGE
from bnc.backbones.spec import PRECISIONS, Backbone, ConversionError, RuntimeConfig
from bnc.errors import BncError
from bnc.inputs.images import UnreadableImageError, open_image

type ImageSource = bytes | Image.Image
type ExtractionResult = np.ndarray | UnreadableImageError


def create_extractor(backbone: Backbone, runtime: RuntimeConfig) -> Extractor:
    """Resolve "auto" and validate the options. Without a GPU, this imports no runtime.

    Args:
        backbone: The network to run.
        runtime: The requested precision and device.

    Returns:
        An extractor with a concrete precision and device, for `backbone.restore_views()`.

    Raises:
        BncError: If the device does not work, or the backbone cannot run in that precision on it.
    """
    precision, device = runtime.precision, runtime.device
    if precision not in PRECISIONS:
        raise BncError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    backbone.check_has_module()
    backbone = backbone.restore_views()
    is_module = backbone.source == "module"
    libraries = () if is_module else MODEL_LIBRARIES
    if backbone.source == "onnx":  # The options still apply to the teacher's backbone.
        return Extractor(backbone, "fp32", "cpu")
    if device == "auto":
        device = _select_gpu(libraries) if precision != "int8" and _may_have_gpu() else "cpu"
    elif device != "cpu":
        _check_device(device, libraries)
    fastest = "fp16" if device != "cpu" else "fp32" if is_module else "int8"
    if precision not in ("auto", "fp32", fastest):
        raise BncError(f"{backbone.name} cannot run in {precision} on {device}; use auto or fp32")
    if precision == "auto":  # Rounding would change some predictions of an imported classifier.
        precision = "fp32" if backbone.last_layer else fastest
    if device == "cpu" and not is_module:
        onnx_runtime.check_dependencies(backbone, precision)
    return Extractor(backbone, precision, device)


@dataclass(frozen=True)
class Extractor:
    """Computes features: in ONNX Runtime on a CPU where possible, and otherwise in PyTorch.

    Attributes:
        backbone: The network.
        precision: "int8", "fp16" or "fp32".
        device: "cpu" or a PyTorch device.
    """

    backbone: Backbone
    precision: str
    device: str

    @property
    def key(self) -> str:
        """The cache key of everything that features depend on, other than the image."""
        suffix = "" if self.device == "cpu" else f"-{self.device.partition(':')[0]}"
        return onnx_runtime.get_cache_key(self.backbone, self.precision + suffix)

    def extract_features(
        self, sources: Iterable[ImageSource], core_count: int, image_count: int
    ) -> Iterator[ExtractionResult]:
        """Decode and embed images. The network is not loaded until one of them is readable.

        Args:
            sources: Encoded or decoded images.
            core_count: The number of CPU cores to use.
            image_count: An upper bound on the number of `sources`. With fewer images than cores,
                each image gets several threads.

        Yields:
            One feature vector or decoding error per source, in order.
        """
        sources = iter(sources)
        for source in sources:
            result = self.preprocess_image(source)
            if isinstance(result, UnreadableImageError):
                yield result
            elif path := self.prepare_graph():
                yield from self._run_onnx(path, chain([source], sources), core_count, image_count)
            else:
                yield from self._run_torch(chain([source], sources), core_count)

    def preprocess_image(self, source: ImageSource) -> ExtractionResult:
        """Convert one image to the network's input.

        Args:
            source: An encoded or decoded image.

        Returns:
            The input without a batch axis, or the decoding error.

        Raises:
            BncError: If the transform of a caller's module does not return a tensor.
        """
        try:
            image = open_image(source, min_side=self.backbone.decode_side)
        except UnreadableImageError as error:
            return UnreadableImageError(str(error))  # The traceback would keep the bytes alive.
        if self.backbone.preprocessing:
            return self.backbone.preprocessing.apply(image)
        assert self.backbone.transform
        transformed = self.backbone.transform(image)
        if not hasattr(transformed, "__array__"):
            raise BncError(f"preprocess must return a tensor, not {type(transformed).__name__}")
        return np.asarray(transformed).astype(np.float32, copy=False)

    def count_features(self) -> int:
        """Run the network on a blank image.

        Returns:
            The width of its output.
        """
        (vector,) = self.extract_features([BLANK_IMAGE], core_count=1, image_count=1)
        return np.asarray(vector).size

    def prepare_graph(self) -> Path | None:
        """Convert the backbone to ONNX, unless the result is cached.

        Returns:
            The ONNX file, or None if the backbone runs in PyTorch.
        """
        if self.device != "cpu" or self.backbone.source == "module":
            return None
        try:
            return onnx_runtime.prepare_graph(self.backbone, self.precision)
        except ConversionError as error:
            logger.warning("%s; running it in PyTorch, which is slower", error)
            return None

    def _run_onnx(
        self, path: Path, sources: Iterable[ImageSource], core_count: int, image_count: int
    ) -> Iterator[ExtractionResult]:
        """Each worker both decodes and embeds its image, so that no core waits for another."""
        worker_count = min(core_count, image_count)
        session = onnx_runtime.load_session(path, core_count // worker_count)

        def embed_image(source: ImageSource) -> ExtractionResult:
            pixels = self.preprocess_image(source)
            if isinstance(pixels, UnreadableImageError):
                return pixels
            return onnx_runtime.compute_features(session, pixels)

        with open_thread_pool(worker_count) as pool:
            yield from pool.map(embed_image, sources, buffersize=4 * worker_count)

    def _run_torch(
        self, sources: Iterable[ImageSource], core_count: int
    ) -> Iterator[ExtractionResult]:
        from bnc.backbones.torch_runtime import run_network

        with open_thread_pool(core_count) as pool:
            inputs = pool.map(self.preprocess_image, sources, buffersize=16 * core_count)
            yield from run_network(self.backbone, inputs, self.device, self.precision == "fp16")


def _check_device(device: str, libraries: tuple[str, ...]) -> None:
    require_torch(f"the device {device!r}", *libraries)
    from bnc.backbones.torch_runtime import find_device_error

    if error := find_device_error(device):
        raise BncError(f"cannot use the device {device!r}: {error}")


def _may_have_gpu() -> bool:
    """Detect the hardware without importing torch, which takes seconds."""
    has_nvidia_driver = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
    return bool(has_nvidia_driver) or (sys.platform, platform.machine()) == ("darwin", "arm64")


@cache  # A process logs only once why it leaves a GPU unused.
def _select_gpu(libraries: tuple[str, ...]) -> str:
    """Return a working GPU, or "cpu" as the fallback."""
    if not is_installed("torch", *libraries):
        logger.info("This machine has a GPU, which the extra `torch` would use: %s", INSTALL_TORCH)
        return "cpu"
    from bnc.backbones.torch_runtime import find_device_error, find_gpu

    gpu = find_gpu()
    if gpu and (error := find_device_error(gpu)):
        logger.warning("the installed torch cannot use the GPU, so the CPU is used: %s", error)
        return "cpu"
    return gpu or "cpu"
