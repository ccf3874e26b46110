"""Batching, precision and tracing in PyTorch."""

import numpy as np
import pytest
import torch
from backbones.helpers import embed_on_cpu
from PIL import Image
from torch import nn
from torchvision import transforms

import bnc
from bnc._utils.arrays import normalize_rows
from bnc._utils.runtime import is_out_of_memory
from bnc.backbones import RuntimeConfig, resolve_backbone
from bnc.backbones.spec import ConversionError
from bnc.backbones.torch_runtime import run_network, trace_network
from bnc.errors import BncError
from bnc.features.embedding import embed_images
from bnc.inputs.images import UnreadableImageError

TRANSFORM = transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])
GPUS = [
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
    ),
    pytest.param(
        "mps", marks=pytest.mark.skipif(not torch.mps.is_available(), reason="no Apple GPU")
    ),
]


@pytest.fixture
def module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.ReLU())


def run_module(forward):
    module = type("Module", (torch.nn.Module,), {"forward": staticmethod(forward)})()
    return list(
        run_network(resolve_backbone(module, np.asarray), np.eye(5, dtype="f"), "cpu", False)
    )


def test_tf32_is_disabled_during_inference_and_restored():
    def forward(batch):
        seen.add(torch.backends.cudnn.conv.fp32_precision)
        return batch

    seen = set()
    run_module(forward)
    assert seen == {"ieee"} and torch.backends.cudnn.allow_tf32


def test_a_module_may_set_cudnn_flags():
    def forward(batch):
        with torch.backends.cudnn.flags(enabled=False):
            return batch

    assert len(run_module(forward)) == 5 and torch.backends.cudnn.allow_tf32


def test_mps_out_of_memory_reduces_the_batch_size():
    def forward(batch):
        if len(batch) > max_batch_size:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")
        return batch

    max_batch_size = 1
    np.testing.assert_array_equal(run_module(forward), np.eye(5))
    max_batch_size = 0
    with pytest.raises(BncError, match="does not fit in the memory") as raised:
        run_module(forward)
    assert not is_out_of_memory(raised.value)  # So the command prints it as it is.


@pytest.mark.parametrize("use_fp16", [False, True])
def test_pytorch_matches_onnx_runtime(tiny, make_images, use_fp16):
    paths, error = make_images(7), UnreadableImageError("damaged")
    inputs = [tiny.preprocessing.apply(Image.open(path)) for path in paths]
    results = list(run_network(tiny, [*inputs[:2], error, *inputs[2:]], "cpu", use_fp16))
    assert results.pop(2) is error
    expected = embed_on_cpu(paths, tiny, "fp32")
    np.testing.assert_allclose(results, expected, atol=1e-2 if use_fp16 else 1e-5)


def test_cuda_out_of_memory_reduces_the_batch_size():
    class SingleImageModule(nn.Module):
        def forward(self, batch):
            if len(batch) > 1:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
            return batch

    rows = np.eye(9, dtype=np.float32)
    results = run_network(
        resolve_backbone(SingleImageModule(), TRANSFORM), rows, "cpu", use_fp16=False
    )
    np.testing.assert_array_equal(list(results), rows)


def test_fp16_overflow_is_recomputed_in_fp32():
    rows, layer = np.full((2, 4), 1e6, np.float32), nn.Linear(4, 4)
    results = run_network(resolve_backbone(layer, TRANSFORM), rows, "cpu", use_fp16=True)
    np.testing.assert_allclose(list(results), layer(torch.tensor(rows)).detach(), rtol=1e-4)


@pytest.mark.parametrize("device", GPUS)
def test_gpu_features_match_the_cpu(device, tiny, module, make_images):
    paths = make_images(200)
    for backbone in (tiny, resolve_backbone(module, TRANSFORM)):
        fast = embed_images(paths, backbone, RuntimeConfig(device=device)).features
        exact = embed_on_cpu(paths, backbone, "fp32")
        assert (normalize_rows(fast) * normalize_rows(exact)).sum(1).min() > 0.999
    assert module[0].weight.device.type == "cpu"


@pytest.mark.parametrize("device", GPUS)
def test_model_trained_on_a_gpu_predicts_the_same_on_a_cpu(device, real_data):
    backbone, paths = (
        resolve_backbone("siglip-base"),
        sorted(map(str, real_data.glob("office31/webcam/*/*"))),
    )
    source = sorted(real_data.glob("office31/amazon/*/*"))
    features = embed_images(list(map(str, source)), backbone, RuntimeConfig(device=device)).features
    model = bnc.Classifier().fit(features, [path.parent.name for path in source])
    on_gpu, on_cpu = (
        model.predict(embed_images(paths, backbone, RuntimeConfig(device=d)).features)
        for d in (device, "cpu")
    )
    assert (on_gpu == on_cpu).mean() >= 0.99


def test_failed_trace_prints_nothing(capfd):
    class Spectrum(torch.nn.Module):
        def forward(self, rows):
            return torch.fft.fft(rows).abs()

    with pytest.raises(ConversionError, match="cannot be converted"):
        trace_network("spectrum", Spectrum(), np.ones(4, "f"))
    print("header")
    assert capfd.readouterr() == ("header\n", "")
