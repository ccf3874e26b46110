"""What a model was made from, and how that changes its baseline and its accuracy interval."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from bnc.methods.teacher import (
    ZERO_SHOT_SCALE,
    TeacherConfig,
    compute_name_trust,
    discount_accuracy,
)
from bnc.statistics import DomainStatistics

if TYPE_CHECKING:
    from bnc.methods.auto import AutoResult


@dataclass(frozen=True)
class Origin:
    """Labelled source data, or the bare weights of a linear classifier.

    Attributes:
        name: The value of `origin` in a model file.
        has_source_domain: Whether a shift from `Model.source` is meaningful. It is not if those
            statistics were taken on the target itself.
        needs_teacher: Whether a stated class prior is applied through the teacher, because the
            classifier was never trained on labels or names in its own backbone.
        initial: The classifier as it was imported, if `Model.source` can move away from it.
        uncertainty: For a student, the distance from its estimated accuracy to the low and the
            high end of its interval, in log-odds.
    """

    name: ClassVar[str] = "images"
    has_source_domain: ClassVar[bool] = True
    needs_teacher: ClassVar[bool] = False

    initial: DomainStatistics | None = None
    uncertainty: tuple[float, float] = (0.0, 0.0)

    def select_classes(self, indices: np.ndarray) -> Self:
        """Drop classes.

        Args:
            indices: The classes to keep.

        Returns:
            The origin of the reduced model.
        """
        return replace(self, initial=self.initial and self.initial.select_classes(indices))

    def widen_interval(
        self, result: AutoResult, source: DomainStatistics, label_count: int, config: TeacherConfig
    ) -> AutoResult:
        """Allow for a classifier whose confidence was never calibrated on labelled data.

        Args:
            result: The adapted classifier and its interval.
            source: The model's source statistics.
            label_count: The number of labels that measure the model. More of them widen less.
            config: The accuracy and uncertainty to assume.

        Returns:
            `result` with an interval that is at least as wide.
        """
        interval, uncertainty = result.interval, self.uncertainty
        if not any(uncertainty):
            if self.has_source_domain and source.has_class_means:
                return result
            # Such a classifier is as confident when it has collapsed as when it is correct.
            name_trust = self._compute_name_trust(source, result.evaluation_features, config)
            accuracy, uncertainty = discount_accuracy(interval.estimate, name_trust, config)
            if not label_count:
                interval = interval._replace(estimate=accuracy)
        below, above = (distance / (1 + 2 * label_count) ** 0.5 for distance in uncertainty)
        return replace(result, interval=interval.widen(below, above))

    def _compute_name_trust(
        self, source: DomainStatistics, features: np.ndarray, config: TeacherConfig
    ) -> float:
        return 0.0


class NameOrigin(Origin):
    """Class names alone. `initial` is the zero-shot classifier with the default prompt.

    Attributes:
        name: The value of `origin` in a model file.
        has_source_domain: False: its statistics come from a target, if it has any.
    """

    name = "names"
    has_source_domain = False

    def _compute_name_trust(
        self, source: DomainStatistics, features: np.ndarray, config: TeacherConfig
    ) -> float:
        logits = source.compute_logits(source.prepare_inputs(features))
        return compute_name_trust(logits / ZERO_SHOT_SCALE, config)


class CheckpointOrigin(Origin):
    """An imported network. `initial` is the last layer that it came with.

    Attributes:
        name: The value of `origin` in a model file.
        has_source_domain: False: its statistics come from a target, if it has any.
        needs_teacher: True.
    """

    name = "checkpoint"
    has_source_domain = False
    needs_teacher = True


class PredictionOrigin(Origin):
    """A student of a table of another classifier's predictions.

    Attributes:
        name: The value of `origin` in a model file.
        needs_teacher: True.
    """

    name = "predictions"
    needs_teacher = True


class TeacherOrigin(Origin):
    """A student of another model, made when its backbone or its classes changed.

    Attributes:
        name: The value of `origin` in a model file.
        has_source_domain: False: its statistics come from a target, if it has any.
        needs_teacher: True.
    """

    name = "teacher"
    has_source_domain = False
    needs_teacher = True
