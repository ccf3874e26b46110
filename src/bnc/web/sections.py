"""Select what each section of a page shows. The limits bound the page's size for any data set."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from bnc._utils.arrays import normalize_rows, sample_indices
from bnc.features import FeatureSet
from bnc.web.content import ReportContent

_MAX_LISTED_CLASSES = 1000
_MAX_TOTAL_EXAMPLES = 1000
_EXAMPLES_PER_CLASS = (8, 4, 2, 1)  # The first that fits is used. style.css has a layout for each.
_GALLERY_SIZE = 24
_MAX_MATRIX_CLASSES = 40
_MAX_ROWS_PER_LISTED_PAIR = 30
_ROWS_IN_OTHER_CELLS = 300  # Each cell has at least one, even if that exceeds this.
_MAX_POINTS = 1000
_MAX_CAPTIONS = 16
_PALETTE = "#4269d0 #efb118 #ff725c #6cc5b0 #3ca951 #ff8ab7 #a463f2 #97bbf5 #9c6b4e #17808c"


@dataclass(frozen=True)
class ClassSummary:
    """The predictions of one class among the sampled rows.

    Attributes:
        index: The output index.
        count: The number of rows predicted as this class.
        unadapted_count: That number before adaptation.
        example_rows: A sample of those rows, most confident first.
    """

    index: int
    count: int
    unadapted_count: int
    example_rows: list[int]


@dataclass(frozen=True)
class ConfusionMatrix:
    """A confusion matrix of the classes involved in the most errors.

    Attributes:
        names: The included classes, sorted.
        counts: Rows by true class and predicted class, shape `(len(names), len(names) + 1)`. The
            last column sums the omitted classes.
        omitted_count: The number of omitted classes.
    """

    names: list[str]
    counts: np.ndarray
    omitted_count: int


@dataclass(frozen=True)
class Sections:
    """The contents of the class list, the galleries and the confusion matrix.

    Attributes:
        classes: The classes, most frequently predicted first.
        colours: The CSS colour of each output index.
        changed_rows: A sample of the rows whose prediction the adaptation changed.
        uncertain_rows: The least confident rows.
        misclassified_rows: A sample of the rows that differ from their true label.
        confusion_matrix: The matrix, which is empty without true labels.
        pair_rows: A sample of the rows of each listed confusion and each cell of the matrix, by
            true and predicted class. None stands for the classes that the matrix omits.
    """

    classes: list[ClassSummary]
    colours: list[str]
    changed_rows: list[int]
    uncertain_rows: list[int]
    misclassified_rows: list[int]
    confusion_matrix: ConfusionMatrix
    pair_rows: dict[tuple[str, str | None], list[int]]


@dataclass(frozen=True)
class Projection:
    """A two-dimensional embedding of a sample of the rows.

    Attributes:
        rows: The projected rows, shape `(point_count,)`.
        points: Their coordinates in [0, 1], shape `(point_count, 2)`.
    """

    rows: np.ndarray
    points: np.ndarray

    def layout_captions(
        self, predictions: np.ndarray, names: np.ndarray
    ) -> list[tuple[str, float, float]]:
        """Position the names of the largest classes at their medoids, without overlaps.

        Args:
            predictions: Output indices, shape `(row_count,)`.
            names: The name of each output.

        Returns:
            The name, x and y of each caption that fits.
        """
        point_classes = predictions[self.rows]
        indices, counts = np.unique(point_classes, return_counts=True)
        captions: list[tuple[str, float, float]] = []
        boxes: list[tuple[float, float, float]] = []
        for index in indices[np.argsort(-counts, kind="stable")][:_MAX_CAPTIONS]:
            members = self.points[point_classes == index]
            distances = np.linalg.norm(members[:, None] - members, axis=2)
            x, y = members[np.median(distances, axis=1).argmin()]
            radius = 0.011 * min(len(names[index]), 18) + 0.01  # Half of the text's width.
            x = np.clip(x, radius - 0.03, 1.03 - radius)
            if all(abs(x - x2) > radius + r2 or abs(y - y2) > 0.05 for x2, y2, r2 in boxes):
                boxes.append((x, y, radius))
                captions.append((names[index], x, y))
        return captions


def build_sections(content: ReportContent) -> Sections:
    """Select the classes and rows to show.

    Args:
        content: The page's content.

    Returns:
        The selection, which is deterministic.
    """
    by_confidence = np.argsort(-content.confidence, kind="stable")
    sampled = by_confidence[by_confidence < content.target.sample_count]
    changed = by_confidence[np.isin(by_confidence, content.changed_rows)]
    misclassified = by_confidence[np.isin(by_confidence, list(content.misclassified))]
    classes, matrix = _summarize_classes(content, sampled), _build_confusion_matrix(content)
    return Sections(
        classes=classes,
        colours=_assign_colours(content, classes),
        changed_rows=sample_quantiles(changed, _GALLERY_SIZE),
        uncertain_rows=sampled[::-1][:_GALLERY_SIZE].tolist(),
        misclassified_rows=sample_quantiles(misclassified, _GALLERY_SIZE),
        confusion_matrix=matrix,
        pair_rows=_sample_pair_rows(content, matrix, by_confidence),
    )


def project_features(target: FeatureSet) -> Projection:
    """Embed a bounded random sample of the rows in two dimensions with t-SNE.

    Args:
        target: The rows.

    Returns:
        The projection, which is deterministic.
    """
    rows = sample_indices(target.sample_count, _MAX_POINTS, seed=0)
    points = _compute_tsne(normalize_rows(np.asarray(target.features[rows], np.float32)))
    low, high = points.min(axis=0), points.max(axis=0)
    return Projection(rows, 0.5 + (points - (low + high) / 2) / np.maximum(high - low, 1e-12))


def _summarize_classes(content: ReportContent, rows: np.ndarray) -> list[ClassSummary]:
    """Summarize the predictions for `rows`, which are sorted by descending confidence."""
    predictions, output_count = content.predictions[rows], len(content.output_names)
    counts = unadapted = np.bincount(predictions, minlength=output_count)
    if content.unadapted_predictions is not None:
        unadapted = np.bincount(content.unadapted_predictions[rows], minlength=output_count)
    members = np.split(rows[np.argsort(predictions, kind="stable")], np.cumsum(counts)[:-1])
    limit = _MAX_TOTAL_EXAMPLES / np.count_nonzero(counts)
    size = next((size for size in _EXAMPLES_PER_CLASS if size <= limit), 1)
    return [
        ClassSummary(i, int(counts[i]), int(unadapted[i]), sample_quantiles(members[i], size))
        for i in np.lexsort((-unadapted, -counts))[:_MAX_LISTED_CLASSES].tolist()
    ]


def _assign_colours(content: ReportContent, classes: list[ClassSummary]) -> list[str]:
    """Give the largest classes the most distinct colours, and "unknown" grey."""
    # Multiples of the golden angle give well-separated hues.
    indices = range(len(content.output_names))
    colours = [f"hsl({index * 137.5 % 360:.0f} 55% {40 + index % 3 * 12}%)" for index in indices]
    for summary, colour in zip(classes, _PALETTE.split(), strict=False):
        colours[summary.index] = colour
    return [*colours[: len(content.model.classes)], "#9498a0"]


def sample_quantiles(rows: np.ndarray, count: int) -> list[int]:
    """Select the middle row of each of `count` equal parts, which favours neither end.

    Args:
        rows: Sorted rows.
        count: The maximum number to select.

    Returns:
        The selected rows, in the same order.
    """
    count = min(count, len(rows))
    return [int(rows[(2 * part + 1) * len(rows) // (2 * count)]) for part in range(count)]


def _build_confusion_matrix(content: ReportContent) -> ConfusionMatrix:
    predicted_names = content.output_names[content.predictions]
    pairs = [(label, predicted_names[row]) for row, label in content.true_labels.items()]
    error_counts = Counter(name for pair in pairs if pair[0] != pair[1] for name in pair)
    all_names = sorted({name for pair in pairs for name in pair})
    names = sorted(sorted(all_names, key=lambda name: -error_counts[name])[:_MAX_MATRIX_CLASSES])
    indices = {name: index for index, name in enumerate(names)}
    counts = np.zeros((len(names), len(names) + 1), int)
    for (true, predicted), count in Counter(pairs).items():
        if true in indices:
            counts[indices[true], indices.get(predicted, -1)] += count
    return ConfusionMatrix(names, counts, len(all_names) - len(names))


def _sample_pair_rows(
    content: ReportContent, matrix: ConfusionMatrix, by_confidence: np.ndarray
) -> dict[tuple[str, str | None], list[int]]:
    if not content.evaluation:
        return {}
    listed = {(pair.true, pair.predicted) for pair in content.evaluation.confusions}
    names, predicted_names = set(matrix.names), content.output_names[content.predictions]
    members: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    for row in filter(content.true_labels.__contains__, by_confidence.tolist()):
        pair = true, predicted = content.true_labels[row], predicted_names[row]
        cell = (true, predicted if predicted in names else None) if true in names else None
        for key in {cell, pair if pair in listed else None}:
            if key:
                members[key].append(row)
    size = int(np.clip(_ROWS_IN_OTHER_CELLS // len(members), 1, _MAX_ROWS_PER_LISTED_PAIR))
    return {
        key: sample_quantiles(np.array(rows), _MAX_ROWS_PER_LISTED_PAIR if key in listed else size)
        for key, rows in members.items()
    }


def _compute_tsne(features: np.ndarray) -> np.ndarray:
    """Return t-SNE coordinates, shape `(row_count, 2)`."""
    if min(features.shape) < 2 or len(features) < 3 or not np.ptp(features, axis=0).any():
        return np.stack([features[:, 0], np.zeros(len(features))], axis=1)  # Already collinear.
    from sklearn.manifold import TSNE

    # With 1,000 rows, this `max_iter` and `angle` take a third of the defaults' time.
    tsne = TSNE(perplexity=min(30, len(features) / 3), max_iter=350, angle=0.8, random_state=0)
    centred = features - features.mean(axis=0)
    return tsne.fit_transform(centred / np.abs(centred).max())  # Scaling prevents float32 overflow.
