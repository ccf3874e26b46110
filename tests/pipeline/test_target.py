"""A large target is sampled before it is embedded. The sample size is 60 here, not 5,000."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import samples
from PIL import Image

from bnc import Classifier, embed
from bnc.backbones import RuntimeConfig
from bnc.cli.formatting import format_adaptation, format_check
from bnc.inputs.label_records import LabelRecord
from bnc.serialization import describe_model
from bnc.web.session import ReviewModel

SAMPLE_SIZE, IMAGE_COUNT = 60, 240


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(
        "bnc.pipeline.target.sample_adaptation_indices",
        lambda n, *_, **__: range(min(n, SAMPLE_SIZE)),
    )


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return samples.write_photos(tmp_path_factory.mktemp("large"), IMAGE_COUNT // 3)


@pytest.fixture(scope="module")
def model(photos, tiny_backbone):
    studio = sorted(photos[0].glob("*/?.png"))
    return Classifier(tiny_backbone).fit(studio, [path.parent.name for path in studio])


@pytest.fixture
def field(photos):
    return photos[1]


@pytest.fixture
def embedded(monkeypatch):
    """The paths passed to `embed_images`, including cache hits."""
    from bnc.features import embedding

    seen, embed_images = set(), embedding.embed_images

    def record_images(images, *arguments, **options):
        seen.update(image for image in images if isinstance(image, str))
        return embed_images(images, *arguments, **options)

    monkeypatch.setattr(embedding, "embed_images", record_images)
    return seen


def label_red_images(field, count):
    return {str(path): "red" for path in sorted(field.glob("red/*"))[:count]}


def test_every_command_embeds_and_reports_the_same_sample(model, field, embedded, tmp_path):
    adapted = model.adapt(field)
    result, checked = adapted.adaptation_, adapted.check(field)
    assert set(adapted.suggest(field, 5)) < embedded
    adapted.estimate(field)
    adapted.report(field, tmp_path / "report.html")
    assert len(embedded) == SAMPLE_SIZE
    for found in result.to_json(), checked.to_json():
        assert (found["n"], found["n_sampled"]) == (IMAGE_COUNT, SAMPLE_SIZE)
    for text in format_adaptation(result), format_check(checked):
        assert "a sample of 60 of 240 examples" in text
    assert "a random sample of 240" in (tmp_path / "report.html").read_text()
    assert checked.n_labelled == SAMPLE_SIZE
    assert checked.estimate.low < adapted.score(field) <= checked.estimate.high
    assert checked.estimate.low == pytest.approx(0.05 ** (1 / 60))  # Exact for 60 correct of 60.
    assert len(embedded) == IMAGE_COUNT


def test_fit_samples_its_target_as_adapt_does(model, field, tiny_backbone, photos, embedded):
    studio = sorted(photos[0].glob("*/?.png"))
    both = Classifier(tiny_backbone).fit(studio, [p.parent.name for p in studio], target=field)
    assert both.adaptation_ == model.adapt(field).adaptation_
    assert len(embedded) == len(studio) + SAMPLE_SIZE


def test_features_and_epoch_based_methods_are_not_sampled(model, field, tiny_backbone):
    assert model.adapt(embed(field, backbone=tiny_backbone)).adaptation_.n_sampled == IMAGE_COUNT
    paper = Classifier(tiny_backbone, "bnc").fit(field)
    assert paper.adapt(field).adaptation_.n_sampled == IMAGE_COUNT


def test_labels_outside_the_sample_are_used_but_excluded_from_the_class_mix(model, field):
    labels, baseline = label_red_images(field, 70), model.check(field)
    result = model.adapt(field, labels=labels).adaptation_
    assert (result.n, result.n_sampled, result.n_labelled) == (IMAGE_COUNT, SAMPLE_SIZE, 70)
    assert result.class_mix == pytest.approx(baseline.class_mix, abs=0.04)
    checked = model.check(sorted(field.glob("*/*")), labels=labels)
    assert (checked.n_labelled, checked.class_mix) == (70, baseline.class_mix)


def test_sparse_labels_in_the_data_are_all_used(model, field, tmp_path):
    labels = label_red_images(field, 40)
    rows = (f"{path},{labels.get(str(path), '')}\n" for path in sorted(field.glob("*/*")))
    (table := tmp_path / "table.csv").write_text("path,label\n" + "".join(rows))
    assert model.check(table).n_labelled == 40
    model.report(table, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "measured on 40 labels" in page
    assert (
        f"<small>{round(SAMPLE_SIZE * model.check(field).class_mix['red'])} in all</small>" in page
    )


def test_labelled_files_are_matched_after_renaming(model, field, tmp_path, embedded):
    labels = {str(path): path.parent.name for path in field.glob("*/1?.png")}
    labelled = model.adapt(field, labels=labels)
    for index, path in enumerate(sorted(field.glob("*/*"))):
        shutil.copy(path, tmp_path / f"{index}.png")
    renamed = {str(tmp_path / f"{n}.png"): p for n, p in enumerate(sorted(field.glob("*/*")))}
    labelled_paths = {new for new, old in renamed.items() if str(old) in labels}
    embedded.clear()
    labelled.adapt(tmp_path)
    assert labelled_paths < embedded
    assert len(embedded) <= SAMPLE_SIZE + len(labels)
    assert labelled_paths.isdisjoint(labelled.suggest(tmp_path, 50, random=True))
    readapted = labelled.adapt(field)
    np.testing.assert_allclose(
        readapted.predict_proba(field), labelled.predict_proba(field), atol=1e-3
    )


def test_labels_without_file_fingerprints_disable_sampling(model, field):
    paths = sorted(field.glob("*/*"))
    in_memory = [Image.open(path).copy() for path in paths]
    assert model.adapt(in_memory).adaptation_.n_sampled == SAMPLE_SIZE
    labelled = model.adapt(in_memory, labels={0: "blue", 239: "red"})
    assert labelled.adapt(field).adaptation_.n_sampled == IMAGE_COUNT

    labelled = model.adapt(field, labels=label_red_images(field, 3))
    assert labelled.adapt(in_memory).adaptation_.n_sampled == IMAGE_COUNT
    history = labelled.model_.history
    fingerprints = history.fingerprints.copy()
    fingerprints[:, 2] = 0  # As loaded from a file that has no column of file sizes.
    labelled.model_ = replace(labelled.model_, history=replace(history, fingerprints=fingerprints))
    assert labelled.adapt(field, labels=label_red_images(field, 4)).adaptation_.n_labelled == 4


@pytest.mark.parametrize("random", [False, True])
def test_suggestion_count_may_exceed_the_sample_size(model, field, random):
    labels = label_red_images(field, 30)
    suggested = set(model.suggest(field, 100, labels=labels, random=random))
    assert len(suggested) == 100
    assert suggested.isdisjoint(labels)


def test_a_review_shows_a_sample_and_learns_from_every_label(model, field, tmp_path, embedded):
    model.save(tmp_path / "model")
    review = ReviewModel(tmp_path / "model", [field], tmp_path / "out", RuntimeConfig())
    assert len(review.paths) == len(embedded) == SAMPLE_SIZE
    labels = label_red_images(field, 20)
    records = {path: LabelRecord(path, label) for path, label in labels.items()}
    assert review.adapt(records).target.unsampled_count == IMAGE_COUNT - SAMPLE_SIZE
    record = describe_model(Classifier.load(tmp_path / "out").model_)["adaptation"]
    assert (record["n"], record["n_sampled"], record["n_labelled"]) == (
        IMAGE_COUNT,
        SAMPLE_SIZE,
        20,
    )
