"""Fixtures that every test file can use."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import samples
from PIL import Image

from bnc.backbones import CATALOGUE, DEFAULT_BACKBONE, View, resolve_backbone
from bnc.head import Head, Layer

# Set before any test can import the runtime directly.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """One cache for the whole run, apart from the user's, so a backbone is converted once."""
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BNC_CACHE_DIR", str(directory))
        yield directory


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """A cache of the test's own."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("BNC_CACHE_DIR", str(directory))
    return directory


@pytest.fixture(scope="session")
def real_data():
    """The directory that holds `office31` and `pacs-third`."""
    if not os.environ.get("BNC_TEST_DATA"):
        pytest.skip("BNC_TEST_DATA does not name a directory of real images")
    return Path(os.environ["BNC_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """The path of a directory that holds a small timm ResNet with random weights: 64 features."""
    import timm
    import torch
    from timm.models import save_for_hf

    shape = {"channels": (16, 16, 32, 64)}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = timm.create_model(
            "resnet10t", pretrained_cfg_overlay={"input_size": (3, 64, 64)}, **shape
        )
    directory = tmp_path_factory.mktemp("backbones") / "tiny"
    save_for_hf(network, directory, model_args=shape, safe_serialization=True)
    return str(directory)


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """A directory that holds a small timm classifier of colours, with random weights."""
    import timm
    import torch
    from timm.models import save_for_hf

    shape = {"channels": (8, 8, 16, 16)}
    with torch.random.fork_rng():
        torch.manual_seed(1)
        network = timm.create_model(
            "resnet10t", num_classes=3, pretrained_cfg_overlay={"input_size": (3, 32, 32)}, **shape
        )
    directory = tmp_path_factory.mktemp("checkpoints") / "colours"
    names = {"label_names": list(samples.COLOURS)}
    save_for_hf(network, directory, model_config=names, model_args=shape, safe_serialization=True)
    return str(directory)


@pytest.fixture(scope="session")
def tiny(tiny_backbone):
    return resolve_backbone(tiny_backbone)


@pytest.fixture(scope="session")
def tiny_with_views(tiny):
    """`tiny` with two inner views: `view_widths` is (64, 16, 32)."""
    return replace(tiny, views=(View("pooled", 64), View("centre", 16, 2), View("mean", 32, 3)))


@pytest.fixture
def tiny_in_catalogue(tiny_with_views, empty_cache, monkeypatch):
    """Adds `tiny_with_views` to the catalogue as "tiny". Its int8 graph then differs."""
    entry = replace(CATALOGUE["resnet50"], backbone=tiny_with_views, feature_count=64)
    monkeypatch.setitem(CATALOGUE, "tiny", entry)
    monkeypatch.setattr("bnc.backbones.spec._ENTRIES", tuple(CATALOGUE.values()))
    return tiny_with_views


@pytest.fixture
def tiny_teacher(tiny, monkeypatch):
    """Makes the default backbone a tiny one that knows the names of colours."""
    teacher = replace(tiny, has_text_tower=True)
    monkeypatch.setitem(
        CATALOGUE, DEFAULT_BACKBONE, replace(CATALOGUE[DEFAULT_BACKBONE], backbone=teacher)
    )
    monkeypatch.setattr("bnc.features.prompts.encode_texts", samples.encode_colour_names)
    return teacher


@pytest.fixture
def make_images(tmp_path):
    """Writes distinct images of different shapes, and returns their paths."""

    def write_images(count, suffix=".png"):
        random = np.random.default_rng(0)
        paths = [str(tmp_path / f"{number}{suffix}") for number in range(count)]
        for path in paths:
            coarse = Image.fromarray(random.integers(256, size=(6, 6, 3), dtype=np.uint8))
            coarse.resize(random.integers(80, 130, size=2).tolist()).save(path)
        return paths

    return write_images


@pytest.fixture
def head():
    """Three classes from the tiny backbone's features, through every kind of layer."""
    random = np.random.default_rng(0)
    shapes = {"unit_length": (64, 9), "leaky_relu": (9, 7), "identity": (7, 3)}
    return Head(
        tuple(
            Layer(
                random.normal(size=shape).astype("f"),
                random.normal(size=shape[1]).astype("f") / 9,
                kind,
            )
            for kind, shape in shapes.items()
        )
    )


@pytest.fixture
def network_inputs(monkeypatch):
    """A list that grows with every image handed to the CPU runtime."""
    from bnc.backbones import onnx_runtime

    inputs, compute_features = [], onnx_runtime.compute_features

    def record_input(session, pixels):
        inputs.append(pixels)
        return compute_features(session, pixels)

    monkeypatch.setattr(onnx_runtime, "compute_features", record_input)
    return inputs
