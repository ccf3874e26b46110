"""Adaptation in the background thread."""

import threading
from pathlib import Path

import numpy as np
import pytest
import samples
from browsers import wait_until

from bnc import Classifier
from bnc.backbones import RuntimeConfig
from bnc.errors import BncError
from bnc.web.label_store import LabelChange, StaleLabelError
from bnc.web.session import ReviewModel, ReviewSession


def set_label(session, row, label, replaces=None, **options):
    session.apply_changes([LabelChange(f"field/{row}.tif", label, replaces)], **options)


def open_session(model="studio.model", labels="labels.csv", output="field.model", data="field.npz"):
    review_model = ReviewModel(Path(model), [Path(data)], Path(output), RuntimeConfig())
    return ReviewSession(review_model, Path(labels), Path("sample.csv"))


def count_saved_labels(file="field.model"):
    return len(Classifier.load(file).model_.history)


def test_labels_set_during_an_adaptation_do_not_block_and_are_batched(
    session, review_model, monkeypatch
):
    started, released, label_counts = threading.Event(), threading.Event(), []
    adapt = review_model.adapt

    def adapt_after_release(labels, *arguments):
        label_counts.append(len(labels))
        started.set()
        assert released.wait(30)
        return adapt(labels, *arguments)

    monkeypatch.setattr(review_model, "adapt", adapt_after_release)
    set_label(session, 0, "dog")
    assert started.wait(30)
    for row in 3, 6, 9:
        set_label(session, row, "dog")
    assert session.get_state().is_adapting
    released.set()
    assert not session.close().is_adapting
    assert label_counts == [1, 4]
    expected = Classifier.load("studio.model").adapt("field.npz", labels="labels.csv")
    saved = Classifier.load("field.model")
    np.testing.assert_allclose(
        saved.predict_proba("field.npz"), expected.predict_proba("field.npz")
    )


def test_removing_a_label_restores_the_model(session):
    before = Classifier.load("field.model").predict_proba("field.npz")
    set_label(session, 0, "dog")
    set_label(session, 0, None, "dog")
    session.close()
    np.testing.assert_allclose(Classifier.load("field.model").predict_proba("field.npz"), before)


def test_every_row_is_queued_once(session):
    queued = []
    while queue := session.get_state().queue:
        queued.append(queue[0])
        if len(queued) % 5:
            session.defer_rows({queue[0]: True}, {})
        else:
            set_label(session, queue[0], "cat")
    assert sorted(queued) == list(range(30))


def test_a_failed_adaptation_is_reported_and_the_label_is_kept(session, review_model, monkeypatch):
    def raise_error(*_):
        raise BncError("the disk is full")

    monkeypatch.setattr(review_model, "adapt", raise_error)
    set_label(session, 0, "dog")
    assert session.close().error.endswith("the disk is full")
    assert "field/0.tif,dog" in Path("labels.csv").read_text()


def test_an_image_listed_twice_is_one_row(workspace):
    review_model = ReviewModel(
        Path("studio.model"), [Path("field.npz")] * 2, Path("field.model"), RuntimeConfig()
    )
    assert len(review_model.paths) == 30


def test_labelled_images_outside_the_data_are_used_but_never_shown(workspace, tiny_backbone):
    studio, field = samples.write_photos(Path(), per_class=4)
    Classifier(tiny_backbone).fit(studio).save("photos.model")
    (field / "damaged.png").write_text("no image")
    outside = studio / "red/0.png"
    Path("labels.csv").write_text(f"path,label\n{outside},blue\n{field}/damaged.png,red\n")
    state = open_session("photos.model", data=field).close()
    assert (len(state.content.images), state.labels) == (12, {})
    expected = Classifier.load("photos.model").adapt(field, labels="labels.csv")
    saved = Classifier.load("field.model")
    np.testing.assert_allclose(
        saved.predict_proba(studio), expected.predict_proba(studio), atol=1e-4
    )


def test_the_first_labels_may_all_be_of_new_classes(session):
    set_label(session, 0, "owl")
    set_label(session, 1, "bat")
    assert session.close().error is None
    assert Classifier.load("field.model").classes_.tolist()[3:] == ["owl", "bat"]


def test_two_reviews_on_one_output_save_every_label(caplog, session):
    caplog.set_level("INFO", "bnc")  # Restores the level, which both sessions' threads change.
    other = open_session()
    threads = [
        threading.Thread(target=lambda s=s, rows=rows: [set_label(s, row, "dog") for row in rows])
        for s, rows in ((session, range(0, 20, 2)), (other, range(1, 20, 2)))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with pytest.raises(StaleLabelError, match="is now labelled dog"):
        set_label(other, 0, "cat")
    assert (session.close().error, other.close().error) == (None, None)
    assert count_saved_labels() == 20


def test_an_edit_after_the_last_answer_reaches_the_final_model(session):
    set_label(session, 0, "dog")
    Path("labels.csv").write_text(Path("labels.csv").read_text() + "field/1.tif,owl\n")
    session.close()
    assert Classifier.load("field.model").classes_.tolist()[3:] == ["owl"]


def test_renaming_the_labels_file_loses_no_label(session):
    for row in range(3):
        set_label(session, row, "dog")
    Path("labels.csv").rename("renamed.csv")
    set_label(session, 3, "cat")
    assert session.close().error is None
    assert count_saved_labels() == len(Path("labels.csv").read_text().splitlines()) - 1 == 4


def test_a_later_round_shows_earlier_labels_and_can_withdraw_them(session):
    for row, label in enumerate(["cat", "dgo", "fox"]):
        set_label(session, row, label)
    session.close()
    later = open_session("field.model", "later.csv", "later.model")
    assert later.get_state().labels == {0: "cat", 1: "dgo", 2: "fox"}
    set_label(later, 1, None, "dgo")
    assert later.get_state().classes == ["cat", "dog", "fox"]
    assert later.close().labels == {0: "cat", 2: "fox"}
    assert count_saved_labels("later.model") == 2
    assert Classifier.load("later.model").classes_.tolist() == ["cat", "dog", "fox"]


def test_a_withdrawal_that_needs_missing_images_is_refused_at_once(session):
    for row in 0, 29:
        set_label(session, row, "dog")
    session.close()
    with np.load("field.npz") as data:
        np.savez("part.npz", X=data["X"][:10], paths=data["paths"][:10])
    later = open_session("field.model", "later.csv", "later.model", "part.npz")
    with pytest.raises(BncError, match="1 labelled dog"):
        set_label(later, 0, None, "dog")
    assert later.close().labels == {0: "dog"}


def test_the_random_sample_is_measured_and_never_trained_on(session):
    rows = session.get_state().sample_queue
    for row in rows:
        set_label(session, row, "cat", is_sample=True)
    set_label(session, rows[0], "dog", "cat")  # A correction stays in the sample.
    wait_until(lambda: not session.get_state().is_adapting)
    assert set(rows).isdisjoint(session.select_grid(60, "cat")[1] + session.get_state().queue)
    state = session.close()
    assert (state.check.n_labelled, state.labels, count_saved_labels()) == (5, {}, 0)
    expected = Classifier.load("field.model").check("field.npz", labels="sample.csv")
    assert state.check.estimate == expected.estimate
