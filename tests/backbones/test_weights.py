"""Downloads, through the real hub client, from a mock hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from backbones.helpers import embed_on_cpu
from huggingface_hub import constants

from bnc.backbones.checkpoint import read_checkpoint
from bnc.backbones.weights import download_files
from bnc.errors import BncError

REPOSITORY, COMMIT = "maker/model", "a" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights"}
HUGE_TIMEOUT = 1_500_000_000


class MockHub(ThreadingHTTPServer):
    """Serves one repository over HTTP/1.0, so that every request opens a new connection."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = dict(FILES)
        self.error = None  # A status and an X-Error-Code for every response.
        self.drop_counts = {"HEAD": 0, "GET": 0}
        self.requests = []

    def stop(self):
        self.shutdown()
        self.server_close()


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path))
        if hub.drop_counts[self.command]:
            hub.drop_counts[self.command] -= 1
            return
        content = hub.files.get(self.path.rpartition("/")[2])
        default = (404, "EntryNotFound") if content is None else (200, "")
        status, error_code = hub.error or default
        body = content if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A running mock hub. The client points at it, with an empty cache, no token and no backoff."""
    server = MockHub()
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_ETAG_TIMEOUT": HUGE_TIMEOUT,
        "HF_HUB_DOWNLOAD_TIMEOUT": HUGE_TIMEOUT,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    clock = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    monkeypatch.setattr("huggingface_hub.file_download.time", clock)
    huggingface_hub.close_session()
    yield server
    server.stop()
    huggingface_hub.close_session()


def download_model(revision="main"):
    return download_files(REPOSITORY, revision, list(FILES), "put them here")


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.mark.parametrize("revision", ["main", COMMIT])
def test_first_download_succeeds_with_huge_timeouts(hub, revision):
    snapshot = download_model(revision)
    assert snapshot.name == COMMIT and read_files(snapshot) == FILES


def test_ordinary_timeouts_are_not_changed(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 45)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 300)
    download_model()
    assert (constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT) == (45, 300)


@pytest.mark.parametrize("first_import", ["bnc.backbones", "huggingface_hub.constants"])
def test_new_process_downloads_with_huge_timeouts_and_no_telemetry(hub, tmp_path, first_import):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_ETAG_TIMEOUT": str(HUGE_TIMEOUT),
        "HF_HUB_DOWNLOAD_TIMEOUT": str(HUGE_TIMEOUT),
    }
    program = f"""
import {first_import}
from bnc.backbones.weights import download_files
download_files({REPOSITORY!r}, "main", ["config.json"], "")
from huggingface_hub import constants
assert constants.HF_HUB_DISABLE_TELEMETRY
"""
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    path = f"/{REPOSITORY}/resolve/main/config.json"
    assert hub.requests == [("HEAD", path), ("GET", path)]


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("drop_count", [1, 3])
def test_dropped_connection_is_retried(hub, method, drop_count):
    hub.drop_counts[method] = drop_count
    assert read_files(download_model()) == FILES
    assert hub.drop_counts[method] == 0


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ((401, "GatedRepo"), "it is gated; request access at https://.*maker/model.*HF_TOKEN"),
        ((403, "GatedRepo"), "it is gated; request access at https://.*maker/model.*HF_TOKEN"),
        ((401, "RepoNotFound"), "no such repository; if it is private, set HF_TOKEN"),
        ((503, ""), r"put them here \(.*503"),
    ],
)
def test_http_error_names_its_cause(hub, error, message):
    hub.error = error
    with pytest.raises(BncError, match=message) as raised:
        download_model()
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", "pytorch_model.bin is a pickle.*one safetensors file"),
        ("pytorch_model.bin.index.json", "sharded pickles.*one safetensors file"),
        ("model.onnx", "which bnc requires"),
    ],
)
def test_unsupported_weights_are_diagnosed_and_not_downloaded(hub, name, message):
    hub.files[name] = hub.files.pop("model.safetensors")
    with pytest.raises(BncError, match=f"it has no model.safetensors, .*{message}") as raised:
        download_model()
    assert "put them" not in str(raised.value)
    assert [Path(path).name for method, path in hub.requests if method == "GET"] == ["config.json"]


def test_sharded_weights_are_downloaded_once(hub):
    index = {"weight_map": {"x": "1.safetensors", "y": "2.safetensors"}}
    hub.files = {"config.json": b"{}", "1.safetensors": b"1", "2.safetensors": b"2"}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    assert read_files(download_model()) == hub.files
    hub.requests.clear()
    download_files(REPOSITORY, COMMIT, list(FILES), "")
    assert not hub.requests


def test_an_adapter_repository_is_diagnosed(hub):
    hub.files = {"adapter_config.json": b"{}"}
    with pytest.raises(BncError, match="is a PEFT adapter"):
        download_model()


def test_repeated_import_by_hub_name_downloads_nothing_again(hub, tiny_checkpoint, monkeypatch):
    hub.files = read_files(tiny_checkpoint)
    first = read_checkpoint(REPOSITORY)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", HUGE_TIMEOUT)  # As in a new process.
    second = read_checkpoint(REPOSITORY)
    assert second.backbone == first.backbone and second.backbone.revision == COMMIT
    assert second.classes == json.loads(hub.files["config.json"])["label_names"]
    assert [method for method, _ in hub.requests] == ["HEAD"]


@pytest.mark.parametrize("revision", ["main", COMMIT])
@pytest.mark.parametrize("outage", ["offline mode", "connection refused", "server error"])
def test_warm_cache_works_offline(hub, revision, outage, monkeypatch):
    expected = download_model()
    if outage == "offline mode":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif outage == "connection refused":
        hub.stop()
    else:
        hub.error = 503, ""
    assert download_model(revision) == expected


def test_cached_commit_sends_no_request(hub):
    download_model()
    hub.requests.clear()
    download_model(COMMIT)
    assert hub.requests == []


def test_cold_cache_without_a_connection_names_the_cause(hub):
    hub.stop()
    with pytest.raises(BncError, match=r"cannot download maker/model: .*put them here .*refused"):
        download_model()


def test_offline_error_names_a_directory_for_manual_downloads(
    hub, tiny_backbone, tiny, make_images, empty_cache, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    backbone = replace(tiny, source="hub", location=REPOSITORY, revision=COMMIT)
    paths = make_images(1)
    with pytest.raises(BncError, match=r"model.safetensors from https://.*maker/model") as error:
        embed_on_cpu(paths, backbone, "fp32")
    shutil.copytree(tiny_backbone, str(error.value).split("put them in ")[1].split(" (")[0])
    assert embed_on_cpu(paths, backbone, "fp32").any()
