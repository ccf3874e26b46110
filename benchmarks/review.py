"""Count the actions that 200 labels take in `bnc review`, and time each next screen.

    python -m benchmarks.review SOURCE.npz TARGET.npz [SOURCE.npz TARGET.npz]... [--record]

The files are labelled data from `bnc embed`, and each target's images must be at their paths.
Chromium answers with the true labels, through the page's own keys and buttons.
"""

import argparse
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from playwright.sync_api import Page, sync_playwright

import bnc
from benchmarks.hardware import describe_hardware, get_python_version
from benchmarks.results import Table, record_table

LABEL_COUNT = 200
MODES = "One at a time", "Many at once"
METHOD = (
    f"Keystrokes and clicks for {LABEL_COUNT} labels, by a script that knows the true labels, and "
    "the accuracy in % on the unlabelled images afterwards. The delay is wall-clock time from a "
    "key press until the next screen's images have loaded, in seconds: the median and the maximum."
)
HEADER = ["target", "mode", "actions", "accuracy before / after", "delay"]
# Records the time from each key press until the images on display have changed, and have loaded.
TIMER_SCRIPT = """
window.delays = [];
const listImages = () => [...document.querySelectorAll("#labeller img, #grid img")]
    .filter((image) => image.checkVisibility());
const listSources = () => listImages().map((image) => image.src).join();
addEventListener("keydown", (event) => {
    if (!/^(Enter|[1-9])$/.test(event.key)) return;
    const before = listSources();
    const timer = setInterval(() => {
        const hasLoaded = listImages().length && listImages().every((image) => image.complete);
        if (!hasLoaded || listSources() === before) return;
        clearInterval(timer);
        delays.push((performance.now() - event.timeStamp) / 1000);
    }, 5);
}, true);
"""


def main() -> None:
    """Print the table, and optionally record it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="pairs of a source and a target")
    parser.add_argument("--mode", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--record", action="store_true", help="write the table to the docs")
    arguments, rows = parser.parse_args(), []
    options = [
        f"--disable-{name}" for name in ("background-networking", "component-update", "sync")
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options)
        for source, target in batched(arguments.files, 2, strict=True):
            for mode in arguments.mode:
                with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
                    rows.append(measure_review(page, source, target, mode))
                print(" | ".join(rows[-1]), flush=True)
    if arguments.record:
        command = "python -m benchmarks.review SOURCE.npz TARGET.npz ..."
        table = Table(METHOD, command, describe_hardware(), get_python_version(), HEADER, rows)
        record_table("review.actions", table)


def measure_review(page: Page, source: Path, target: Path, mode: str) -> list[str]:
    """Label one target in one mode, and return its row of the table."""
    with np.load(target) as data:
        paths, labels = data["paths"], data["y"]
    with TemporaryDirectory() as directory:
        initial, output = Path(directory, "source.model"), Path(directory, "target.model")
        bnc.Classifier().fit(source).save(initial)
        with run_review(initial, target, output) as url:
            page.add_init_script(TIMER_SCRIPT)
            page.goto(url)
            page.wait_for_selector("#labeller img")
            page.get_by_role("button", name=mode).click()
            is_grid = mode == "Many at once"
            rows, action_count = label_images(page, labels, is_grid)
            delays = page.evaluate("delays")
        models = bnc.load(initial).adapt(target), bnc.load(output)
    scores = [np.delete(model.predict(target) == labels, rows).mean() for model in models]
    return [
        f"{target.stem}, {len(paths):,} images",
        mode.lower(),
        f"{(action_count + is_grid) * LABEL_COUNT / len(rows):.0f}",
        " / ".join(f"{100 * score:.1f}" for score in scores),
        f"{np.median(delays):.2f} / {max(delays):.2f}",
    ]


@contextmanager
def run_review(model: Path, target: Path, output: Path) -> Iterator[str]:
    """Yield the URL of a review, and then wait for its final model."""
    command = [sys.executable, "-m", "bnc", "review", model, target, "-o", output, "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()


def label_images(page: Page, labels: np.ndarray, is_grid: bool) -> tuple[list[int], int]:
    """Give at least `LABEL_COUNT` labels. Return their rows, and the number of actions."""
    rows, action_count, screen_count = [], 0, 0
    while len(rows) < LABEL_COUNT or (is_grid and page.is_visible("#labeller")):
        if is_grid and page.is_visible("#grid"):
            page.wait_for_function("() => document.querySelector('.cell')")
            page.wait_for_function("() => !document.querySelector('.cell:not(.seen)')")
            name = page.inner_text("#confirm span").partition(" as ")[2]
            for cell in page.locator(".cell").all():
                if labels[row := int(cell.get_attribute("data-row"))] == name:
                    rows.append(row)
                else:
                    cell.click()
                    action_count += 1
            keys = ["Enter"]
        else:
            page.wait_for_function("() => document.querySelector('#labeller img').complete")
            rows.append(int(page.get_attribute("#labeller img", "src").split("/")[-1]))
            keys = select_keys(page, labels[rows[-1]])
        for key in keys:
            page.keyboard.press(key)
        action_count, screen_count = action_count + len(keys), screen_count + 1
        page.wait_for_function("count => delays.length >= count", arg=screen_count)
    return rows, action_count


def select_keys(page: Page, label: str) -> list[str]:
    """Return the label's digit, or else the shortest prefix that finds it and Enter."""
    if label in (options := page.locator("#labeller .options span").all_inner_texts()):
        return [str(options.index(label) + 1)]
    classes = page.evaluate("fetch('state').then(x => x.json()).then(x => x.classes)")
    find_first = "([classes, query]) => searchClasses(classes, query)[0]"
    prefixes = (label[:length] for length in range(1, len(label) + 1))
    return [*next(x for x in prefixes if page.evaluate(find_first, [classes, x]) == label), "Enter"]


if __name__ == "__main__":
    main()
