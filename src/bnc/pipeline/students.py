"""The one path from a teacher to a student, a linear layer on some backbone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bnc._utils.arrays import (
    ADAPTATION_SAMPLE_SIZE,
    normalize_rows,
    sample_adaptation_indices,
    sample_indices,
)
from bnc._utils.logging import logger
from bnc.backbones import DEFAULT_BACKBONE, Backbone, RuntimeConfig, resolve_backbone
from bnc.errors import BncError
from bnc.estimation.accuracy import calibrate_head
from bnc.estimation.intervals import to_log_odds
from bnc.features.embedding import ReadIssues, embed_images
from bnc.features.prompts import embed_classes
from bnc.head import Head
from bnc.inputs import ClassDescription
from bnc.inputs.images import ImageItem
from bnc.methods.distillation import HeldOutAgreement, cross_validate_student, fit_student
from bnc.methods.teacher import (
    TeacherConfig,
    TeacherOutput,
    append_named_classes,
    compute_teacher_targets,
    sharpen_logits,
)
from bnc.model import TrainingRecord
from bnc.statistics import DomainStatistics, attach_class_statistics

type Images = Sequence[ImageItem]

_MAX_LOGIT_COUNT = 20_000_000  # Rows times classes that fit in memory.
_MIN_AGREEMENT = 0.97  # A student that can only imitate is reported if it agrees less.


@dataclass(frozen=True)
class Student:
    """A linear classifier that was fitted to a teacher's pseudo-labels.

    Attributes:
        backbone: The network that feeds it.
        classifier: The linear layer, without class statistics.
        features: The features of the images that it was fitted on.
        held_out: Its cross-validated agreement with the teacher. None if nothing was fitted.
    """

    backbone: Backbone
    classifier: DomainStatistics
    features: np.ndarray
    held_out: HeldOutAgreement | None

    @property
    def predictions(self) -> np.ndarray:
        """The class index of each row of `features`."""
        return self.classifier.build_head().predict(self.features)

    @property
    def agreement(self) -> float | None:
        """The fraction of held-out images on which it agrees with the teacher."""
        return self.held_out.agreement if self.held_out else None

    def build_source(self, teacher: TeacherOutput) -> tuple[DomainStatistics, tuple[float, float]]:
        """Turn the student into a source classifier whose source is these images.

        It is calibrated to its likely accuracy, which the estimate reports if there is no shift.

        Args:
            teacher: What it was fitted to.

        Returns:
            The statistics, and the uncertainty of its accuracy, as in `Origin.uncertainty`.
        """
        # Where the two disagree, it is sometimes the teacher that is wrong.
        disagreement = 0 if self.agreement is None else 1 - self.agreement
        accuracy = max(teacher.accuracy - disagreement * teacher.accuracy**2, 0.01)
        classifier = self.classifier
        inputs, head = classifier.prepare_inputs(self.features), Head((classifier.layer,))
        (layer,) = calibrate_head(head, inputs, accuracy).layers
        classifier = replace(classifier, weight=layer.weight, bias=layer.bias)
        # On the images that it was fitted on, it is as accurate as the teacher.
        below, above = teacher.uncertainty
        above += to_log_odds(teacher.accuracy) - to_log_odds(accuracy)
        return attach_class_statistics(classifier, self.features), (float(below), float(above))


def query_teacher(
    classes: Mapping[str, ClassDescription],
    images: Images,
    probabilities: np.ndarray,
    training: TrainingRecord,
    class_prior: np.ndarray | None,
    runtime: RuntimeConfig,
    config: TeacherConfig,
) -> TeacherOutput:
    """Correct a classifier's predictions with the default backbone and the class names.

    Args:
        classes: The classes by name.
        images: Readable images.
        probabilities: The classifier's, for the first of `classes`. Any further classes are new.
        training: The seed and `use_names`.
        class_prior: The fraction of the images in each class, if stated.
        runtime: The backbone's precision and device.
        config: The teacher's hyperparameters.

    Returns:
        The pseudo-labels, and how far to trust them.

    Raises:
        BncError: If there are new classes, but the names may not be read.
    """
    backbone, has_new = resolve_backbone(DEFAULT_BACKBONE), probabilities.shape[1] < len(classes)
    if has_new and not training.use_names:
        raise BncError("this model was made with --no-names, so only labels can add a class")
    logger.info("Consulting %s%s", backbone.name, " and the class names" * training.use_names)
    inputs = normalize_rows(embed_silently(images, backbone.drop_views(), runtime))
    similarities = np.zeros((len(inputs), len(classes)), "f4")
    if training.use_names:
        similarities = inputs @ embed_classes(backbone, classes, inputs).T
    if has_new:
        probabilities = append_named_classes(probabilities, similarities)
    teacher = compute_teacher_targets(
        inputs, similarities, probabilities, training.seed, class_prior=class_prior, config=config
    )
    if not teacher.trust:
        logger.info(
            "These images are too few or too alike to show that they are of several classes, so "
            "the classifier's answers stand. --class-prior or --mixed would settle it, or labels"
        )
    return teacher


def train_student(
    backbone: Backbone,
    initial: DomainStatistics,
    features: np.ndarray,
    teacher: TeacherOutput,
    seed: int,
) -> Student:
    """Fit a linear layer to a teacher's pseudo-labels.

    Args:
        backbone: The network that `features` come from.
        initial: The classifier, without class statistics, to start from and to stay near.
        features: A row for each pseudo-label.
        teacher: The pseudo-labels.
        seed: The random seed.

    Returns:
        The student.
    """
    inputs = initial.prepare_inputs(features)
    targets = sharpen_logits(np.log(teacher.targets.clip(1e-6)))
    layer = fit_student(initial.layer, inputs, targets, seed)
    held_out = cross_validate_student(initial.layer, inputs, targets, seed)
    return Student(
        backbone, replace(initial, weight=layer.weight, bias=layer.bias), features, held_out
    )


def train_new_student(
    backbone: Backbone,
    classes: Mapping[str, ClassDescription],
    features: np.ndarray,
    teacher: TeacherOutput,
    seed: int,
) -> Student:
    """Train a student on a backbone that has no classifier yet.

    It starts from the class names if the teacher trusts them, and otherwise from zero.

    Args:
        backbone: The network that `features` come from.
        classes: The classes by name.
        features: A row for each pseudo-label.
        teacher: The pseudo-labels.
        seed: The random seed.

    Returns:
        The student.
    """
    weight = np.zeros(((*backbone.view_widths, features.shape[1])[0], len(classes)), "f4")
    if teacher.name_trust > 0 and backbone.has_text_tower:
        weight = embed_classes(backbone, classes, features).T
    initial = DomainStatistics(weight, np.zeros(len(classes), "f4"), normalise=True)
    student = train_student(
        backbone, initial.attach_views(backbone.view_widths), features, teacher, seed
    )
    if not teacher.trust and (agreement := student.agreement or 0) < _MIN_AGREEMENT:
        logger.warning(
            "%s can only imitate the first classifier, and does so on %.0f%% of held-out images: "
            "compare the two on a few labels before you switch",
            backbone.name,
            100 * agreement,
        )
    return student


def sample_teaching_rows(row_count: int, class_count: int, seed: int) -> np.ndarray:
    """Sample the rows to distil on.

    Args:
        row_count: The number of rows available.
        class_count: The number of classes.
        seed: The random seed.

    Returns:
        Row indices, few enough that all their logits fit in memory.
    """
    rows = sample_adaptation_indices(row_count, class_count, seed)
    limit = max(_MAX_LOGIT_COUNT // class_count, ADAPTATION_SAMPLE_SIZE)
    return rows[sample_indices(len(rows), limit, seed)]


def embed_silently(images: Images, backbone: Backbone, runtime: RuntimeConfig) -> np.ndarray:
    """Embed images whose read errors another pass reports.

    Args:
        images: The images.
        backbone: The network.
        runtime: Its precision and device.

    Returns:
        A row for each image, which is zero if the image is unreadable.
    """
    result = embed_images(images, backbone, runtime, issues=ReadIssues())
    return result.expand_rows(result.features, 0)
