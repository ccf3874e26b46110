"""Results as text for the terminal."""

import json
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bnc.cli import escape_text
from bnc.estimation import wording
from bnc.estimation.wording import append_advice, format_count, format_estimate, format_figure

if TYPE_CHECKING:
    from bnc.estimation.gate import Check
    from bnc.estimation.metrics import Evaluation
    from bnc.model import Adaptation, Model, OperatingPoint

_MAX_LISTED_CLASSES = 6
_MAX_TABLE_CLASSES = 20
_ORIGINS = {
    "images": "{}",
    "names": "class names alone",
    "checkpoint": "an imported checkpoint",
    "predictions": "another classifier's predictions for {}",
    "teacher": "another model, as its student",
}


def format_json(value: object) -> str:
    """Format the output of `--json`."""
    return json.dumps(value, indent=2)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Align rows in columns."""
    cells = [[escape_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def format_adaptation(result: Adaptation) -> str:
    """Format the output of `bnc adapt`."""
    labels = f", with {format_count(result.n_labelled, 'label')}" if result.n_labelled else ""
    rows = [("Adapted", f"with {result.method} on {_format_sample(result)}{labels}")]
    if result.estimate.shift:
        rows.append(("Shift", f"{result.estimate.shift}, from the source"))
    rows.append(("Class mix", _format_class_mix(result.class_mix)))
    rows.append(("Changed", f"{result.changed:.1%} of predictions"))
    if result.agreement is not None:
        rows.append(("Agreement", f"{result.agreement:.1%} with its teacher, on held-out images"))
    rows.append(("Accuracy", format_estimate(result.estimate)))
    return append_advice(format_table(rows), result.estimate)


def format_check(result: Check) -> str:
    """Format the output of `bnc check`."""
    gate, earlier = result.gate, result.earlier_class_mix
    rows = [("Checked", _format_sample(result)), ("Class mix", _format_class_mix(result.class_mix))]
    if earlier:
        distance = sum(abs(x - earlier.get(name, 0)) for name, x in result.class_mix.items()) / 2
        rows.append(("Mix moved", f"by {distance:.0%} of predictions since the model was made"))
    shifts = [
        (result.estimate.shift, "the source"),
        (earlier and result.shift, "what it was adapted to"),
    ]
    if text := "; ".join(f"{level}, from {reference}" for level, reference in shifts if level):
        rows.append(("Shift", text))
    if result.n_learnt:
        rows.append(
            (
                "Left out",
                f"{format_count(result.n_learnt, 'label')} of images that it has learnt from",
            )
        )
    if result.n_selected:
        rows.append(
            (
                "Not random",
                f"{format_count(result.n_selected, 'label')}, counted for their own images only",
            )
        )
    rows.append(("Accuracy", format_estimate(result.estimate)))
    if (difference := result.accuracy_difference_interval) and result.n_labelled:
        rows.append(
            ("Difference", f"{wording.format_difference(difference)}, against the baseline")
        )
    if gate:
        verdict = "passed: every requirement is shown to hold" if gate.passed else "failed"
        rows.append(("Gate", verdict))
    if gate and gate.min_confidence:
        command = f"`bnc predict --min-confidence {gate.min_confidence:g}`"
        rows.append(
            (
                "Accept",
                f"the most confident {wording.format_percent(gate.accepted_share)}, with {command}",
            )
        )
    sentences = [*wording.list_caveats(result), *(gate.failure_reasons if gate else ())]
    lines = [
        textwrap.fill(escape_text(x), 100, subsequent_indent="  ", break_on_hyphens=False)
        for x in sentences
    ]
    summary = "\n".join([format_table(rows), *lines])
    parts = [summary if gate else append_advice(summary, result.estimate, "`bnc suggest --random`")]
    if result.n_labelled:
        parts.append(_format_classes(result))
    if result.groups:
        parts.append(_format_groups(result.groups))
    return "\n\n".join(parts)


def format_calibration(point: OperatingPoint) -> str:
    """Format the output of `bnc calibrate`."""
    rows = [
        ("Calibrated", f"{wording.format_objective(point.criterion, point.label, point.value)}"),
        ("Labels", f"{len(point.labels):,}, which can no longer measure the model"),
        ("Predicted", f'{point.class_mix[point.label]:.1%} of this data is now "{point.label}"'),
    ]
    promise = (
        "That holds with 95% confidence on images like these, if the labels are a random sample."
    )
    if point.criterion == "miss_cost":
        promise = "That minimizes the expected cost, and guarantees no recall."
    advice = (
        "To measure the result, label a new sample from `bnc suggest --random` for `bnc check`."
    )
    return f"{format_table(rows)}\n{promise}\n{advice}"


def format_evaluation(result: Evaluation) -> str:
    """Format the output of `bnc evaluate`."""
    low, high = result.interval
    accuracy = f"{result.accuracy:.1%} of {result.n:,} (95% interval {low:.1%} to {high:.1%})"
    overall = [("Accuracy", accuracy), ("Balanced accuracy", f"{result.balanced_accuracy:.1%}")]
    if not result.is_held_out:
        overall.append(
            ("Not held out", "the model has learnt from all of these, so expect less on new images")
        )
    elif result.n_learnt:
        overall.append(
            (
                "Left out",
                f"{format_count(result.n_learnt, 'label')} of images that it has learnt from",
            )
        )
    classes = [
        (name, f"{x.accuracy:.1%}", "" if x.precision is None else f"{x.precision:.1%}", x.n)
        for name, x in result.per_class.items()
    ]
    parts = [format_table(overall), format_table([("class", "recall", "precision", "n"), *classes])]
    if confusions := [(pair.true, pair.predicted, pair.n) for pair in result.confusions]:
        parts.append(format_table([("true class", "mistaken for", "n"), *confusions]))
    return "\n\n".join(parts)


def format_model(model: Model) -> str:
    """Format the output of `bnc info`."""
    backbone, training, adaptation = model.backbone, model.training, model.adaptation
    trained = f"for {training.method}, with seed {training.seed}"
    if training.date:
        origin = _ORIGINS[model.origin.name].format(format_count(training.row_count, "example"))
        trained += f", on {training.date}, from {origin}"
    adapted, verdict = f"with {adaptation.method}" if adaptation else "no", []
    if adaptation and (summary := adaptation.summary):
        adapted += f", on {adaptation.date}, to {format_count(summary.n, 'example')}"
        suffix = ", before calibrating" if model.operating_point else ""
        trusted = "trusted" if summary.estimate.trusted else "not trusted"
        verdict = [("Verdict", f"{trusted}: {format_estimate(summary.estimate)}{suffix}")]
    if point := model.operating_point:
        verdict.append(
            ("Calibrated", wording.format_objective(point.criterion, point.label, point.value))
        )
    labels, preprocessing = model.output_labels, backbone and backbone.preprocessing
    rows = [
        ("Backbone", f"{backbone.name} at {backbone.revision[:12]}" if backbone else "none"),
        *([("Architecture", backbone.architecture)] if backbone and backbone.architecture else []),
        *([("Preprocessing", preprocessing.describe())] if preprocessing else []),
        ("Features", model.head.feature_count),
        ("Trained", trained),
        ("Adapted", adapted),
        ("Labels", f"{len(model.history):,}"),
        *verdict,
        ("Classes", f"{len(labels)}: {', '.join(map(str, labels))}"),
    ]
    return format_table(rows)


def _format_classes(result: Check) -> str:
    """List every class or, of many, those with the most misses."""
    classes = list(result.per_class.items())
    if omitted_count := max(len(classes) - _MAX_TABLE_CLASSES, 0):
        classes = sorted(classes, key=lambda x: x[1].n_found - x[1].n)[:_MAX_TABLE_CLASSES]
    rows = [
        (
            name,
            f"{x.n_found:,} of {x.n:,}",
            format_figure(x.recall, x.recall_interval),
            format_figure(x.precision, x.precision_interval),
            format_figure(x.prevalence, x.prevalence_interval),
        )
        for name, x in classes
    ]
    table = format_table([("class", "found", "recall", "precision", "prevalence"), *rows])
    return (
        f"{table}\n--json has {omitted_count:,} more, with fewer misses."
        if omitted_count
        else table
    )


def _format_groups(groups: dict[str, Check]) -> str:
    first = next(iter(groups.values()))
    header = ["group", "n", "shift", "accuracy"]
    header += ["difference"] * bool(first.accuracy_difference_interval) + ["gate"] * bool(
        first.gate
    )
    rows = [header]
    for name, group in groups.items():
        rows.append([name, f"{group.n:,}", group.shift or "", format_estimate(group.estimate)])
        if group.accuracy_difference_interval:
            rows[-1].append(wording.format_difference(group.accuracy_difference_interval))
        if group.gate:
            rows[-1].append("passed" if group.gate.passed else "failed")
    return format_table(rows)


def _format_sample(result: Adaptation | Check) -> str:
    total = format_count(result.n, "example")
    return f"a sample of {result.n_sampled:,} of {total}" if result.n_sampled < result.n else total


def _format_class_mix(class_mix: dict[str, float]) -> str:
    present = [f"{name} ({fraction:.0%})" for name, fraction in class_mix.items() if fraction]
    ellipsis = ", ..." if len(present) > _MAX_LISTED_CLASSES else ""
    listed = ", ".join(present[:_MAX_LISTED_CLASSES])
    return f"{len(present)} of {len(class_mix)} classes: {listed}{ellipsis}; a count of predictions"
