"""Adapting models that have no source images, changing backbone, and changing classes."""

import copy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import samples
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import bnc
from bnc import BncError, Classifier, cli
from bnc.backbones import RuntimeConfig
from bnc.inputs.label_records import LabelRecord
from bnc.web.session import ReviewModel

pytestmark = pytest.mark.usefixtures("tiny_teacher")
NAMES = list(samples.COLOURS)


@pytest.fixture(scope="module")
def domains(tmp_path_factory):
    return samples.write_photos(tmp_path_factory.mktemp("photos"), per_class=27)


@pytest.fixture
def field(domains):
    return domains[1]


@pytest.fixture
def paths(field):
    return sorted(map(str, field.glob("*/*")))


@pytest.fixture
def imported():
    return Classifier.from_pretrained(samples.build_colour_network(), NAMES, preprocess=to_tensor)


@pytest.fixture(params=["names", "predictions", "checkpoint", "teacher", "images"])
def any_model(request, tiny_checkpoint, domains, paths, imported):
    if request.param == "names":
        return Classifier.from_names(NAMES)
    if request.param == "predictions":
        return Classifier.from_predictions(build_prediction_table(imported, paths))
    if request.param == "checkpoint":
        return Classifier.from_pretrained(tiny_checkpoint).adapt(paths, mixed=True)
    if request.param == "teacher":
        return imported.adapt(paths, backbone="siglip-base")
    return Classifier().fit(domains[0])


def build_prediction_table(model, paths):
    return pd.DataFrame(model.predict_proba(paths), columns=model.classes_).assign(path=paths)


def get_true_labels(paths):
    return {path: Path(path).parent.name for path in paths}


def test_a_module_is_adapted_and_never_changed(field, paths, tmp_path):
    network = samples.build_colour_network().train()
    before = copy.deepcopy(network.state_dict())
    imported = Classifier.from_pretrained(network, NAMES, preprocess=to_tensor)
    adapted = imported.adapt(field)
    assert imported.score(field) < 0.4 and adapted.score(field) == 1
    assert adapted.adaptation_.changed == np.mean(imported.predict(paths) != adapted.predict(paths))

    module = adapted.to_module()
    adapted.export(tmp_path / "exported", checkpoint=True)
    assert network.training and all(p.requires_grad for p in network.parameters())
    assert all(torch.equal(value, before[name]) for name, value in network.state_dict().items())
    assert not torch.equal(module[1].running_mean, network[1].running_mean)
    logits = module(torch.stack([to_tensor(Image.open(path)) for path in paths])).detach()
    assert logits.softmax(1).numpy() == pytest.approx(adapted.predict_proba(paths), abs=1e-4)

    adapted.save(tmp_path / "model")
    loaded = bnc.load(tmp_path / "model", backbone=network, preprocess=to_tensor)
    assert (loaded.predict_proba(paths) == adapted.predict_proba(paths)).all()
    with pytest.raises(BncError, match="pass it and its transform again"):
        bnc.load(tmp_path / "model").to_module()


def test_a_single_class_target_changes_nothing_and_widens_the_interval(imported, field, paths):
    adapted = imported.adapt(field / "blue")
    assert not adapted.model_.backbone.statistics
    assert (adapted.predict(paths) == imported.predict(paths)).all()
    estimate = adapted.adaptation_.estimate
    assert estimate.low < 0.4 and estimate.high == 1 and not estimate.trusted


def test_confidence_alone_is_not_trusted(imported, field):
    named = Classifier.from_names(["blue", "green"])
    for model, data in (imported, field), (named, field / "red"):
        assert model.predict_proba(data).max(axis=1).mean() > 0.6
        assert model.estimate(data).low < 0.1
    assert named.estimate([field / "blue", field / "green"]).trusted


def test_readapting_starts_from_the_imported_network(imported, field, paths):
    adapted = imported.adapt(field)
    assert (adapted.adapt(field).predict_proba(paths) == adapted.predict_proba(paths)).all()
    restored = adapted.adapt(field, method="none")
    assert (restored.predict_proba(paths) == imported.predict_proba(paths)).all()


def test_adaptation_persists_through_a_single_class_target(imported, field):
    adapted = imported.adapt(field)
    assert imported.score(field / "red", ["red"] * 27) == 0
    assert adapted.adapt(field / "red").score(field) == 1
    assert adapted.adapt(field / "red", backbone="siglip-base").adaptation_.class_mix["red"] == 1


def test_the_report_baseline_uses_the_original_batch_norm_statistics(imported, field, tmp_path):
    imported.adapt(field).report(field, tmp_path / "report.html")
    expected = f"it got {imported.score(field):.0%} of the 81 labelled images right before"
    assert expected in (tmp_path / "report.html").read_text()


def test_a_table_of_labels_alone_gives_a_better_model_without_torch(
    imported, field, paths, tmp_path, monkeypatch
):
    labels = [
        name if row % 3 == 0 else "blue" for row, name in enumerate(get_true_labels(paths).values())
    ]
    pd.DataFrame({"path": paths, "label": labels}).to_csv(tmp_path / "original.csv")
    (tmp_path / "names.txt").write_text("\n".join(NAMES))
    Classifier.from_names(NAMES).predict(paths[:1])  # Only the tiny backbone's conversion needs it.
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.chdir(tmp_path)
    assert cli.run(["import", "original.csv", "-o", "imported"]) == 0
    assert cli.run(["train", "--classes", "names.txt", "-o", "named"]) == 0
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert bnc.load("imported").score(field) == bnc.load("named").score(field) == 1


