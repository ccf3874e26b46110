"""The review in headless Chromium."""

from pathlib import Path

import pytest

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture
def page(open_page, server):
    page = open_page(server.url, 1280, 720)
    expect(page.locator("#labeller .default")).to_be_visible()
    return page


def get_current_path(page):
    return page.inner_text("#labeller code")


def press_and_advance(page, *keys):
    """Press `keys`, wait for the next image, and return the path of the previous one."""
    path = get_current_path(page)
    page.locator("#labeller img").evaluate("image => image.decode()")
    for key in keys:
        page.keyboard.press(key)
    expect(page.locator("#labeller code")).not_to_have_text(path)
    return path


def read_saved_labels():
    rows = (line.split(",") for line in Path("labels.csv").read_text().splitlines()[1:])
    return {path: label for path, label, *_ in rows if label}


def test_keys_label_search_skip_and_undo(page):
    assert "labels.csv" in page.inner_text("aside")
    width = page.locator("#labeller img").evaluate(
        "image => image.decode().then(() => image.naturalWidth)"
    )
    assert get_current_path(page) == f"field/{width - 20}.tif"
    second_option = page.locator("#labeller .options span").nth(1).inner_text()
    first = press_and_advance(page, "2")
    skipped = press_and_advance(page, "ArrowRight")
    third = press_and_advance(page, "F", "o", "Enter")
    assert read_saved_labels() == {first: second_option, third: "fox"}
    page.reload()
    expect(page.get_by_role("status")).to_have_text("2 labels in the model")
    assert get_current_path(page) not in (first, skipped, third)
    press_and_advance(page, "ArrowLeft")
    assert (get_current_path(page), read_saved_labels()) == (third, {first: second_option})
    press_and_advance(page, "ArrowLeft")
    assert get_current_path(page) == skipped
    press_and_advance(page, *"owl", "ArrowDown", "Enter")
    assert read_saved_labels() == {first: second_option, skipped: "owl"}


def test_the_interval_and_the_sections_update_after_adaptation(page, session):
    page.mouse.wheel(0, 800)
    page.locator("#uncertain .thumbnail").first.click()
    expect(page.get_by_role("dialog")).to_be_visible()
    path = page.locator("#viewer code").inner_text()
    page.locator("#viewer").get_by_role("button", name="fox").click()
    expect(page.locator("#viewer .message")).to_have_text("Saved as fox.")
    page.keyboard.press("Escape")
    expect(page.locator("#stale")).to_be_visible(timeout=30_000)
    assert read_saved_labels() == {path: "fox"}
    estimate = session.get_state().content.estimate
    assert page.inner_text("#progress .interval").startswith(f"{estimate.low:.0%} to")
    page.get_by_role("button", name="Update").click()
    expect(page.locator("#stale")).to_be_hidden()
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_failed_save_shows_an_error_and_keeps_the_current_image(page, server):
    path = get_current_path(page)
    page.locator("#labeller img").evaluate("image => image.decode()")
    Path("labels.csv").mkdir()
    page.keyboard.press("1")
    expect(page.locator("#labeller .message")).to_contain_text("Not saved")
    server.stop()
    page.keyboard.press("1")
    expect(page.locator("#labeller .message")).to_contain_text("this review has ended")
    assert get_current_path(page) == path
