"""The programs that the speed benchmark compares, each in a process of its own behind the same calls."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from llama_cpp._native.process import usable_cores
from tests.support.process import ROOT

PINNED = ROOT / "vendor" / "llama.cpp"
SERVER_OPTIONS = "LLAMA_OPENSSL LLAMA_USE_PREBUILT_UI LLAMA_BUILD_TESTS LLAMA_BUILD_EXAMPLES LLAMA_ALL_WARNINGS GIT_EXE"
# Without GGML_NATIVE, ggml builds for AVX2.
INSTRUCTION_SETS = {"avx2": ["-DGGML_NATIVE=OFF"], "avx512": ["-DGGML_NATIVE=OFF", "-DGGML_AVX512=ON"]}


def built(source, name, target, options=()):
    """The folder of binaries, with `target` up to date."""
    folder = ROOT / "build" / name
    subprocess.run([sys.executable, ROOT / "vendor" / "fetch.py", "--for", "all"], check=True)
    off = [f"-D{option}=OFF" for option in SERVER_OPTIONS.split()]
    configure = ["-S", source, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *off, *options]
    for step in (configure, ["--build", folder, "--target", target, "-j", str(usable_cores())]):
        subprocess.run(["cmake", *step], check=True, stdout=sys.stderr)
    return folder / "bin"


def pinned_llama_server():
    """Built from the pinned tree as it comes, for this CPU."""
    return built(PINNED, "llama-server", "llama-server") / "llama-server"


def limited_to(instructions):
    """Environments for the libraries and for the pinned server. Only ggml's CPU backend depends on the instructions."""
    if instructions is None:
        return {}, {}
    options = INSTRUCTION_SETS[instructions]
    return [
        {"LD_PRELOAD": str(built(source, f"{name}-{instructions}", "ggml-cpu", options) / "libggml-cpu.so")}
        for name, source in [("ours", ROOT), ("llama-server", PINNED)]
    ]


def stream_memory():
    """Reads far more than any cache holds, on all cores, and returns the bytes and the seconds."""
    shares = [np.ones(2**28 // usable_cores(), np.uint32) for _ in range(usable_cores())]
    with ThreadPoolExecutor(len(shares)) as pool:
        start = time.perf_counter()
        list(pool.map(lambda share: [share.max() for _ in range(20)], shares))
        return 20 * sum(share.nbytes for share in shares), time.perf_counter() - start


class Contender:
    def peak_megabytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def close(self):
        self.process.kill()
        self.process.communicate()


class Library(Contender):
    def __init__(self, name, python, setup, env=None, flags=("-I",)):
        self.name = name
        command = [python, *flags, Path(__file__).with_name("library_worker.py"), json.dumps(setup)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, text=True, env=os.environ | (env or {}), **pipes)

    def __getattr__(self, call):
        def forward(*args, **kwargs):
            print(json.dumps([call, args, kwargs]), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())

        return forward


class Server(Contender):
    """Anything that speaks OpenAI's protocol on loopback."""

    def __init__(self, name, command, env=None):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.name, self.port = name, free.getsockname()[1]
        address = ["--host", "127.0.0.1", "--port", str(self.port)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen([*command, *address], env=os.environ | (env or {}), **quiet)
        self.first_token_seconds = []
        deadline = time.monotonic() + 300
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.request("GET", "/v1/models").read()
                self.request(
                    "POST", "/v1/embeddings" if "--embeddings" in command else "/v1/completions", WARM_UP
                ).read()
                return
            except (OSError, AssertionError):
                time.sleep(0.1)
        self.close()
        raise RuntimeError(f"{name} did not start")

    def request(self, method, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return response

    def complete(self, prompt, max_tokens, stream=False, schema=None, logprobs=None):
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "repeat_penalty": 1, "stream": stream}
        body |= {name: value for name, value in [("json_schema", schema), ("logprobs", logprobs)] if value}
        start, response = time.perf_counter(), self.request("POST", "/v1/completions", body)
        if not stream:
            usage = json.load(response)["usage"]
            return {"prompt": usage["prompt_tokens"], "generated": usage["completion_tokens"]}
        generated = 0
        for line in response:
            if line.startswith(b"data: {") and json.loads(line[6:])["choices"][0]["text"]:
                if not generated:
                    self.first_token_seconds.append(time.perf_counter() - start)
                generated += 1
        return {"generated": generated}

    def complete_many(self, prompts, max_tokens, stream=False):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return sum(pool.map(lambda prompt: self.complete(prompt, max_tokens, stream)["generated"], prompts))

    def embed(self, texts):
        return len(json.load(self.request("POST", "/v1/embeddings", {"input": texts}))["data"])

    def chat(self, messages, max_tokens):
        body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
        return json.load(self.request("POST", "/v1/chat/completions", body))["choices"][0]["message"]["content"]


WARM_UP = {"prompt": "Hello", "input": "Hello", "max_tokens": 1}


def llama_server(name, program, setup, env=None):
    command = [program, "-m", setup["model"], "-t", str(len(os.sched_getaffinity(0)))]
    flags = {"n_ctx": "-c", "n_parallel": "-np", "mmproj": "--mmproj", "devices": "--device", "n_gpu_layers": "-ngl"}
    for key, flag in flags.items():
        command += [flag, str(setup[key])] if key in setup else []
    return Server(name, command + ["--embeddings"] * setup.get("embedding", False), env)


def our_server(setup, env=None):
    flags = ["--model", setup["model"], "--n_ctx", str(setup["n_ctx"]), "--n_parallel", str(setup["n_parallel"])]
    return Server("ours", [sys.executable, "-m", "llama_cpp.server", *flags, "--verbose", "false"], env)
