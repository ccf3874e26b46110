import json

import pytest

from bnc.errors import BncError
from bnc.inputs import Data, read, read_labels


def build_task(image, *annotations):
    return {"id": 1, "data": {"scan": image, "label": "imported"}, "annotations": list(annotations)}


def build_annotation(was_cancelled=False, **choices):
    result = [{"from_name": name, "value": {"choices": x}} for name, x in choices.items()]
    return {"was_cancelled": was_cancelled, "result": result}


@pytest.mark.parametrize(
    "document",
    [
        [
            build_task("c.jpg"),
            build_task("a.jpg", build_annotation(pet=["cat"]), build_annotation(pet=["cat"])),
            build_task("b.jpg", build_annotation(True, pet=["cat"]), build_annotation(pet=["dog"])),
        ],
        [
            {"image": "c.jpg"},
            {"image": "a.jpg", "choice": "cat"},
            {"image": "b.jpg", "choice": "dog"},
        ],
        [{"file_name": "a.jpg", "labels": ["cat"]}, {"file_name": "b.jpg", "labels": ["dog"]}],
        {"a.jpg": "cat", "b.jpg": "dog", "c.jpg": None},
        {"a.jpg": {"label": "cat"}, "b.jpg": {"label": "dog"}},
        {"labels": [["a.jpg", "cat"], ["b.jpg", "dog"]]},
        {"file": ["a.jpg", "b.jpg"], "labels": ["cat", "dog"]},
    ],
)
def test_every_json_layout_gives_the_same_labels(write_table, document):
    assert read_labels(write_table(json.dumps(document), "t.json")) == {
        "a.jpg": "cat",
        "b.jpg": "dog",
    }


def test_label_studio_export_with_several_controls_requires_label_column(write_table):
    tasks = [build_task("a.jpg", build_annotation(pet=["cat"], focus=["sharp"]))]
    file = write_table(json.dumps(tasks), "t.json")
    with pytest.raises(BncError, match=r"'pet', 'focus': pass .* --label-column"):
        read_labels(file)
    assert read_labels(Data(file, label_column="pet")) == {"a.jpg": "cat"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps([build_task("a.jpg", build_annotation(pet=["cat", "dog"]))]), "both 'cat' and"),
        ('[{"path": "a.jpg", "label": ["cat", "dog"]}]', "several labels"),
        ('[{"path": "a.jpg",', "cannot read t.json"),
        ('{"path": "a.jpg"}\n{"path": b}', "line 2 column 10"),
        ("[]", "is empty"),
        ("7", "t.json has no labels"),
    ],
)
def test_invalid_json_raises(write_table, text, message):
    with pytest.raises(BncError, match=message):
        read_labels(write_table(text, "t.json"))


@pytest.mark.parametrize("data", ["d", "d/metadata.jsonl"])
def test_metadata_file_labels_its_directory(write_table, create_files, data):
    create_files("d/a.jpg", "d/b.jpg")
    rows = '{"file_name": "a.jpg", "label": 1}\n{"file_name": "b.jpg", "label": 0}\n'
    write_table(rows, "d/metadata.jsonl")
    dataset = read(data, labelled=True)
    assert (dataset.images, dataset.labels.tolist()) == (["d/a.jpg", "d/b.jpg"], [1, 0])
