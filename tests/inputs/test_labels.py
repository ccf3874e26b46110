from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bnc.errors import BncError
from bnc.inputs import Data, attach_labels, match_rows, read, read_labels, read_with_corrections


def get_labels_by_path(data, labels):
    dataset, by_row, *_ = attach_labels(data, labels)
    return {dataset.paths[row]: label for row, label in by_row.items()}


def write_labels(text, name="labels.csv"):
    Path(name).write_text(text)
    return name


@pytest.mark.usefixtures("new_images")
@pytest.mark.parametrize(
    "text",
    [
        "path,label\n002.jpg,x\nimg 7.jpg,y\n",
        "path,label\nrenamed/a/002.jpg,x\nrenamed/b/img 7.jpg,y\n",
        "path,label\nC:\\scans\\a\\002.JPG,x\nC:\\scans\\b\\IMG 7.JPG,y\n",
        "image ID,class label\n2,x\n7,y\n",
        "Photo No.,taken,Class\n2,May,x\n7,June,y\n",
        "id,breed\n002,x\nimg 7,y\n",
        "2,x\n7,y\n",
        "annotator,choice,id,image,lead_time\n"
        "1,x,1,/data/upload/3/0a1b2c3d-002.jpg,2.5\n1,y,2,/data/local-files/?d=img%207.jpg,3\n",
    ],
)
def test_rows_match_files_by_path_tail_stem_or_number(text):
    assert get_labels_by_path("new", write_labels(text)) == {
        "new/a/002.jpg": "x",
        "new/b/img 7.jpg": "y",
    }


@pytest.mark.usefixtures("new_images")
def test_masks_are_logged_and_can_be_excluded(create_files, caplog):
    create_files("new/a/001.png", "new/masks/001.bmp")
    with pytest.raises(BncError, match=r"'1' could be any of.*--exclude"):
        attach_labels("new", write_labels("image,label\n1,x\n"))
    assert "new/a/001.jpg and new/a/001.png" in caplog.text
    assert get_labels_by_path(Data("new", exclude=["*.PNG", "masks"]), "labels.csv") == {
        "new/a/001.jpg": "x"
    }


@pytest.mark.usefixtures("new_images")
def test_column_options_do_not_apply_to_a_path_label_table():
    listed = write_labels("001 9 x\n002 9 y\n", "list.txt")
    labels = [listed, write_labels("path,label\n002.jpg,z\n")]
    data = Data("new", path_column=1, label_column=3)
    assert get_labels_by_path(data, labels) == {"new/a/001.jpg": "x", "new/a/002.jpg": "z"}
    with pytest.raises(BncError, match=r"no column 'kind'.*'column 1 of 3'"):
        attach_labels(Data("new", label_column="kind"), listed)


@pytest.mark.usefixtures("new_images")
def test_later_table_overrides_but_one_table_cannot_contradict_itself():
    frame = pd.DataFrame({"img": ["001.jpg", "002.jpg"], "lbl": ["x", "y"]})
    assert attach_labels("new", [frame, {0: "z"}]).labels == {0: "z", 1: "y"}
    with pytest.raises(BncError, match=r"001\.jpg' both 'x' and 'y'"):
        attach_labels("new", write_labels("path,label\n001.jpg,x\n1,y\n"))


@pytest.mark.usefixtures("new_images")
@pytest.mark.parametrize(
    ("file", "path"),
    [("l.csv", "old/001.jpg"), ("old/l.csv", "001.jpg"), ("old/l.csv", "1"), ("l.csv", "old/001")],
)
def test_external_file_is_appended(create_files, file, path):
    create_files("old/001.jpg")
    labels = [write_labels(f"path,label\n{path},x\n", file), {"./old/001.jpg": "y"}]
    dataset, by_row, appended, *_ = attach_labels("new", labels)
    assert (by_row, list(appended)) == ({3: "y"}, [3])
    assert Path(dataset.images[3]).samefile("old/001.jpg")


@pytest.mark.usefixtures("new_images")
@pytest.mark.parametrize("path", ["old/002.jpg", "new/b/002.jpg", "renamed/b/002.jpg", "9"])
def test_missing_file_does_not_match_a_row_of_the_same_name(create_files, path):
    create_files("old/001.jpg")
    with pytest.raises(BncError, match="not in the data"):
        attach_labels("new", {path: "x"})


@pytest.mark.usefixtures("new_images")
def test_symlink_matches_the_row_of_its_target():
    Path("link.jpg").symlink_to("new/a/002.jpg")
    assert attach_labels("new", {"link.jpg": "x"})[1:3] == ({1: "x"}, range(0))


@pytest.mark.usefixtures("new_images")
def test_id_column_is_not_used_as_row_indices():
    with pytest.raises(BncError, match="--path-column"):
        attach_labels(np.eye(3), write_labels("sample_id,label\n1,x\n2,y\n"))


@pytest.mark.usefixtures("new_images")
def test_corrections_keep_directory_names_only_if_they_are_classes():
    assert read_with_corrections("new", None, {"002.jpg": "b"}).labels.tolist() == ["a", "b", "b"]
    assert read_with_corrections("new", None, {"1": "x", "2": "y"}).labels.tolist() == ["x", "y"]


@pytest.mark.usefixtures("listed_images")
def test_label_table_may_identify_rows_by_index(write_table):
    labels = read_labels(write_table("Path;Label\n2;cat\n0;7\n"))
    dataset = read(np.eye(3), labelled=False)
    assert labels == {"2": "cat", "0": "7"}
    assert match_rows(labels, dataset, Path("d")) == [2, 0]


def test_contradictory_or_missing_label_table_raises(write_table):
    with pytest.raises(BncError, match=r"t\.csv labels 'a\.png' both 'cat' and 'dog'"):
        read_labels(write_table("path,label\na.png,cat\na.png,dog\n"))
    with pytest.raises(BncError, match=r"cannot read gone\.csv"):
        read_labels("gone.csv")
