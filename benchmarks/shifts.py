"""The shifts that bnc is measured on, their features, and the constants fitted without each."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bnc.benchmark.protocol import list_shifts, load_domains, sample_scenario
from bnc.estimation.accuracy import EstimateConfig
from bnc.features import FeatureSet
from bnc.methods.base import SourceData
from bnc.methods.config import AutoConfig, PriorConfig
from bnc.methods.teacher import TeacherConfig
from bnc.model import Model
from bnc.pipeline.adaptation import Hyperparameters, adapt_model
from bnc.pipeline.training import train_model

HELD_OUT_AUTO = Path(__file__).with_name("held_out_auto.json")
HELD_OUT_TEACHER = Path(__file__).with_name("held_out_teacher.json")
DRAW_COUNT = 10

type FittedWeights = dict[str, dict[str, float]]
"""`evidence_weights` of `PriorConfig`, and any weight fields of `EstimateConfig`."""


class Shift(NamedTuple):
    """Identifies an ordered pair of domains."""

    data_set: str
    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.data_set}, {self.source} to {self.target}"


def _pair_domains(data_set: str, *domains: str) -> list[Shift]:
    return [Shift(data_set, source, target) for source, target in permutations(domains, 2)]


REAL = {
    "real shifts": [
        *_pair_domains("aerial", "high", "low"),
        *_pair_domains("blood", "lab1", "lab2"),
        Shift("grocery", "catalogue", "stores-b"),
        Shift("grocery", "stores-a", "stores-b"),
        *_pair_domains("solar", "mono", "poly"),
    ]
}
SPECIALISED = {
    "specialised shifts": [
        Shift("sar_vehicles", "simulated", "measured"),
        *_pair_domains("pcb_defects", "line_scan", "color_camera"),
        *_pair_domains("plant_disease", "lab", "field"),
        *_pair_domains("blood", "lab1", "lab2"),
        Shift("solar", "mono", "poly"),
    ]
}
OFFICE = {"office31": _pair_domains("office31", "amazon", "dslr", "webcam")}
PACS = {
    "pacs-third": [
        shift
        for shift in _pair_domains("pacs-third", "art_painting", "cartoon", "photo", "sketch")
        if shift.source in ("art_painting", "photo")
    ]
}
DIGITS = {"digits": [Shift("digits", "printed", "handwritten")]}
ALL_GROUPS = REAL | SPECIALISED | OFFICE | PACS | DIGITS
"""By the label of its row in the tables, each group of shifts. Groups may overlap."""

ALL_SHIFTS = list(dict.fromkeys(shift for group in ALL_GROUPS.values() for shift in group))
DATA_SETS = list(dict.fromkeys(shift.data_set for shift in ALL_SHIFTS))


@dataclass(frozen=True)
class Task:
    """One shift as arrays, and the constants to adapt with.

    Attributes:
        name: Seeds the scenarios.
        source: The training data.
        features: The target's features.
        labels: The target's class indices.
        config: The hyperparameters that `adapt` passes to the product.
    """

    name: str
    source: SourceData
    features: np.ndarray
    labels: np.ndarray
    config: Hyperparameters = Hyperparameters()  # noqa: RUF009 (It is immutable.)

    @cached_property
    def model(self) -> Model:
        """The unadapted model of the default method."""
        return self.train("auto")

    @cached_property
    def adapted(self) -> Model:
        """That model, adapted to the whole target without labels."""
        return self.adapt(self.features)

    @cached_property
    def logistic(self) -> Model:
        """The baseline of logistic regression."""
        return self.train("logistic")

    def train(self, method: str) -> Model:
        """Train a model on the source, with its class names."""
        source = FeatureSet.from_array(self.source.features, self.source.labels)
        return train_model(source, method=method, name_vectors=self.source.name_vectors)

    def adapt(
        self,
        features: np.ndarray,
        model: Model | None = None,
        *,
        labels: dict[int, int] | None = None,
        unknown: bool = False,
        class_prior: np.ndarray | None = None,
        seed: int | None = None,
    ) -> Model:
        """Adapt `model`, by default `self.model`, as the product does."""
        target = FeatureSet.from_array(features)
        return adapt_model(
            model or self.model,
            target,
            labels=labels,
            unknown=unknown,
            class_prior=class_prior,
            seed=seed,
            config=self.config,
        )[0]

    def sample(self, scenario: str, draw: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and labels of one draw of a scenario."""
        indices = sample_scenario(scenario, self.labels, self.name, draw, 0)
        return self.features[indices], self.labels[indices]

    def drop_views(self) -> Task:
        """Keep only the pooled output of the features."""
        pooled = np.s_[:, : len(self.model.source.weight)]
        source = replace(self.source, features=self.source.features[pooled])
        return replace(self, source=source, features=self.features[pooled])

    def select_classes(self, classes: np.ndarray, source_rows: np.ndarray | None = None) -> Task:
        """Keep only `classes`, indexed in that order, and optionally only `source_rows`."""
        new_indices = np.full(self.source.class_count, -1)
        new_indices[classes] = np.arange(len(classes))
        if source_rows is None:
            source_rows = np.isin(self.source.labels, classes)
        name_vectors, is_kept = self.source.name_vectors, np.isin(self.labels, classes)
        source = SourceData(
            self.source.features[source_rows],
            new_indices[self.source.labels[source_rows]],
            len(classes),
            None if name_vectors is None else name_vectors[classes],
        )
        name = f"{self.name}, classes {classes.tolist()}"
        return Task(
            name, source, self.features[is_kept], new_indices[self.labels[is_kept]], self.config
        )


