"""Matching names to a model's classes."""

import numpy as np
import pytest

from bnc import BncError
from bnc.pipeline.classes import match_synonyms


def test_a_name_matches_a_synonym_unless_it_is_ambiguous():
    classes = np.array(["laptop, laptop computer", "crane (1)", "crane (2)", "notebook, laptop"])
    assert match_synonyms(["Laptop", "notebook", "mug"], classes).tolist() == [0, 3, -1]
    for names, message in (
        (["crane"], "could be any"),
        (["laptop", "laptop_computer"], "same class"),
    ):
        with pytest.raises(BncError, match=message):
            match_synonyms(names, classes)
