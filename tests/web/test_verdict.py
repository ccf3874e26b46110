"""The verdict at the top of a page."""

import numpy as np
import pytest

from bnc.estimation.accuracy import Estimate
from bnc.estimation.wording import summarize_estimate
from bnc.web.verdict import build_verdict, format_usability

LABELS = np.array(["cat", "dog", "fox"] * 8)


def test_without_labels_the_verdict_is_the_estimate_and_its_range(make_content):
    verdict = build_verdict(make_content())
    assert "probably gets about 90%" in verdict.headline
    assert "between 84% and 95%" in verdict.detail


def test_an_untrusted_estimate_gives_a_warning_and_its_advice(make_content, render_unescaped):
    content = make_content(estimate=Estimate(0.9, 0.5, 0.95, "small", 7))
    verdict = build_verdict(content)
    assert verdict.status == "danger"
    assert "%" not in verdict.headline
    assert "made with 7 labels" in verdict.detail
    assert "more labels would settle that" in verdict.advice
    assert verdict.advice in render_unescaped(content)


@pytest.mark.parametrize(
    ("interval", "is_measured", "expected"),
    [
        ((0.9, 0.84, 0.95), True, "You can use it if 84% right is enough."),
        ((0.9, 0.84, 0.95), False, "You can probably use it if 84% right is enough, but"),
        ((0.16, 0.1, 0.22), True, "Do not use this model"),
        ((1.0, 0.37, 1.0), True, "Check this model before you rely on it"),
    ],
)
def test_the_page_says_whether_the_model_can_be_used_even_if_adapting_helped(
    make_content, render_unescaped, interval, is_measured, expected
):
    estimate = Estimate(*interval, "small", 24, is_measured=is_measured)
    content = make_content(labels=LABELS, estimate=estimate)
    verdict = build_verdict(content)
    assert verdict.headline == summarize_estimate(estimate).headline
    assert (format_usability(content, verdict) or verdict.headline).startswith(expected)
    assert expected in render_unescaped(content)


def test_with_labels_the_verdict_compares_accuracy_before_and_after(make_content):
    improved = make_content(labels=LABELS)
    expected = "Adapting helped: it got 75% of the 24 labelled images right before, and 100% after."
    assert build_verdict(improved).detail.endswith(expected)
    assert "Adapting" not in build_verdict(make_content(3, labels=LABELS[:3])).detail

    logits = np.eye(3)[improved.unadapted_predictions]
    degraded = make_content(
        labels=LABELS, features=logits, unadapted_predictions=improved.predictions
    )
    verdict = build_verdict(degraded)
    assert (verdict.status, "Adapting did harm" in verdict.detail) == ("danger", True)
    assert "Go back to the model that this one was adapted from" in verdict.advice


@pytest.mark.parametrize("changed_count", [0, 2])
def test_a_change_within_the_noise_is_not_called_harm(make_content, changed_count):
    labels, correct = np.resize(LABELS, 99), np.arange(99) % 3
    logits = np.eye(3)[(correct + (np.arange(99) < changed_count)) % 3]
    content = make_content(99, labels=labels, features=logits, unadapted_predictions=correct)
    assert "made no clear difference" in build_verdict(content).detail
