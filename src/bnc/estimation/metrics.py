"""Metrics of predictions against true labels. The field names are keys of `evaluate --json`."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from bnc.estimation.intervals import compute_wilson_interval


@dataclass(frozen=True)
class ClassScore:
    """The result for one true class.

    Attributes:
        accuracy: The class's recall.
        n: Its row count.
        precision: The fraction of its predictions that are correct. None if it has none.
    """

    accuracy: float
    n: int
    precision: float | None


@dataclass(frozen=True)
class Confusion:
    """An off-diagonal entry of the confusion matrix.

    Attributes:
        true: The true class.
        predicted: The predicted class.
        n: The row count.
    """

    true: str
    predicted: str
    n: int


@dataclass(frozen=True)
class Evaluation:
    """The result on a labelled data set.

    Attributes:
        accuracy: The fraction of correct predictions.
        balanced_accuracy: The mean of the classes' recalls.
        n: The row count.
        interval: The bounds of the accuracy's 95% interval, if the rows are a random sample.
        per_class: The scores by class name.
        confusions: The ten most frequent errors, most frequent first.
        n_learnt: The number of labels that the model has learnt from, or near-duplicates of them.
        is_held_out: Whether those were left out. If there are no others, they are scored, and the
            figures overstate the accuracy on new images.
    """

    accuracy: float
    balanced_accuracy: float
    n: int
    interval: tuple[float, float]
    per_class: dict[str, ClassScore]
    confusions: list[Confusion]
    n_learnt: int = 0
    is_held_out: bool = True


def evaluate_predictions(true: np.ndarray, predicted: np.ndarray) -> Evaluation:
    """Compare predictions with labels.

    Args:
        true: Class names; shape `(row_count,)`, not empty.
        predicted: Class names, in the same shape.

    Returns:
        The overall and per-class metrics.
    """
    pairs = Counter(zip(true.tolist(), predicted.tolist(), strict=True))
    sizes = sorted(Counter(true.tolist()).items())
    precisions = {name: pairs[name, name] / n for name, n in Counter(predicted.tolist()).items()}
    per_class = {
        name: ClassScore(pairs[name, name] / size, size, precisions.get(name))
        for name, size in sizes
    }
    accuracy = sum(pairs[name, name] for name in per_class) / len(true)
    balanced_accuracy = float(np.mean([score.accuracy for score in per_class.values()]))
    _, low, high = compute_wilson_interval(accuracy, len(true))
    errors = [Confusion(*pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]]
    return Evaluation(accuracy, balanced_accuracy, len(true), (low, high), per_class, errors[:10])


def compute_calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Compute the expected calibration error over 15 bins of equal width.

    Args:
        probabilities: Shape `(row_count, class_count)`.
        labels: Class indices; shape `(row_count,)`.

    Returns:
        The mean absolute difference between confidence and accuracy.
    """
    confidence = probabilities.max(axis=1)
    differences = confidence - (probabilities.argmax(axis=1) == labels)
    bins = np.minimum((confidence * 15).astype(int), 14)
    return float(np.abs(np.bincount(bins, differences)).sum() / len(labels))