@cache
def load_task(directory: Path, shift: Shift, backbone: str, *, is_shipped: bool = False) -> Task:
    """Load a shift from the data set in `directory`, through bnc's feature cache.

    Unless `is_shipped`, it adapts with the weights that were fitted without its data set.
    """
    task = _load_tasks(directory, shift.data_set, backbone)[f"{shift.source} to {shift.target}"]
    config = Hyperparameters(auto=AutoConfig() if is_shipped else load_auto_config(shift.data_set))
    return replace(task, config=config)


def score_model(model: Model, features: np.ndarray, labels: np.ndarray) -> float:
    """Return the accuracy, in [0, 1]."""
    return float(np.mean(model.head.predict(features[:, : model.head.feature_count]) == labels))


def load_auto_config(data_set: str) -> AutoConfig:
    """Return weights fitted without `data_set`: the shipped ones, if it was not in their fit."""
    weights = json.loads(HELD_OUT_AUTO.read_text()).get(data_set)
    return build_auto_config(weights) if weights else AutoConfig()


def build_auto_config(weights: FittedWeights) -> AutoConfig:
    """Return the shipped configuration with other weights."""
    estimate_weights = dict(weights)
    priors = PriorConfig(evidence_weights=estimate_weights.pop("evidence_weights"))
    return AutoConfig(priors=priors, estimate=EstimateConfig(**estimate_weights))


def load_teacher_config(data_set: str) -> TeacherConfig:
    """Return constants chosen without `data_set`: the shipped ones, if they never saw it."""
    fields = json.loads(HELD_OUT_TEACHER.read_text()).get(data_set, {})
    return TeacherConfig(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})


def write_held_out(file: Path, constants: Mapping[str, Mapping[str, object]]) -> None:
    """Store the constants that were fitted without each data set, one data set per line."""
    lines = [f" {json.dumps(name)}: {json.dumps(values)}" for name, values in constants.items()]
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _list_sources(data_set: str) -> list[str]:
    """Return the domains that the shifts of `data_set` start from."""
    return sorted({shift.source for shift in ALL_SHIFTS if shift.data_set == data_set})


@cache
def _load_tasks(directory: Path, data_set: str, backbone: str) -> dict[str, Task]:
    domains = load_domains(directory, backbone=backbone, sources=_list_sources(data_set))
    return {
        pair.name: Task(
            pair.name, pair.source_data, pair.target.features[pair.indices], pair.labels
        )
        for pair in list_shifts(domains)
    }
