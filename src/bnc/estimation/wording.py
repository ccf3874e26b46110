"""Format a model's accuracy, its range and the advice, for the command and both pages.

The text is read by people with no background in statistics, so it avoids technical terms.
"""

import textwrap
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from bnc.estimation.accuracy import Estimate
    from bnc.estimation.gate import Check

type Status = Literal["success", "warning", "danger"]

_WIDE_INTERVAL = 0.25
_MAX_POINT_INTERVAL = 0.3
"""The point estimate of a wider interval is not shown."""
_LOW_RECALL = 0.5


@dataclass(frozen=True)
class Verdict:
    """Whether a model can be used, in words.

    Attributes:
        status: The CSS class that colours it.
        headline: The result, in one line.
        detail: The range, and what it is based on.
        advice: The next step, or "" if none is needed.
    """

    status: Status
    headline: str
    detail: str
    advice: str = ""


def summarize_estimate(estimate: Estimate, noun: str = "images") -> Verdict:
    """Say whether a model can be used, from its accuracy alone.

    Args:
        estimate: The accuracy, with or without labels.
        noun: The plural word for the rows.

    Returns:
        The verdict.
    """
    from bnc.estimation.accuracy import MIN_TRUSTED_ACCURACY

    labels = format_count(estimate.n_labelled, "label")
    basis = "That is an estimate, made "
    basis += f"with {labels}." if estimate.n_labelled else "without labels."
    if estimate.is_measured:
        basis = f"That is measured on {labels} that it has not learnt from."
    low, high = format_percent(estimate.low), format_percent(estimate.high)
    detail = f"Its accuracy is likely to lie between {low} and {high}. {basis}"
    advice = format_advice(estimate)
    if not estimate.trusted:
        is_unusable = estimate.out_of_scope or estimate.high < MIN_TRUSTED_ACCURACY
        headline = "Check this model before you rely on it"
        headline = f"Do not use this model on these {noun}" if is_unusable else headline
        return Verdict("danger", headline, detail, advice)
    share = _format_approximate(estimate.accuracy)
    share = share if has_point_estimate(estimate.low, estimate.high) else f"at least {low}"
    verb = "gets" if estimate.is_measured else "probably gets"
    status: Status = "success" if estimate.accuracy >= 0.85 and estimate.low >= 0.75 else "warning"
    return Verdict(status, f"The model {verb} {share} of these {noun} right", detail, advice)


def summarize_check(check: Check, noun: str = "images") -> Verdict:
    """Say whether a model can be used, from everything that a check found.

    Args:
        check: The result of a check.
        noun: The plural word for the rows.

    Returns:
        The verdict of `summarize_estimate`, qualified by `list_caveats` and by any gate.
    """
    verdict = summarize_estimate(check.estimate, noun)
    if caveats := list_caveats(check):
        status: Status = "warning" if verdict.status == "success" else verdict.status
        verdict = replace(verdict, status=status, detail=" ".join([verdict.detail, *caveats]))
    if not check.gate:
        return verdict
    if check.gate.passed:
        return Verdict("success", "The model meets every requirement", verdict.detail)
    advice = " ".join(check.gate.failure_reasons)
    return Verdict(
        "danger", "The model is not shown to meet its requirements", verdict.detail, advice
    )


def list_caveats(check: Check) -> list[str]:
    """List what the accuracy alone would hide.

    Args:
        check: The result of a check.

    Returns:
        Sentences on a class that is mostly missed, and on a constant answer that does as well.
    """
    caveats = []
    missed = {
        name: figures
        for name, figures in check.per_class.items()
        if figures.recall is not None and figures.recall < _LOW_RECALL and figures.n >= 5
    }
    if missed:
        name = min(missed, key=lambda name: missed[name].recall or 0)
        found, total = missed[name].n_found, missed[name].n
        caveats.append(f'It finds only {found:,} of the {total:,} labelled "{name}".')
    if check.majority_accuracy is not None and not check.beats_majority:
        caveats.append(
            f'Always answering "{check.majority_class}" scores '
            f"{format_percent(check.majority_accuracy)}, and the model is not shown to do better."
        )
    return caveats


def format_percent(fraction: float) -> str:
    """Format a fraction as a whole percentage, without rounding to 0% or 100%.

    Args:
        fraction: A value in [0, 1].

    Returns:
        Text such as "84%", "<1%" or ">99%".
    """
    if 1e-9 < fraction <= 0.005:
        return "<1%"
    return ">99%" if 0.995 <= fraction < 1 - 1e-9 else f"{fraction:.0%}"


