"""Split a trained classifier into a backbone and a last layer, and reassemble it.

`loading.locate_classifier` finds the weights. An ONNX graph is then handled by `onnx_classifier`,
and any other format as the module that `networks.load_classifier` builds. Importing this module
does not import torch.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from bnc._utils.logging import logger, silence_libraries, summarize_error
from bnc._utils.runtime import MODEL_LIBRARIES, require_torch
from bnc.backbones import weights
from bnc.backbones.loading import locate_classifier, read_preprocessing
from bnc.backbones.preprocessing import (
    BLANK_IMAGE,
    Preprocessing,
    PreprocessingOptions,
    build_processor_settings,
    build_timm_settings,
)
from bnc.backbones.spec import Backbone, BackboneSource, Transform
from bnc.backbones.weights import CONFIG_FILE, PROCESSOR_FILES, WEIGHTS_FILE
from bnc.errors import BncError
from bnc.head import Layer

if TYPE_CHECKING:
    from torch import Tensor, nn

type _LoadedClassifier = tuple[Backbone, nn.Module, dict[str, Any]]  # The last is its config.

_NO_OPTIONS = PreprocessingOptions()
_LABEL_KEYS = ("id2label", "label_names", "labels", "label_descriptions")


@dataclass(frozen=True)
class Checkpoint:
    """A classifier, split before its last linear layer.

    Attributes:
        backbone: Computes the input of `layer`.
        layer: Maps features to logits.
        classes: A distinct name per output, or None if the checkpoint has no names.
        descriptions: A longer text for some of `classes`, as timm's configs have.
    """

    backbone: Backbone
    layer: Layer
    classes: list[str] | None
    descriptions: Mapping[str, str] = field(default_factory=dict)


def read_checkpoint(
    source: BackboneSource,
    preprocess: Transform | None = None,
    architecture: str | None = None,
    options: PreprocessingOptions = _NO_OPTIONS,
) -> Checkpoint:
    """Load a trained classifier and find its last layer.

    Args:
        source: A state dict's or ONNX graph's file, a timm or transformers directory, a hub name,
            a timm name, or a module.
        preprocess: The transform of a module.
        architecture: For a state dict, a timm name or "torchvision/NAME".
        options: Override the classifier's preprocessing, or supply it if it has none.

    Returns:
        Its parts.

    Raises:
        BncError: If it is not a single-label classifier that ends in one linear layer, or its
            preprocessing is unknown.
    """
    libraries = MODEL_LIBRARIES if isinstance(source, str | os.PathLike) else ()
    if not isinstance(source, str | os.PathLike) or not Path(source).expanduser().is_file():
        require_torch("importing a checkpoint", *libraries)
    backbone = locate_classifier(source, preprocess)
    if architecture is not None and backbone.source != "state_dict":
        raise BncError(f"--architecture is only for a state dict; {backbone.name} defines its own")
    if backbone.source == "onnx":
        return _read_onnx(backbone, options)
    require_torch("importing a checkpoint", *libraries)
    if backbone.source == "state_dict":
        backbone, network, config = _load_state_dict(backbone, architecture, options)
    elif backbone.source == "module":
        backbone, network, config = _load_module(backbone, options)
    else:
        backbone, network, config = _load_directory(backbone, options)
    try:
        layer_name, has_sigmoid = _find_last_layer(network, backbone)
    except Exception as error:  # The caller's network and transform may raise anything.
        reason = summarize_error(error)
        raise BncError(f"cannot run {backbone.name} on an image: {reason}") from error
    if not layer_name:
        raise BncError(
            f"the scores of {backbone.name} do not come from one linear layer; "
            "import a table of its predictions instead"
        )
    weight, bias = _get_parameters(network.get_submodule(layer_name))
    layer = Layer(weight.numpy().copy(), bias.numpy().copy())
    return _build_checkpoint(replace(backbone, last_layer=layer_name), layer, config, has_sigmoid)


def build_classifier(checkpoint: Checkpoint) -> nn.Module:
    """Reassemble a classifier as a module of its original class.

    Args:
        checkpoint: Its parts. The number of outputs may differ from the original's.

    Returns:
        A new, trainable module in evaluation mode, with the backbone's batch norm statistics.
    """
    from bnc.backbones.networks import get_transformers_config, load_classifier

    assert checkpoint.backbone.last_layer and checkpoint.classes
    network = load_classifier(checkpoint.backbone).requires_grad_(True)
    output_count = _replace_layer(network, checkpoint.backbone.last_layer, checkpoint.layer)
    if config := get_transformers_config(network):
        config.id2label = dict(enumerate(checkpoint.classes[-output_count:]))
        config.label2id = {name: index for index, name in config.id2label.items()}
    for attribute in ("num_classes", "num_labels"):
        if hasattr(network, attribute):
            setattr(network, attribute, output_count)
    return network


def save_checkpoint_file(checkpoint: Checkpoint, output_path: Path) -> None:
    """Write a state dict with its original keys, or a graph with its original inputs and outputs.

    Args:
        checkpoint: The parts of a classifier that was imported from one file.
        output_path: The file to create.
    """
    backbone, layer = checkpoint.backbone, checkpoint.layer
    assert backbone.last_layer and backbone.preprocessing and checkpoint.classes
    if backbone.source == "onnx":
        from bnc.backbones.onnx_classifier import OnnxClassifier

        graph = OnnxClassifier(weights.get_weights_file(backbone))
        layer = _match_output_count(layer, len(graph.read_layer(backbone.preprocessing).bias))
        content = graph.replace_layer(layer, checkpoint.classes, backbone.preprocessing)
        output_path.write_bytes(content)
        return
    from bnc.backbones.networks import load_statistics
    from bnc.backbones.state_dict import load_state_dict_file, save_state_dict_file

    file = load_state_dict_file(backbone)
    load_statistics(file.network, backbone)
    _replace_layer(file.network, backbone.last_layer, layer)
    changed = [f"{backbone.last_layer}.", *backbone.statistics]
    save_state_dict_file(file, changed, checkpoint.classes, output_path)


def save_checkpoint(checkpoint: Checkpoint, output_directory: Path) -> None:
    """Write a classifier in its original format and data type.

    A caller's module is written as its state dict and a `classes.json`.

    Args:
        checkpoint: The parts of a classifier that was not imported from one file.
        output_directory: An existing, empty directory.

    Raises:
        OSError: If a file cannot be written.
    """
    from safetensors import SafetensorError
    from safetensors.torch import save_model

    assert checkpoint.classes
    network = build_classifier(checkpoint)
    try:
        if checkpoint.backbone.source == "module":
            save_model(network, str(output_directory / WEIGHTS_FILE))
            config_path = output_directory / "classes.json"
            config_path.write_text(json.dumps(checkpoint.classes))
        else:
            config_path = output_directory / CONFIG_FILE
            _save_directory(checkpoint, network, output_directory)
    except SafetensorError as error:  # It has its own type for a full disk.
        raise OSError(summarize_error(error)) from error
    for path in output_directory.glob("*.safetensors"):  # safetensors creates them with mode 600.
        shutil.copymode(config_path, path)


def _read_onnx(backbone: Backbone, options: PreprocessingOptions) -> Checkpoint:
    from bnc.backbones.onnx_classifier import OnnxClassifier

    graph = OnnxClassifier(Path(backbone.location))
    image, recorded = graph.image_input, graph.preprocessing
    if image.dtype == np.uint8:
        if options.mean is not None or options.std is not None:
            raise BncError(f"{backbone.name} takes uint8 pixels, so --mean and --std do not apply")
        if not recorded and not options.image_size:
            raise BncError(f"{backbone.name} does not record its resizing: give --image-size")
        options = replace(options, mean=0, std=1 / 255)
    preprocessing = options.resolve(backbone.name, recorded, image.channel_count, image.size)
    backbone = replace(backbone, preprocessing=preprocessing, last_layer=graph.layer_name)
    layer = graph.read_layer(preprocessing)
    return _build_checkpoint(backbone, layer, {"id2label": graph.labels}, graph.has_sigmoid())


def _load_state_dict(
    backbone: Backbone, architecture: str | None, options: PreprocessingOptions
) -> _LoadedClassifier:
    from bnc.backbones.state_dict import load_state_dict_file

    if not architecture:
        directory = Path(backbone.location).parent
        has_config = (directory / CONFIG_FILE).is_file()
        raise BncError(
            f"{backbone.name} holds only weights: give --architecture, which is a timm name or "
            f"torchvision/NAME, or import {directory if has_config else 'an ONNX export'} instead"
        )
    preprocessing = options.resolve(backbone.name)
    backbone = replace(backbone, architecture=architecture, preprocessing=preprocessing)
    file = load_state_dict_file(backbone)
    file.report_unused_weights()
    backbone = _resolve_for_network(backbone, file.network, options)
    return backbone, file.network.eval().requires_grad_(False), {"id2label": file.labels}


def _load_module(backbone: Backbone, options: PreprocessingOptions) -> _LoadedClassifier:
    from bnc.backbones.networks import load_classifier

    if callable(backbone.transform) == bool(options):
        raise BncError(
            f"{backbone.name} needs preprocess=, from a PIL image to a tensor, "
            "or else image_size, mean and std, but not both"
        )
    network = load_classifier(backbone)
    config = dict(getattr(network, "pretrained_cfg", None) or {})
    for key in "id2label", "problem_type":
        config[key] = getattr(getattr(network, "config", None), key, None)
    return (
        _resolve_for_network(backbone, network, options) if options else backbone,
        network,
        config,
    )


def _load_directory(backbone: Backbone, options: PreprocessingOptions) -> _LoadedClassifier:
    from bnc.backbones.networks import load_classifier

    directory = _get_config_directory(backbone)
    with weights.wrap_load_errors(directory):
        config = weights.read_config(directory)
    _check_problem_type(backbone, config)  # Before the weights are loaded, which is slow.
    preprocessing = options.resolve(backbone.name, _find_preprocessing(directory))
    backbone = replace(backbone, preprocessing=preprocessing)
    return backbone, load_classifier(backbone), config


def _find_preprocessing(directory: Path) -> Preprocessing | None:
    """Return None for a transformers model that was saved without its image processor."""
    has_processor = any((directory / name).is_file() for name in PROCESSOR_FILES)
    is_recorded = has_processor or weights.is_timm_directory(directory)
    return read_preprocessing(directory) if is_recorded else None


def _resolve_for_network(
    backbone: Backbone, network: nn.Module, options: PreprocessingOptions
) -> Backbone:
    """Take the preprocessing from `options`, in greyscale if the first layer has one channel."""
    counts = (layer.in_channels for layer in network.modules() if hasattr(layer, "in_channels"))
    channel_count = 1 if next(counts, 3) == 1 else 3
    return replace(backbone, preprocessing=options.resolve(backbone.name, None, channel_count))


def _check_problem_type(backbone: Backbone, config: dict[str, Any]) -> None:
    if (problem := config.get("problem_type")) in ("multi_label_classification", "regression"):
        raise BncError(f"{backbone.name} has problem_type {problem}, not one class per image")


def _build_checkpoint(
    backbone: Backbone, layer: Layer, config: dict[str, Any], has_sigmoid: bool
) -> Checkpoint:
    _check_problem_type(backbone, config)
    if has_sigmoid and len(layer.bias) > 1:
        raise BncError(
            f"{backbone.name} ends in a sigmoid of {len(layer.bias)} outputs, so it is "
            "multi-label; if each image has one class, remove the sigmoid and import it again"
        )
    if backbone.preprocessing:
        logger.info("Preprocessing: %s", backbone.preprocessing.describe())
    classes = _read_class_names(config, len(layer.bias))
    return Checkpoint(backbone, layer, classes, _read_descriptions(config, classes or []))


def _save_directory(checkpoint: Checkpoint, network: nn.Module, output_directory: Path) -> None:
    """Write a timm or transformers model, with any preprocessing that was given at import."""
    from safetensors.torch import save_model
    from torch import nn

    from bnc.backbones.networks import disable_progress_bars

    assert checkpoint.classes and checkpoint.backbone.preprocessing
    original = _get_config_directory(checkpoint.backbone)
    preprocessing = checkpoint.backbone.preprocessing
    is_overridden = preprocessing != _find_preprocessing(original)
    _restore_dtype(network, original)
    for name in PROCESSOR_FILES:
        if (original / name).is_file() and not is_overridden:
            shutil.copyfile(original / name, output_directory / name)
    if weights.is_timm_directory(original):
        is_wrapped = weights.has_timm_wrapper(original)
        saved = nn.ModuleDict({weights.TIMM_WRAPPER: network}) if is_wrapped else network
        save_model(saved, str(output_directory / WEIGHTS_FILE), metadata={"format": "pt"})
        classes = checkpoint.classes[-network.num_classes :]
        config = _update_timm_config(original, classes, checkpoint.descriptions)
        if is_overridden:
            config.get("pretrained_cfg", config).update(build_timm_settings(preprocessing))
        (output_directory / CONFIG_FILE).write_text(json.dumps(config, indent=2))
        return
    with silence_libraries(), disable_progress_bars():
        network.save_pretrained(output_directory)
    if is_overridden:
        settings = build_processor_settings(preprocessing)
        (output_directory / PROCESSOR_FILES[0]).write_text(json.dumps(settings, indent=2))


def _get_config_directory(backbone: Backbone) -> Path:
    """Return the weights directory, with the image processor's config downloaded into it."""
    directory = weights.get_weights_directory(backbone)
    has_processor = (directory / PROCESSOR_FILES[0]).is_file()
    if backbone.source == "folder" or has_processor or weights.is_timm_directory(directory):
        return directory
    names, remedy = [CONFIG_FILE, WEIGHTS_FILE, PROCESSOR_FILES[0]], "import their directory"
    return weights.download_files(backbone.location, backbone.revision, names, remedy)


