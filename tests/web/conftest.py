import html
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import browsers
import numpy as np
import pytest
import samples
from PIL import Image

from bnc import Classifier
from bnc.backbones import RuntimeConfig
from bnc.estimation.accuracy import Estimate
from bnc.features import FeatureSet
from bnc.head import Head, Layer
from bnc.web.content import ReportContent
from bnc.web.label_store import LabelStore
from bnc.web.paths import Invocation
from bnc.web.report import render_report
from bnc.web.server import _create_server, _open_listener, _ReviewRoutes
from bnc.web.session import ReviewModel, ReviewSession

CLASSES = ("cat", "dog", "fox")


@pytest.fixture(scope="session")
def base_model():
    X, y, _ = samples.make_features()
    return Classifier().fit(X, y).model_


@pytest.fixture
def make_content(base_model):
    """Row `i` is predicted as class `i % class_count`. Adaptation corrected the first quarter.

    The head is the identity, so `features` are logits. Other keywords override a field of the
    `FeatureSet` or of the `ReportContent`.
    """

    def create_content(
        row_count=24, classes=CLASSES, *, backbone_name="resnet50", method="auto", **overrides
    ):
        class_count = len(classes)
        predictions = np.arange(row_count) % class_count
        logits = np.random.default_rng(0).random((row_count, class_count), np.float32)
        logits[np.arange(row_count), predictions] += 3
        is_changed = np.arange(row_count) < row_count // 4
        model = replace(
            base_model,
            classes=np.array(classes),
            head=Head((Layer(np.eye(class_count, dtype="f4"), np.zeros(class_count, "f4")),)),
            backbone=backbone_name and SimpleNamespace(name=backbone_name),
            training=replace(base_model.training, method=method),
        )
        target = FeatureSet(
            [f"field/{row}.png" for row in range(row_count)],
            logits,
            np.arange(row_count),
            images=[Image.new("RGB", (40, 30), "teal")] * row_count,
        )
        target_overrides = {name: overrides.pop(name) for name in vars(target) if name in overrides}
        content = ReportContent(
            model=model,
            target=replace(target, **target_overrides),
            estimate=Estimate(0.9, 0.84, 0.95, "small"),
            unadapted_predictions=(predictions + is_changed) % class_count,
            suggested_rows=range(min(row_count, 4)),
            invocation=Invocation(),
        )
        return replace(content, **overrides)

    return create_content


@pytest.fixture
def render_unescaped():
    return lambda content: html.unescape(render_report(content))


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working directory with a model, and the features of 30 images.

    The images are TIFF, which few browsers display. Row `i` is `i + 20` pixels wide.
    """
    monkeypatch.chdir(tmp_path)
    X, y, target = samples.make_features(30)
    Classifier().fit(X, np.array(CLASSES)[y]).save("studio.model")
    Path("field").mkdir()
    paths = [f"field/{row}.tif" for row in range(30)]
    for row, path in enumerate(paths):
        Image.new("RGB", (20 + row, 20), "teal").save(path)
    np.savez("field.npz", X=target, paths=paths)


@pytest.fixture
def review_model(workspace):
    data = [Path("field.npz")]
    return ReviewModel(Path("studio.model"), data, Path("field.model"), RuntimeConfig())


@pytest.fixture
def open_store(review_model):
    return lambda file="labels.csv": LabelStore(
        Path(file), review_model.dataset, review_model.learnt
    )


@pytest.fixture
def session(review_model):
    session = ReviewSession(review_model, Path("labels.csv"), Path("sample.csv"))
    yield session
    session.close()


@pytest.fixture
def server(session):
    """A review served from a thread of this process, with the token "token"."""
    with _open_listener(0) as listener:
        origin = "http://{}:{}".format(*listener.getsockname())
        routes = _ReviewRoutes(session, Path("labels.csv"), Path("sample.csv"), Path("field.model"))
        server = _create_server(routes.create_app("token"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()

        def stop_server():
            server.should_exit = True
            thread.join()

        yield SimpleNamespace(origin=origin, url=f"{origin}/token/", stop=stop_server)
        stop_server()


@pytest.fixture
def start_review(workspace):
    """Starts `bnc review`, and returns its process and URL."""
    processes = []

    def start_process():
        arguments = ["review", "studio.model", "field.npz", "-o", "out/field.model", "--no-browser"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([sys.executable, "-m", "bnc", *arguments], **pipes)
        processes.append(process)
        return process, process.stdout.readline().strip()

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture(scope="module")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    disabled = ["background-networking", "component-update", "sync", "quic", "gpu"]
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=[f"--disable-{feature}" for feature in disabled]
        )


@pytest.fixture
def open_page(browser):
    """Opens a URL, and fails the test on a script error, a policy violation or another request."""
    context, errors = browser.new_context(), []

    def open_url(url, width, height):
        context.set_offline(url.startswith("file:"))
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": height})
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(url) or errors.append(sent.url))
        page.goto(url)
        return page

    yield open_url
    context.close()
    assert not errors


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    if not (executable := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("firefox-esr is not on PATH")
    with browsers.launch_firefox(executable, tmp_path_factory.mktemp("firefox")) as firefox:
        yield firefox


@pytest.fixture(params=["chromium", "firefox"])
def open_tab(request):
    """Opens a URL in each browser. A test's tabs share their storage with no other test's."""
    if request.param == "chromium":
        open_page = request.getfixturevalue("open_page")
        yield lambda *arguments: browsers.ChromiumTab(open_page(*arguments))
        return
    firefox = request.getfixturevalue("firefox")
    firefox.errors.clear()
    user_context = firefox.send("browser.createUserContext")["userContext"]
    yield lambda *arguments: browsers.FirefoxTab(firefox, user_context, *arguments)
    firefox.send("browser.removeUserContext", userContext=user_context)
    assert not firefox.errors
