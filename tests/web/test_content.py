"""Class names on a page."""

import pytest

from bnc.web.content import shorten_names


@pytest.mark.parametrize("max_length", [18, 24, 60])
def test_long_names_with_a_common_stem_stay_distinct(max_length):
    stem = "Tomato leaf, photographed in the field, with the symptoms of a disease: "
    names = [f"{stem}{x} blight, confirmed by a laboratory" for x in ("early", "late")]
    shortened = shorten_names([*names, f"{stem}rust", "healthy"], max_length)
    assert len(set(shortened.values())) == 4
    assert max(map(len, shortened.values())) <= max_length
    assert ("early" in shortened[names[0]], shortened["healthy"]) == (True, "healthy")
