"""Run a backbone in PyTorch: on a GPU, or on the CPU for a network that has no ONNX graph.

Importing this module imports torch.
"""

import copy
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

from bnc._utils.logging import silence_libraries, summarize_error
from bnc._utils.runtime import count_available_cores, is_out_of_memory
from bnc.backbones.networks import load_classifier, load_network, truncate_classifier
from bnc.backbones.spec import Backbone, ConversionError, View
from bnc.errors import BncError

# Small batches fit in a CPU's cache. A GPU starts large, and halves the size until a batch fits.
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 4, 128


def run_network[Error](
    backbone: Backbone, inputs: Iterable[np.ndarray | Error], device: str, use_fp16: bool
) -> Iterator[np.ndarray | Error]:
    """Compute features in batches.

    Args:
        backbone: The network to run.
        inputs: Preprocessed images. Any item that is not an array is passed through.
        device: A PyTorch device.
        use_fp16: Whether to autocast. A batch that overflows is recomputed in fp32.

    Yields:
        One feature vector, or passed-through item, per input, in order.

    Raises:
        BncError: If a single image does not fit in the device's memory.
        RuntimeError: If the network fails for another reason.
    """
    try:
        if backbone.source != "module":
            network = _load_cached_network(backbone, backbone.views, device)
        elif device == "cpu":
            network = load_network(backbone)
        else:  # `to` would move the backbone's own module.
            network = copy.deepcopy(load_network(backbone)).to(device)
        yield from _BatchRunner(network, torch.device(device), use_fp16).run(inputs)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise BncError(
            f"{backbone.name} does not fit in the memory of {device} at batch size 1; "
            "free memory, or choose another --device or --backbone"
        ) from None  # Given the cause, the command would print its generic message instead.


def estimate_batch_norm(
    backbone: Backbone, batches: Iterable[list[np.ndarray]], device: str
) -> tuple[Backbone, np.ndarray] | None:
    """Re-estimate the batch norm statistics of an imported classifier (AdaBN; Li et al., 2016).

    Args:
        backbone: A backbone with a `last_layer`.
        batches: Preprocessed images, shuffled so that every batch is representative.
        device: A PyTorch device.

    Returns:
        The backbone with the mean statistics of the batches, and each image's features under the
        statistics of its own batch. None if there is no batch norm, or a batch mixes image sizes.

    Raises:
        MemoryError: If a batch does not fit in the device's memory.
        RuntimeError: If the network fails for another reason.
    """
    classifier = load_classifier(backbone)
    layers = {
        name: layer
        for name, layer in classifier.named_modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.track_running_stats
    }
    if not layers:
        return None
    network = truncate_classifier(classifier, backbone).to(device)
    features = []
    for batch_count, batch in enumerate(batches, 1):
        if len({image.shape for image in batch}) > 1:
            return None
        for layer in layers.values():
            layer.training, layer.momentum = True, 1 / batch_count
        try:
            with configure_inference():
                features.append(network(torch.from_numpy(np.stack(batch)).to(device)).cpu().numpy())
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MemoryError from error
            raise
    statistics = {
        f"{name}.{buffer}": layer.get_buffer(buffer).cpu().numpy()
        for name, layer in layers.items()
        for buffer in ("running_mean", "running_var")
    }
    return backbone.replace_statistics(statistics), np.concatenate(features)


def trace_network(name: str, network: nn.Module, example: np.ndarray) -> bytes:
    """Record a network as an ONNX graph from `pixels` to `features`, for batch size 1.

    Args:
        name: The backbone's name, for messages.
        network: A module in evaluation mode.
        example: One preprocessed image, which fixes the input's shape and type.

    Returns:
        The serialized model.

    Raises:
        ConversionError: If the network is too large, or uses an operator that ONNX lacks.
        MemoryError: If tracing runs out of memory.
    """
    from bnc.backbones.onnx_graph import MAX_ONNX_BYTES, OPSET

    if sum(weight.nbytes for weight in network.parameters()) > MAX_ONNX_BYTES:
        raise ConversionError(f"{name} has over 2 GB of weights, the limit of one ONNX file")
    graph, batch = io.BytesIO(), torch.tensor(example[None])
    with torch.no_grad():
        network(batch)  # The first call probes the output's layout, which must not be traced.
    try:
        with silence_libraries(), _discard_stdout(), torch.no_grad():
            torch.onnx.export(
                network,
                (batch,),
                graph,
                input_names=["pixels"],
                output_names=["features"],
                opset_version=OPSET,
                dynamo=False,  # Tracing takes seconds, and the dynamo exporter most of a minute.
            )
    except Exception as error:  # The exporter has no single error type.
        if is_out_of_memory(error):
            raise MemoryError from error
        reason = summarize_error(error)
        raise ConversionError(f"{name} cannot be converted to ONNX ({reason})") from error
    return graph.getvalue()


