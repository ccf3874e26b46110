"""The active learning loop: labels are saved synchronously, and the model adapts in a thread."""

import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from bnc._utils.logging import logger, silence_logger
from bnc.backbones import BackboneSource, RuntimeConfig
from bnc.errors import BncError
from bnc.estimation.gate import Check, Requirements
from bnc.features import FeatureSet
from bnc.features.embedding import embed_dataset
from bnc.inputs import Data, Dataset, to_data
from bnc.inputs.label_records import LabelRecord
from bnc.inputs.labels import warn_of_orphans
from bnc.inputs.names import normalize_label
from bnc.methods import DEFAULT_METHOD, get_method
from bnc.model import Model
from bnc.pipeline.adaptation import adapt_model, discard_operating_point
from bnc.pipeline.checking import check_model
from bnc.pipeline.classes import add_label_classes
from bnc.pipeline.labels import find_learnt_labels, revise_labels
from bnc.pipeline.suggestion import suggest_rows
from bnc.pipeline.target import embed_target, read_target, sample_target
from bnc.pipeline.transfer import TransferRequest, predict_unadapted, transfer_model
from bnc.serialization import load_model, save_model
from bnc.web.content import ReportContent
from bnc.web.label_store import LabelChange, LabelStore, StaleLabelError
from bnc.web.paths import Invocation
from bnc.web.sections import sample_quantiles

_SUGGESTION_COUNT = 24
_QUEUE_LENGTH = 5
_POLL_INTERVAL_SECONDS = 0.5


class ReviewModel:
    """Embeds a sample of the data once, and adapts the original model to it on each request.

    Args:
        model_file: The model that every adaptation starts from.
        data: A list of paths, or a `Data` that holds one. Its own labels are not read.
        output: The file that each adapted model is saved to.
        runtime: The precision and device for embedding.
        backbone: The backbone's new location, if it has moved.

    Attributes:
        paths: The distinct readable rows' paths. A review's row is an index into these.
        dataset: All of the data, which labels files are matched to.
        learnt: The labels that the original model has for those rows, by path.
        permanent_classes: The classes that remain whatever labels the rows have.
    """

    paths: Sequence[str]
    dataset: Dataset
    learnt: dict[str, str]
    permanent_classes: set[str]

    def __init__(
        self,
        model_file: Path,
        data: list[Path] | Data,
        output: Path,
        runtime: RuntimeConfig,
        backbone: BackboneSource | None = None,
    ) -> None:
        self._output, self._runtime = output, runtime
        self._invocation = Invocation(model_file, cast(list[Path], to_data(data).source))
        model = discard_operating_point(load_model(model_file, backbone))
        get_method(model.training.method)  # Report a missing extra before embedding.
        unlabelled = read_target(model, data)
        self.dataset, sample = unlabelled.dataset, sample_target(model, unlabelled)
        dataset = sample.select_sample()
        self._model, _ = transfer_model(model, dataset, TransferRequest(), sample.seed, runtime)
        self._target = _deduplicate_paths(embed_target(self._model, sample, {}, runtime)[0])
        self._unadapted = predict_unadapted(self._model, self._target, runtime)
        self.paths = self._target.paths
        self._embedded_paths = set(self.paths)
        self._extra_features: dict[str, np.ndarray] = {}
        self._saved_hashes: frozenset[int] = frozenset()
        model, history = self._model, self._model.history
        self.learnt = {self.paths[i]: x for i, x in find_learnt_labels(model, self._target).items()}
        elsewhere = np.delete(history.class_indices, [*history.find_rows(self._target).values()])
        self.permanent_classes = {
            str(name)
            for index, name in enumerate(model.output_labels)
            if not model.source.class_count <= index < len(model.classes) or index in elsewhere
        }

    def adapt(
        self,
        records: Mapping[str, LabelRecord],
        orphans: Sequence[LabelRecord] = (),
        skipped_count: int = 0,
    ) -> ReportContent:
        """Adapt the original model with a labels file's records, and save the result.

        Args:
            records: Every label and withdrawal, by resolved path.
            orphans: The records whose images are gone.
            skipped_count: The number of rows to pass over, which may be among the suggestions.

        Returns:
            The adapted model's content.
        """
        model, target, indices = self.revise_labels(records, orphans)
        model, result = adapt_model(model, target, method=DEFAULT_METHOD, labels=indices)
        # The file may lose the labels that this review put there, and no others.
        history = replace(model.history, withdrawn=model.history.withdrawn | self._saved_hashes)
        save_model(replace(model, history=history), self._output)
        self._saved_hashes |= set(history.fingerprints[:, :2].ravel().tolist())
        count = _SUGGESTION_COUNT + skipped_count
        suggested = suggest_rows(model, self._target, count, model.training.seed)
        return ReportContent(
            model, self._target, result.estimate, self._unadapted, suggested, self._invocation
        )

    def revise_labels(
        self, records: Mapping[str, LabelRecord], orphans: Sequence[LabelRecord]
    ) -> tuple[Model, FeatureSet, dict[int, int]]:
        """Do what precedes an adaptation, which fails if a change needs images that are gone.

        Args:
            records: Every label and withdrawal, by resolved path.
            orphans: The records whose images are gone.

        Returns:
            The model to adapt, the rows, and the class index of the labelled ones.
        """
        labels = {path: x.label for path, x in records.items() if x.label is not None}
        target = self._append_extra_rows(list(labels))
        by_row = {row: records[path] for row, path in enumerate(target.paths) if path in records}
        absent = [records[path] for path in records.keys() - set(target.paths)]
        model = add_label_classes(self._model, labels.values(), interactive=True)
        model, indices = revise_labels(model, target, by_row, [*orphans, *absent])
        return model, target, indices

    def _append_extra_rows(self, labelled_paths: list[str]) -> FeatureSet:
        """Return the sample's features, then those of readable labelled images outside it."""
        if new_paths := [path for path in labelled_paths if path not in self._embedded_paths]:
            dataset = Dataset(new_paths, images=new_paths)
            embedded = embed_dataset(dataset, self._model.backbone, self._runtime)
            self._extra_features.update(zip(embedded.paths, embedded.features, strict=True))
            self._embedded_paths.update(new_paths)
        extra_paths = [path for path in labelled_paths if path in self._extra_features]
        features = self._target.features
        if extra_paths:
            features = np.vstack([features, *(self._extra_features[path] for path in extra_paths)])
        return FeatureSet(
            [*self.paths, *extra_paths],
            features,
            np.arange(len(features)),
            images=self._target.images and [*self._target.images, *extra_paths],
            extra_count=self._target.extra_count + len(extra_paths),
            unsampled_count=self._target.unsampled_count,
        )


