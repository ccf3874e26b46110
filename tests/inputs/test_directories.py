import os
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bnc.errors import BncError
from bnc.inputs import Data, arrays, read
from bnc.outputs.tables import build_feature_table

X = np.array([[0, 1.5], [2, 0], [-4, 8]], np.float32)
BACKBONE = {"name": "resnet50", "mean": [0.5, 0.25]}


def write_shard(name, features, backbone=BACKBONE):
    Path("shards").mkdir(exist_ok=True)
    table = build_feature_table([name] * len(features), features, None, backbone)
    pq.write_table(table, f"shards/{name}.parquet")


def read_path_labels(data):
    dataset = read(data, labelled=True)
    return dict(zip(dataset.paths, dataset.labels.tolist(), strict=True))


def read_paths(data):
    dataset = read(data, labelled=False)
    assert dataset.labels is None
    return list(dataset.paths)


@pytest.mark.usefixtures("new_images")
def test_class_level_is_logged_and_configurable(create_files, caplog):
    create_files(
        "shop/Fruit/Apple/Gala/a.jpg", "shop/Fruit/Apple/Fuji/a.jpg", "shop/Veg/Leek/a.jpg"
    )
    assert read("shop", labelled=True).labels.tolist() == ["Fruit", "Fruit", "Veg"]
    assert "2 classes from directory level 1" in caplog.text
    assert "level 3 has 3" in caplog.text
    for level in 3, -1:
        labels = read(Data("shop", class_level=level), labelled=True).labels
        assert labels.tolist() == ["Fuji", "Gala", "Leek"]


@pytest.mark.usefixtures("new_images")
def test_unsupported_formats_are_counted_by_category(create_files, caplog):
    create_files("new/raw/a.CR2", "new/raw/b.cr2", "new/c.dcm")
    assert len(read("new", labelled=False).paths) == 3
    assert "2 camera raw (.cr2), 1 DICOM (.dcm)" in caplog.text
    with pytest.raises(BncError, match=r"no images.*2 camera raw"):
        read("new/raw", labelled=False)


def test_shards_stream_to_a_temporary_file_in_name_order(monkeypatch, empty_cache):
    monkeypatch.setattr(arrays, "_MAX_IN_MEMORY_BYTES", 1 << 20)
    write_shard("empty", np.empty((0, 512)))
    for number in reversed(range(20)):
        write_shard(f"{number:02}", np.full((500, 512), number, np.float64))
    allocated, validate_blocks = [], arrays.validate_blocks

    def record_allocation(blocks, name):
        allocated.append(pa.total_allocated_bytes())
        return validate_blocks(blocks, name)

    monkeypatch.setattr("bnc.inputs.arrays.validate_blocks", record_allocation)
    dataset = read("shards", labelled=False)
    assert isinstance(dataset.features, np.memmap)
    assert max(allocated) - allocated[0] < dataset.features.nbytes / 4
    assert dataset.features[:, -1].tolist() == list(map(int, dataset.paths))
    assert dataset.paths == sorted(dataset.paths)
    assert dataset.backbone == BACKBONE
    assert not list(empty_cache.iterdir())


@pytest.mark.parametrize(
    ("features", "backbone", "message"),
    [
        (X[:, :1], BACKBONE, "differs from shards/a.parquet"),
        (X, {"name": "other"}, "differs from shards/a.parquet"),
        (X * [1, np.nan], BACKBONE, "has NaN in row 0, column 1"),
    ],
)
def test_incompatible_shard_raises_with_its_name(features, backbone, message):
    write_shard("a", X)
    write_shard("b", features, backbone)
    with pytest.raises(BncError, match=f"shards/b.parquet {message}"):
        read("shards", labelled=False)


def test_class_directories_label_all_images_below_them(create_files):
    create_files("d/dog/b.png", "d/cat/2021/a.png", "d/007/c.png")
    expected = {"d/007/c.png": "007", "d/cat/2021/a.png": "cat", "d/dog/b.png": "dog"}
    assert (
        read_path_labels("d") == read_path_labels(Path("d")) == read_path_labels(["d/"]) == expected
    )
    assert read_paths("d") == list(expected)


