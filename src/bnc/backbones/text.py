"""Embed texts with the text tower of a SigLIP backbone."""

import string
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bnc._utils.runtime import (
    MODEL_LIBRARIES,
    count_available_cores,
    open_thread_pool,
    require_torch,
)
from bnc.backbones import onnx_runtime
from bnc.backbones.spec import Backbone, find_catalogue_entry
from bnc.backbones.weights import TOKENIZER_FILES, get_weights_directory, wrap_load_errors

_TORCH_BATCH_SIZE = 8
_PUNCTUATION_TABLE = str.maketrans("\N{LOWER ONE EIGHTH BLOCK}", " ", string.punctuation)


def encode_texts(backbone: Backbone, texts: list[str]) -> Iterator[np.ndarray]:
    """Run a text tower: in int8 for the catalogue, where it is validated, and otherwise in PyTorch.

    Args:
        backbone: A backbone with `has_text_tower`.
        texts: The texts, which are truncated to the tower's length.

    Returns:
        An iterator of one unnormalized vector per text, in the space of the image features.
    """
    if find_catalogue_entry(backbone):
        path = onnx_runtime.prepare_graph(backbone, onnx_runtime.TEXT_VARIANT)
        return _encode_with_onnx(path, get_weights_directory(backbone), texts)
    require_torch(f"reading class names with {backbone.name}", *MODEL_LIBRARIES)
    return _encode_with_torch(get_weights_directory(backbone), texts)


def get_text_cache_key(backbone: Backbone) -> str:
    """Name the cache of a backbone's text vectors.

    Args:
        backbone: A backbone with `has_text_tower`.

    Returns:
        A key that covers everything that a vector depends on, other than the text.
    """
    return onnx_runtime.get_cache_key(backbone, onnx_runtime.TEXT_VARIANT)


def _encode_with_onnx(path: Path, directory: Path, texts: list[str]) -> Iterator[np.ndarray]:
    session = onnx_runtime.load_session(path, thread_count=1)
    tokenize = _load_tokenizer(directory, length=session.get_inputs()[0].shape[0])

    def encode_text(text: str) -> np.ndarray:
        return session.run(None, {"tokens": tokenize(text)})[0][0]

    core_count = count_available_cores()
    with open_thread_pool(core_count) as pool:
        yield from pool.map(encode_text, texts, buffersize=4 * core_count)


def _load_tokenizer(directory: Path, length: int) -> Callable[[str], np.ndarray]:
    """Match `transformers.SiglipTokenizer`, except that `</s>` and `<unk>` are plain text."""
    from sentencepiece import SentencePieceProcessor

    with wrap_load_errors(directory):
        model = SentencePieceProcessor(model_proto=(directory / TOKENIZER_FILES[0]).read_bytes())

    def tokenize(text: str) -> np.ndarray:
        # SigLIP was trained on lower case without punctuation, padded with its end token.
        words = text.lower().translate(_PUNCTUATION_TABLE).split()
        tokens = model.encode(" ".join(words))[: length - 1]
        return np.array(tokens + [model.eos_id()] * (length - len(tokens)), np.int64)

    return tokenize


def _encode_with_torch(directory: Path, texts: list[str]) -> Iterator[np.ndarray]:
    import torch
    from transformers import SiglipTextModel, SiglipTokenizer

    from bnc.backbones.networks import load_transformers_model
    from bnc.backbones.torch_runtime import configure_inference

    with wrap_load_errors(directory):
        tokenizer = SiglipTokenizer.from_pretrained(directory, split_special_tokens=True)
        tower = load_transformers_model(SiglipTextModel, directory)
    # SigLIP pools its last position, and was trained with padding to full length and no mask.
    length = tower.config.max_position_embeddings
    tokens = tokenizer(texts, padding="max_length", max_length=length, truncation=True).input_ids
    for batch in torch.tensor(tokens).split(_TORCH_BATCH_SIZE):
        with configure_inference():
            vectors = tower(batch).pooler_output.numpy()
        yield from vectors
