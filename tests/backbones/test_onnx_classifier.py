"""Importing and exporting the graphs that `torch.onnx` writes."""

import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch
from backbones.helpers import embed_on_cpu, predict_with_module, replace_last_layer
from PIL import Image
from torch import nn

from bnc import BncError, Classifier
from bnc.export import export_checkpoint, export_onnx

pytestmark = pytest.mark.filterwarnings("ignore")
OPTIONS = {"mean": 0.5, "std": 0.25}


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, values):
        return self.function(values, *self.layers)


def build_network(*head, channel_count=3):
    body = nn.Conv2d(channel_count, 64, 3, 2), nn.BatchNorm2d(64), nn.ReLU()
    head = head or (nn.Flatten(), nn.Linear(64, 3))
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), *head).eval()


def write_graph(path, network, shape=(1, 3, 32, 32), dtype=torch.float32, **options):
    example = torch.zeros(shape, dtype=dtype)
    options = {"dynamo": False, "input_names": ["pixels"]} | options  # The name that bnc also uses.
    torch.onnx.export(network.eval(), (example,), path, verbose=False, **options)
    return path


def describe_interface(path):
    session = onnxruntime.InferenceSession(path)
    return [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]


HEADS = {
    "gemm": lambda: (nn.Flatten(), nn.Linear(64, 3)),
    "no bias": lambda: (nn.Flatten(), nn.Linear(64, 3, bias=False)),
    "matmul": lambda: (Apply(lambda x: x.view(-1, 1, 64)), nn.Linear(64, 3), nn.Flatten()),
    "convolution": lambda: (nn.Conv2d(64, 3, 1), Apply(lambda x: x.view(-1, 3))),
    "hidden layer": lambda: (nn.Flatten(), nn.Linear(64, 5), nn.ReLU(), nn.Linear(5, 3)),
}


@pytest.fixture(autouse=True)
def _seed_weights():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("head", HEADS)
def test_each_form_of_last_layer_is_found_and_replaced(head, opset, make_images, tmp_path):
    network, paths = build_network(*HEADS[head]()), make_images(3)
    with_softmax = nn.Sequential(network, nn.Softmax(1))
    path = write_graph(tmp_path / "in.onnx", with_softmax, opset_version=opset)
    imported = Classifier.from_pretrained(path, **OPTIONS)
    expected = predict_with_module(network, paths)
    assert imported.predict_proba(paths) == pytest.approx(expected, abs=1e-5)

    for class_count in 3, 2:
        model = replace_last_layer(imported, class_count)
        expected = model.head.compute_probabilities(embed_on_cpu(paths, model.backbone))
        export_checkpoint(model, tmp_path / "out.onnx")
        onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
        graph_input, (name, dtype, shape) = describe_interface(path)
        output = name, dtype, [shape[0], class_count]
        assert describe_interface(tmp_path / "out.onnx") == [graph_input, output]
        pixels = model.backbone.preprocessing.apply(Image.open(paths[0]))[None]
        batch = (pixels.transpose(0, 3, 1, 2).astype("f") / 255 - 0.5) / 0.25
        (actual,) = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"pixels": batch})
        assert actual == pytest.approx(expected[:1], abs=1e-5)
    again = Classifier.from_pretrained(tmp_path / "out.onnx", **OPTIONS)
    assert again.classes_.tolist() == ["v", "w"]

    export_onnx(model, tmp_path / "plain.onnx")
    assert Classifier.from_pretrained(tmp_path / "plain.onnx").predict_proba(
        paths
    ) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("shape", "dtype", "prepare", "options"),
    [
        ((1, 32, 32, 3), torch.float32, lambda x: x.permute(0, 3, 1, 2), OPTIONS),
        ((4, 3, 32, 32), torch.float32, lambda x: x, OPTIONS),
        ((1, 3, 32, 32), torch.float16, lambda x: x.float(), OPTIONS),
        ((1, 32, 32, 1), torch.float32, lambda x: x.permute(0, 3, 1, 2), OPTIONS),
        ((1, 3, 32, 32), torch.float32, lambda x: (x / 255 - 0.5) * 4, {"mean": 0, "std": 1 / 255}),
        ((1, 3, 32, 32), torch.uint8, lambda x: (x.float() / 255 - 0.5) * 4, {"image_size": 32}),
    ],
)
def test_each_form_of_input_gets_its_pixels(shape, dtype, prepare, options, make_images, tmp_path):
    is_grey, paths = shape[3] == 1, make_images(3)
    network = build_network(channel_count=1 if is_grey else 3)
    path = write_graph(tmp_path / "in.onnx", nn.Sequential(Apply(prepare), network), shape, dtype)
    expected = predict_with_module(network, paths, mode="L" if is_grey else "RGB")
    actual = Classifier.from_pretrained(path, **options).predict_proba(paths)
    assert actual == pytest.approx(expected, abs=2e-4)


