"""ONNX exports give the same probabilities as the library."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from backbones.helpers import embed_on_cpu, make_model
from PIL import Image
from torchvision import transforms

from bnc._utils.arrays import normalize_rows
from bnc.backbones import CATALOGUE, resolve_backbone
from bnc.export import export_onnx
from bnc.head import Head, Layer

CLASSES = ["cat", "=1+1", "naïve"]


def run_onnx(file, **feed):
    return onnxruntime.InferenceSession(file).run(["probabilities"], feed)[0]


def test_model_without_a_backbone_exports_its_head(head, tmp_path):
    export_onnx(make_model(head, None), tmp_path / "m.onnx")
    features = np.random.default_rng(0).normal(size=(5, 64)).astype("f")
    features[0] = 0
    actual = run_onnx(tmp_path / "m.onnx", features=features)
    np.testing.assert_allclose(actual, head.compute_probabilities(features), atol=1e-5)
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "m.onnx").metadata_props}
    assert json.loads(metadata["classes"]) == CLASSES


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_export_matches_the_library_at_any_batch_size(tiny, head, make_images, tmp_path, precision):
    paths, file = make_images(5), tmp_path / "m.onnx"
    export_onnx(make_model(head, tiny), file, precision=precision)
    onnx.checker.check_model(file)
    pixels = np.stack([tiny.preprocessing.apply(Image.open(path)) for path in paths])
    expected = head.compute_probabilities(embed_on_cpu(paths, tiny, precision))
    np.testing.assert_allclose(run_onnx(file, pixels=pixels), expected, atol=1e-5)
    np.testing.assert_allclose(run_onnx(file, pixels=pixels[3:4]), expected[3:4], atol=1e-5)


@pytest.mark.parametrize("has_views", [True, False])
def test_export_matches_the_library_with_and_without_views(
    tiny_in_catalogue, make_images, tmp_path, has_views
):
    backbone = tiny_in_catalogue if has_views else tiny_in_catalogue.drop_views()
    paths, file = make_images(3), tmp_path / "m.onnx"
    features = embed_on_cpu(paths, backbone)
    # These weights are large enough that omitting the views' rounding to float16 would fail.
    weight = 100 * np.random.default_rng(0).normal(size=(features.shape[1], 3)).astype("f")
    head = Head((Layer(weight, -normalize_rows(features).mean(0) @ weight, "unit_length"),))
    export_onnx(make_model(head, backbone), file)
    onnx.checker.check_model(file)
    pixels = np.stack([backbone.preprocessing.apply(Image.open(path)) for path in paths])
    expected = head.compute_probabilities(features)
    np.testing.assert_allclose(run_onnx(file, pixels=pixels), expected, atol=3e-5)


def test_module_export_takes_transformed_images(head, make_images, tmp_path):
    transform = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    backbone, paths = resolve_backbone(torch.nn.Conv2d(3, 64, 3), transform), make_images(3)
    export_onnx(make_model(head, backbone), tmp_path / "m.onnx")
    actual = run_onnx(
        tmp_path / "m.onnx", pixels=np.stack([transform(Image.open(p)) for p in paths])
    )
    expected = head.compute_probabilities(embed_on_cpu(paths, backbone))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("name", "step"), [("resnet50", 1), ("siglip-base", 8)])
def test_documented_program_matches_the_library_on_real_images(
    real_data, tmp_path, monkeypatch, name, step
):
    page = (Path(__file__).parents[1] / "docs/deployment.md").read_text(encoding="utf-8")
    program = re.search(r"```py\n(.*?)```", page, re.DOTALL)[1]
    assert "bnc" not in program

    backbone = CATALOGUE[name].backbone
    paths = sorted(map(str, real_data.resolve().glob("office31/dslr/*/*")))[::step]
    features = embed_on_cpu(paths, backbone)
    # Random directions put many images near a boundary, which a trained head would not.
    weight = np.random.default_rng(0).normal(size=(features.shape[1], 3)).astype("f")
    head = Head((Layer(weight, -normalize_rows(features).mean(0) @ weight, "unit_length"),))
    monkeypatch.chdir(tmp_path)
    export_onnx(make_model(head, backbone), "field.onnx")

    exec(program, namespace := {"__name__": "program"})
    labels = np.array([namespace["predict_label"](path) for path in paths])
    assert (labels == np.array(CLASSES)[head.compute_logits(features).argmax(1)]).mean() >= 0.995