def find_gpu() -> str | None:
    """Query PyTorch for a GPU. It may be one for which this build has no kernels.

    Returns:
        "cuda", "mps" or None.
    """
    with silence_libraries():
        return "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else None


def find_device_error(device: str) -> str | None:
    """Run a small matrix product and convolution.

    Args:
        device: A PyTorch device.

    Returns:
        The error message, or None if the device works.
    """
    try:
        with silence_libraries():
            ones = torch.ones(1, 1, 2, 2, device=device)
            (nn.functional.conv2d(ones @ ones, ones) + 1).item()
    except Exception as error:  # A build without the device asserts; a bad name is a RuntimeError.
        return summarize_error(error)
    return None


@contextmanager
def configure_inference() -> Iterator[None]:
    """Disable gradients and TF32, and limit the threads; then restore the caller's settings.

    TF32, CUDA's default for convolutions, has a 10-bit mantissa and so is no fp32 reference.
    PyTorch's default thread count ignores a container's CPU quota.

    Yields:
        None: Inside the block.
    """
    backends = torch.backends
    with ExitStack() as stack, torch.inference_mode():
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(min(torch.get_num_threads(), count_available_cores()))
        operators = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
        for backend in operators:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        # `cudnn.flags`, which a network may use, fails unless this older setting agrees.
        with suppress(RuntimeError):  # The caller's own settings already disagree.
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for backend in operators:
            backend.fp32_precision = "ieee"
        yield


@lru_cache(maxsize=1)
def _load_cached_network(backbone: Backbone, _views: tuple[View, ...], device: str) -> nn.Module:
    """`_views` is part of the cache key, since the equality of backbones ignores it."""
    return load_network(backbone).to(device)


class _BatchRunner:
    """Groups a stream of images into batches, whose size it halves on running out of memory.

    Args:
        network: A feature extractor.
        device: The device that `network` is on.
        use_fp16: Whether to autocast.
    """

    def __init__(self, network: nn.Module, device: torch.device, use_fp16: bool) -> None:
        self._network, self._device, self._use_fp16 = network, device, use_fp16
        self._batch_size = _CPU_BATCH_SIZE if device.type == "cpu" else _GPU_BATCH_SIZE

    def run[Error](self, inputs: Iterable[np.ndarray | Error]) -> Iterator[np.ndarray | Error]:
        pending: list[np.ndarray | Error] = []
        batch_shape = None
        for item in inputs:
            # A caller's transform may return different shapes, which cannot share a batch.
            shape = item.shape if isinstance(item, np.ndarray) else batch_shape
            if len(pending) >= self._batch_size or batch_shape not in (None, shape):
                yield from self._replace_images(pending)
                pending = []
            pending.append(item)
            batch_shape = shape
        yield from self._replace_images(pending)

    def _replace_images[Error](self, items: list[np.ndarray | Error]) -> list[np.ndarray | Error]:
        images = [item for item in items if isinstance(item, np.ndarray)]
        rows = iter(self._compute_features(np.stack(images)) if images else ())
        return [next(rows) if isinstance(item, np.ndarray) else item for item in items]

    def _compute_features(self, images: np.ndarray) -> np.ndarray:
        while True:
            try:
                batches = torch.from_numpy(images).split(self._batch_size)
                return np.concatenate([self._run_batch(batch, self._use_fp16) for batch in batches])
            except RuntimeError as error:
                if self._batch_size == 1 or not is_out_of_memory(error):
                    raise
                self._batch_size //= 2

    def _run_batch(self, batch: torch.Tensor, use_fp16: bool) -> np.ndarray:
        with configure_inference(), torch.autocast(self._device.type, torch.float16, use_fp16):
            rows = self._network(batch.to(self._device)).float().cpu().numpy()
        has_overflowed = use_fp16 and not np.isfinite(rows).all()
        return self._run_batch(batch, use_fp16=False) if has_overflowed else rows


@contextmanager
def _discard_stdout() -> Iterator[None]:
    """On failure the exporter prints its whole graph from C++, which bypasses `sys.stdout`."""
    sys.stdout.flush()
    saved_descriptor = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), 1)
        yield
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)
