"""Make a model of an existing classifier: a linear layer, a checkpoint or its predictions."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bnc._utils.logging import logger
from bnc.backbones import Backbone, RuntimeConfig
from bnc.backbones.checkpoint import Checkpoint
from bnc.errors import BncError
from bnc.features.embedding import load_features
from bnc.inputs import ClassDescription, Dataset, Label
from bnc.inputs.classes import ClassList, filter_described
from bnc.inputs.names import format_truncated_list
from bnc.inputs.predictions import Predictions
from bnc.model import Model, TrainingRecord, check_class_count
from bnc.origins import CheckpointOrigin, PredictionOrigin
from bnc.pipeline.adaptation import DEFAULT_HYPERPARAMETERS, Hyperparameters
from bnc.pipeline.classes import match_synonyms, replace_classes
from bnc.pipeline.students import query_teacher, sample_teaching_rows, train_new_student
from bnc.statistics import DomainStatistics

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator
    from torch import nn

type LinearClassifier = nn.Linear | BaseEstimator | tuple[ArrayLike, ArrayLike | None]
type _Classes = Mapping[str, ClassDescription]


def import_linear(
    linear: LinearClassifier,
    classes: Sequence[Label] | None,
    backbone: Backbone | None,
    training: TrainingRecord,
) -> Model:
    """Wrap a linear classifier.

    Args:
        linear: The classifier, which is copied.
        classes: The label of each output. By default its `classes_`, or numbers from 0.
        backbone: The backbone that feeds it, if any.
        training: The seed and `use_names`.

    Returns:
        A model that predicts exactly as `linear` does.

    Raises:
        BncError: If `linear` is not a finite linear classifier, or `classes` does not fit it.
    """
    weight, bias = _extract_parameters(linear)
    check_class_count(len(weight))
    if len(weight) == 1:  # A binary classifier's one logit is that of its second class.
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    if isinstance(classes, str | Mapping | Set):
        raise BncError("classes must be a list, in the order of the classifier's outputs")
    labels = list(getattr(linear, "classes_", range(len(weight))) if classes is None else classes)
    if not len(labels) == len(set(labels)) == len(weight):
        raise BncError(
            f"the classifier has {len(weight)} outputs, but {len(labels)} class names were given, "
            f"{len(set(labels))} of them distinct"
        )
    if backbone and backbone.view_widths[:1] == weight.shape[1:]:
        backbone = backbone.drop_views()
    source = DomainStatistics(np.ascontiguousarray(weight.T), bias)
    return Model(
        classes=np.array(labels),
        backbone=backbone,
        head=source.build_head(),
        source=source,
        training=training,
    )


def import_checkpoint(
    checkpoint: Checkpoint, classes: _Classes | None, training: TrainingRecord
) -> Model:
    """Wrap a whole network.

    Args:
        checkpoint: The network, split before its last layer.
        classes: A selection of the checkpoint's own class names, or a name for each output.
        training: The seed and `use_names`.

    Returns:
        A model that predicts as the network does.

    Raises:
        BncError: If `classes` is neither of those.
    """
    layer, names = checkpoint.layer, checkpoint.classes
    output_count = max(len(layer.bias), 2)
    if classes and not (names and _is_selection(classes, names)):
        if len(classes) != output_count:
            raise BncError(
                f"{checkpoint.backbone.name} has {output_count} outputs, but the list has "
                f"{len(classes)} classes: name every output, in order"
            )
        names = list(classes)
    elif not names:
        logger.warning("%s does not name its classes: give --classes", checkpoint.backbone.name)
    model = import_linear((layer.weight.T, layer.bias), names, checkpoint.backbone, training)
    texts = map(checkpoint.descriptions.get, checkpoint.classes or ())
    descriptions = {
        x: ClassDescription(text) for x, text in zip(names or (), texts, strict=False) if text
    }
    model = replace(model, origin=CheckpointOrigin(model.source), descriptions=descriptions)
    return replace_classes(model, classes)[0] if classes else model


def import_predictions(
    table: Predictions,
    classes: ClassList | None,
    backbone: Backbone,
    training: TrainingRecord,
    runtime: RuntimeConfig,
    *,
    is_mixed: bool = False,
    config: Hyperparameters = DEFAULT_HYPERPARAMETERS,
) -> Model:
    """Distil a table of predictions, as corrected by the teacher, into a new classifier.

    Args:
        table: Another classifier's predictions for the target's images.
        classes: All the classes. By default, those that the table names.
        backbone: The backbone of the result.
        training: The seed and `use_names`.
        runtime: The backbone's precision and device.
        is_mixed: Whether the images are known to hold all the classes in similar numbers.
        config: The hyperparameters.

    Returns:
        The student.

    Raises:
        BncError: If there is only one class, or `classes` names none of the table's.
    """
    names = list(classes or table.classes)
    if len(names) < 2:
        raise BncError(
            f"every prediction is {format_truncated_list(names)}: "
            "list all the classes with --classes"
        )
    check_class_count(len(names))
    rows = sample_teaching_rows(len(table.images), len(names), training.seed)
    probabilities = _align_predictions(table, rows, classes)
    paths = [table.images[row] for row in rows]
    sample = load_features(Dataset(paths, images=paths), backbone, runtime)
    probabilities, classes = probabilities[sample.indices], classes or ClassList()
    described = {name: classes.get(name, ClassDescription()) for name in names}
    prior = np.full(len(names), 1 / len(names)) if is_mixed else None
    teacher = query_teacher(
        described, sample.images or (), probabilities, training, prior, runtime, config.teacher
    )
    student = train_new_student(backbone, described, sample.features, teacher, training.seed)
    changed = np.mean(student.predictions != probabilities.argmax(axis=1))
    logger.info("The model changes %.1f%% of the table's predictions", 100 * changed)
    source, uncertainty = student.build_source(teacher)
    return Model(
        classes=np.array(names),
        backbone=backbone,
        head=source.build_head(),
        source=source,
        training=replace(training, row_count=len(probabilities)),
        origin=PredictionOrigin(uncertainty=uncertainty),
        descriptions=filter_described(classes),
    )


def _extract_parameters(linear: LinearClassifier) -> tuple[np.ndarray, np.ndarray]:
    """Return copies of the weight, with a row for each class, and of the bias."""
    if isinstance(linear, tuple):
        weight, bias = linear
    elif hasattr(linear, "support_vectors_") and len(linear.classes_) > 2:
        raise BncError("an SVC has weights for pairs of classes, not for each: use a LinearSVC")
    elif hasattr(linear, "coef_"):
        weight, bias = np.atleast_2d(_copy_array(linear.coef_)), linear.intercept_
    elif hasattr(linear, "weight"):
        weight, bias = linear.weight, linear.bias
    else:
        raise BncError(
            "expected an nn.Linear, a fitted scikit-learn linear model or (weight, bias), "
            f"not {type(linear).__name__}"
        )
    weight, bias = _copy_array(weight), _copy_array(0 if bias is None else bias)
    if weight.ndim != 2 or bias.size not in (1, len(weight)):
        raise BncError(
            "expected a weight with a row for each class, and a bias for each row, "
            f"not shapes {weight.shape} and {bias.shape}"
        )
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        raise BncError("the classifier's weight or bias holds NaN or infinity")
    return weight, np.full(len(weight), bias.ravel())


def _copy_array(values: object) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu().float().numpy()
    return np.array(values.toarray() if hasattr(values, "toarray") else values, np.float32)


def _is_selection(classes: _Classes, names: list[str]) -> bool:
    """A list as long as `names` renames the outputs, unless it holds the same names."""
    indices = match_synonyms(list(classes), np.array(names))
    if len(classes) != len(names) or (indices >= 0).all():
        return bool((indices >= 0).any())
    if moved := [name for index, name in enumerate(classes) if indices[index] not in (index, -1)]:
        raise BncError(
            "the list renames the checkpoint's classes in order, but has "
            f"{format_truncated_list(moved)} at another index: "
            f"the checkpoint's are {format_truncated_list(names)}"
        )
    return False


def _align_predictions(
    table: Predictions, rows: np.ndarray, classes: ClassList | None
) -> np.ndarray:
    """Return the probabilities of the listed classes, matched by name or else by index."""
    probabilities = table.compute_probabilities(rows)
    if not classes:
        return probabilities
    columns = match_synonyms(list(classes), np.array(table.classes))
    indices = [re.sub(r"(?i)^(label|class)[_ ]?|\.0$", "", name) for name in table.classes]
    start = 0 if "0" in indices else classes.first_index
    numbers = [str(start + index) for index in range(len(classes))]
    if (columns < 0).all() and set(indices) <= set(numbers):
        columns = match_synonyms(numbers, np.array(indices))
    if (columns < 0).all():
        raise BncError(
            f"the list names none of the table's classes, {format_truncated_list(table.classes)}"
        )
    if dropped := [name for column, name in enumerate(table.classes) if column not in columns]:
        logger.info("Left out classes that the list lacks: %s", format_truncated_list(dropped))
    probabilities = np.where(columns >= 0, probabilities[:, columns], 0) + np.float32(1e-9)
    return probabilities / probabilities.sum(axis=1, keepdims=True)
