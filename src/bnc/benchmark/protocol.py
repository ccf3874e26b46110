"""The evaluation protocol: train on one domain, adapt to another, and score on the same rows.

Training and adaptation are the pipeline's own, so the results are those that a user gets.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TypedDict

import numpy as np

from bnc import inputs
from bnc._utils.files import PathLike
from bnc._utils.logging import logger, track_progress
from bnc.backbones import RuntimeConfig
from bnc.errors import BncError
from bnc.estimation.metrics import compute_calibration_error
from bnc.features import FeatureSet
from bnc.features.embedding import load_features, resolve_dataset_backbone
from bnc.features.prompts import embed_class_names
from bnc.inputs.names import format_truncated_list
from bnc.methods import get_method
from bnc.methods.base import SourceData
from bnc.outputs.tables import FEATURE_SUFFIXES
from bnc.pipeline.adaptation import adapt_model
from bnc.pipeline.training import train_model

SCENARIOS = ("full", "long-tail", "partial", "single", "tiny")
"""Ways to subsample a target, which `sample_scenario` defines."""

_MIN_NOISY_DRAW_COUNT = 10
"""The minimum number of draws per shift, over all seeds, for `single` and `tiny`."""


@dataclass(frozen=True)
class Domain:
    """The labelled features of one domain.

    Attributes:
        name: Identifies the domain in the results.
        features: Shape `(row_count, feature_count)`.
        labels: The class name of each row. Classes are matched between domains by name.
        name_vectors: A text embedding for each of `np.unique(labels)`, if the backbone has a
            text encoder.
        is_source: Whether shifts start from this domain. Every domain is a target.
    """

    name: str
    features: np.ndarray
    labels: np.ndarray
    name_vectors: np.ndarray | None = None
    is_source: bool = True


@dataclass(frozen=True)
class Shift:
    """An ordered pair of domains.

    Attributes:
        source: The domain to train on.
        target: The domain to adapt to.
        indices: The rows of `target` whose class occurs in `source`.
        labels: The source's class index for each of those rows. They are used for subsampling and
            scoring, never for adapting.
    """

    source: Domain
    target: Domain
    indices: np.ndarray
    labels: np.ndarray

    @property
    def name(self) -> str:
        """Such as "amazon to webcam". It seeds the scenarios."""
        return f"{self.source.name} to {self.target.name}"

    @property
    def source_data(self) -> SourceData:
        """The source, as a method's `train` takes it."""
        classes, labels = np.unique(self.source.labels, return_inverse=True)
        return SourceData(self.source.features, labels, len(classes), self.source.name_vectors)


class Result(TypedDict):
    """The outcome of one run. The keys are those of the JSON and CSV output.

    Attributes:
        source: The name of the source domain.
        target: The name of the target domain.
        method: The name of the method.
        scenario: One of `SCENARIOS`.
        seed: The seed of training, adaptation and the scenario.
        draw: The index of the scenario's sample for this seed.
        n: The number of target rows in that sample.
        accuracy: The accuracy on those rows, in [0, 1].
        calibration_error: The expected calibration error on those rows, in [0, 1].
    """

    source: str
    target: str
    method: str
    scenario: str
    seed: int
    draw: int
    n: int
    accuracy: float
    calibration_error: float


