"""The wording of prompts."""

import pytest

from bnc.features import prompts
from bnc.inputs import ClassDescription


@pytest.mark.parametrize(
    ("name", "words"),
    [("Granny-Smith", "Granny Smith"), ("tv/monitor", "tv monitor"), ("cat's, x", "cat's, x")],
)
def test_punctuation_between_words_becomes_a_space(name, words):
    expected = f"a photo of a {words}"
    assert prompts.format_prompt(name) == expected
    assert prompts._build_prompts(prompts.TEMPLATES[0], name, ClassDescription()) == [expected]
