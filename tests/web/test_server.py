"""The HTTP API, its access control, and the command from start to exit."""

import io
import json
import signal
import time
from http.client import HTTPConnection
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
from PIL import Image

from bnc import Classifier
from bnc.backbones import RuntimeConfig
from bnc.errors import BncError
from bnc.web.server import _open_listener, run_review


def make_body(row, label, replaces=None, **options):
    return {"changes": [{"row": row, "label": label, "replaces": replaces}], **options}


BODY = make_body(1, "dog")


def send_request(server, path, body=None, **headers):
    connection = HTTPConnection(server.origin.removeprefix("http://"))
    connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
    response = connection.getresponse()
    response.content = response.read()
    connection.close()
    return response


def test_only_same_origin_requests_with_the_token_are_accepted(server):
    assert server.origin.startswith("http://127.0.0.1:")
    rejected = [
        send_request(server, "/"),
        send_request(server, "/toke/state"),
        send_request(server, "/token/state", Host="other.example"),
        send_request(server, "/token/images/1", Origin="http://other.example"),
        send_request(server, "/token/labels", BODY),
        send_request(server, "/token/labels", BODY, Origin="null"),
        send_request(server, "/token/labels", BODY, Origin="http://127.0.0.1:1"),
        send_request(server, "/wrong/labels", BODY, Origin=server.origin),
    ]
    assert [response.status for response in rejected] == [403] * 8
    assert not Path("labels.csv").exists()
    assert send_request(server, "/token/labels", BODY, Origin=server.origin).status == 200
    assert Path("labels.csv").read_text().splitlines()[1].startswith("field/1.tif,dog,")
    policy = send_request(server, "/token/").headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy


def test_only_the_datas_images_are_served_and_as_jpeg(server):
    image = Image.open(io.BytesIO(send_request(server, "/token/images/7").content))
    assert (image.format, image.size) == ("JPEG", (27, 20))
    Path("field/8.tif").unlink()
    for path in "images/8", "images/30", "images/-1", "images/../labels.csv", "field/7.tif":
        assert send_request(server, f"/token/{path}").status == 404


def test_a_malformed_label_is_rejected(server):
    bodies = [
        [1],
        {"changes": [{"row": 1, "label": "dog"}]},
        *(make_body(row, "dog") for row in (-1, 30, True, "1")),
    ]
    bodies += [make_body(1, label) for label in (" ", 3, "a\nb", "a" * 201)]
    for body in bodies:
        assert send_request(server, "/token/labels", body, Origin=server.origin).status in (
            400,
            404,
        )
    assert not Path("labels.csv").exists()


def wait_until_adapted(server):
    while (state := json.loads(send_request(server, "/token/state").content))["isAdapting"]:
        time.sleep(0.01)
    return state


def test_a_label_adds_a_class_and_its_undo_removes_it(server):
    for label, classes in ("owl", ["cat", "dog", "fox", "owl"]), (None, ["cat", "dog", "fox"]):
        send_request(
            server,
            "/token/labels",
            make_body(1, label, None if label else "owl"),
            Origin=server.origin,
        )
        state = wait_until_adapted(server)
        assert (state["error"], state["classes"]) == (None, classes)
        assert Classifier.load("field.model").classes_.tolist() == classes
        assert [
            send_request(server, f"/token/{x}").status for x in ("", "sections", "predictions/1")
        ] == [200] * 3


def test_the_page_recommends_stopping_once_the_interval_is_narrow(server):
    recommendation = "More labels will not pay"
    send_request(server, "/token/labels", make_body(1, "owl"), Origin=server.origin)
    assert recommendation not in wait_until_adapted(server)["progress"]
    for row, label in enumerate(Classifier.load("studio.model").predict("field.npz").tolist()):
        send_request(
            server,
            "/token/labels",
            make_body(row, label, "owl" if row == 1 else None),
            Origin=server.origin,
        )
    assert recommendation in wait_until_adapted(server)["progress"]


def post_label(url, row, label):
    body = json.dumps(make_body(row, label)).encode()
    request = Request(f"{url}labels", body, {"Origin": url.rsplit("/", 2)[0]})
    with build_opener(ProxyHandler({})).open(request) as response:
        return json.load(response)


def test_a_review_resumes_after_sigkill_and_applies_the_last_label_on_sigint(start_review):
    process, first_url = start_review()
    post_label(first_url, 0, "dog")
    process.kill()
    process, url = start_review()
    assert url.split("/")[3] != first_url.split("/")[3]
    assert post_label(url, 3, "dog")["labels"] == [[0, "dog"], [3, "dog"]]
    process.send_signal(signal.SIGINT)
    stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 0, stderr
    assert stdout.startswith("Accuracy")
    assert "Labels go to out/field.labels.csv (1 so far)" in stderr
    expected = Classifier.load("studio.model").adapt("field.npz", labels="out/field.labels.csv")
    saved = Classifier.load("out/field.model")
    np.testing.assert_allclose(
        saved.predict_proba("field.npz"), expected.predict_proba("field.npz")
    )


def test_invalid_arguments_are_rejected_before_anything_is_written(workspace):
    model, data, runtime = Path("studio.model"), [Path("field.npz")], RuntimeConfig()
    with pytest.raises(BncError, match="also an input"):
        run_review(model, data, model, runtime)
    with pytest.raises(BncError, match="also an input"):
        run_review(model, data, Path("a.csv"), runtime, labels_file=Path("a.csv"))
    with pytest.raises(BncError, match="will not replace"):
        run_review(model, data, Path("field/1.tif"), runtime)
    with _open_listener(0) as listener, pytest.raises(BncError, match="cannot listen on port"):
        run_review(model, data, Path("out.model"), runtime, port=listener.getsockname()[1])
    assert not Path("out.model").exists()
