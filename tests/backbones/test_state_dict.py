"""Importing and exporting the files that `torch.save`, safetensors and Lightning write."""

import argparse
import enum
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from backbones.helpers import predict_with_module, replace_last_layer
from PIL import Image
from torch import nn

import bnc
from bnc import BncError, Classifier, cli
from bnc.export import export_checkpoint
from bnc.features.embedding import adapt_batch_norm

OPTIONS = {"image_size": 32, "mean": 0.5, "std": 0.25}


class Schedule(enum.Enum):
    COSINE = "cosine"


def build_network(class_count=3, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return timm.create_model("test_resnet", num_classes=class_count, **options).eval()


def import_file(path, architecture="test_resnet", **options):
    return Classifier.from_pretrained(path, architecture=architecture, **OPTIONS | options)


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def scale_weights(state):
    return {key: value * 2 for key, value in state.items()}


WRAPPERS = {
    "bare": lambda state: state,
    "data parallel": lambda state: add_prefix("module.", state),
    "compiled": lambda state: {"model_state_dict": add_prefix("net._orig_mod.", state), "epoch": 3},
    "averaged copy": lambda state: {"model_ema": scale_weights(state), "model": state},
    "averaged prefix": lambda state: (
        add_prefix("ema.", scale_weights(state)) | add_prefix("model.", state)
    ),
    "averaged beside": lambda state: add_prefix("ema.", scale_weights(state)) | state,
    "loss weights": lambda state: add_prefix("model.", state) | {"criterion.weight": torch.ones(3)},
    "renamed layer": lambda state: {
        key.replace("fc.", "fc.1."): value for key, value in state.items()
    },
    "no batch counts": lambda state: {k: v for k, v in state.items() if "num_batches" not in k},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_and_prefixes_are_seen_through_and_written_back(wrapper, make_images, tmp_path):
    network, paths = build_network(), make_images(2)
    original = WRAPPERS[wrapper](network.state_dict())
    torch.save(original, tmp_path / "in.pth")
    imported = import_file(tmp_path / "in.pth")
    expected = predict_with_module(network, paths)
    assert predict_with_module(imported.to_module(), paths) == pytest.approx(expected)
    imported.export(tmp_path / "out.pth", checkpoint=True)
    torch.testing.assert_close(torch.load(tmp_path / "out.pth"), original)


def test_a_torchvision_network_adapts_and_loads_strictly(make_images, tmp_path):
    network, paths = torchvision.models.shufflenet_v2_x0_5(num_classes=3), make_images(8)
    for path in paths:  # This untrained network would amplify the rounding of a resize.
        Image.open(path).resize((40, 48)).save(path)
    torch.save(network.state_dict(), tmp_path / "in.pt")
    options = {"image_size": 40, "crop_size": 32, "mean": (0.1, 0.2, 0.3)}
    imported = import_file(tmp_path / "in.pt", "torchvision/shufflenet_v2_x0_5", **options)
    model = replace_last_layer(imported, class_count=4)
    backbone, _ = adapt_batch_norm(model.backbone, paths, "cpu")
    model = replace(model, backbone=backbone)
    export_checkpoint(model, tmp_path / "out.pt")
    exported = torchvision.models.shufflenet_v2_x0_5(num_classes=4)
    exported.load_state_dict(torch.load(tmp_path / "out.pt"))
    assert not torch.equal(exported.conv1[1].running_mean, network.conv1[1].running_mean)
    actual = predict_with_module(exported, paths, 40, 32, options["mean"])
    assert actual == pytest.approx(imported._set_model(model).predict_proba(paths), abs=0.01)


def test_greyscale_half_precision_safetensors_keep_their_types(make_images, tmp_path):
    network, paths = build_network(1, in_chans=1).half(), make_images(2)
    safetensors.torch.save_file(network.state_dict(), tmp_path / "in", {"run": "7"})
    imported = import_file(tmp_path / "in")
    assert imported.model_.backbone.preprocessing.mean == (0.5,)
    imported.export(tmp_path / "out", checkpoint=True)
    assert (tmp_path / "out").read_bytes() == (tmp_path / "in").read_bytes()
    with_zero_logit = nn.Sequential(network.float(), nn.ConstantPad1d((1, 0), 0))
    expected = predict_with_module(with_zero_logit, paths, mode="L")
    assert imported.predict_proba(paths) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("architecture", ["test_nfnet", "torchvision/mnasnet0_5"])
def test_layers_with_gains_or_version_metadata_load(architecture, tmp_path):
    library, _, name = architecture.rpartition("/")
    network = (torchvision.models.get_model if library else timm.create_model)(name, num_classes=3)
    torch.save(network.state_dict(), tmp_path / "in.pth")
    backbone = import_file(tmp_path / "in.pth", architecture).model_.backbone
    assert len(backbone.preprocessing.mean) == 3


def test_a_transformer_is_built_for_the_image_size(make_images, tmp_path):
    network, paths = timm.create_model("test_vit", num_classes=3, img_size=32), make_images(2)
    torch.save(network.state_dict(), tmp_path / "in.pth")
    actual = import_file(tmp_path / "in.pth", "test_vit").predict_proba(paths)
    assert actual == pytest.approx(predict_with_module(network, paths), abs=1e-4)
    with pytest.raises(BncError, match=r"pos_embed has shape .*--image-size"):
        import_file(tmp_path / "in.pth", "test_vit", image_size=64)


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint_keeps_its_hyperparameters(make_images, tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, num_classes, class_names, settings):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.model = build_network(num_classes)
            self.loss = nn.CrossEntropyLoss(torch.ones(3))

        def training_step(self, batch):
            return self.loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    settings = argparse.Namespace(root=Path("data"), rate=np.float64(0.1), schedule=Schedule.COSINE)
    task, paths = Task(3, ["a", "b", "c"], settings), make_images(2)
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", barebones=True)
    trainer.fit(task, torch.utils.data.DataLoader([(torch.rand(3, 32, 32), 1)] * 2, 2))
    trainer.save_checkpoint(tmp_path / "in.ckpt")
    imported = import_file(tmp_path / "in.ckpt")
    assert imported.classes_.tolist() == ["a", "b", "c"]
    expected = predict_with_module(task.model, paths)
    assert imported.predict_proba(paths) == pytest.approx(expected, abs=1e-4)

    model = replace_last_layer(imported, class_count=2)
    export_checkpoint(model, tmp_path / "out.ckpt")
    loaded = Task.load_from_checkpoint(tmp_path / "out.ckpt", weights_only=False)
    assert loaded.hparams == {"num_classes": 2, "class_names": ["v", "w"], "settings": settings}
    expected = imported._set_model(model).predict_proba(paths)
    assert predict_with_module(loaded.model, paths) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("is_archive", [True, False])
def test_a_pickle_that_calls_a_function_is_refused_and_not_run(tmp_path, is_archive):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    content = {"state_dict": build_network().state_dict(), "extra": Call()}
    torch.save(content, tmp_path / "in.pth", _use_new_zipfile_serialization=is_archive)
    with pytest.raises(BncError, match=r"would run .*open" if is_archive else "before PyTorch 1.6"):
        import_file(tmp_path / "in.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x | {"layer1.1.conv1.weight": torch.ones(2)}, "has no layer1.1.conv1.weight"),
        (lambda x: add_prefix("net.", x) | {"head.weight": torch.ones(2, 3)}, "has no head.weight"),
        (lambda x: {k: v for k, v in x.items() if k != "bn1.bias"}, "it lacks bn1.bias"),
        (lambda x: {k: v for k, v in x.items() if "fc" not in k}, "it lacks fc.weight"),
        (lambda x: x | {"bn1.bias": torch.ones(1)}, r"bn1.bias has shape \(1,\)"),
        (
            lambda x: {"student": x, "teacher": dict(x)},
            "several networks, under student/ and teacher/",
        ),
        (lambda x: {"features.0.weight": torch.ones(1)}, "the first is features.0.weight"),
        (lambda x: [1, 2], "holds no state dict"),
        (lambda x: nn.Linear(1, 1), r"pickled torch.nn.modules.linear.Linear.*state_dict\(\)"),
    ],
)
def test_weights_that_do_not_fit_exactly_are_refused(tmp_path, change, message):
    torch.save(change(dict(build_network().state_dict())), tmp_path / "in.pth")
    with pytest.raises(BncError, match=message):
        import_file(tmp_path / "in.pth")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": None}, "give --architecture"),
        ({"architecture": "hf-hub:maker/model"}, "unknown architecture"),
        ({"architecture": "torchvision/fcn_resnet50"}, "unknown architecture"),
        ({"architecture": "torchvision/inception_v3"}, "transform_input"),
        ({"image_size": None, "std": None}, "preprocessing: give --image-size, --std as"),
        ({"image_size": 0}, "image_size must be an integer from 1"),
        ({"crop_size": 40}, "crop_size 40 exceeds image_size 32"),
        ({"mean": (0.1, 0.2)}, "mean must be 1 or 3 numbers"),
        ({"mean": 127.5}, r"mean is for pixels in \[0, 1\]"),
        ({"std": 0}, "std must be positive"),
        ({"interpolation": "cubic"}, "interpolation must be one of"),
    ],
)
def test_missing_or_invalid_options_are_named(tmp_path, options, message):
    torch.save({}, tmp_path / "in.pth")
    with pytest.raises(BncError, match=message):
        import_file(tmp_path / "in.pth", **options)


