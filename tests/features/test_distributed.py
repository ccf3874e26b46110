import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from bnc.backbones import RuntimeConfig
from bnc.errors import BncError
from bnc.features.distributed import _connect, write_feature_shards, write_prediction_shards
from bnc.features.embedding import embed_images
from bnc.head import Head
from bnc.inputs import read
from bnc.inputs.dataset import Dataset
from bnc.outputs.tables import write_predictions

psutil = pytest.importorskip("psutil")
pytest.importorskip("ray")
CLASSES = ["a", "b", "c"]
AUTO, CPU = RuntimeConfig(), RuntimeConfig(device="cpu")


@pytest.fixture(scope="module", autouse=True)
def two_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bnc.features.distributed.count_available_cores", lambda: 2)
        with _connect("local") as ray:
            yield ray


@pytest.fixture
def dataset(make_images):
    paths = make_images(25)
    Path(paths[7]).write_text("not an image")
    return Dataset(paths, np.array(CLASSES)[np.arange(25) % 3], images=paths)


def test_shards_equal_the_single_process_features(
    dataset, tiny_with_views, tmp_path, monkeypatch, caplog
):
    write_feature_shards(dataset, tiny_with_views, "local", tmp_path / "out", CPU)
    assert "7.png" in caplog.text and "1 of 25" in caplog.text

    monkeypatch.setenv("BNC_CACHE_DIR", str(tmp_path / "a cache that the workers did not fill"))
    expected = embed_images(dataset.images, tiny_with_views, CPU)
    shards = read(tmp_path / "out", labelled=True)
    assert len(list((tmp_path / "out").iterdir())) > 2
    assert list(shards.paths) == list(np.array(dataset.paths)[expected.indices])
    assert list(shards.labels) == list(dataset.labels[expected.indices])
    assert shards.backbone == tiny_with_views.to_dict()
    np.testing.assert_allclose(shards.features, expected.features, atol=1e-6)


def test_killed_worker_loses_and_duplicates_no_row(dataset, tiny, head, tmp_path):
    killed = tmp_path / "killed"

    class DyingHead(Head):
        def compute_probabilities(self, features):
            if len(list(tmp_path.glob(".*/new/part*"))) >= 2 and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().compute_probabilities(features)

    out = tmp_path / "out"
    out.mkdir()
    write_predictions(out / "part-0000099.parquet", ["from a longer run"], np.ones((1, 1)), ["a"])
    (out / ".DS_Store").write_text("the view's settings")
    write_prediction_shards(dataset, tiny, DyingHead(head.layers), CLASSES, "local", out, AUTO)

    assert killed.exists() and (out / ".DS_Store").exists()
    logits = head.compute_logits(embed_images(dataset.images, tiny).features)
    labels = [CLASSES[index] for index in logits.argmax(1)]
    labels.insert(7, None)
    table = pq.read_table(out).to_pydict()
    assert (table["path"], table["label"]) == (dataset.paths, labels)


def test_failed_job_raises_bnc_error_and_keeps_the_previous_output(dataset, head, tmp_path):
    write_predictions(tmp_path / "out/part-0000000.parquet", ["earlier"], np.ones((1, 1)), ["a"])
    with pytest.raises(BncError, match=r"^this model .* cannot take images$"):
        write_prediction_shards(dataset, None, head, CLASSES, "local", tmp_path / "out", AUTO)
    assert pq.read_table(tmp_path / "out")["path"].to_pylist() == ["earlier"]
    assert not list(tmp_path.glob(".*"))


def test_directory_of_other_files_is_not_replaced(dataset, tiny, tmp_path):
    with pytest.raises(BncError, match="holds other files"):
        write_feature_shards(dataset, tiny, "local", tmp_path, AUTO)


def test_address_with_no_cluster_raises_bnc_error(two_workers, monkeypatch):
    monkeypatch.setattr(two_workers, "is_initialized", lambda: False)
    monkeypatch.setattr(two_workers, "shutdown", lambda: None)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(BncError, match="cannot connect to Ray at"), _connect(address):
            pass


def test_local_ray_listens_on_loopback_only_and_has_no_api_server():
    processes = psutil.Process().children(recursive=True)
    commands, hosts = "", set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            commands += " ".join(process.cmdline())
            hosts |= {connection.laddr.ip for connection in process.net_connections()}
    assert "raylet" in commands and "dashboard.py" not in commands
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
