"""Embed class names and other texts in the space of the backbone's pooled output."""

import hashlib
import re
from collections.abc import Mapping, Sequence

import numpy as np

from bnc._utils.arrays import normalize_rows
from bnc._utils.logging import track_progress
from bnc.backbones import Backbone
from bnc.backbones.text import encode_texts, get_text_cache_key
from bnc.errors import BncError
from bnc.features.cache import FeatureCache
from bnc.inputs import ClassDescription

TEMPLATES = (
    "a photo of a {}",
    "a close-up photo of a {}",
    "a blurry photo of a {}",
    "a black and white photo of a {}",
    "a low resolution image of a {}",
    "a product photo of a {}",
    "a photo of a {} in a shop",
    "a photo of a {} in an office",
    "a photo of a {} in a factory",
    "a photo of a {} on a street",
    "a photo of a {} in the wild",
    "a photo of a {} at night",
    "an underwater photo of a {}",
    "an aerial photo of a {}",
    "a satellite image of a {}",
    "a security camera image of a {}",
    "a thermal image of a {}",
    "a microscope image of a {}",
    "an x-ray of a {}",
    "a medical scan of a {}",
    "a scanned document of a {}",
    "a screenshot of a {}",
    "a diagram of a {}",
    "a 3D rendering of a {}",
    "a painting of a {}",
    "a cartoon of a {}",
    "a sketch of a {}",
    "clip art of a {}",
)
"""Prompt templates, one for each image domain. The first is the default."""


def embed_classes(
    backbone: Backbone, classes: Mapping[str, ClassDescription], features: np.ndarray | None = None
) -> np.ndarray:
    """Compute zero-shot class weights: the mean embedding of each class's prompts.

    Args:
        backbone: A backbone with a text tower.
        classes: The description of each class, by name.
        features: Image features, shape `(row_count, feature_count)`. If given, the prompts use
            the template that is most similar to the mean of their pooled columns.

    Returns:
        Unit rows, shape `(class_count, pooled_width)`.
    """
    template = TEMPLATES[0]
    if features is not None:
        domains = embed_texts(backbone, [text.replace(" of a {}", "") for text in TEMPLATES])
        pooled = features[:, : domains.shape[1]]
        template = TEMPLATES[(domains @ normalize_rows(pooled).mean(axis=0)).argmax()]
    prompts = [_build_prompts(template, name, details) for name, details in classes.items()]
    vectors = embed_texts(backbone, [text for texts in prompts for text in texts])
    starts = np.cumsum([0, *map(len, prompts[:-1])])
    return normalize_rows(np.add.reduceat(vectors, starts))


def embed_class_names(backbone: Backbone, class_names: Sequence[object]) -> np.ndarray | None:
    """Embed each class name in the default template.

    Args:
        backbone: Any backbone.
        class_names: The names, which are converted to strings.

    Returns:
        Unit rows, shape `(class_count, pooled_width)`, or None if there is no text tower.
    """
    if not backbone.has_text_tower:
        return None
    return embed_texts(backbone, [format_prompt(name) for name in class_names])


def format_prompt(class_name: object) -> str:
    """Fill in the default template.

    Args:
        class_name: The name, in which punctuation between words stands for a space.

    Returns:
        A prompt such as "a photo of a desk lamp".
    """
    return TEMPLATES[0].format(_separate_words(str(class_name)))


def embed_texts(backbone: Backbone, texts: Sequence[str]) -> np.ndarray:
    """Embed texts through the cache.

    Args:
        backbone: A backbone with a text tower.
        texts: The texts, which are truncated to the tower's context length.

    Returns:
        Unit rows, shape `(text_count, pooled_width)`.

    Raises:
        BncError: If `backbone` has no text tower.
    """
    if not backbone.has_text_tower:
        raise BncError(f"the backbone {backbone.name} cannot read text; siglip-base can")
    texts = [text.encode(errors="replace").decode() for text in texts]
    digests = {text: hashlib.sha256(text.encode()).digest() for text in texts}
    with FeatureCache(get_text_cache_key(backbone)) as cache:
        cached = {text: cache.get_vector(digest) for text, digest in digests.items()}
        vectors = {text: vector for text, vector in cached.items() if vector is not None}
        if missing := [text for text in digests if text not in vectors]:
            with track_progress("Reading class names", len(missing), "texts") as advance:
                for text, vector in zip(missing, encode_texts(backbone, missing), strict=True):
                    vectors[text] = vector
                    cache.put_vector(digests[text], vector)
                    advance(1)
    return normalize_rows(np.stack([vectors[text] for text in texts]))


def _separate_words(name: str) -> str:
    """The tokenizer deletes punctuation, which would join the words of a name."""
    return re.sub(r"[_-]|(?<=\w)[^\w\s'\x80-\U0010ffff]+(?=\w)", " ", name)


def _build_prompts(template: str, name: str, details: ClassDescription) -> list[str]:
    words, kind = _separate_words(name), _separate_words(details.kind)
    if kind.casefold() not in words.casefold():
        words += f" {kind}"
    return [template.format(words), *filter(None, [details.description])]
