"""Small synthetic data sets: a source, and a shifted target."""

import numpy as np
from PIL import Image

COLOURS = {"blue": (30, 60, 220), "green": (30, 200, 60), "red": (220, 40, 30)}


def make_features(row_count=90, width=12, class_count=3):
    """Return source rows, their class indices, and shifted target rows of the same classes."""
    rng = np.random.default_rng(0)
    y = np.arange(row_count) % class_count
    source, target = rng.normal(4 * np.eye(width)[y], 0.5, (2, row_count, width)).astype(np.float32)
    return source, y, target + np.linspace(1.5, 0, width, dtype=np.float32)


def write_photos(directory, per_class=8):
    """Write `photos/studio/<colour>/*.png` and the darker `photos/field/<colour>/*.png`."""
    rng = np.random.default_rng(0)
    for domain, brightness in ("studio", 1.0), ("field", 0.85):
        for name, colour in COLOURS.items():
            (directory / "photos" / domain / name).mkdir(parents=True)
            for index in range(per_class):
                pixels = rng.normal(brightness * np.array(colour), 8, (48, 48, 3)).clip(0, 255)
                image = Image.fromarray(pixels.astype(np.uint8))
                image.save(directory / "photos" / domain / name / f"{index}.png")
    return directory / "photos/studio", directory / "photos/field"


def encode_colour_names(backbone, texts):
    """Mock a text tower: a text that names a colour aligns with that colour's features."""
    from bnc.features.embedding import embed_images

    colours = COLOURS | {"yellow": (220, 210, 30)}
    images = [Image.new("RGB", (48, 48), rgb) for rgb in colours.values()]
    rows = embed_images(images, backbone).features
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    vectors = dict(zip(colours, np.linalg.pinv(rows).T, strict=True))
    other = rows.mean(axis=0)
    return [next((v for name, v in vectors.items() if name in text), other) for text in texts]


def build_colour_network():
    """Return a batch-normalized classifier of `COLOURS` that predicts `blue` for dark images."""
    import torch
    from torch import nn

    network = nn.Sequential(
        nn.Conv2d(3, 3, 1),
        nn.BatchNorm2d(3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(3, 3),
    )
    with torch.no_grad():
        network[0].weight.copy_(torch.eye(3).view(3, 3, 1, 1))
        network[0].bias.zero_()
        network[4].weight.copy_(10 * torch.eye(3).flip(0))
        network[4].bias.copy_(torch.tensor([6.5, 0, 0]))
    return network


def write_classifier_files():
    """Write `my.pth`, a ResNet-18's state dict, and `my.onnx` in the working directory."""
    import warnings

    import torch
    from torchvision.models import resnet18

    torch.save(resnet18(num_classes=3).state_dict(), "my.pth")
    with warnings.catch_warnings(action="ignore"):  # The faster exporter is deprecated.
        example = (torch.zeros(1, 3, 32, 32),)
        torch.onnx.export(build_colour_network().eval(), example, "my.onnx", dynamo=False)
