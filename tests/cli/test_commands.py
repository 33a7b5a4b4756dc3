import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import urllib.request
from pathlib import Path

import gguf
import pytest

import llama_cpp
from tests.cli.command import COMMAND, HOSTILE, is_inert, run, started
from tests.hub.conftest import cache, hub  # noqa: F401
from tests.support import models, tiny_text
from tests.support.ports import free_port, wait_for_port
from tests.support.process import ROOT

INSTALLED = shutil.which("llama-cpp", path=sysconfig.get_path("scripts"))
# What `raise(SIGINT)` does to a process that has no handler.
ENDED_BY_RAISE = 3 if sys.platform == "win32" else -signal.SIGINT


def facts(*words):
    printed = run("info", *words).stdout
    assert is_inert(printed)
    return {label: value.strip() for label, _, value in (line.partition(":") for line in printed.splitlines())}


def test_the_installed_command_runs():
    assert subprocess.check_output([INSTALLED, "--version"], text=True).strip() == llama_cpp.__version__


def test_info_describes_the_build():
    found = facts()
    assert found["version"] == llama_cpp.__version__
    assert found["llama.cpp"] == json.loads((ROOT / "vendor" / "pin.json").read_text())["commit"][:9]
    assert "CPU" in found["backends"].split(", ")
    assert found["device"].endswith("GiB")
    features = found["CPU features"].split()
    assert features
    assert all(f"{name.partition('=')[0]} = " in llama_cpp.llama_print_system_info().decode() for name in features)


@pytest.mark.parametrize(
    ("pair", "modalities"), [(models.tiny_vision, "text, image"), (models.tiny_audio, "text, audio")]
)
def test_info_describes_a_model(pair, modalities):
    model, mmproj = pair()
    found = facts(model, "--mmproj", mmproj)
    n_parameters = sum(int(tensor.n_elements) for tensor in gguf.GGUFReader(model).tensors)
    assert found["size"].startswith(f"{n_parameters:,} parameters")
    assert found["context"] == str(tiny_text.CONTEXT)
    assert found["template"] == f"default ({len(tiny_text.PARTS_TEMPLATE)} characters)"
    assert found["modalities"] == modalities
    usage = llama_cpp.estimate_memory(model, mmproj, n_ctx=8192)
    assert found["memory"] == f"{usage.total / 2**20:.1f} MiB with --n-ctx 8192"
    assert f"cache {usage.cache / 2**20:.1f} MiB" in found["on CPU"]


@pytest.fixture(scope="module")
def checkpoint():
    """Of a wider scope than `hub`, so that it is fetched before the client is pointed there."""
    return models.checkpoint(models.MINILM)


def test_quantize_sets_the_type_that_a_checkpoint_is_converted_to(checkpoint, hub, cache):  # noqa: F811
    hub.publish("acme/checkpoint", checkpoint)
    (line,) = run("info", "acme/checkpoint", "--quantize", "Q4", status=1).stderr.splitlines()
    assert "not 'Q4'" in line
    model = Path(facts("acme/checkpoint", "--quantize", "q4_0")["model"])
    assert list(cache.rglob("*.gguf")) == [model]
    assert gguf.GGUFReader(model).fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0


