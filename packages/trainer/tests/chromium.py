"""Drives a real browser through its DevTools pipe."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess

PROGRAM = shutil.which("chromium")


class Page:
    def __init__(self, pipe):
        self._pipe, self._numbers, self._unread, self._session = pipe, itertools.count(1), b"", {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        number = next(self._numbers)
        request = {"id": number, "method": method, "params": params, **self._session}
        self._pipe.sendall(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != number:
            pass
        assert "error" not in message, message
        return message["result"]

    def open(self, file, width=1280, height=900):
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        self.events.clear()
        self.call("Page.navigate", url=file.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def __call__(self, script):
        """Its value, once the page has been drawn again."""
        drawn = "await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)));"
        expression = f"(async () => {{ {drawn} return {script}; }})()"
        answer = self.call("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self(f"[...document.querySelectorAll({selector!r})].map(node => node.textContent)")

    def seen(self, *methods):
        return [event["params"] for event in self.events if event["method"] in methods]

    @property
    def faults(self):
        """Errors, warnings, dialogs, and requests for anything but the page."""
        self("0")
        requests = [request["request"]["url"] for request in self.seen("Network.requestWillBeSent")[1:]]
        kinds = ("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded")
        return self.seen(*kinds) + [url for url in requests if url != "data:,"]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._pipe.recv(2**20)
            assert more, "the browser has ended"
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(line)
        if "method" in message:
            self.events.append(message)
        return message


@contextlib.contextmanager
def browser(profile):
    ours, theirs = socket.socketpair()
    ours.settimeout(120)
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --disable-dev-shm-usage"
    # It reads descriptor 3 and writes 4. Its socket's path must be short, which Bazel's TMPDIR is not.
    command = f'exec "$0" {flags} --remote-debugging-pipe --user-data-dir="$1" 3<&0 4>&0 2>/dev/null'
    env = os.environ | {"HOME": str(profile), "TMPDIR": "/tmp"}
    with ours, subprocess.Popen(["sh", "-c", command, PROGRAM, profile], stdin=theirs, env=env) as process:
        theirs.close()
        try:
            yield Page(ours)
        finally:
            process.terminate()
