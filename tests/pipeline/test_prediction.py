"""Writing predictions."""

import tracemalloc

import numpy as np
import pandas as pd

from bnc import Classifier


def test_writing_predictions_never_allocates_the_full_probability_matrix(tmp_path):
    rng = np.random.default_rng(0)
    weight, rows = rng.normal(size=(2000, 8)), rng.normal(size=(10_000, 8)).astype("f4")
    model = Classifier.from_linear((weight, np.zeros(2000)))
    tracemalloc.start()
    model.write_predictions(rows, tmp_path / "out.csv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(rows) * len(weight) / 2
    assert pd.read_csv(tmp_path / "out.csv").label.tolist() == model.predict(rows).tolist()
