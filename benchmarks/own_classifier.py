"""Measure the models that need no source images, for docs/results/own-classifier.md."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import networks
from benchmarks.estimate import evaluate_estimate
from benchmarks.harness import (
    Cells,
    Experiment,
    Job,
    Record,
    average_records,
    format_changes,
    format_percents,
    run_script,
)
from benchmarks.shifts import Shift, load_auto_config, load_teacher_config
from bnc import Classifier, inputs
from bnc.backbones import DEFAULT_BACKBONE, RuntimeConfig, resolve_backbone
from bnc.benchmark.protocol import sample_scenario
from bnc.inputs.predictions import read_predictions
from bnc.model import Model, TrainingRecord
from bnc.pipeline.adaptation import Hyperparameters
from bnc.pipeline.importers import import_predictions
from bnc.pipeline.transfer import adapt_to_data

SHIFTS = [
    Shift("aerial", "low", "high"),
    Shift("blood", "lab1", "lab2"),
    Shift("solar", "mono", "poly"),
    Shift("grocery", "stores-a", "stores-b"),
    Shift("office31", "amazon", "webcam"),
    Shift("pacs-third", "photo", "cartoon"),
]
_GROUPS = {"fine-tuned": SHIFTS}
_ORIGINAL = "original model"
_IMAGENET_CHECKPOINTS = "microsoft/resnet-50", "google/vit-base-patch16-224"
_IMAGENET_NAMES = {
    "back_pack": "backpack",
    "bike": "mountain bike",
    "bike_helmet": "crash helmet",
    "bottle": "water bottle",
    "keyboard": "computer keyboard",
    "laptop_computer": "laptop",
    "mobile_phone": "cellular telephone",
    "mouse": "mouse",
    "mug": "coffee mug",
    "printer": "printer",
    "projector": "projector",
}
"""By Office-31's name of a class, ImageNet's."""
_ZERO_SHOT_DOMAINS = {
    "office31": ("amazon", "dslr", "webcam"),
    "pacs-third": ("art_painting", "cartoon", "photo", "sketch"),
    "aerial": ("low", "high"),
    "grocery": ("stores-b",),
    "blood": ("lab1", "lab2"),
    "solar": ("mono", "poly"),
}
_RUNTIME = RuntimeConfig()


@dataclass(frozen=True)
class Images:
    """Image paths and their class names."""

    paths: np.ndarray
    labels: np.ndarray

    @classmethod
    def read(cls, directory: Path) -> Images:
        """List the class directories of `directory`."""
        files = sorted(directory.glob("*/*"))
        return cls(np.array(list(map(str, files))), np.array([file.parent.name for file in files]))

    def select(self, rows: np.ndarray) -> Images:
        """Keep `rows`, which are indices or a mask."""
        return Images(self.paths[rows], self.labels[rows])

    def shuffle(self, seed: int, limit: int) -> Images:
        """Keep at most `limit` random images, in random order."""
        return self.select(np.random.default_rng(seed).permutation(len(self.paths))[:limit])

    def split(self, fraction: float) -> tuple[Images, Images]:
        """Return a random `fraction` of the images, and the rest."""
        order = np.random.default_rng(0).permutation(len(self.paths))
        first, rest = np.split(order, [round(fraction * len(order))])
        return self.select(np.sort(first)), self.select(np.sort(rest))

    def score(self, model: Model) -> float:
        """Return the accuracy of `model`. Of ImageNet's lists of synonyms, the first counts."""
        features = model.embed(inputs.read(self.paths.tolist(), labelled=False), _RUNTIME).features
        predicted = model.output_labels[model.head.predict(features)]
        return float(np.mean(self.labels == [name.split(",")[0] for name in predicted]))


def tabulate_methods(experiment: Experiment) -> Cells:
    """Accuracy in %.

    Every method adapts on half of the target, without labels, and is scored on the other half. The
    last column is the mean with the shipped constants.
    """
    records = experiment.collect(measure_methods, _GROUPS)
    shipped = replace(experiment, is_shipped=True).collect(measure_methods, _GROUPS)
    shipped_means = shipped.groupby("method").accuracy.mean()
    cells = [["method", *records["shift"].unique(), "mean", "shipped"]]
    for method, rows in records.groupby("method", sort=False):
        shipped_mean = np.nan if method in (_ORIGINAL, "AdaBN", "Tent") else shipped_means[method]
        cells.append([method, *format_percents(*rows.accuracy, rows.accuracy.mean(), shipped_mean)])
    return cells


def tabulate_scenarios(experiment: Experiment) -> Cells:
    """The change from the original model, in points.

    It is the mean over the shifts, and in brackets the worst shift. "No shift" is the rest of the
    source. "One class" takes up to ten of a target's largest classes in turn.
    """
    records = experiment.collect(measure_scenarios, _GROUPS)
    cells = [["target", *records.method.unique()]]
    for scenario, rows in records.groupby("scenario", sort=False):
        changes = average_records(rows, "method", "shift").groupby("method", sort=False).change
        pairs = map(format_changes, changes.mean(), changes.min(), strict=True)
        cells.append([scenario, *(f"{mean} ({worst})" for mean, worst in pairs)])
    return cells


