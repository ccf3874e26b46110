import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bnc.errors import BncError
from bnc.inputs import Data, read, read_labels

X = np.array([[0, 1.5], [2, 0], [-4, 8]], np.float32)


def test_data_frame_may_list_images_and_labels(create_files):
    create_files("a.png", "b.png")
    frame = pd.DataFrame({"path": ["b.png", "a.png"], "label": pd.Categorical(["x", "y"])})
    frame["box"] = [[0, 0.5, 9, 9], [1, 1, 8, 8]]
    dataset = read(frame, labelled=True)
    assert (dataset.images, dataset.labels.tolist()) == (["b.png", "a.png"], ["x", "y"])


@pytest.mark.parametrize("columns", [{"a": X[:, 0], "b": X[:, 1]}, {"embedding": X.tolist()}])
def test_parquet_from_pandas_is_read(columns):
    pd.DataFrame({"class": ["a", "b", "a"], **columns}, index=[4, 2, 9]).to_parquet("x.parquet")
    dataset = read("x.parquet", labelled=True)
    assert dataset.labels.tolist() == ["a", "b", "a"]
    np.testing.assert_array_equal(dataset.features, X)


def test_ragged_parquet_rows_raise():
    pq.write_table(pa.table({"features": [[1.0], [1.0, 2.0, 3.0]]}), "x.parquet")
    with pytest.raises(BncError, match="rows of 1 and of 3 features"):
        read("x.parquet", labelled=False)


def test_interpretation_is_logged_in_one_line(create_files, caplog):
    create_files("a.jpg", "b.jpg")
    caplog.set_level(logging.INFO, "bnc")
    read(pd.DataFrame({"img": ["a.jpg", "b.jpg"], "lbl": ["x", "y"]}), labelled=True)
    assert caplog.messages == ["the data frame: 2 images from 'img', 2 classes from 'lbl'"]


@pytest.mark.parametrize("text", ["label,a\nx,1\ny,%s\n", "path,label\n%s.jpg,x\n", "%s,b\nc,d\n"])
def test_error_message_truncates_a_long_cell(text):
    Path("t.csv").write_text(text % ("z" * 16_000))
    with pytest.raises(BncError) as error:
        read("t.csv", labelled=True)
    assert len(str(error.value)) < 400


@pytest.mark.parametrize(
    "text",
    [
        "label,f0,f1\n1,0.5,-2\n007,1e3,4\n",
        "Features\n\nF1;F0;Label;notes\n-2;0,5;1;x\n4;1000;007;y\n",
        ",width,height,y\n0,0.5,-2,1\n1,1000,4,007\n",
        "#,a,b,label\n1,\uff10.5,−2,1\n2,1000,4,007\n",
        "x,y,class\n0.5,-2,1\n1000,4,007\n",
        "path,label,0,1\na.png,1,0.5,-2\nb.png,007,1000,4\n",
    ],
)
def test_label_column_is_never_a_feature(write_table, text):
    assert read(write_table(text), labelled=True).labels.tolist() == ["1", "007"]
    for labelled in True, False:
        assert read(write_table(text), labelled=labelled).features.tolist() == [
            [0.5, -2],
            [1000, 4],
        ]


def test_row_of_totals_is_omitted(write_table, caplog):
    read(write_table("label,a,b\nx,1,2\ny,3,5\nx,4,8\n"), labelled=True)
    assert not caplog.text
    dataset = read(write_table("label,a,b\nx,1,2\ny,3,5\nTotal,4,7\n"), labelled=True)
    assert dataset.labels.tolist() == ["x", "y"]
    assert "sum of the others" in caplog.text


@pytest.mark.usefixtures("listed_images")
@pytest.mark.parametrize(
    ("path", "stem", "width", "value", "are_features"),
    [
        ("img/c.png", "f", 2, "1", True),
        ("img/c.png", "x", 64, "0.5", True),
        ("gone.png", "pc", 2, "0.5", True),
        ("row one", "gene", 64, "3", True),
        ("img/c.png", "score", 2, "0.5", False),
        ("img/c.png", "attribute", 64, "1", False),
        ("img/c.png", "", 3, "1", False),
    ],
)
def test_numbers_beside_paths_are_features_by_name_or_two_indications(
    write_table, path, stem, width, value, are_features
):
    header = "".join(f",{stem}{number + 1}" for number in range(width))
    dataset = read(
        write_table(f"path,label{header}\n{path},a{f',{value}' * width}\n"), labelled=True
    )
    assert (dataset.images is None) == are_features


@pytest.mark.parametrize("path", ["00007", "gone.png"])
def test_tag_columns_are_not_features_when_images_are_missing(write_table, path):
    with pytest.raises(BncError, match=r"no image in .* exists"):
        read(write_table(f"path,label,tag1,tag2\n{path},a,0,1\n"), labelled=True)


