import io
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bnc
from bnc.backbones import Backbone, RuntimeConfig, onnx_runtime
from bnc.errors import BncError
from bnc.features import cache, embedding
from bnc.features.embedding import ReadIssues, embed_dataset, embed_images, load_features
from bnc.inputs import Dataset, read

CPU = RuntimeConfig(device="cpu")
HEAVY = {"torch", "timm", "transformers", "huggingface_hub", "onnx", "sklearn"}


@pytest.fixture(autouse=True)
def no_cached_features(tiny):
    embed_images([], tiny, CPU)  # Converts the backbone, which runs it on probe images.
    cache.clear_cache()


def embed_on_cpu(images, backbone, precision="auto", core_count=None):
    """Return a row for each image, which is zero if the image is unreadable."""
    result = embed_images(images, backbone, RuntimeConfig(precision, "cpu"), core_count=core_count)
    return result.expand_rows(result.features, 0)


def start_embedding_process(backbone, paths, before="", after=""):
    """Start a process that embeds `paths` and cannot open a socket."""
    program = f"""
import os, socket, sys
socket.socket = None
del os.environ["ORT_DISABLE_TELEMETRY"]
from bnc.backbones import RuntimeConfig, resolve_backbone
from bnc.features.embedding import embed_images
{before}
embed_images(sys.argv[2:], resolve_backbone(sys.argv[1]), RuntimeConfig(device="cpu"))
{after}
"""
    command = [sys.executable, "-c", program, backbone, *paths]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_features_do_not_depend_on_other_images(tiny, make_images):
    paths = make_images(9)
    together = embed_on_cpu(paths, tiny, core_count=3)
    cache.clear_cache()
    np.testing.assert_allclose(
        embed_on_cpu(paths[4:5], tiny, core_count=2), together[4:5], atol=1e-6
    )
    np.testing.assert_allclose(embed_on_cpu([Image.open(paths[2])], tiny), together[2:3], atol=1e-6)
    assert len(np.unique(together, axis=0)) == 9


def test_no_image_is_embedded_twice(tiny, make_images, tmp_path, network_inputs):
    paths = make_images(3)
    copies = [shutil.copy(paths[0], str(tmp_path / name)) for name in ("a.png", "b.png")]
    first = embed_on_cpu([*paths, copies[0]], tiny)
    np.testing.assert_array_equal(embed_on_cpu([copies[1], *paths], tiny), first[[3, 0, 1, 2]])
    assert len(network_inputs) == 3


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps no change time, so files are hashed")
def test_second_run_reads_no_file(tiny, make_images, monkeypatch):
    paths = make_images(4)
    time.sleep(0.1)
    first = embed_on_cpu(paths, tiny)
    monkeypatch.setattr(embedding, "_read_file", None)
    np.testing.assert_array_equal(embed_on_cpu(paths, tiny), first)


@pytest.mark.parametrize("pause", [0, 0.1])
def test_edit_that_preserves_size_and_mtime_invalidates_the_cache(tiny, tmp_path, pause):
    file, features = tmp_path / "a.bmp", []
    for colour in ("red", "blue"):
        Image.new("RGB", (70, 70), colour).save(content := io.BytesIO(), "BMP")
        file.write_bytes(content.getvalue())
        os.utime(file, (10**9, 10**9))
        time.sleep(pause)
        features.append(embed_on_cpu([str(file)], tiny))
    np.testing.assert_allclose(features[1], embed_on_cpu([Image.open(file)], tiny), atol=1e-6)
    assert not np.allclose(*features)


def test_each_precision_is_cached_separately(tiny, make_images):
    paths = make_images(2)
    for precision in ("int8", "fp32", "auto"):
        embed_on_cpu(paths, tiny, precision=precision)
    assert list(cache.summarize_cache().vector_counts.values()) == [2, 2]
    cache.clear_cache()
    assert (
        cache.summarize_cache().vector_counts == {} and cache.summarize_cache().backbone_bytes > 0
    )


def test_unreadable_files_are_omitted_and_logged(tiny, make_images, tmp_path, caplog):
    paths = make_images(6, ".jpg")
    expected = embed_on_cpu(paths, tiny)
    cache.clear_cache()
    Path(paths[0]).write_bytes(b"")
    Path(paths[2]).write_bytes(Path(paths[2]).read_bytes()[:900])
    Path(paths[3]).write_bytes(b"")
    Path(paths[5]).unlink()
    result = embed_images(paths, tiny, CPU)
    assert (result.indices.tolist(), result.unreadable_count) == ([1, 4], 4)
    assert result.paths == result.images == [paths[1], paths[4]]
    np.testing.assert_allclose(result.features, expected[[1, 4]], atol=1e-6)
    assert all(paths[row] in caplog.text for row in (0, 2, 3, 5)) and "4 of 6" in caplog.text
    assert embed_on_cpu(paths[:1], tiny).shape == (1, 64)


