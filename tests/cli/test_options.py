"""The options that say how to read data, on every command."""

import json
import os
import shutil
from pathlib import Path

import pytest

from bnc import load
from bnc.features import cache


def test_a_flat_directory_with_masks_and_a_table_of_numbers(bnc, tiny_backbone):
    Path("flat").mkdir()
    lines = ["nr,site,colour"]
    for index, file in enumerate(sorted(Path("photos/studio").glob("*/*"))):
        shutil.copy(file, f"flat/{index:03}.bmp")
        Path(f"flat/{index:03}.png").touch()
        lines.append(f"{index},north,{file.parent.name}")
    Path("t.csv").write_text("\n".join(lines))
    data = "flat --labels t.csv --exclude *.png --label-column colour"
    printed = bnc(f"train {data} -o a.model --backbone {tiny_backbone}")
    assert "24 rows from 'nr', 3 classes from 'colour'" in printed.err
    assert json.loads(bnc(f"evaluate a.model {data} --json").out)["accuracy"] == 1
    assert json.loads(bnc(f"adapt a.model {data} -o b.model --json").out)["n_labelled"] == 24


def test_the_labels_option_repeats_and_adds_external_images(bnc, tiny_backbone):
    Path("a.csv").write_text("path,label\nphotos/studio/red/0.png,blue\nred/1.png,red\n")
    Path("b.csv").write_text("path,label\nphotos/studio/red/0.png,red\n")
    data = "photos/field --labels a.csv --labels b.csv"
    adapted = json.loads(bnc(f"adapt studio.model {data} -o b.model --json").out)
    assert (adapted["n"], adapted["n_labelled"]) == (24, 2)
    result = json.loads(bnc(f"evaluate studio.model {data} --json").out)
    assert (result["n"], result["accuracy"]) == (2, 1)
    Path("c.csv").write_text("path,label\nphotos/studio/red/0.png,pink\n")
    bnc(f"train photos/field --labels c.csv -o c.model --backbone {tiny_backbone}")
    assert load("c.model").classes_.tolist() == ["blue", "green", "pink", "red"]


@pytest.mark.parametrize(
    "line",
    [
        "train broken -o out --backbone {}",
        "embed broken -o out.npz --backbone {}",
        "adapt studio.model broken -o out",
        "predict studio.model broken -o out.csv",
        "evaluate studio.model broken",
        "suggest studio.model broken -n 1",
        "report studio.model broken -o out.html",
    ],
)
def test_no_readable_image_is_an_error(bnc, tiny_backbone, line):
    for name in "red", "blue":
        Path("broken", name).mkdir(parents=True)
        Path("broken", name, "a.png").touch()
    line = line.format(tiny_backbone)
    assert "none of the 2 images" in bnc(line, status=2).err
    assert "no images in broken" in bnc(f"{line} --exclude a.*", status=2).err
    assert not list(Path().glob("out*"))


def test_directory_names_that_are_not_utf8(bnc, tiny_backbone):
    root = Path("photos/studio").rename(os.fsdecode(b"caf\xe9"))
    (root / "red").rename(root / os.fsdecode(b"ros\xe9"))
    bnc(f"embed {root} -o {root}/f.parquet --backbone {tiny_backbone}")
    bnc(f"train {root}/f.parquet -o a.model")
    bnc(f"predict a.model {root} -o p.csv")
    confirmed = [line.rpartition(b",")[0] for line in Path("p.csv").read_bytes().splitlines()]
    Path("p.csv").write_bytes(b"\n".join(confirmed))  # With confidences, they would be refused.
    for data in root, "p.csv", f"{root} --labels p.csv":
        assert json.loads(bnc(f"evaluate a.model {data} --json").out)["accuracy"] == 1


def test_a_moved_backbone_directory_is_passed_as_an_option(bnc, tiny_backbone, empty_cache):
    old = shutil.copytree(tiny_backbone, Path("old"))
    bnc("train photos/studio -o a.model --backbone old")
    old.rename("new")
    cache.clear_cache(backbones=True)
    assert "does not exist" in bnc("predict a.model photos/field", status=2).err
    bnc("adapt a.model photos/field -o b.model --backbone new")
    assert load("b.model").model_.backbone.location == str(Path("new").resolve())
