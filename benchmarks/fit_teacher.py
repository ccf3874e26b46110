"""Choose eight fields of `TeacherConfig`, on all data sets and without each one.

It prints the values chosen on all of them, which are the defaults to ship.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd

from benchmarks.harness import Experiment, build_parser, get_work_directory
from benchmarks.own_classifier import (
    SHIFTS,
    Images,
    prepare_checkpoint,
    sample_targets,
    split_source,
)
from benchmarks.shifts import HELD_OUT_TEACHER, Shift, write_held_out
from bnc import Classifier
from bnc._utils.arrays import normalize_rows
from bnc.backbones import DEFAULT_BACKBONE, resolve_backbone
from bnc.features.embedding import embed_images
from bnc.features.prompts import embed_classes
from bnc.head import Layer
from bnc.methods.distillation import cross_validate_student, fit_student
from bnc.methods.teacher import (
    TeacherConfig,
    TeacherOutput,
    compute_teacher_targets,
    sharpen_logits,
)
from bnc.model import Model

type Grid = dict[str, list[float] | list[tuple[float, float]]]
"""By field of `TeacherConfig`, its candidate values. The search starts from the middle ones."""

_TEACHER_GRID: Grid = {
    "classifier_weight": [1.0, 1.4, 2.0, 2.8, 4.0],
    "cluster_weight": [1.0, 2.0, 4.0],
    "name_top_similarity": [0.05, 0.1, 0.2],
    "self_weight": [0.2, 0.6, 1.0],
    "sharpness_range": [(2.0, 8.0), (4.0, 8.0), (8.0, 8.0)],
    "row_count_range": [(8, 40), (8, 80), (8, 160)],
}
_TRUST_GRID: Grid = {
    "contrast_range": [(0.01, 0.02), (0.02, 0.04), (0.03, 0.06)],
    "separation_range": [(0.02, 0.04), (0.03, 0.06), (0.045, 0.09)],
}
"""These guard against harm, so they are scored by the student, on images that it has not seen."""
_LOSS_WEIGHT = 10
"""The weight of a point that a target loses, beyond one image, relative to a point gained."""
_MAX_IMAGE_COUNT = 700


@dataclass(frozen=True, eq=False)
class _Trial:
    """One target as arrays. Its first rows are for adapting, and the rest for scoring a student.

    Attributes:
        cell: The data set, source, classifier and scenario, and whether the names are used.
        labels: The class index of every row.
        teacher_features: The adaptation rows, in the teacher's backbone.
        similarities: Their cosines with the class names.
        probabilities: The classifier's output for them.
        layer: The classifier.
        features: Every row, as `layer` takes it.
    """

    cell: tuple[str, ...]
    labels: np.ndarray
    teacher_features: np.ndarray
    similarities: np.ndarray
    probabilities: np.ndarray
    layer: Layer
    features: np.ndarray


def main() -> None:
    """Run the search, and optionally store the held-out choices."""
    parser = build_parser(__doc__)
    names = [shift.data_set for shift in SHIFTS]
    parser.add_argument("--data-set", nargs="+", choices=names, default=names)
    parser.add_argument("--record", action="store_true", help=f"write {HELD_OUT_TEACHER.name}")
    arguments = parser.parse_args()
    logging.getLogger("bnc").setLevel(logging.ERROR)
    experiment = Experiment(
        arguments.data, get_work_directory(arguments), bfloat16=arguments.bfloat16
    )
    shifts = [shift for shift in SHIFTS if shift.data_set in arguments.data_set]
    trials = [trial for shift in shifts for trial in _build_trials(experiment, shift)]
    # Trust is 1 on the large targets, and those take most of the time.
    small_trials = [t for t in trials if len(t.probabilities) <= 200 and t.cell[2] != "resnet50"]
    search_teacher = _build_search(trials, _score_teacher, _TEACHER_GRID)
    search_trust = _build_search(small_trials, _score_student, _TRUST_GRID)
    start, choices = replace(TeacherConfig(), **_select_middle(_TRUST_GRID)), {}
    for excluded in "", *arguments.data_set:
        config = search_trust(search_teacher(start, excluded), excluded)
        choices[excluded] = {name: getattr(config, name) for name in _TRUST_GRID | _TEACHER_GRID}
    for name, value in choices.pop("").items():
        print(f"{name} = {value}")
    if arguments.record:
        write_held_out(HELD_OUT_TEACHER, choices)


def _build_search(
    trials: list[_Trial], score: Callable[[_Trial, TeacherConfig], float], grid: Grid
) -> Callable[[TeacherConfig, str], TeacherConfig]:
    """Return a coordinate search that ignores one data set. Its calls share their scores."""

    @cache
    def score_cells(config: TeacherConfig) -> pd.Series:
        scores = pd.DataFrame(
            {"cell": trial.cell, "score": score(trial, config)} for trial in trials
        )
        return scores.groupby("cell").score.mean()

    def search(start: TeacherConfig, excluded: str) -> TeacherConfig:
        def compute_mean_score(config: TeacherConfig) -> float:
            return np.mean([x for cell, x in score_cells(config).items() if cell[0] != excluded])

        best = replace(start, **_select_middle(grid))
        for name, values in grid.items():
            candidates = [best, *(replace(best, **{name: value}) for value in values)]
            best = max(candidates, key=compute_mean_score)
        return best

    return search


def _select_middle(grid: Grid) -> dict[str, float | tuple[float, float]]:
    return {name: values[len(values) // 2] for name, values in grid.items()}


def _score_teacher(trial: _Trial, config: TeacherConfig) -> float:
    labels = trial.labels[: len(trial.probabilities)]
    return _compute_gain(_run_teacher(trial, config).targets, trial.probabilities, labels)


def _score_student(trial: _Trial, config: TeacherConfig) -> float:
    teacher, seen_count = _run_teacher(trial, config), len(trial.probabilities)
    if not teacher.trust:
        return 0.0
    seen, unseen = np.split(trial.features, [seen_count])
    problem = trial.layer, seen, sharpen_logits(np.log(teacher.targets.clip(1e-6))), 0
    agrees = trial.probabilities.argmax(axis=1) == teacher.targets.argmax(axis=1)
    if not cross_validate_student(*problem).is_better_than(agrees):
        return 0.0
    return _compute_gain(
        fit_student(*problem)(unseen), trial.layer(unseen), trial.labels[seen_count:]
    )


def _run_teacher(trial: _Trial, config: TeacherConfig) -> TeacherOutput:
    arrays = trial.teacher_features, trial.similarities, trial.probabilities
    return compute_teacher_targets(*arrays, 0, is_mixed=False, config=config)


def _compute_gain(after: np.ndarray, before: np.ndarray, labels: np.ndarray) -> float:
    gained = np.sum(after.argmax(axis=1) == labels) - np.sum(before.argmax(axis=1) == labels)
    return (gained + (_LOSS_WEIGHT - 1) * min(gained + 1, 0)) / len(labels)


def _build_trials(experiment: Experiment, forward: Shift) -> Iterator[_Trial]:
    """Use two linear classifiers in both directions, and the fine-tuned network forward."""
    for shift in forward, Shift(forward.data_set, forward.target, forward.source):
        training = split_source(experiment, shift)[0]
        classifiers = {
            backbone: Classifier(backbone).fit(training.paths.tolist(), training.labels)
            for backbone in ("resnet50", "dinov2-small")
        }
        if shift == forward:
            checkpoint = prepare_checkpoint(experiment, shift)
            classifiers["fine-tuned"] = Classifier.from_pretrained(checkpoint)
        for scenario, images in sample_targets(experiment, shift):
            for kind, classifier in classifiers.items():
                cell = shift.data_set, shift.source, kind, scenario
                trial = _build_trial(cell, classifier.model_, images.shuffle(0, _MAX_IMAGE_COUNT))
                yield trial
                yield replace(trial, cell=(*cell, "no names"), similarities=0 * trial.similarities)


def _build_trial(cell: tuple[str, ...], model: Model, images: Images) -> _Trial:
    paths, seen_count = images.paths.tolist(), len(images.paths) // 2
    teacher = resolve_backbone(DEFAULT_BACKBONE)
    teacher_features = normalize_rows(embed_images(paths[:seen_count], teacher).features)
    features, (layer,) = embed_images(paths, model.backbone).features, model.head.layers
    return _Trial(
        cell,
        model.find_class_indices(images.labels),
        teacher_features,
        teacher_features @ embed_classes(teacher, model.described_classes, teacher_features).T,
        model.head.compute_probabilities(features[:seen_count]),
        replace(layer, activation="identity"),
        normalize_rows(features) if layer.activation == "unit_length" else features,
    )


if __name__ == "__main__":
    main()
