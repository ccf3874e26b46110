"""Load a file of weights into a timm or torchvision architecture, and write it back.

The file may wrap its state dict, prefix its keys, and name its last layer differently. Every
weight must be accounted for, since a network that lacks some of them still runs.
Importing this module imports torch.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from bnc._utils.logging import logger, silence_libraries, summarize_error
from bnc.backbones.pickles import dump_pickle, load_pickle
from bnc.backbones.spec import Backbone
from bnc.backbones.weights import get_weights_file, is_safetensors_file
from bnc.errors import BncError

type _Container = dict[Any, Any]

# A prime that is no layer's width, so that the layers which depend on the class count stand out.
_MARKER_CLASS_COUNT = 1009
_MAX_NESTING = 3
_WRAPPER_MODULE = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # DataParallel and torch.compile.
_AVERAGED_COPY = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])", re.IGNORECASE)
_TRAINING_STATE = re.compile(r"loss|criterion|metric|class_weight|pos_weight", re.IGNORECASE)
_NAME_KEYS = ("classes", "class_names", "label_names", "class_to_idx", "idx_to_class")
_COUNT_KEYS = ("num_classes", "n_classes", "num_labels")
_ONNX_REMEDY = "export your network with torch.onnx.export, and import that file"


@dataclass(frozen=True)
class StateDictFile:
    """A file of weights, matched to a network.

    Attributes:
        path: The file.
        content: Everything in it.
        state: The dictionary in `content` that holds the network's weights.
        keys: The key in `state` of each of the network's parameters and buffers, by its name.
        network: The architecture with those weights, in float32.
    """

    path: Path
    content: _Container
    state: _Container
    keys: dict[str, str]
    network: nn.Module

    @property
    def labels(self) -> object:
        """The class names saved beside the weights, as a list or by index; or None."""
        sections = _list_sections(self.content)
        names: Any = next((x[key] for x in sections for key in _NAME_KEYS if key in x), None)
        return {index: name for name, index in names.items()} if _is_by_name(names) else names

    def report_unused_weights(self) -> None:
        """Log which weights were chosen, if the file also holds others."""
        key_count = sum(len(_select_tensors(state)) for _, state in _find_states(self.content))
        if key_count >= 2 * len(self.keys):
            location = next(name for name, x in _find_states(self.content) if x is self.state)
            first_key = next(iter(self.keys.values()))
            logger.info("Of the weights in the file, using those from %s%s", location, first_key)


def load_state_dict_file(backbone: Backbone) -> StateDictFile:
    """Build a backbone's architecture, with the class and channel counts of its weights.

    Args:
        backbone: Gives the file, the architecture and the input size.

    Returns:
        The file's content, and a new network.

    Raises:
        BncError: If the architecture is unknown, or the weights do not fit it exactly.
    """
    assert backbone.architecture and backbone.preprocessing
    path = get_weights_file(backbone)
    network = _build_network(backbone.architecture, backbone.preprocessing.crop)
    content = _read_content(path)
    try:
        state, keys = _match_weights(content, network)
        weights = {name: state[key] for name, key in keys.items()}
        _resize_layers(network, weights)
    except BncError as error:
        raise BncError(f"{path.name} does not fit {backbone.architecture}: {error}") from error
    values = network.state_dict()  # It carries the version metadata that some layers require.
    values.update(weights)
    network.load_state_dict(values)
    return StateDictFile(path, content, state, keys, network)


def save_state_dict_file(
    file: StateDictFile, changed: Sequence[str], classes: list[str], output_path: Path
) -> None:
    """Write a file of the same format, with the same keys and data types.

    Args:
        file: The original, whose `network` has been modified. Its `content` is updated.
        changed: The prefixes of the names of the parameters and buffers to write.
        classes: The names of the network's outputs, which replace any in the file.
        output_path: The file to create.
    """
    values, output_count = file.network.state_dict(), len(classes)
    for name, key in file.keys.items():
        if name.startswith(tuple(changed)):
            file.state[key] = values[name].to(file.state[key].dtype)
            if name.endswith(".weight"):
                output_count = len(values[name])
    for section in _list_sections(file.content):
        section |= {key: output_count for key in _COUNT_KEYS if type(section.get(key)) is int}
        for key in section.keys() & _NAME_KEYS:
            if _is_by_name(section[key]):
                section[key] = {name: index for index, name in enumerate(classes)}
            elif isinstance(section[key], dict):
                section[key] = dict(enumerate(classes))
            elif isinstance(section[key], list | tuple):
                section[key] = type(section[key])(classes)
    if is_safetensors_file(file.path):
        with safetensors.safe_open(file.path, "pt") as original:
            output_path.write_bytes(safetensors.torch.save(file.content, original.metadata()))
    else:
        output_path.write_bytes(dump_pickle(file.content))


def _build_network(architecture: str, size: tuple[int, int]) -> nn.Module:
    """Build an architecture with `_MARKER_CLASS_COUNT` outputs. Nothing is downloaded."""
    library, _, name = architecture.rpartition("/")
    options: dict[str, object] = {"num_classes": _MARKER_CLASS_COUNT}
    if library == "torchvision":
        from torchvision import models

        is_known, build = name in models.list_models(models), models.get_model
        if name in ("googlenet", "inception_v3"):
            raise BncError(f"weights do not record the transform_input of {name}; {_ONNX_REMEDY}")
        if name.startswith("vit_"):
            options["image_size"] = size[0]
    else:
        import timm

        is_known = library in ("", "timm") and timm.is_model(name)
        build, options["exportable"] = timm.create_model, True
        config = is_known and timm.get_pretrained_cfg(name.partition(".")[0])
        if config and config.fixed_input_size:
            options["img_size"] = size[0]
    if not is_known:
        raise BncError(
            f"unknown architecture {architecture!r}: give a timm name, such as resnet18, or "
            f"torchvision/NAME; for any other, {_ONNX_REMEDY}"
        )
    try:
        with silence_libraries(), torch.random.fork_rng(devices=[]):
            return build(name, **options)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        reason = summarize_error(error)
        raise BncError(f"cannot build {architecture} for {size[0]} pixels: {reason}") from error


def _read_content(path: Path) -> _Container:
    if is_safetensors_file(path):
        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise BncError(f"{path} is truncated or damaged: {summarize_error(error)}") from error
    content = load_pickle(path)
    if not isinstance(content, dict) or not any(_find_states(content)):
        raise BncError(f"{path} holds no state dict; save model.state_dict(), and not the model")
    return content


def _find_states(content: _Container, location: str = "") -> Iterator[tuple[str, _Container]]:
    """Yield each nested dictionary that holds tensors, with the keys that lead to it."""
    if _select_tensors(content):
        yield location, content
    for key, value in content.items():
        if isinstance(key, str) and isinstance(value, dict) and location.count("/") < _MAX_NESTING:
            yield from _find_states(value, f"{location}{key}/")


def _select_tensors(state: _Container) -> dict[str, str]:
    """Return the key of each tensor, by that key without the names of wrapper modules."""
    keys = (key for key, value in state.items() if isinstance(key, str) and torch.is_tensor(value))
    return {_WRAPPER_MODULE.sub("", key): key for key in keys}


def _match_weights(content: _Container, network: nn.Module) -> tuple[_Container, dict[str, str]]:
    """Find the one copy of the network in a file. An averaged copy is used only if it is alone."""
    expected = network.state_dict()
    first_name = next(iter(expected))
    candidates = []
    for location, state in _find_states(content):
        names = _select_tensors(state)
        for prefix in (x.removesuffix(first_name) for x in names if x.endswith(first_name)):
            match_count = sum(prefix + name in names for name in expected)
            candidates.append((match_count, location + prefix, state, prefix))
    # A ResNet's first weight, `conv1.weight`, is also the suffix of a key in each of its blocks.
    max_count = max((x[0] for x in candidates), default=0)
    complete = [x[1:] for x in candidates if x[0] == max_count]
    copies = [x for x in complete if not _AVERAGED_COPY.search(x[0])] or complete
    if not copies:
        example = next(iter(_select_tensors(max((x for _, x in _find_states(content)), key=len))))
        raise BncError(
            f"no key ends in {first_name}, and the first is {example}; check --architecture, "
            f"which is torchvision/NAME for torchvision's, or {_ONNX_REMEDY}"
        )
    if len(copies) > 1:
        locations = " and ".join(location for location, _, _ in copies[:2])
        raise BncError(f"it holds several networks, under {locations}; save only one state dict")
    _, state, prefix = copies[0]
    other_prefixes = tuple(x[2] for x in complete if x[1] is state and x[2] != prefix)
    available = {
        k: v for k, v in _select_tensors(state).items() if not k.startswith(other_prefixes)
    }
    return state, _match_keys(state, available, prefix, expected)


def _match_keys(
    state: _Container, available: dict[str, str], prefix: str, expected: dict[str, Tensor]
) -> dict[str, str]:
    """Pair keys by name. The last layer may have any name, as in `fc.1` after a dropout."""
    keys = {name: available.pop(prefix + name) for name in expected if prefix + name in available}
    missing = [name for name in expected if name not in keys and "num_batches_tracked" not in name]
    # Scalars, and the class weights of a loss, are not part of the network.
    unused = [x for x in available.values() if state[x].ndim > bool(_TRAINING_STATE.search(x))]
    if missing and all(_is_output_parameter(expected[name]) for name in missing):
        for name in list(missing):
            suffix = name.rpartition(".")[2]
            matches = [key for key in unused if key.rpartition(".")[2] == suffix]
            if len(matches) == 1:
                keys[name] = matches[0]
                unused.remove(matches[0])
            if len(matches) == 1 or suffix == "bias":
                missing.remove(name)
    if unused:
        problem = f"the architecture has no {unused[0]}"
    elif missing:
        problem = f"it lacks {prefix}{missing[0]}"
    else:
        return keys
    raise BncError(f"{problem}; check --architecture or, if you changed layers, {_ONNX_REMEDY}")


def _is_output_parameter(parameter: Tensor) -> bool:
    return parameter.shape[:1] == (_MARKER_CLASS_COUNT,)


def _resize_layers(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """Give the output layers the weights' class count, and the first layer their channel count."""
    first_name = next(
        (name for name, x in network.named_modules() if isinstance(x, nn.Conv2d)), None
    )
    for name, parameter in network.state_dict().items():
        layer_name, _, attribute = name.rpartition(".")
        layer, is_output = network.get_submodule(layer_name), _is_output_parameter(parameter)
        if name not in weights:
            if is_output:
                layer.bias = None
            continue
        actual, expected = tuple(weights[name].shape), tuple(parameter.shape)
        if is_output:
            expected = *actual[:1], *expected[1:]
        elif name == f"{first_name}.weight" and actual[1:2] == (1,):
            expected = expected[0], 1, *expected[2:]
            layer.in_channels = 1
        if actual != expected:
            raise BncError(
                f"{name} has shape {actual}, not {expected}; check --architecture and "
                f"--image-size or, if you changed layers, {_ONNX_REMEDY}"
            )
        if actual != parameter.shape:
            setattr(layer, attribute, nn.Parameter(torch.empty(actual)))


def _list_sections(content: _Container) -> list[_Container]:
    """Return the dictionaries in which training scripts save class names and counts."""
    sections = content, *(content.get(key) for key in ("hyper_parameters", "config", "meta"))
    return [section for section in sections if isinstance(section, dict)]


def _is_by_name(names: object) -> bool:
    return isinstance(names, dict) and all(type(index) is int for index in names.values())