def tabulate_estimate(experiment: Experiment) -> Cells:
    """Over all targets of the scenarios: the largest loss, and the quality of the estimate.

    The last two columns are for the whole targets alone. Coverage and "falsely trusted" are in % of
    targets, and the rest in points.
    """
    records = experiment.collect(measure_scenarios, _GROUPS)
    cells = [["method", "worst target", "coverage", "falsely trusted", "width", "error"]]
    for method, rows in records.groupby("method", sort=False):
        overall = rows[["coverage", "falsely trusted"]].mean()
        whole = rows[rows.scenario == "whole target"][["width", "error"]].mean()
        cells.append(
            [method, *format_changes(rows.change.min()), *format_percents(*overall, *whole)]
        )
    return cells


def tabulate_imagenet(experiment: Experiment) -> Cells:
    """Accuracy in % on Office-31's webcam images of 11 classes that ImageNet has.

    Each model adapts on one half and is scored on the other.
    """
    records = experiment.collect(measure_imagenet, {"": [Shift("office31", "imagenet", "webcam")]})
    frame = records.set_index("checkpoint").loc[:, "as imported":]
    rows = [[f"`{name}`", *format_percents(*values)] for name, values in frame.iterrows()]
    return [["checkpoint", *frame.columns], *rows]


def tabulate_names(experiment: Experiment) -> Cells:
    """Accuracy in %, adapting and scoring on a whole domain, as a mean over a data set's domains.

    For `grocery` the domain is stores-b, and the classes have kinds and descriptions.
    """
    groups = {
        name: [Shift(name, "names", domain) for domain in domains]
        for name, domains in _ZERO_SHOT_DOMAINS.items()
    }
    cells = [["data set", "not adapted", "adapted", "worst domain"]]
    for name, rows in experiment.collect(measure_names, groups).groupby("group", sort=False):
        worst = format_changes((rows.after - rows.before).min())
        cells.append([name, *format_percents(rows.before.mean(), rows.after.mean()), *worst])
    return cells


def measure_methods(job: Job) -> Iterator[Record]:
    """Score the fine-tuned network, AdaBN, Tent and each of bnc's ways, on the whole target."""
    checkpoint = prepare_checkpoint(job.experiment, job.shift)
    adaptation_half, test_half = Images.read(_locate_target(job)).split(0.5)
    original = Classifier.from_pretrained(checkpoint)
    yield {"method": _ORIGINAL, "accuracy": test_half.score(original.model_)}
    for name, adapt in ("AdaBN", networks.apply_adabn), ("Tent", networks.apply_tent):
        network = adapt(networks.load_network(checkpoint), adaptation_half.paths)
        predicted = original.classes_[networks.predict_classes(network, test_half.paths)]
        yield {"method": name, "accuracy": np.mean(predicted == test_half.labels)}
    for name, model in _adapt_checkpoint(job, checkpoint, adaptation_half, with_mixed=True):
        yield {"method": name, "accuracy": test_half.score(model)}


def measure_scenarios(job: Job) -> Iterator[Record]:
    """Compare each of bnc's ways with the fine-tuned network, on every scenario's targets."""
    checkpoint = prepare_checkpoint(job.experiment, job.shift)
    original = Classifier.from_pretrained(checkpoint).model_
    for scenario, images in sample_targets(job.experiment, job.shift):
        adaptation_half, test_half = images.split(0.5)
        before = test_half.score(original)
        for name, model in _adapt_checkpoint(job, checkpoint, adaptation_half, with_mixed=False):
            after = test_half.score(model)
            record = {"scenario": scenario, "method": name, "change": after - before}
            yield record | evaluate_estimate(model, after)


def measure_imagenet(job: Job) -> Iterator[Record]:
    """Adapt ImageNet classifiers, with all their classes and narrowed to those of the target."""
    images = Images.read(_locate_target(job))
    images = images.select(np.isin(images.labels, list(_IMAGENET_NAMES)))
    images = replace(images, labels=np.array([_IMAGENET_NAMES[name] for name in images.labels]))
    adaptation_half, test_half = images.split(0.5)
    classes, paths = list(_IMAGENET_NAMES.values()), adaptation_half.paths.tolist()
    adapt = partial(adapt_to_data, data=paths, runtime=_RUNTIME, config=_load_config(job))
    for name in _IMAGENET_CHECKPOINTS:
        original = Classifier.from_pretrained(name).model_
        yield {
            "checkpoint": name,
            "as imported": test_half.score(original),
            "adapted": test_half.score(adapt(original)[0]),
            "narrowed to the 11": test_half.score(Classifier.from_pretrained(name, classes).model_),
            "narrowed and adapted": test_half.score(adapt(original, classes=classes)[0]),
        }


