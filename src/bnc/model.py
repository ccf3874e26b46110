"""A trained classifier as immutable data: everything that a model file holds."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Literal

import numpy as np

from bnc._utils.logging import logger
from bnc.backbones import Backbone, RuntimeConfig, infer_view_widths
from bnc.errors import BncError, check_seed
from bnc.estimation.accuracy import Estimate
from bnc.features import FeatureSet
from bnc.features.embedding import ReadIssues, check_backbone, drop_unused_views, embed_dataset
from bnc.head import Head
from bnc.history import LabelHistory
from bnc.inputs import ClassDescription, Dataset, Label, align_columns
from bnc.inputs.names import format_truncated_list, match_classes
from bnc.methods import DEFAULT_METHOD, get_method
from bnc.methods.base import State, Weights
from bnc.methods.class_priors import PriorStatus
from bnc.origins import Origin
from bnc.statistics import DomainStatistics

UNKNOWN_LABEL = "unknown"
MAX_CLASS_COUNT = 10_000
_MISSING_VIEWS = (
    "the features hold only the pooled output, but this model also uses the backbone's inner "
    "views: give the images, or run `bnc embed` again"
)

type Labels = Sequence[Label] | np.ndarray
type Criterion = Literal["min_recall", "min_precision", "miss_cost"]


def _get_today() -> str:
    return datetime.date.today().isoformat()


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` found and did.

    Attributes:
        method: The method's name.
        n: The number of rows in the data, less any that were found unreadable.
        n_sampled: How many of those were used.
        n_labelled: The number of labels that the model has learnt, in this and earlier rounds.
        estimate: The adapted model's estimated accuracy on the data.
        changed: The fraction of predictions that differ from the unadapted model's.
        class_mix: The fraction of rows predicted as each label, largest first.
        agreement: After learning from a teacher, the fraction of held-out images on which the
            two agree. Otherwise None.
        class_prior: The stated fraction of each class, if any.
        prior_status: "ambiguous" if the data cannot tell a shift from a change of class prior, so
            that stating one would help; "contradicted by data" or "contradicted by labels" if the
            stated prior was discounted. Otherwise None.
    """

    method: str
    n: int
    n_sampled: int
    n_labelled: int
    estimate: Estimate
    changed: float
    class_mix: dict[str, float]
    agreement: float | None = None
    class_prior: dict[str, float] | None = None
    prior_status: PriorStatus | None = None

    def to_json(self) -> dict[str, Any]:
        """Convert to the output of `bnc adapt --json`.

        Returns:
            The attributes by name, with those of `estimate` inlined.
        """
        fields = {name: value for name, value in vars(self).items() if value is not None}
        del fields["estimate"]
        return fields | self.estimate.to_json()


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    """How a model was made.

    Attributes:
        method: The method that it was trained for.
        seed: The default seed of every later step.
        use_names: Whether a text encoder may read the class names.
        weights: The state of a method that trains its own head. None for `auto` and `none`.
        row_count: The number of training rows.
        date: In ISO format. None if unknown.
    """

    method: str = DEFAULT_METHOD
    seed: int
    use_names: bool = True
    weights: Weights | None = None
    row_count: int = 0
    date: str | None = field(default_factory=_get_today)

    def __post_init__(self) -> None:
        check_seed(self.seed)


@dataclass(frozen=True)
class AdaptationRecord:
    """The last adaptation of a model. Files of format 1 record only the method.

    Attributes:
        method: The method that made the head.
        statistics: The statistics of the data that the model was adapted to.
        summary: What the adaptation reported.
        date: In ISO format.
    """

    method: str
    statistics: DomainStatistics | None
    summary: Adaptation | None
    date: str | None = field(default_factory=_get_today)


@dataclass(frozen=True, kw_only=True)
class OperatingPoint:
    """What `calibrate` set.

    Attributes:
        label: The class that it applies to.
        criterion: "min_recall", "min_precision" or "miss_cost".
        value: The required fraction, or the number of false alarms that one miss costs.
        offset: What was added to the class's logit. The head includes it.
        class_mix: The fraction of the data that was then predicted as each label.
        labels: The labels that chose it, which can no longer measure the model.
    """

    label: str
    criterion: Criterion
    value: float
    offset: float
    class_mix: dict[str, float]
    labels: LabelHistory = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """Convert to the output of `bnc calibrate --json`.

        Returns:
            The attributes by name, with `n_labelled` in place of `labels`.
        """
        fields = {name: value for name, value in vars(self).items() if name != "labels"}
        return fields | {"n_labelled": len(self.labels)}


