"""What both pages must do in Chromium and in Firefox, on a laptop and on a phone."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from browsers import wait_until

from bnc import Classifier, cli
from bnc.web.report import render_report

PHONE = 360, 700
LAPTOP = 1280, 720


def parse_labels(text):
    return {row["path"]: row["label"] for row in csv.DictReader(io.StringIO(text)) if row["label"]}


def read_labels(file="labels.csv"):
    return parse_labels(Path(file).read_text()) if Path(file).exists() else {}


def answer(tab, *keys):
    """Press `keys`, wait for the next image, and return the path of the previous one."""
    path = tab.wait_for_image()
    tab.press(*keys)
    wait_until(lambda: tab.get_text("#labeller code") != path, "the next image")
    return path


@pytest.fixture
def open_report(open_tab, tmp_path):
    def open_content(content, size=LAPTOP):
        (tmp_path / "report.html").write_text(render_report(content), encoding="utf-8")
        return open_tab((tmp_path / "report.html").as_uri(), *size)

    return open_content


def test_a_second_tab_cannot_skip_overwrite_or_undo_the_first_tabs_answer(open_tab, server):
    first, second = open_tab(server.url, *LAPTOP), open_tab(server.url, *LAPTOP)
    path = second.wait_for_image()
    first.activate()
    assert answer(first, *"fox", "Enter") == path
    second.activate()
    second.press(*"dog", "Enter")
    second.wait_for_text("#labeller .message", "was changed elsewhere, and is now labelled fox")
    second.press("Escape")
    answer(second, "ArrowRight")
    answer(second, "ArrowLeft")
    assert read_labels() == {path: "fox"}
    answer(second, *"dog", "Enter")  # It now shows the label that it replaces.
    first.activate()
    first.press("ArrowLeft")
    first.wait_for_text("#labeller .message", "is now labelled dog")
    assert read_labels() == {path: "dog"}


def test_a_double_click_labels_one_image_and_a_typo_leaves_with_its_label(open_tab, server):
    tab = open_tab(server.url, *LAPTOP)
    path = tab.wait_for_image()
    tab.click("#labeller .default", count=2)
    tab.wait_for_text("#count", "1 label in the model")
    assert list(read_labels()) == [path]
    tab.wait_for_image()
    tab.press(*"owl")
    tab.click("#labeller .secondary")
    tab.wait_for_text("#count", "2 labels")
    answer(tab, "ArrowLeft")
    assert sorted(tab.query("#labeller .options span", "node.innerText")) == ["cat", "dog", "fox"]


def test_a_killed_server_loses_nothing_and_the_old_tab_says_what_to_do(open_tab, start_review):
    process, url = start_review()
    tab = open_tab(url, *PHONE)
    path = answer(tab, *"fox", "Enter")
    process.kill()
    tab.wait_for_text("#error", "open the new address")
    assert tab.is_on_first_screen("#error")
    assert read_labels("out/field.labels.csv") == {f"../{path}": "fox"}


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_a_grid_labels_the_confirmed_images_and_asks_about_the_wrong_one(open_tab, server, size):
    tab = open_tab(server.url, *size)
    tab.wait_for_image()
    assert tab.is_on_first_screen("#summary h1, #summary .advice, #labeller .default")
    tab.click('[data-mode="grid"]')
    tab.wait_for_text("#confirm", "Confirm 10 as")
    name, paths = tab.get_text("#confirm span").split()[-1], tab.query(".cell", "node.title")
    assert tab.is_on_first_screen("#confirm")
    assert tab.evaluate("document.documentElement.scrollWidth") <= size[0]
    tab.click(".cell", index=2, count=2)
    tab.press("Enter", "Enter")
    assert tab.wait_for_image() == paths[2]
    assert read_labels() == dict.fromkeys(paths[:2] + paths[3:], name)
    tab.press("ArrowLeft")
    tab.wait_for_text("#confirm", f"Confirm 9 as {name}")
    assert read_labels() == {}
    tab.click("#confirm")
    tab.wait_for_image()
    tab.press("2")
    tab.wait_for_text("#confirm", "Confirm 10 as")
    assert tab.get_text("#confirm span").split()[-1] != name
    assert len(read_labels()) == 10


def test_a_grid_does_not_label_an_image_that_is_off_screen_or_unreadable(open_tab, server):
    for row in 3, 4, 5:
        Path(f"field/{row}.tif").unlink()
    tab = open_tab(server.url, 360, 420)
    tab.wait_for_text("#count", "0 labels")
    tab.click('[data-mode="grid"]')
    tab.wait_for_text("#confirm", "Confirm")
    centre = "node.getBoundingClientRect().y + node.offsetHeight / 2"
    visible = set(tab.query(".cell", f"{centre} < innerHeight && node.title")) - {False}
    tab.evaluate("document.getElementById('confirm').click()")
    labels = wait_until(read_labels)
    assert len(visible) < 10
    assert labels.keys() <= visible - {f"field/{row}.tif" for row in (3, 4, 5)}


def test_the_gate_is_passed_on_a_random_sample_without_leaving_the_page(open_tab, server):
    tab = open_tab(server.url, *PHONE)
    tab.wait_for_image()
    tab.click('[data-mode="sample"]')
    tab.click("#requirement")
    tab.press("6", "0", "Enter")
    answer(tab, "1")
    tab.wait_for_text("#summary h1", "not shown to meet")
    for _ in range(7):
        answer(tab, "1")
    tab.wait_for_text("#summary", "You can use it.")
    assert (len(read_labels("sample.csv")), read_labels()) == (8, {})
    assert tab.get_text("#count") == "0 labels in the model"


def test_a_report_refuses_a_stale_tab_and_keeps_its_position(open_report, make_content):
    first, second = open_report(make_content()), open_report(make_content())
    for tab, keys in (first, ["2"]), (second, ["1"]):
        tab.activate()
        tab.click('a[href="#label"]')
        tab.press(*keys)
    second.wait_for_text("#labeller .message", "was changed elsewhere")
    saved = parse_labels(second.download("#save"))
    assert list(saved) == ["field/0.png"]
    assert saved["field/0.png"] != "cat"
    second.click("#uncertain .thumbnail", index=11, count=2)
    assert second.get_text("#position") == "12 of 24"
    assert second.get_text("#count") == "1 answer"
    second.press("ArrowRight", "1", "ArrowRight")
    assert second.get_text("#position") == "14 of 24"
    second.press("Escape")
    wait_until(lambda: second.query("#uncertain .thumbnail", "node.matches(':focus')")[13])


def test_a_confused_pair_and_a_cell_open_all_their_images(open_report, make_content):
    content = make_content(87, labels=np.array(["cat", "dog", "owl"] * 29), suggested_rows=[])
    tab = open_report(content, PHONE)
    assert tab.is_on_first_screen("#verdict h1, #verdict .advice")
    tab.click(".confusions button")
    paths = set()
    for _ in range(29):
        paths.add(tab.wait_for_image("#viewer"))
        tab.press("ArrowRight")
    assert tab.get_text("#position") == "29 of 29: owl taken for fox"
    assert paths == {f"field/{row}.png" for row in range(2, 87, 3)}
    tab.press("Escape")
    tab.click(".matrix .correct button")
    assert tab.get_text("#position") == "1 of 29: cat, predicted rightly"


def test_a_digit_selects_its_own_class_and_a_near_miss_is_found(open_report, make_content):
    tab = open_report(make_content(12, [*"0123456789", "20", "banana"]))
    tab.click('a[href="#label"]')
    tab.press("1", "0", "2", "0", "Enter", *"bananna", "Enter")
    assert list(parse_labels(tab.download("#save")).values()) == ["1", "0", "20", "banana"]


@pytest.mark.parametrize("is_learnt", [False, True], ids=["in labels.csv", "in the model"])
def test_answers_outlive_a_new_report_but_give_way_to_a_correction(open_tab, workspace, is_learnt):
    def open_new_report(model, data):
        assert cli.run(["report", model, data, "-o", "report.html"]) == 0
        return open_tab(Path("report.html").resolve().as_uri(), *LAPTOP)

    tab = open_new_report("studio.model", "field.npz")
    tab.click('a[href="#label"]')
    corrected = answer(tab, *"cat", "Enter")
    Path("labels.csv").write_text(tab.download("#save").replace(",cat,", ",dog,"))
    unsaved = answer(tab, *"fox", "Enter")
    classifier = Classifier.load("studio.model")
    (classifier.adapt("field.npz", labels="labels.csv") if is_learnt else classifier).save("next")
    if is_learnt:
        Path("labels.csv").unlink()
    with np.load("field.npz") as old:
        features, paths = np.vstack([old["X"][:1] + 1, old["X"]]), ["field/new.tif", *old["paths"]]
    Path("field/new.tif").write_bytes(Path("field/0.tif").read_bytes() + b"\0")
    np.savez("field.npz", X=features, paths=paths)
    tab = open_new_report("next", str(Path("field.npz").resolve()))
    assert corrected in tab.get_text("#notice")
    assert parse_labels(tab.download("#save")) == {corrected: "dog", unsaved: "fox"}
