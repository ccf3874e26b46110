"""Every runtime computes the inner views that `View` defines."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from backbones.helpers import embed_on_cpu, make_transformers_model, split_views
from PIL import Image

from bnc._utils.arrays import compute_norms, normalize_rows
from bnc.backbones import View, resolve_backbone
from bnc.backbones.torch_runtime import run_network

TRANSFORMER_VIEWS = View("pooled", 64), View("centre", 64, 1), View("mean", 64, 1)


def check_runtimes(backbone, paths, expected_views):
    """Compare each runtime with `expected_views`, and its pooled columns with those of no views."""
    pixels = [backbone.preprocessing.apply(Image.open(path)) for path in paths]

    def embed_images(variant, runtime):
        if runtime.startswith("torch"):
            return np.stack(list(run_network(variant, pixels, "cpu", runtime == "torch fp16")))
        return embed_on_cpu(paths, variant, runtime)

    for runtime, tolerance in {
        "torch": 1e-5,
        "torch fp16": 0.01,
        "fp32": 1e-3,
        "int8": 0.05,
    }.items():
        pooled, *views = split_views(embed_images(backbone, runtime), backbone)
        np.testing.assert_array_equal(pooled, embed_images(backbone.drop_views(), runtime))
        for actual, expected in zip(views, expected_views, strict=True):
            errors = actual / compute_norms(pooled) - normalize_rows(expected.detach().numpy())
            assert compute_norms(errors).max() < tolerance, runtime


def load_inputs(backbone, paths):
    preprocessing = backbone.preprocessing
    pixels = np.stack([preprocessing.apply(Image.open(path)) for path in paths])
    values = (pixels / 255 - preprocessing.mean) / preprocessing.std
    return torch.tensor(values, dtype=torch.float32).permute(0, 3, 1, 2)


@pytest.mark.parametrize(("side", "expected"), [(14, slice(4, 10)), (16, slice(5, 11))])
def test_centre_of_the_catalogue_grids(side, expected):
    assert View("centre", 64, 1).compute_span(side) == expected


@pytest.mark.parametrize("kind", ["siglip", "dinov2"])
def test_transformer_views_are_means_of_normalized_patch_tokens(kind, make_images, tmp_path):
    torch.manual_seed(0)
    model, processor, _ = make_transformers_model(kind)
    for weight in model.eval().requires_grad_(False).parameters():
        weight += torch.randn_like(weight) * 0.03  # A norm's own scale and shift must not apply.
    model.save_pretrained(tmp_path / kind)
    processor.save_pretrained(tmp_path / kind)
    backbone = replace(resolve_backbone(tmp_path / kind), views=TRANSFORMER_VIEWS)
    paths, tower = make_images(3), getattr(model, "vision_model", model)
    tokens = tower(load_inputs(backbone, paths), output_hidden_states=True).hidden_states[1]
    grid = torch.nn.functional.layer_norm(tokens[:, -16:], [64], eps=1e-6).reshape(3, 4, 4, 64)
    check_runtimes(backbone, paths, [grid[:, 1:3, 1:3].mean((1, 2)), grid.mean((1, 2))])


def test_resnet_views_are_means_of_its_stages(tiny_with_views, make_images):
    paths = make_images(3)
    network = timm.create_model(f"local-dir:{tiny_with_views.location}", pretrained=True).eval()
    _, maps = network.forward_intermediates(load_inputs(tiny_with_views, paths), indices=[2, 3])
    expected_views = [maps[0][:, :, 2:6, 2:6].mean((2, 3)), maps[1].mean((2, 3))]
    check_runtimes(tiny_with_views, paths, expected_views)
