import unicodedata
from pathlib import Path

import pandas as pd
import pytest

from bnc.errors import BncError
from bnc.inputs import Data, read
from bnc.inputs.tables import (
    escape_cell,
    iterate_records,
    parse_text_table,
    read_table,
    unescape_cell,
)

CSV = "path,label\nimg/a 1.png,NA\nimg/é.png,007\nimg/c.png,thé vert\n"
HEADERLESS = CSV.removeprefix("path,label\n")
LIST = HEADERLESS.replace(",", " ")
FORMATTINGS = {
    "plain": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "backslashes": lambda text: text.replace("/", "\\"),
    "header case": lambda text: text.replace("path,label", "File Name, CLASS "),
    "unknown header": lambda text: text.replace("path,label", "photo,species"),
    "empty rows": lambda text: text.replace("\n", "\n\n  \n"),
    "title": lambda text: 'Our 12" labels, May; final\n\n' + text,
    "padded title": lambda text: "Labels,\n" + text,
    "sep line": lambda text: "sep=,\n" + text,
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
}


def test_numeric_row_of_model_feature_names_is_a_header():
    Path("t.csv").write_text("400,410,420\n1,5,2\n")
    data = Data("t.csv", feature_columns=["400", "410", "420"])
    assert read(data, labelled=False).features.tolist() == [[1, 5, 2]]


@pytest.mark.usefixtures("listed_images")
@pytest.mark.parametrize("formatting", FORMATTINGS)
@pytest.mark.parametrize("text", [CSV, HEADERLESS, LIST], ids=["header", "no header", "list"])
def test_text_table_is_invariant_to_formatting(write_table, text, formatting):
    dataset = read(write_table(FORMATTINGS[formatting](text), "d/t.TXT"), labelled=True)
    assert dataset.paths == dataset.images == ["d/img/a 1.png", "d/img/é.png", "d/img/c.png"]
    assert dataset.labels.tolist() == ["NA", "007", "thé vert"]


@pytest.mark.usefixtures("listed_images")
@pytest.mark.parametrize(
    "text",
    [
        '"label","notes","path"\n"a, b","x","img/c.png"\n,,\n',
        ',path,label,x1,y1,x2,y2\n0,img/c.png,"a, b",1,2,3,4\n',
        "path;label;confidence;label_2;confidence_2;label_3\nimg/c.png;a, b;0,9;1;0,1;2\n",
        "a, b\timg/c.png\n",
        '"img/c.png" a, b\n',
    ],
)
def test_quoting_column_order_and_extra_columns_do_not_affect_rows(write_table, text):
    dataset = read(write_table(text), labelled=True)
    assert (dataset.images, dataset.labels.tolist()) == (["d/img/c.png"], ["a, b"])


def test_list_file_keeps_numeric_labels_as_strings(write_table, create_files):
    create_files("Real World/Smith, J/a.jpg", "Real World/b.jpg")
    file = write_table("Real World/Smith, J/a.jpg 10\nReal World/b.jpg 2\n", "image_list/rw.txt")
    assert read(file, labelled=True).labels.tolist() == ["10", "2"]


@pytest.mark.usefixtures("listed_images")
def test_list_of_paths_is_unlabelled_and_keeps_missing_files(write_table):
    file = write_table("img/a 1.png\nimg/gone,really.png\n", "d/t.txt")
    assert read(file, labelled=False).paths == ["d/img/a 1.png", "d/img/gone,really.png"]
    with pytest.raises(BncError, match="has no labels"):
        read(file, labelled=True)


@pytest.mark.parametrize(
    "text", ["0.5,-2\n1000,4\n", "0.5 -2\n1e3 4\n", "0,1\n0.5,-2\n1000,4\n", "0.5,-2,y\n1e3,4,n\n"]
)
def test_numeric_rows_need_no_header(write_table, text):
    dataset = read(write_table(text), labelled=False)
    assert (dataset.paths, dataset.features.tolist()) == (["0", "1"], [[0.5, -2], [1000, 4]])


@pytest.mark.usefixtures("listed_images")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "no rows"),
        ("Dear all,\nhello\n", "neither image paths nor features"),
        ("path,label\ngone.png,a\n", "exists, such as 'd/gone.png'"),
        ("path,label\nimg/c.png,a,b\n", "line 2 has 3 cells, not 2"),
        ('path,label\nimg/c.png,"a\nimg/é.png,b\n', "line 2 has a stray quote"),
        ("path,label\nimg/c.png,a\n\n,b\n", "line 4 has no path"),
        ("path,class,category\nimg/c.png,a,b\n", "'class', 'category': .*--label-column"),
        ("img/c.png,a,b\n", "--label-column.*'column 3 of 3'"),
        ("label,f0,f1\na,1,2\nb,3,NaN\n", "line 3, 'f1' holds 'NaN'"),
        ("label,f0,f1\na,1,2\nb,3\n", "line 3, 'f1' holds ''"),
        ('label,a,b\nx,"1,200",2\n', "line 2, 'a' holds '1,200'"),
        ("label;f0;f1\nx;0,5;1.400\n", "line 2, 'f1' holds '1.400', which could be thousands"),
        ("path,label\nimg/c.png,a\n./img/c.png,b\n", "c.png' both 'a' and 'b'"),
        ("img/c.png 3 0\n", "--label-column"),
        ("image_id,label,age\n1,a,30\n", "as the data, and this file as --labels"),
        ("label;f0;f1\nx;0,5;1.200,5\n", "line 2, 'f1' holds '1.200,5'"),
        ("1,n/a,a\n1,2,b\n", "line 1, 'column 2 of 3' holds 'n/a'"),
    ],
)
def test_malformed_or_ambiguous_table_raises_with_cause_and_location(write_table, text, message):
    with pytest.raises(BncError, match=rf"d/t\.csv.*{message}"):
        read(write_table(text), labelled=True)


