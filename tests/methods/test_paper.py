"""`bnc`, `no-bn` and `cotrained` against the paper's recipe, written out in stock PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from bnc.methods.base import SourceData, TargetData
from bnc.methods.paper import BncMethod, CotrainedMethod

BNC, NO_BN, COTRAINED = BncMethod(), BncMethod(bn2=False), CotrainedMethod()
RNG = np.random.default_rng(0)
LABELS = np.arange(300) % 3
SOURCE = SourceData(RNG.normal(np.eye(12)[LABELS], 1).astype(np.float32), LABELS, 3)
TARGET = RNG.normal(np.eye(12)[LABELS[:280]] + 0.5, 1).astype(np.float32)
X, Y, T = map(torch.from_numpy, (SOURCE.features, LABELS, TARGET))


def build_reference_network(seed, bn2=True):
    torch.manual_seed(seed)
    first, second = nn.Linear(12, 512), nn.Linear(512, 3)
    for layer in (first, second):
        layer.weight.data.normal_(0, 0.02)
        layer.bias.data.zero_()
    network = nn.Sequential(first, nn.LeakyReLU(0.2), nn.BatchNorm1d(512), nn.Dropout(0.5), second)
    if bn2:
        network.append(nn.BatchNorm1d(3))[-1].weight.requires_grad_(False)
    return network


def train_five_epochs(network, row_count, compute_loss):
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    for _ in range(5):
        for rows in torch.randperm(row_count).split(256):
            optimizer.zero_grad()
            compute_loss(rows).backward()
            optimizer.step()


def compute_cross_entropy(network, rows):
    return -network(X[rows]).softmax(1)[range(len(rows)), Y[rows]].log().mean()


def compute_entropy(network, rows):
    return torch.distributions.Categorical(logits=network(T[rows])).entropy().mean()


def assert_logits_close(head, network):
    # Biases just before BN2 have gradients of pure rounding error, which Adam scales up.
    np.testing.assert_allclose(head.compute_logits(TARGET), network.eval()(T).detach(), atol=0.03)
    network.train()


@pytest.mark.parametrize(("method", "bn2"), [(BNC, True), (NO_BN, False)])
def test_two_phases_follow_the_recipe(method, bn2):
    state = method.train(SOURCE, 3)
    network = build_reference_network(3, bn2)
    train_five_epochs(network, len(X), lambda rows: compute_cross_entropy(network, rows))
    assert_logits_close(method.build_head(state), network)

    torch.manual_seed(4)
    train_five_epochs(network, len(T), lambda rows: compute_entropy(network, rows))
    assert_logits_close(method.adapt(state, TargetData(TARGET), 4).head, network)


def test_hyperparameters_are_taken_from_the_dataclass():
    def count_steps(method):
        return method.train(SOURCE, 0)["bn1.num_batches_tracked"]

    assert count_steps(BNC) == 5 * 2
    assert count_steps(BncMethod(epoch_count=2, batch_size=100)) == 2 * 3
    assert not BncMethod(learning_rate=0).train(SOURCE, 0)["fc1.bias"].any()


def test_cotraining_adds_both_losses_in_one_phase():
    def compute_loss(rows):
        target_rows = torch.randperm(len(T))[:256]
        return compute_cross_entropy(network, rows) + compute_entropy(network, target_rows)

    network = build_reference_network(3)
    train_five_epochs(network, len(X), compute_loss)
    state = COTRAINED.train(replace(SOURCE, target=TARGET), 3)
    assert_logits_close(COTRAINED.build_head(state), network)


def test_a_cotrained_model_adapts_further_only_to_new_data():
    state = COTRAINED.train(replace(SOURCE, target=TARGET), 0)
    same = COTRAINED.adapt(state, TargetData(TARGET[::-1]), 0).head
    np.testing.assert_array_equal(
        same.compute_logits(TARGET), COTRAINED.build_head(state).compute_logits(TARGET)
    )
    new = COTRAINED.adapt(state, TargetData(TARGET + 1), 0).head
    np.testing.assert_array_equal(
        new.compute_logits(TARGET),
        BNC.adapt(state, TargetData(TARGET + 1), 0).head.compute_logits(TARGET),
    )


def test_cotraining_on_one_target_row_works():
    state = COTRAINED.train(replace(SOURCE, target=TARGET[:1]), 0)
    assert np.isfinite(COTRAINED.build_head(state).compute_logits(TARGET)).all()


def test_another_seed_gives_other_logits():
    first, second = (
        BNC.build_head(BNC.train(SOURCE, seed)).compute_logits(TARGET) for seed in (0, 1)
    )
    assert np.abs(first - second).max() > 0.1


@pytest.mark.parametrize("row_count", [1, 257])
def test_a_last_batch_of_one_row_does_not_collapse_the_predictions(row_count):
    # Wide and all positive, as a ResNet's features are, so that one step moves every row alike.
    rng, labels = np.random.default_rng(0), np.arange(500) % 10
    features = np.abs(rng.normal(rng.normal(0, 0.5, (10, 1024))[labels], 1)).astype(np.float32)
    state = BNC.train(SourceData(features, labels, 10), 0)
    head = BNC.adapt(state, TargetData(features[:row_count]), 0).head
    assert (head.compute_logits(features).argmax(axis=1) == labels).mean() > 0.9
