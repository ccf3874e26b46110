"""The wording of accuracy, range and advice."""

import subprocess
import sys
from dataclasses import replace

import pytest

from bnc.estimation.accuracy import Estimate
from bnc.estimation.wording import (
    append_advice,
    format_advice,
    format_estimate,
    format_figure,
    format_percent,
    summarize_estimate,
)


def test_percentages_are_never_rounded_to_0_or_100():
    formatted = list(map(format_percent, [0, 0.001, 0.5, 0.999, 1]))
    assert formatted == ["0%", "<1%", "50%", ">99%", "100%"]


@pytest.mark.parametrize(
    ("label_count", "basis"), [(0, "an estimate"), (1, "from 1 label"), (1200, "from 1,200 labels")]
)
def test_the_accuracy_line_states_its_range_and_basis(label_count, basis):
    estimate = Estimate(0.9, 0.84, 0.95, "small", label_count)
    assert format_estimate(estimate) == f"about 90%, likely 84% to 95% ({basis})"


@pytest.mark.parametrize(
    ("interval", "label_count", "expected"),
    [
        ((0.97, 0.92, 1.0), 0, ""),
        ((0.5, 0.2, 0.85), 0, "cannot tell whether the model is right on 20% of it or on 85%"),
        ((0.2, 0.1, 0.4), 0, "gets much of this data wrong"),
        ((0.8, 0.62, 0.92), 10, "About 90 more labels would narrow"),
        ((0.75, 0.7, 0.8), 300, ""),
    ],
)
def test_the_advice_depends_on_the_interval(interval, label_count, expected):
    advice = format_advice(Estimate(*interval, "small", label_count))
    assert expected in advice if expected else not advice


def test_the_command_recommends_labelling_only_where_it_helps():
    assert append_advice("table", Estimate(0.97, 0.92, 1.0, "small")) == "table"
    uncertain = Estimate(0.5, 0.2, 0.85, "small")
    assert "`bnc review`" in " ".join(append_advice("table", uncertain).split())
    out_of_scope = append_advice("table", replace(uncertain, out_of_scope=True))
    assert "none of the model's classes" in out_of_scope
    assert "bnc" not in out_of_scope


def test_importing_the_formatter_does_not_import_numpy():
    program = "import sys, bnc.estimation.wording; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_no_point_estimate_is_shown_inside_a_wide_interval():
    estimate = Estimate(0.41, 0.1, 0.85, "large")
    assert format_estimate(estimate) == "likely 10% to 85% (an estimate)"
    assert format_figure(0.41, (0.1, 0.85)) == "10% to 85%"
    assert format_figure(0.41, (0.35, 0.5)) == "41% (35% to 50%)"
    assert "at least 62%" in summarize_estimate(Estimate(0.8, 0.62, 0.99, None)).headline
