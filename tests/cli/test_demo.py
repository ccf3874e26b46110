"""The digit images that `bnc demo` writes."""

from collections import Counter

import numpy as np
import pytest
from PIL import Image

from bnc.cli.demo import write_digits
from bnc.errors import BncError


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("digits"), full=True)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.glob("*/*")}


def test_both_trees_hold_every_digit(directories):
    printed, handwritten = (Counter(p.parent.name for p in f.glob("*/*.png")) for f in directories)
    assert printed == dict.fromkeys("0123456789", 30)
    assert handwritten.keys() == printed.keys()
    assert handwritten.total() == 600


def test_the_default_trees_are_a_stratified_subset_of_the_full_ones(directories, tmp_path):
    for subset, full, step in zip(write_digits(tmp_path), directories, (6, 2), strict=True):
        assert read_files(subset).items() < read_files(full).items()
        for digit in "0123456789":
            subset_count, full_count = (
                len(list(directory.glob(f"{digit}/*"))) for directory in (subset, full)
            )
            assert subset_count == -(-full_count // step)


def test_every_printed_digit_is_distinct_and_light_on_dark(directories):
    assert len(set(read_files(directories[0]).values())) == 300
    for path in directories[0].glob("*/*.png"):
        with Image.open(path) as image:
            assert 0.02 < (np.asarray(image) > 128).mean() < 0.5


def test_the_files_are_deterministic(directories, tmp_path):
    assert list(map(read_files, write_digits(tmp_path, full=True))) == list(
        map(read_files, directories)
    )


def test_a_second_run_keeps_its_own_files_and_refuses_to_replace_others(directories, tmp_path):
    assert write_digits(directories[0].parent) == directories
    user_file = tmp_path / "printed/0/000.png"
    user_file.parent.mkdir(parents=True)
    Image.new("L", (64, 64), 7).save(user_file)
    before = user_file.read_bytes()
    with pytest.raises(BncError, match=r"will not replace .*000\.png"):
        write_digits(tmp_path)
    assert user_file.read_bytes() == before
