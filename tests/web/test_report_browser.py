"""The report in headless Chromium."""

import csv

import numpy as np
import pytest
from PIL import Image

from bnc.estimation.accuracy import Estimate
from bnc.inputs.tables import unescape_cell
from bnc.web.report import render_report


@pytest.fixture
def open_report(open_page, tmp_path):
    def open_content(content, width=1280):
        (tmp_path / "report.html").write_text(render_report(content), encoding="utf-8")
        return open_page((tmp_path / "report.html").as_uri(), width, 800)

    return open_content


def save_labels(page, directory):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save labels.csv").click()
    download.value.save_as(directory / "labels.csv")
    with (directory / "labels.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["path", "label", "bnc_fingerprint", "bnc_history"]
    return {unescape_cell(path): unescape_cell(label) for path, label, *_ in rows if label}


def start_labelling(page):
    page.get_by_role("link", name="Label a few").click()


def get_section_ids(page):
    return page.locator("header, section").evaluate_all("nodes => nodes.map(node => node.id)")


def test_the_verdict_comes_first_and_every_section_follows(open_report, make_content):
    labels, estimate = (
        ["cat", "dog", "owl"] * 8,
        Estimate(2 / 3, 0.55, 0.8, "small", 24, False, True),
    )
    page = open_report(make_content(labels=np.array(labels), estimate=estimate, unreadable_count=2))
    expected = [
        "verdict",
        "distribution",
        "projection",
        "classes",
        "changed",
        "uncertain",
        "confusion",
        "label",
    ]
    assert get_section_ids(page) == expected
    assert "2 more could not be read" in page.inner_text("#verdict")
    assert page.locator("#changed figure").count() == 6
    assert "owl taken for fox × 8" in page.inner_text("#confusion").replace("\xa0", " ")
    assert "Measured accuracy\n67%" in page.inner_text("#verdict")
    get_width = "async image => { await image.decode(); return image.naturalWidth }"
    last_image = page.locator(".thumbnail img").last
    last_image.scroll_into_view_if_needed()
    assert last_image.evaluate(get_width) == 40


def test_empty_sections_are_omitted(open_report, make_content):
    page = open_report(
        make_content(images=None, unadapted_predictions=None, suggested_rows=[], backbone_name=None)
    )
    assert get_section_ids(page) == [
        "verdict",
        "distribution",
        "projection",
        "classes",
        "uncertain",
        "label",
    ]
    assert "Estimated accuracy\n90%" in page.inner_text("#verdict")
    assert page.locator("img").count() == 0
    assert "image" not in page.inner_text("main")


def test_only_selected_labels_are_saved_and_they_survive_a_reload(
    open_report, make_content, tmp_path
):
    page = open_report(make_content())
    assert page.locator("#save").is_disabled()
    page.keyboard.press("1")  # No image is in view, so this sets no label.
    assert page.locator("#save").is_disabled()
    start_labelling(page)
    page.keyboard.press("1")
    page.locator("#labeller").get_by_role("button", name="fox").click()
    assert save_labels(page, tmp_path) == {"field/0.png": "cat", "field/1.png": "fox"}
    page.reload()
    start_labelling(page)
    for key in "ArrowRight", "2", "ArrowLeft", "1":
        page.keyboard.press(key)
    assert page.get_by_role("status").inner_text() == "3 answers"
    saved = save_labels(page, tmp_path)
    assert saved == {"field/0.png": "cat", "field/1.png": "fox", "field/3.png": "cat"}
    other_data = make_content(paths=[f"other/{row}.png" for row in range(24)])
    assert open_report(other_data).locator("#save").is_disabled()


def test_a_misclassified_image_is_marked_and_can_be_enlarged_located_and_corrected(
    open_report, make_content, tmp_path
):
    labels = np.array(["cat", "dog", "fox"] * 8)
    labels[10] = "fox"
    page = open_report(make_content(labels=labels, images=[Image.new("RGB", (2000, 1000))] * 24))
    thumbnail = page.locator("#classes .misclassified")
    assert thumbnail.get_attribute("aria-label") == "field/10.png: wrong, it is fox"
    thumbnail.click()
    viewer = page.get_by_role("dialog")
    assert viewer.locator("code").inner_text() == "field/10.png"
    assert (
        viewer.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)")
        == 800
    )
    page.keyboard.press("ArrowRight")
    assert viewer.locator("code").inner_text() != "field/10.png"
    page.keyboard.press("ArrowLeft")
    for _ in range(2):  # Selecting the same class again must not remove the label.
        viewer.get_by_role("button", name="fox").click()
        page.keyboard.press("Escape")
        assert save_labels(page, tmp_path) == {"field/10.png": "fox"}
        thumbnail.click()
    viewer.get_by_role("button", name="Remove my answer").click()
    page.keyboard.press("Escape")
    assert save_labels(page, tmp_path) == {}  # The file records the withdrawal.


def test_special_characters_are_escaped_on_the_page_and_in_the_csv(
    open_report, make_content, tmp_path
):
    names = ["</script><script>document.title=1</script>", "=1+1", 'a,"b";c', "<img src=x>é猫"]
    paths = [f"{name}.png" for name in names]
    page = open_report(make_content(4, names, paths=paths, labels=np.array(names[::-1])))
    assert page.title() == "bnc report"
    assert page.locator("#distribution .name").all_inner_texts().count(names[0]) == 1
    start_labelling(page)
    page.keyboard.type("1111")
    assert save_labels(page, tmp_path) == dict(zip(paths, names, strict=True))
    assert "'=1+1.png,'=1+1," in (tmp_path / "labels.csv").read_text(encoding="utf-8")


def test_any_of_1000_classes_can_be_found_or_a_new_one_added(open_report, make_content, tmp_path):
    classes = [f"Café_{number}" for number in range(1000)]
    content = make_content(1000, classes, labels=np.array(classes[::-1]))
    page = open_report(content)
    assert (tmp_path / "report.html").stat().st_size < 10_000_000
    start_labelling(page)
    page.keyboard.type("cafe 99\n")
    page.keyboard.type("tea room\n")  # Enter alone never turns a typo into a class.
    assert page.get_by_role("status").inner_text() == "1 answer"
    page.keyboard.press("ArrowDown")
    page.keyboard.type("\n1")
    saved = save_labels(page, tmp_path)
    assert saved == {"field/0.png": "Café_99", "field/1.png": "tea room", "field/2.png": "Café_2"}


def test_buttons_have_unique_accessible_names_and_the_focus_is_never_covered(
    open_report, make_content
):
    page = open_report(make_content(suggested_rows=range(24)), width=360)
    names = page.locator("#label").aria_snapshot().splitlines()
    buttons = [line.strip() for line in names if line.strip().startswith("- button")]
    assert len(set(buttons)) == len(buttons) > 24
    is_on_top = """() => {
        const { x, y, width } = document.activeElement.getBoundingClientRect();
        return document.activeElement.contains(document.elementFromPoint(x + width / 2, y + 2));
    }"""
    page.locator("#label .thumbnail").last.focus()
    for _ in range(50):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(is_on_top)


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_never_scrolls_horizontally(open_report, make_content, width):
    classes = [f"{'long' * 30}{number}" for number in range(45)]
    page = open_report(make_content(90, classes, labels=np.array(classes[::-1] * 2)), width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