def test_numbered_predictions_take_their_names_from_the_list(field, paths):
    table = pd.DataFrame(
        {"path": paths, "label": [NAMES.index(x) for x in get_true_labels(paths).values()]}
    )
    assert Classifier.from_predictions(table, NAMES).score(field) == 1


def test_every_origin_accepts_labels_and_is_checked(any_model, field, paths, tmp_path):
    labels = get_true_labels(paths[::9]) | dict.fromkeys(paths[-27::3], "crimson")
    any_model.adapt(field, labels=labels).save(tmp_path / "model")
    model = bnc.load(tmp_path / "model").adapt(paths[1:])  # One labelled image is missing.
    assert model.predict(paths[-2:]).tolist() == ["crimson"] * 2
    assert set(model.suggest(field, 5)).isdisjoint(labels)
    checked = model.check(paths, labels=labels | get_true_labels(paths[1:50:3]), min_accuracy=0.5)
    assert (checked.n_learnt, checked.n_labelled, checked.gate.passed) == (len(labels), 17, True)
    model.report(field, tmp_path / "report.html")

    narrowed = model.adapt(field, classes=["crimson", "green", "red"])
    assert narrowed.predict([paths[30], paths[-1]]).tolist() == ["green", "crimson"]
    assert narrowed.model_.history.class_indices.max() == 2
    with pytest.raises(BncError, match="keep two or more"):
        model.adapt(field, classes=["crimson", "green"])


def test_every_origin_accepts_a_new_class_by_name(any_model, paths):
    rng = np.random.default_rng(0)
    pixels = rng.normal((200, 190, 30), 8, (27, 48, 48, 3)).clip(0, 255).astype("u1")
    images = [*paths, *map(Image.fromarray, pixels)]
    adapted = any_model.adapt(images, classes=[*NAMES, "yellow"])
    for model in adapted, adapted.adapt(images):
        assert model.score(images, [*get_true_labels(paths).values(), *["yellow"] * 27]) > 0.95


def test_a_review_starts_from_the_distilled_model(tiny_checkpoint, field, paths, tmp_path):
    imported = Classifier.from_pretrained(tiny_checkpoint)
    imported.save(tmp_path / "original")
    review = ReviewModel(tmp_path / "original", [field], tmp_path / "out", RuntimeConfig())
    content = review.adapt({})
    assert (bnc.load(tmp_path / "out").predict(paths) == imported.adapt(field).predict(paths)).all()
    assert (content.unadapted_predictions == imported.predict_proba(paths).argmax(axis=1)).all()
    records = {paths[0]: LabelRecord(paths[0], "navy")}
    assert review.adapt(records).model.head.output_count == 4


def test_a_model_moves_to_another_backbone(domains, field, tiny_checkpoint, paths):
    model = (
        Classifier(precision="fp32")
        .fit(domains[0])
        .adapt(field, labels=get_true_labels(paths[::20]))
    )
    moved = model.adapt(field, backbone=tiny_checkpoint)
    assert (moved.n_features_in_, moved.score(field), moved.adaptation_.n_labelled) == (16, 1, 5)
    assert moved.adaptation_.to_json()["agreement"] > 0.95
    assert model.adapt(field, backbone="siglip-base").adaptation_.agreement is None
    with pytest.raises(BncError, match="needs images"):
        model.adapt(bnc.embed(field), backbone=tiny_checkpoint)
    with pytest.raises(BncError, match="needs the method auto"):
        model.adapt(field, backbone=tiny_checkpoint, method="none")
    with pytest.raises(BncError, match="export this model to ONNX"):
        moved.to_module()


def test_unknown_detection_persists_through_distillation(imported, field):
    model = imported.adapt(field, unknown=True)
    for readapted in model.adapt(field), model.adapt(field, backbone="siglip-base"):
        assert readapted.classes_.tolist() == [*NAMES, "unknown"]


def test_descriptions_affect_training_on_source_images(domains):
    paths = sorted(map(str, domains[0].glob("*/*")))
    y, descriptions = np.repeat(list("abc"), 27), dict(zip("abc", NAMES, strict=True))
    plain, described = (Classifier().fit(paths, y, classes=x).model_ for x in (None, descriptions))
    assert described.descriptions["a"].description == "blue"
    assert not np.allclose(plain.source.weight, described.source.weight)


@pytest.mark.parametrize(
    ("columns", "classes"),
    [
        (["LABEL_0", "LABEL_1", "LABEL_2"], dict(zip(NAMES, range(3), strict=True))),
        (["1", "2", "3"], dict(enumerate(NAMES, 1))),
    ],
)
def test_class_list_names_numbered_predictions_by_index(imported, paths, field, columns, classes):
    table = pd.DataFrame(imported.predict_proba(paths), columns=columns).assign(path=paths)
    assert Classifier.from_predictions(table, classes).score(field) == 1
