"""The real server process on loopback, and ways to talk to it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from llama_cpp.server.settings import Settings
from tests.support.ctrl_c import INTERRUPTIBLE, press_ctrl_c
from tests.support.process import ROOT, end

VARIABLES = {name.upper() for name in Settings.model_fields} | {"CONFIG_FILE"}
QUIET = {"n_threads": 1, "n_threads_batch": 1, "verbose": False}


def until(condition, seconds=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def as_flags(settings):
    return [str(word) for name, value in settings.items() for word in (f"--{name}", value)]


class Server:
    def __init__(self, process, log, key, verify):
        self.process, self._log, self.key = process, log, key
        self.url = until(self._announced_url)
        # On Windows `process` is only the venv's launcher.
        self.interpreter = psutil.Process(int(re.search(r"Started server process \[(\d+)\]", self.log)[1]))
        self.port = int(self.url.rpartition(":")[2])
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=60, trust_env=False, verify=verify)

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"running on (https?://\S+)", self.log)
        return found and found[1]

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    def ask_to_stop(self):
        """Returns the status with which it should end. Windows has no SIGTERM to catch."""
        if sys.platform == "win32":
            press_ctrl_c(self.process)
            return 0
        self.process.terminate()
        return -signal.SIGTERM

    def post(self, path, **body):
        return self.http.post(path, content=json.dumps(body), headers={"content-type": "application/json"})

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"llama_cpp_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for(self, running, queued=0):
        until(lambda: (self.metric("requests_running"), self.metric("requests_queued")) == (running, queued))

    def raw_request(self, path, content, length=None):
        headers = {"host": "test", "content-length": length or len(content), "connection": "close", **self.headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + content

    def send(self, path, **body):
        """A socket on which the request has gone out. Closing it hangs up."""
        return self.send_bytes(self.raw_request(path, json.dumps(body).encode()))

    def send_bytes(self, data):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(data)
        return connection


@contextmanager
def serving(*flags, env=None, key=None, verify=True, **settings):
    """Keywords become flags. `key` is what the clients send; it is also a flag unless there is a config file."""
    if key and "config_file" not in settings:
        settings["api_key"] = key
    flags = [*as_flags({"host": "127.0.0.1", "port": 0, **settings}), *flags]
    environment = {name: value for name, value in os.environ.items() if name.upper() not in VARIABLES} | (env or {})
    command = [sys.executable, "-X", "faulthandler", "-m", "llama_cpp.server", *flags]
    # Windows may hold the log open for a moment after the server has ended.
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=sys.platform == "win32")
    with scratch as folder, (log := Path(folder, "log")).open("wb") as output:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output, **INTERRUPTIBLE)
        try:
            server = Server(process, log, key, verify)
            with server.http:
                yield server
        finally:
            end(process)


def named_events(response):
    """The chunks of a whole stream in which each event bears the name of its type."""
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8", response.text
    *frames, rest = [frame for frame in response.text.split("\n\n") if frame != ": ping"]
    chunks = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {chunk['type']}" for chunk in chunks]
    assert rest == ""
    return chunks


def events(text):
    """The chunks of a whole stream."""
    *chunks, last = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    assert last == "[DONE]"
    return [json.loads(chunk) for chunk in chunks]