def test_the_dynamo_exporters_external_data_is_read_and_hashed(make_images, tmp_path):
    network, paths = build_network(), make_images(2)
    path = write_graph(tmp_path / "in.onnx", network, dynamo=True)
    imported = Classifier.from_pretrained(path, **OPTIONS)
    expected = predict_with_module(network, paths)
    assert imported.predict_proba(paths) == pytest.approx(expected, abs=1e-5)
    imported.export(tmp_path / "out" / "model.onnx", checkpoint=True)
    assert describe_interface(tmp_path / "out" / "model.onnx") == describe_interface(path)
    data_path = tmp_path / "in.onnx.data"
    data_path.write_bytes(bytes(data_path.stat().st_size))
    with pytest.raises(BncError, match="has changed"):
        imported.export(tmp_path / "out" / "model.onnx", checkpoint=True)
    data_path.unlink()
    with pytest.raises(BncError, match=r"keeps its weights in in\.onnx\.data"):
        Classifier.from_pretrained(path, **OPTIONS)


def test_an_embedding_output_and_a_single_logit_are_kept(make_images, tmp_path):
    head = Apply(lambda x, a, b: (y := a(x), b(y).sigmoid()), nn.Linear(64, 5), nn.Linear(5, 1))
    path = write_graph(tmp_path / "in.onnx", build_network(nn.Flatten(), head))
    imported, paths = Classifier.from_pretrained(path, ["no", "yes"], **OPTIONS), make_images(2)
    imported.export(tmp_path / "out.onnx", checkpoint=True)
    assert describe_interface(tmp_path / "out.onnx") == describe_interface(path)
    again = Classifier.from_pretrained(tmp_path / "out.onnx", **OPTIONS)
    assert again.classes_.tolist() == ["no", "yes"]
    assert again.predict_proba(paths) == pytest.approx(imported.predict_proba(paths))


def test_nodes_may_be_in_any_order(make_images, tmp_path):
    network, paths = build_network(), make_images(1)
    model = onnx.load(write_graph(tmp_path / "in.onnx", network))
    model.graph.node.reverse()
    onnx.save(model, tmp_path / "in.onnx")
    actual = Classifier.from_pretrained(tmp_path / "in.onnx", **OPTIONS).predict_proba(paths)
    assert actual == pytest.approx(predict_with_module(network, paths), abs=1e-5)


def test_a_graph_over_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("bnc.backbones.onnx_classifier.MAX_ONNX_BYTES", 1000)
    with pytest.raises(BncError, match="over 2 GB"):
        Classifier.from_pretrained(write_graph(tmp_path / "in.onnx", build_network()))


def test_ultralytics_metadata_gives_the_classes_and_preprocessing(tmp_path):
    model = onnx.load(write_graph(tmp_path / "in.onnx", build_network()))
    metadata = {"author": "Ultralytics", "imgsz": "[32, 32]", "names": "{1: 'b', 0: 'a', 2: 'c'}"}
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, tmp_path / "in.onnx")
    imported = Classifier.from_pretrained(tmp_path / "in.onnx")
    assert imported.classes_.tolist() == ["a", "b", "c"]
    expected = "resize the shorter side to 32 (bilinear); crop the centre 32×32; mean 0; std 1"
    assert imported.model_.backbone.preprocessing.describe() == expected
    export_checkpoint(replace_last_layer(imported, 2), tmp_path / "out.onnx")
    exported = {x.key: x.value for x in onnx.load(tmp_path / "out.onnx").metadata_props}
    assert exported == metadata | {"names": "{0: 'v', 1: 'w'}"}


@pytest.mark.parametrize(
    ("last", "graph_options", "options", "message"),
    [
        (nn.Tanh(), {}, OPTIONS, "not come from one linear layer; import a table"),
        (nn.Sigmoid(), {}, OPTIONS, "multi-label"),
        (
            Apply(lambda x, a, b: (a(x), b(x)), nn.Linear(3, 2), nn.Linear(3, 4)),
            {},
            OPTIONS,
            "ends in 2 linear layers",
        ),
        (nn.Identity(), {}, {}, "preprocessing: give --mean, --std as"),
        (nn.Identity(), {"dynamic_axes": {"pixels": [0, 2, 3]}}, OPTIONS, "give --image-size as"),
        (nn.Identity(), {}, OPTIONS | {"image_size": 40}, "takes 32×32 pixels, but .* 40×40"),
        (nn.Identity(), {}, OPTIONS | {"architecture": "resnet18"}, "only for a state dict"),
    ],
)
def test_a_graph_that_cannot_be_taken_is_refused(tmp_path, last, graph_options, options, message):
    path = write_graph(tmp_path / "in.onnx", build_network().append(last), **graph_options)
    with pytest.raises(BncError, match=message):
        Classifier.from_pretrained(path, **options)


def test_a_truncated_file_or_a_model_of_features_is_refused(tmp_path):
    path = write_graph(tmp_path / "in.onnx", nn.Linear(4, 2), (1, 4))
    with pytest.raises(BncError, match=r"float32 of shape \[1, 4\], not a batch of images"):
        Classifier.from_pretrained(path)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(BncError, match="truncated or not ONNX"):
        Classifier.from_pretrained(path)


def test_nothing_imports_torch(make_images, tmp_path):
    write_graph(tmp_path / "in.onnx", build_network())
    script = f"""
import sys
sys.modules["torch"] = None
from bnc import cli, serialization
from bnc.features.embedding import adapt_batch_norm
for line in [
    "import in.onnx -o model --mean 0 --std 1",
    "predict model 0.png",
    "export model -o theirs.onnx --checkpoint",
    "export model -o plain.onnx",
]:
    assert cli.run(line.split()) == 0, line
assert not adapt_batch_norm(serialization.load_model("model").backbone, {make_images(1)}, "auto")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
