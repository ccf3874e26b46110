"""Choose the rows to label: to teach a model, to measure it, or to find a rare class."""

from collections.abc import Collection, Iterable

import numpy as np

from bnc._utils.logging import logger
from bnc.backbones import RuntimeConfig
from bnc.errors import BncError, check_seed
from bnc.estimation.active_learning import select_informative_rows
from bnc.features import FeatureSet
from bnc.inputs import DataSource, Label, LabelSource
from bnc.model import Model
from bnc.pipeline.target import embed_target, read_target, sample_target


def suggest_paths(
    model: Model,
    data: DataSource,
    count: int,
    runtime: RuntimeConfig,
    *,
    labels: LabelSource | None = None,
    random: bool = False,
    class_name: Label | None = None,
    seed: int | None = None,
) -> list[str]:
    """Read, sample and embed some data, and choose the rows to label.

    Args:
        model: The model.
        data: The data.
        count: The maximum number of rows.
        runtime: The backbone's precision and device.
        labels: Labels of rows to leave out.
        random: Whether to draw a uniform sample in place of the most informative rows.
        class_name: A class whose likeliest rows to choose in their place.
        seed: By default, the model's.

    Returns:
        The rows' paths.

    Raises:
        BncError: If `count` is under 1, or `class_name` is not a class or is given with `random`.
    """
    check_seed(seed)
    if count < 1:
        raise BncError(f"the number to suggest must be at least 1, got {count}")
    if random and class_name is not None:
        raise BncError("--class and --random choose in different ways: give one of them")
    output = None if class_name is None else model.find_output(class_name)
    labelled = read_target(model, data, labels)
    min_size = count + len(labelled.labels) + len(model.seen_labels)
    plan = sample_target(model, labelled, min_size=min_size)
    target, class_indices = embed_target(model, plan, labelled.labels, runtime)
    seed = model.training.seed if seed is None else seed
    rows = suggest_rows(
        model, target, count, seed, labelled_rows=class_indices, random=random, output=output
    )
    if not rows:
        logger.warning("every row has a label already, so there is none to suggest")
    return [target.paths[row] for row in rows]


def suggest_rows(
    model: Model,
    target: FeatureSet,
    count: int,
    seed: int,
    *,
    labelled_rows: Collection[int] = (),
    random: bool = False,
    output: int | None = None,
) -> list[int]:
    """Choose the rows to label, among those that the model has not learnt from.

    Args:
        model: The model.
        target: The features.
        count: The maximum number of rows.
        seed: The random seed.
        labelled_rows: Further rows to leave out.
        random: Whether to draw a uniform sample in place of the most informative rows.
        output: The index of a class whose likeliest rows to choose in their place.

    Returns:
        Row indices, best first. Any prefix of a uniform sample is one too.
    """
    extra = range(target.sample_count, len(target.features))
    excluded = np.array(sorted({*labelled_rows, *extra, *find_learnt_rows(model, target)}), int)
    candidates = np.setdiff1d(np.arange(len(target.features)), excluded)
    if random:
        # With the seed alone, a later round would draw the rows next to those of an earlier one.
        rng = np.random.default_rng([seed, len(model.seen_labels), len(excluded), *excluded])
        return rng.permutation(candidates)[:count].tolist()
    if output is not None:
        margins = model.head.compute_margins(target.features, np.array([output]))[candidates, 0]
        return candidates[np.argsort(-margins, kind="stable")[:count]].tolist()
    return rank_informative_rows(model, target.features, count, seed, excluded).tolist()


def rank_informative_rows(
    model: Model, features: np.ndarray, count: int, seed: int, excluded: np.ndarray
) -> np.ndarray:
    """Rank rows by how much their labels would teach a model.

    Args:
        model: The model.
        features: Shape `(row_count, feature_count)`.
        count: The maximum number of rows.
        seed: The random seed.
        excluded: The rows that have labels, in ascending order.

    Returns:
        Row indices, best first.
    """
    rows = select_informative_rows(model.source, model.head, features, count, seed, excluded)
    return np.array(rows, int)


def find_learnt_rows(
    model: Model, target: FeatureSet, labelled_rows: Iterable[int] = ()
) -> dict[int, int]:
    """Find the rows whose labels have adapted or calibrated a model.

    Args:
        model: The model.
        target: The rows to search.
        labelled_rows: Rows that have labels now, which are searched more thoroughly.

    Returns:
        The class index that the model was given, or `UNKNOWN_INDEX`, by row.
    """
    seen = model.seen_labels
    has_files = target.images or not target.paths[0].isdigit()
    entries = seen.find_rows(target, labelled_rows if has_files else ())
    return {row: int(seen.class_indices[entry]) for row, entry in entries.items()}