@dataclass(frozen=True)
class SessionState:
    """A consistent snapshot of a review.

    Attributes:
        content: The content of the last successful adaptation.
        check: That model's result on the random sample, or None while it has no labels.
        min_accuracy: The accuracy that the person requires, or None.
        sequence_number: Incremented by every change, so that a client can order responses.
        model_version: Incremented by every successful adaptation.
        labels: The training labels by row, those of earlier rounds first.
        sample_labels: The labels of the random sample, by row.
        classes: The classes to offer.
        queue: The next rows to label for training.
        sample_queue: The next rows of the random sample.
        rejected_rows: The rows that were marked wrong in a grid, and still need a class.
        is_adapting: Whether the latest labels are still to be applied.
        error: Why the last adaptation failed, or None.
        notice: What a store last restored, or None.
    """

    content: ReportContent
    check: Check | None
    min_accuracy: float | None
    sequence_number: int
    model_version: int
    labels: dict[int, str]
    sample_labels: dict[int, str]
    classes: list[str]
    queue: list[int]
    sample_queue: list[int]
    rejected_rows: list[int]
    is_adapting: bool
    error: str | None
    notice: str | None


class _Inputs(NamedTuple):
    # All that the model and its check depend on.
    records: dict[str, LabelRecord]
    orphans: list[LabelRecord]
    sample_labels: dict[int, str]
    min_accuracy: float | None


