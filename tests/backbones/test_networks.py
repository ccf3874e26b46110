"""Features come from the correct output and axes, or the backbone is rejected."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from backbones.helpers import embed_on_cpu, save_with_processor
from torch import nn
from torchvision import transforms

from bnc.backbones import Backbone, relocate_backbone, resolve_backbone
from bnc.backbones.torch_runtime import run_network
from bnc.errors import BncError

VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
VIT |= {"image_size": 32, "intermediate_size": 16}
SEGFORMER = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4}
TRANSFORM = transforms.ToTensor()
MODELS = {
    "vit": (
        lambda: transformers.ViTModel(transformers.ViTConfig(**VIT)),
        lambda states: states[:, 0],
    ),
    "mae": (
        lambda: transformers.ViTMAEModel(transformers.ViTMAEConfig(**VIT)),
        lambda states: states[:, 0],
    ),
    "ijepa": (
        lambda: transformers.IJepaModel(transformers.IJepaConfig(**VIT)),
        lambda states: states.mean(1),
    ),
    "segformer": (
        lambda: transformers.SegformerModel(transformers.SegformerConfig(**SEGFORMER)),
        lambda states: states.mean((2, 3)),
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_each_architecture_uses_its_trained_pooling(kind, make_images, tmp_path):
    build, pool = MODELS[kind]
    model, paths = build(), make_images(2)
    pixels = save_with_processor(model, tmp_path / kind)(paths)
    from_directory = embed_on_cpu(paths, resolve_backbone(tmp_path / kind), "fp32")
    from_module = list(
        run_network(resolve_backbone(model, TRANSFORM), pixels.numpy(), "cpu", False)
    )
    model.config.mask_ratio = 0.0
    expected = pool(model(pixels).last_hidden_state)
    np.testing.assert_allclose(from_directory, expected, atol=1e-3)
    np.testing.assert_allclose(from_module, expected, atol=1e-4)


def test_unknown_architecture_is_rejected(tmp_path):
    model = transformers.YolosModel(transformers.YolosConfig(**VIT | {"image_size": [32, 32]}))
    save_with_processor(model, tmp_path)
    for arguments in [(tmp_path,), (model, TRANSFORM)]:
        with pytest.raises(BncError, match="which output of a yolos model"):
            resolve_backbone(*arguments)


def test_saved_backbone_keeps_its_pooling(make_images, tmp_path):
    model, paths = MODELS["vit"][0](), make_images(2)
    pixels = save_with_processor(model, tmp_path / "vit")(paths)
    current = resolve_backbone(tmp_path / "vit")
    fields = current.to_dict()
    del fields["pooling"], fields["preprocessing"]["floor_offset"]
    saved = Backbone.from_dict(fields)
    actual = embed_on_cpu(paths, saved, "fp32")
    np.testing.assert_allclose(actual, model(pixels).pooler_output, atol=1e-4)
    assert saved.key != current.key
    moved = relocate_backbone(replace(saved, location="missing"), current)
    assert (moved, moved.location) == (saved, current.location)
    assert relocate_backbone(replace(saved, revision="other"), current) is None


class PermuteAxes(nn.Module):
    def __init__(self, order, has_fixed_size=False):
        super().__init__()
        self.order, self.has_fixed_size = order, has_fixed_size

    def forward(self, images):
        assert not self.has_fixed_size or max(images.shape[2:]) <= 5
        return images.permute(self.order)


@pytest.mark.parametrize(
    ("order", "size", "has_fixed_size"),
    [
        ((0, 1, 2, 3), (3, 3), False),
        ((0, 2, 3, 1), (3, 3), False),
        ((0, 2, 1, 3), (3, 5), False),
        ((0, 2, 3, 1), (5, 5), True),
        ((0, 1, 2, 3), (5, 5), True),
    ],
)
def test_feature_maps_are_averaged_over_spatial_axes(order, size, has_fixed_size):
    images = torch.rand(2, 3, *size).numpy()
    actual = list(
        run_network(
            resolve_backbone(PermuteAxes(order, has_fixed_size), TRANSFORM), images, "cpu", False
        )
    )
    np.testing.assert_allclose(actual, images.mean((2, 3)), atol=1e-6)


def test_ambiguous_feature_map_layout_is_rejected():
    backbone = resolve_backbone(PermuteAxes((0, 2, 3, 1), has_fixed_size=True), TRANSFORM)
    with pytest.raises(BncError, match="cannot determine the channel axis"):
        list(run_network(backbone, torch.rand(2, 3, 3, 3).numpy(), "cpu", False))
