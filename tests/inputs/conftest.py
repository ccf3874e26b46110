from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def create_files():
    """Return a function that creates empty files. The reader never opens an image."""

    def create_empty_files(*paths):
        for path in map(Path, paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    return create_empty_files


@pytest.fixture
def write_table():
    """Return a function that writes text with its line terminators unchanged."""

    def write_text(text, name="d/t.csv", encoding="utf-8"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text.encode(encoding))
        return name

    return write_text


@pytest.fixture
def listed_images(create_files):
    """Create the images that the tables in `d` refer to."""
    create_files("d/img/a 1.png", "d/img/é.png", "d/img/c.png")


@pytest.fixture
def new_images(create_files):
    """Create the directory `new`, with the classes `a` and `b`."""
    create_files("new/a/001.jpg", "new/a/002.jpg", "new/b/img 7.jpg")
