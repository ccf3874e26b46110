"""The verdict at the top of a page: the command's, with what the page can add to it."""

from dataclasses import replace

from bnc.estimation.wording import Verdict, format_percent, summarize_check, summarize_estimate
from bnc.web.content import ReportContent

_MIN_LABEL_COUNT = 20  # Fewer labels give no comparison with the unadapted model.
_SIGNIFICANCE = 0.1  # Two-sided, as the intervals are.


def build_verdict(content: ReportContent) -> Verdict:
    """Summarize a page.

    Args:
        content: The predictions, with any true labels.

    Returns:
        The verdict of `bnc check`, with any measured effect of adapting.
    """
    if content.check:
        verdict = summarize_check(content.check, content.row_noun)
    else:
        verdict = summarize_estimate(content.estimate, content.row_noun)
    if content.unadapted_predictions is None or len(content.true_labels) < _MIN_LABEL_COUNT:
        return verdict
    from scipy.stats import binomtest

    rows, labels = list(content.true_labels), list(content.true_labels.values())
    before, after = (
        content.output_names[predictions[rows]] == labels
        for predictions in (content.unadapted_predictions, content.predictions)
    )
    gains, losses = int((after & ~before).sum()), int((before & ~after).sum())
    figures = (
        f"it got {format_percent(before.mean())} of the {len(rows):,} labelled "
        f"{content.row_noun} right before, and {format_percent(after.mean())} after."
    )
    if gains == losses or binomtest(gains, gains + losses).pvalue > _SIGNIFICANCE:  # A sign test.
        effect = "made no clear difference"
    elif gains > losses:
        effect = "helped"
    else:
        effect, advice = "did harm", "Go back to the model that this one was adapted from."
        verdict = replace(verdict, status="danger", advice=advice)
    return replace(verdict, detail=f"{verdict.detail} Adapting {effect}: {figures}")


def format_usability(content: ReportContent, verdict: Verdict) -> str:
    """Say whether the model can be used, where the headline gives only its accuracy.

    Args:
        content: The page's content.
        verdict: The result of `build_verdict`.

    Returns:
        One sentence, or "" if the verdict is against the model.
    """
    if verdict.status == "danger":
        return ""
    if content.check and content.check.gate:
        return "You can use it."
    condition = f"if {format_percent(content.estimate.low)} right is enough"
    if content.estimate.is_measured:
        return f"You can use it {condition}."
    return f"You can probably use it {condition}, but that is not yet measured."
