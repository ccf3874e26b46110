"""Resolve a name, a directory or a module to a `Backbone`."""

import copy
import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from bnc._utils.files import PathLike, atomic_write, check_reachable, get_backbone_directory
from bnc._utils.logging import summarize_error
from bnc._utils.runtime import MODEL_LIBRARIES, require_torch
from bnc.backbones.preprocessing import (
    Preprocessing,
    read_timm_preprocessing,
    read_transformers_preprocessing,
)
from bnc.backbones.spec import CATALOGUE, Backbone, BackboneSource, Pooling, Transform
from bnc.backbones.weights import (
    CONFIG_FILE,
    TOKENIZER_FILES,
    WEIGHTS_FILE,
    download_files,
    hash_directory,
    hash_weights_file,
    is_safetensors_file,
    is_timm_directory,
    list_weight_files,
    read_config,
    read_vision_config,
    wrap_load_errors,
)
from bnc.errors import BncError

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedConfig

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PYTORCH_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".tar", ".safetensors")
_FOREIGN_SUFFIXES = (".h5", ".hdf5", ".keras", ".pb", ".tflite", ".mlmodel", ".engine", ".pt2")
_MODEL_TYPES: dict[Pooling, str] = {
    "pooler": """
        beit bit clip_vision_model convnext convnextv2 dinov2 dinov2_with_registers
        dinov3_convnext dinov3_vit efficientnet focalnet hiera levit mobilenet_v1 mobilenet_v2
        regnet resnet siglip_vision_model swin swinv2
    """,
    # These have no pooler, or a dense one that neither pretraining nor classification trains.
    "class_token": "deit vit vit_mae vit_msn",
    "mean_token": "ijepa",
    "mean_map": "poolformer segformer",
}


def resolve_backbone(source: BackboneSource, preprocess: Transform | None = None) -> Backbone:
    """Identify a feature extractor. The weights of a catalogue name are not downloaded yet.

    Args:
        source: A catalogue name, a directory, a timm name or a module, tried in that order.
        preprocess: The transform of a module. It must be None for any other source.

    Returns:
        The backbone.

    Raises:
        BncError: If `source` is unknown or cannot be loaded.
    """
    if isinstance(source, Backbone):
        return source
    if not isinstance(source, str | os.PathLike):
        backbone = _copy_module(source, preprocess)
        _check_has_transform(backbone)
        from bnc.backbones.networks import get_transformers_config

        config = get_transformers_config(source)
        return replace(backbone, pooling=config and _select_pooling(config))
    _check_no_transform(source, preprocess)
    if isinstance(source, str) and source in CATALOGUE:
        return CATALOGUE[source].backbone
    if directory := _find_directory(source):
        revision, _ = hash_directory(directory)
        backbone = _cache_identity(f"folder {revision}", lambda: _identify(directory, revision))
        return replace(backbone, name=directory.name, location=str(directory))
    name = os.fspath(source).removeprefix("timm/")
    return _cache_identity(name, lambda: _identify_timm_model(name))