def test_a_damaged_or_foreign_file_is_named(tmp_path):
    torch.save(build_network().state_dict(), tmp_path / "whole")
    for name, content, message in [
        ("a.pth", (tmp_path / "whole").read_bytes()[:999], "truncated"),
        ("a.safetensors", safetensors.torch.save({"a": torch.ones(9)})[:-4], "truncated"),
        ("b.pth", b"", "not a PyTorch, safetensors or ONNX file"),
        ("c.pth", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.keras", b"PK\x03\x04", "export a.keras to ONNX"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(BncError, match=message):
            import_file(tmp_path / name)


def test_the_file_may_move_but_is_never_replaced(tmp_path):
    path = tmp_path / "in.pth"
    torch.save(build_network().state_dict(), path)
    imported = import_file(path)
    imported.save(tmp_path / "model")
    for _ in range(2):
        imported.export(tmp_path / "out.pth", checkpoint=True)
    torch.save({"trained": "further"}, tmp_path / "out.pth")
    for name, message in [
        ("in.pth", "own weights"),
        ("out.pth", "not an untouched export"),
        ("out.onnx", "suffix must be one of .pth"),
    ]:
        with pytest.raises(BncError, match=message):
            imported.export(tmp_path / name, checkpoint=True)
    moved = path.rename(tmp_path / "moved.pth")
    with pytest.raises(BncError, match="pass its new path as --backbone"):
        bnc.load(tmp_path / "model").to_module()
    assert bnc.load(tmp_path / "model", backbone=str(moved)).to_module().num_classes == 3
    torch.save(build_network(4).state_dict(), path)
    with pytest.raises(BncError, match="has changed since it was imported"):
        imported.to_module()


def test_import_and_info_show_the_preprocessing(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(build_network().state_dict(), "in.pth")
    options = "--image-size 40 --crop-size 32 --mean 0.1,0.2,0.3 --std 1/4 --interpolation bicubic"
    assert cli.run(f"import in.pth -o model --architecture test_resnet {options}".split()) == 0
    assert cli.run(["info", "model"]) == 0
    expected = "resize the shorter side to 40 (bicubic); crop the centre 32×32; mean 0.1,0.2,0.3; "
    assert all(f"{expected}std 0.25\n" in stream for stream in capsys.readouterr())
