"""What every method must do. Each entry of the registry in `bnc.methods` is tested here."""

import copy
import pickle
import random
from dataclasses import asdict

import numpy as np
import pytest
import safetensors.numpy
import torch

from bnc import Classifier, methods
from bnc.methods.base import SourceData, TargetData
from bnc.statistics import DomainStatistics

CLASS_COUNT, WIDTH = 4, 24


def sample_rows(row_count, seed, shift=0.0):
    labels = np.arange(row_count) % CLASS_COUNT
    noise = np.random.default_rng(seed).normal(shift, 1, (row_count, WIDTH))
    return (8 * np.eye(WIDTH)[labels] + noise).astype(np.float32), labels


# One row more than a whole number of batches, whether those hold 64 rows or 256.
TARGET, TARGET_LABELS = sample_rows(257, seed=1, shift=0.3)


def make_source():
    return SourceData(*sample_rows(513, seed=0), CLASS_COUNT, target=TARGET.copy())


def convert_to_arrays(state):
    if isinstance(state, DomainStatistics):
        return {name: np.array(value, order="C") for name, value in asdict(state).items()}
    return state


@pytest.fixture(scope="module", params=methods.METHOD_NAMES)
def method(request):
    return methods.get_method(request.param)


@pytest.fixture(scope="module")
def state(method):
    return method.train(make_source(), 0)


@pytest.fixture(scope="module")
def adapted(method, state):
    return method.adapt(state, TargetData(TARGET), 0).head


def test_small_shift_is_solved_before_and_after_adapting(method, state, adapted):
    for head in (method.build_head(state), adapted):
        probabilities = head.compute_probabilities(TARGET)
        assert probabilities.shape == (len(TARGET), CLASS_COUNT)
        assert (probabilities.argmax(axis=1) == TARGET_LABELS).mean() > 0.95


def test_same_seed_gives_the_same_head(method, adapted):
    repeated = method.adapt(method.train(make_source(), 0), TargetData(TARGET), 0).head
    np.testing.assert_array_equal(repeated.compute_logits(TARGET), adapted.compute_logits(TARGET))


def test_global_random_state_is_unchanged(method):
    def capture_random_state():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())
        )

    before = capture_random_state()
    state = method.train(make_source(), 5)
    method.build_head(state)
    method.adapt(state, TargetData(TARGET[:50]), 5)
    assert capture_random_state() == before


def test_adapting_needs_only_the_stored_state(method, adapted):
    source = make_source()
    state = method.train(source, 0)
    source.features[:], source.labels[:] = np.nan, 0
    stored = safetensors.numpy.load(safetensors.numpy.save(convert_to_arrays(state)))
    if method.uses_statistics:
        stored = DomainStatistics(**{k: v if v.ndim else v.item() for k, v in stored.items()})
    head = method.adapt(stored, TargetData(TARGET), 0).head
    np.testing.assert_allclose(
        head.compute_logits(TARGET), adapted.compute_logits(TARGET), atol=1e-3
    )


def test_state_size_is_independent_of_the_row_count(method):
    small, large = (
        convert_to_arrays(
            method.train(SourceData(*sample_rows(size, 0), CLASS_COUNT, target=TARGET), 0)
        )
        for size in (100, 200)
    )
    assert {k: v.shape for k, v in small.items()} == {k: v.shape for k, v in large.items()}


def test_adapting_modifies_neither_the_state_nor_the_target(method, state):
    original, target = copy.deepcopy(state), TARGET[:100].copy()
    method.adapt(state, TargetData(target), 0)
    np.testing.assert_equal(convert_to_arrays(state), convert_to_arrays(original))
    np.testing.assert_array_equal(target, TARGET[:100])


def test_prediction_is_independent_of_the_batch(adapted):
    alone = np.concatenate([adapted.compute_probabilities(row[None]) for row in TARGET[:8]])
    np.testing.assert_allclose(alone, adapted.compute_probabilities(TARGET)[:8], atol=1e-4)


def test_one_target_row_is_accepted(method, state):
    probabilities = method.adapt(state, TargetData(TARGET[1:2]), 0).head.compute_probabilities(
        TARGET[1:2]
    )
    assert np.isfinite(probabilities).all()
    assert probabilities.argmax() == TARGET_LABELS[1]


def test_one_source_row_per_class_is_accepted(method):
    state = method.train(SourceData(*sample_rows(CLASS_COUNT, 0), CLASS_COUNT, target=TARGET), 0)
    assert np.isfinite(method.adapt(state, TargetData(TARGET), 0).head.compute_logits(TARGET)).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_read_only_memory_map_is_accepted(method, state, dtype, tmp_path):
    target = TARGET[:100].astype(np.float16).astype(np.float32)
    np.save(tmp_path / "target.npy", target.astype(dtype))
    mapped = np.load(tmp_path / "target.npy", mmap_mode="r")
    expected = method.adapt(state, TargetData(target), 0).head.compute_probabilities(target)
    np.testing.assert_allclose(
        method.adapt(state, TargetData(mapped), 0).head.compute_probabilities(mapped),
        expected,
        atol=0.01,
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_disabled_gradients_do_not_change_the_result(method, adapted, mode):
    with mode():
        head = method.adapt(method.train(make_source(), 0), TargetData(TARGET), 0).head
    np.testing.assert_array_equal(head.compute_logits(TARGET), adapted.compute_logits(TARGET))


def test_the_state_type_matches_uses_statistics(method, state):
    assert isinstance(state, DomainStatistics) == method.uses_statistics


@pytest.mark.parametrize("name", methods.METHOD_NAMES)
def test_the_classifier_uses_the_head_that_adapt_returns(name):
    source, method = make_source(), methods.get_method(name)
    classifier = Classifier(method=name, random_state=0)
    classifier.fit(source.features, source.labels, target=TARGET)
    head = method.adapt(method.train(source, 0), TargetData(TARGET), 0).head
    np.testing.assert_array_equal(
        classifier.predict_proba(TARGET), head.compute_probabilities(TARGET)
    )
