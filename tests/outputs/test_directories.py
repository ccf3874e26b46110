from contextlib import nullcontext
from pathlib import Path

import pytest

from bnc.errors import BncError
from bnc.inputs import read
from bnc.outputs.directories import sort_into_directories

FILES = ["in/x/a.png", "in/y/a.png", "in/b.png"]
pytestmark = pytest.mark.parametrize("copy", [False, True], ids=["link", "copy"])


@pytest.fixture(autouse=True)
def originals(tmp_path, monkeypatch):
    """Each file holds its own path, and must still do so after every test."""
    monkeypatch.chdir(tmp_path)
    for file in map(Path, FILES):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(file))
    yield
    assert [Path(file).read_text() for file in FILES] == FILES


def read_contents(directory="out"):
    return {
        str(file): file.read_text() for file in Path(directory).rglob("*.png") if file.is_file()
    }


def test_duplicate_file_names_are_numbered_and_sorting_is_idempotent(copy):
    for _ in range(2):
        sort_into_directories("out", FILES, ["cat", "cat", None], copy=copy)
        assert read_contents() == {"out/cat/a.png": FILES[0], "out/cat/a (2).png": FILES[1]}
    assert Path("out/cat/a.png").is_symlink() != copy


def test_existing_file_is_not_replaced(copy):
    Path("out/0").mkdir(parents=True)
    Path("out/0/b.png").write_text("my own")
    sort_into_directories("out", FILES[2:], [0], copy=copy)
    assert read_contents() == {"out/0/b.png": "my own", "out/0/b (2).png": FILES[2]}


def test_class_names_cannot_escape_hide_or_collide(copy):
    names = ["../x", "a/b", "a%2Fb", "..", ".", "/abs", "a\\b", ".hidden", "100%"]
    files = [Path(f"{number}.png") for number in range(len(names))]
    for file in files:
        file.touch()
    sort_into_directories("out", files, names, copy=copy)
    assert {Path(file).parent.parent for file in read_contents()} == {Path("out")}
    assert len(set(read("out", labelled=True).labels)) == len(names)
    assert Path("out/100%").is_dir()


def test_image_is_never_added_to_a_second_class(copy):
    sort_into_directories("out", FILES, ["cat"] * 3, copy=copy)
    before = read_contents()
    with pytest.raises(BncError, match=r"already in .*cat and now belongs in dog"):
        sort_into_directories("out", FILES, ["cat", "dog", "cat"], copy=copy)
    assert read_contents() == before


def test_sorting_into_the_input_directory_is_idempotent(copy):
    for _ in range(3):
        files = read("in", labelled=False).images
        sort_into_directories("in/sorted", files, ["cat"] * len(files), copy=copy)
        assert len(read_contents("in/sorted")) == 3


def test_rows_that_are_not_files_are_rejected_before_any_write(copy):
    with pytest.raises(BncError, match="only image files"):
        sort_into_directories("out", [FILES[0], "7"], ["cat", "cat"], copy=copy)
    assert not Path("out").exists()


def test_class_directories_are_valid_and_distinct_on_windows_and_macos(copy):
    names = ["aux", "CON", "nul.x", "auxiliary", "a", "A"]
    files = [Path(f"{number}.png") for number in range(len(names))]
    for file in files:
        file.touch()
    sort_into_directories("out", files[4:5], names[4:5], copy=copy)
    for _ in range(2):
        sort_into_directories("out", files, names, copy=copy)
        directories = [next(Path("out").glob(f"*/{file}")).parent.name for file in files]
        assert directories == ["%61ux", "%43ON", "%6Eul.x", "auxiliary", "a", "%41"]


def test_symbolic_link_failure_suggests_copy(copy, monkeypatch):
    def raise_privilege_error(*_):
        raise OSError(22, "A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", raise_privilege_error)
    with nullcontext() if copy else pytest.raises(BncError, match=r"privilege .* try --copy"):
        sort_into_directories("out", FILES, ["cat"] * 3, copy=copy)
    assert len(read_contents()) == 3 * copy


def list_images(root):
    return sorted(read(root, labelled=False).images)


def test_sorted_image_is_read_once_after_being_moved_to_another_class(copy):
    sort_into_directories("in/sorted", FILES, ["cat", "cat", "dog"], copy=copy)
    Path("in/sorted/cat/a.png").rename("in/sorted/dog/a.png")
    Path("in/sorted/cat/b.png").write_text("an image that was added by hand")
    assert list_images("in") == sorted([*FILES, "in/sorted/cat/b.png"])
    assert list_images(sorted(Path("in").iterdir())) == list_images("in")  # A shell's `in/*`.
    assert len(list_images("in/sorted")) == 4


def test_images_sorted_in_place_are_read_from_their_class_directories(copy):
    sort_into_directories("in", FILES, ["cat", "y", "dog"], copy=copy)
    assert list_images("in") == ["in/dog/b.png", *FILES[:2]]
