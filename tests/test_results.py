"""The results tables of the docs and the README are generated from benchmarks/results.json."""

import importlib
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.results")


@pytest.fixture
def repository(results, tmp_path):
    for file in ROOT / results.RESULTS_FILE, *results.list_pages():
        copy = tmp_path / file.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    return tmp_path


def read_pages(results, repository):
    pages = results.list_pages(repository)
    return {page.relative_to(repository).as_posix(): page.read_text("utf-8") for page in pages}


def find_stale_pages(results, repository):
    tables, pages = results.load_results(repository), read_pages(results, repository)
    return [name for name, text in pages.items() if results.render_page(text, tables) != text]


def test_no_page_is_stale(results):
    assert not find_stale_pages(results, ROOT), "run `python -m benchmarks.results`"


def test_each_table_is_displayed_exactly_once(results):
    text = "\n".join(read_pages(results, ROOT).values())
    assert Counter(results.BLOCK.findall(text)) == Counter([*results.load_results(), "headline"])


def test_each_table_is_rectangular_and_has_a_method(results):
    for name, table in results.load_results().items():
        assert table.method, name
        assert {len(row) for row in table.rows} == {len(table.header)}, name


def test_each_timing_names_its_hardware_and_python_version(results):
    timings = [table for name, table in results.load_results().items() if name.startswith("speed.")]
    assert timings
    assert all(table.hardware and table.python for table in timings)


@pytest.mark.parametrize("page", ["README.md", "docs/results/accuracy.md"])
def test_an_edited_figure_makes_its_page_stale(results, repository, page):
    figure = results.load_results()["accuracy.shifts"].get_cell("aerial, high to low", "none")
    file = repository / page
    file.write_text(file.read_text("utf-8").replace(figure, "12.3"), "utf-8")
    assert find_stale_pages(results, repository) == [page]


def test_recording_a_table_updates_every_page_that_quotes_it(results, repository):
    before = results.load_results(repository)
    rows = [[label, *["12.345"] * len(cells)] for label, *cells in before["accuracy.shifts"].rows]
    table = replace(before["accuracy.shifts"], rows=rows, hardware='a "test" CPU')

    results.record_table("accuracy.shifts", table, repository)

    assert results.load_results(repository) == before | {"accuracy.shifts": table}
    assert not find_stale_pages(results, repository)
    updated = {name for name, text in read_pages(results, repository).items() if "12.345" in text}
    assert updated == {"README.md", "docs/results/accuracy.md", "docs/results/trust.md"}
