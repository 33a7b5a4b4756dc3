"""Our kernels, compiled for each instruction set that this CPU can run, in place of the installed ones. Linux only."""

import functools
import hashlib
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

from llama_cpp._library import library_folder
from tests.support.process import ROOT, STOCK_KERNELS, run_function

AVX2 = ("avx2", "fma", "f16c")
AVX512 = (*AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")
FEATURES = {"avx2": AVX2, "avx-vnni": (*AVX2, "avxvnni"), "avx512": AVX512, "avx512-vnni": (*AVX512, "avx512vnni")}
CPU = Path("/proc/cpuinfo")
# Under qemu-user that file describes the host.
IS_LINUX_ON_X86 = CPU.exists() and platform.machine() == "x86_64"
CPU_FEATURES = set(CPU.read_text().replace("_", "").split()) if IS_LINUX_ON_X86 else set()


def needs(features):
    return pytest.mark.skipif(not set(features) <= CPU_FEATURES, reason=f"needs Linux and {features[-1]}")


needs_our_kernels = needs(AVX2)
each_variant = pytest.mark.parametrize(
    "variant",
    [
        pytest.param("installed", marks=needs_our_kernels),
        *(pytest.param(name, marks=needs(features)) for name, features in FEATURES.items()),
    ],
)


@functools.cache
def compiled(variant):
    patches, ggml = ROOT / "vendor" / "patches", ROOT / "vendor" / "llama.cpp" / "ggml"
    inputs = [
        *sorted(path for path in patches.rglob("*") if path.is_file()),
        ROOT / "vendor" / "pin.json",
        Path(__file__),
    ]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:8]
    folder = ROOT / "build" / "kernel-variants" / f"{variant}-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if (library := folder / "kernels.so").exists():
            return library
        compiler = os.environ.get("CXX", "c++")
        flags = ["-std=c++17", "-O3", "-fPIC", *(f"-m{feature}" for feature in FEATURES[variant])]
        flags += [f"-I{ggml / part}" for part in ("include", "src", "src/ggml-cpu")]
        cached = ["ccache"] if shutil.which("ccache") else []
        jobs = [subprocess.Popen([*cached, compiler, *flags, "-c", file], cwd=folder) for file in patches.glob("*.cpp")]
        assert not any([job.wait() for job in jobs])  # noqa: C419
        subprocess.run([compiler, "-shared", *folder.glob("*.o"), "-o", library], check=True)
    return library


def run_with(variant, function, *arguments):
    """Call a test module's function in a new process. `variant` may also be "stock", for ggml's own kernels."""
    # Threads that outnumber the cores would spin at each barrier.
    env = {"OMP_WAIT_POLICY": "passive"}
    if variant == "stock":
        env |= STOCK_KERNELS
    elif variant != "installed":
        # The loader binds ggml's calls to the first library that defines them.
        libraries = [os.environ.get("LD_PRELOAD", ""), compiled(variant), library_folder() / "libggml-cpu.so"]
        env |= {"KERNEL_VARIANT": str(compiled(variant)), "LD_PRELOAD": " ".join(map(str, libraries))}
    return run_function(function, *arguments, env=env, timeout=500)