def _find_last_layer(network: nn.Module, backbone: Backbone) -> tuple[str | None, bool]:
    """Return the layer called last if it reproduces the output, and whether a sigmoid follows."""
    import torch
    from torch import Tensor, nn

    from bnc.backbones.networks import prepend_normalization

    transform = backbone.preprocessing.apply if backbone.preprocessing else backbone.transform
    assert transform
    images = BLANK_IMAGE, Image.linear_gradient("L").convert("RGB")
    batch = torch.tensor(np.stack([np.asarray(transform(image)) for image in images]))
    calls: list[tuple[nn.Module, Tensor]] = []
    names = {m: name for name, m in network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    for layer in names:  # The network is a temporary copy, so the hooks need not be removed.
        layer.register_forward_hook(lambda layer, inputs, _: calls.append((layer, inputs[0])))
    with torch.no_grad():
        classifier = prepend_normalization(network, backbone.preprocessing)
        output = classifier(batch if backbone.preprocessing else batch.float())

    scores = output["logits"] if isinstance(output, dict) and "logits" in output else output
    if not calls or not isinstance(scores, Tensor) or scores.numel() < len(batch):
        return None, False
    layer, features = calls[-1]
    weight, bias = _get_parameters(layer)
    scores = scores.reshape(len(batch), -1)
    if features.numel() != len(batch) * len(weight) or scores.shape[1] != len(bias):
        return None, False
    logits = features.flatten(1) @ weight + bias
    # These final activations do not change the predicted class.
    candidates = logits, logits.softmax(1), logits.log_softmax(1), logits.sigmoid()
    matches = [torch.allclose(x, scores, 1e-3, 1e-4, equal_nan=True) for x in candidates]
    return names[layer] if any(matches) else None, matches == [False, False, False, True]


def _get_parameters(layer: nn.Module) -> tuple[Tensor, Tensor]:
    """Return a weight of shape `(input_count, output_count)`, and a bias that defaults to zero."""
    weight = layer.weight.detach().flatten(1).T
    return weight, weight.new_zeros(weight.shape[1]) if layer.bias is None else layer.bias.detach()


def _match_output_count(layer: Layer, original_count: int) -> Layer:
    """A single logit is that of the second of two classes."""
    is_binary = original_count == 1 and len(layer.bias) == 2
    return Layer(np.diff(layer.weight, axis=1), np.diff(layer.bias)) if is_binary else layer


def _replace_layer(network: nn.Module, name: str, replacement: Layer) -> int:
    """Overwrite a layer's parameters, and return its new number of outputs."""
    import torch
    from torch import nn

    layer = network.get_submodule(name)
    replacement = _match_output_count(replacement, len(layer.weight))
    weight, bias = replacement.weight.T, replacement.bias
    if layer.bias is None and bias.any():
        raise BncError(f"the adapted model needs a bias, which the layer {name} lacks")
    shape = len(bias), *layer.weight.shape[1:]
    layer.weight = nn.Parameter(torch.tensor(np.ascontiguousarray(weight, "f4")).view(shape))
    if layer.bias is not None:
        layer.bias = nn.Parameter(torch.tensor(bias, dtype=torch.float32))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(bias))
    return len(bias)


