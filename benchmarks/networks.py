"""Fine-tune a timm network, and adapt it with AdaBN and Tent, implemented from their papers."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from timm.data import create_transform, resolve_data_config
from timm.models import save_for_hf
from torch import nn

_ARCHITECTURE, _IMAGE_SIZE = "resnet18.a1_in1k", 160
_STEP_COUNT, _TRAINING_BATCH_SIZE, _LEARNING_RATE = 100, 32, 1e-3
_BATCH_SIZE = 64
_TENT_LEARNING_RATE, _TENT_MOMENTUM = 0.00025, 0.9  # The paper's values for ImageNet.


def finetune_network(
    paths: np.ndarray, labels: np.ndarray, classes: list[str], directory: Path, bfloat16: bool
) -> None:
    """Write the kind of classifier that a user brings, as a checkpoint in timm's format."""
    torch.manual_seed(0)
    network = timm.create_model(_ARCHITECTURE, pretrained=True, num_classes=len(classes))
    network.to(memory_format=torch.channels_last).train()
    augment = create_transform(_IMAGE_SIZE, is_training=True, scale=(0.6, 1.0), color_jitter=None)
    targets = torch.tensor([classes.index(label) for label in labels])
    optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, _STEP_COUNT)
    epoch_count = _STEP_COUNT * _TRAINING_BATCH_SIZE // len(paths) + 1
    order = torch.cat([torch.randperm(len(paths)) for _ in range(epoch_count)])
    for batch in order.split(_TRAINING_BATCH_SIZE)[:_STEP_COUNT]:
        images = torch.stack([augment(_open_image(path)) for path in paths[batch.numpy()]])
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            logits = network(images.contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.float(), targets[batch]).backward()
        optimizer.step()
        schedule.step()
    shape = 3, _IMAGE_SIZE, _IMAGE_SIZE
    network.pretrained_cfg = network.pretrained_cfg | {
        "input_size": shape,
        "test_input_size": shape,
    }
    network.to(memory_format=torch.contiguous_format)
    save_for_hf(network, directory, model_config={"label_names": classes}, safe_serialization=True)


def load_network(directory: Path) -> nn.Module:
    """Load a checkpoint as timm does."""
    return timm.create_model(f"local-dir:{directory}", pretrained=True).eval()


@torch.no_grad()
def predict_classes(network: nn.Module, paths: np.ndarray) -> np.ndarray:
    """Return each image's class index."""
    return torch.cat([network(batch).argmax(1) for batch in _load_batches(network, paths)]).numpy()


def apply_adabn(network: nn.Module, paths: np.ndarray) -> nn.Module:
    """Give every batch norm the target's mean and variance (Li and others, 2016)."""
    _reset_batch_norms(network)
    predict_classes(network, np.random.default_rng(0).permutation(paths))
    return network.eval()


def apply_tent(network: nn.Module, paths: np.ndarray) -> nn.Module:
    """Minimize entropy over batch norm's affine parameters for one pass (Wang and others, 2021).

    The statistics are then frozen, so that the network can be scored on other images one at a time.
    """
    network.requires_grad_(False)
    layers = _reset_batch_norms(network)
    parameters = [each.requires_grad_() for layer in layers for each in (layer.weight, layer.bias)]
    optimizer = torch.optim.SGD(parameters, _TENT_LEARNING_RATE, _TENT_MOMENTUM)
    for batch in _load_batches(network, np.random.default_rng(0).permutation(paths)):
        log_probabilities = network(batch).log_softmax(1)
        entropy = -(log_probabilities.exp() * log_probabilities).sum(1).mean()
        optimizer.zero_grad()
        entropy.backward()
        optimizer.step()
    return network.eval()


def _reset_batch_norms(network: nn.Module) -> list[nn.BatchNorm2d]:
    layers = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in layers:
        layer.reset_running_stats()
        layer.train().momentum = None  # A cumulative average over the batches.
    return layers


def _load_batches(network: nn.Module, paths: np.ndarray) -> Iterator[torch.Tensor]:
    transform = create_transform(**resolve_data_config(network.pretrained_cfg))
    for batch in np.array_split(paths, math.ceil(len(paths) / _BATCH_SIZE)):
        yield torch.stack([transform(_open_image(path)) for path in batch])


def _open_image(path: str) -> Image.Image:
    return Image.open(path).convert("RGB")