def test_extreme_aspect_ratio_is_embedded(tiny):
    assert embed_images([Image.new("RGB", (1_000_000, 1))], tiny).indices.tolist() == [0]


def test_interrupt_stops_the_job_and_keeps_finished_vectors(tiny, make_images, monkeypatch):
    paths, calls, features = make_images(40), [], onnx_runtime.compute_features

    def interrupt_sixth_call(*arguments):
        calls.append(None)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return features(*arguments)

    monkeypatch.setattr(onnx_runtime, "compute_features", interrupt_sixth_call)
    with pytest.raises(KeyboardInterrupt):
        embed_on_cpu(paths, tiny, core_count=1)
    assert len(calls) < 12
    assert list(cache.summarize_cache().vector_counts.values()) == [5]


def test_killed_run_resumes_from_the_cache(tiny_backbone, tiny, make_images, network_inputs):
    paths = make_images(10)
    exit_at_seventh_vector = """
from bnc.features import cache
cache._FLUSH_INTERVAL_SECONDS, put, done = 0, cache.FeatureCache.put_vector, []
cache.FeatureCache.put_vector = lambda *a: (
    os._exit(9) if len(done) == 6 else done.append(put(*a)) or done[-1]
)
"""
    process = start_embedding_process(tiny_backbone, paths, before=exit_at_seventh_vector)
    process.communicate()
    assert process.returncode == 9
    embed_on_cpu(paths, tiny)
    assert len(network_inputs) == 4


def test_concurrent_processes_share_the_cache(tiny_backbone, make_images):
    paths = make_images(40)
    eager = "from bnc.features import cache; cache._FLUSH_INTERVAL_SECONDS = 0"
    runs = [
        start_embedding_process(tiny_backbone, part, eager)
        for part in (paths[:30], paths[10:], paths[::-1])
    ]
    assert [run.communicate() for run in runs] == [("", "")] * 3
    assert list(cache.summarize_cache().vector_counts.values()) == [40]


def test_converted_backbone_needs_no_network_or_torch(tiny_backbone, make_images):
    paths = make_images(2)
    report = "print(os.environ['ORT_DISABLE_TELEMETRY'], *sys.modules)"
    cold, errors = start_embedding_process(tiny_backbone, paths, after=report).communicate()
    assert errors == "" and cold.startswith("1 ")
    assert "onnxruntime" in cold.split() and not HEAVY & set(cold.split())
    Path(paths[1]).write_text("an unreadable file is no reason to load the runtime")
    warm, _ = start_embedding_process(tiny_backbone, paths, after=report).communicate()
    assert "bnc" in warm.split() and "onnxruntime" not in warm.split()


def test_full_disk_raises_bnc_error(tiny, make_images, monkeypatch):
    connect = cache._open_database

    def open_full_database(temporary):
        database = connect(temporary)
        database.execute("PRAGMA max_page_count = 1")
        return database

    monkeypatch.setattr(cache, "_open_database", open_full_database)
    with pytest.raises(BncError, match=r"cannot use the cache in .* disk is full"):
        embed_on_cpu(make_images(150), tiny)


def test_corrupt_cache_raises_bnc_error_and_can_be_cleared(tiny, make_images, session_cache):
    paths = make_images(1)
    embed_on_cpu(paths, tiny)
    next(session_cache.glob("*.sqlite")).write_bytes(b"damaged" * 999)
    with pytest.raises(BncError, match="bnc cache --clear"):
        embed_on_cpu(paths, tiny)
    cache.clear_cache()
    assert embed_on_cpu(paths, tiny).any()


def test_features_pass_through_and_images_need_a_backbone():
    features = np.eye(2)
    assert embed_dataset(Dataset(["0", "1"], features=features), None).features is features
    with pytest.raises(BncError, match="cannot take images"):
        embed_dataset(Dataset(["a.png"], images=["a.png"]), None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "unknown precision"),
        ({"precision": "fp16", "device": "cpu"}, "cannot run in fp16 on cpu"),
        ({"device": "abacus"}, "cannot use the device"),
        ({"device": "cuda:99"}, "cannot use the device"),
    ],
)
def test_invalid_runtime_is_rejected(tiny, options, message):
    with pytest.raises(BncError, match=message):
        embed_images([], tiny, RuntimeConfig(**options))


@pytest.mark.parametrize(
    "corruption",
    [
        "vector = zeroblob(length(vector))",
        "vector = substr(vector, 1, 7)",
        "vector = CAST(x'ff' AS TEXT)",
        "(vector, checksum) = (SELECT vector, checksum FROM features WHERE rowid = 2)",
    ],
)
def test_corrupt_vector_is_recomputed_once(
    tiny, make_images, session_cache, network_inputs, corruption
):
    paths = make_images(2)
    time.sleep(0.1)
    expected = embed_on_cpu(paths, tiny)
    with closing(sqlite3.connect(next(session_cache.glob("*.sqlite")))) as database, database:
        database.execute(f"UPDATE features SET {corruption} WHERE rowid = 1")
    for _ in range(2):
        np.testing.assert_allclose(embed_on_cpu(paths, tiny), expected, atol=1e-6)
    assert len(network_inputs) == 3


