"""Device memory as the driver hands it out. Nothing here asks llama.cpp or this package what it holds."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from llama_cpp._native import gpu, system
from tests.gpu.libraries import compiled

MIB = 2**20


class VulkanMeter:
    """The sum of vkAllocateMemory less vkFreeMemory, over the living processes that were started for it."""

    title = "counted at vkAllocateMemory and vkFreeMemory"
    slack = 0

    @staticmethod
    def environment(folder):
        return {"LD_PRELOAD": compiled("vulkan_meter", "-ldl"), "VULKAN_METER": str(folder)}

    def used(self):
        total = 0
        for file in Path(os.environ["VULKAN_METER"]).iterdir():
            with contextlib.suppress(psutil.NoSuchProcess):
                if psutil.Process(int(file.name)).status() != psutil.STATUS_ZOMBIE:
                    total += int.from_bytes(file.read_bytes(), sys.byteorder, signed=True)
        return total


class NvidiaMeter:
    """All that is in use on the machine's cards, since containers hide which process has it. They must be idle."""

    title = "as nvidia-smi reports it"
    slack = 32 * MIB  # the runtime loads a kernel, for good, when it is first used

    @staticmethod
    def environment(_folder):
        return {}

    def used(self):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return MIB * sum(map(int, subprocess.check_output(query).split()))


def for_this_machine():
    """The class that can watch the GPU in use, if there is one."""
    if sys.platform != "linux" or not gpu.is_present():
        return None
    if "CUDA" in system.backends():
        return NvidiaMeter if shutil.which("nvidia-smi") else None
    return VulkanMeter if "Vulkan" in system.backends() else None


def of_this_process():
    """Within a process that has a meter's `environment`. It starts no driver."""
    return VulkanMeter() if "VULKAN_METER" in os.environ else NvidiaMeter()


def vulkan_driver():
    """Within such a process: `grant_allocations` and `lose_device` of vulkan_meter.cpp."""
    return ctypes.CDLL(None)
