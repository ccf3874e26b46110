"""Change a model's classes: to those of a list, or by labels that name new ones."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from bnc._utils.logging import logger
from bnc.errors import BncError
from bnc.inputs import ClassDescription, Label
from bnc.inputs.classes import filter_described
from bnc.inputs.names import format_truncated_list, match_classes, normalize_label, quote_value
from bnc.methods import DEFAULT_METHOD
from bnc.model import UNKNOWN_LABEL, Model, check_class_count
from bnc.origins import NameOrigin
from bnc.pipeline.zero_shot import import_names


def replace_classes(model: Model, classes: Mapping[str, ClassDescription]) -> tuple[Model, int]:
    """Give a model exactly the classes of a list.

    Args:
        model: The model.
        classes: The classes to keep or add, by name.

    Returns:
        The model, and the number of its last classes that are new and have yet to be learnt.

    Raises:
        BncError: If the list keeps fewer than two classes, or adds names to numeric classes.
    """
    check_class_count(len(classes))
    if isinstance(model.origin, NameOrigin) and model.backbone and not model.history.statistics:
        merged = {
            name: description if any(description) else model.descriptions.get(name, description)
            for name, description in classes.items()
        }
        rebuilt = import_names(merged, model.backbone, model.training.seed)
        return replace(rebuilt, head=model.copy_unknown_output(rebuilt.head)), 0
    indices = match_synonyms(list(classes), model.classes)
    names = {index: name for name, index in zip(classes, indices, strict=True) if index >= 0}
    new = [name for name, index in zip(classes, indices, strict=True) if index < 0]
    is_text = model.classes.dtype.kind in "UO"
    if not names:
        raise BncError(
            "the list names none of the model's classes, "
            f"{format_truncated_list(model.classes.tolist())}: "
            "to start from names alone, use `bnc train --classes`"
        )
    if new and not is_text:
        raise BncError(
            f"{format_truncated_list(new)} cannot join classes that are numbers or booleans"
        )
    kept = np.array(sorted(names))
    if new or len(kept) < len(model.classes):
        added = f", and added {format_truncated_list(new)}" if new else ""
        logger.info("Kept %d of the model's %d classes%s", len(kept), len(model.classes), added)
    earlier = {
        names[index]: model.descriptions.get(str(model.classes[index]), ClassDescription())
        for index in kept
    }
    if len(kept) < len(model.classes):
        model = _select_classes(model, kept)
    model = replace(model, descriptions=filter_described(earlier) | filter_described(classes))
    if not is_text:
        return model, 0
    head = model.head.insert_outputs(range(len(kept), len(classes)))
    return replace(model, classes=np.array([*earlier, *new]), head=head), len(new)


def add_label_classes(model: Model, labels: Iterable[Label], *, interactive: bool = False) -> Model:
    """Add a class, which is not yet predicted, for each new name among some labels.

    Args:
        model: The model.
        labels: The labels. "unknown" adds no class.
        interactive: Whether a person entered the labels one at a time. If not, labels that are
            all of new classes probably come from the wrong column.

    Returns:
        The extended model.

    Raises:
        BncError: If the labels seem to come from the wrong column, or are of another type.
    """
    labels = list(labels)
    unknown_names = {UNKNOWN_LABEL, *map(str, model.typed_labels[len(model.classes) :])}
    unmatched = {
        normalize_label(label): label
        for label, index in zip(labels, model.find_class_indices(labels), strict=True)
        if index < 0
    }
    new = [label for key, label in unmatched.items() if key not in unknown_names]
    if not new:
        return model
    check_class_count(len(model.classes) + len(new))
    if len(new) > 1 and not interactive:
        try:
            model.check_labels(labels)
        except BncError as error:
            raise BncError(f"{error}, or to add them, also label one of a known class") from None
    logger.warning(
        "the labels add classes that the model lacked: %s", format_truncated_list(map(str, new))
    )
    classes = np.array([*model.classes.tolist(), *(_cast_label(x, model.classes) for x in new)])
    head = model.head.insert_outputs(range(len(model.classes), len(classes)))
    return replace(model, classes=classes, head=head)


def match_synonyms(names: list[str], classes: np.ndarray) -> np.ndarray:
    """Match names to classes, so that `laptop` finds ImageNet's `laptop, notebook`.

    Args:
        names: The names to look up.
        classes: Class names, each of which may list synonyms separated by commas.

    Returns:
        The index of each name's class, or -1.

    Raises:
        BncError: If a name matches several classes, or several names match one.
    """
    indices = match_classes(names, classes)
    synonyms = [list(map(normalize_label, str(name).split(","))) for name in classes.tolist()]
    for row in np.flatnonzero(indices < 0):
        key = normalize_label(names[row])
        matches = [i for i, words in enumerate(synonyms) if key == words[0].partition(" (")[0]]
        matches = matches or [i for i, words in enumerate(synonyms) if key in words]
        if len(matches) > 1:
            raise BncError(
                f"{quote_value(names[row])} could be any of "
                f"{format_truncated_list(classes[matches].tolist())}: write one of those in full"
            )
        indices[row] = matches[0] if matches else -1
    counts = Counter(indices[indices >= 0].tolist())
    if duplicates := [name for name, i in zip(names, indices, strict=True) if counts[i] > 1]:
        raise BncError(
            f"some names mean the same class of the model: {format_truncated_list(duplicates)}"
        )
    return indices


def _select_classes(model: Model, indices: np.ndarray) -> Model:
    """Drop classes. Only `auto`'s state allows that, so the result is a model for `auto`."""
    source, origin = model.source.select_classes(indices), model.origin.select_classes(indices)
    if (origin.initial or source).class_count < 2:
        raise BncError("the list must keep two or more of the classes that the model was made with")
    outputs, adaptation = np.append(indices, len(model.classes)), model.adaptation
    if adaptation and adaptation.statistics:
        adaptation = replace(adaptation, statistics=adaptation.statistics.select_classes(outputs))
    return replace(
        model,
        classes=model.classes[indices],
        head=model.head.select_outputs(outputs[outputs < model.head.output_count]),
        source=source,
        training=replace(model.training, method=DEFAULT_METHOD, weights=None),
        origin=origin,
        adaptation=adaptation,
        history=model.history.select_classes(indices, len(model.classes)),
    )


def _cast_label(label: Label, classes: np.ndarray) -> Label:
    """Convert a new class to the type of the others."""
    if classes.dtype.kind in "UO":
        return str(label)
    try:
        number = int(float(label))
        if classes.dtype.kind != "b" and match_classes([label], np.array([number])) == 0:
            return number
    except ValueError, OverflowError:
        pass
    raise BncError(
        f"the label {format_truncated_list([str(label)])} cannot join the classes "
        f"{format_truncated_list(classes.tolist())}, which are of another type: correct it"
    )
