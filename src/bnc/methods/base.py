"""The interface of an adaptation method. Methods see arrays only."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bnc.head import Head
from bnc.statistics import DomainStatistics

type Weights = dict[str, np.ndarray]
type State = DomainStatistics | Weights
"""Everything that a method keeps of the source. The model file stores it."""


@dataclass(frozen=True)
class SourceData:
    """The labelled training set.

    Attributes:
        features: Shape `(row_count, feature_count)`.
        labels: Class indices; shape `(row_count,)`. Every class occurs.
        class_count: The number of classes.
        name_vectors: Text embeddings of the class names, if the backbone has a text tower;
            a row per class, as wide as the first view.
        target: Unlabelled target features, for a method that sets `needs_target`.
        view_widths: If the features join several views, the width of each, pooled output first.
    """

    features: np.ndarray
    labels: np.ndarray
    class_count: int
    name_vectors: np.ndarray | None = None
    target: np.ndarray | None = None
    view_widths: tuple[int, ...] = ()


@dataclass(frozen=True)
class TargetLabels:
    """Labels of some target rows. The three arrays have one entry per label.

    Attributes:
        indices: Distinct rows of `TargetData.features`.
        classes: The index of the correct output of the adapted head.
        is_new: False if the state was already fitted to the label, which therefore cannot
            measure accuracy.
    """

    indices: np.ndarray
    classes: np.ndarray
    is_new: np.ndarray


@dataclass(frozen=True)
class TargetData:
    """The data to adapt to. Methods other than `auto` read only `features`.

    Attributes:
        features: Shape `(row_count, feature_count)`.
        sample_count: The number of leading rows that are a random sample of the target, or None
            for all. Later rows are used only for their labels.
        labels: Labels of some rows.
        unknown: Whether to add a last output for rows of no known class.
        new_classes: The outputs to insert for classes that occur only in `labels`.
        class_prior: The approximate fraction of the target in each class, if stated.
        original: If the state comes from labels that were given in another round, the classifier
            from before any label.
    """

    features: np.ndarray
    sample_count: int | None = None
    labels: TargetLabels | None = None
    unknown: bool = False
    new_classes: range = range(0)
    class_prior: np.ndarray | None = None
    original: DomainStatistics | None = None


@dataclass(frozen=True)
class AdaptationResult:
    """What a method returns.

    Attributes:
        head: The adapted classifier, exactly as the model stores it.
    """

    head: Head


class Method[S: State](ABC):
    """An adaptation method, whose state has type `S`. Register it in `bnc.methods`.

    Attributes:
        needs_target: Whether `train` reads `SourceData.target`.
        uses_statistics: Whether the state is the `DomainStatistics` that every model has.
    """

    needs_target: ClassVar[bool] = False
    uses_statistics: ClassVar[bool] = False

    @abstractmethod
    def train(self, source: SourceData, seed: int) -> S:
        """Fit a classifier to the source.

        Args:
            source: The labelled features.
            seed: Determines all randomness.

        Returns:
            The state, whose size does not depend on the row count.
        """

    @abstractmethod
    def build_head(self, state: S) -> Head:
        """Build the unadapted classifier.

        Args:
            state: The result of `train`.

        Returns:
            A head with one output per source class.
        """

    @abstractmethod
    def adapt(self, state: S, target: TargetData, seed: int) -> AdaptationResult:
        """Adapt to a target, without modifying the arguments.

        Args:
            state: The result of `train`.
            target: The data to adapt to.
            seed: Determines all randomness.

        Returns:
            The adapted classifier.
        """
