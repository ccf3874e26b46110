"""Build the PyTorch module of a backbone: what a GPU runs, and what ONNX graphs are traced from.

Importing this module imports torch.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from bnc.backbones.preprocessing import BLANK_IMAGE, LUMA, Preprocessing
from bnc.backbones.spec import Backbone, Pooling, View
from bnc.backbones.state_dict import load_state_dict_file
from bnc.backbones.weights import (
    TIMM_WRAPPER,
    WEIGHTS_FILE,
    get_weights_directory,
    has_timm_wrapper,
    is_timm_directory,
    list_weight_files,
    read_vision_config,
    wrap_load_errors,
)
from bnc.errors import BncError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.utils import ModelOutput

_VIEW_NORM_EPSILON = 1e-6  # That of the catalogue's transformers.


def load_network(backbone: Backbone) -> nn.Module:
    """Load a feature extractor on the CPU, in evaluation mode.

    Args:
        backbone: Any backbone.

    Returns:
        A module from a batch of preprocessed images to shape `(image_count, feature_count)`.
    """
    if backbone.last_layer:
        return truncate_classifier(load_classifier(backbone), backbone)
    if backbone.preprocessing is None:
        return _PooledOutput(backbone.module, backbone.pooling).eval()
    directory = get_weights_directory(backbone)
    with _isolate_loading(directory):
        if is_timm_directory(directory):
            network = load_timm_model(directory)
            network.reset_classifier(0)
        else:
            from transformers import AutoModel

            config = read_vision_config(directory)
            network = load_transformers_model(AutoModel, directory, config)
        network = _PooledOutput(network, backbone.pooling)
        if backbone.views:
            network = _JoinedViews(network, backbone.views[1:])
        network = prepend_normalization(network, backbone.preprocessing)
        with torch.no_grad():  # A config may specify an input size that its network rejects.
            network(torch.tensor(backbone.preprocessing.apply(BLANK_IMAGE)[None]))
    return network


def load_classifier(backbone: Backbone) -> nn.Module:
    """Load a new copy of an imported classifier, including its last layer.

    Args:
        backbone: Its weights, and any batch norm statistics that override them.

    Returns:
        The frozen classifier in evaluation mode, as its own library would build it.
    """
    network: nn.Module = copy.deepcopy(backbone.module)
    if backbone.source == "state_dict":
        network = load_state_dict_file(backbone).network
    elif backbone.source != "module":
        directory = get_weights_directory(backbone)
        with _isolate_loading(directory):
            if is_timm_directory(directory):
                network = load_timm_model(directory)
            else:
                from transformers import AutoModelForImageClassification

                network = load_transformers_model(AutoModelForImageClassification, directory)
    load_statistics(network, backbone)
    return network.eval().requires_grad_(False)


def load_statistics(network: nn.Module, backbone: Backbone) -> None:
    """Overwrite a classifier's batch norm buffers.

    Args:
        network: The classifier with its original weights.
        backbone: Gives the statistics, if it has any.

    Raises:
        BncError: If `backbone` has the digest of some statistics but not their values.
    """
    if backbone.statistics_digest and not backbone.statistics:
        raise BncError(f"only the adapted model file contains the statistics of {backbone.key}")
    for name, values in backbone.statistics.items():
        network.get_buffer(name).copy_(torch.tensor(values))


def truncate_classifier(classifier: nn.Module, backbone: Backbone) -> nn.Module:
    """Wrap a classifier as a feature extractor that shares its parameters and buffers.

    Args:
        classifier: The result of `load_classifier`.
        backbone: Gives `preprocessing` and `last_layer`.

    Returns:
        A module from a batch of preprocessed images to the input of the last layer.
    """
    assert backbone.last_layer
    network = _LayerInput(classifier, backbone.last_layer)
    return prepend_normalization(network, backbone.preprocessing)


def load_timm_model(directory: Path) -> nn.Module:
    """Load a timm model without advancing the global random state.

    Args:
        directory: Contains its config and weights.

    Returns:
        The model, built from layers that ONNX can represent.
    """
    import timm

    # transformers may shard a timm model's weights or prefix their keys, which timm cannot load.
    names, is_wrapped = list_weight_files(directory), has_timm_wrapper(directory)
    is_native = names == [WEIGHTS_FILE] and not is_wrapped
    with torch.random.fork_rng(devices=[]):
        network = timm.create_model(f"local-dir:{directory}", pretrained=is_native, exportable=True)
    if not is_native:
        state = {key: x for name in names for key, x in load_file(directory / name).items()}
        (nn.ModuleDict({TIMM_WRAPPER: network}) if is_wrapped else network).load_state_dict(state)
    return network


def load_transformers_model(
    model_class: type[PreTrainedModel], directory: Path, config: PreTrainedConfig | None = None
) -> nn.Module:
    """Load a transformers model from safetensors, without running remote code.

    Args:
        model_class: The class whose `from_pretrained` is called.
        directory: Contains the config and weights.
        config: Overrides the directory's config.

    Returns:
        The model in float32. A pooler with no saved weights is removed.

    Raises:
        ValueError: If any other weight is missing.
    """
    with disable_progress_bars():
        network, report = model_class.from_pretrained(
            directory,
            config=config,
            attn_implementation=None,  # A config may otherwise name a kernel to download.
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
            use_safetensors=True,
        )
    for name in report["missing_keys"]:
        if not name.startswith("pooler."):
            raise ValueError(f"its weights lack {name}")
        network.pooler = None
    return network


def prepend_normalization(network: nn.Module, preprocessing: Preprocessing | None) -> nn.Module:
    """Make a network accept the output of `Preprocessing.apply`.

    Args:
        network: Takes normalized floats with channels first.
        preprocessing: None for a caller's module, whose transform already normalizes.

    Returns:
        The combined module, in evaluation mode.
    """
    return (nn.Sequential(_Normalize(preprocessing), network) if preprocessing else network).eval()


def get_transformers_config(network: nn.Module) -> PreTrainedConfig | None:
    """Recognize a transformers vision model without importing that library.

    Args:
        network: Any module.

    Returns:
        Its config, or None for any other module.
    """
    takes_images = getattr(network, "main_input_name", None) == "pixel_values"
    return network.config if takes_images else None


@contextmanager
def disable_progress_bars() -> Iterator[None]:
    """Disable the progress bars of transformers, then restore the caller's setting.

    Yields:
        None: Inside the block.
    """
    from transformers.utils import logging

    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


@contextmanager
def _isolate_loading(directory: Path) -> Iterator[None]:
    """Building a model draws initial weights, which must not advance the caller's random state."""
    with wrap_load_errors(directory), torch.random.fork_rng(devices=[]):
        yield


