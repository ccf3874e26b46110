"""The benchmark from files on disk."""

import numpy as np
import pytest
from PIL import Image

from bnc.backbones import resolve_backbone
from bnc.benchmark import format_tables, load_domains, run
from bnc.errors import BncError
from bnc.inputs.dataset import Dataset
from bnc.outputs.tables import write_features


def write_tree(root, domains, wrapper=""):
    for domain_index, domain in enumerate(domains):
        for colour in ("red", "blue"):
            directory = root / domain / wrapper / colour
            directory.mkdir(parents=True)
            for index in range(2):
                image = Image.new("RGB", (32, 32), colour)
                image.putpixel((domain_index, index), (0, 0, 0))
                image.save(directory / f"{index}.png")


@pytest.fixture
def feature_files(tmp_path):
    for name in ("day", "night", "dusk"):
        np.savez(tmp_path / f"{name}.npz", X=np.eye(2).repeat(5, 0), y=np.repeat(["a", "b"], 5))
    return tmp_path


def test_an_unpacked_office_home_gives_the_papers_tables(tmp_path, tiny_backbone):
    write_tree(tmp_path / "OfficeHomeDataset", ["Art", "Clipart", "Product", "Real World"])
    (tmp_path / "OfficeHomeDataset" / "ImageInfo.csv").write_text("not,a,domain\n")
    (tmp_path / "__MACOSX").mkdir()
    results, _ = run(tmp_path, backbone=tiny_backbone, methods=["bnc", "cotrained"], seeds=1)
    assert len(results) == 24
    text = format_tables(results)
    assert all(part in text for part in ("Tables II and III", "Rw→Pr", "bnc (published)"))


def test_wrapper_directories_and_unreadable_images_are_skipped(
    tmp_path, tiny_backbone, monkeypatch
):
    monkeypatch.setattr(
        "bnc.benchmark.protocol.embed_class_names", lambda _, names: np.array(names)
    )
    write_tree(tmp_path, ["amazon", "webcam"], wrapper="images")
    (tmp_path / "webcam/images/red/0.png").write_bytes(b"broken")
    amazon, webcam = load_domains(tmp_path, backbone=tiny_backbone)
    assert (len(amazon.features), len(webcam.features)) == (4, 3)
    assert webcam.labels.tolist() == ["blue", "blue", "red"]
    assert amazon.name_vectors.tolist() == ["blue", "red"]


def test_feature_files_are_domains_and_sources_limit_the_shifts(feature_files):
    results, _ = run(feature_files, backbone="unused", methods=["bnc"], seeds=1, sources=["day"])
    assert [(r["source"], r["target"]) for r in results] == [("day", "dusk"), ("day", "night")]


def test_an_unknown_source_raises_and_lists_the_domains(feature_files):
    with pytest.raises(BncError, match=r"no domain 'dawn'.*day, dusk, night"):
        run(feature_files, backbone="unused", methods=["bnc"], sources=["dawn"])


@pytest.mark.parametrize(
    ("directory", "message"), [("", "two or more domains"), ("no", "cannot list")]
)
def test_a_root_without_domains_is_rejected(tmp_path, directory, message):
    with pytest.raises(BncError, match=message):
        run(tmp_path / directory, backbone="unused", methods=["bnc"])


def test_an_unknown_method_is_rejected_before_anything_is_read(tmp_path):
    with pytest.raises(BncError, match="unknown method"):
        run(tmp_path / "missing", backbone="unused", methods=["magic"])


def test_features_from_different_backbones_are_rejected(tmp_path, tiny_backbone):
    for name in ("a", "b"):
        backbone = resolve_backbone(tiny_backbone).to_dict() | {"name": f"net-{name}"}
        dataset = Dataset(["0", "1"], np.array(["x", "y"]), features=np.eye(2), backbone=backbone)
        write_features(tmp_path / f"{name}.npz", dataset)
    with pytest.raises(BncError, match="a from net-a, b from net-b"):
        load_domains(tmp_path, backbone="unused")