def test_wrapper_directories_are_skipped(create_files):
    create_files(
        "d/amazon/images/cat/a.png", "d/amazon/images/dog/b.png", "d/__MACOSX/amazon/a.png"
    )
    assert list(read_path_labels("d").values()) == ["cat", "dog"]


@pytest.mark.parametrize("wrapper", ["", "images/"])
def test_single_class_directory_is_a_class(create_files, wrapper):
    create_files(*(f"d/{wrapper}cat/{name}" for name in ("a.png", "b.png", "more/c.png")))
    assert set(read_path_labels("d").values()) == {"cat"}


def test_system_files_are_ignored(create_files, caplog):
    create_files("d/cat/a.png", "d/dog/b.png", "d/.DS_Store", "d/cat/._a.png", "d/cat/Thumbs.db")
    create_files(
        "d/__MACOSX/cat/a.png", "d/.ipynb_checkpoints/a.png", "d/README", "d/dog/README.md"
    )
    assert read_path_labels("d") == {"d/cat/a.png": "cat", "d/dog/b.png": "dog"}
    assert read_paths(sorted(Path("d/cat").iterdir())) == ["d/cat/a.png"]
    assert not caplog.text


def test_image_suffixes_are_case_insensitive(create_files):
    names = [f"d/a.{suffix}" for suffix in ("JPG", "jpeg", "PNG", "webp", "bmp", "tiff", "gif")]
    create_files(*names, "d/a.HEIC", "d/a.avif", "d/a.xml")
    assert read_paths("d") == sorted([*names, "d/a.HEIC", "d/a.avif"])


def test_unclassified_images_and_empty_directories_are_logged_and_omitted(create_files, caplog):
    create_files(
        "d/cover.png", "d/images/cat/a.png", "d/images/dog/b.png", "d/images/fox/notes.xml"
    )
    assert list(read_path_labels("d").values()) == ["cat", "dog"]
    assert "cover.png" in caplog.text
    assert "'fox'" in caplog.text
    assert "d/cover.png" in read_paths("d")


def test_nfc_and_nfd_names_have_the_same_class_and_order(create_files):
    decomposed = unicodedata.normalize("NFD", "é")
    create_files("one/é/a.png", "one/f/a.png", f"two/{decomposed}/a.png", "two/f/a.png")
    assert list(read_path_labels(["one", "two"]).values()) == ["f", "é", "f", "é"]


def test_directory_of_splits_raises(create_files):
    create_files("d/train/cat/a.png", "d/train/dog/a.png", "d/val/cat/a.png")
    with pytest.raises(BncError, match=r"splits, not classes.*'train', 'val'"):
        read_path_labels("d")


def test_directory_of_domains_logs_a_warning(create_files, caplog):
    create_files("d/art/cat/a.png", "d/photo/cat/a.png")
    read_path_labels("d")
    assert "domains" in caplog.text


def test_symlink_cycles_terminate_without_duplicates(create_files):
    create_files("d/cat/a.png", "d/dog/b.png", "neighbour/c.png")
    links = {"d/cat/root": "..", "d/cat/up": "../..", "d/self": "self", "d/alias": "dog"}
    for link, target in {**links, "d/cat/x": "../dog", "d/dog/x": "../cat"}.items():
        Path(link).symlink_to(target)
    assert read_path_labels("d") == {"d/cat/a.png": "cat", "d/dog/b.png": "dog"}


def test_directory_symlinks_are_followed_and_broken_image_links_are_kept(create_files):
    create_files("store/a.png", "d/dog/b.png")
    Path("d/cat").symlink_to("../store")
    Path("d/dog/c.png").symlink_to("gone.png")
    assert list(read_path_labels("d")) == ["d/cat/a.png", "d/dog/b.png", "d/dog/c.png"]


def test_office31_has_its_published_size(real_data):
    labels = read(real_data / "office31/amazon", labelled=True).labels
    assert (len(labels), len(set(labels))) == (2817, 31)


def test_pipes_are_skipped_and_broken_links_are_kept(create_files):
    create_files("d/a.png")
    os.mkfifo("d/pipe.png")
    for link, target in ("to pipe", "pipe"), ("broken", "gone"), ("loop", "loop"):
        Path(f"d/{link}.png").symlink_to(f"{target}.png")
    assert read("d", labelled=False).paths == ["d/a.png", "d/broken.png", "d/loop.png"]
