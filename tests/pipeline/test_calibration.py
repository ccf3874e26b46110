"""Setting an operating point, and keeping it."""

import numpy as np
import onnxruntime
import pytest
from synthetic import GaussianClasses

import bnc
from bnc import BncError, Classifier


@pytest.fixture(scope="module")
def classes():
    return GaussianClasses(class_count=3, width=32, separation=3)


@pytest.fixture(scope="module")
def model(classes):
    return Classifier().fit(*classes.sample(100))


def calibrate_on_sample(model, sample, **objective):
    X, y = sample
    return model.calibrate(X, labels=dict(enumerate(y)), **objective)


@pytest.mark.parametrize("figure", ["recall", "precision"])
def test_the_requirement_holds_on_other_rows_and_not_by_a_trivial_answer(model, classes, figure):
    X, y = classes.sample(3000)
    results = []
    for _ in range(20):
        calibrated = calibrate_on_sample(model, classes.sample(150), **{f"min_{figure}": {0: 0.85}})
        is_predicted = calibrated.predict(X) == 0
        results.append((is_predicted[y == 0].mean(), np.mean(y[is_predicted] == 0)))
    required, other = np.array(results).T[:: 1 if figure == "recall" else -1]
    assert np.mean(required >= 0.85) >= 0.9
    assert other.mean() > 0.6


def test_a_cost_comes_close_to_that_of_the_best_threshold(model, classes):
    X, y = classes.sample([1000, 2000, 2000])
    calibrated = calibrate_on_sample(model, classes.sample([40, 80, 80]), miss_cost={0: 20})
    scores = model.predict_proba(X)[:, 0]
    flags = [model.predict(X) == 0, calibrated.predict(X) == 0]
    flags += [scores > threshold for threshold in np.quantile(scores, np.linspace(0, 1, 50))]
    before, after, *others = np.where(y == 0, 20 * ~np.array(flags), flags).sum(axis=1)
    assert after < 1.2 * min(others) < before


def test_too_few_labels_are_refused_with_the_number_to_add(model, classes):
    with pytest.raises(BncError, match=r"at least 29 .* there are 10\. .* --random -n 57`"):
        calibrate_on_sample(model, classes.sample(10), min_recall={0: 0.9})


@pytest.mark.parametrize(
    "objective",
    [{}, {"min_recall": {0: 0.9, 1: 0.9}}, {"min_recall": {0: 90}}, {"miss_cost": {0: np.nan}}],
)
def test_an_invalid_objective_is_refused(model, classes, objective):
    with pytest.raises(BncError, match=r"exactly one|must be"):
        calibrate_on_sample(model, classes.sample(5), **objective)


def test_the_model_file_and_the_export_keep_the_point(model, classes, tmp_path):
    X, y = sample = classes.sample(60)
    calibrate_on_sample(model, sample, miss_cost={0: 20}).save(tmp_path / "model.safetensors")
    loaded = bnc.load(tmp_path / "model.safetensors")
    loaded.export(tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"features": X})
    assert (exported.argmax(axis=1) == loaded.predict(X)).all()
    assert np.mean(loaded.predict(X) == 0) == loaded.operating_point_.class_mix["0"]
    assert loaded.operating_point_.class_mix["0"] > np.mean(model.predict(X) == 0)
    checked = loaded.check(X, labels=dict(enumerate(y)), min_accuracy=0.1)
    assert (checked.n_learnt, checked.gate.passed) == (180, False)


def test_calibrating_again_replaces_the_point_and_adapting_discards_it(model, classes, caplog):
    X, _ = sample = classes.sample(60)
    first = calibrate_on_sample(model, sample, miss_cost={1: 50})
    again, direct = (calibrate_on_sample(x, sample, min_recall={0: 0.9}) for x in (first, model))
    np.testing.assert_allclose(again.predict_proba(X), direct.predict_proba(X), atol=1e-4)
    adapted = again.adapt(X)
    assert adapted.operating_point_ is None
    assert caplog.text.count("set it again with `bnc calibrate --min-recall 0=0.9`") == 1
    np.testing.assert_array_equal(adapted.predict_proba(X), model.adapt(X).predict_proba(X))


def test_calibrating_is_not_reported_as_a_change_of_class_mix(model, classes):
    X, _ = sample = classes.sample(60)
    result = calibrate_on_sample(model.adapt(X), sample, miss_cost={0: 20}).check(X)
    assert result.earlier_class_mix == result.class_mix
