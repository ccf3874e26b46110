import numpy as np
import pandas as pd
import pytest

from bnc.errors import BncError
from bnc.inputs import ClassDescription, read_classes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mug\r\n\r\n kettle \r\n", {"mug": (), "kettle": ()}),
        ('\ufefflabel\nmug\n"a, b"\n', {"mug": (), "a, b": ()}),
        ("tench, Tinca tinca\ntarget\n", {"tench, Tinca tinca": (), "target": ()}),
        (
            'label,description\nmug,"tall, with a handle"\njug\n',
            {"mug": ["tall, with a handle"], "jug": ()},
        ),
        ("Kind;Label\napple;Gala\npear;Anjou\n", {"Gala": ["", "apple"], "Anjou": ["", "pear"]}),
    ],
)
def test_class_file_is_parsed(write_table, text, expected):
    assert read_classes(write_table(text)) == {
        name: ClassDescription(*x) for name, x in expected.items()
    }


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("csv", "id,category\n2,no\n0,red\n1,dark green\n"),
        ("csv", "id,name\n2.0,no\n0.0,red\n1.0,dark green\n"),
        ("csv", "label,name\n2,no\n0,red\n1,dark green\n"),
        ("csv", "species;idx\nno;3\nred;1\ndark green;2\n"),
        ("csv", ",0\n0,red\n1,dark green\n2,no\n"),
        ("csv", '"red",\n"dark green",\n"no",\n'),
        ("csv", "no,2\nred,0\ndark green,1\n"),
        ("csv", "Class\nred\ndark green\nno\n"),
        ("csv", "Our classes\nlabel\nred\ndark green\nno\n"),
        ("csv", "Our classes,\nlabel,description\nred,\ndark green,\nno,\n,\n"),
        ("csv", "sep=;\nlabel;description\nred;\ndark green;\nno;\n"),
        ("txt", "Classes of 2026\n\nlabel\nred\ndark green\nno\n"),
        ("txt", "# exported, by hand\nlabel,description\nred,\ndark green,\nno,\n"),
        ("txt", "# exported\nred\ndark green\nno\n"),
        ("txt", "0 red\n1 dark green\n2 no\n"),
        ("txt", "3. no\n1. red\n2. dark green\n"),
        ("txt", "2: no\n0: red\n1: dark green\n"),
        ("txt", "no 2\nred 0\ndark green 1\n"),
        ("txt", "{2: 'no',\n 0: 'red',\n 1: 'dark green'}"),
        ("txt", "['red', 'dark green', 'no']"),
        ("json", '["red", "dark green", "no"]'),
        ("json", '{"2": "no", "0": "red", "1": "dark green"}'),
        ("json", '{"dark green": 1, "no": 2, "red": 0}'),
        ("json", '{"id2label": {"0": "red", "1": "dark green", "2": "no"}, "label2id": {}}'),
        (
            "json",
            '{"0": ["n00000001", "red"], "1": ["n00000002", "dark green"],'
            ' "2": ["n00000003", "no"]}',
        ),
        (
            "json",
            '[{"id": 3, "name": "no"}, {"id": 1, "name": "red"}, {"id": 2, "name": "dark green"}]',
        ),
        ("jsonl", '{"label": "red"}\n{"label": "dark green"}\n{"label": "no"}\n'),
        ("yaml", "path: data\nnames:\n  0: red\n  1: dark green\n  2: no\n"),
    ],
)
def test_every_layout_gives_the_classes_in_index_order(write_table, suffix, text):
    classes = read_classes(write_table(text, f"classes.{suffix}"))
    assert list(classes.items()) == [(x, ClassDescription()) for x in ("red", "dark green", "no")]


@pytest.mark.parametrize(
    "names",
    [
        ["grade 1", "grade 2"],
        ["grade 0", "grade 1"],
        ["5 euro", "10 cents"],
        ["1 star", "2 star"],
        ["cap", "label", "bottle"],
        ["name", "date"],
        ["#1", "#2"],
        ["cap", "label, tag"],
        ["7", "3"],
        ["[blank]", "[text]"],
    ],
)
def test_names_that_resemble_indices_or_headers_are_kept(write_table, names):
    assert list(read_classes(write_table("\n".join(names), "classes.txt"))) == names


def test_python_mapping_with_indices_sets_the_order():
    for mapping in {"7": 1, "3": 0}, {1: "7", 0: "3"}, {"7": np.int64(1), "3": np.int64(0)}:
        assert read_classes(mapping) == {"3": ClassDescription(), "7": ClassDescription()}
        assert list(read_classes(mapping)) == ["3", "7"]
    assert read_classes({1: "a", 2: "b"}).first_index == 1
    described = {0: ClassDescription("a ring"), 1: ClassDescription("a stroke")}
    assert read_classes(described) == {str(key): x for key, x in described.items()}


def test_classes_are_read_from_python_objects_and_parquet():
    described = {"mug": ClassDescription("for tea"), "jug": ClassDescription()}
    frame = pd.DataFrame({"label": ["mug", "jug"], "description": ["for tea", None]})
    frame.to_parquet("classes.parquet")
    for source in {"mug": "for tea", "jug": None}, frame, "classes.parquet", described:
        assert read_classes(source) == described
    assert list(read_classes(np.array(["mug", "jug"]))) == ["mug", "jug"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n0,mug\n2,jug\n", "must count from 0 or 1, but lack '1'"),
        ('{"mug": 0, "jug": null}', "without an index"),
        ("id,label\n0,mug\n,jug\n", "without an index"),
        ("0,mug\n0,jug\n", "but lack '1'"),
        ('{"mug": {"size": 1}, "jug": "tall", "cup": {}}', "must hold names"),
        ("{mug: [}", "cannot read"),
        ("mug\n", "two classes or more"),
        ("Mug\nmug\n", "repeats a class"),
        ("label,description\nmug,tall, with a handle\njug,\n", "quote marks"),
        ("label,description\n,tall\nmug,\njug,\n", "no label"),
        ("thing,description\nmug,\njug,\n", "no column 'label'"),
    ],
)
def test_invalid_class_file_raises(write_table, text, message):
    with pytest.raises(BncError, match=message):
        read_classes(write_table(text))


def test_unbalanced_quote_raises_instead_of_merging_classes(write_table):
    with pytest.raises(BncError, match="line 3 has a stray quote"):
        read_classes(write_table('label,description\ncup,\nmug,"tall\njug,wide\n'))
