"""`auto` keeps the paper's gain on balanced targets, and loses no accuracy on any other."""

import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
from synthetic import GaussianClasses, load_pixel_digits

from bnc import Classifier
from bnc.benchmark import SCENARIOS, Domain, load_domains, run_on_features
from bnc.estimation.metrics import compute_calibration_error


def measure_accuracies(domains, methods, scenarios=tuple(SCENARIOS), seeds=3):
    accuracies = defaultdict(list)
    for run in run_on_features(domains, methods=methods, scenarios=scenarios, seeds=seeds):
        accuracies[run["method"], run["scenario"]].append(run["accuracy"])
    return {key: np.mean(values) for key, values in accuracies.items()}


def assert_safe(mean, margin=0.01):
    for scenario in SCENARIOS:
        assert mean["auto", scenario] >= mean["none", scenario] - margin, scenario


def build_gaussian_domains(classes, shifts, per_class=40):
    targets = [Domain(str(s), *classes.sample(per_class, s), is_source=False) for s in shifts]
    return [Domain("source", *classes.sample(30)), *targets]


@pytest.mark.parametrize("class_count", [2, 10, 30])
def test_no_scenario_loses_a_point_on_gaussian_classes(class_count):
    domains = build_gaussian_domains(
        GaussianClasses(class_count, class_count), shifts=(0, 0.3, 0.6)
    )
    assert_safe(measure_accuracies(domains, ["none", "auto"]))


@pytest.fixture(scope="module")
def digit_accuracies():
    source, targets, labels = load_pixel_digits()
    domains = [Domain("source", *source)]
    domains += [Domain(name, rows, labels, is_source=False) for name, rows in targets.items()]
    paper = measure_accuracies(domains, ["bnc"], ["full", "partial"], seeds=1)
    return measure_accuracies(domains, ["none", "auto"]) | paper


def test_digits_are_safe_and_gain_within_two_points_of_the_papers_method(digit_accuracies):
    mean = digit_accuracies
    assert_safe(mean)
    assert mean["auto", "full"] >= max(mean["none", "full"] + 0.1, mean["bnc", "full"] - 0.02)
    assert mean["bnc", "partial"] < mean["none", "partial"] - 0.1  # The paper's method does lose.


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="auto has 84.46%, and bnc 85.48%")
def test_digits_gain_within_one_point_of_the_papers_method(digit_accuracies):
    assert digit_accuracies["auto", "full"] >= digit_accuracies["bnc", "full"] - 0.01


@pytest.fixture(scope="module")
def pacs_accuracies(real_data):
    domains = load_domains(real_data / "pacs-third", backbone="resnet50", sources=["art_painting"])
    paper = measure_accuracies(domains, ["bnc"], ["full"])
    return measure_accuracies(domains, ["none", "auto"]) | paper


def test_photographs_are_safe_and_gain(pacs_accuracies):
    assert_safe(pacs_accuracies)
    assert pacs_accuracies["auto", "full"] >= pacs_accuracies["none", "full"] + 0.02


def test_photographs_gain_half_as_much_as_with_the_papers_method(pacs_accuracies):
    none, auto, paper = (pacs_accuracies[method, "full"] for method in ("none", "auto", "bnc"))
    assert auto - none >= (paper - none) / 2 > 0.02


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="auto has 68.0%, and bnc 69.4%")
def test_photographs_gain_within_one_point_of_the_papers_method(pacs_accuracies):
    assert pacs_accuracies["auto", "full"] >= pacs_accuracies["bnc", "full"] - 0.01


@pytest.mark.parametrize("separation", [4, 10, 100])
def test_unshifted_single_class_target_is_not_split(separation):
    classes = GaussianClasses(separation=separation)
    model, (X, y) = Classifier().fit(*classes.sample(50)), classes.sample(200)
    for label in range(3):
        rows, truth = X[y == label], y[y == label]
        assert model.adapt(rows).score(rows, truth) >= model.score(rows, truth)


def test_large_shift_is_corrected_with_a_hundred_classes():
    classes = GaussianClasses(class_count=100, width=128, separation=12)
    model, (X, y) = Classifier().fit(*classes.sample(10)), classes.sample(10, shift=1.5)
    assert model.score(X, y) < 0.7
    assert model.adapt(X).score(X, y) > 0.9