class ReviewSession:
    """Keeps the model up to date with the labels file. All methods are thread-safe.

    The constructor adapts once. Labels set during an adaptation are batched into the next.

    Args:
        model: The model to adapt.
        labels_file: The labels to train on.
        sample_file: The labels of the random sample, which are never trained on.

    Attributes:
        initial_content: The content of the first adaptation.
    """

    initial_content: ReportContent

    def __init__(self, model: ReviewModel, labels_file: Path, sample_file: Path) -> None:
        self._model, self._rows = model, {path: row for row, path in enumerate(model.paths)}
        self._store = LabelStore(labels_file, model.dataset, model.learnt)
        self._sample_store = LabelStore(sample_file, model.dataset, {})
        self._min_accuracy: float | None = None
        inputs = self._applied = self._get_inputs()
        self._attempted: _Inputs | None = inputs
        warn_of_orphans([*inputs.orphans, *self._sample_store.get_orphans()])
        self.initial_content = self._content = model.adapt(inputs.records, inputs.orphans)
        self._check = _check_sample(self._content, inputs)
        adapted, target = self._content.model, self._content.target
        seed = adapted.training.seed
        self._sample_order = suggest_rows(adapted, target, len(target.paths), seed, random=True)
        self._skipped_rows: set[int] = set()
        self._rejected_rows: dict[int, bool] = {}
        self._sequence_number = self._model_version = 0
        self._error: str | None = None
        self._file_error: str | None = None
        self._is_closing = False
        self._condition = threading.Condition()
        self._model_lock = threading.Lock()
        self._worker = threading.Thread(target=self._run_worker, name="bnc review", daemon=True)
        self._worker.start()

    def apply_changes(self, changes: Sequence[LabelChange], *, is_sample: bool = False) -> None:
        """Save labels, all or none, and schedule an adaptation.

        Args:
            changes: The changes, to distinct rows.
            is_sample: Whether new labels belong to the random sample. A correction or a
                withdrawal goes to the file that holds the label.

        Raises:
            StaleLabelError: If a row's label is not the one that its change replaces.
        """
        if withdrawn := [x for x in changes if x.label is None and x.path in self._model.learnt]:
            with self._condition:
                records, orphans, *_ = self._get_inputs()
            for path, _, label in withdrawn:
                records[path] = LabelRecord(path, None).extend_history(
                    self._model.learnt[path], label
                )
            with self._model_lock, silence_logger():
                self._model.revise_labels(records, orphans)
        with self._condition:
            self._reload_files()
            paths, trained = {change.path for change in changes}, self._store.get_labels()
            sampled = self._sample_store.get_labels().keys() - trained.keys()
            if paths & sampled and paths - sampled:
                raise StaleLabelError(f"{min(paths & sampled)} is now in the random sample")
            to_sample = bool(paths & sampled) or (is_sample and paths.isdisjoint(trained))
            if changes:
                (self._sample_store if to_sample else self._store).apply_changes(changes)
            self._skipped_rows -= {self._rows[path] for path in paths}
            self._sequence_number += 1
            self._condition.notify()

    def defer_rows(self, skipped: Mapping[int, bool], rejected: Mapping[int, bool]) -> None:
        """Change the order in which rows are asked about, and no label.

        Args:
            skipped: Whether to keep each of these rows out of the queues.
            rejected: Whether each of these rows is marked wrong, which puts it first in the queue.
        """
        with self._condition:
            self._skipped_rows -= skipped.keys()
            self._skipped_rows |= {row for row, is_skipped in skipped.items() if is_skipped}
            self._rejected_rows = {
                row: x for row, x in {**self._rejected_rows, **rejected}.items() if x
            }
            self._sequence_number += 1

    def set_min_accuracy(self, min_accuracy: float | None) -> None:
        """Set the requirement that the random sample is checked against.

        Args:
            min_accuracy: A value in [0, 1], or None for no requirement.
        """
        with self._condition:
            self._min_accuracy = min_accuracy
            self._sequence_number += 1
            self._condition.notify()

    def get_state(self) -> SessionState:
        """Take a snapshot, without waiting for an adaptation.

        Returns:
            The current state.
        """
        with self._condition:
            content, inputs, by_path = self._content, self._get_inputs(), self._store.get_labels()
            labels = self._index_labels(by_path)
            excluded = self._skipped_rows | labels.keys() | inputs.sample_labels.keys()
            rejected = [row for row in self._rejected_rows if row not in excluded]
            # The least confident rows follow, in case the suggestions run out during an adaptation.
            first = dict.fromkeys([*rejected, *content.suggested_rows])
            others = (row for row in np.argsort(content.confidence).tolist() if row not in first)
            queues = (
                list(islice((row for row in rows if row not in excluded), _QUEUE_LENGTH))
                for rows in (chain(first, others), self._sample_order)
            )
            # A class leaves the options with its last label, before the model has caught up.
            in_use = set(map(normalize_label, {*self._model.permanent_classes, *by_path.values()}))
            return SessionState(
                content=content,
                check=self._check,
                min_accuracy=self._min_accuracy,
                sequence_number=self._sequence_number,
                model_version=self._model_version,
                labels=labels,
                sample_labels=inputs.sample_labels,
                classes=[name for name in content.output_names if normalize_label(name) in in_use],
                queue=next(queues),
                sample_queue=next(queues),
                rejected_rows=rejected,
                is_adapting=inputs != self._attempted,
                error=self._file_error or self._error,
                notice=self._store.notice or self._sample_store.notice,
            )

    def select_grid(
        self, size: int, name: str | None = None, excluded_rows: Collection[int] = ()
    ) -> tuple[str | None, list[int]]:
        """Choose unlabelled rows of one predicted class.

        Args:
            size: The maximum number of rows.
            name: The class. By default, the one that has the fewest labels for its size.
            excluded_rows: Rows that the page is already showing, which count as labelled.

        Returns:
            The class, or None if no row is left, and rows at even quantiles of its confidence.
        """
        with self._condition:
            state, deferred = self.get_state(), [*self._skipped_rows, *self._rejected_rows]
        content, done = state.content, [*state.labels, *state.sample_labels, *excluded_rows]
        rows = np.argsort(-content.confidence, kind="stable")
        rows = rows[(rows < content.target.sample_count) & ~np.isin(rows, done + deferred)]
        names = content.output_names[content.predictions]
        if name is None and len(rows):
            remaining, seen = Counter(names[rows]), Counter(names[done + deferred])
            name = max(remaining, key=lambda x: remaining[x] / (seen[x] + size))
        return name, sample_quantiles(rows[names[rows] == name], size)

    def close(self) -> SessionState:
        """Wait until the model file reflects the labels file, and stop the thread.

        Returns:
            The final state.
        """
        with self._condition:
            self._is_closing = True
            self._attempted = None if self._error else self._attempted  # Retry once.
            self._condition.notify()
        self._worker.join()
        with self._condition:
            if not self._file_error:
                self._store.write_restored_records()
                self._sample_store.write_restored_records()
            return self.get_state()

    def _index_labels(self, labels: Mapping[str, str]) -> dict[int, str]:
        return {self._rows[path]: label for path, label in labels.items() if path in self._rows}

    def _get_inputs(self) -> _Inputs:
        store, sample_labels = self._store, self._index_labels(self._sample_store.get_labels())
        return _Inputs(store.get_records(), store.get_orphans(), sample_labels, self._min_accuracy)

    def _reload_files(self) -> None:
        try:
            self._store.reload_file()
            self._sample_store.reload_file()
            self._file_error = None
        except (BncError, OSError) as error:  # An editor may be part of the way through a change.
            self._file_error = f"cannot read the labels: {error}"

    def _run_worker(self) -> None:
        while True:
            with self._condition:
                self._reload_files()
                if (inputs := self._get_inputs()) == self._attempted:
                    if self._is_closing:
                        return
                    self._condition.wait(_POLL_INTERVAL_SECONDS)
                    continue
                skipped_count = len(self._skipped_rows) + len(inputs.sample_labels)
                # Stay stale even if a label is undone before this adaptation ends.
                self._attempted = None
            content, check, message = self._content, self._check, None
            try:
                with (
                    self._model_lock,
                    silence_logger(),
                ):  # The first adaptation logged any warnings.
                    if inputs[:2] != self._applied[:2]:
                        content = self._model.adapt(inputs.records, inputs.orphans, skipped_count)
                        self._applied = inputs
                    check = _check_sample(content, inputs)
            except Exception as error:  # Labelling continues, and the next label retries.
                cause = str(error) if isinstance(error, BncError) else repr(error)
                message = f"the labels are saved, but the model could not adapt to them: {cause}"
            with self._condition:
                self._reload_files()
                if message and inputs == self._get_inputs():  # Otherwise it is retried at once.
                    logger.warning("%s", message)
                self._attempted, self._error = inputs, message
                self._sequence_number += 1
                self._model_version += content is not self._content
                self._content, self._check = content, check


def _check_sample(content: ReportContent, inputs: _Inputs) -> Check | None:
    if not (labels := inputs.sample_labels):
        return None
    indices = content.model.find_class_indices(list(labels.values())).tolist()
    by_row = dict(zip(labels, indices, strict=True))
    return check_model(
        content.model, content.target, by_row, requirements=Requirements(inputs.min_accuracy)
    )


def _deduplicate_paths(target: FeatureSet) -> FeatureSet:
    """Keep the first row of each path, so that no image can get two labels."""
    rows = sorted({path: row for row, path in reversed(list(enumerate(target.paths)))}.values())
    if len(rows) == len(target.paths):
        return target
    return replace(
        target,
        paths=[target.paths[row] for row in rows],
        images=target.images and [target.images[row] for row in rows],
        features=target.features[rows],
        indices=target.indices[rows],
        extra_count=sum(row >= target.sample_count for row in rows),
    )