def run_on_features(
    domains: Sequence[Domain],
    *,
    methods: Sequence[str],
    scenarios: Sequence[str] = ("full",),
    seeds: int = 3,
) -> list[Result]:
    """Run the benchmark on arrays.

    Args:
        domains: Two or more domains, with features from one backbone.
        methods: The names of the methods to compare.
        scenarios: Any of `SCENARIOS`.
        seeds: The number of seeds. They run from 0 to `seeds - 1`.

    Returns:
        One result for each method, seed, shift, scenario and draw.

    Raises:
        BncError: If an option is invalid, or two domains are incompatible.
    """
    check_options(methods, scenarios, seeds)
    noisy_draw_count = math.ceil(_MIN_NOISY_DRAW_COUNT / seeds)
    draws = [
        (scenario, draw)
        for scenario in dict.fromkeys(scenarios)
        for draw in range(noisy_draw_count if scenario in ("single", "tiny") else 1)
    ]
    runs = list(product(dict.fromkeys(methods), range(seeds), list_shifts(domains), draws))
    results, model_key = [], None
    with track_progress("Benchmarking", len(runs), "runs") as advance:
        for method, seed, shift, (scenario, draw) in runs:
            sample = sample_scenario(scenario, shift.labels, shift.name, seed, draw)
            target = FeatureSet.from_array(shift.target.features[shift.indices[sample]])
            needs_target = get_method(method).needs_target
            if needs_target or model_key != (method, seed, shift.source.name):
                model_key = (method, seed, shift.source.name)
                model = train_model(
                    FeatureSet.from_array(shift.source.features, shift.source.labels),
                    method=method,
                    seed=seed,
                    name_vectors=shift.source.name_vectors,
                    target=target if needs_target else None,
                )
            adapted, _ = adapt_model(model, target)
            probabilities = adapted.head.compute_probabilities(
                target.features[:, : model.head.feature_count]
            )
            labels = shift.labels[sample]
            result = Result(
                source=shift.source.name,
                target=shift.target.name,
                method=method,
                scenario=scenario,
                seed=seed,
                draw=draw,
                n=len(labels),
                accuracy=float(np.mean(probabilities.argmax(axis=1) == labels)),
                calibration_error=compute_calibration_error(probabilities, labels),
            )
            results.append(result)
            advance(1)
    return results


def check_options(methods: Sequence[str], scenarios: Sequence[str], seeds: int) -> None:
    """Validate the options of a benchmark.

    Args:
        methods: The names of the methods.
        scenarios: The names of the scenarios.
        seeds: The number of seeds.

    Raises:
        BncError: If a name is unknown, or there is nothing to run.
    """
    for method in methods:
        get_method(method)
    for scenario in scenarios:
        if scenario not in SCENARIOS:
            raise BncError(f"unknown scenario {scenario!r}; choose from {', '.join(SCENARIOS)}")
    if not methods or not scenarios or seeds < 1:
        raise BncError(
            "a benchmark needs at least one method, one scenario and one seed, got "
            f"methods={list(methods)}, scenarios={list(scenarios)} and seeds={seeds}"
        )