def test_adapted_model_generalizes_to_unseen_rows():
    classes = GaussianClasses(separation=10)
    model, unseen = Classifier().fit(*classes.sample(30)), classes.sample(50, shift=1.2)
    adapted = model.adapt(classes.sample(50, shift=1.2)[0])
    assert adapted.score(*unseen) > model.score(*unseen) + 0.1


def test_probabilities_are_calibrated_before_and_after_adapting():
    classes = GaussianClasses(separation=6)
    model, (X, y) = Classifier().fit(*classes.sample(100)), classes.sample(200)
    assert compute_calibration_error(model.predict_proba(X), y) < 0.05
    assert compute_calibration_error(model.adapt(X).predict_proba(X), y) < 0.05


def test_large_target_adapts_as_well_as_a_small_one():
    classes = GaussianClasses(width=32, separation=10)
    model, (X, y) = Classifier().fit(*classes.sample(30)), classes.sample(3000, shift=1)
    assert model.adapt(X).score(X, y) >= model.adapt(X[::20]).score(X, y) - 0.01


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("unknown", [False, True])
@pytest.mark.parametrize("kind", ["identical", "zero", "two distinct", "five rows", "one row"])
def test_degenerate_targets_give_finite_results(kind, unknown):
    X, y = GaussianClasses(class_count=3).sample(20)
    target = {
        "identical": np.tile(X[0], (30, 1)),
        "zero": 0 * X,
        "two distinct": np.tile(X[[0, -1]], (15, 1)),
        "five rows": X[::12],
        "one row": X[:1],
    }[kind]
    adapted = Classifier().fit(X, y).adapt(target, unknown=unknown)
    assert np.isfinite(adapted.predict_proba(X)).all()
    estimate = adapted.adaptation_.estimate
    assert 0 <= estimate.low <= estimate.accuracy <= estimate.high <= 1
    assert len(adapted.suggest(target, 3)) == min(3, len(target))


def test_unshifted_target_keeps_its_accuracy():
    """Styles that cut across the classes must not become the classes."""
    classes = GaussianClasses(class_count=5, separation=4)
    styles = 1.5 * classes.rng.normal(size=(6, 96))
    source, target = (
        (X + styles[classes.rng.integers(6, size=len(y))], y)
        for X, y in (classes.sample(200), classes.sample(200))
    )
    model = Classifier().fit(*source)
    adapted = model.adapt(target[0])
    assert adapted.adaptation_.estimate.shift == "none"
    assert adapted.score(*target) >= model.score(*target) - 0.01


@pytest.mark.parametrize("class_count", [2, 5])
def test_dominant_class_is_not_spread_over_the_rare_ones(class_count):
    classes, sizes = (
        GaussianClasses(class_count=class_count, separation=4),
        [400] + [20] * (class_count - 1),
    )
    model, (X, y) = Classifier().fit(*classes.sample(sizes)), classes.sample(sizes, shift=0.4)
    assert model.adapt(X).score(X, y) >= model.score(X, y) - 0.03


@pytest.mark.parametrize("name", ["blood", "solar"])
def test_imbalanced_real_shifts_are_safe(real_data, name):
    domains = load_domains(real_data / name, backbone="resnet50")
    assert_safe(measure_accuracies(domains, ["none", "auto"]), margin=0.03)


@pytest.mark.xfail(strict=True, reason="root finding and the logistic function come from SciPy")
def test_adapting_without_labels_imports_no_slow_scipy_module():
    script = """
import sys, numpy as np
from bnc.methods import get_method
from bnc.methods.base import SourceData, TargetData
method, rows = get_method("auto"), np.random.default_rng(0).random((40, 5))
method.adapt(method.train(SourceData(rows, np.arange(40) % 2, 2), 0), TargetData(rows), 0)
assert not {"scipy.optimize", "scipy.special"} & {*sys.modules}
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_building_a_head_and_predicting_do_not_import_scipy():
    script = """
import sys, numpy as np
from bnc.methods import get_method
from bnc.statistics import DomainStatistics
get_method("auto").build_head(DomainStatistics(np.eye(2), np.zeros(2))).predict(np.eye(2))
assert "scipy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
