"""A backbone's files of config and weights: downloading, hashing and reading them."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from bnc._utils.files import check_reachable, get_cache_directory
from bnc._utils.logging import silence_libraries, summarize_error
from bnc.backbones.spec import Backbone
from bnc.errors import BncError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
TOKENIZER_FILES = ("spiece.model", "tokenizer_config.json")
TIMM_WRAPPER = "timm_model"
"""The attribute that holds a timm network inside a transformers model."""

_MAX_TIMEOUT_SECONDS = 2_000_000  # epoll takes milliseconds in a signed 32-bit integer.
_UNSUPPORTED_WEIGHTS = {
    "pytorch_model.bin": "pytorch_model.bin is a pickle, which can run code",
    "pytorch_model.bin.index.json": "its weights are sharded pickles, which can run code",
}
_ADAPTER_FILE = "adapter_config.json"
_ADAPTER_PROBLEM = (
    "is a PEFT adapter, which lacks the base model's weights; "
    "call merge_and_unload().save_pretrained(directory) on it, and pass that directory"
)


def get_weights_directory(backbone: Backbone) -> Path:
    """Download a hub backbone's files if necessary, or verify those of a local one.

    Args:
        backbone: A backbone that is not a module.

    Returns:
        The directory that contains its config and weights.

    Raises:
        BncError: If the download fails, or the local directory is missing or has changed.
    """
    if backbone.source == "folder":
        directory = Path(backbone.location)
        check_reachable(directory)
        if not directory.is_dir():
            raise BncError(
                f"backbone directory {directory} does not exist; "
                "pass its new path as --backbone, or as bnc.load(file, backbone=directory)"
            )
        if backbone.revision not in hash_directory(directory):
            raise BncError(f"the backbone in {directory} has changed since the model was trained")
        return directory
    names = [CONFIG_FILE, WEIGHTS_FILE, *(TOKENIZER_FILES if backbone.has_text_tower else ())]
    directory = get_cache_directory() / "weights" / backbone.location / backbone.revision
    if all((directory / name).is_file() for name in names):  # Downloaded manually.
        return directory
    return download_files(backbone.location, backbone.revision, names, f"put them in {directory}")


def get_weights_file(backbone: Backbone) -> Path:
    """Verify the file of an imported state dict or ONNX graph.

    Args:
        backbone: A backbone for which `is_file` holds.

    Returns:
        Its path.

    Raises:
        BncError: If the file is missing or has changed.
    """
    path = Path(backbone.location)
    check_reachable(path)
    if not path.is_file():
        raise BncError(
            f"the imported file {path} does not exist; "
            "pass its new path as --backbone, or as bnc.load(file, backbone=path)"
        )
    if hash_weights_file(path, backbone.source) != backbone.revision:
        raise BncError(f"{path} has changed since it was imported")
    return path


def hash_weights_file(path: Path, source: str) -> str:
    """Hash an imported file.

    Args:
        path: The file.
        source: Its `Backbone.source`. The hash of an ONNX graph covers its external data.

    Returns:
        The revision.
    """
    paths = [path]
    if source == "onnx":
        from bnc.backbones.onnx_classifier import list_external_files

        paths += list_external_files(path)
    return hashlib.sha256(b"".join(map(hash_file, paths))).hexdigest()


def is_safetensors_file(path: Path) -> bool:
    """Detect the format by its content: an eight-byte length, followed by a JSON object.

    Args:
        path: A regular file.

    Returns:
        Whether it starts as a safetensors file does.
    """
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def list_weight_files(directory: Path) -> list[str]:
    """Name the safetensors files of a model.

    Args:
        directory: A timm or transformers model.

    Returns:
        The shards that its index lists, or else `WEIGHTS_FILE`. They may not exist.

    Raises:
        BncError: If the index is damaged.
    """
    if (directory / WEIGHTS_FILE).exists() or not (directory / INDEX_FILE).is_file():
        return [WEIGHTS_FILE]
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        names = sorted({*json.loads((directory / INDEX_FILE).read_bytes())["weight_map"].values()})
        if names and all(Path(x).name == x and x.endswith(".safetensors") for x in names):
            return names
    raise BncError(f"{directory / INDEX_FILE} is not an index of safetensors files beside it")


def download_files(repository: str, revision: str, names: Sequence[str], remedy: str) -> Path:
    """Download files into the hub cache. The hub client retries, and falls back on that cache.

    Args:
        repository: The model's name on the hub.
        revision: A branch or commit. All files come from the commit that the first resolves to.
        names: The files to download.
        remedy: What to do with manually downloaded files, for the error message.

    Returns:
        The snapshot directory, whose name is the commit.

    Raises:
        BncError: If the repository is unreachable, gated or missing, or lacks one of the files.
    """
    from huggingface_hub import constants, errors, hf_hub_download

    # The client reads the environment into these on import, and they override its arguments.
    for setting in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, setting, min(getattr(constants, setting), _MAX_TIMEOUT_SECONDS))
    if os.environ.get("HF_HUB_DISABLE_TELEMETRY") == "1":  # It may have been imported before bnc.
        constants.HF_HUB_DISABLE_TELEMETRY = True

    url = f"https://huggingface.co/{repository}"
    try:
        with silence_libraries():
            for name in names:
                if name == WEIGHTS_FILE:
                    directory = _download_weights(repository, revision)
                else:
                    directory = Path(hf_hub_download(repository, name, revision=revision)).parent
                revision = directory.name
    except Exception as error:  # The client lets the errors of its HTTP library propagate.
        if isinstance(error, errors.GatedRepoError):
            reason = f"it is gated; request access at {url}, then set HF_TOKEN to your token"
        elif isinstance(error, errors.RepositoryNotFoundError):
            reason = "the hub has no such repository; if it is private, set HF_TOKEN to your token"
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            reason = _describe_missing_file(repository, revision, name)
        else:
            # The client wraps every connection error in the same generic message.
            is_wrapped = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
            cause = summarize_error(is_wrapped or error)
            reason = f"get {', '.join(names)} from {url}/tree/{revision} and {remedy} ({cause})"
        raise BncError(f"cannot download {repository}: {reason}") from error
    return directory


def hash_directory(directory: Path) -> tuple[str, str]:
    """Hash the files that a local backbone's features depend on.

    Args:
        directory: Contains the config and weights.

    Returns:
        The revision, and the one that bnc 0.1 recorded, which covers fewer files.

    Raises:
        BncError: If the config or the weights are missing.
    """
    names = CONFIG_FILE, *list_weight_files(directory)
    for name in names:
        check_reachable(directory / name)
        if not (directory / name).is_file():
            if (directory / _ADAPTER_FILE).exists():
                raise BncError(f"{directory} {_ADAPTER_PROBLEM}")
            raise BncError(f"backbone directory {directory} has no {name}")

    def hash_files(*names: str) -> bytes:
        paths = [directory / name for name in names]
        return b"".join(hash_file(path) for path in paths if path.is_file())

    legacy = hash_files(*names, PROCESSOR_FILES[0], *TOKENIZER_FILES)
    added = hash_files(PROCESSOR_FILES[1], "special_tokens_map.json", "added_tokens.json")
    return hashlib.sha256(legacy + added).hexdigest(), hashlib.sha256(legacy).hexdigest()


def hash_file(path: Path) -> bytes:
    """Hash a file without loading it into memory.

    Args:
        path: A regular file.

    Returns:
        Its SHA-256 digest.
    """
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def read_config(directory: Path) -> dict[str, Any]:
    """Parse a model's config without importing its library.

    Args:
        directory: Contains `config.json`.

    Returns:
        The JSON object.
    """
    return json.loads((directory / CONFIG_FILE).read_bytes())


def read_vision_config(directory: Path) -> PreTrainedConfig:
    """Load a transformers config, with its defaults filled in.

    Args:
        directory: Contains `config.json`.

    Returns:
        The config of the model, or of its image tower if it has several.
    """
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    return getattr(config, "vision_config", config)


def is_timm_directory(directory: Path) -> bool:
    """Identify the library that saved a model.

    Args:
        directory: Contains `config.json`.

    Returns:
        True for timm, and False for transformers.
    """
    return "architecture" in read_config(directory)


def has_timm_wrapper(directory: Path) -> bool:
    """Detect a timm model that was saved with the keys of its transformers wrapper.

    Args:
        directory: Contains the weights.

    Returns:
        Whether their keys start with `TIMM_WRAPPER`.
    """
    with safe_open(directory / list_weight_files(directory)[0], "np") as file:
        return all(key.startswith(f"{TIMM_WRAPPER}.") for key in file.offset_keys())


@contextmanager
def wrap_load_errors(directory: Path) -> Iterator[None]:
    """Silence the libraries that load a directory, and give their many errors one type.

    Args:
        directory: The directory that the block loads, for the message.

    Yields:
        None: Inside the block.

    Raises:
        BncError: If the block raises any exception.
    """
    try:
        with silence_libraries():
            yield
    except Exception as error:
        reason = summarize_error(error)
        raise BncError(f"cannot load the backbone in {directory}: {reason}") from error


def _download_weights(repository: str, revision: str) -> Path:
    """Download `WEIGHTS_FILE` or, failing that, its shards. Return the snapshot directory."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(repository, INDEX_FILE, revision=revision), str):
        with suppress(errors.RemoteEntryNotFoundError):
            return Path(hf_hub_download(repository, WEIGHTS_FILE, revision=revision)).parent
    directory = Path(hf_hub_download(repository, INDEX_FILE, revision=revision)).parent
    for name in list_weight_files(directory):
        hf_hub_download(repository, name, revision=directory.name)
    return directory


def _describe_missing_file(repository: str, revision: str, name: str) -> str:
    """For missing weights, name the format that the repository has instead."""
    from huggingface_hub import hf_hub_download

    def has_file(file_name: str) -> bool:
        # Unlike `file_exists`, a dry run uses the clamped timeout.
        with suppress(Exception), silence_libraries():
            return bool(hf_hub_download(repository, file_name, revision=revision, dry_run=True))
        return False

    if name in (CONFIG_FILE, WEIGHTS_FILE) and has_file(_ADAPTER_FILE):
        return f"it {_ADAPTER_PROBLEM}"
    for alternative, problem in _UNSUPPORTED_WEIGHTS.items():
        if name == WEIGHTS_FILE and has_file(alternative):
            return (
                f"it has no {name}, and {problem}; load the model in its own library, "
                "save it as one safetensors file, and pass that directory"
            )
    return f"it has no {name}, which bnc requires of a timm or transformers model"