class _Normalize(nn.Module):
    """Converts uint8 images with channels last to normalized floats with channels first.

    Args:
        preprocessing: Gives the mean, standard deviation and image width.
    """

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        # A whole row of pixels, since ONNX Runtime is slow to broadcast three values at a time.
        width = preprocessing.crop[0]
        self.mean = nn.Buffer(255 * torch.tensor(preprocessing.mean).repeat(width, 1))
        self.std = nn.Buffer(255 * torch.tensor(preprocessing.std).repeat(width, 1))
        self.luma = nn.Buffer(torch.tensor(LUMA)) if len(preprocessing.mean) == 1 else None

    def forward(self, pixels: Tensor) -> Tensor:
        values = pixels.float()
        if self.luma is not None:
            values = (values * self.luma).sum(3, keepdim=True)
        return ((values - self.mean) / self.std).permute(0, 3, 1, 2)


class _LayerInput(nn.Module):
    """Runs a classifier, and returns the flattened input of one of its layers.

    Args:
        network: The classifier.
        layer_name: The qualified name of the layer.
    """

    def __init__(self, network: nn.Module, layer_name: str) -> None:
        super().__init__()
        self.network, self.layer_name = network, layer_name

    def forward(self, images: Tensor) -> Tensor:
        captured: list[Tensor] = []
        layer = self.network.get_submodule(self.layer_name)
        with layer.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0])):
            self.network(images)
        return captured[-1].flatten(1)