@pytest.mark.usefixtures("listed_images")
def test_numeric_header_and_commented_list_file_are_parsed(write_table):
    dataset = read(write_table("400,410,420,kind\n" + "1,5,2,a\n2,4,1,b\n" * 3), labelled=True)
    assert (dataset.columns, dataset.labels.tolist()) == (["400", "410", "420"], ["a", "b"] * 3)
    file = write_table(
        "# Our list\n#ID: 1:37 Class\nimg/c.png  0.5  mono\nimg/a 1.png  1.0  poly\n"
    )
    with pytest.raises(BncError, match="--label-column"):
        read(file, labelled=True)
    assert read(Data(file, label_column=3), labelled=True).labels.tolist() == ["mono", "poly"]


@pytest.mark.usefixtures("listed_images")
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_encoding_raises_with_remedy(write_table, encoding):
    with pytest.raises(BncError, match="CSV UTF-8"):
        read(write_table(CSV, encoding=encoding), labelled=True)


@pytest.mark.usefixtures("listed_images")
@pytest.mark.parametrize("label", ["grade 1", "3 seater sofa", "7", "type 2 (rare)"])
def test_list_file_label_may_start_or_end_with_a_number(write_table, label):
    file = write_table(f"img/c.png {label}\nimg/a 1.png {label}\n")
    assert read(file, labelled=True).labels.tolist() == [label] * 2


@pytest.mark.usefixtures("listed_images")
@pytest.mark.parametrize("rest", ["3 0", "3 cat 0", "3 0.93", "3   cat"])
def test_list_file_with_several_columns_requires_label_column(write_table, rest):
    file = write_table(f"img/c.png {rest}\nimg/a 1.png {rest}\n")
    with pytest.raises(BncError, match="--label-column"):
        read(file, labelled=True)
    assert read(Data(file, label_column=2), labelled=True).labels.tolist() == ["3", "3"]


@pytest.mark.usefixtures("listed_images")
def test_list_file_may_have_a_header_or_its_path_in_any_column(write_table):
    named = read(write_table("split image class\ntrain img/c.png ash\n"), labelled=True)
    bare = read(
        Data(write_table("1 ash img/c.png\n"), path_column=3, label_column=2), labelled=True
    )
    for dataset in named, bare:
        assert (dataset.images, dataset.labels.tolist()) == (["d/img/c.png"], ["ash"])


@pytest.mark.parametrize("delimiter", ",;\t")
def test_parse_text_table_keeps_blank_lines_and_cells_as_stored(delimiter):
    text = '\ufeffpath|label\r\n\r\na.jpg |"two\nlines"|\'=1\r\n'.replace("|", delimiter)
    rows = [["path", "label"], [], ["a.jpg ", "two\nlines", "'=1"]]
    assert parse_text_table(text.encode(), "t.csv") == (delimiter, rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"path,label\n\xe9,a\n", "CSV UTF-8"), (b'path,label\na,"b\n', "line 2 has a stray quote")],
)
def test_parse_text_table_raises_for_malformed_text(content, message):
    with pytest.raises(BncError, match=rf"t\.csv.*{message}"):
        parse_text_table(content, "t.csv")


def test_every_container_gives_the_same_records_and_columns():
    frame = pd.DataFrame({"path": ["a.jpg", "b.jpg"], "label": ["x, y", ""]})
    frame.to_csv("t.csv", index=False)
    frame.to_csv("t.tsv", index=False, sep="\t")
    frame.to_json("t.jsonl", orient="records", lines=True)
    frame.to_parquet("t.parquet")
    for file in "t.csv", "t.tsv", "t.jsonl", "t.parquet":
        table = read_table(file, Data())
        assert dict(zip(table.header, table.columns, strict=True)) == frame.to_dict("list")
        assert list(iterate_records(Path(file).replace("no-suffix"))) == frame.to_dict("records")


@pytest.mark.parametrize(
    ("text", "cell"), [("=1", "'=1"), ("'=1", "''=1"), (" a", "' a"), ("-1", "-1"), ("'a", "'a")]
)
def test_cell_escaping_is_reversible(text, cell):
    assert (escape_cell(text), unescape_cell(cell)) == (cell, text)
