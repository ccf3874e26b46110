"""Apply label records to a model's earlier labels: additions, corrections and withdrawals."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bnc._utils.logging import logger
from bnc.errors import BncError
from bnc.features import FeatureSet
from bnc.history import UNKNOWN_INDEX, LabelHistory, deduplicate_rows
from bnc.inputs.label_records import LabelRecord
from bnc.inputs.names import format_truncated_list
from bnc.model import UNKNOWN_LABEL, Model


def revise_labels(
    model: Model,
    target: FeatureSet,
    records: Mapping[int, LabelRecord],
    orphans: Sequence[LabelRecord] = (),
) -> tuple[Model, dict[int, int]]:
    """Refuse stale records, remove withdrawn labels, and log what changed.

    Args:
        model: The model, which has a class for every label of `records`.
        target: The rows.
        records: Labels and withdrawals, by row of `target`.
        orphans: Records whose images are not in `target`.

    Returns:
        The model without the withdrawn labels and the classes that no label supports any more,
        and the class index to adapt it with, by row.

    Raises:
        BncError: If a change needs labelled images that are gone.
    """
    history, names = model.history, list_entry_labels(model)
    entries = history.find_rows(target, records)
    by_digest = {digest: entry for entry, digest in enumerate(history.fingerprints[:, 1].tolist())}
    orphan_entries = {
        by_digest[x.fingerprint.digest]: x
        for x in orphans
        if x.fingerprint and x.fingerprint.digest in by_digest
    }
    gone = {entry: x for entry, x in orphan_entries.items() if entry not in entries.values()}

    labels, stale = {}, []
    withdrawn: set[int] = set()
    changes = [(row, entries.get(row), record) for row, record in records.items()]
    for row, entry, record in [*changes, *((None, *pair) for pair in gone.items())]:
        if entry is not None and not record.can_replace(names[entry]):
            stale.append(f"{record.path} is {names[entry]}")
        elif record.label is None:
            withdrawn.update([] if entry is None else [entry])
        elif row is not None:
            labels[row] = record.label
        elif entry is not None and _is_corrected(model, entry, record):
            raise BncError(
                f"cannot correct the label of {record.path}: the image is gone or has changed; "
                "restore it, or clear its label to withdraw it"
            )
    if stale:
        logger.warning(
            "refused %d stale labels, which have since been changed; in the model, %s. "
            "To apply one nonetheless, clear its bnc_history",
            len(stale),
            format_truncated_list(stale),
        )
    indices = model.find_class_indices(list(labels.values())).tolist()
    class_indices = dict(zip(labels, indices, strict=True))
    relabelled = {entries[row]: index for row, index in class_indices.items() if row in entries}
    withdrawn -= relabelled.keys()
    corrected = {entry for entry, k in relabelled.items() if k != history.class_indices[entry]}
    new_count = len(deduplicate_rows(target, class_indices.keys() - entries.keys()))
    _log_changes(new_count, len(corrected), len(withdrawn), len(relabelled) - len(corrected))

    if missing := set(range(len(history))) - set(entries.values()) - withdrawn:
        paths = {entry: record.path for entry, record in gone.items()}
        _check_retrainable(
            model, missing, paths, is_withdrawal=bool(withdrawn), warn=bool(corrected)
        )
    if withdrawn:  # The remaining labels are given again, which rebuilds the history's classifier.
        kept = {row: x for row, x in entries.items() if x not in withdrawn and x not in relabelled}
        earlier = {row: int(history.class_indices[kept[row]]) for row in sorted(kept)}
        class_indices = earlier | class_indices
    unchanged = np.delete(history.class_indices, [*withdrawn, *corrected]).tolist()
    if withdrawn and not len(history := history.remove_entries(withdrawn)):
        history = LabelHistory(withdrawn=history.withdrawn)
    # The output file may hold a withdrawn label that this model never had.
    blank = (x for x in (*records.values(), *orphans) if x.label is None)
    digests = {x.fingerprint.digest for x in blank if x.fingerprint}
    history = replace(history, withdrawn=history.withdrawn | digests)
    return _drop_unused_classes(replace(model, history=history), class_indices, unchanged)


def find_learnt_labels(model: Model, target: FeatureSet) -> dict[int, str]:
    """Look up the labels that a model has learnt for some rows.

    Args:
        model: The model.
        target: The rows.

    Returns:
        Class names by row.
    """
    names = list_entry_labels(model)
    return {row: names[entry] for row, entry in model.history.find_rows(target).items()}


def list_entry_labels(model: Model) -> list[str]:
    """Name the labels that a model has learnt.

    Args:
        model: The model.

    Returns:
        The class name of each entry of its history.
    """
    names = [*map(str, model.classes.tolist()), UNKNOWN_LABEL]  # `UNKNOWN_INDEX` selects the last.
    return [names[index] for index in model.history.class_indices]


def _is_corrected(model: Model, entry: int, record: LabelRecord) -> bool:
    return model.find_class_indices([str(record.label)])[0] != model.history.class_indices[entry]


def _log_changes(new: int, corrected: int, withdrawn: int, unchanged: int) -> None:
    counts = {"new": new, "corrected": corrected, "withdrawn": withdrawn, "unchanged": unchanged}
    if new or corrected or withdrawn:
        logger.info("Labels: %s", ", ".join(f"{n:,} {name}" for name, n in counts.items() if n))
    elif unchanged:
        logger.warning(
            "no label is new: the model has already learnt all %d of them "
            "(a blank label withdraws one only if the column bnc_history names it)",
            unchanged,
        )


def _check_retrainable(
    model: Model, missing: set[int], paths: Mapping[int, str], *, is_withdrawal: bool, warn: bool
) -> None:
    """A label's effect leaves the model only if the other labels can be learnt again."""
    names = list_entry_labels(model)
    counts = Counter(names[entry] for entry in sorted(missing - paths.keys()))
    listed = [paths[entry] for entry in sorted(missing & paths.keys())]
    listed += [f"{count} labelled {name}" for name, count in counts.most_common()]
    images = (
        f"{len(missing)} other labelled images that are in neither DATA nor --labels: "
        f"{format_truncated_list(listed)}"
    )
    if is_withdrawal:
        raise BncError(
            f"cannot withdraw a label without {images}; add them, or correct the label instead"
        )
    if warn:
        logger.warning("some effect of the replaced labels remains, without %s", images)


def _drop_unused_classes(
    model: Model, class_indices: dict[int, int], unchanged: Collection[int]
) -> tuple[Model, dict[int, int]]:
    """Drop the classes that labels added, and that no label has any more."""
    class_count, used = len(model.classes), {*class_indices.values(), *unchanged}
    kept = np.array([k for k in range(class_count) if k < model.source.class_count or k in used])
    if len(kept) == class_count:
        return model, class_indices
    dropped = format_truncated_list(np.delete(model.classes, kept).tolist())
    logger.info("Removed the classes that no label has any more: %s", dropped)
    outputs = np.append(kept, class_count)
    model = replace(
        model,
        classes=model.classes[kept],
        head=model.head.select_outputs(outputs[outputs < model.head.output_count]),
        adaptation=None,
        history=model.history.select_classes(kept, class_count),
    )
    renumbered = {int(old): new for new, old in enumerate(kept)} | {UNKNOWN_INDEX: UNKNOWN_INDEX}
    return model, {row: renumbered[index] for row, index in class_indices.items()}