def sample_scenario(
    scenario: str, labels: np.ndarray, shift_name: str, seed: int, draw: int
) -> np.ndarray:
    """Subsample a target. The result depends only on the arguments, so all methods share it.

    Args:
        scenario: `full` keeps every row; `long-tail` a fraction of each class that decays
            geometrically from 1 to 1/20; `partial` a third of the classes, and at least two;
            `single` one class; and `tiny` 32 rows.
        labels: The class of each target row.
        shift_name: Seeds the sample, together with `seed` and `draw`.
        seed: The seed of the run.
        draw: The index of the sample for this seed.

    Returns:
        Distinct row indices. They are shuffled, since the order on disk would leak the labels.

    Raises:
        BncError: If `scenario` is not in `SCENARIOS`.
    """
    rng = np.random.default_rng([zlib.crc32(shift_name.encode(errors="replace")), seed, draw])
    classes = np.unique(labels)
    match scenario:
        case "full":
            indices = np.arange(len(labels))
        case "long-tail":
            samples, fractions = [], np.geomspace(1, 1 / 20, len(classes))
            for label, fraction in zip(rng.permutation(classes), fractions, strict=True):
                members = np.flatnonzero(labels == label)
                count = max(1, round(fraction * len(members)))
                samples.append(rng.choice(members, count, replace=False))
            indices = np.concatenate(samples)
        case "partial":
            selected = rng.permutation(classes)[: max(2, len(classes) // 3)]
            indices = np.flatnonzero(np.isin(labels, selected))
        case "single":
            indices = np.flatnonzero(labels == rng.choice(classes))
        case "tiny":
            indices = rng.permutation(len(labels))[:32]
        case _:
            raise BncError(f"unknown scenario {scenario!r}; choose from {', '.join(SCENARIOS)}")
    return rng.permutation(indices)


def list_shifts(domains: Sequence[Domain]) -> list[Shift]:
    """Pair each source domain with every other domain.

    Target classes that the source lacks are excluded, with a warning.

    Args:
        domains: The domains to pair.

    Returns:
        The shifts, grouped by source.

    Raises:
        BncError: If there is no pair, a source has one class, or a pair differs in feature count
            or shares no class.
    """
    shifts = []
    for source in (domain for domain in domains if domain.is_source):
        if (class_count := len(np.unique(source.labels))) < 2:
            raise BncError(f"{source.name} needs two or more classes, and has {class_count}")
        shifts += [_build_shift(source, target) for target in domains if target is not source]
    if not shifts:
        raise BncError("a benchmark needs a source domain and at least one other")
    return shifts


def load_domains(
    root: PathLike,
    *,
    backbone: str,
    sources: Sequence[str] | None = None,
    runtime: RuntimeConfig | None = None,
) -> list[Domain]:
    """Read and embed the domains of a data set. Unreadable images are excluded.

    Args:
        root: Each subdirectory of class directories in it, and each `.npz` or Parquet file, is a
            domain.
        backbone: The name or path of the backbone that embeds the images.
        sources: The domains that shifts start from. By default, all of them.
        runtime: The backbone's precision and device. By default, both are automatic.

    Returns:
        The domains, sorted by name.

    Raises:
        BncError: If there are fewer than two domains, a name in `sources` is not one of them, or
            their features come from different backbones.
    """
    paths = _find_domains(Path(root))
    for name in sources or ():
        if name not in paths:
            raise BncError(f"no domain {name!r} in {root}; choose from {', '.join(paths)}")
    datasets = {name: inputs.read(path, labelled=True) for name, path in paths.items()}
    backbones = {name: resolve_dataset_backbone(data, backbone) for name, data in datasets.items()}
    backbone_names = {name: spec.name for name, spec in backbones.items() if spec}
    if len(set(backbone_names.values())) > 1:
        pairs = ", ".join(map(" from ".join, backbone_names.items()))
        raise BncError(f"all domains need features from one backbone, got {pairs}")
    columns = next((dataset.columns for dataset in datasets.values() if dataset.columns), None)
    domains = []
    for name, spec in backbones.items():
        logger.info("Reading %s", name)
        dataset = inputs.align_columns(datasets[name], columns)
        feature_set = load_features(dataset, spec, runtime or RuntimeConfig())
        labels = np.asarray(feature_set.labels).astype(str)
        is_source, name_vectors = not sources or name in sources, None
        if spec and is_source:
            name_vectors = embed_class_names(spec, np.unique(labels).tolist())
        domains.append(Domain(name, feature_set.features, labels, name_vectors, is_source))
    return domains


def _build_shift(source: Domain, target: Domain) -> Shift:
    if source.features.shape[1] != target.features.shape[1]:
        raise BncError(
            f"{source.name} has {source.features.shape[1]} features per row, "
            f"but {target.name} has {target.features.shape[1]}"
        )
    is_known = np.isin(target.labels, source.labels)
    if not is_known.any():
        raise BncError(f"{source.name} and {target.name} have no class name in common")
    if not is_known.all():
        names = format_truncated_list(np.unique(target.labels[~is_known]).astype(str).tolist())
        logger.warning("excluded classes of %s that %s lacks: %s", target.name, source.name, names)
    labels = np.searchsorted(np.unique(source.labels), target.labels[is_known])
    return Shift(source, target, np.flatnonzero(is_known), labels)


def _find_domains(root: Path) -> dict[str, Path]:
    try:
        entries = sorted(path for path in root.iterdir() if not path.name.startswith((".", "__")))
    except OSError as error:
        raise BncError(f"cannot list the domains in {root}: {error.strerror}") from error
    directories = {path.name: path for path in entries if path.is_dir()}
    files = {path.stem: path for path in entries if path.suffix.lower() in FEATURE_SUFFIXES}
    paths = dict(sorted((files | directories).items()))
    if len(paths) == 1 and directories:  # An unpacked archive, with the domains one level down.
        return _find_domains(*directories.values())
    if len(paths) < 2:
        raise BncError(
            "a benchmark needs two or more domains, as <domain>/<class>/ directories or "
            f"feature files, and {root} has {len(paths)}"
        )
    return paths
