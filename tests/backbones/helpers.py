"""Small models and comparisons that the tests of backbones share."""

from dataclasses import replace

import numpy as np
import torch
import transformers
from PIL import Image
from torchvision import transforms

from bnc._utils.arrays import normalize_rows
from bnc.backbones import RuntimeConfig
from bnc.backbones.onnx_runtime import _generate_probe_images, _run_graph
from bnc.features.embedding import embed_images
from bnc.head import Head, Layer
from bnc.model import Model, TrainingRecord

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
SQUARE, CROP = (
    {"size": {"height": 32, "width": 32}},
    {"size": {"shortest_edge": 40}, "crop_size": 32},
)


def compute_cosines(first, second):
    return (normalize_rows(first) * normalize_rows(second)).sum(axis=1)


def compute_relative_error(graph, reference, preprocessing):
    images = _generate_probe_images(preprocessing, round_count=1, seed=5)
    actual, expected = (_run_graph(x, images, ["features"])[0] for x in (graph, reference))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def split_views(features, backbone):
    return np.hsplit(features, np.cumsum(backbone.view_widths[:-1]))


def embed_on_cpu(images, backbone, precision="auto"):
    return embed_images(images, backbone, RuntimeConfig(precision, "cpu")).features


def make_transformers_model(kind):
    """Return a small random model, its image processor, and its feature function."""
    if kind == "siglip":
        sizes = SMALL | {"intermediate_size": 128}
        model = transformers.SiglipModel(
            transformers.SiglipConfig(text_config=sizes, vision_config=sizes | {"image_size": 32})
        )
        return (
            model,
            transformers.SiglipImageProcessorPil(**SQUARE),
            lambda x: model.vision_model(x).pooler_output,
        )
    if kind == "dinov2":
        model = transformers.Dinov2Model(transformers.Dinov2Config(**SMALL, image_size=56))
        return model, transformers.BitImageProcessorPil(**CROP), lambda x: model(x).pooler_output
    if kind == "vit":
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(**SMALL, image_size=32, intermediate_size=128)
        )
        return (
            model,
            transformers.ViTImageProcessorPil(**SQUARE),
            lambda x: model.vit(x).last_hidden_state[:, 0],
        )
    model = transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
    )
    return (
        model,
        transformers.ConvNextImageProcessorPil(size=32),
        lambda x: model(x).pooler_output.flatten(1),
    )


def save_with_processor(model, directory):
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    model.eval().requires_grad_(False).save_pretrained(directory)
    processor.save_pretrained(directory)
    return lambda paths: processor(list(map(Image.open, paths)), return_tensors="pt").pixel_values


def make_model(head, backbone, classes=("cat", "=1+1", "naïve")):
    """Return a model for exporting, which needs no source statistics."""
    training = TrainingRecord(seed=0)
    return Model(
        classes=np.array(classes), backbone=backbone, head=head, source=None, training=training
    )


def predict_with_module(network, paths, size=32, crop=None, mean=(0.5,), std=(0.25,), mode="RGB"):
    """Return the probabilities that a training script's own evaluation would give."""
    steps = [transforms.Resize(size), transforms.CenterCrop(crop)] if crop else []
    steps = steps or [transforms.Resize((size, size))]
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(mean, std)])
    batch = torch.stack([transform(Image.open(path).convert(mode)) for path in paths])
    with torch.no_grad():
        return network.eval()(batch).softmax(1).numpy()


def replace_last_layer(classifier, class_count):
    """Return the model of `classifier` with a random last layer, as adaptation would leave it."""
    random, model = np.random.default_rng(0), classifier.model_
    weight = random.normal(size=(model.head.feature_count, class_count)).astype("f") / 3
    head = Head((Layer(weight, random.normal(size=class_count).astype("f")),))
    return replace(model, head=head, classes=np.array(list("vwxyz"[:class_count])))
