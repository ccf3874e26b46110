"""Static quantization of convolutions."""

import numpy as np
import pytest
import torch
from backbones.helpers import compute_relative_error
from torch import nn

from bnc.backbones import Preprocessing
from bnc.backbones.networks import _Normalize
from bnc.backbones.onnx_graph import TracedGraph, _quantize_columns
from bnc.backbones.onnx_runtime import _generate_probe_images, _run_graph
from bnc.backbones.quantize_cnn import _quantize_kernels, quantize_convolutions
from bnc.backbones.torch_runtime import trace_network

PREPROCESSING = Preprocessing((32, 32), False, (32, 32), "bilinear", (0.5,) * 3, (0.25,) * 3)


class EdgeCaseNetwork(nn.Module):
    """Groups, no bias, a dead channel, a map read before its ReLU, and a float-only operator."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2))
        self.inner = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 12, 1))
        self.shortcut = nn.Conv2d(8, 12, 1)
        self.grouped = nn.Conv2d(12, 12, 3, padding=1, groups=4, bias=False)
        self.last = nn.Conv2d(12, 16, 3, stride=2)
        nn.init.zeros_(self.last.weight[0].detach())
        nn.init.ones_(self.last.bias[:1].detach())

    def forward(self, images):
        maps = self.stem(images)
        maps = (self.inner(maps) + self.shortcut(maps)).relu()
        signed = self.grouped(maps)
        maps = nn.functional.max_pool2d(signed + signed.relu() + maps, 2).relu()
        return self.last(maps.tanh()).relu().mean((2, 3))


@pytest.mark.parametrize(
    ("include_first_block", "float_convolution_count"), [(False, 4), (True, 1)]
)
def test_quantized_convolutions_match_fp32(include_first_block, float_convolution_count):
    torch.manual_seed(0)
    images = _generate_probe_images(PREPROCESSING, round_count=3, seed=0)
    reference = trace_network(
        "edge cases", nn.Sequential(_Normalize(PREPROCESSING), EdgeCaseNetwork()).eval(), images[0]
    )
    graph = quantize_convolutions(
        TracedGraph(reference), images, _run_graph, include_first_block=include_first_block
    )
    assert TracedGraph(graph).operators.count("Conv") == float_convolution_count
    assert compute_relative_error(graph, reference, PREPROCESSING) < 0.02


def test_int8_weights_cannot_saturate_without_vnni():
    weight = np.random.default_rng(0).normal(0.5, size=(9 * 32, 500))
    levels, scale = _quantize_columns(weight)
    assert (np.abs(levels * scale - weight) <= scale / 2 + 1e-9).all()
    kernels, _ = _quantize_kernels(
        weight.reshape(3, 3, 32, 500).transpose(3, 2, 0, 1), np.zeros(500)
    )
    for columns in levels, kernels.transpose(2, 3, 1, 0):
        pairs = columns.astype(int).reshape(-1, 2, 500)
        assert 255 * pairs.clip(min=0).sum(1).max() < 2**15 > -255 * pairs.clip(max=0).sum(1).min()


def test_rounding_preserves_kernel_sums():
    weight = np.random.default_rng(0).normal(size=(16, 8, 3, 3))
    levels, scale = _quantize_kernels(weight, np.zeros(16))
    errors = levels - weight / scale[:, None, None, None]
    assert np.abs(errors).max() < 1 and np.abs(errors.sum(axis=(2, 3))).max() <= 0.5