class _PooledOutput(nn.Module):
    """Reduces a network's output to one row per image, and rejects an ambiguous layout.

    Args:
        network: Returns rows, feature maps or a transformers model output.
        pooling: Selects among the outputs of a transformers model.
    """

    def __init__(self, network: nn.Module, pooling: Pooling | None) -> None:
        super().__init__()
        self.network, self.pooling = network, pooling
        self._spatial_axes: tuple[int, ...] | None = None
        config = get_transformers_config(network)
        self._is_mae = config is not None and config.model_type == "vit_mae"
        if self._is_mae:
            network.config.mask_ratio = 0.0

    def forward(self, images: Tensor) -> Tensor:
        if self._is_mae:  # ViT-MAE sorts its patches by this noise, which is otherwise random.
            patch_count = self.network.embeddings.patch_embeddings.num_patches
            order = torch.arange(patch_count, device=images.device)
            output = self.network(images, noise=order.float().expand(len(images), -1))
        else:
            output = self.network(images)
        if hasattr(output, "last_hidden_state") and get_transformers_config(self.network):
            output = self._pool_model_output(output)
        elif isinstance(output, Tensor) and output.ndim == 4:
            self._spatial_axes = self._spatial_axes or self._find_spatial_axes(images, output)
            output = output.mean(self._spatial_axes)
        is_tensor = isinstance(output, Tensor)
        if not is_tensor or output.ndim != 2 or len(output) != len(images):
            actual = f"shape {tuple(output.shape)}" if is_tensor else type(output).__name__
            raise BncError(f"the backbone must return a row or feature map per image, not {actual}")
        return output

    def _pool_model_output(self, output: ModelOutput) -> Tensor:
        states, pooled = output.last_hidden_state, getattr(output, "pooler_output", None)
        pooling = self.pooling or ("class_token" if pooled is None else "pooler")
        if pooling == "class_token":
            return states[:, 0]
        if pooling != "pooler":
            return states.mean(1 if pooling == "mean_token" else (2, 3))
        if pooled is None:
            raise BncError("the backbone lacks the pooler that gives its architecture's features")
        return pooled.flatten(1)

    def _find_spatial_axes(self, images: Tensor, maps: Tensor) -> tuple[int, ...]:
        """Return the two axes that grow with the image or, if none does, the two of equal size."""
        shape = doubled_shape = maps.shape
        with suppress(AssertionError, RuntimeError, ValueError):  # Its input size may be fixed.
            doubled_shape = self.network(images[:1].repeat(1, 1, 2, 2)).shape
        growing = tuple(axis for axis in (1, 2, 3) if doubled_shape[axis] != shape[axis])
        if len(growing) == 2:
            return growing
        squares = [(a, b) for a, b in ((2, 3), (1, 2)) if shape[a] == shape[b]]
        if len(squares) == 1 and not growing:
            return squares[0]
        raise BncError(
            f"cannot determine the channel axis of the backbone's output, of shape {tuple(shape)}; "
            "return one row per image instead"
        )


class _JoinedViews(nn.Module):
    """Appends inner views to the pooled output, each scaled to the norm of that output.

    Args:
        pooled: Wraps a transformer, or a ResNet from timm.
        inner_views: The views that follow the pooled output.
    """

    def __init__(self, pooled: _PooledOutput, inner_views: tuple[View, ...]) -> None:
        super().__init__()
        self.pooled, self.inner_views = pooled, inner_views

    def forward(self, images: Tensor) -> Tensor:
        means: dict[View, Tensor] = {}

        def record_mean(view: View, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
            # Tracing would put a cast of `output` itself on the path to the next layer.
            means[view] = _average_region(output, view).float()

        with ExitStack() as hooks:
            for view in self.inner_views:
                layer = self._find_layer(view.depth)
                hooks.enter_context(layer.register_forward_hook(partial(record_mean, view)))
            pooled = self.pooled(images).float()
        norms = pooled.norm(dim=1, keepdim=True)
        rows = [nn.functional.normalize(means[view]) * norms for view in self.inner_views]
        return torch.cat([pooled, *rows], dim=1)

    def _find_layer(self, depth: int) -> nn.Module:
        """Return a transformer's block, from its first `ModuleList`, or else a ResNet's stage."""
        network = self.pooled.network
        blocks = next((x for x in network.modules() if isinstance(x, nn.ModuleList)), None)
        return blocks[depth - 1] if blocks else network.get_submodule(f"layer{depth}")


def _average_region(output: Tensor, view: View) -> Tensor:
    """Reduce feature maps, or tokens that end with a square grid of patches, to a row per image."""
    if output.ndim == 3:
        token_count, width = map(int, output.shape[1:])
        side = math.isqrt(token_count)
        patches = nn.functional.layer_norm(output[:, -(side**2) :], [width], eps=_VIEW_NORM_EPSILON)
        output = patches.reshape(-1, side, side, width).permute(0, 3, 1, 2)
    span = view.compute_span(int(output.shape[2]))
    return output[:, :, span, span].mean((2, 3))
