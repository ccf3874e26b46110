"""One small interface to a tab of Chromium, through Playwright, or Firefox, through WebDriver BiDi.

Playwright drives only its own builds of Firefox, and BiDi needs no separate driver.
"""

import base64
import itertools
import json
import re
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

_TIMEOUT_SECONDS = 90
_KEY_CODES = {"Enter": "\ue006", "Escape": "\ue00c", "ArrowLeft": "\ue012", "ArrowRight": "\ue014"}
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,  # Only the test's own server, by its address, is reachable.
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "toolkit.telemetry.enabled": False,
    "app.normandy.enabled": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "fission.autostart": False,
}


def wait_until(get_value, description=""):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"timed out: {description}"
        time.sleep(0.02)
    return value


class Tab:
    """Subclasses send real pointer and key events."""

    def query(self, selector, expression="node"):
        """Evaluate `expression` for each matching node that is displayed."""
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{nodes}.filter(x => x.checkVisibility()).map(node => {expression})")

    def get_text(self, selector):
        return " ".join(self.query(selector, "node.innerText"))

    def wait_for_text(self, selector, text):
        wait_until(lambda: text in self.get_text(selector), f"{text!r} in {selector}")

    def wait_for_image(self, panel="#labeller"):
        """Wait until a panel's image has loaded, and return its path."""
        wait_until(lambda: any(self.query(f"{panel} img", "node.complete")), f"{panel} img")
        return self.get_text(f"{panel} code")

    def click(self, selector, *, index=0, count=1):
        locate = "(node.scrollIntoView({block: 'nearest'}), node.getBoundingClientRect().toJSON())"
        wait_until(lambda: self.query(f":is({selector}):not(:disabled)", "1")[index:], selector)
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        box = self.evaluate(
            f"(node => {locate})({nodes}.filter(x => x.checkVisibility())[{index}])"
        )
        self.click_at(
            round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2), count
        )

    def is_on_first_screen(self, selector):
        """Test that the nodes exist, end inside the viewport, and are not clipped by a parent."""
        bottom = "Math.min(innerHeight, node.parentNode.getBoundingClientRect().bottom + 1)"
        fits = self.query(selector, f"node.getBoundingClientRect().bottom <= {bottom}")
        return bool(fits) and all(fits) and self.evaluate("scrollY") == 0


class ChromiumTab(Tab):
    def __init__(self, page):
        self._page = page
        self.evaluate, self.reload, self.activate = page.evaluate, page.reload, page.bring_to_front

    def press(self, *keys):
        for key in keys:
            self._page.keyboard.press(key)

    def click_at(self, x, y, count):
        for click_count in range(1, count + 1):
            time.sleep(0.15 * (click_count > 1))
            self._page.mouse.move(x, y)
            self._page.mouse.down(click_count=click_count)
            self._page.mouse.up(click_count=click_count)

    def download(self, selector):
        with self._page.expect_download() as download:
            self.click(selector)
        return Path(download.value.path()).read_text("utf-8")

    def take_screenshot(self):
        return self._page.screenshot()


class FirefoxTab(Tab):
    def __init__(self, firefox, user_context, url, width, height):
        self._firefox = firefox
        created = firefox.send("browsingContext.create", type="tab", userContext=user_context)
        self._context = created["context"]
        self._send("browsingContext.setViewport", viewport={"width": width, "height": height})
        self._send("browsingContext.navigate", url=url, wait="complete")

    def evaluate(self, expression):
        reply = self._firefox.send(
            "script.evaluate",
            expression=f"JSON.stringify(({expression}) ?? null)",
            target={"context": self._context},
            awaitPromise=False,
        )
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def reload(self):
        self._send("browsingContext.reload", wait="complete")

    def activate(self):
        self._send("browsingContext.activate")

    def press(self, *keys):
        events = itertools.product(keys, ("keyDown", "keyUp"))
        actions = [{"type": kind, "value": _KEY_CODES.get(key, key)} for key, kind in events]
        self._send("input.performActions", actions=[{"type": "key", "id": "k", "actions": actions}])

    def click_at(self, x, y, count):
        click = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        pause = [{"type": "pause", "duration": 150}]
        actions = [{"type": "pointerMove", "x": x, "y": y}, *click, *(pause + click) * (count - 1)]
        source = {"type": "pointer", "id": "p", "actions": actions}
        self._send("input.performActions", actions=[source])
        self._send("input.releaseActions")  # This resets the click count.

    def download(self, selector):
        self.click(selector)
        file = self._firefox.downloads / "labels.csv"
        text = wait_until(lambda: file.exists() and file.read_text("utf-8"), "the download")
        file.unlink()
        return text

    def take_screenshot(self):
        return base64.b64decode(self._send("browsingContext.captureScreenshot")["data"])

    def _send(self, method, **parameters):
        return self._firefox.send(method, context=self._context, **parameters)


class Firefox:
    """A BiDi session. `errors` collects uncaught script errors."""

    def __init__(self, connection, downloads):
        self._connection, self._ids = connection, itertools.count()
        self.downloads, self.errors = downloads, []
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])

    def send(self, method, **parameters):
        request = {"id": next(self._ids), "method": method, "params": parameters}
        self._connection.send(json.dumps(request))
        while (reply := json.loads(self._connection.recv(_TIMEOUT_SECONDS)))["type"] == "event":
            if reply["params"]["type"] == "javascript" and reply["params"]["level"] == "error":
                self.errors.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]


@contextmanager
def launch_firefox(executable, profile):
    from websockets.sync.client import connect

    downloads, log = profile / "downloads", profile / "log"
    downloads.mkdir()
    preferences = _FIREFOX_PREFERENCES | {"browser.download.dir": str(downloads)}
    lines = (f'user_pref("{name}", {json.dumps(x)});\n' for name, x in preferences.items())
    (profile / "user.js").write_text("".join(lines))
    options = ["--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
    with ExitStack() as stack:
        output = stack.enter_context(log.open("w"))
        process = subprocess.Popen([executable, *options], stdout=output, stderr=output)
        stack.enter_context(process)
        stack.callback(process.terminate)
        url = wait_until(lambda: re.search(r"ws://127\.0\.0\.1:\d+", log.read_text()), "Firefox")[0]
        connection = connect(f"{url}/session", proxy=None, max_size=None)
        yield Firefox(stack.enter_context(connection), downloads)
