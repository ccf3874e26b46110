"""Importing a checkpoint in each format, and exporting it again."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors
import samples
import timm
import torch
import transformers
from PIL import Image
from timm.data import create_transform, resolve_data_config
from torchvision.transforms.functional import to_tensor

import bnc
from bnc import BncError, Classifier
from bnc.backbones.checkpoint import _read_class_names, read_checkpoint
from bnc.export import export_onnx
from bnc.features.embedding import adapt_batch_norm, embed_images


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    field = samples.write_photos(tmp_path_factory.mktemp("photos"), per_class=12)[1]
    return sorted(map(str, field.glob("*/*")))


def write_transformers_checkpoint(kind, directory):
    labels = {"id2label": dict(enumerate(samples.COLOURS))}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "resnet":
            sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
            network = transformers.ResNetForImageClassification(
                transformers.ResNetConfig(**sizes, **labels)
            )
        else:  # Its classifier takes the class token joined to the mean of the other tokens.
            sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
            config = transformers.Dinov2Config(**sizes, **labels, image_size=32, patch_size=8)
            network = transformers.Dinov2ForImageClassification(config).half()
    network.save_pretrained(directory)
    transformers.ConvNextImageProcessorPil(size=32).save_pretrained(directory)
    return directory


def predict_with_native_library(directory, paths):
    images = [Image.open(path) for path in paths]
    if "architecture" in json.loads((Path(directory) / "config.json").read_text()):
        network = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
        transform = create_transform(**resolve_data_config(network.pretrained_cfg))
        outputs = network(torch.stack(list(map(transform, images))))
        return outputs.softmax(1).detach().numpy(), network.pretrained_cfg["label_names"]
    network = transformers.AutoModelForImageClassification.from_pretrained(
        directory, dtype=torch.float32
    )
    outputs = network(
        **transformers.AutoImageProcessor.from_pretrained(directory)(images, return_tensors="pt")
    )
    return outputs.logits.softmax(1).detach().numpy(), list(network.config.id2label.values())


@pytest.mark.parametrize("kind", ["timm", "resnet", "dinov2"])
def test_an_adapted_checkpoint_is_exported_in_its_original_format(
    kind, tiny_checkpoint, tiny_teacher, photos, tmp_path
):
    directory = (
        tiny_checkpoint
        if kind == "timm"
        else write_transformers_checkpoint(kind, tmp_path / "checkpoint")
    )
    imported = Classifier.from_pretrained(directory)
    expected, names = predict_with_native_library(directory, photos)
    assert imported.classes_.tolist() == names
    assert imported.predict_proba(photos) == pytest.approx(expected, abs=2e-3)

    imported.adapt(photos, classes=["red", "green"], mixed=True).save(tmp_path / "model")
    adapted = bnc.load(tmp_path / "model")
    adapted.export(tmp_path / "exported", checkpoint=True)
    actual, names = predict_with_native_library(tmp_path / "exported", photos)
    assert names == ["green", "red"]
    assert actual == pytest.approx(adapted.predict_proba(photos), abs=0.03)
    sizes = [
        (Path(x) / "model.safetensors").stat().st_size for x in (directory, tmp_path / "exported")
    ]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


def test_new_batch_norm_statistics_bypass_cached_features_and_graphs(
    tiny_checkpoint, photos, tmp_path
):
    model, photos = Classifier.from_pretrained(tiny_checkpoint).model_, photos[:32]  # One batch.
    before = embed_images(photos, model.backbone).features
    adapted_backbone, training_features = adapt_batch_norm(model.backbone, photos, "cpu")
    after = embed_images(photos, adapted_backbone).features
    assert np.abs(after - before).max() > 0.1
    assert after == pytest.approx(training_features, abs=0.05, rel=0.05)
    assert (embed_images(photos, adapted_backbone.replace_statistics({})).features == before).all()

    export_onnx(replace(model, backbone=adapted_backbone), tmp_path / "model.onnx")
    pixels = adapted_backbone.preprocessing.apply(Image.open(photos[0]))[None]
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixels": pixels})
    assert actual == pytest.approx(model.head.compute_probabilities(after[:1]), abs=1e-5)


def test_only_an_unmodified_export_is_replaced(tiny_checkpoint, tmp_path):
    model, output_directory = Classifier.from_pretrained(tiny_checkpoint), tmp_path / "exported"
    for _ in range(2):
        model.export(output_directory, checkpoint=True)
    with pytest.raises(BncError, match="own weights are there"):
        Classifier.from_pretrained(output_directory).export(output_directory, checkpoint=True)
    (output_directory / "notes.txt").write_text("mine")
    with pytest.raises(BncError, match="not an untouched export"):
        model.export(output_directory, checkpoint=True)
    assert (output_directory / "notes.txt").read_text() == "mine" and list(tmp_path.iterdir()) == [
        output_directory
    ]


def test_a_checkpoint_may_move_but_not_change(tiny_checkpoint, tiny_backbone, photos, tmp_path):
    shutil.copytree(tiny_checkpoint, tmp_path / "first")
    model = Classifier.from_pretrained(tmp_path / "first")
    model.save(tmp_path / "model")
    expected = model.predict_proba(photos)
    moved = (tmp_path / "first").rename(tmp_path / "second")
    assert (bnc.load(tmp_path / "model", backbone=moved).predict_proba(photos) == expected).all()
    with pytest.raises(BncError, match="other weights"):
        bnc.load(tmp_path / "model", backbone=tiny_backbone)


def test_no_code_from_a_checkpoint_is_run(tmp_path):
    directory = write_transformers_checkpoint("resnet", tmp_path / "checkpoint")
    (directory / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((directory / "config.json").read_text())
    classes = {"AutoConfig": "net.Config", "AutoModelForImageClassification": "net.Net"}
    config |= {"model_type": "net", "auto_map": classes}
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(BncError, match="custom code"):
        Classifier.from_pretrained(directory)
    assert not (tmp_path / "ran").exists()
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(BncError, match="is a pickle"):
        Classifier.from_pretrained(directory)


def test_a_backbone_with_no_classifier_is_refused(tmp_path):
    directory = write_transformers_checkpoint("resnet", tmp_path / "checkpoint")
    transformers.ResNetModel.from_pretrained(directory).save_pretrained(directory)
    with pytest.raises(BncError, match="weights lack classifier"):
        Classifier.from_pretrained(directory)


def test_imagenets_names_are_made_distinct():
    names = _read_class_names({"architecture": "resnet18"}, 1000)
    assert len(set(names)) == 1000 and names[134] == "crane (134)" and names[504] == "coffee mug"


def test_a_class_list_renames_the_outputs_in_order_or_selects_a_subset(tiny_checkpoint):
    def import_classes(listed):
        return Classifier.from_pretrained(tiny_checkpoint, listed).classes_.tolist()

    assert import_classes(["sky", "green", "rose"]) == ["sky", "green", "rose"]
    assert import_classes(["Red", "blue", "green"]) == ["blue", "green", "Red"]
    for listed, message in (["red", "x", "y"], "another index"), (["x", "y"], "3 outputs"):
        with pytest.raises(BncError, match=message):
            import_classes(listed)


def test_a_module_with_one_output_has_two_classes(photos):
    network = samples.build_colour_network()
    network[4] = torch.nn.Linear(3, 1)
    network.append(torch.nn.Sigmoid()).eval()
    model = Classifier.from_pretrained(network, ["no", "yes"], preprocess=to_tensor)
    batch = to_tensor(Image.open(photos[0]))[None]
    for module in network, model.to_module():
        assert model.predict_proba(photos[:1])[0, 1] == pytest.approx(module(batch).item())


def test_a_module_that_does_not_end_in_a_linear_layer_is_refused():
    network = samples.build_colour_network().append(torch.nn.Tanh())
    with pytest.raises(BncError, match="table of its predictions"):
        Classifier.from_pretrained(network, preprocess=to_tensor)


def test_a_multi_label_module_is_refused(tmp_path):
    with pytest.raises(BncError, match="sigmoid of 3 outputs"):
        network = samples.build_colour_network().append(torch.nn.Sigmoid())
        Classifier.from_pretrained(network, preprocess=to_tensor)
    network = transformers.AutoModelForImageClassification.from_pretrained(
        write_transformers_checkpoint("resnet", tmp_path), problem_type="multi_label_classification"
    )
    with pytest.raises(BncError, match="problem_type multi_label"):
        Classifier.from_pretrained(network, preprocess=to_tensor)


def test_a_module_takes_the_preprocessing_options_in_place_of_a_transform(photos, tmp_path):
    network, options = samples.build_colour_network(), {"image_size": 48, "mean": 0, "std": 1}
    Classifier.from_pretrained(network, **options).save(tmp_path / "model")
    expected = Classifier.from_pretrained(network, preprocess=to_tensor).predict_proba(photos[:2])
    actual = bnc.load(tmp_path / "model", backbone=network).predict_proba(photos[:2])
    assert actual == pytest.approx(expected, abs=1e-5)
    for arguments in {}, options | {"preprocess": to_tensor}:
        with pytest.raises(BncError, match="needs preprocess="):
            Classifier.from_pretrained(network, **arguments)


@pytest.mark.parametrize("kind", ["timm", "resnet"])
def test_overridden_preprocessing_is_used_and_exported(kind, tiny_checkpoint, photos, tmp_path):
    directory, photos = tiny_checkpoint, photos[::12]
    if kind != "timm":
        directory = write_transformers_checkpoint(kind, tmp_path / "checkpoint")
        (directory / "preprocessor_config.json").unlink()
        with pytest.raises(BncError, match="does not record its preprocessing"):
            Classifier.from_pretrained(directory)
    imported = Classifier.from_pretrained(directory, image_size=24, crop_size=20, mean=0.1, std=0.5)
    assert imported.model_.backbone.preprocessing.crop == (20, 20)
    imported.export(tmp_path / "exported", checkpoint=True)
    expected, _ = predict_with_native_library(tmp_path / "exported", photos)
    assert imported.predict_proba(photos) == pytest.approx(expected, abs=2e-3)
    exported = read_checkpoint(tmp_path / "exported").backbone.preprocessing
    assert exported.describe() == imported.model_.backbone.preprocessing.describe()


def test_sharded_weights_are_imported_hashed_and_exported(photos, tmp_path):
    directory = write_transformers_checkpoint("dinov2", tmp_path / "checkpoint")
    network = transformers.AutoModelForImageClassification.from_pretrained(directory)
    (directory / "model.safetensors").unlink()
    network.save_pretrained(directory, max_shard_size="8KB")
    imported = Classifier.from_pretrained(directory, precision="int8")
    expected, _ = predict_with_native_library(directory, photos[:2])
    assert imported.predict_proba(photos[:2]) == pytest.approx(expected, abs=0.01)
    imported.export(tmp_path / "exported", checkpoint=True)
    assert predict_with_native_library(tmp_path / "exported", photos[:2])[0] == pytest.approx(
        expected
    )
    shard = max(directory.glob("model-*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-2] + b"\1\1")
    with pytest.raises(BncError, match="has changed"):
        imported.to_module()


def test_an_adapter_is_diagnosed(tmp_path):
    for name in "adapter_config.json", "adapter_model.safetensors":
        (tmp_path / name).touch()
    with pytest.raises(BncError, match=r"PEFT adapter.*merge_and_unload"):
        Classifier.from_pretrained(tmp_path)


def test_a_timm_network_saved_through_transformers_is_imported(photos, tmp_path):
    config = transformers.TimmWrapperConfig.from_dict(
        {"architecture": "test_resnet", "label_names": list(samples.COLOURS), "num_classes": 3}
        | {"pretrained_cfg": timm.get_pretrained_cfg("test_resnet").to_dict()}
    )
    transformers.TimmWrapperForImageClassification(config).save_pretrained(tmp_path / "in")
    assert json.loads((tmp_path / "in/config.json").read_text())["model_args"] is None
    imported = Classifier.from_pretrained(tmp_path / "in", ["red", "green"])
    imported.export(tmp_path / "out", checkpoint=True)
    network = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    assert network.config.id2label == {0: "green", 1: "red"}
    assert network.timm_model.fc.weight.shape[0] == 2


def test_timm_descriptions_are_kept_and_exported(tiny_checkpoint, tmp_path):
    directory = shutil.copytree(tiny_checkpoint, tmp_path / "in")
    config = json.loads((directory / "config.json").read_text())
    config["label_descriptions"] = {"blue": "sky", "green": "grass", "red": "rose"}
    (directory / "config.json").write_text(json.dumps(config))
    imported = Classifier.from_pretrained(directory)
    assert imported.model_.descriptions["green"].description == "grass"
    imported.export(tmp_path / "out", checkpoint=True)
    assert json.loads((tmp_path / "out/config.json").read_text()) == config
    Classifier.from_pretrained(directory, ["red", "blue"]).export(tmp_path / "out", checkpoint=True)
    exported = json.loads((tmp_path / "out/config.json").read_text())
    assert exported["label_descriptions"] == {"blue": "sky", "red": "rose"}


@pytest.mark.parametrize(
    ("config", "output_count", "expected"),
    [
        ({"architecture": "resnet18", "labels": ["a", "b"]}, 2, ["a", "b"]),
        ({"label_descriptions": {"1": "b", "0": "a"}}, 2, ["a", "b"]),
        ({"id2label": {"0": "cracked"}}, 1, ["not cracked", "cracked"]),
        ({"id2label": {"0": "intact", "1": "cracked"}}, 1, ["intact", "cracked"]),
    ],
)
def test_class_names_are_read_in_every_notation(config, output_count, expected):
    assert _read_class_names(config, output_count) == expected


def test_a_failed_checkpoint_write_is_one_line(tiny_checkpoint, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise safetensors.SafetensorError("I/O error: No space left on device")

    monkeypatch.setattr("safetensors.torch.save_model", fail)
    with pytest.raises(BncError, match=r"cannot write .*out: I/O error: No space"):
        Classifier.from_pretrained(tiny_checkpoint).export(tmp_path / "out", checkpoint=True)
    assert not list(tmp_path.iterdir())
