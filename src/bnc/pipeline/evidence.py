"""Decide which labels may measure a model, and how many rows each of them represents."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bnc import inputs
from bnc._utils.arrays import iterate_blocks
from bnc._utils.logging import logger
from bnc.backbones import RuntimeConfig
from bnc.errors import BncError
from bnc.estimation import design
from bnc.estimation.active_learning import list_candidate_rows
from bnc.estimation.bounds import Trials
from bnc.estimation.design import DESIGN_CONFIG, DuplicateFinder
from bnc.features import FeatureSet
from bnc.features.sampling import SamplingPlan
from bnc.history import UNKNOWN_INDEX
from bnc.inputs import Dataset, DataSource, LabelledDataset, LabelSource
from bnc.inputs.directories import find_sorted_trees
from bnc.inputs.names import is_number
from bnc.inputs.tables import iterate_records, unescape_cell
from bnc.model import Model
from bnc.origins import Origin
from bnc.outputs import overwrite
from bnc.pipeline.suggestion import find_learnt_rows, rank_informative_rows
from bnc.pipeline.target import drop_unusable_labels, embed_target, sample_target

NO_LABEL = -1
_PROBE_COUNT = 12
_MIN_CLOSE_CALL_COUNT = 25


class OwnPredictionsError(BncError):
    """The labels are predictions that nobody has corrected."""


@dataclass(frozen=True)
class LabelSample:
    """The labels that measure a model on some rows.

    Attributes:
        rows: The labelled rows.
        trials: Their weights.
        row_weights: For every row of the target, the weight that its label has or would have:
            0 outside the population, and infinite where no random sample was drawn.
        selected_count: The number of `rows` that are not a random sample.
    """

    rows: np.ndarray
    trials: Trials
    row_weights: np.ndarray
    selected_count: int

    def restrict(self, is_member: np.ndarray) -> Trials:
        """Take the trials of a subpopulation whose members are all known.

        Args:
            is_member: A mask over the rows of the target.

        Returns:
            The trials, with the weights of further labels limited to those of its members.
        """
        trials = self.trials.select(is_member[self.rows])
        return _set_unseen_weights(trials, self.row_weights[is_member])


@dataclass(frozen=True)
class Evidence:
    """A model's predictions and the true labels. Each array has an entry for each row of a target.

    Attributes:
        predictions: The predicted output.
        confidence: Its probability.
        truth: The true output, or `NO_LABEL`. Any class that the model lacks has the index that
            follows its classes, which is that of "unknown".
        learnt_truth: The same, for the labels that the model has learnt.
        is_sampled: Whether the row is in the uniform sample of the data.
        is_fresh: Whether the model has learnt from neither the row nor a near-duplicate.
        is_selected: Whether the row is at the top of a ranking from which labels were chosen.
        copy_counts: For a labelled row, the size of its cluster of labelled near-duplicates.
    """

    predictions: np.ndarray
    confidence: np.ndarray
    truth: np.ndarray
    learnt_truth: np.ndarray
    is_sampled: np.ndarray
    is_fresh: np.ndarray
    is_selected: np.ndarray
    copy_counts: np.ndarray

    def build_sample(
        self, is_member: np.ndarray | bool = True, groups: np.ndarray | None = None
    ) -> LabelSample:
        """Weight the fresh labels by stratum.

        The selected rows are one stratum. In a stratum whose labels fail the tests of a random
        sample, each label represents only its own row.

        Args:
            is_member: A mask of the rows to describe; by default, all.
            groups: Each row's group index. Groups are strata if they are unevenly labelled.

        Returns:
            The sample.
        """
        population = np.flatnonzero(self.is_fresh & is_member)
        has_label, strata = self.truth != NO_LABEL, self.is_selected.astype(int)
        if groups is not None and has_label[population].any():
            is_uneven = design.is_unevenly_labelled(has_label[population], groups[population], 0.01)
            strata += 2 * groups * is_uneven
        row_weights, selected_count = np.zeros(len(strata)), 0
        for stratum in np.unique(strata[population]):
            rows = population[strata[population] == stratum]
            is_labelled = has_label[rows]
            is_random = is_labelled.any() and design.is_random_sample(
                is_labelled, self.predictions[rows], self.confidence[rows]
            )
            if is_random:
                row_weights[rows] = max(self.is_sampled[rows].sum(), 1) / is_labelled.sum()
            else:
                row_weights[rows] = np.where(is_labelled, 1, np.inf)
            if stratum % 2 or not is_random:
                selected_count += int(is_labelled.sum())
        rows = np.flatnonzero(has_label & (row_weights > 0))
        trials = _set_unseen_weights(Trials(row_weights[rows], self.copy_counts[rows]), row_weights)
        return LabelSample(rows, trials, row_weights, selected_count)


def read_evidence(
    model: Model,
    data: DataSource,
    labels: LabelSource | None,
    runtime: RuntimeConfig,
    *,
    use_own_labels: bool = True,
) -> tuple[SamplingPlan, FeatureSet, dict[int, int]]:
    """Read, sample and embed some data, with the true labels of its own rows.

    Args:
        model: The model to measure.
        data: The data.
        labels: Labels that correct or add to its own. Any of images elsewhere are left out.
        runtime: The backbone's precision and device.
        use_own_labels: Whether the data's own labels are read.

    Returns:
        The rows that were chosen, their features with the labels as text, and the class index or
        `UNKNOWN_INDEX` by row.

    Raises:
        OwnPredictionsError: If the labels are unedited predictions.
    """
    data = inputs.set_feature_columns(data, model.feature_columns)
    if use_own_labels:
        dataset = drop_unusable_labels(inputs.read_with_any_labels(data), model)
    else:
        dataset = inputs.read(data, labelled=False)
    attached = inputs.attach_labels(replace(data, source=dataset), labels)
    given = {row: label for row, label in attached.labels.items() if row not in attached.appended}
    if attached.appended:
        logger.warning(
            "left out %d labels of images outside the data, which cannot measure the model on it",
            len(attached.appended),
        )
    own = enumerate(() if dataset.labels is None else dataset.labels.tolist())
    merged = {row: label for row, label in own if label != ""} | given
    if merged:
        model.check_labels(distinct := list(set(merged.values())))
        model.map_true_labels(distinct)
    row_count = len(dataset.paths)
    plan = sample_target(model, LabelledDataset(dataset, given, range(row_count, row_count)))
    target, class_indices = embed_target(model, plan, merged, runtime)
    check_not_predictions(model, dataset, target, labels)
    if dataset.labels is not None:
        try:
            check_not_predictions(model, dataset, target, data, is_data=True)
        except OwnPredictionsError:
            if not given:
                raise
            logger.info("The data's own labels are predictions, so only the given labels are used")
            merged, class_indices = (
                given,
                {row: class_indices[row] for row in target.reindex(given)},
            )
    if given:
        names = [str(merged.get(index, "")) for index in target.indices.tolist()]
        target = replace(target, labels=np.array(names))
    return plan, target, class_indices


def collect_evidence(
    model: Model,
    target: FeatureSet,
    labels: Mapping[int, int],
    also_learnt: Mapping[int, int] | None = None,
) -> Evidence:
    """Predict, and find out what the labels can show.

    Args:
        model: The model to measure.
        target: The features.
        labels: The class index, or `UNKNOWN_INDEX`, of some rows.
        also_learnt: The same, for rows that a model under comparison has learnt.

    Returns:
        The evidence.

    Raises:
        BncError: If the labels equal the predictions even on many close calls.
    """
    row_count = len(target.features)
    predictions, confidence = model.head.predict_with_confidence(target.features)
    learnt = {**(also_learnt or {}), **find_learnt_rows(model, target, labels)}
    truth, learnt_truth = (_expand_labels(model, x, row_count) for x in (labels, learnt))
    is_fresh, copy_counts = learnt_truth == NO_LABEL, np.ones(row_count)
    is_selected = np.zeros(row_count, bool)
    if labels and is_training_data(model, target):
        logger.warning("the model was trained on this data, so its labels cannot measure it")
        learnt_truth, is_fresh = truth, is_selected
    elif labels:
        finder, rows = DuplicateFinder(target.features, predictions), np.array(list(labels))
        is_fresh[rows] &= finder.count_neighbors(rows, np.array(list(learnt), int)) == 0
        rows = rows[is_fresh[rows]]
        copy_counts[rows] = finder.count_copies(rows)
        if len(rows) and (predictions[rows] == truth[rows]).all():
            _check_close_calls(model, target.features[rows], predictions[rows])
        if 0 < len(rows) < is_fresh.sum():
            is_selected = _find_selected_rows(model, target, predictions, truth, is_fresh, learnt)
    is_sampled = np.arange(row_count) < target.sample_count
    return Evidence(
        predictions, confidence, truth, learnt_truth, is_sampled, is_fresh, is_selected, copy_counts
    )


def is_training_data(model: Model, target: FeatureSet) -> bool:
    """Test whether some data is the source that a model was trained on.

    A model holds nothing of single training images, so only the whole source is recognized: by
    its size, and by a mean that is far closer to the source's than a new sample's would be.

    Args:
        model: The model.
        target: The features.

    Returns:
        The result of the test.
    """
    source, count = model.source, target.sample_count
    size_difference = abs(count + target.unsampled_count - model.training.row_count)
    if type(model.origin) is not Origin or size_difference > 0.02 * count:
        return False
    features = target.features[:count]
    mean = (
        sum(source.prepare_inputs(features[x]).sum(axis=0) for x in iterate_blocks(count)) / count
    )
    distance = np.square(mean - source.prior @ source.class_means).sum() * count / source.variance
    if target.unsampled_count:  # The sample's own noise leaves only the exact size as evidence.
        return not size_difference and bool(distance < 5)
    # In few dimensions, the mean of a new sample is often close by chance.
    return bool(distance < (0.05 if np.size(mean) >= 16 else 1e-5))


def check_not_predictions(
    model: Model,
    dataset: Dataset,
    target: FeatureSet,
    source: DataSource | LabelSource | None,
    *,
    is_data: bool = False,
) -> None:
    """Refuse labels that `bnc predict` wrote, unless someone has edited them.

    Args:
        model: The model to measure.
        dataset: The data.
        target: The features of some of its rows.
        source: Where the labels came from.
        is_data: Whether `source` is the data itself, whose directories may be the labels.

    Raises:
        OwnPredictionsError: If `source` has an unedited table of predictions or sorted tree.
    """
    for file in filter(overwrite.has_prediction_header, _iterate_files(source)):
        if not _is_table_edited(model, dataset, target, file):
            raise OwnPredictionsError(
                f"{file} holds bnc's own predictions, which cannot measure a model: correct its "
                "labels, or delete its column `confidence` if a person has confirmed them all"
            )
    for root, rows, is_edited in find_sorted_trees(dataset.images or () if is_data else ()):
        if is_edited is None and (rows := list(target.reindex(dict.fromkeys(rows)))):
            truth = model.find_class_indices(np.asarray(target.labels)[rows])
            is_edited = bool((truth != model.head.predict(target.features[rows])).any())
        if is_edited is False:
            raise OwnPredictionsError(
                f"{root} was sorted by bnc's own predictions, which cannot measure a model: move "
                "the wrong images, or delete its .bnc-sorted.json if a person has confirmed all"
            )


def _set_unseen_weights(trials: Trials, row_weights: np.ndarray) -> Trials:
    is_unsampled = np.isinf(row_weights)
    max_weight = float(row_weights[~is_unsampled].max(initial=0)) or 1.0
    return replace(trials, max_weight=max_weight, unsampled_weight=float(is_unsampled.sum()))


def _expand_labels(model: Model, labels: Mapping[int, int], row_count: int) -> np.ndarray:
    truth, classes = np.full(row_count, NO_LABEL), np.array(list(labels.values()), int)
    truth[list(labels)] = np.where(classes == UNKNOWN_INDEX, len(model.classes), classes)
    return truth


def _find_selected_rows(
    model: Model,
    target: FeatureSet,
    predictions: np.ndarray,
    truth: np.ndarray,
    is_fresh: np.ndarray,
    learnt: Mapping[int, int],
) -> np.ndarray:
    """Repeat the rankings of `suggest`, and mark each top that is labelled beyond chance."""
    has_label, is_selected = truth != NO_LABEL, np.zeros(len(truth), bool)
    population = np.flatnonzero(is_fresh)
    fraction, label_count = has_label[population].mean(), int(has_label[population].sum())

    def mark_run(ranking: np.ndarray) -> int:
        length = design.measure_labelled_run(has_label[ranking], fraction)
        is_selected[ranking[:length]] = True
        return length

    counts = np.bincount(np.append(truth[has_label], predictions[has_label]))
    classes = np.argsort(-counts[: model.head.output_count])[: DESIGN_CONFIG.max_ranked_classes]
    length = min(2 * label_count, len(population))
    for margins in model.head.compute_margins(target.features, classes)[population].T:
        top = np.sort(np.argpartition(-margins, length - 1)[:length])
        mark_run(population[top[np.argsort(-margins[top], kind="stable")]])

    # The default ranking is costly. It draws on few rows of a large data set, which shows first.
    seed, sample = model.training.seed, target.features[: target.sample_count]
    excluded = np.array(sorted(row for row in learnt if row < len(sample)), int)
    is_candidate = np.zeros(len(truth), int)
    is_candidate[list_candidate_rows(len(sample), seed, excluded)] = 1
    is_possible = is_candidate[population].mean() > 0.3
    if is_possible or design.is_unevenly_labelled(has_label, is_candidate, 0.01):
        probe = rank_informative_rows(model, sample, _PROBE_COUNT, seed, excluded)
        if mark_run(probe):
            mark_run(rank_informative_rows(model, sample, length, seed, excluded))
    return is_selected


def _check_close_calls(model: Model, features: np.ndarray, predictions: np.ndarray) -> None:
    """Recognize predictions that have lost their format: true labels would contradict some."""
    count = 0
    for index in np.unique(predictions):
        margins = model.head.compute_margins(features[predictions == index], index[None])
        count += int((margins < np.median(margins) / 4).sum())
    if count >= max(_MIN_CLOSE_CALL_COUNT, len(features) / 20):
        raise OwnPredictionsError(
            f"all {len(features):,} labels equal the model's predictions, even on {count:,} close "
            "calls, so they are its own output and cannot measure it: label a random sample from "
            "`bnc suggest --random`"
        )


def _iterate_files(source: object) -> Iterator[Path]:
    """Yield the files of a source that may be tables."""
    if isinstance(source, inputs.Data):
        yield from _iterate_files(source.source)
    elif isinstance(source, str | os.PathLike):
        if os.fspath(source).lower().endswith((".csv", ".tsv", ".jsonl", ".parquet")):
            yield Path(source).expanduser()
    elif isinstance(source, Sequence) and source and not isinstance(source[0], int | float | list):
        for item in source:
            yield from _iterate_files(item)


def _is_table_edited(model: Model, dataset: Dataset, target: FeatureSet, file: Path) -> bool:
    """Use the record of what was written, or else compare with the model that wrote the table."""
    if overwrite.is_unchanged_table(file):
        return False
    records = [x for x in iterate_records(file) if x["label"] not in (None, "")]
    if not all(is_number(str(record["confidence"])) for record in records):
        return True
    matches = inputs.match_rows([str(x["path"]) for x in records], dataset, file.parent)
    pairs = zip(matches, records, strict=True)
    if not (by_row := target.reindex({row: x for row, x in pairs if isinstance(row, int)})):
        return True  # None of its labels is used.
    predictions, confidence = model.head.predict_with_confidence(target.features[list(by_row)])
    written = np.array([float(record["confidence"]) for record in by_row.values()])
    if np.median(np.abs(written - confidence)) > 0.01:
        return overwrite.has_edited_predictions(file)
    labels = {row: unescape_cell(str(x["label"])) for row, x in by_row.items()}
    classes = model.find_class_indices(list(labels.values()))
    return bool((np.where(classes < 0, len(model.classes), classes) != predictions).any())
