"""Selecting a device and precision, and what needs the extra `torch`. The GPUs are mocks."""

import logging
import pickle
import sys

import numpy as np
import pytest
import torch
from backbones.helpers import embed_on_cpu

import bnc
from bnc import methods
from bnc.backbones import RuntimeConfig, extractor, resolve_backbone
from bnc.backbones.checkpoint import read_checkpoint
from bnc.backbones.extractor import Extractor, create_extractor
from bnc.errors import BncError

INSTALL_COMMAND = "pip install '.[torch]'"


@pytest.fixture
def gpu(monkeypatch, caplog):
    monkeypatch.setattr(extractor, "_may_have_gpu", lambda: True)
    caplog.set_level(logging.INFO, "bnc")
    extractor._select_gpu.cache_clear()
    yield
    extractor._select_gpu.cache_clear()


@pytest.fixture
def no_torch(monkeypatch, empty_cache):
    monkeypatch.setitem(sys.modules, "torch", None)
    for name in ("bnc.nn", "bnc.methods.shot"):
        monkeypatch.delitem(sys.modules, name, raising=False)


@pytest.mark.parametrize(
    "action",
    [
        lambda _: methods.get_method("shot"),
        lambda _: bnc.__getattr__("nn"),
        lambda _: resolve_backbone("resnet18.a1_in1k"),
        lambda directory: resolve_backbone(directory),
        lambda _: create_extractor(resolve_backbone("resnet50"), RuntimeConfig("auto", "cpu")),
        lambda _: create_extractor(resolve_backbone("siglip-base"), RuntimeConfig("fp32", "cpu")),
        lambda _: create_extractor(resolve_backbone("siglip-base"), RuntimeConfig("auto", "cuda")),
    ],
    ids=["method", "nn", "timm", "directory", "resnet50", "fp32", "cuda"],
)
def test_missing_torch_error_names_the_install_command(tiny_backbone, no_torch, action):
    with pytest.raises(BncError) as caught:
        action(tiny_backbone)
    (line,) = str(pickle.loads(pickle.dumps(caught.value))).splitlines()
    assert INSTALL_COMMAND in line


def test_unused_gpu_is_logged_once(gpu, no_torch, caplog):
    for name in ("siglip-base", "dinov2-small"):
        assert (
            create_extractor(resolve_backbone(name), RuntimeConfig("auto", "auto")).device == "cpu"
        )
    assert caplog.text.count(INSTALL_COMMAND) == 1


def test_gpu_without_kernels_falls_back_on_the_cpu(gpu, tiny, monkeypatch, caplog):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nmore advice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    assert create_extractor(tiny, RuntimeConfig("auto", "auto")) == Extractor(tiny, "int8", "cpu")
    assert "no kernel image" in caplog.text
    with pytest.raises(BncError, match=r"'cuda'.*no kernel image is available$"):
        create_extractor(tiny, RuntimeConfig("auto", "cuda"))


def test_cache_key_depends_on_the_device_type(tiny):
    keys = [Extractor(tiny, "fp32", device).key for device in ("cpu", "mps", "cuda", "cuda:1")]
    assert len(set(keys)) == 3 and keys[2] == keys[3]


def test_checkpoint_defaults_to_fp32_on_a_gpu(tiny, tiny_checkpoint, monkeypatch):
    imported = read_checkpoint(tiny_checkpoint).backbone
    monkeypatch.setattr(extractor, "_check_device", lambda *_: None)
    assert create_extractor(imported, RuntimeConfig("auto", "cuda")).precision == "fp32"
    assert create_extractor(imported, RuntimeConfig("fp16", "cuda")).precision == "fp16"
    assert create_extractor(tiny, RuntimeConfig("auto", "cuda")).precision == "fp16"


def test_unconvertible_network_falls_back_on_pytorch(tiny, make_images, tmp_path, monkeypatch):
    def raise_error(*_, **__):
        raise RuntimeError("unsupported operator")

    paths = make_images(2)
    expected = embed_on_cpu(paths, tiny, "fp32")
    monkeypatch.setenv("BNC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.onnx, "export", raise_error)
    np.testing.assert_allclose(embed_on_cpu(paths, tiny, "auto"), expected, atol=1e-5)
