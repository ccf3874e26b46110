import pandas as pd
import pytest

from bnc.errors import BncError
from bnc.inputs import align_columns, read


def test_align_columns_matches_by_name_or_raises():
    dataset = read(pd.DataFrame({"Width (cm)": [1], "Length (cm)": [2]}), labelled=False)
    assert align_columns(dataset, ["length", "width"]).features.tolist() == [[2, 1]]
    for other in ["long", "wide"], ["Length (mm)", "Width (mm)"]:
        with pytest.raises(BncError, match="differ from the source's"):
            align_columns(dataset, other)
