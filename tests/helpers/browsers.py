"""Drives Chromium or Firefox by W3C WebDriver, which is JSON over HTTP to a driver that this starts."""

import base64
import html
import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest

_AS_ROOT = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
# For each browser: its names on the PATH, its driver's command, and the key and the flags of its options.
BROWSERS = {
    "chromium": (["chromium"], ["chromedriver"], "goog:chromeOptions", ["--headless", *_OFFLINE, *_AS_ROOT]),
    "firefox": (["firefox-esr", "firefox"], ["geckodriver", "--websocket-port=0"], "moz:firefoxOptions", ["-headless"]),
}
ENTER, TAB, RIGHT, END = "\ue007", "\ue004", "\ue014", "\ue010"
BACKSPACE, SHIFT = "\ue003", "\ue008"
PHONE, DESKTOP = 390, 1280
HEIGHT = 700


class Browser:
    def __init__(self, port, capabilities):
        self._port, self._session = port, "/session"
        self._session += "/" + self.call("", {"capabilities": {"alwaysMatch": capabilities}})["sessionId"]
        self.call("/window/rect", {"width": DESKTOP + 100, "height": HEIGHT + 300})

    def call(self, path, body=None, method="POST"):
        connection = HTTPConnection("127.0.0.1", self._port, timeout=120)
        connection.request(method, self._session + path, body if body is None else json.dumps(body))
        response = connection.getresponse()
        value = json.load(response)["value"]
        connection.close()
        assert response.status == 200, value["message"]
        return value

    def open(self, page, width=DESKTOP, scheme="light", policy=None, height=HEIGHT):
        """Opens a page in a frame, since a window can't be as narrow as a phone.

        `policy` is a Content-Security-Policy that a viewer adds to the page's own.
        """
        if policy:
            meta = f'<head><meta http-equiv="Content-Security-Policy" content="{policy}">'
            source, page = page.read_text(encoding="utf-8"), page.with_name("with-policy.html")
            page.write_text(source.replace("<head>", meta, 1), encoding="utf-8")
        style = f"display: block; border: 0; width: {width}px; height: {height}px; color-scheme: {scheme}"
        frame = page.with_name("frame.html")
        frame.write_text(f'<body style="margin: 0"><iframe src="{html.escape(page.name)}" style="{style}"></iframe>')
        self.call("/url", {"url": frame.resolve().as_uri()})
        self.call("/frame", {"id": 0})

    def printed(self, page, centimetres):
        """Prints a page to PDF on sheets of that height, and returns the text of each sheet."""
        if not shutil.which("pdftotext"):
            pytest.skip("needs pdftotext")
        self.call("/url", {"url": page.resolve().as_uri()})
        pdf = base64.b64decode(self.call("/print", {"page": {"width": 21, "height": centimetres}}))
        text = subprocess.run(["pdftotext", "-", "-"], input=pdf, capture_output=True, check=True).stdout
        return text.decode().split("\f")

    def value(self, expression, *arguments):
        """Evaluates JavaScript, which has `all(selector)`, `shown(selector)` and `box(element)`."""
        script = f"""
            const all = (selector) => [...document.querySelectorAll(selector)];
            const shown = (selector) => all(selector).filter((element) => element.checkVisibility());
            const box = (element) => element.getBoundingClientRect().toJSON();
            return {expression};"""
        return self.call("/execute/sync", {"script": script, "args": arguments})

    def texts(self, selector):
        """Returns the text of each visible element that matches."""
        return self.value("shown(arguments[0]).map((element) => element.textContent.trim())", selector)

    def click(self, selector):
        self.call(f"/element/{self._element(selector)}/click", {})

    def type(self, selector, keys):
        self.call(f"/element/{self._element(selector)}/value", {"text": keys})

    def press(self, keys, holding=None):
        presses = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        if holding:
            presses = [{"type": "keyDown", "value": holding}, *presses, {"type": "keyUp", "value": holding}]
        self.call("/actions", {"actions": [{"type": "key", "id": "keys", "actions": presses}]})

    def point_at(self, places):
        moves = [{"type": "pointerMove", "x": x, "y": y, "duration": 0} for x, y in places]
        self.call("/actions", {"actions": [{"type": "pointer", "id": "mouse", "actions": moves}]})

    def _element(self, selector):
        (identifier,) = self.call("/element", {"using": "css selector", "value": selector}).values()
        return identifier


@contextmanager
def started(name):
    programs, driver, key, flags = BROWSERS[name]
    program = next(filter(None, map(shutil.which, programs)), None)
    if not (program and shutil.which(driver[0])):
        pytest.skip(f"needs {programs[0]} and {driver[0]}")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        subprocess.Popen(
            [*driver, "--port=0"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | {"HOME": home}
        ) as process,
    ):
        try:
            ports = (
                re.search(rb"(?:successfully on port |Listening on [\d.]+:)(\d+)", line) for line in process.stdout
            )
            browser = Browser(int(next(filter(None, ports))[1]), {key: {"binary": program, "args": flags}})
            try:
                yield browser
            finally:
                browser.call("", method="DELETE")
        finally:
            process.terminate()
