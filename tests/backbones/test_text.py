"""Tokenization and text vectors."""

from dataclasses import replace

import numpy as np
import pytest
import transformers

from bnc._utils.arrays import normalize_rows
from bnc.backbones import resolve_backbone
from bnc.backbones.text import _encode_with_torch, _load_tokenizer
from bnc.backbones.weights import get_weights_directory
from bnc.errors import BncError
from bnc.features import prompts
from bnc.features.embedding import embed_images
from bnc.features.prompts import embed_class_names, embed_texts, format_prompt
from bnc.inputs import ClassDescription

EDGE_CASE_TEXTS = [
    *("", " ", "?!", "Mug", "T-shirt (men's), 50%", "crème BRÛLÉE", "e\u0301clair", "İSTANBUL"),
    *("ΟΔΟΣ", "猫 と 犬", "🐈 cat", "ﬁsh ½ ™", "“quoted” — dash…", "a\tb\n c\u00a0d\u200be"),
    *("a\u2581b", "a\0b", "very long " * 80, "x" * 3000, "a " * 63, "a " * 62),
]


@pytest.fixture(scope="module")
def siglip_directory(real_data):
    return get_weights_directory(resolve_backbone("siglip-base"))


def test_tokens_match_transformers(siglip_directory):
    reference = transformers.SiglipTokenizer.from_pretrained(siglip_directory)
    tokenize, random = _load_tokenizer(siglip_directory, 64), np.random.default_rng(0)
    letters = sorted(set("".join(EDGE_CASE_TEXTS)))
    random_texts = ["".join(random.choice(letters, random.integers(1, 12))) for _ in range(500)]
    for text in [*EDGE_CASE_TEXTS, *map(format_prompt, EDGE_CASE_TEXTS), *random_texts]:
        expected = reference(text, padding="max_length", max_length=64, truncation=True).input_ids
        assert tokenize(text).tolist() == expected, repr(text)


def test_special_tokens_are_treated_as_plain_text(siglip_directory):
    tokenize = _load_tokenizer(siglip_directory, 64)
    assert tokenize("cat </s> <unk> dog").tolist() == tokenize("cat s unk dog").tolist()


def test_text_vectors_match_transformers(siglip_directory):
    texts = [*map(format_prompt, ["back_pack", "basophil", "Crème brûlée"]), "a cracked solar cell"]
    expected = normalize_rows(np.stack(list(_encode_with_torch(siglip_directory, texts))))
    assert (embed_texts(resolve_backbone("siglip-base"), texts) * expected).sum(1).min() > 0.998


def test_backbone_without_a_text_tower_rejects_texts(tiny):
    with pytest.raises(BncError, match="cannot read text"):
        embed_texts(tiny, ["a cat"])


def test_backbone_without_a_text_tower_has_no_class_embed_class_names(tiny):
    assert embed_class_names(tiny, ["cat", "dog"]) is None


def test_template_depends_only_on_the_pooled_columns(tiny_teacher, monkeypatch):
    def encode_randomly(_, texts):
        return (np.random.default_rng(list(text.encode())).normal(size=64) for text in texts)

    monkeypatch.setattr(prompts, "encode_texts", encode_randomly)
    backbone = replace(tiny_teacher, revision="random texts")  # It has its own cache entries.
    pooled = embed_texts(backbone, ["a sketch"])
    features = np.hstack([pooled, embed_texts(backbone, ["a diagram"])])
    actual = prompts.embed_classes(backbone, {"cat": ClassDescription()}, features)
    np.testing.assert_allclose(actual, embed_texts(backbone, ["a sketch of a cat"]), atol=1e-6)


def test_class_name_vectors_match_their_photographs_and_are_cached(real_data, monkeypatch):
    names, backbone = ["back_pack", "bike", "desk_lamp", "mug"], resolve_backbone("siglip-base")
    paths = [str(min((real_data / "office31/webcam" / name).iterdir())) for name in names]
    vectors = embed_class_names(backbone, names)
    assert (embed_images(paths, backbone.drop_views()).features @ vectors.T).argmax(1).tolist() == [
        0,
        1,
        2,
        3,
    ]
    monkeypatch.setattr(prompts, "encode_texts", None)
    np.testing.assert_array_equal(
        embed_class_names(backbone, ["mug", "desk lamp"]), vectors[[3, 2]]
    )
