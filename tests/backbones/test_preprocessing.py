"""Preprocessing matches the library that a model was trained in."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import transformers
from backbones.helpers import compute_cosines, embed_on_cpu, make_transformers_model
from PIL import Image
from torchvision.transforms import functional

from bnc.backbones import resolve_backbone
from bnc.backbones.preprocessing import read_timm_preprocessing, read_transformers_preprocessing
from bnc.errors import BncError


def test_unsupported_image_processor_is_rejected(tmp_path):
    make_transformers_model("resnet")[0].save_pretrained(tmp_path)
    transformers.MobileViTImageProcessorPil().save_pretrained(tmp_path)  # Swaps red and blue.
    with pytest.raises(BncError, match="does more than resize"):
        resolve_backbone(tmp_path)


@pytest.mark.parametrize("resize", [40, 32, 28])
def test_resize_and_crop_match_torchvision(tiny, make_images, resize):
    preprocessing = replace(tiny.preprocessing, resize=(resize, resize), crop=(32, 32))
    image = Image.open(make_images(1)[0]).resize((100, 150))
    expected = functional.resize(image, resize, functional.InterpolationMode.BICUBIC)
    expected = np.asarray(functional.center_crop(expected, 32), int)
    np.testing.assert_allclose(preprocessing.apply(image), expected, atol=1)


@pytest.mark.parametrize("size", [(43, 40), (40, 47), (50, 40)])
def test_crop_offset_matches_transformers(tmp_path, size):
    model, processor, _ = make_transformers_model("dinov2")
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    image = Image.effect_noise(size, 60).convert("RGB")
    expected = processor(image, do_normalize=False, do_rescale=False).pixel_values[0]
    actual = resolve_backbone(tmp_path).preprocessing.apply(image)
    np.testing.assert_allclose(actual.transpose(2, 0, 1), expected, atol=1)


@pytest.mark.parametrize("mean", [(0.4,), (0.3, 0.4, 0.5)])
def test_one_channel_timm_model_receives_greyscale_images(make_images, tmp_path, mean):
    settings = {"input_size": (1, 32, 32), "crop_pct": 1.0, "mean": mean, "std": (0.2,)}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=settings).eval()
    timm.models.save_for_hf(model, tmp_path / "grey", safe_serialization=True)
    images = [Image.open(path).resize((32, 32)) for path in make_images(2)]
    grey = torch.stack([functional.to_tensor(image.convert("L")) for image in images])
    model.reset_classifier(0)
    actual = embed_on_cpu(images, resolve_backbone(tmp_path / "grey"), "fp32")
    assert compute_cosines(actual, model((grey - 0.4) / 0.2).detach().numpy()).min() > 0.9999


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("EfficientNet", {}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("Levit", {}),
        ("ViT", {"image_mean": 0.4, "image_std": 0.2}),
        ("ViT", {"do_rescale": False}),
        ("ViT", {"do_rescale": False, "do_normalize": False}),
    ],
)
def test_stock_processors_are_reproduced(tmp_path, make_images, kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    preprocessing, image = read_transformers_preprocessing(tmp_path), Image.open(make_images(1)[0])
    normalized = processor(image, return_tensors="np").pixel_values[0].transpose(1, 2, 0)
    expected = 255 * (normalized * preprocessing.std + preprocessing.mean)
    np.testing.assert_allclose(preprocessing.apply(image), expected, atol=2.01)


def test_an_older_timm_export_gets_the_size_that_it_was_built_for():
    config = {"pretrained_cfg": {"input_size": (3, 224, 224)}, "model_args": {"img_size": [32, 48]}}
    assert read_timm_preprocessing(config).crop == (48, 32)
