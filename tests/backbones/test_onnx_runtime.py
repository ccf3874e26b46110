"""The cache of converted graphs, and the quantization that each family of networks gets."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
import timm
import torch
import transformers
from backbones.helpers import (
    compute_cosines,
    compute_relative_error,
    embed_on_cpu,
    make_model,
    split_views,
)
from PIL import Image

from bnc.backbones import CATALOGUE, onnx_runtime, resolve_backbone
from bnc.backbones.checkpoint import read_checkpoint
from bnc.backbones.networks import load_network
from bnc.backbones.onnx_runtime import (
    _convert_backbone,
    _generate_probe_images,
    get_cache_key,
    prepare_graph,
)
from bnc.backbones.spec import ConversionError
from bnc.export import export_onnx

VIT = {"embed_dim": 64, "depth": 2, "num_heads": 4, "img_size": 32, "patch_size": 8}
CONVNEXT = {"dims": (16, 64, 64, 64), "depths": (1, 1, 1, 1), "ls_init_value": 1.0}


def perturb_parameters(network):
    """Initial norms and biases are ones and zeros, which would hide errors in folding them."""
    for weight in network.eval().requires_grad_(False).parameters():
        weight += torch.randn_like(weight) * (0.1 if weight.ndim == 1 else 0.02)
    return network


def save_timm_model(name, directory, **shape):
    torch.manual_seed(0)
    size = {"input_size": (3, 32, 32)}
    network = timm.create_model(name, num_classes=3, pretrained_cfg_overlay=size, **shape)
    timm.models.save_for_hf(
        perturb_parameters(network), directory, model_args=shape, safe_serialization=True
    )
    return directory


def detect_quantization(backbone):
    """Assert that the int8 variant matches fp32, and return how its graph was built."""
    graph = _convert_backbone(backbone, "int8")
    assert (
        compute_relative_error(graph, _convert_backbone(backbone, "fp32"), backbone.preprocessing)
        < 0.05
    )
    parsed = onnx.load_from_string(graph).graph
    if not {"QLinearConv", "MatMulIntegerToFloat"} & {node.op_type for node in parsed.node}:
        return "fp32"
    return "from weights" if parsed.name == "backbone" else "traced"


@pytest.fixture
def photographs(real_data):
    return sorted(map(str, real_data.glob("*/*/*/*")))[100::450]


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(
    "corrupt",
    [lambda b: b[:-50_000] + bytes(99) + b[-49_901:], lambda b: b[:-1000], lambda _: b""],
    ids=["weights", "truncated", "empty"],
)
def test_corrupt_graph_is_rebuilt(tiny, head, tmp_path, corrupt, caplog):
    export_onnx(make_model(head, tiny), tmp_path / "before.onnx", precision="fp32")
    path = prepare_graph(tiny, "fp32")
    time.sleep(0.02)  # File timestamps have a coarse resolution.
    path.write_bytes(corrupt(path.read_bytes()))
    export_onnx(make_model(head, tiny), tmp_path / "after.onnx", precision="fp32")
    assert (tmp_path / "after.onnx").read_bytes() == (tmp_path / "before.onnx").read_bytes()
    assert "is damaged" in caplog.text


@pytest.mark.usefixtures("empty_cache")
def test_concurrent_runs_convert_once(tiny, monkeypatch):
    calls = []

    def convert_slowly(*_):
        calls.append(time.sleep(0.2))
        return b"graph"

    monkeypatch.setattr(onnx_runtime, "_convert_backbone", convert_slowly)
    with ThreadPoolExecutor(3) as pool:
        paths = set(pool.map(prepare_graph, [tiny] * 3, ["int8"] * 3))
    assert len(calls) == len(paths) == 1


@pytest.mark.usefixtures("empty_cache")
def test_failed_trace_is_retried_only_after_a_library_upgrade(tiny, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.onnx, "export", lambda *_, **__: [][0])
        with pytest.raises(ConversionError):
            prepare_graph(tiny, "fp32")
    with pytest.raises(ConversionError, match="out of range"):
        prepare_graph(tiny, "fp32")
    monkeypatch.setattr(onnx_runtime, "_get_library_versions", lambda: "newer")
    assert prepare_graph(tiny, "fp32").is_file()


def test_quantizer_version_invalidates_only_traced_int8_entries(tiny, monkeypatch):
    siglip, resnet = (CATALOGUE[name].backbone for name in ("siglip-base", "resnet50"))
    variants = [(resnet, "int8"), (tiny, "int8"), (replace(siglip, revision="other"), "int8")]
    variants += [(siglip, "int8"), (resnet, "fp32")]
    before = [get_cache_key(*pair) for pair in variants]
    monkeypatch.setattr(onnx_runtime, "_QUANTIZER_VERSION", 0)
    is_unchanged = [get_cache_key(*pair) in before for pair in variants]
    assert is_unchanged == [False, False, False, True, True]


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("vit_tiny_patch16_224", VIT, "from weights"),
        ("deit3_small_patch16_224", VIT | {"init_values": 0.5}, "from weights"),
        ("vit_tiny_patch16_224", VIT | {"qk_norm": True}, "traced"),
        ("vit_tiny_patch16_224", VIT | {"act_layer": "quick_gelu"}, "traced"),
        ("vit_tiny_patch16_224", VIT | {"global_pool": "avg", "fc_norm": False}, "traced"),
        ("convnext_tiny", CONVNEXT, "traced"),
        ("convnext_atto", CONVNEXT, "traced"),
        ("test_efficientnet", {"act_layer": "silu"}, "traced"),
        ("test_resnet", {"block_args": {"attn_layer": "eca"}}, "traced"),
        ("resnet10t", {"act_layer": "silu", "channels": (8, 8, 64, 128)}, "fp32"),
    ],
)
def test_quantization_of_timm_classifiers(name, shape, expected, tmp_path):
    assert (
        detect_quantization(read_checkpoint(save_timm_model(name, tmp_path, **shape)).backbone)
        == expected
    )


@pytest.mark.parametrize(
    ("kind", "expected"), [("ViT", "from weights"), ("DeiT", "from weights"), ("Dinov2", "traced")]
)
def test_quantization_of_transformers_classifiers(kind, expected, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        **sizes, intermediate_size=96, image_size=32, patch_size=8
    )
    perturb_parameters(
        getattr(transformers, f"{kind}ForImageClassification")(config)
    ).save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    assert detect_quantization(read_checkpoint(tmp_path).backbone) == expected


def test_vit_with_non_square_patches_is_traced(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        **sizes, intermediate_size=64, image_size=32, patch_size=(8, 16)
    )
    transformers.ViTModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    assert detect_quantization(resolve_backbone(tmp_path)) == "traced"


def test_timm_vit_backbone_is_built_from_weights(tmp_path):
    assert (
        detect_quantization(
            resolve_backbone(save_timm_model("vit_tiny_patch16_224", tmp_path, **VIT))
        )
        == "from weights"
    )


def test_inaccurate_int8_falls_back_on_fp32(tiny, monkeypatch):
    assert detect_quantization(tiny) == "traced"

    def generate_grey_images(preprocessing, round_count, seed):  # Its ranges clip every real image.
        images = _generate_probe_images(preprocessing, round_count, seed)
        return images if seed else [np.full_like(images[0], 118)]

    monkeypatch.setattr(onnx_runtime, "_generate_probe_images", generate_grey_images)
    assert detect_quantization(tiny) == "fp32"


@pytest.mark.parametrize("name", CATALOGUE)
def test_int8_matches_fp32_for_the_catalogue(name, photographs):
    entry = CATALOGUE[name]
    digit = Image.fromarray(np.eye(8, dtype=np.uint8) * 255).convert("RGB")
    images = [digit, *(Image.open(path).convert("RGB") for path in photographs)]
    pixels = np.stack([entry.backbone.preprocessing.apply(image) for image in images])
    with torch.inference_mode():
        expected = load_network(entry.backbone)(torch.tensor(pixels)).numpy()
    actual = embed_on_cpu(images, entry.backbone, "int8")
    assert actual.shape[1] == expected.shape[1] == sum(entry.backbone.view_widths)
    views = (split_views(features, entry.backbone) for features in (actual, expected))
    pooled, *inner = map(compute_cosines, *views, strict=True)
    assert pooled.mean() > 0.995 and pooled.min() > 0.98
    # The lowest cosine is that of DINOv2's mean of block 10, on a sketch.
    assert np.mean(inner, axis=1).min() > 0.995 and np.min(inner) > 0.97
