import copy
import math

import pytest
import torch
from torch import nn

from bnc.nn import BNCHead, entropy


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def trace_layers(head):
    order = []
    for layer in head.children():
        layer.register_forward_hook(lambda layer, _, output: order.append((layer, output.shape[1])))
    head(torch.randn(4, 20))
    return order


def test_layers_run_in_the_papers_order_and_widths():
    kinds = [nn.Linear, nn.LeakyReLU, nn.BatchNorm1d, nn.Dropout, nn.Linear, nn.BatchNorm1d]
    layers, widths = zip(*trace_layers(BNCHead(20, 7)), strict=True)
    assert all(isinstance(layer, kind) for layer, kind in zip(layers, kinds, strict=True))
    assert widths == (512, 512, 512, 512, 7, 7)
    assert (layers[1].negative_slope, layers[3].p) == (0.2, 0.5)


def test_initial_weights_have_std_0_02_and_biases_are_zero():
    head = BNCHead(2048, 65)
    for layer in (head.fc1, head.fc2):
        assert layer.weight.std().item() == pytest.approx(0.02, rel=0.02)
        assert not layer.bias.any()


def test_bn2_learns_a_shift_but_no_scale():
    head = BNCHead(20, 3)
    assert [name for name, _ in head.bn2.named_parameters()] == ["bias"]
    head.bn2.bias.data = torch.tensor([1.0, 2.0, 3.0])
    logits = head(torch.randn(64, 20))
    torch.testing.assert_close(logits.mean(dim=0), head.bn2.bias)
    torch.testing.assert_close(logits.std(dim=0, correction=0), torch.ones(3), atol=1e-3, rtol=0)


def test_running_statistics_have_momentum_0_1():
    norm = BNCHead(20, 2).bn2
    norm(torch.tensor([[9.0, 19.0], [11.0, 21.0]]))
    torch.testing.assert_close(norm.running_mean, torch.tensor([1.0, 2.0]))
    assert norm.eps == 1e-5


def test_the_ablation_lacks_only_bn2():
    missing = BNCHead(20, 3).state_dict().keys() - BNCHead(20, 3, bn2=False).state_dict().keys()
    assert {name.split(".")[0] for name in missing} == {"bn2"}


def test_a_batch_of_one_row_has_a_gradient_only_for_the_bn2_bias():
    head = BNCHead(20, 3)
    entropy(head(torch.randn(1, 20))).backward()
    assert [name for name, weight in head.named_parameters() if weight.grad.any()] == ["bn2.bias"]
    assert not head.bn2.running_mean.any()


def test_entropy_matches_the_closed_form():
    logits = torch.tensor([[0.5, 0.25, 0.25], [1 / 3, 1 / 3, 1 / 3]]).log() + 5
    assert entropy(logits).item() == pytest.approx((1.5 * math.log(2) + math.log(3)) / 2)


def test_entropy_of_a_certain_prediction_is_zero_not_nan():
    assert entropy(torch.tensor([[1e4, -1e4]])).item() == 0


def test_head_trains_in_a_standard_loop_and_survives_deepcopy():
    labels = torch.arange(90) % 3
    features = torch.randn(90, 8) + 6 * torch.eye(8)[labels]
    model = nn.Sequential(nn.Linear(8, 16), BNCHead(16, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()
    assert (copy.deepcopy(model).eval()(features).argmax(dim=1) == labels).float().mean() > 0.95