def format_range(low: float, high: float) -> str:
    """Format the bounds of an interval.

    Args:
        low: The lower bound, in [0, 1].
        high: The upper bound, in [0, 1].

    Returns:
        Text such as "84% to 95%".
    """
    return f"{format_percent(low)} to {format_percent(high)}"


def format_figure(value: float | None, interval: tuple[float, float] | None) -> str:
    """Format a proportion for a table.

    Args:
        value: The point estimate, if any.
        interval: Its bounds, or None if no label tells.

    Returns:
        Text such as "90% (84% to 95%)", only the range if it is wide, or "no label".
    """
    if interval is None:
        return "no label"
    if value is None or not has_point_estimate(*interval):
        return format_range(*interval)
    return f"{format_percent(value)} ({format_range(*interval)})"


def format_difference(interval: tuple[float, float]) -> str:
    """Format the interval of a difference between two accuracies.

    Args:
        interval: Its bounds, in [-1, 1].

    Returns:
        Text such as "likely -1.5 to +4.0 points".
    """
    return f"likely {100 * interval[0]:+.1f} to {100 * interval[1]:+.1f} points"


def format_objective(criterion: str, label: str, value: float) -> str:
    """Say what an operating point was set for.

    Args:
        criterion: "min_recall", "min_precision" or "miss_cost".
        label: The class.
        value: The required fraction, or the cost.

    Returns:
        Text such as 'for a recall of at least 90% on "defective"'.
    """
    if criterion == "miss_cost":
        return f'for a missed "{label}" that costs as much as {value:g} false alarms'
    return f'for a {criterion.removeprefix("min_")} of at least {100 * value:g}% on "{label}"'


def has_point_estimate(low: float, high: float) -> bool:
    """Check whether an interval is narrow enough for a figure inside it to mean anything.

    Args:
        low: The lower bound, in [0, 1].
        high: The upper bound, in [0, 1].

    Returns:
        Whether to show the point estimate.
    """
    return high - low <= _MAX_POINT_INTERVAL


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun.

    Args:
        count: The number of items.
        noun: A singular noun whose plural adds "s".

    Returns:
        Text such as "1 label" or "1,200 labels".
    """
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_estimate(estimate: Estimate) -> str:
    """Format an estimate as one line.

    Args:
        estimate: The estimated accuracy.

    Returns:
        Text such as "about 90%, likely 84% to 95% (from 7 labels)". A wide range stands alone.
    """
    labels = format_count(estimate.n_labelled, "label")
    basis = f"from {labels}" if estimate.n_labelled else "an estimate"
    text = f"likely {format_range(estimate.low, estimate.high)} ({basis})"
    if has_point_estimate(estimate.low, estimate.high):
        return f"{_format_approximate(estimate.accuracy)}, {text}"
    return text


def format_advice(estimate: Estimate) -> str:
    """Explain an estimate and recommend the next step.

    Args:
        estimate: The estimated accuracy.

    Returns:
        One or two sentences, or "" if the estimate is trusted and its interval is narrow.
    """
    from bnc.estimation.accuracy import MIN_TRUSTED_ACCURACY, NARROW_INTERVAL_WIDTH

    width = estimate.high - estimate.low
    labels = format_count(estimate.labels_wanted, "more label" if estimate.n_labelled else "label")
    if estimate.trusted:
        return f"About {labels} would narrow the range." if width > _WIDE_INTERVAL else ""
    if estimate.out_of_scope:
        return (
            "This data looks like none of the model's classes, so do not use its predictions. "
            "Check that this is the right model for it."
        )
    if estimate.high < MIN_TRUSTED_ACCURACY or width <= NARROW_INTERVAL_WIDTH:
        return "The model gets much of this data wrong. Adapting with labels would improve it."
    return (
        f"This data cannot tell whether the model is right on {format_percent(estimate.low)} of it "
        f"or on {format_percent(estimate.high)}. About {labels} would settle that, "
        "and a few dozen would improve the model."
    )


def append_advice(
    text: str, estimate: Estimate, commands: str = "`bnc review`, or with `bnc suggest`"
) -> str:
    """Append the advice, wrapped for a terminal, to a command's output.

    Args:
        text: The output so far.
        estimate: The estimated accuracy.
        commands: The commands that collect labels.

    Returns:
        `text`, followed by any advice and the commands that collect labels.
    """
    if not (advice := format_advice(estimate)):
        return text
    if not estimate.out_of_scope:
        advice += f" Label with {commands}."
    return f"{text}\n{textwrap.fill(advice, 100)}"


def _format_approximate(fraction: float) -> str:
    return f"about {format_percent(fraction)}".replace("about >", "over ").replace(
        "about <", "under "
    )
