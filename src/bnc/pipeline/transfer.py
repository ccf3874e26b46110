"""Adapt a model to data, by way of a teacher where its own features are not enough.

An imported checkpoint, another backbone and a class known only by name all need a teacher's
pseudo-labels for the target. They are distilled into a new source classifier, from which
`adapt_model` then starts. Other models go straight to `adapt_model`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bnc._utils.logging import logger
from bnc.backbones import (
    DEFAULT_BACKBONE,
    Backbone,
    BackboneSource,
    RuntimeConfig,
    Transform,
    relocate_backbone,
    resolve_backbone,
)
from bnc.errors import BncError, check_seed
from bnc.estimation.intervals import AccuracyPrior
from bnc.features import FeatureSet
from bnc.features.embedding import ReadIssues, adapt_batch_norm, embed_images
from bnc.inputs import ClassSource, Dataset, DataSource, LabelSource, read_classes
from bnc.inputs.class_prior import PriorSource, read_class_prior
from bnc.inputs.names import format_truncated_list
from bnc.methods import DEFAULT_METHOD
from bnc.methods.distillation import HeldOutAgreement, cross_validate_student
from bnc.methods.teacher import TeacherOutput, sharpen_logits
from bnc.model import Adaptation, Model
from bnc.origins import CheckpointOrigin, NameOrigin, TeacherOrigin
from bnc.pipeline import students
from bnc.pipeline.adaptation import (
    DEFAULT_HYPERPARAMETERS,
    Hyperparameters,
    TransferResult,
    adapt_model,
    discard_operating_point,
    merge_labels,
    run_auto,
    select_method,
)
from bnc.pipeline.classes import add_label_classes, replace_classes
from bnc.pipeline.labels import revise_labels
from bnc.pipeline.students import Student
from bnc.pipeline.target import embed_target, read_target, sample_target
from bnc.pipeline.zero_shot import select_prompt_template
from bnc.statistics import DomainStatistics


@dataclass(frozen=True)
class TransferRequest:
    """The reasons to distil a model that would not otherwise need it.

    Attributes:
        backbone: Another backbone to run on.
        new_class_count: The number of the model's last classes that are known only by name.
        class_prior: The fraction of the data in each class, if stated. A model that does not
            need the teacher for it leaves it to `adapt_model`.
    """

    backbone: Backbone | None = None
    new_class_count: int = 0
    class_prior: np.ndarray | None = None

    @property
    def is_balanced(self) -> bool:
        """Whether the classes are stated to be about equally common."""
        prior = self.class_prior
        return prior is not None and prior.max() <= 2 * prior.min()

    def __bool__(self) -> bool:
        return bool(self.backbone or self.new_class_count) or self.class_prior is not None


def adapt_to_data(
    model: Model,
    data: DataSource,
    runtime: RuntimeConfig,
    *,
    method: str | None = None,
    labels: LabelSource | None = None,
    unknown: bool = False,
    classes: ClassSource | None = None,
    backbone: BackboneSource | None = None,
    preprocess: Transform | None = None,
    class_prior: PriorSource | None = None,
    mixed: bool = False,
    seed: int | None = None,
    config: Hyperparameters = DEFAULT_HYPERPARAMETERS,
) -> tuple[Model, Adaptation]:
    """Read, sample and embed some data, and adapt a model to it.

    Args:
        model: The model to start from.
        data: The target. Its own labels are never read.
        runtime: The backbones' precision and device.
        method: By default, the method that the model was trained for.
        labels: Labels of some rows, or of images elsewhere.
        unknown: Whether to add an output for rows of no known class.
        classes: The classes of the result. By default, the model's.
        backbone: The backbone of the result, or the new location of the model's own.
        preprocess: The transform of a backbone that is an `nn.Module`.
        class_prior: The approximate share of each class in the data.
        mixed: Whether to state the uniform prior.
        seed: By default, the model's.
        config: The hyperparameters.

    Returns:
        The adapted model, and a summary of the adaptation.

    Raises:
        BncError: If `method` does not support the other arguments.
    """
    check_seed(seed)
    model = discard_operating_point(model)
    seed = model.training.seed if seed is None else seed
    if mixed and class_prior is not None:
        raise BncError("--mixed states the uniform class prior: give it or --class-prior, not both")
    request = TransferRequest()
    if backbone is not None:
        if relocated := relocate_backbone(model.backbone, backbone, preprocess):
            model = replace(model, backbone=relocated)
        else:
            request = replace(request, backbone=resolve_backbone(backbone, preprocess))
    if classes is not None:
        model, new_class_count = replace_classes(model, read_classes(classes))
        request = replace(request, new_class_count=new_class_count)
    if mixed or class_prior is not None:
        shares = dict.fromkeys(model.classes.tolist(), 1) if class_prior is None else class_prior
        request = replace(request, class_prior=read_class_prior(shares, model.classes))
    if request and (method := method or DEFAULT_METHOD) != DEFAULT_METHOD:
        raise BncError(
            f"another backbone, a new class or a class prior needs the method {DEFAULT_METHOD}, "
            f"not {method}"
        )
    method = select_method(model, method, has_labels=labels is not None, unknown=unknown)

    labelled = read_target(model, data, labels)
    model = model.match_views(labelled.dataset, keep_head=False)
    plan = sample_target(model, labelled, method=method)
    if method == DEFAULT_METHOD:
        model, transfer = transfer_model(
            model, plan.select_sample(), request, seed, runtime, config
        )
    else:
        model, transfer = _restore_checkpoint(model), None
    model = add_label_classes(model, labelled.labels.values())
    target, class_indices = embed_target(model, plan, labelled.labels, runtime)
    if labels is not None:
        records = target.reindex(labelled.records)
        model, class_indices = revise_labels(model, target, records, labelled.orphans)
    return adapt_model(
        model,
        target,
        method=method,
        seed=seed,
        labels=class_indices,
        unknown=unknown,
        class_prior=request.class_prior,
        transfer=transfer,
        config=config,
    )


def transfer_model(
    model: Model,
    dataset: Dataset,
    request: TransferRequest,
    seed: int,
    runtime: RuntimeConfig,
    config: Hyperparameters = DEFAULT_HYPERPARAMETERS,
) -> tuple[Model, TransferResult | None]:
    """Prepare the model that `auto` starts from.

    Args:
        model: The model to adapt.
        dataset: A sample of the target.
        request: What the user asked to change.
        seed: The random seed.
        runtime: The backbones' precision and device.
        config: The hyperparameters.

    Returns:
        The student and what it changed, or the model and None if it needs no teacher.

    Raises:
        BncError: If a teacher is needed, but the data is features.
    """
    has_prior = request.class_prior is not None
    if isinstance(model.origin, NameOrigin):
        sample = model.embed(dataset, runtime, ReadIssues())
        sample.check_not_empty()
        model = select_prompt_template(model, sample.features, config.teacher, has_prior=has_prior)
    is_imported = _starts_from_checkpoint(model)
    needs_teacher = is_imported or (has_prior and model.origin.needs_teacher)
    if not (request.backbone or request.new_class_count or (needs_teacher and dataset.images)):
        return model, None
    if not dataset.images or not model.backbone:
        raise BncError("another backbone or a new class needs images, and not features")

    arguments = dataset.images, request, seed, runtime, config
    job = _Distillation(_restore_checkpoint(model), is_imported, *arguments)
    teacher = job.compute_targets()
    predictions = job.model.build_unadapted_head().predict(job.features)
    # An earlier student may have had the names or a prior, which clusters alone cannot match.
    trust = teacher.trust if has_prior else teacher.name_trust
    if is_imported and model.adaptation and trust < config.teacher.min_trust:
        earlier = _Distillation(model, False, *arguments)
        if earlier.is_reusable(predictions):
            logger.info("This data is like the model's last target, so it continues from there")
            if not request:
                return model, TransferResult(earlier.features, predictions, None)
            job, teacher = earlier, earlier.compute_targets()

    student = job.train_student(teacher)
    new_classes = np.arange(job.known_count, len(model.classes))
    if len(absent := np.setdiff1d(new_classes, student.predictions)):
        logger.warning(
            "no image was found of the new classes %s", format_truncated_list(model.classes[absent])
        )
    source, uncertainty = student.build_source(teacher)
    keeps_network = isinstance(model.origin, CheckpointOrigin) and not request.backbone
    history = model.history
    model = replace(
        model,
        backbone=student.backbone,
        head=model.copy_unknown_output(source.build_head()),
        source=source,
        training=replace(model.training, method=DEFAULT_METHOD, weights=None),
        origin=replace(model.origin if keeps_network else TeacherOrigin(), uncertainty=uncertainty),
        adaptation=None,
        history=replace(history, statistics=history.statistics and source, has_unknown=False),
    )
    return model, TransferResult(student.features, predictions, student.agreement)


def predict_unadapted(model: Model, target: FeatureSet, runtime: RuntimeConfig) -> np.ndarray:
    """Predict as the model did before any adaptation.

    Args:
        model: The model.
        target: Its features. A checkpoint whose batch norm statistics changed embeds them again.
        runtime: The backbone's precision and device.

    Returns:
        The output index of each row.
    """
    features, backbone = target.features, model.backbone
    if backbone and backbone.statistics and target.images:
        features = students.embed_silently(target.images, backbone.replace_statistics({}), runtime)
    return model.build_unadapted_head().predict(features)


def _starts_from_checkpoint(model: Model) -> bool:
    """Labels were learnt on the current batch norm statistics, so they prevent a restart."""
    return isinstance(model.origin, CheckpointOrigin) and not model.history.statistics


def _restore_checkpoint(model: Model) -> Model:
    """Return a checkpoint with its original statistics and layer, or any other model unchanged."""
    if not _starts_from_checkpoint(model):
        return model
    assert model.backbone and model.origin.initial
    return replace(
        model,
        backbone=model.backbone.replace_statistics({}),
        head=model.copy_unknown_output(model.build_unadapted_head()),
        source=model.origin.initial,
        origin=CheckpointOrigin(model.origin.initial),
    )


class _BatchNormTrial(NamedTuple):
    rows: np.ndarray
    backbone: Backbone  # With the batch norm statistics of `rows`.
    features: np.ndarray  # Of `rows`, in that backbone.


class _Distillation:
    """One teacher and its student, on a sample of the readable images.

    Args:
        model: The classifier to improve.
        is_imported: Whether it is a checkpoint as imported, which `auto` cannot adapt first.
        images: The target's images.
        request: What the user asked to change.
        seed: The random seed.
        runtime: The backbones' precision and device.
        config: The hyperparameters.
    """

    def __init__(
        self,
        model: Model,
        is_imported: bool,
        images: students.Images,
        request: TransferRequest,
        seed: int,
        runtime: RuntimeConfig,
        config: Hyperparameters,
    ) -> None:
        assert model.backbone
        self.model, self.backbone, self.is_imported = model, model.backbone, is_imported
        self.request, self.seed, self.runtime, self.config = request, seed, runtime, config
        rows = students.sample_teaching_rows(len(images), len(model.classes), seed)
        images = [images[row] for row in rows]
        sample = embed_images(images, model.backbone, runtime, issues=ReadIssues())
        sample.check_not_empty()
        self.images, self.features = [images[row] for row in sample.indices], sample.features
        self.source = model.history.statistics or model.source
        self.known_count = len(model.classes) - request.new_class_count
        if is_imported:
            self.known_count = self.source.class_count

    def is_reusable(self, original_predictions: np.ndarray) -> bool:
        """Test whether the model, an earlier student, is worth keeping for these images.

        Args:
            original_predictions: The checkpoint's predictions as it was imported.

        Returns:
            Whether the shift is small, and the student predicts differently from the checkpoint.
        """
        shift = self.source.classify_shift(self.source.prepare_inputs(self.features))
        predictions = self.source.build_head().predict(self.features)
        return shift in ("none", "small") and not np.array_equal(predictions, original_predictions)

    def compute_targets(self) -> TeacherOutput:
        """Compute the pseudo-labels.

        Returns:
            The model's own predictions, corrected by the teacher where that can add something.
        """
        request, training = self.request, replace(self.model.training, seed=self.seed)
        own = self._predict_as_imported() if self.is_imported else self._predict_adapted()
        # A change of backbone needs the teacher only for the names. Without them, the student
        # learns the model's own predictions, which are already adapted to the clusters.
        gains_names = training.use_names and request.backbone == resolve_backbone(DEFAULT_BACKBONE)
        prior = request.class_prior
        if prior is None and not (self.is_imported or gains_names or request.new_class_count):
            return own
        classes, config = self.model.described_classes, self.config.teacher
        teacher = students.query_teacher(
            classes, self.images, own.targets, training, prior, self.runtime, config
        )
        return teacher if teacher.trust else replace(own, targets=teacher.targets)

    def train_student(self, teacher: TeacherOutput) -> Student:
        """Distil the pseudo-labels.

        Args:
            teacher: The result of `compute_targets`.

        Returns:
            The student, or the model's own layer if no student is clearly better.
        """
        if backbone := self.request.backbone:
            classes, features = self.model.described_classes, self._embed(backbone)
            return students.train_new_student(backbone, classes, features, teacher, self.seed)
        initial = self._build_initial_classifier()
        unchanged = Student(self.backbone, initial, self.features, None)
        has_new = self.known_count < len(self.model.classes)
        if not teacher.trust and not has_new:
            return unchanged
        backbone, features = self.backbone, self.features
        if renormalized := self._select_batch_norm(initial, teacher):
            backbone, features = renormalized, self._embed(renormalized)
        student = students.train_student(backbone, initial, features, teacher, self.seed)
        # With few images per class, a student can lose more than a better teacher gives it.
        agrees = unchanged.predictions == teacher.targets.argmax(axis=1)
        if not has_new and student.held_out and not student.held_out.is_better_than(agrees):
            logger.info("The student is not clearly better, so the classifier's answers stand")
            return replace(unchanged, held_out=HeldOutAgreement(np.arange(len(agrees)), agrees))
        if renormalized:
            logger.info("Using the data's own batch norm statistics")
        return student

    def _predict_as_imported(self) -> TeacherOutput:
        """On balanced data, a network is more accurate with the data's batch norm statistics."""
        features = self.features
        if self.request.is_balanced and self._trial:
            features = self._embed(self._trial.backbone)
        probabilities = self.source.build_head().compute_probabilities(features)
        return TeacherOutput.from_probabilities(probabilities, self.config.teacher)

    def _predict_adapted(self) -> TeacherOutput:
        """Return the model's predictions after `auto` has adapted it in its own backbone."""
        model = replace(self.model, classes=self.model.classes[: self.known_count])
        target = FeatureSet.from_array(self.features)
        labels = merge_labels(model, target, {})
        result = run_auto(model, target, labels, self.seed, model.history.has_unknown, self.config)
        prior = AccuracyPrior.from_interval(result.interval)
        targets = sharpen_logits(result.head.compute_logits(self.features)[:, : self.known_count])
        return TeacherOutput(targets, 0.0, result.interval.estimate, (prior.below, prior.above))

    def _build_initial_classifier(self) -> DomainStatistics:
        """Return the model's linear classifier. A new class starts as the mean of the others."""
        layer, known = self.source.layer, slice(self.known_count)
        padding = 0, len(self.model.classes) - self.known_count
        weight = np.pad(layer.weight[:, known], ((0, 0), padding), "mean").astype("f4")
        bias = np.pad(layer.bias[known], padding, "mean").astype("f4")
        return DomainStatistics(
            weight, bias, self.source.normalise, view_widths=self.source.view_widths
        )

    def _select_batch_norm(
        self, initial: DomainStatistics, teacher: TeacherOutput
    ) -> Backbone | None:
        """Return the network with the data's statistics, if a student does no worse on it."""
        config = self.config.teacher
        has_enough = self.request.is_balanced or len(self.images) >= config.batch_norm_trial_rows
        is_safe = self.is_imported and teacher.trust >= config.min_trust and has_enough
        if not is_safe or not (trial := self._trial):
            return None
        old, new = (
            cross_validate_student(initial.layer, features, teacher.targets[trial.rows], self.seed)
            for features in (self.features[trial.rows], trial.features)
        )
        is_no_worse = new.agreement >= old.agreement - config.agreement_tolerance
        return trial.backbone if is_no_worse else None

    @cached_property
    def _trial(self) -> _BatchNormTrial | None:
        minimum, maximum = self.config.teacher.batch_norm_row_range
        if len(self.images) < minimum:
            return None
        rows = np.random.default_rng(self.seed).permutation(len(self.images))[:maximum]
        images = [self.images[row] for row in rows]
        result = adapt_batch_norm(self.backbone, images, self.runtime.device)
        return _BatchNormTrial(rows, *result) if result else None

    def _embed(self, backbone: Backbone) -> np.ndarray:
        return students.embed_silently(self.images, backbone, self.runtime)
