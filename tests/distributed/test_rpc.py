"""One model over two RPC workers on loopback. A lost worker aborts its client, so clients are child processes."""

import contextlib
import json
import os
import re
import shutil
import subprocess

import pytest

from llama_cpp import InvalidArgumentError, Llama, llama_supports_rpc
from llama_cpp._library import library_folder
from tests.support import models
from tests.support.ports import free_port, wait_for_port
from tests.support.process import run_python

needs_rpc = pytest.mark.skipif(not llama_supports_rpc(), reason="needs a build with -DGGML_RPC=on")

COMPLETE = """
    import json, sys
    from llama_cpp import Llama

    for options in json.loads(sys.argv[2]):
        with Llama(sys.argv[1], n_threads=1, n_threads_batch=1, **options) as llm:
            print(json.dumps(llm("The capital of France is", max_tokens=4, temperature=0)["choices"][0]["text"]))
"""


@pytest.fixture
def workers(tmp_path):
    """Each worker's address, and the file in which it logs every command that it serves."""
    program = shutil.which("ggml-rpc-server", path=library_folder())
    logs = {}
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            port = free_port()
            log = logs[f"127.0.0.1:{port}"] = tmp_path / f"{port}.log"
            child = subprocess.Popen(
                [program, "--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--device", "CPU"],
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
                env=os.environ | {"GGML_RPC_DEBUG": "1"},
            )
            stack.enter_context(child)
            stack.callback(child.kill)
            wait_for_port(port, child)
        yield logs


def complete(model, *option_sets):
    result = run_python(COMPLETE, model, json.dumps(option_sets), timeout=200)
    return list(map(json.loads, result.stdout.splitlines())), result.stderr


@needs_rpc
def test_layers_sit_and_run_on_both_workers(workers):
    spread = {"rpc_servers": ",".join(workers), "n_gpu_layers": -1, "tensor_split": [2, 1]}
    (remote, local), log = complete(models.smollm(), spread, {"verbose": False})
    assert remote == local
    assert "Paris" in remote
    first, second = (float(re.search(rf"{address}\] model buffer size = +([\d.]+)", log)[1]) for address in workers)
    assert first > second > 30  # MiB, of 138
    for file in workers.values():
        assert "graph_compute" in file.read_text()


@needs_rpc
def test_memory_and_hidden_states_are_read_from_workers(workers):
    code = """
        import sys
        from llama_cpp import Llama, estimate_memory

        options = {"rpc_servers": sys.argv[3], "n_gpu_layers": -1, "lora_path": sys.argv[2], "verbose": False}
        estimate = estimate_memory(sys.argv[1], **options)
        with Llama(sys.argv[1], **options) as llm:
            devices = llm.memory_usage().devices
            remote = llm.hidden_states("AB", 1)
        with Llama(sys.argv[1], lora_path=sys.argv[2], verbose=False) as llm:
            assert abs(llm.hidden_states("AB", 1) - remote).max() < 0.05
        assert list(devices) == list(estimate.devices) == ["CPU", "RPC0", "RPC1"], devices
        assert devices["CPU"].cache == 0 < devices["RPC0"].cache, devices
        for name, device in devices.items():
            assert abs(estimate.devices[name].total / device.total - 1) < 0.02, (estimate, devices)
    """
    run_python(code, models.tiny(), models.tiny_lora(), ",".join(workers))


@needs_rpc
def test_workers_serve_one_model_after_another_and_only_those_that_name_them(workers):
    first, second = workers
    named = {"rpc_servers": [first], "n_gpu_layers": -1}
    texts, log = complete(models.tiny(), named, named, {"n_gpu_layers": -1})
    assert texts == [texts[0]] * 3
    assert log.count(f"{first}] model buffer size") == 2
    assert "graph_compute" not in workers[second].read_text()


@needs_rpc
def test_auto_fits_the_layers_beside_the_users_own_placement(workers):
    program = """
        import json, os, sys
        from llama_cpp import Llama
        from llama_cpp._native import placement

        # A worker on a CPU offers all of the machine's memory, so only the margin can make it small.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        for megabytes, options in json.loads(sys.argv[2]):
            placement._FREE_BYTES_A_DEVICE = memory - megabytes * 2**20
            with Llama(sys.argv[1], n_gpu_layers="auto", n_ctx=2**16, n_batch=2, verbose=False, **options) as llm:
                print(llm.model_params.n_gpu_layers)
    """
    one, both = {"rpc_servers": next(iter(workers))}, {"rpc_servers": list(workers)}
    # The model has two layers and an output, and each layer's cache takes 16 MiB.
    cases = [(size, one | {"cpu_moe": True}) for size in (8, 28, 100)]
    cases += [(28, one | {"n_cpu_moe": 1}), (28, both | {"tensor_split": [99, 1]})]
    assert run_python(program, models.tiny_moe(), json.dumps(cases)).stdout.split() == ["1", "2", "-1", "2", "2"]


def test_a_worker_that_cannot_be_used_is_an_error():
    code = """
        import sys
        from llama_cpp import Llama, ModelLoadError, live_handles

        try:
            Llama(sys.argv[1], rpc_servers=sys.argv[2], n_gpu_layers=-1, verbose=False)
        except ModelLoadError as error:
            print(error, sum(live_handles().values()))
    """
    address = f"127.0.0.1:{free_port()}"
    printed = run_python(code, models.tiny(), address).stdout.strip()
    assert address in printed
    assert ("no RPC worker answers" if llama_supports_rpc() else "-DGGML_RPC=on") in printed
    assert printed.endswith(" 0")


@pytest.mark.parametrize("servers", ["127.0.0.1", "127.0.0.1:0", "127.0.0.1:port", ":50052"])
def test_a_malformed_address_is_refused(servers):
    with pytest.raises(InvalidArgumentError, match="host:port"):
        Llama(models.tiny(), rpc_servers=servers, n_gpu_layers=-1, verbose=False)
