import os
import sys

import pytest

from llama_cpp import Llama
from llama_cpp._native.process import cpu_quota, physical_cores, usable_cores
from tests.support import models
from tests.support.process import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and affinity masks are Linux's")


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


V1 = "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_"


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, None),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, None),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "350000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "20000 100000"}, 1),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "2 1", "sys/fs/cgroup/a/b/cpu.max": "8 1"}, 2),
        ({"proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/x", V1 + "quota_us": "400", V1 + "period_us": "100"}, 4),
        ({"proc/self/cgroup": "4:cpu,cpuacct:/", V1 + "quota_us": "-1", V1 + "period_us": "100"}, None),
    ],
)
def test_the_tightest_cgroup_sets_the_quota(tmp_path, files, quota):
    assert cpu_quota(machine(tmp_path, files)) == quota


def test_hyperthreads_of_one_core_count_once(tmp_path):
    siblings = {
        f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)
    }
    machine(tmp_path, siblings)
    assert physical_cores(set(range(8)), tmp_path) == 4
    assert physical_cores({0, 4, 1}, tmp_path) == 2


def test_a_quota_caps_the_cores(tmp_path):
    assert usable_cores(machine(tmp_path, {})) == len(os.sched_getaffinity(0))
    assert usable_cores(machine(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "1 1"})) == 1


def test_default_threads_follow_the_affinity_mask():
    with Llama(models.tiny(), verbose=False) as llm:
        assert llm.n_threads == llm.n_threads_batch == usable_cores()
    pinned = """
import os, sys, llama_cpp
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
llm = llama_cpp.Llama(sys.argv[1], verbose=False)
print(llama_cpp.llama_n_threads(llm.ctx), llama_cpp.llama_n_threads_batch(llm.ctx))
"""
    assert run_python(pinned, models.tiny()).stdout.split() == ["1", "1"]