def test_info_keeps_metadata_and_file_names_text(tmp_path):
    model = tmp_path / "odd\u202e.gguf"
    start, hostile = b"{% for message in messages %}", HOSTILE.encode()
    model.write_bytes(Path(models.tiny()).read_bytes().replace(start, hostile.ljust(len(start))))
    assert facts(model)["model"].endswith("odd\\u202e.gguf")
    template = run("info", model, "--template").stdout
    assert is_inert(template)
    assert template.startswith("\\x1b]0;owned")
    assert template.endswith("{% endif %}\n")


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ([], 2, "COMMAND"),
        (["chat", "TINY", "hi", f"--{HOSTILE}"], 2, "unrecognized"),
        (["caption", "TINY", ".", "--n-parallel", "0"], 2, "above 0"),
        (["chat", f"models/{HOSTILE}\n.gguf", "hi"], 1, "does not exist"),
        (["chat", "CUT", "hi"], 1, "Failed to load"),
        (["chat", "TINY", "--image", "red.png", "hi"], 1, "--mmproj"),
        (["chat", "TINY", "--n-ctx", "256", "word " * 400], 1, "context"),
        (["chat", "TINY", "hi", "--quantize", "Q4_0"], 1, "--quantize applies to a repository"),
        (["caption", "TINY", "missing"], 1, "missing"),
        (["serve", "--port", "0", "--verbose", "false", "--model", f"{HOSTILE}\n.gguf"], 1, "does not exist"),
        (["serve", "TINY"], 2, "llama-cpp serve --help"),
        (["serve", "--port", "0", "--model", "TINY", "--ssl_certfile", "CUT"], 1, "TLS"),
        (["info", "--mmproj", "TINY"], 2, "needs a MODEL"),
        (["info", "TINY", "--mmproj", "TINY"], 1, "projector"),
    ],
)
def test_an_error_is_one_line(folder, words, status, cause):
    (folder / "cut.gguf").write_bytes(Path(models.tiny()).read_bytes()[:100_000])
    paths = {"TINY": models.tiny(), "CUT": "cut.gguf"}
    result = run(*(paths.get(word, word) for word in words), status=status, cwd=folder)
    (line,) = result.stderr.splitlines()
    assert line.startswith("llama-cpp: ")
    assert cause in line
    assert is_inert(line)
    assert result.stdout == ""


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = run("serve", "--model", models.tiny(), "--host", "127.0.0.1", "--port", port, status=1)
    assert f"[Errno {errno.EADDRINUSE}]" in result.stderr.replace("WinError", "Errno")
    assert "Traceback" not in result.stderr
    assert result.stderr.endswith(f"llama-cpp: The server did not start on 127.0.0.1, port {port}.\n")


def test_serve_answers():
    port = free_port()
    words = ["serve", "--model", models.tiny(), "--host", "127.0.0.1", "--port", str(port), "--n_threads", "1"]
    body = json.dumps({"prompt": "hi", "max_tokens": 3}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"}
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with started(*words) as child:
        wait_for_port(port, child)
        with direct.open(request) as response:
            assert json.load(response)["usage"]["completion_tokens"] == 3


def interrupted_at_import_of(module, command, folder):
    """Ctrl-C comes just as the import begins."""
    (folder / "sitecustomize.py").write_text(
        "import signal, sys\n"
        f"sys.addaudithook(lambda event, a: event == 'import' and a[0] == {module!r} and signal.raise_signal(2))"
    )
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30
    )


@pytest.mark.parametrize("module", ["numpy", "datetime", "llama_cpp.cli._chat", "fastapi"])
@pytest.mark.parametrize("command", [[INSTALLED], COMMAND, [sys.executable, "-Bmllama_cpp"]], ids=["script", "m", "Bm"])
def test_ctrl_c_during_the_imports_is_silent(command, module, tmp_path):
    words = ["serve", "--host", "127.0.0.1", "--port", "0", "--verbose", "false", "--model", models.tiny()]
    result = interrupted_at_import_of(module, [*command, *words], tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (ENDED_BY_RAISE, "", "")


def test_so_is_it_for_the_server_s_module(tmp_path):
    result = interrupted_at_import_of("fastapi", [sys.executable, "-m", "llama_cpp.server"], tmp_path)
    assert (result.returncode, result.stderr) == (ENDED_BY_RAISE, "")


@pytest.mark.parametrize("how", [["-c", "import llama_cpp.cli"], ["llama-cpp"], ["-m", "program"]])
def test_other_programs_keep_their_keyboard_interrupt(how, tmp_path):
    (tmp_path / "program").mkdir()
    for name in ("llama-cpp", "program/__init__.py"):
        (tmp_path / name).write_text("import llama_cpp")
    words = [tmp_path / word if word == "llama-cpp" else word for word in how]
    result = interrupted_at_import_of("numpy", [sys.executable, *words], tmp_path)
    assert result.stderr.endswith("KeyboardInterrupt\n")