@dataclass(frozen=True, kw_only=True)
class Model:
    """A classifier, and what is needed to adapt it without its training data.

    Attributes:
        classes: The labels, in the order of the head's outputs.
        backbone: The network that embeds images. None for a model of bare features.
        head: The current classifier. One output beyond the classes means "unknown".
        source: The statistics that `auto` starts from. Every model has them, because the accuracy
            estimate needs them.
        training: How the model was made.
        origin: What it was made from.
        descriptions: Descriptions of some classes, by name.
        feature_columns: The names of the features, for a model trained on a table.
        adaptation: The last adaptation. None for an unadapted model.
        history: The labels that it has learnt.
        operating_point: What `calibrate` set, if anything.
    """

    classes: np.ndarray
    backbone: Backbone | None
    head: Head
    source: DomainStatistics
    training: TrainingRecord
    origin: Origin = field(default_factory=Origin)
    descriptions: Mapping[str, ClassDescription] = field(default_factory=dict)
    feature_columns: Sequence[str] | None = None
    adaptation: AdaptationRecord | None = None
    history: LabelHistory = field(default_factory=LabelHistory)
    operating_point: OperatingPoint | None = None

    @property
    def detects_unknown(self) -> bool:
        """Whether the head has an output for images of no known class."""
        return self.head.output_count > len(self.classes)

    @property
    def output_labels(self) -> np.ndarray:
        """The label of each output of the head, as files show it."""
        if not self.detects_unknown:
            return self.classes
        return np.array([*self.classes.tolist(), UNKNOWN_LABEL], object)

    @property
    def typed_labels(self) -> np.ndarray:
        """`output_labels` in one type, for scikit-learn: among numbers, "unknown" is negative."""
        if not self.detects_unknown or self.classes.dtype.kind not in "biuf":
            return self.output_labels
        numbers = self.classes.tolist()
        return np.array([*numbers, min(0, *numbers) - 1])

    @property
    def described_classes(self) -> dict[str, ClassDescription]:
        """Every class by name, with its description or an empty one."""
        names = map(str, self.classes.tolist())
        return {name: self.descriptions.get(name, ClassDescription()) for name in names}

    @property
    def method_state(self) -> State:
        """The source state of the method that the model was trained for."""
        return self.training.weights or self.origin.initial or self.source

    @property
    def seen_labels(self) -> LabelHistory:
        """The labels that have adapted or calibrated the model, and so cannot measure it."""
        if not self.operating_point:
            return self.history
        parts = self.history, self.operating_point.labels
        fingerprints = np.concatenate([part.fingerprints for part in parts])
        return LabelHistory(fingerprints, np.concatenate([part.class_indices for part in parts]))

    def remove_operating_point(self) -> Model:
        """Undo `calibrate`.

        Returns:
            The model with the head that it had before.
        """
        if not (point := self.operating_point):
            return self
        head = self.head.shift_output(self.find_output(point.label), -point.offset)
        return replace(self, head=head, operating_point=None)

    def build_unadapted_head(self) -> Head:
        """Rebuild the classifier as it was trained or imported.

        Returns:
            A head with an output for each class. It never predicts a class that was added later.
        """
        return self.pad_head(get_method(self.training.method).build_head(self.method_state))

    def pad_head(self, head: Head) -> Head:
        """Extend a head to the classes that were added after training.

        Args:
            head: A classifier of the first classes.

        Returns:
            `head` with a constant, losing output for each further class.
        """
        return head.insert_outputs(range(head.output_count, len(self.classes)))

    def copy_unknown_output(self, head: Head) -> Head:
        """Carry the detection of unknown classes over to a replacement head.

        Args:
            head: A classifier of the classes.

        Returns:
            `head`, with a constant, losing output for "unknown" if this model has one.
        """
        count = head.output_count
        return head.insert_outputs(range(count, count + self.detects_unknown))

    def find_class_indices(self, labels: Labels) -> np.ndarray:
        """Match labels to the classes by name.

        Args:
            labels: Any labels.

        Returns:
            The index of each label's class, or `UNKNOWN_INDEX`.
        """
        return match_classes(labels, self.classes)

    def find_output(self, label: Label) -> int:
        """Look up a class that an option names.

        Args:
            label: A class, or "unknown" if the model detects it.

        Returns:
            The index of its output.

        Raises:
            BncError: If the model has no such class.
        """
        for labels in self.classes, self.output_labels, self.typed_labels:
            if (index := int(match_classes([label], labels)[0])) >= 0:
                return index
        classes = format_truncated_list(self.output_labels.tolist(), 20)
        raise BncError(f"the model has no class {label!r}; its classes are {classes}")

    def check_labels(self, labels: Labels) -> None:
        """Reject labels from the wrong column, directory level or model.

        Args:
            labels: True labels.

        Raises:
            BncError: If no label names a class, and the model does not detect unknown classes.
        """
        if not self.detects_unknown and (self.find_class_indices(labels) < 0).all():
            raise BncError(
                "no label names a class of the model: the labels are "
                f"{format_truncated_list(self._list_unmatched_labels(labels))}, and its classes "
                f"{format_truncated_list(self.classes.tolist())}; "
                "see --label-column and --class-level"
            )

    def map_true_labels(self, labels: Labels) -> np.ndarray:
        """Prepare true labels for comparison with predictions, and warn of unmatched ones.

        Args:
            labels: True labels.

        Returns:
            The name of each label's class. An unmatched label becomes "unknown" if the model
            detects unknown classes, and otherwise stays as it is.
        """
        counted_as = UNKNOWN_LABEL if self.detects_unknown else "wrong"
        unmatched = self._list_unmatched_labels(labels)
        if unmatched := [name for name in unmatched if not name == counted_as == UNKNOWN_LABEL]:
            logger.warning(
                "the model lacks the classes %s, so their rows count as %s; it has %s",
                format_truncated_list(unmatched),
                counted_as,
                format_truncated_list(self.classes.astype(str).tolist()),
            )
        indices = self.find_class_indices(labels)
        fallback = UNKNOWN_LABEL if self.detects_unknown else np.asarray(labels).astype(str)
        return np.where(indices >= 0, self.classes.astype(str)[indices], fallback)

    def match_views(self, dataset: Dataset, *, keep_head: bool = True) -> Model:
        """Drop the model's inner views if `dataset` holds features that lack them.

        Args:
            dataset: Images or features.
            keep_head: False if the caller is about to replace the head.

        Returns:
            A model that takes the dataset's features.

        Raises:
            BncError: If what the model has learnt depends on the inner views.
        """
        widths = self.source.view_widths[:1].tolist()
        if dataset.features is None or [dataset.features.shape[1]] != widths:
            return self
        layer = self.source.extract_layer(self.head)
        if self.history.statistics or (keep_head and layer.weight[widths[0] :].any()):
            raise BncError(_MISSING_VIEWS)
        source, initial = self.source.attach_views(()), self.origin.initial
        return replace(
            self,
            backbone=self.backbone and self.backbone.drop_views(),
            head=source.build_head(replace(layer, weight=layer.weight[: widths[0]])),
            source=source,
            origin=replace(self.origin, initial=initial and initial.attach_views(())),
            adaptation=self.adaptation and replace(self.adaptation, statistics=None),
        )

    def align_dataset(self, dataset: Dataset) -> Dataset:
        """Put the columns of precomputed features in this model's order.

        Args:
            dataset: Images or features.

        Returns:
            The aligned dataset.

        Raises:
            BncError: If the features come from another backbone, or have other columns.
        """
        check_backbone(dataset, self.backbone)
        dataset = align_columns(drop_unused_views(dataset, self.backbone), self.feature_columns)
        features, width = dataset.features, self.head.feature_count
        if features is None or features.shape[1] == width:
            return dataset
        if self.source.view_widths[:1].tolist() == [features.shape[1]]:
            raise BncError(_MISSING_VIEWS)
        if infer_view_widths(features)[:1] == (width,):  # The model takes the pooled output alone.
            return replace(dataset, features=features[:, :width])
        raise BncError(  # scikit-learn's checks prescribe the wording.
            f"X has {features.shape[1]} features, "
            f"but Classifier is expecting {width} features as input"
        )

    def embed(
        self, dataset: Dataset, runtime: RuntimeConfig, issues: ReadIssues | None = None
    ) -> FeatureSet:
        """Compute the head's input.

        Args:
            dataset: Images or features.
            runtime: The backbone's precision and device.
            issues: Collects the warnings about unreadable images, which are otherwise logged.

        Returns:
            The readable rows, of which there may be none.

        Raises:
            BncError: If the features do not fit the head.
        """
        result = embed_dataset(self.align_dataset(dataset), self.backbone, runtime, issues=issues)
        if result.features.shape[1] != self.head.feature_count:
            raise BncError(
                f"the backbone gives {result.features.shape[1]} features, "
                f"but the classifier takes {self.head.feature_count}"
            )
        return result

    def _list_unmatched_labels(self, labels: Labels) -> list[str]:
        return sorted(set(map(str, compress(labels, self.find_class_indices(labels) < 0))))


def check_class_count(class_count: int) -> None:
    """Enforce `MAX_CLASS_COUNT`.

    Args:
        class_count: The number of classes that a model would have.

    Raises:
        BncError: If it is over the limit.
    """
    if class_count > MAX_CLASS_COUNT:
        raise BncError(
            f"there are {class_count:,} classes, over the limit of {MAX_CLASS_COUNT:,}; "
            "if these are not the classes, see --label-column and --class-level"
        )
