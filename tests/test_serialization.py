"""The model file: its contents, and the errors for invalid files."""

import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
import samples

import bnc
from bnc import BncError, Classifier


@pytest.fixture
def file(tmp_path):
    X, y, target = samples.make_features()
    Classifier(random_state=7).fit(X, y).adapt(target).save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def read_contents(file):
    with safetensors.safe_open(file, "numpy") as opened:
        return json.loads(opened.metadata()["bnc"]), safetensors.numpy.load_file(file)


def rewrite_file(file, change):
    description, tensors = read_contents(file)
    change(description, tensors)
    safetensors.numpy.save_file(tensors, file, {"bnc": json.dumps(description)})


def test_the_description_names_the_format_classes_method_and_seed(file):
    expected = {"format_version": 3, "classes": [0, 1, 2], "method": "auto", "seed": 7}
    assert read_contents(file)[0].items() >= expected.items()


def test_dates_as_labels_are_kept_as_text(tmp_path):
    np.savez(tmp_path / "days.npz", X=np.eye(2), y=np.array([0, 1], "datetime64[D]"))
    Classifier().fit(tmp_path / "days.npz").save(tmp_path / "model")
    assert bnc.load(tmp_path / "model").classes_.tolist() == ["1970-01-01", "1970-01-02"]


def test_the_file_holds_no_path_of_the_data(tmp_path, tiny_backbone):
    studio, field = samples.write_photos(tmp_path)
    Classifier(tiny_backbone).fit(studio).adapt(field).save(tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    assert not [word for word in (b"studio", b"field", b".png") if word in content]
    assert read_contents(tmp_path / "model")[0]["backbone"].keys() >= {"revision", "preprocessing"}


@pytest.mark.parametrize("method", ["auto", "bnc", "shot"])
def test_array_shapes_are_independent_of_the_row_count(method, tmp_path):
    def get_saved_shapes(row_count):
        X, y, target = samples.make_features(row_count)
        Classifier(method=method).fit(X, y).adapt(target).save(tmp_path / "model")
        return {name: array.shape for name, array in read_contents(tmp_path / "model")[1].items()}

    assert get_saved_shapes(60) == get_saved_shapes(150)


@pytest.mark.parametrize("length", [0, 4, 8, 100, -1])
def test_a_truncated_file_is_reported(file, length):
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(BncError, match="truncated"):
        bnc.load(file)


@pytest.mark.parametrize(
    "content",
    [
        b"path,label\na.png,cat\n",
        pickle.dumps({"weight": [1.0, 2.0]}),
        safetensors.numpy.save({"weight": np.eye(2)}),
    ],
    ids=["text", "pickle", "safetensors"],
)
def test_a_file_of_another_format_is_reported(file, content):
    file.write_bytes(content)
    with pytest.raises(BncError, match="not a bnc model"):
        bnc.load(file)


def test_a_newer_format_version_is_reported(file):
    rewrite_file(file, lambda description, _: description.update(format_version=4))
    with pytest.raises(BncError, match=r"newer format 4.*upgrade"):
        bnc.load(file)


@pytest.mark.parametrize(
    "damage",
    [
        lambda description, _: description.update(activations=["gelu"]),
        lambda description, _: description.update(classes=[0, 1]),
        lambda description, _: description.pop("seed"),
        lambda description, _: description.pop("format_version"),
        lambda _, tensors: tensors.pop("reference.weight"),
        lambda _, tensors: tensors.update(
            {"head.0.weight": tensors["head.0.weight"].reshape(3, 12)}
        ),
        lambda _, tensors: tensors.update({"head.0.bias": np.full(3, np.nan, "f4")}),
    ],
)
def test_a_damaged_file_is_reported(file, damage):
    rewrite_file(file, lambda *_: None)
    bnc.load(file)
    rewrite_file(file, damage)
    with pytest.raises(BncError, match="damaged"):
        bnc.load(file)


def test_every_changed_byte_is_detected(file):
    original = file.read_bytes()
    for position in range(len(original)):
        changed = bytearray(original)
        changed[position] ^= 1
        file.write_bytes(changed)
        with pytest.raises(BncError):
            bnc.load(file)