def _read_class_names(config: dict[str, Any], class_count: int) -> list[str] | None:
    """Append the output index to a name that repeats, as ImageNet's "crane" does."""
    config = {**config.get("pretrained_cfg", {}), **config}
    labels = next(filter(None, map(config.get, _LABEL_KEYS)), None)
    if not labels and "architecture" in config:  # timm omits ImageNet's names from its configs.
        from timm.data import ImageNetInfo, infer_imagenet_subset

        subset = infer_imagenet_subset({"num_classes": class_count})
        labels = ImageNetInfo(subset).label_descriptions() if subset else None
    if labels and isinstance(labels, dict):
        by_index = {str(index): name for index, name in labels.items()}
        name_count = 2 if class_count == 1 and "1" in by_index else class_count
        is_indexed = not by_index.keys().isdisjoint(map(str, range(class_count)))
        labels = [by_index.get(str(index), index) for index in range(name_count) if is_indexed]
    if not isinstance(labels, list | tuple):
        return None
    if class_count == len(labels) == 1:
        labels = [f"not {labels[0]}", *labels]
    if len(labels) != max(class_count, 2):
        return None
    names = [str(name).strip() or str(index) for index, name in enumerate(labels)]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def _read_descriptions(config: dict[str, Any], classes: list[str]) -> dict[str, str]:
    """Read timm's `label_descriptions`, which are a list, or a mapping from name or index."""
    texts = {**config.get("pretrained_cfg", {}), **config}.get("label_descriptions")
    if isinstance(texts, list):
        texts = {str(index): text for index, text in enumerate(texts)}
    if not isinstance(texts, dict):
        return {}
    pairs = ((x, texts.get(x) or texts.get(str(index))) for index, x in enumerate(classes))
    return {name: text for name, text in pairs if isinstance(text, str) and text != name}


