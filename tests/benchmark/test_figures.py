import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from bnc.benchmark import Domain, run
from bnc.benchmark.figures import (
    _capture_snapshot,
    _compute_metrics,
    _Snapshot,
    check_figure_directory,
    draw_figures,
    format_findings,
)
from bnc.benchmark.protocol import list_shifts
from bnc.errors import BncError
from bnc.methods import get_method
from bnc.methods.base import TargetData

LABELS = np.array([0, 0, 1, 1])
LOGITS = np.array([[1.0, -1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, 1.0]])
PERFECT = _Snapshot(LABELS, 3 * LOGITS, LOGITS, np.ones(3), np.array([0.0, 0.005, -0.3, 0.095]))


@pytest.fixture(scope="module")
def domains():
    labels, rng = np.arange(60) % 3, np.random.default_rng(0)
    return [
        Domain(name, rng.normal(3 * np.eye(8)[labels], 1), labels.astype(str))
        for name in ("studio", r"$\field$")
    ]


def test_metrics_match_the_closed_form():
    assert list(_compute_metrics(PERFECT).values()) == pytest.approx([3, 0, 0, 0, 0.1, 0.5, 1])
    labels, fc2_outputs = np.array([0, 1, 0, 1]), LOGITS + np.array([0, 4])
    metrics = _compute_metrics(replace(PERFECT, labels=labels, fc2_outputs=fc2_outputs))
    assert metrics["channel_distance"] == 2
    assert metrics["wrong_logit_std"] == metrics["logit_overlap"] == 1
    assert metrics["silhouette"] < 0


def test_a_claim_holds_only_in_runs_where_its_metric_moves_in_the_claimed_direction():
    values = np.array([[1, 0], [1, 2], [1, 2]])
    table = format_findings({"channel_std": values, "channel_distance": values})
    narrower, less_alike = table.splitlines()[-2:]
    assert "1 of 3 runs" in narrower
    assert "2 of 3 runs" in less_alike


def test_the_snapshot_has_the_logits_of_the_adapted_head(domains):
    shift, method = list_shifts(domains)[0], get_method("bnc")
    snapshot = _capture_snapshot(shift, 0, bn2=True)
    target = shift.target.features
    head = method.adapt(method.train(shift.source_data, 0), TargetData(target), 0).head
    expected = np.sort(head.compute_logits(target), 0)
    np.testing.assert_allclose(np.sort(snapshot.logits, 0), expected, atol=1e-4)
    assert not np.allclose(snapshot.fc2_outputs, snapshot.logits)


@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_figures_are_drawn_for_a_target_too_small_for_the_default_perplexity(
    domains, tmp_path, row_count
):
    source = domains[0]
    target = Domain(
        "small", source.features[:row_count], source.labels[:row_count], is_source=False
    )
    draw_figures([source, target], tmp_path, seeds=1)
    assert len(list(tmp_path.iterdir())) == 4


def test_four_figures_are_drawn_and_every_claim_is_measured_on_every_run(domains, tmp_path):
    findings = draw_figures(domains, tmp_path / "figures", seeds=2)
    assert all(values.shape == (4, 2) and np.isfinite(values).all() for values in findings.values())
    assert set(re.findall(r"Figure (\d)", format_findings(findings))) == {"2", "3", "4", "5"}
    files = sorted((tmp_path / "figures").iterdir())
    assert [file.name[:8] for file in files] == [f"figure-{n}" for n in (2, 3, 4, 5)]
    for file in files:
        with Image.open(file) as image:
            assert len(image.getcolors(10**6)) > 100
    check_figure_directory(tmp_path / "figures")  # They may be drawn again.


@pytest.mark.parametrize(
    ("name", "option"), [("figure-5-tsne.png", "figures"), ("a.csv", "output")]
)
def test_a_users_file_is_rejected_before_any_data_is_read(tmp_path, name, option):
    Image.new("L", (4, 4)).save(tmp_path / name, "PNG")
    options = {option: tmp_path if option == "figures" else tmp_path / name}
    with pytest.raises(BncError, match=f"will not replace .*{name}"):
        run(tmp_path / "missing", backbone="unused", methods=["auto"], **options)


def test_figures_require_the_extra_before_any_data_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("bnc._utils.runtime.find_spec", lambda name: name != "matplotlib")
    with pytest.raises(BncError, match=r"figures needs the extra `torch`"):
        run(tmp_path / "missing", backbone="unused", methods=["auto"], figures=tmp_path)