def locate_classifier(source: BackboneSource, preprocess: Transform | None = None) -> Backbone:
    """Find a trained classifier's weights, and download them if necessary, without loading them.

    Args:
        source: A file, a directory, a hub name, a timm name or a module.
        preprocess: The transform of a module. It must be None for any other source.

    Returns:
        The location and revision, with no `preprocessing` or `last_layer` yet.

    Raises:
        BncError: If `source` is unknown, or is a directory without safetensors weights.
    """
    if not isinstance(source, str | os.PathLike):
        return _copy_module(source, preprocess)
    _check_no_transform(source, preprocess)
    if directory := _find_directory(source):
        suffixes = *_PYTORCH_SUFFIXES, ".onnx"
        files = sorted(path for path in directory.iterdir() if path.suffix in suffixes)
        if files and not (directory / CONFIG_FILE).exists() and "adapter" not in files[0].name:
            raise BncError(f"{directory} has no {CONFIG_FILE}: pass a file, such as {files[0]}")
        pickles = [path for path in files if path.suffix not in (".safetensors", ".onnx")]
        if pickles and not (directory / list_weight_files(directory)[0]).exists():
            raise BncError(
                f"{directory} has no {WEIGHTS_FILE}, and {pickles[0].name} is a pickle, which can "
                "run code; save it as safetensors, or pass that file with --architecture"
            )
        revision, _ = hash_directory(directory)
        return Backbone(directory.name, "folder", str(directory), revision, None)
    if (path := Path(source).expanduser()).is_file():
        kind = _detect_file_format(path)
        return Backbone(path.name, kind, str(path.resolve()), hash_weights_file(path, kind), None)
    if path.suffix in (*_PYTORCH_SUFFIXES, ".onnx"):
        raise BncError(f"{source} does not exist")
    name = re.sub("^hf[-_]hub:", "", os.fspath(source))
    repository = name if "/" in name else _find_timm_repository(name)
    if not repository or not _HUB_NAME.fullmatch(repository):
        raise BncError(f"{name} is not a directory, a table, a timm name or a name on the hub")
    try:
        names = CONFIG_FILE, WEIGHTS_FILE
        snapshot = download_files(repository, "main", names, "import their directory")
    except BncError as error:
        raise BncError(f"there is no directory {name}, and bnc {error}") from error
    return Backbone(name, "hub", repository, snapshot.name, None)


def relocate_backbone(
    saved: Backbone | None, source: BackboneSource, preprocess: Transform | None = None
) -> Backbone | None:
    """Point a model's backbone at another copy of its weights.

    Args:
        saved: The model's backbone, or None if it was trained on bare features.
        source: The new location of the weights.
        preprocess: The transform of a module.

    Returns:
        `saved` at the new location, with its own preprocessing, pooling and statistics; or None if
        `source` has other weights. Without `saved`, the backbone that `source` resolves to.
    """
    is_name = isinstance(source, Backbone) or (
        isinstance(source, str) and (source in CATALOGUE or not Path(source).expanduser().exists())
    )
    # An imported classifier's directory or module need not be valid as a plain backbone.
    resolve = locate_classifier if saved and saved.last_layer and not is_name else resolve_backbone
    new = resolve(source, preprocess)
    if saved is None:
        return new
    is_local = new.source == "folder"
    revisions = hash_directory(Path(new.location)) if is_local else (new.revision,)
    if saved.revision not in revisions:
        return None
    if not saved.preprocessing:
        _check_has_transform(new)
    location_fields = "name", "source", "location", "module", "transform"
    return replace(saved, **{name: getattr(new, name) for name in location_fields})


def read_preprocessing(directory: Path) -> Preprocessing:
    """Read the preprocessing that a model was trained with.

    Args:
        directory: A timm or transformers model.

    Returns:
        The preprocessing.

    Raises:
        BncError: If it cannot be read, or is not supported.
    """
    with wrap_load_errors(directory):
        if is_timm_directory(directory):
            return read_timm_preprocessing(read_config(directory))
        channel_count = getattr(read_vision_config(directory), "num_channels", 3)
        if channel_count != 3:
            raise BncError(f"num_channels must be 3, for RGB images, got {channel_count}")
        return read_transformers_preprocessing(directory)


def _check_no_transform(source: PathLike, preprocess: Transform | None) -> None:
    if preprocess is not None:
        raise BncError(f"preprocess= requires an nn.Module; {source} defines its own preprocessing")


def _check_has_transform(backbone: Backbone) -> None:
    if not callable(backbone.transform):
        name = backbone.name
        raise BncError(f"the backbone {name} needs preprocess=, from a PIL image to a tensor")


def _detect_file_format(path: Path) -> Literal["state_dict", "onnx"]:
    """Go by the content where the format has a signature, since a suffix may say little."""
    if path.suffix.lower() in _FOREIGN_SUFFIXES:
        raise BncError(
            f"cannot import {path.suffix} files: export {path.name} to ONNX and import that, "
            "or import a table of its predictions"
        )
    with path.open("rb") as file:
        start = file.read(1 << 10)
    if is_safetensors_file(path) and b'"__metadata__":{"bnc":' in start:
        raise BncError(f"{path} is already a bnc model, which every other command takes")
    if is_safetensors_file(path) or start.startswith((b"PK\x03\x04", b"\x80")):
        return "state_dict"
    if path.suffix.lower() == ".onnx" or start.startswith(b"\x08"):  # The field `ir_version`.
        return "onnx"
    is_pointer = start.startswith(b"version https://git-lfs")
    problem = "a Git LFS pointer; run `git lfs pull`" if is_pointer else None
    raise BncError(f"{path} is {problem or 'not a PyTorch, safetensors or ONNX file, nor a table'}")


