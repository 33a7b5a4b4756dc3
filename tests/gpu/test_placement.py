"""Which devices a model takes, and how it is read, with GPUs of several kinds. These tests need no GPU."""

import json
from pathlib import Path

import pytest

import llama_cpp
from tests.distributed.test_rpc import needs_rpc, workers  # noqa: F401
from tests.gpu.pretending import needs_linux, with_gpus
from tests.support import models
from tests.support.llamas import load, say
from tests.support.process import run_function

pytestmark = needs_linux


def print_whether_mapped(option_sets):
    for options in json.loads(option_sets):
        with load(**options) as llm:
            say(llm, "ABC", 1)
            print(models.tiny() in Path("/proc/self/maps").read_text())


@pytest.mark.parametrize(("devices", "maps_when_offloaded"), [("integrated", False), ("integrated card", True)])
def test_a_model_is_not_mapped_beside_its_copy_on_an_integrated_gpu(devices, maps_when_offloaded):
    cases = [
        ({"n_gpu_layers": -1}, maps_when_offloaded),
        ({"n_gpu_layers": "auto"}, maps_when_offloaded),
        ({"n_gpu_layers": -1, "load_mode": llama_cpp.LLAMA_LOAD_MODE_AUTO}, maps_when_offloaded),
        ({"n_gpu_layers": -1, "load_mode": llama_cpp.LLAMA_LOAD_MODE_MMAP}, True),
        ({"n_gpu_layers": -1, "use_mmap": False}, False),
        ({"n_gpu_layers": 0}, True),
    ]
    printed = run_function(print_whether_mapped, json.dumps([each for each, _ in cases]), env=with_gpus(devices))
    assert printed.split() == [str(is_mapped) for _, is_mapped in cases]


def print_devices(server):
    for options in ({}, {"rpc_servers": server}):
        with load(n_gpu_layers=-1, tensor_split=[1, 1, 1, 1], **options) as llm:
            print(*(name for name in llm.memory_usage().devices if name != "CPU"))


@needs_rpc
@pytest.mark.parametrize(
    ("devices", "used"),
    [("integrated", "Pretend0"), ("integrated card", "Pretend1"), ("card:a card:a card:b", "Pretend0 Pretend2")],
)
def test_rpc_servers_join_the_gpus_that_llama_cpp_would_choose(workers, devices, used):  # noqa: F811
    alone, joined = run_function(print_devices, next(iter(workers)), env=with_gpus(devices)).splitlines()
    assert alone == used
    assert joined == f"{used} RPC0"
