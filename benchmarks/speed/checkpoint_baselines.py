"""Run a checkpoint in its own library, timm or transformers, without importing bnc or the other."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.speed.process import Timing, list_photographs, time_best_batch_size, time_call


def time_loading(name: str) -> Timing:
    """Load the checkpoint, after the imports."""
    return time_call(_import_loader(name)), ""


def save_checkpoint(name: str, directory: str) -> None:
    """Load the checkpoint and save it in its own format."""
    network = _import_loader(name)()
    if name.startswith("timm/"):
        from timm.models import save_for_hf

        save_for_hf(network, directory, safe_serialization=True)
    else:
        network.save_pretrained(directory)


def time_prediction(name: str, directory: str, output_file: str) -> Timing:
    """Predict in a loop, and write each image's class index to `output_file`."""
    compute_logits, paths, predicted = _load_classifier(name), list_photographs(directory), {}

    @torch.inference_mode()
    def predict_batch(batch: list[str]) -> None:
        images = [Image.open(path).convert("RGB") for path in batch]
        predicted.update(zip(batch, compute_logits(images).argmax(1).tolist(), strict=True))

    timing = time_best_batch_size(predict_batch, paths)
    Path(output_file).write_text(" ".join(str(predicted[path]) for path in paths))
    return timing


def run_tent(name: str, directory: str) -> None:
    """Adapt a timm checkpoint with Tent."""
    from benchmarks.networks import apply_tent

    apply_tent(_import_loader(name)(), np.array(list_photographs(directory)))


def _import_loader(name: str) -> Callable[[], torch.nn.Module]:
    if name.startswith("timm/"):
        import timm

        return lambda: timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    from transformers import AutoModelForImageClassification

    return lambda: AutoModelForImageClassification.from_pretrained(name)


def _load_classifier(name: str) -> Callable[[list[Image.Image]], torch.Tensor]:
    network = _import_loader(name)()
    if name.startswith("timm/"):
        from timm.data import create_transform, resolve_data_config

        transform = create_transform(**resolve_data_config(network.pretrained_cfg))
        return lambda images: network(torch.stack(list(map(transform, images))))
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name)
    return lambda images: network(**processor(images, return_tensors="pt")).logits