def measure_names(job: Job) -> Iterator[Record]:
    """Adapt a zero-shot classifier. `<data set>-classes.csv` may describe its classes."""
    data_set, directory, config = job.shift.data_set, _locate_target(job), _load_config(job)
    if not job.experiment.is_shipped:
        config = replace(config, auto=load_auto_config(data_set))
    class_file = job.experiment.data_directory / f"{data_set}-classes.csv"
    class_names = sorted({path.name for path in directory.parent.glob("*/*")})
    model = Classifier.from_names(class_file if class_file.exists() else class_names).model_
    images = Images.read(directory)
    adapted, _ = adapt_to_data(model, images.paths.tolist(), _RUNTIME, config=config)
    yield {"before": images.score(model), "after": images.score(adapted)}


def split_source(experiment: Experiment, shift: Shift) -> tuple[Images, Images]:
    """Return the original model's training images, and the rest: a target with no shift."""
    return Images.read(experiment.locate_data_set(shift.data_set) / shift.source).split(0.8)


def prepare_checkpoint(experiment: Experiment, shift: Shift) -> Path:
    """Fine-tune a network on the source, unless the work directory has it."""
    name = f"{shift.data_set}-{shift.source}{'-bfloat16' * experiment.bfloat16}"
    directory = experiment.work_directory / "checkpoints" / name
    if not (directory / "config.json").exists():  # timm writes it after the weights.
        training, rest = split_source(experiment, shift)
        classes = np.union1d(training.labels, rest.labels).tolist()
        networks.finetune_network(
            training.paths, training.labels, classes, directory, experiment.bfloat16
        )
    return directory


def sample_targets(experiment: Experiment, shift: Shift) -> Iterator[tuple[str, Images]]:
    """Yield each scenario's name with each of its targets."""
    images = Images.read(experiment.locate_data_set(shift.data_set) / shift.target)
    classes, sizes = np.unique(images.labels, return_counts=True)
    yield "whole target", images
    for draw in range(2):
        yield "80 images", images.shuffle(draw, 80)
    scenarios = {"long-tail": "long tail"} | (
        {"partial": "some classes"} if len(classes) > 2 else {}
    )
    for scenario, title in scenarios.items():
        for draw in range(2):
            yield (
                title,
                images.select(sample_scenario(scenario, images.labels, shift.target, 0, draw)),
            )
    for index in np.argsort(-sizes, kind="stable")[:10]:
        if sizes[index] >= 10:
            yield "one class", images.select(images.labels == classes[index])
    unshifted = split_source(experiment, shift)[1]
    yield "no shift", unshifted
    if len(classes) > 2:
        rows = sample_scenario("partial", unshifted.labels, shift.source, 0, 0)
        yield "no shift, some classes", unshifted.select(rows)


def _adapt_checkpoint(
    job: Job, checkpoint: Path, images: Images, *, with_mixed: bool
) -> Iterator[tuple[str, Model]]:
    """Yield the name and the adapted model of each way to start from a classifier."""
    config, paths = _load_config(job), images.paths.tolist()
    adapt = partial(adapt_to_data, data=paths, runtime=_RUNTIME, config=config)
    original = Classifier.from_pretrained(checkpoint)
    unnamed = Classifier.from_pretrained(checkpoint, use_names=False)
    yield "own network", adapt(original.model_)[0]
    yield "own network, `--no-names`", adapt(unnamed.model_)[0]
    if with_mixed:
        yield "own network, `--mixed`", adapt(original.model_, mixed=True)[0]
    yield "`--backbone siglip-base`", adapt(original.model_, backbone="siglip-base")[0]
    if with_mixed:
        model, _ = adapt(original.model_, backbone="siglip-base", mixed=True)
        yield "`--backbone siglip-base --mixed`", model

    probabilities = pd.DataFrame(original.predict_proba(paths), columns=original.classes_)
    labels = pd.DataFrame({"label": original.predict(paths)})
    backbone, training = resolve_backbone(DEFAULT_BACKBONE), TrainingRecord(seed=0)
    for name, table, classes in (
        ("from probabilities", probabilities, None),
        ("from labels", labels, inputs.read_classes(original.classes_)),
    ):
        predictions = read_predictions(table.assign(path=paths))
        model = import_predictions(
            predictions, classes, backbone, training, _RUNTIME, config=config
        )
        yield name, adapt(model)[0]


def _locate_target(job: Job) -> Path:
    return job.experiment.locate_data_set(job.shift.data_set) / job.shift.target


def _load_config(job: Job) -> Hyperparameters:
    """Hold out the teacher's constants. `auto` keeps its shipped weights."""
    if job.experiment.is_shipped:
        return Hyperparameters()
    return Hyperparameters(teacher=load_teacher_config(job.shift.data_set))


if __name__ == "__main__":
    run_script(
        tabulate_methods, tabulate_scenarios, tabulate_estimate, tabulate_imagenet, tabulate_names
    )
