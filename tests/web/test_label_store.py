"""Edits to the labels file, and the content that they preserve."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from bnc import Classifier
from bnc.errors import BncError
from bnc.inputs import Dataset, attach_labels
from bnc.web.label_store import LabelChange, LabelStore, StaleLabelError, check_labels_file

FILE = Path("labels.csv")


def set_label(store, row, label):
    path = f"field/{row}.tif"
    store.apply_changes([LabelChange(path, label, store.get_labels().get(path))])


def read_masked_text():
    return re.sub(r"[0-9a-f]{16}-\d+", "HASH", FILE.read_bytes().decode())


def test_labels_are_added_corrected_and_removed(open_store):
    store = open_store()
    assert not FILE.exists()
    for row, label in (3, "cat"), (4, "=1+1"), (5, "fox"), (3, "dog"), (5, None):
        set_label(store, row, label)
    assert read_masked_text().splitlines() == [
        "path,label,bnc_fingerprint,bnc_history",
        "field/3.tif,dog,HASH,cat|dog",
        "field/4.tif,'=1+1,HASH,'=1+1",
        "field/5.tif,,HASH,fox|",
    ]
    assert open_store().get_labels() == {"field/3.tif": "dog", "field/4.tif": "=1+1"}


def test_existing_records_columns_and_dialect_are_preserved(open_store):
    lines = [
        "\ufeffWho;Path;Label",
        '"a;\r\nb";field/1.tif;',
        "bo;field/9.tif;fox",
        "cy;field/2.tif;cat",
    ]
    FILE.write_bytes("\r\n".join(lines).encode())
    store = open_store()
    assert store.get_labels() == {"field/9.tif": "fox", "field/2.tif": "cat"}
    for row, label in (1, "dog"), (2, None), (3, "cat"):
        set_label(store, row, label)
    assert read_masked_text() == (
        f"{lines[0]};bnc_fingerprint;bnc_history\r\n{lines[1]}dog;HASH;dog\r\n{lines[2]};HASH;\r\n"
        "cy;field/2.tif;;HASH;cat|\r\n;field/3.tif;cat;HASH;cat\r\n"
    )


def test_external_edits_during_a_review_are_preserved(open_store):
    store = open_store()
    set_label(store, 1, "dog")
    FILE.write_text(FILE.read_text() + "field/2.tif,fox\n")
    set_label(store, 3, "cat")
    expected = {"field/1.tif": "dog", "field/2.tif": "fox", "field/3.tif": "cat"}
    assert store.get_labels() == open_store().get_labels() == expected


def test_a_deleted_row_is_withdrawn_but_an_editors_old_copy_is_refused(open_store):
    store = open_store()
    for row in 1, 2, 3:
        set_label(store, row, "dog")
    FILE.write_text(buffer := re.sub(r"field/1.*\n", "", FILE.read_text()))
    set_label(store, 2, "cat")
    set_label(store, 4, "fox")
    assert store.notice is None
    FILE.write_text(buffer.replace("3.tif,dog", "3.tif,owl"))
    store.reload_file()
    store.write_restored_records()
    expected = {"field/2.tif": "cat", "field/3.tif": "owl", "field/4.tif": "fox"}
    assert open_store().get_labels() == expected
    assert "'field/2.tif', 'field/4.tif' are kept" in store.notice


ROWS, STORES = st.integers(0, 3), st.integers(0, 1)
LABELS = st.sampled_from(["cat", "dog", "=1", "a|b", 'c,"d"', None])


class LabelStoreMachine(RuleBasedStateMachine):
    """Two servers, an editor and a camera act on one file. `expected` has each content's label."""

    def __init__(self):
        super().__init__()
        self.directory = TemporaryDirectory()
        self.file = Path(self.directory.name, "labels.csv")
        self.paths = [str(self.file.with_name(f"{row}.png")) for row in range(4)]
        for path in self.paths:
            Path(path).write_text(path)
        self.dataset = Dataset(self.paths, images=self.paths)
        self.expected, self.old_content = {}, None
        self.stores = [self.open_store(), self.open_store()]

    def open_store(self):
        return LabelStore(self.file, self.dataset, {})

    def teardown(self):
        self.directory.cleanup()

    @rule(store=STORES, labels=st.dictionaries(ROWS, LABELS, min_size=1))
    def apply_current_changes(self, store, labels):
        labels = {self.paths[row]: label for row, label in labels.items()}
        changes = [LabelChange(path, x, self.expected.get(path)) for path, x in labels.items()]
        self.stores[store].apply_changes(changes)
        self.expected = {path: x for path, x in (self.expected | labels).items() if x}

    @rule(store=STORES, row=ROWS, label=LABELS, replaces=LABELS)
    def apply_stale_change(self, store, row, label, replaces):
        path, other = self.paths[row], self.paths[row - 1]
        if replaces != self.expected.get(path):
            valid = LabelChange(other, "fox", self.expected.get(other))
            with pytest.raises(StaleLabelError):
                self.stores[store].apply_changes([valid, LabelChange(path, label, replaces)])

    @rule(store=STORES)
    def restart_server(self, store):
        self.stores[store] = self.open_store()

    @precondition(lambda self: self.file.exists())
    @rule()
    def open_editor(self):
        self.old_content = self.file.read_bytes()

    @rule(store=STORES, is_deleted=st.booleans())
    def save_old_copy_or_delete(self, store, is_deleted):
        for running in self.stores:  # They poll the file.
            running.reload_file()
        if is_deleted or not self.old_content:
            self.file.unlink(missing_ok=True)
        else:
            self.file.write_bytes(self.old_content)
        self.stores[store].reload_file()
        self.stores[store].write_restored_records()

    @rule(row=ROWS)
    def replace_picture(self, row):
        Path(self.paths[row]).write_text(Path(self.paths[row]).read_text() + "new")
        self.expected.pop(self.paths[row], None)
        self.stores = [self.open_store(), self.open_store()]

    @rule(row=ROWS)
    def swap_pictures(self, row):
        paths = self.paths[row], self.paths[row - 1]
        for path, text in zip(paths[::-1], [Path(x).read_text() for x in paths], strict=True):
            Path(path).write_text(text)
        swapped = dict(zip(paths, paths[::-1], strict=True))
        self.expected = {swapped.get(path, path): x for path, x in self.expected.items()}
        self.stores = [self.open_store(), self.open_store()]

    @invariant()
    def check_every_reader_agrees(self):
        assert self.open_store().get_labels() == self.expected
        if self.file.exists():
            labels = attach_labels(self.dataset, self.file).labels
            assert {self.paths[row]: label for row, label in labels.items()} == self.expected


