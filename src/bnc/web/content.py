"""A model's predictions on a data set: the input of the report and of the review page."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from bnc._utils.files import encode_utf8
from bnc.estimation.accuracy import Estimate
from bnc.estimation.gate import Check
from bnc.estimation.metrics import Evaluation, evaluate_predictions
from bnc.estimation.wording import format_percent
from bnc.features import FeatureSet
from bnc.inputs.images import ImageItem
from bnc.inputs.names import is_image
from bnc.model import Model
from bnc.web.paths import Invocation, PathFormatter
from bnc.web.quality import RecallCurve

_DIGIT_KEY_COUNT = 9
_TOP_CLASS_COUNT = 6


@dataclass(frozen=True)
class ReportContent:
    """The data that a page is rendered from. A row is an index into `target`.

    Attributes:
        model: The model to report on.
        target: The embedded data, with any labels of its own.
        estimate: The model's estimated accuracy on `target`.
        unadapted_predictions: Class indices before adaptation, shape `(row_count,)`; None if the
            model is not adapted.
        suggested_rows: The rows to label, most informative first.
        invocation: The command-line arguments that the page quotes.
        check: The figures by class and by group, if they were measured.
        curve: One class's recall against its false alarms, if the labels show it.
    """

    model: Model
    target: FeatureSet
    estimate: Estimate
    unadapted_predictions: np.ndarray | None
    suggested_rows: Sequence[int]
    invocation: Invocation
    check: Check | None = None
    curve: RecallCurve | None = None

    @property
    def is_adapted(self) -> bool:
        """Whether the model has been adapted."""
        return self.unadapted_predictions is not None

    @property
    def method(self) -> str:
        """The name of the method that last adapted or trained the model."""
        return (self.model.adaptation or self.model.training).method

    @cached_property
    def images(self) -> Sequence[ImageItem] | None:
        """The rows' images. Features from `bnc embed` have them while the files exist.

        Returns:
            A path or an image for each row, or None.
        """
        paths = self.target.paths
        has_image_files = not self.target.images and is_image(paths[0]) and Path(paths[0]).exists()
        return paths if has_image_files else self.target.images

    @property
    def row_noun(self) -> str:
        """The page's word for the rows."""
        return "rows" if self.images is None else "images"

    @cached_property
    def output_names(self) -> np.ndarray:
        """The classes, followed by "unknown" if the model detects it.

        Returns:
            Strings, shape `(output_count,)`.
        """
        return self.model.output_labels.astype(str).astype(object)

    @cached_property
    def true_labels(self) -> dict[int, str]:
        """The labels that the model was not trained on, which measure its accuracy.

        Returns:
            Class names by row.
        """
        if (labels := self.target.labels) is None:
            return {}
        labelled_rows = np.flatnonzero(labels.astype(str) != "").tolist()
        trained_rows = self.model.seen_labels.find_rows(self.target, labelled_rows)
        rows = [row for row in labelled_rows if row not in trained_rows]
        return dict(zip(rows, self.model.map_true_labels(labels[rows]).tolist(), strict=True))

    @cached_property
    def _predictions_and_confidence(self) -> tuple[np.ndarray, np.ndarray]:
        return self.model.head.predict_with_confidence(self.target.features)

    @property
    def predictions(self) -> np.ndarray:
        """The predicted output indices, shape `(row_count,)`."""
        return self._predictions_and_confidence[0]

    @property
    def confidence(self) -> np.ndarray:
        """The probability of each prediction, shape `(row_count,)`."""
        return self._predictions_and_confidence[1]

    @cached_property
    def changed_rows(self) -> np.ndarray:
        """The sampled rows whose prediction the adaptation changed.

        Returns:
            Rows in ascending order; none if the model is not adapted.
        """
        if self.unadapted_predictions is None:
            return np.zeros(0, int)
        is_changed = self.unadapted_predictions != self.predictions
        return np.flatnonzero(is_changed[: self.target.sample_count])

    @cached_property
    def misclassified(self) -> dict[int, str]:
        """The entries of `true_labels` that differ from the prediction.

        Returns:
            True class names by row.
        """
        names = self.output_names[self.predictions]
        return {row: label for row, label in self.true_labels.items() if label != names[row]}

    @cached_property
    def evaluation(self) -> Evaluation | None:
        """The metrics of `predictions`.

        Returns:
            The evaluation, or None without true labels.
        """
        return self.evaluate_predictions(self.predictions) if self.true_labels else None

    @cached_property
    def path_formatter(self) -> PathFormatter:
        """The formatter of this page's paths and commands.

        Returns:
            A formatter for the current working directory.
        """
        return PathFormatter(self.invocation, self.target.paths)

    def evaluate_predictions(self, predictions: np.ndarray) -> Evaluation:
        """Score predictions against `true_labels`, which must not be empty.

        Args:
            predictions: Output indices, shape `(row_count,)`.

        Returns:
            The metrics on the labelled rows.
        """
        predicted = self.output_names[predictions[list(self.true_labels)]]
        return evaluate_predictions(np.array(list(self.true_labels.values()), object), predicted)

    def shorten_class(self, name: str, max_length: int) -> str:
        """Abbreviate a class or a true label, so that it stays distinct from the others.

        Args:
            name: An output's name, a true label, or any other text.
            max_length: The maximum number of characters.

        Returns:
            The result of `shorten_names` for it.
        """
        return self._shorten_all(max_length).get(name) or shorten_names([name], max_length)[name]

    @cached_property
    def _shorten_all(self) -> Callable[[int], dict[str, str]]:
        names = {*self.output_names, *self.true_labels.values()}
        return cache(lambda max_length: shorten_names(names, max_length))

    def format_path(self, row: int) -> str:
        """Format a row's path for display.

        Args:
            row: The row.

        Returns:
            A relative path that is valid Unicode.
        """
        return encode_utf8(self.path_formatter.format_row_path(self.target.paths[row])).decode()

    def describe_prediction(self, row: int) -> dict[str, object]:
        """Build the JSON object that `LabelPanel` in panel.js displays.

        Args:
            row: The row.

        Returns:
            Its path, its true label if it is misclassified, and its most probable classes: all
            of them if each can have a digit key.
        """
        features = self.target.features[row : row + 1]
        probabilities = self.model.head.compute_probabilities(features)[0]
        top = np.argsort(-probabilities, kind="stable")
        if len(top) > _DIGIT_KEY_COUNT:
            top = top[:_TOP_CLASS_COUNT]
        return {
            "row": row,
            "path": self.format_path(row),
            "topClasses": [[self.output_names[i], format_percent(probabilities[i])] for i in top],
            "trueLabel": self.misclassified.get(row),
        }


def shorten_names(names: Iterable[str], max_length: int) -> dict[str, str]:
    """Abbreviate names, and keep the part in which each differs from the most similar one.

    Args:
        names: Distinct names.
        max_length: The maximum number of characters.

    Returns:
        The abbreviation of each name, in sorted order.
    """
    ordered, shortened = sorted(names), {}
    for index, name in enumerate(ordered):
        neighbours = ordered[max(index - 1, 0) : index] + ordered[index + 1 : index + 2]
        shared = max((len(os.path.commonprefix([name, x])) for x in neighbours), default=0)  # noqa: RUF071
        text, head = name, max_length // 3
        if len(name) > max_length and shared > max_length - 6:
            start = min(shared - head // 2, len(name) - (max_length - head - 1))
            text = f"{name[:head]}…{name[start:]}"
        shortened[name] = text if len(text) <= max_length else f"{text[: max_length - 1]}…"
    return shortened
