import os
from pathlib import Path

import pytest

from bnc.errors import BncError
from bnc.inputs import Dataset, match_rows, read


def write_labels(text, name="labels.csv"):
    Path(name).write_text(text)
    return name


@pytest.mark.usefixtures("new_images")
def test_undecodable_file_name_is_escaped_and_resolved(create_files):
    file = os.fsdecode(b"new/caf\xe9/a.jpg")
    create_files(file)
    assert read("new", labelled=True).labels[-1] == r"caf\udce9"
    assert read(write_labels("path\nnew/caf\\udce9/a.jpg\n"), labelled=False).images == [file]


@pytest.mark.usefixtures("listed_images")
def test_relative_paths_prefer_the_table_directory(write_table, create_files):
    create_files("img/c.png")
    assert read(write_table("path\nimg/c.png\n"), labelled=False).images == ["d/img/c.png"]
    assert read(write_table("path\nd/img/c.png\n", "out/t.csv"), labelled=False).images == [
        "d/img/c.png"
    ]


@pytest.mark.usefixtures("listed_images")
def test_equivalent_paths_match_the_same_row():
    dataset = read("d", labelled=False)
    spellings = ["d/img/é.png", "img/é.png", "img\\é.png", "./img/e\u0301.png", "../d/img/é.png"]
    for path in [*spellings, str(Path("d/img/é.png").absolute())]:
        assert match_rows([path], dataset, Path("d")) == [2]
    with pytest.raises(BncError, match=r"not in the data: 'img/x\.png'"):
        match_rows(["img/c.png", "img/x.png"], dataset, Path("d"))


@pytest.mark.usefixtures("listed_images")
def test_all_paths_of_a_table_share_one_base_directory():
    dataset = Dataset(["a.png", "b.png", "d/a.png"])
    assert match_rows(["a.png"], dataset, Path("d")) == [2]
    assert match_rows(["a.png", "b.png"], dataset, Path("d")) == [0, 1]


@pytest.mark.usefixtures("listed_images")
def test_paths_may_be_relative_to_the_data_directory_or_its_parent(create_files):
    create_files("d/img/deeper/c.png")
    dataset = read("d/img", labelled=False)
    for path in "c.png", "img/c.png":
        assert match_rows([path], dataset, Path("downloads")) == [1]


@pytest.mark.usefixtures("listed_images")
def test_existing_external_file_does_not_match_a_row_of_the_same_name(create_files):
    create_files("other/c.png")
    assert match_rows(["c.png"], read("d/img", labelled=False), Path("other")) == ["other/c.png"]