TestLabelStore = LabelStoreMachine.TestCase
TestLabelStore.settings = settings(
    max_examples=25, stateful_step_count=25, derandomize=True, deadline=None, database=None
)


@pytest.mark.parametrize(
    "initial_content", ["", "path,label\nfield/0.tif,cat\n", "path,label\n../field/0.tif,cat\n"]
)
def test_adapt_reads_a_labels_file_in_another_directory(open_store, initial_content):
    Path("out").mkdir()
    Path("out/labels.csv").write_text(initial_content)
    set_label(open_store("out/labels.csv"), 1, "dog")
    adapted = Classifier.load("studio.model").adapt("field.npz", labels="out/labels.csv")
    assert adapted.adaptation_.n_labelled == 1 + bool(initial_content)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("labels.xlsx", b"", "a .csv or a .tsv"),
        ("labels.csv", b"field/1.tif,dog\n", "must name the columns"),
        ("labels.csv", b"path,label\nfield/1.tif,caf\xe9\n", "not UTF-8"),
        ("labels.csv", b'path,label\n"field/1.tif,dog\nfield/2.tif,fox\n', "stray quote"),
    ],
)
def test_a_file_that_cannot_be_rewritten_losslessly_is_rejected(workspace, name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(BncError, match=cause):
        check_labels_file(Path(name))