@pytest.mark.parametrize(
    ("name", "values", "is_feature"),
    [
        ("specimen", [3, 1, 5, 2, 4], False),
        ("Sample No.", [10, 13, 40, 41, 90], False),
        ("scan", ["0010", "0340", "0013", "0900", "0041"], False),
        ("label_index", [0, 0, 0, 0, 0], False),
        ("weight", [10, 13, 40, 41, 90], True),
        ("petal number", [4, 5, 5, 6, 7], True),
    ],
)
def test_id_column_is_not_a_feature(write_table, name, values, is_feature):
    file = write_table(f"{name},a,b,label\n" + "".join(f"{value},0.5,2,x\n" for value in values))
    assert read(file, labelled=True).columns == [name] * is_feature + ["a", "b"]


@pytest.mark.parametrize("header", ["", "scan,kind\n"])
def test_sole_column_of_distinct_integers_is_not_a_feature(write_table, header):
    with pytest.raises(BncError, match="neither image paths nor features"):
        read(write_table(header + "17,a\n230,b\n4,a\n91,b\n55,a\n"), labelled=True)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("image,mask,label\na.jpg,a.png,x\n", {"path_column": "image"}),
        ("path,label,class\na.jpg,,x\n", {"label_column": "class"}),
        ("scan,site,label\na,north,x\n", {"path_column": "scan"}),
        ("a,north,x\n", {"path_column": 1, "label_column": 3}),
    ],
)
def test_ambiguous_role_raises_and_names_the_option_that_resolves_it(write_table, text, options):
    file = write_table(text)
    with pytest.raises(BncError, match=next(iter(options)).replace("_", "-")):
        read_labels(file)
    assert list(read_labels(Data(file, **options)).values()) == ["x"]


def test_row_of_totals_is_omitted_when_other_rows_are_excluded(write_table):
    file = write_table("path,label,f0,f1\na,x,1,2\nb,y,3,5\nc,y,1,1\nall,Total,5,8\n")
    assert read(Data(file, exclude="c"), labelled=True).paths == ["a", "b"]


@pytest.mark.parametrize(
    "text",
    [
        "filename, cat, dog, Unlabeled\na.jpg, 1, 0, 0\nb.jpg, 0, 1, 0\nc.jpg, 0, 0, 1\n",
        "image,cat,dog\na.jpg,1.0,0.0\nb.jpg,0.0,1.0\nc.jpg,0.0,0.0\n",
        "path,cat,dog,target\na.jpg,True,False,False\nb.jpg,False,True,False\n",
        "a.jpg\tcat\t0\t32\t44\t62\nb.jpg\tdog\t5\t8\t60\t61\n",
        "a.jpg cat 0 32 44 62\nb.jpg dog 5 8 60 61\n",
        "a.jpg,0,32,44,62,cat\nb.jpg,5,8,60,61,dog\n",
        "path,label\na.jpg,cat\nb.jpg,dog\nc.jpg,-1\nd.jpg,no_label\n",
        "path,label\na.jpg,cat\nb.jpg,dog\nTotal,2\n",
        "path,label,checked\na.jpg,cat,0\nb.jpg,dog,1\n",
    ],
)
def test_every_label_layout_gives_the_same_labels(write_table, text):
    assert read_labels(write_table(text)) == {"a.jpg": "cat", "b.jpg": "dog"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,cat,dog\na.jpg,1,0\nb.jpg,1,1\n", "line 3 has several labels, 'cat', 'dog'"),
        ("path,cat,dog\n" + "a.jpg,1,0\n" * 300 + "b.jpg,2,0\n", "line 302, 'cat' holds '2'"),
        ("a.jpg,3,0,32,44,62\n", "--label-column"),
    ],
    ids=["multi-label", "count", "numeric class and box"],
)
def test_table_that_fits_a_label_layout_only_in_part_raises(write_table, text, message):
    with pytest.raises(BncError, match=message):
        read_labels(write_table(text))


def test_minus_one_among_numeric_classes_is_kept_with_a_warning(write_table, caplog):
    assert read_labels(write_table("a.jpg,0\nb.jpg,1\nc.jpg,-1\n"))["c.jpg"] == "-1"
    assert "the label -1 is read as a class" in caplog.text


@pytest.mark.parametrize(
    "convert", [list, np.array, lambda x: " ".join(map(str, x)), lambda x: ",".join(map(str, x))]
)
def test_embedding_in_one_csv_cell_is_read(convert):
    features = np.random.default_rng(0).normal(size=(3, 400)).round(6)
    cells = [convert(row) for row in features.tolist()]
    pd.DataFrame({"path": ["a.jpg", "b.jpg", "c.jpg"], "z": cells, "label": list("aba")}).to_csv(
        "t.csv"
    )
    dataset = read("t.csv", labelled=True)
    np.testing.assert_allclose(dataset.features, features, atol=1e-6)
    assert dataset.labels.tolist() == list("aba")


def test_abbreviated_embedding_raises():
    pd.DataFrame({"embedding": [np.ones(2000)], "label": ["a"]}).to_csv("t.csv")
    with pytest.raises(BncError, match="NumPy abbreviates"):
        read("t.csv", labelled=True)