def _find_directory(source: PathLike) -> Path | None:
    path = Path(source).expanduser()
    check_reachable(path)
    return path.resolve() if source != "" and path.is_dir() else None


def _cache_identity(key: str, identify: Callable[[], Backbone]) -> Backbone:
    """Memoize `identify` on disk, since it imports torch and may need a connection."""
    path = get_backbone_directory() / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError):  # A missing or corrupt file is rewritten.
        return Backbone.from_dict(json.loads(path.read_text()))
    backbone = identify()
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(backbone.to_dict()))
    return backbone


def _identify(directory: Path, revision: str) -> Backbone:
    require_torch(f"the backbone in {directory}", *MODEL_LIBRARIES)
    with wrap_load_errors(directory):
        is_timm = is_timm_directory(directory)  # A timm model pools its own features.
        pooling = None if is_timm else _select_pooling(read_vision_config(directory))
    backbone = Backbone(
        directory.name, "folder", str(directory), revision, read_preprocessing(directory)
    )
    is_siglip = read_config(directory).get("model_type") == "siglip"
    has_tokenizer = all((directory / name).is_file() for name in TOKENIZER_FILES)
    return replace(backbone, has_text_tower=is_siglip and has_tokenizer, pooling=pooling)


def _identify_timm_model(name: str) -> Backbone:
    purpose = f"the backbone {name!r} is not a directory or a name from `bnc backbones`"
    require_torch(f"{purpose}; looking it up in timm", *MODEL_LIBRARIES)
    if not (repository := _find_timm_repository(name)):
        raise BncError(
            f"unknown backbone {name!r}: it is not {', '.join(CATALOGUE)}, "
            "a pretrained timm model or a directory"
        )
    remedy = "pass their directory as the backbone"
    snapshot = download_files(repository, "main", [CONFIG_FILE, WEIGHTS_FILE], remedy)
    return replace(_identify(snapshot, snapshot.name), name=name, source="hub", location=repository)


def _find_timm_repository(name: str) -> str | None:
    import timm

    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:  # A known architecture with an unknown tag.
        return None
    return config and config.hf_hub_id


def _select_pooling(config: PreTrainedConfig) -> Pooling:
    """Reject an unlisted architecture, since the wrong output gives poor features and no error."""
    if config.model_type == "segformer" and not config.reshape_last_stage:
        return "mean_token"
    for pooling, model_types in _MODEL_TYPES.items():
        if config.model_type in model_types.split():
            return pooling
    raise BncError(
        f"cannot determine which output of a {config.model_type} model holds the features; "
        "in Python, wrap it in an nn.Module that returns one row per image"
    )


def _copy_module(module: nn.Module, transform: Transform | None) -> Backbone:
    """Copy the caller's module, so that neither side's later changes affect the other."""
    require_torch("a network that is neither a name nor a directory")
    import torch

    name = type(module).__name__
    if not isinstance(module, torch.nn.Module):
        raise BncError(f"a backbone is a name, a directory or an nn.Module, not {name}")
    try:
        module = copy.deepcopy(module)
    except Exception as error:  # The module's attributes determine what copying raises.
        raise BncError(f"cannot copy the backbone {name}: {summarize_error(error)}") from error
    module = module.to("cpu", torch.float32).eval().requires_grad_(False)
    digest = hashlib.sha256()
    for value in module.state_dict().values():
        if torch.is_tensor(value) and not value.is_quantized:
            digest.update(value.contiguous().reshape(-1).view(torch.uint8).numpy())
    return Backbone(name, "module", "", digest.hexdigest(), None, False, module, transform)