def test_extra_tiff_pages_are_logged_on_every_run(tiny, tmp_path, caplog):
    page, paths = Image.new("L", (8, 8)), [str(tmp_path / "one.tif"), str(tmp_path / "stack.tif")]
    page.save(paths[0])
    page.save(paths[1], save_all=True, append_images=[page] * 3)
    time.sleep(0.1)
    for _ in range(2):
        caplog.clear()
        embed_on_cpu(paths, tiny)
        assert f"3 more in {paths[1]!r}" in caplog.text and "one.tif" not in caplog.text


def test_issues_are_collected_instead_of_logged(tiny, caplog):
    issues = ReadIssues()
    result = embed_images(["missing.png"], tiny, CPU, issues=issues)
    assert result.features.shape == (0, 64) and not caplog.text
    assert issues.errors == ["cannot read missing.png: No such file or directory"]


def test_rows_stay_aligned_when_unreadable_images_span_several_blocks(tiny, make_images):
    paths = make_images(2)
    images = ["missing.png", *paths] * 5000
    result = embed_images(images, tiny, CPU, issues=ReadIssues())
    np.testing.assert_array_equal(result.features, np.tile(embed_on_cpu(paths, tiny), (5000, 1)))


@pytest.mark.parametrize("name", ["features.npz", "features.parquet"])
def test_public_embed_takes_the_documented_keywords(tiny_backbone, make_images, tmp_path, name):
    paths = make_images(3)
    result = bnc.embed(X=paths, file=tmp_path / name, backbone=tiny_backbone)
    saved = read(tmp_path / name, labelled=False)
    assert list(saved.paths) == list(result.paths) == paths
    assert saved.backbone == result.backbone
    np.testing.assert_array_equal(saved.features, result.features)


def test_cache_hit_returns_the_bits_of_a_miss(tiny_with_views, make_images, network_inputs):
    paths = make_images(3)
    miss = embed_on_cpu(paths, tiny_with_views)
    time.sleep(0.1)  # The files are now old enough for their stamps to be recorded.
    for _lookup in ("by digest", "by path"):
        assert embed_on_cpu(paths, tiny_with_views).tobytes() == miss.tobytes()
    assert len(network_inputs) == 3


def test_default_backbone_needs_under_four_times_the_cache_with_views():
    widths, sizes = bnc.backbones.resolve_backbone("siglip-base").view_widths, []
    for width in (widths[0], sum(widths)):
        cache.clear_cache()
        with cache.FeatureCache("key", pooled_width=widths[0]) as feature_cache:
            for index in range(500):
                feature_cache.put_vector(index.to_bytes(32), np.ones(width, "f"))
        sizes.append(cache.summarize_cache().feature_bytes)
    assert sizes[1] < 4 * sizes[0]


def test_pooled_catalogue_backbone_shares_the_graph_and_cache(
    tiny_in_catalogue, make_images, network_inputs
):
    paths, pooled_backbone = make_images(3), tiny_in_catalogue.drop_views()
    pooled = embed_on_cpu(paths, pooled_backbone)
    joined = embed_on_cpu(paths, tiny_in_catalogue)
    np.testing.assert_array_equal(pooled, joined[:, :64])
    assert (joined.shape, len(network_inputs)) == ((3, 112), 3)
    assert len(list(cache.get_backbone_directory().glob("*.onnx"))) == 1
    assert embed_on_cpu([], pooled_backbone).shape == (0, 64)

    for features, expected in [(joined, pooled), (joined + 1, joined + 1)]:
        bare = Dataset(paths, features=features)
        np.testing.assert_array_equal(load_features(bare, pooled_backbone).features, expected)


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
def test_feature_files_work_with_and_without_views(tiny_with_views, make_images, tmp_path, suffix):
    paths, pooled_backbone = make_images(3), tiny_with_views.drop_views()
    joined, datasets = embed_on_cpu(paths, tiny_with_views), []
    for backbone in (tiny_with_views, pooled_backbone):
        file = tmp_path / f"{len(backbone.views)}{suffix}"
        bnc.embed(paths, file, backbone=backbone, device="cpu")
        datasets.append(read(file, labelled=False))
        assert Backbone.from_dict(datasets[-1].backbone).views == backbone.views
    with_views, pooled = datasets
    np.testing.assert_array_equal(load_features(with_views, tiny_with_views).features, joined)
    for dataset, backbone in [(with_views, pooled_backbone), (pooled, tiny_with_views)]:
        np.testing.assert_array_equal(load_features(dataset, backbone).features, joined[:, :64])
    with pytest.raises(BncError, match="other views"):
        load_features(with_views, replace(tiny_with_views, views=tiny_with_views.views[:2]))
