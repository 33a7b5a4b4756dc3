"""The Ray examples on a head and two worker nodes, one of which is killed while it works."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from PIL import Image

from tests.support import models
from tests.support.ports import free_port
from tests.support.process import ROOT

pytestmark = pytest.mark.skipif(not find_spec("ray") or sys.platform == "win32", reason="needs the ray extra")


class Cluster:
    def __init__(self, home, stack):
        # Without this file, Ray asks the clouds' metadata services where it runs, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.env = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",  # the cluster writes one into HOME
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # or Ray reports that reports are off
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps Ray on loopback
            # On a busy machine, Ray's defaults starve its workers and then give up on them.
            "RAY_worker_niceness": "0",
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
            "no_proxy": "127.0.0.1,localhost",
        }
        self._process = stack.enter_context(self.running(Path(__file__).with_name("cluster.py")))
        self.env["RAY_ADDRESS"] = self._process.stdout.readline().strip()
        assert self.env["RAY_ADDRESS"].startswith("127.0.0.1:")
        self.workers = {}

    @contextlib.contextmanager
    def running(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, *map(str, command)], env=self.env, text=True, **pipes) as child:
            try:
                yield child
            finally:
                if child.poll() is None:
                    kill_tree(psutil.Process(child.pid))

    def grow_to_two_workers(self):
        while len(self.workers) < 2:
            print(file=self._process.stdin, flush=True)
            node, pid = self._process.stdout.readline().split()
            self.workers[node] = psutil.Process(int(pid))

    def models_on(self, node):
        """The processes of this node that have a model mapped."""
        found = []
        for process in self.workers[node].children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if any(mapping.path.endswith(".gguf") for mapping in process.memory_maps()):
                    found.append(process)
        return found

    def kill(self, node):
        kill_tree(self.workers.pop(node))


def kill_tree(root):
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture(scope="module")
def cluster():
    # Not tmp_path: the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, contextlib.ExitStack() as stack:
        yield Cluster(home, stack)


def test_ray_data_captions_every_picture_once(cluster, tmp_path):
    files = [str(tmp_path / f"{number}.png") for number in range(160)]
    for number, file in enumerate(files):
        Image.new("RGB", (32, 32), (number, 0, 0)).save(file)
    Path(files[0]).write_text("no picture")
    cluster.grow_to_two_workers()
    output = tmp_path / "captions.jsonl"
    output.touch()

    def read():
        return [json.loads(line) for line in output.read_text().split("\n")[:-1]]

    with cluster.running(ROOT / "examples" / "ray_data_caption.py", *models.tiny_vision(), tmp_path, output) as job:
        while len({record["node"] for record in read()}) < 2:
            assert job.poll() is None
            time.sleep(0.05)
        records = read()
        victim, n_before = records[-1]["node"], len(records)
        assert cluster.models_on(victim)
        cluster.kill(victim)
        job.communicate()
        assert job.returncode == 0
    records = read()
    assert n_before < len(files) * 3 / 4
    assert sorted(record["file"] for record in records) == sorted(files)
    assert [record["file"] for record in records if not record.get("caption")] == files[:1]


def test_ray_serve_answers_every_request(cluster):
    port = free_port()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(number):
        """As OpenAI's client does, try again what a dying replica took with it."""
        body = json.dumps({"prompt": f"Item {number}", "max_tokens": 100 + number, "temperature": 0}).encode()
        url = f"http://127.0.0.1:{port}/v1/completions"
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        for tries_left in reversed(range(5)):
            try:
                with direct.open(request, timeout=120) as response:
                    return json.load(response)["usage"]["completion_tokens"]
            except urllib.error.HTTPError as error:
                if error.code < 500 or not tries_left:
                    raise
                time.sleep(0.5)

    cluster.grow_to_two_workers()
    with cluster.running(ROOT / "examples" / "ray_serve.py", models.tiny(), "--port", port) as server:
        assert any(line.startswith("Serving on") for line in server.stdout)
        assert [len(cluster.models_on(node)) for node in cluster.workers] == [1, 1]
        with ThreadPoolExecutor(8) as pool:
            answers = [pool.submit(complete, number) for number in range(48)]
            next(as_completed(answers))
            cluster.kill(next(iter(cluster.workers)))
            assert not answers[-1].done()
            assert [answer.result() for answer in answers] == [100 + number for number in range(48)]
