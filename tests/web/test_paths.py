"""Relative paths and commands on a page."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import samples

from bnc import Classifier, cli
from bnc.web.paths import Invocation, PathFormatter


@pytest.mark.parametrize("starts_at_root", [False, True])
def test_the_displayed_command_runs_and_no_path_is_absolute(
    make_content, render_unescaped, tmp_path, monkeypatch, starts_at_root
):
    X, y, target = samples.make_features()
    model, data = tmp_path / "-it's a.model", tmp_path / "my $data.npz"
    Classifier().fit(X, y).save(model)
    np.savez(data, X=target)
    monkeypatch.chdir(tmp_path.anchor if starts_at_root else tmp_path)
    paths = [str(tmp_path / "field" / f"{row}.png") for row in range(24)]
    page = render_unescaped(
        make_content(
            paths=paths, invocation=Invocation(model, [data]), backbone_name=f"{tmp_path}/net"
        )
    )
    assert tmp_path.name not in page
    assert '"field/0.png"' in page
    assert "-it's a.model <i>on</i> my $data.npz" in page
    assert ("the folder that holds" in page) == starts_at_root

    monkeypatch.chdir(tmp_path)
    Path("labels.csv").write_text("path,label\n0,0\n")
    assert cli.run(shlex.split(re.search("<pre>bnc (.*)</pre>", page)[1])) == 0
    assert Path("it's a-labelled.safetensors").exists()


def test_rows_under_another_top_level_directory_start_at_their_common_directory(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    paths = ["/far/ann/field/cat/1.png", "/far/ann/field/dog/1.png", "/other/bo/more/2.png", "7"]
    formatted = list(map(PathFormatter(Invocation(), paths).format_row_path, paths))
    assert formatted == ["field/cat/1.png", "field/dog/1.png", "more/2.png", "7"]


def test_output_names_are_numbered_in_later_rounds():
    names = ["field-adapted.safetensors"]
    for _ in range(3):
        formatter = PathFormatter(Invocation(names[-1], ["field"]), ["0"])
        names.append(formatter.format_adapt_command("labelled").split()[-1])
    assert names[1:] == [f"field-labelled{number}.safetensors" for number in ("", "-2", "-3")]
