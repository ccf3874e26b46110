"""`Classifier` with the user's own network."""

import copy
import pickle

import numpy as np
import pytest
import samples
import torch
from PIL import Image
from sklearn.base import clone
from torch import nn
from torchvision.transforms import ToTensor

import bnc
from bnc import BncError, Classifier


@pytest.fixture
def network():
    """In training mode, where a forward pass would move the batch norm's statistics."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )


@pytest.fixture
def photos(tmp_path):
    return samples.write_photos(tmp_path)


def test_a_module_works_as_the_backbone_and_is_never_changed(network, photos):
    before = copy.deepcopy(network.state_dict())
    model = Classifier(network, preprocess=ToTensor()).fit(photos[0]).adapt(photos[1])
    assert model.score(photos[1]) == 1
    assert pickle.loads(pickle.dumps(model)).score(photos[1]) == 1
    assert clone(model).fit(photos[0]).score(photos[0]) == 1
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in network.modules())
    assert all(p.requires_grad and p.grad is None for p in network.parameters())


def test_loading_needs_the_same_module_again(network, photos, tmp_path):
    model, file = Classifier(network, preprocess=ToTensor()).fit(photos[0]), tmp_path / "model"
    model.save(file)
    loaded = bnc.load(file, backbone=network, preprocess=ToTensor())
    np.testing.assert_array_equal(loaded.predict_proba(photos[1]), model.predict_proba(photos[1]))
    with pytest.raises(BncError, match=r"your own nn\.Module"):
        bnc.load(file).predict(photos[1])
    nn.init.ones_(network[0].bias)
    with pytest.raises(BncError, match="other weights"):
        bnc.load(file, backbone=network, preprocess=ToTensor())


def test_a_whole_network_predicts_as_it_did_before(network, photos):
    linear, file = nn.Linear(8, 3), photos[1] / "red/0.png"
    model = Classifier.from_linear(linear, ["z", "y", "x"], backbone=network, preprocess=ToTensor())
    with torch.no_grad():
        expected = linear(network.eval()(ToTensor()(Image.open(file))[None])).softmax(1)
    np.testing.assert_allclose(model.predict_proba(file), expected, atol=1e-6)
    assert model.predict(file)[0] == "zyx"[expected.argmax()]


def test_a_linear_layer_adapts_from_its_weights_alone_and_is_never_changed(tmp_path):
    _, y, target = samples.make_features()
    linear = nn.Linear(12, 3, bias=False)
    nn.init.eye_(linear.weight)
    Classifier.from_linear(linear).save(tmp_path / "model")
    adapted = bnc.load(tmp_path / "model").adapt(torch.tensor(target, requires_grad=True))
    assert adapted.score(target, torch.tensor(y)) == 1
    assert 0.5 < adapted.adaptation_.estimate.accuracy <= 1
    assert torch.equal(linear.weight, torch.eye(3, 12))


def test_later_training_of_the_layer_does_not_affect_the_classifier():
    linear, rows = nn.Linear(12, 3), samples.make_features()[0]
    model = Classifier.from_linear(linear)
    before = model.predict_proba(rows)
    nn.init.zeros_(linear.weight)
    np.testing.assert_array_equal(model.adapt(rows, method="none").predict_proba(rows), before)


@pytest.mark.parametrize(
    ("linear", "classes", "message"),
    [
        (nn.Sequential(), None, "not Sequential"),
        (nn.Conv2d(3, 3, 1), None, "a row for each class"),
        (nn.Linear(4, 3), ["a", "b"], "3 outputs, but 2 class names"),
        (nn.Linear(4, 3), ["a", "b", "b"], "2 of them distinct"),
        (nn.Linear(4, 2), {"dog": 1, "cat": 0}, "must be a list"),
        ((np.full((2, 4), np.nan), None), None, "NaN"),
    ],
)
def test_an_invalid_linear_classifier_is_rejected(linear, classes, message):
    with pytest.raises(BncError, match=message):
        Classifier.from_linear(linear, classes)


def test_a_width_mismatch_between_layer_and_backbone_is_reported(network, photos):
    model = Classifier.from_linear(nn.Linear(5, 3), backbone=network, preprocess=ToTensor())
    with pytest.raises(BncError, match="gives 8 features, but the classifier takes 5"):
        model.predict(photos[1])


def test_a_classifier_trained_on_a_modules_embedded_features_takes_images(network, photos):
    embedded = bnc.embed(photos[0], backbone=network, preprocess=ToTensor())
    assert Classifier(network, preprocess=ToTensor()).fit(embedded).score(photos[0]) == 1
    with pytest.raises(BncError, match="come from the backbone"):
        Classifier(nn.Conv2d(3, 8, 3), preprocess=ToTensor()).fit(embedded)


def test_images_can_be_labelled_by_row_index(network, photos):
    model = Classifier(network, preprocess=ToTensor()).fit(photos[0])
    result = model.evaluate(photos[0], labels={0: "blue", 23: "red", 8: "red"})
    assert (result.n, result.accuracy) == (3, 2 / 3)
