import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from bnc.errors import BncError
from bnc.inputs import Dataset, read, read_labels
from bnc.outputs.tables import write_features

X = np.array([[0, 1.5], [2, 0], [-4, 8]], np.float32)
BACKBONE = {"name": "resnet50", "mean": [0.5, 0.25]}


class PickleProbe:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def read_path_labels(data):
    dataset = read(data, labelled=True)
    return dict(zip(dataset.paths, dataset.labels.tolist(), strict=True))


def read_paths(data):
    dataset = read(data, labelled=False)
    assert dataset.labels is None
    return list(dataset.paths)


def test_npy_file_is_memory_mapped():
    np.save("x.npy", X)
    features = read("x.npy", labelled=False).features
    assert isinstance(features, np.memmap)
    np.testing.assert_array_equal(features, X)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ([3, 1, 3], [3, 1, 3]),
        ([[3], [1], [3]], [3, 1, 3]),
        ([3.0, np.nan, 1.0], [3, 1]),
        ([b"a", "é".encode(), b"a"], ["a", "é", "a"]),
        (["007", "e\u0301", "é"], ["007", "é", "é"]),
    ],
)
def test_npz_labels_keep_their_dtype(y, expected):
    np.savez("x.npz", X=X, y=y)
    dataset = read("x.npz", labelled=True)
    np.testing.assert_array_equal(dataset.labels, expected)
    assert dataset.labels.dtype.kind == np.array(expected).dtype.kind
    np.testing.assert_array_equal(dataset.features, X[list(map(int, dataset.paths))])


def test_nothing_is_unpickled_and_unneeded_labels_are_not_read():
    np.savez("x.npz", X=X, y=np.array([PickleProbe()] * 3))
    Path("p.npy").write_bytes(pickle.dumps(PickleProbe()))
    for file in "x.npz", "p.npy":
        with pytest.raises(BncError, match="pickled"):
            read(file, labelled=True)
    assert read("x.npz", labelled=False).labels is None
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"a": X, "b": X}, "named X; it has 'a', 'b'"),
        ({"X": X}, "no labels"),
        ({"X": X, "y": [1, 2]}, r"y in x.npz has shape \(2,\).* 3 rows"),
        ({"X": X, "y": [1, 2, 3], "backbone": "resnet50"}, "backbone in x.npz"),
    ],
)
def test_npz_with_invalid_contents_raises(contents, message):
    np.savez("x.npz", **contents)
    with pytest.raises(BncError, match=message):
        read("x.npz", labelled=True)


@pytest.mark.parametrize("file", ["x.npz", "x.parquet"])
@pytest.mark.parametrize("labels", [None, np.array(["007", "=1", "é"]), np.array([5, -1, 5])])
def test_feature_file_round_trips(file, labels, caplog):
    write_features(file, Dataset(["=a.png", "é/b.png", "2"], labels, None, X, BACKBONE))
    assert read(file, labelled=False).labels is None
    dataset = read(file, labelled=labels is not None)
    assert (dataset.paths, dataset.backbone) == (["=a.png", "é/b.png", "2"], BACKBONE)
    np.testing.assert_array_equal(dataset.features, X, strict=True)
    np.testing.assert_array_equal(dataset.labels, labels, strict=True)
    assert not caplog.text


@pytest.mark.parametrize("file", ["x.npz", "x.parquet", "x.npy"])
@pytest.mark.parametrize("fraction", [0, 0.5, 0.95])
def test_truncated_file_raises_with_its_name(file, fraction):
    if file == "x.npy":
        np.save(file, X)
    else:
        write_features(file, Dataset(["a", "b", "c"], features=X))
    content = Path(file).read_bytes()
    Path(file).write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(BncError, match=file):
        read(file, labelled=False)


def test_compatible_feature_files_are_concatenated(create_files):
    np.save("a.npy", X)
    np.save("narrow.npy", X[:, :1])
    create_files("a.png")
    dataset = read(["a.npy", "a.npy"], labelled=False)
    assert dataset.paths == list("012345")
    np.testing.assert_array_equal(dataset.features, np.vstack([X, X]))
    for other in "narrow.npy", "a.png":
        with pytest.raises(BncError, match=f"cannot join {other} to a.npy"):
            read(["a.npy", other], labelled=False)


def test_paths_keep_their_order(create_files):
    create_files("b.png", "a.png", "d/c.png", "no-suffix")
    assert read_paths("a.png") == ["a.png"]
    assert read_paths(["b.png", Path("d"), "a.png", "no-suffix"])[:3] == [
        "b.png",
        "d/c.png",
        "a.png",
    ]
    assert read_paths(".") == ["a.png", "b.png", "d/c.png"]
    for form in tuple, np.array, pd.Series, iter:
        assert read_paths(form(["b.png", "a.png"])) == ["b.png", "a.png"]


def test_in_memory_images_are_identified_by_index(create_files):
    create_files("a.png")
    image = Image.new("RGB", (4, 4))
    dataset = read([image, "a.png", image], labelled=False)
    assert (dataset.paths, dataset.images) == (["0", "a.png", "2"], [image, "a.png", image])
    assert read(image, labelled=False).images == [image]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("empty", "no images in empty"),
        ("flat", "flat has no labels"),
        ("flat/a.png", "flat/a.png has no labels"),
        ("missing", "missing does not exist"),
        ("notes.doc", r"notes.doc is not .*\.csv"),
        ("sheet.xlsx", "cannot read sheet.xlsx"),
        ("", "not a path"),
        (["flat", 3], "item 1"),
        ([], "no rows"),
        (None, "not a path"),
    ],
)
def test_invalid_data_raises_with_cause(create_files, data, message):
    create_files("empty/.DS_Store", "flat/a.png", "sheet.xlsx", "notes.doc")
    with pytest.raises(BncError, match=message):
        read_path_labels(data)


def test_missing_values_and_number_formats_create_no_classes():
    for labels in ["1", "1.0", "", "2"], [1, "1.0", None, 2], pd.array([1, 1, None, 2]):
        dataset = read(pd.DataFrame({"a": [3, 1, 4, 1], "label": labels}), labelled=True)
        assert dataset.labels.astype(str).tolist() == ["1", "1", "2"]
    pd.DataFrame({"a": [3, 1, 4], "y": pd.Categorical(["u", None, "v"])}).to_parquet("t.parquet")
    assert read("t.parquet", labelled=True).labels.tolist() == ["u", "v"]


@pytest.mark.usefixtures("listed_images")
def test_unlabelled_rows_are_logged_and_omitted(write_table, caplog):
    file = write_table("path,label\nimg/c.png,cat\nimg/é.png,\n")
    assert read(file, labelled=True).images == ["d/img/c.png"]
    assert "é.png" in caplog.text
    assert len(read(file, labelled=False).images) == 2
    assert read_labels(file) == {"img/c.png": "cat"}


@pytest.mark.usefixtures("listed_images")
def test_labels_that_differ_only_in_case_are_merged(write_table, caplog):
    labels = read(write_table("img/c.png,cat\nimg/é.png,Cat\n"), labelled=True).labels
    assert labels.tolist() == ["Cat", "Cat"]
    assert "'Cat = cat'" in caplog.text
