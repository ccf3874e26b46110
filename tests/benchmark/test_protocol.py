from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from bnc import Classifier, methods
from bnc.benchmark.protocol import SCENARIOS, Domain, run_on_features, sample_scenario
from bnc.errors import BncError
from bnc.estimation.metrics import compute_calibration_error
from bnc.head import Head, Layer
from bnc.methods import baselines
from bnc.methods.base import AdaptationResult, Method

LABELS = np.repeat(np.arange(9), 100)
NAMES = np.array(["ant", "bee", "cat", "dog"])


def make_domain(name, classes=(0, 1, 2, 3), **options):
    labels = np.repeat(classes, 20)
    features = np.random.default_rng(len(name)).normal(np.eye(6)[labels], 0.05)
    return Domain(name, features, NAMES[labels], **options)


class Spy(Method):
    """Classifies by the source's class means, and records what it is given."""

    def __init__(self):
        self.sources, self.targets = [], []

    def train(self, source, seed):
        self.sources.append(source)
        means = [source.features[source.labels == n].mean(0) for n in range(source.class_count)]
        return {"means": np.array(means)}

    def build_head(self, state):
        return Head((Layer(state["means"].T, np.zeros(len(state["means"]))),))

    def adapt(self, state, target, seed):
        self.targets.append(target.features)
        return AdaptationResult(self.build_head(state))


@pytest.fixture
def spies(monkeypatch):
    spies = {"first": Spy(), "second": Spy()}
    for name, spy in spies.items():
        monkeypatch.setitem(methods._REGISTRY, name, ("baselines", name, {}))
        monkeypatch.setattr(baselines, name, lambda spy=spy: spy, raising=False)
    return spies


@pytest.mark.parametrize("method", ["auto", "none", "logistic", "bnc"])
def test_results_are_those_of_the_classifier(method):
    rng, labels = np.random.default_rng(0), np.arange(120) % 4
    source, target = rng.normal(2 * np.eye(6)[labels], 1, (2, 120, 6)).astype(np.float32)
    domains = [Domain("a", source, labels), Domain("b", target + 0.5, labels, is_source=False)]
    (result,) = run_on_features(domains, methods=[method], seeds=1)

    indices = sample_scenario("full", labels, "a to b", 0, 0)
    features, labels_in_order = domains[1].features[indices], labels[indices]
    classifier = Classifier(method=method).fit(source, labels).adapt(features)
    assert result["accuracy"] == classifier.score(features, labels_in_order)
    expected = compute_calibration_error(classifier.predict_proba(features), labels_in_order)
    assert result["calibration_error"] == pytest.approx(expected, abs=1e-6)


def test_every_ordered_pair_runs_and_each_source_trains_once_per_seed(spies):
    domains = [make_domain(name) for name in ("a", "bb", "ccc")]
    results = run_on_features(domains, methods=["first"], scenarios=["full", "partial"], seeds=2)
    assert len({(row["source"], row["target"]) for row in results}) == 6
    assert len(results) == 6 * 2 * 2
    assert len(spies["first"].sources) == 3 * 2
    assert all(source.target is None for source in spies["first"].sources)


def test_shifts_start_only_from_sources_and_carry_their_name_vectors(spies):
    domains = [make_domain("a", name_vectors=np.eye(4, 6)), make_domain("bb", is_source=False)]
    (result,) = run_on_features(domains, methods=["first"], seeds=1)
    assert (result["source"], result["target"]) == ("a", "bb")
    assert spies["first"].sources[0].name_vectors is domains[0].name_vectors


def test_accuracy_and_calibration_are_scored_against_the_targets_labels(spies):
    target = make_domain("bb", is_source=False)
    target.labels[:20] = "dog"
    (result,) = run_on_features([make_domain("a"), target], methods=["first"], seeds=1)
    assert (result["n"], result["accuracy"]) == (80, 0.75)
    assert result["calibration_error"] == pytest.approx(0.75 - np.e / (np.e + 3), abs=0.03)


@pytest.mark.parametrize("seeds", [1, 3])
def test_noisy_scenarios_get_ten_draws_per_shift_and_all_methods_get_the_same(spies, seeds):
    domains = [make_domain("a"), make_domain("bb", is_source=False)]
    results = run_on_features(domains, methods=spies, scenarios=["single", "tiny"], seeds=seeds)
    assert min(Counter((row["method"], row["scenario"]) for row in results).values()) >= 10
    np.testing.assert_equal(spies["first"].targets, spies["second"].targets)
    assert len({target.tobytes() for target in spies["first"].targets}) >= 20


def test_a_method_that_needs_the_target_trains_on_each_sample_of_it(spies):
    spy = spies["first"]
    spy.needs_target = True
    run_on_features(
        [make_domain("a"), make_domain("bb")], methods=["first"], scenarios=["tiny"], seeds=1
    )
    np.testing.assert_equal([source.target for source in spy.sources], spy.targets)


def test_classes_are_matched_by_name_and_excluded_ones_are_logged(spies, caplog):
    results = run_on_features(
        [make_domain("a"), make_domain("bb", (1, 3))], methods=["first"], seeds=1
    )
    assert [(row["n"], row["accuracy"]) for row in results] == [(40, 1.0), (40, 1.0)]
    assert "'ant', 'cat'" in caplog.text


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (make_domain("bb", (2, 3)), {}, "a and bb have no class name in common"),
        (make_domain("bb", (0,)), {}, "bb needs two or more classes"),
        (
            replace(make_domain("bb"), features=np.ones((80, 5))),
            {},
            "6 features per row, but bb has 5",
        ),
        (make_domain("bb"), {"scenarios": ["half"]}, "unknown scenario 'half'"),
        (make_domain("bb"), {"methods": ["magic"]}, "unknown method 'magic'"),
        (make_domain("bb"), {"seeds": 0}, "one seed"),
    ],
)
def test_invalid_input_raises(other, options, message):
    with pytest.raises(BncError, match=message):
        run_on_features([make_domain("a", (0, 1)), other], **{"methods": ["bnc"], **options})


def count_class_sizes(scenario, labels=LABELS):
    sizes = np.bincount(labels[sample_scenario(scenario, labels, "a to b", 0, 0)])
    return sorted(sizes[sizes > 0], reverse=True)


def test_each_scenario_keeps_the_documented_row_counts():
    assert count_class_sizes("full") == [100] * 9
    assert count_class_sizes("long-tail") == [round(100 * 20 ** (-i / 8)) for i in range(9)]
    assert count_class_sizes("partial") == [100] * 3
    assert count_class_sizes("single") == [100]
    assert sum(count_class_sizes("tiny")) == 32


def test_small_targets_keep_their_minimum():
    labels = np.repeat(np.arange(4), 2)
    assert count_class_sizes("long-tail", labels) == [2, 1, 1, 1]
    assert count_class_sizes("partial", labels) == [2, 2]
    assert sum(count_class_sizes("tiny", labels)) == 8


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_draw_is_deterministic_and_has_no_duplicates(scenario):
    first, again, other = (
        sample_scenario(scenario, LABELS, "a to b", 0, n).tolist() for n in (0, 0, 1)
    )
    assert first == again != other
    assert len(set(first)) == len(first)


def test_the_order_of_rows_does_not_leak_the_labels():
    labels = LABELS[sample_scenario("full", LABELS, "a to b", 0, 0)]
    assert (labels[1:] == labels[:-1]).mean() < 0.2
