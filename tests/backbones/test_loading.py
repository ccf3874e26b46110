"""Resolving names, directories and modules."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from backbones.helpers import (
    compute_cosines,
    embed_on_cpu,
    make_transformers_model,
)
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision import transforms

from bnc.backbones import Backbone, resolve_backbone
from bnc.backbones.onnx_runtime import prepare_graph
from bnc.backbones.weights import get_weights_directory, hash_directory
from bnc.errors import BncError
from bnc.features.embedding import embed_images

TRANSFORM = transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])


@pytest.fixture
def module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.ReLU())


def list_int8_operators(backbone):
    return {node.op_type for node in onnx.load(prepare_graph(backbone, "int8")).graph.node}


@pytest.mark.parametrize(
    ("kind", "int8_operator"),
    [
        ("siglip", "MatMulIntegerToFloat"),
        ("dinov2", "MatMulIntegerToFloat"),
        ("vit", "MatMulIntegerToFloat"),
        ("resnet", "QLinearConv"),
    ],
)
def test_transformers_directory_matches_the_library(
    kind, int8_operator, make_images, tmp_path, capfd
):
    torch.manual_seed(0)
    model, processor, forward = make_transformers_model(kind)
    model.eval().requires_grad_(False)
    # Initial norms and biases are ones and zeros, which would hide errors in folding them.
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.02)
    model.save_pretrained(tmp_path / kind)
    processor.save_pretrained(tmp_path / kind)
    paths = make_images(4)
    expected = forward(
        processor([Image.open(p) for p in paths], return_tensors="pt").pixel_values
    ).numpy()
    capfd.readouterr()

    backbone = resolve_backbone(tmp_path / kind)
    assert compute_cosines(embed_on_cpu(paths, backbone, "fp32"), expected).min() > 0.9999
    assert compute_cosines(embed_on_cpu(paths, backbone, "int8"), expected).min() > 0.998
    assert int8_operator in list_int8_operators(backbone)
    assert capfd.readouterr() == ("", "")


def test_timm_directory_matches_the_library(tiny_backbone, tiny, make_images):
    model = timm.create_model(f"local-dir:{tiny_backbone}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = make_images(4)
    expected = model(torch.stack([transform(Image.open(path)) for path in paths])).detach().numpy()
    np.testing.assert_allclose(embed_on_cpu(paths, tiny, "fp32"), expected, atol=1e-3)


def test_directory_revision_covers_the_processor_config(tmp_path):
    model, processor, _ = make_transformers_model("vit")
    model.save_pretrained(tmp_path)
    file, settings = tmp_path / "processor_config.json", json.loads(processor.to_json_string())
    _, without_processor = hash_directory(tmp_path)
    file.write_text(json.dumps({"image_processor": settings}))
    before = resolve_backbone(tmp_path)
    assert get_weights_directory(replace(before, revision=without_processor)) == tmp_path
    file.write_text(json.dumps({"image_processor": settings | {"image_mean": [0.1] * 3}}))
    assert resolve_backbone(tmp_path).preprocessing.mean == (0.1,) * 3
    with pytest.raises(BncError, match="has changed since"):
        get_weights_directory(before)


def test_directory_is_identified_by_content(tiny_backbone, tiny, make_images, tmp_path):
    directory = Path(shutil.copytree(tiny_backbone, tmp_path / "moved"))
    before = resolve_backbone(directory)
    assert before == tiny and before.location == str(directory.resolve())
    weights = load_file(directory / "model.safetensors")
    save_file({name: value * 2 for name, value in weights.items()}, tmp_path / "doubled")
    (tmp_path / "doubled").replace(directory / "model.safetensors")
    assert resolve_backbone(directory) != before and resolve_backbone(directory).key != before.key
    with pytest.raises(BncError, match="has changed since"):
        embed_on_cpu(make_images(1), before, "fp32")
    shutil.rmtree(directory)
    with pytest.raises(BncError, match="does not exist; pass its new path"):
        embed_on_cpu(make_images(1), before, "fp32")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "truncated", "cannot load the backbone"),
        ("config.json", "{", "cannot load the backbone"),
    ],
)
def test_corrupt_directory_is_rejected(tiny_backbone, tmp_path, file, content, message):
    directory = Path(shutil.copytree(tiny_backbone, tmp_path / "bad"))
    (directory / file).write_text(content) if content else (directory / file).unlink()
    with pytest.raises(BncError, match=message):
        embed_images([], resolve_backbone(directory))


@pytest.mark.parametrize("name", ["siglip", "resnet50.no_such_tag", "no/such/directory", "", 7])
def test_unknown_backbone_is_rejected(name):
    with pytest.raises(BncError, match=r"unknown backbone|a backbone is a name"):
        resolve_backbone(name)


def test_corrupt_cached_identity_is_rewritten(tiny_backbone, empty_cache):
    expected = resolve_backbone(tiny_backbone)
    (path,) = empty_cache.glob("backbones/*.json")
    path.write_text("{")
    assert resolve_backbone(tiny_backbone) == expected


@pytest.mark.parametrize("transform", [TRANSFORM, transforms.ToTensor()], ids=["one size", "many"])
def test_module_runs_in_evaluation_mode_and_is_not_modified(module, make_images, transform):
    paths, before = make_images(6), copy.deepcopy(module)
    actual = embed_on_cpu(paths, resolve_backbone(module, transform))
    assert all(part.training for part in module.modules())
    assert all(weight.requires_grad for weight in module.parameters())
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    expected = [before.eval()(transform(Image.open(path))[None]).mean((2, 3)) for path in paths]
    np.testing.assert_allclose(actual, torch.cat(expected).detach(), atol=1e-5)


def test_changed_module_or_transform_gets_no_stale_features(module, make_images):
    paths, first = make_images(2), resolve_backbone(module, TRANSFORM)
    expected = embed_on_cpu(paths, first)
    assert not np.allclose(
        embed_on_cpu(paths, resolve_backbone(module, lambda x: 1 - TRANSFORM(x))), expected
    )
    module[3] = nn.Tanh()
    assert not np.allclose(embed_on_cpu(paths, resolve_backbone(module, TRANSFORM)), expected)
    np.testing.assert_array_equal(embed_on_cpu(paths, first), expected)


def test_module_is_identified_by_its_weights(module):
    saved = Backbone.from_dict(resolve_backbone(module, TRANSFORM).to_dict())
    with pytest.raises(BncError, match="pass it and its transform again"):
        embed_images([], saved)
    assert resolve_backbone(module, TRANSFORM) == saved
    module[0].bias.data += 1
    assert resolve_backbone(module, TRANSFORM) != saved


def test_invalid_module_or_transform_is_rejected(module, make_images):
    paths = make_images(1)
    with pytest.raises(BncError, match="needs preprocess="):
        resolve_backbone(module)
    with pytest.raises(BncError, match="must return a tensor"):
        embed_on_cpu(paths, resolve_backbone(module, lambda image: {"image": image}))
    with pytest.raises(BncError, match=r"not shape \(1, 3, 256\)"):
        embed_on_cpu(paths, resolve_backbone(nn.Flatten(2), TRANSFORM))
    with pytest.raises(BncError, match=r"NaN or infinity for .*0\.png"):
        embed_on_cpu(paths, resolve_backbone(module, lambda image: TRANSFORM(image) / 0))
    with pytest.raises(BncError, match="different widths"):
        embed_on_cpu(make_images(2), resolve_backbone(nn.Flatten(), transforms.ToTensor()))
