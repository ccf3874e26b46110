"""Behaviour that requires a cluster of several nodes, tested on a mock of Ray."""

import os
import socket
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bnc.backbones import RuntimeConfig
from bnc.errors import BncError
from bnc.features import distributed
from bnc.features.distributed import _choose_workers, _connect, _Workers
from bnc.inputs.dataset import Dataset
from bnc.outputs.tables import build_feature_table

ROWS = Dataset(list("abcde"), features=np.ones((5, 64), np.float32))


class RayError(Exception):
    pass


class RayTaskError(RayError):
    @property
    def cause(self):
        return self.__cause__


class MockRay:
    exceptions = SimpleNamespace(RayError=RayError, RayTaskError=RayTaskError)

    def __init__(self):
        self.resources = {"CPU": 2}
        self.init, self.shutdown, self.cancel = Mock(), Mock(), Mock()
        self.is_initialized = lambda: True
        self.put = lambda value: value
        self.nodes = lambda: [{"Alive": True, "Resources": self.resources}]
        self.cluster_resources = lambda: self.resources
        self.wait = lambda tasks, timeout: (tasks[:1], tasks[1:])

    def remote(self, **_):
        return lambda function: SimpleNamespace(
            remote=lambda *arguments: lambda: function(*arguments)
        )

    def get(self, task):
        try:
            return task()
        except Exception as error:
            raise RayTaskError from error


@pytest.fixture
def ray(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", MockRay())
    return sys.modules["ray"]


@pytest.fixture
def predict(head):
    return lambda: distributed.write_prediction_shards(
        ROWS, None, head, list("xyz"), "auto", "out", RuntimeConfig()
    )


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("part-0.parquet", pa.table({"price": [1]})),
        ("part-0000000.parquet", pa.table({"path": ["a"], "label": ["typed"]})),
        (
            "part-0000000.parquet",
            build_feature_table(["a"], np.ones((1, 2)), None, {"name": "tiny"}),
        ),
    ],
)
def test_other_parquet_files_are_never_deleted(ray, predict, name, table):
    Path("out").mkdir()
    pq.write_table(table, f"out/{name}")
    with pytest.raises(BncError, match=f"will not replace out: .*{name}"):
        predict()
    assert pq.read_table(f"out/{name}").num_rows == 1


def test_file_added_to_the_directory_during_the_job_is_kept(ray, predict):
    predict()
    get = ray.get
    ray.get = lambda task: Path("out/notes.txt").touch() or get(task)
    with pytest.raises(BncError, match=r"notes\.txt"):
        predict()
    assert Path("out/notes.txt").exists()


def test_worker_without_the_output_directory_fails_the_job(
    ray, predict, monkeypatch, tmp_path_factory
):
    private_file = tmp_path_factory.mktemp("worker") / "shard.parquet"
    monkeypatch.setattr(distributed, "atomic_write", lambda _: nullcontext(private_file))
    with pytest.raises(BncError, match="does not share the output directory"):
        predict()
    assert ray.cancel.called and not list(Path().iterdir())


def test_worker_without_an_image_fails_the_job(ray, tiny, make_images):
    paths, get = make_images(2), ray.get

    def run_without_an_image(task):
        moved = Path(paths[1]).rename("moved")
        result = get(task)
        moved.rename(paths[1])
        return result

    ray.get = run_without_an_image
    with pytest.raises(BncError, match=r"cannot open .*1\.png"):
        distributed.write_feature_shards(
            Dataset(paths, images=paths), tiny, "auto", "out", RuntimeConfig()
        )


def test_shard_that_always_crashes_fails_after_logged_retries(ray, predict, caplog):
    ray.get = Mock(side_effect=RayError("The worker died"))
    with pytest.raises(BncError, match="lost its worker 4 times: The worker died"):
        predict()
    assert caplog.text.count("shard 0 lost its worker") == 3


def test_waiting_for_a_node_times_out(ray, predict, monkeypatch):
    monkeypatch.setattr(distributed, "_NODE_TIMEOUT_MINUTES", 0)
    ray.resources, ray.wait = {}, lambda tasks, timeout: ([], tasks)
    with pytest.raises(BncError, match="added no CPU"):
        predict()


@pytest.mark.parametrize(
    ("gpus", "device", "precision", "workers"),
    [
        (0, "auto", "auto", _Workers(8, 1, 0, "cpu")),
        (0, "cuda", "auto", _Workers(1, 1, 1, "cuda")),
        (0, "auto", "fp16", _Workers(1, 1, 1, "cuda")),
        (2, "auto", "auto", _Workers(2, 4, 1, "auto")),
        (2, "cuda:1", "auto", _Workers(2, 4, 1, "cuda")),
        (2, "auto", "int8", _Workers(8, 1, 0, "cpu")),
        (2, "cpu", "auto", _Workers(8, 1, 0, "cpu")),
    ],
)
def test_gpus_are_requested_even_if_none_is_up(ray, gpus, device, precision, workers):
    ray.resources = {"CPU": 8, "GPU": gpus}
    assert _choose_workers(ray, RuntimeConfig(precision, device), is_local=False) == workers


def test_local_ray_sees_only_the_selected_gpu(ray, monkeypatch):
    monkeypatch.setattr(distributed, "_restrict_to_loopback", Mock())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    ray.is_initialized = lambda: False
    with _connect("local", "cuda:1"):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "6"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,6"


def test_client_address_is_passed_to_ray(ray):
    ray.is_initialized = lambda: False
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"ray://127.0.0.1:{server.getsockname()[1]}"
        with _connect(address):
            assert ray.init.call_args.args == (address,)
    assert ray.shutdown.called