def _restore_dtype(network: nn.Module, directory: Path) -> None:
    """Cast to a 16-bit type if that is the only float type of the weights in `directory`."""
    import torch
    from safetensors import safe_open

    dtypes = set()
    for file_name in weights.list_weight_files(directory):
        with safe_open(directory / file_name, "pt") as file:
            dtypes |= {file.get_slice(name).get_dtype() for name in file.offset_keys()}
    float_dtypes = dtypes & {"F16", "BF16", "F32"}
    if float_dtypes in ({"F16"}, {"BF16"}):
        network.to(torch.float16 if "F16" in float_dtypes else torch.bfloat16)


def _update_timm_config(
    directory: Path, classes: list[str], descriptions: Mapping[str, str]
) -> dict[str, Any]:
    """Keep the config's own entries about the classes, unless the classes have changed."""
    config = weights.read_config(directory)
    names = _read_class_names(config, len(classes))
    has_names = any(key in config or key in config.get("pretrained_cfg", {}) for key in _LABEL_KEYS)
    if has_names and names == classes and config.get("num_classes") == len(classes):
        return config
    for section in config, config.get("pretrained_cfg", {}), config.get("model_args") or {}:
        for key in *_LABEL_KEYS, "label2id":
            section.pop(key, None)
        section |= {key: len(classes) for key in ("num_classes", "num_labels") if key in section}
    if any(name in descriptions for name in classes):
        config["label_descriptions"] = {name: descriptions.get(name, name) for name in classes}
    return config | {"num_classes": len(classes), "label_names": classes}
