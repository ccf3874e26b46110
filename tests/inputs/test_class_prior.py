"""Reading a stated class prior."""

import numpy as np
import pandas as pd
import pytest

from bnc import BncError
from bnc.inputs.class_prior import read_class_prior

CLASSES = np.array(["defective", "functional"])


@pytest.mark.parametrize(
    "text",
    [
        "label,share\ndefective,5\nfunctional,95\n",
        "\ufeffShare,Label\r\n0.95,Functional\r\n0.05,defective\r\n,\r\n",
        "label;share\ndefective;0,05\nfunctional;0,95\n",
        "label\tshare\tnote\ndefective\t5 %\trare\nfunctional\t95%\t\n",
    ],
)
def test_a_table_gives_fractions_in_the_order_of_the_classes(text, tmp_path):
    (file := tmp_path / "prior.csv").write_bytes(text.encode())
    np.testing.assert_allclose(read_class_prior(file, CLASSES), [0.05, 0.95])


def test_a_mapping_and_a_data_frame_give_the_same_fractions():
    shares = {"functional": 3, "defective": 1}
    frame = pd.DataFrame(shares.items(), columns=["label", "share"])
    for source in shares, frame:
        np.testing.assert_allclose(read_class_prior(source, CLASSES), [0.25, 0.75])


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        ({"defective": 5}, "every class a share.*'functional'"),
        ({"defective": 5, "functional": 90, "dirty": 5}, "model lacks: 'dirty'"),
        ({"defective": 5, "Defective": 5, "functional": 90}, "repeats a class"),
        ({"defective": -1, "functional": 2}, "'defective'.*non-negative"),
        ({"defective": float("nan"), "functional": 2}, "non-negative"),
        ({"defective": "few", "functional": 2}, "'few'"),
        ({"defective": "60", "functional": "1,200"}, "thousands separator"),
        ({"defective": 0, "functional": 0}, "every share"),
        ([0.05, 0.95], "mapping or a table"),
    ],
)
def test_an_invalid_prior_is_refused(shares, message):
    with pytest.raises(BncError, match=message):
        read_class_prior(shares, CLASSES)
