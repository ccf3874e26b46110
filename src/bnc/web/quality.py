"""The report's section on what the labels show: each class, the operating point and the groups."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bnc._utils.logging import silence_logger
from bnc.estimation.gate import Check
from bnc.features import FeatureSet
from bnc.model import Model
from bnc.pipeline.evidence import collect_evidence

_MAX_POINT_COUNT = 200
_MIN_CLASS_LABEL_COUNT = 5


@dataclass(frozen=True)
class RecallCurve:
    """One class's recall against its false alarms, as its threshold falls.

    Attributes:
        label: The class.
        points: Pairs of the fraction of other rows that are predicted as the class, and its recall.
        chosen: That pair at the model's own threshold.
    """

    label: str
    points: list[tuple[float, float]]
    chosen: tuple[float, float]


def compute_recall_curve(
    model: Model, target: FeatureSet, labels: Mapping[int, int], check: Check
) -> RecallCurve | None:
    """Trace the class of the operating point, or else the class that the model misses most often.

    Args:
        model: The model.
        target: The features.
        labels: The class index, or `UNKNOWN_INDEX`, of some rows.
        check: The result for the same arguments.

    Returns:
        The curve, or None unless a random sample of labels has both that class and another.
    """
    recalls = {
        name: (figures.n < _MIN_CLASS_LABEL_COUNT, figures.recall)
        for name, figures in check.per_class.items()
        if figures.recall is not None and figures.n < check.n_labelled
    }
    point = model.operating_point
    label = point.label if point else min(recalls, key=lambda name: recalls[name], default=None)
    if label is None or label not in recalls:
        return None
    with silence_logger():
        evidence = collect_evidence(model, target, labels)
    sample, output = evidence.build_sample(), model.find_output(label)
    margins = model.head.compute_margins(target.features[sample.rows], np.array([output]))[:, 0]
    is_class, order = evidence.truth[sample.rows] == output, np.argsort(-margins)
    weights = sample.trials.weights[:, None] * np.stack([~is_class, is_class], axis=1)
    rates = np.pad(weights[order].cumsum(axis=0) / weights.sum(axis=0), ((1, 0), (0, 0)))
    chosen = int((margins > 0).sum())
    indices = np.union1d(np.linspace(0, len(order), _MAX_POINT_COUNT).astype(int), chosen)
    points = [(x, y) for x, y in rates[indices].tolist()]
    return RecallCurve(label, points, points[int(np.searchsorted(indices, chosen))])
