"""Loadable backends: which are started, and what a program hears of a GPU that it does not get.

The backends here are small libraries that the tests compile. scripts/check-cuda and check-vulkan load the real ones.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llama_cpp import _backends, _dependencies, _library
from llama_cpp._native import gpu
from tests.gpu.pretending import with_gpus
from tests.support import models
from tests.support.process import ROOT, run_python

COMMIT = _backends.text_of(_library.load("ggml-base"), "ggml_commit")
GGML = ROOT / "vendor" / "llama.cpp" / "ggml"
LOAD_TWICE = """
    import sys, llama_cpp
    for _ in range(2):
        with llama_cpp.Llama(sys.argv[1], n_gpu_layers=eval(sys.argv[2]), n_threads=1, verbose=False) as llm:
            assert llm("Hi", max_tokens=2)["usage"]["completion_tokens"] == 2
"""
WITHOUT_DEVICES = """
    #include "ggml-backend-impl.h"
    #include "ggml-impl.h"
    #include <stdio.h>
    static size_t count(ggml_backend_reg_t backend) { return 0; }
    ggml_backend_reg_t ggml_backend_init(void) {
        static struct ggml_backend_reg backend = {GGML_BACKEND_API_VERSION, {.get_device_count = count}};
        puts("started");
        fflush(stdout);
        GGML_LOG_ERROR("the driver is too old\\n");
        return &backend;
    }
"""
NVIDIA_DRIVER = """
    static int capabilities[] = {CARDS};
    int cuInit(unsigned flags) { return 0; }
    int cuDriverGetVersion(int * version) { *version = VERSION; return 0; }
    int cuDeviceGetCount(int * count) { *count = sizeof capabilities / sizeof(int); return 0; }
    int cuDeviceGet(int * device, int index) { *device = index; return 0; }
    int cuDeviceGetAttribute(int * value, int attribute, int device) {
        *value = attribute == 75 ? capabilities[device] / 10 : capabilities[device] % 10;
        return attribute != 75 && attribute != 76;
    }
"""
# Of ggml's choice for every toolkit from 12.8 on.
ARCHITECTURES = ["75-virtual", "80-virtual", "86-real", "89-real", "90-virtual", "120a-real"]

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="builds ELF libraries")
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="rewrites a DLL")


@pytest.fixture
def _no_gpu():
    if gpu.is_present() or _library.backends().start_gpus():
        pytest.skip("This build has a GPU backend of its own")


def compile_library(file, source, *flags):
    file.parent.mkdir(parents=True, exist_ok=True)
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-fPIC", f"-I{GGML}/include", f"-I{GGML}/src"]
    command = [*compiler, f"-Wl,-soname,{file.name},--no-as-needed", "-o", file, "-xc", "-", "-xnone", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return file


def install_backend(site, kind="cuda", commit=COMMIT, needs=None, folder="cuda13"):
    """As a backend wheel does. It `needs` a library of this name, which is not installed."""
    stamp = f'const char * llama_cpp_backend_commit(void) {{ return "{commit}"; }}' if commit else ""
    libraries = [_library.load("ggml-base")._name]
    if needs:
        libraries.append(compile_library(site / "elsewhere" / needs, "int version;"))
    file = site / "llama_cpp_backends" / folder / f"libggml-{kind}.so"
    return compile_library(file, WITHOUT_DEVICES + stamp, *libraries)


def load_twice(site, n_gpu_layers=-1, **environment):
    return run_python(LOAD_TWICE, models.tiny(), repr(n_gpu_layers), env={"PYTHONPATH": str(site), **environment})


def command(site, *arguments, **environment):
    code = "import sys; from llama_cpp.cli import main; sys.exit(main())"
    return run_python(code, *arguments, env={"PYTHONPATH": str(site), **environment})


def the_warning(site):
    """`llama-cpp info` must give the same reason."""
    (warning,) = load_twice(site).stderr.splitlines()
    opening, _, reason = warning.partition(". ")
    assert opening == "n_gpu_layers asks for a GPU, but the model runs on the CPU"
    assert reason in command(site, "info").stdout
    return reason


@pytest.mark.usefixtures("_no_gpu")
class TestWithoutAGpu:
    def test_no_backend_is_installed(self, tmp_path):
        assert the_warning(tmp_path).startswith("No GPU backend is installed")

    def test_auto_asks_for_one_too_and_so_does_an_isolated_model(self):
        code = "import sys, llama_cpp; llama_cpp.Llama(sys.argv[1], n_gpu_layers='auto', isolated=True, verbose=False)"
        assert run_python(code, models.tiny()).stderr.count("asks for a GPU") == 1

    @on_linux
    def test_no_driver_is_installed(self, tmp_path):
        install_backend(tmp_path, needs="libcuda.so.9")
        assert the_warning(tmp_path) == "cuda: no driver is installed (libcuda.so.9 was not found)."

    @on_linux
    def test_the_driver_has_no_device(self, tmp_path):
        install_backend(tmp_path)
        assert the_warning(tmp_path) == "cuda: its driver has no GPU to offer (the driver is too old)."

    @on_linux
    def test_a_library_is_missing(self, tmp_path):
        backend = install_backend(tmp_path, needs="libcublas.so.99")
        assert the_warning(tmp_path) == f"cuda: {backend} did not load, because libcublas.so.99 was not found."

    @on_linux
    def test_a_damaged_backend_is_named(self, tmp_path):
        (backend := install_backend(tmp_path)).write_text("not a library")
        assert load_twice(tmp_path).stderr.count(f"{backend} did not load") == 1

    @on_linux
    @pytest.mark.parametrize(
        "foreign", [{"commit": "0123456789"}, {"commit": None}, {"commit": None, "needs": "libggml-base.so.7"}]
    )
    def test_a_backend_of_another_build_is_refused_before_it_starts(self, tmp_path, foreign):
        backend = install_backend(tmp_path, **foreign)
        result = load_twice(tmp_path)
        assert f"{backend} is refused. It belongs to" in result.stderr
        assert COMMIT in result.stderr
        assert (foreign["commit"] or "another build") in result.stderr
        assert result.stdout == ""

    @on_linux
    def test_a_program_that_asks_for_none_hears_nothing(self, tmp_path):
        install_backend(tmp_path)
        assert load_twice(tmp_path, 0).stderr == ""

    @on_linux
    @pytest.mark.parametrize(("kind", "n_warnings"), [("vulkan", 0), ("cuda", 1)])
    def test_the_command_by_default_warns_only_of_a_backend_that_was_added(self, tmp_path, kind, n_warnings):
        install_backend(tmp_path, kind)
        result = command(tmp_path, "chat", models.tiny(), "--n-ctx", "256", "--max-tokens", "1", "Hi")
        assert result.stderr.count("asks for a GPU") == n_warnings

    @on_linux
    def test_vulkan_without_its_loader_points_to_cuda(self, tmp_path):
        install_backend(tmp_path, "vulkan", needs="libvulkan.so.9")
        assert load_twice(tmp_path).stderr.endswith(
            "vulkan: no driver or no loader is installed (libvulkan.so.9 was not found). "
            "For an NVIDIA card, add this package's CUDA wheel.\n"
        )

    @on_linux
    @pytest.mark.parametrize(
        ("cards", "driver", "reason"),
        [
            ("61", 13000, "has no kernels for card 0 (compute capability 6.1)."),
            ("89, 61", 13000, "has no kernels for card 1 (compute capability 6.1)."),
            ("80", 12040, "(compute capability 8.0) needs a driver for CUDA 12.8, and this one is for 12.4."),
            ("121", 12040, "(compute capability 12.1) needs a driver for CUDA 12.8, and this one is for 12.4."),
            ("86, 87, 89, 120", 12040, None),
            ("75, 80, 90, 100, 121", 12080, None),
        ],
    )
    def test_cuda_is_kept_from_a_card_that_its_kernels_cannot_run_on(self, tmp_path, cards, driver, reason):
        built = {"toolkit": [12, 8], "architectures": ARCHITECTURES}
        install_backend(tmp_path).with_name("kernels.json").write_text(json.dumps(built))
        compile_library(tmp_path / "libcuda.so.1", NVIDIA_DRIVER, f"-DCARDS={cards}", f"-DVERSION={driver}")
        result = load_twice(tmp_path, LD_LIBRARY_PATH=str(tmp_path))
        assert result.stdout == ("" if reason else "started\n")
        assert (reason or "no GPU to offer") in result.stderr

    @on_linux
    @pytest.mark.parametrize(
        ("cuda_devices", "variables", "does_start"),
        [
            ("gpu", {}, False),
            ("gpu", {"GGML_VK_VISIBLE_DEVICES": "1"}, True),
            ("", {"CUDA_VISIBLE_DEVICES": ""}, False),
            ("", {}, True),
            (None, {"CUDA_VISIBLE_DEVICES": "0"}, True),
        ],
    )
    def test_vulkan_leaves_the_cards_to_a_cuda_wheel(self, tmp_path, monkeypatch, cuda_devices, variables, does_start):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        install_backend(tmp_path, "vulkan")
        if cuda_devices is not None:
            stamp = f'const char * llama_cpp_backend_commit(void) {{ return "{COMMIT}"; }}'
            cuda = tmp_path / "llama_cpp_backends" / "cuda13" / "libggml-cuda.so"
            compile_library(cuda, stamp, with_gpus(cuda_devices)["GGML_BACKEND_PATH"])
        result = load_twice(tmp_path, PRETEND_GPUS=cuda_devices or "", **variables)
        assert result.stdout == "started\n" * does_start
        assert (result.stderr == "") == bool(cuda_devices)
        info = command(tmp_path, "info", PRETEND_GPUS=cuda_devices or "", **variables).stdout
        assert ("Set GGML_VK_VISIBLE_DEVICES" in info) != does_start

    @on_linux
    def test_vulkan_can_be_turned_off(self, tmp_path):
        install_backend(tmp_path, "vulkan")
        result = load_twice(tmp_path, GGML_DISABLE_VULKAN="1")
        assert (result.stdout, "GGML_DISABLE_VULKAN is set" in result.stderr) == ("", True)


@on_linux
@pytest.mark.parametrize("place", ["nvidia/cu13/lib", "nvidia/cublas/lib", "torch/lib", "llama_cpp_backends/cuda13"])
def test_the_runtime_is_found_where_packages_put_it(tmp_path, place):
    install_backend(tmp_path, needs="libcublas.so.99")
    inner = compile_library(tmp_path / place / "libcublasLt.so.99", "int version;")
    compile_library(tmp_path / place / "libcublas.so.99", "int version;", inner)
    assert load_twice(tmp_path, 0).stdout == "started\n"


@on_linux
@pytest.mark.parametrize(
    "call", ["llama_cpp.llama_backend_init()", "llama_cpp.llama_supports_gpu_offload()", "import llama_cpp._ggml"]
)
def test_a_gpu_starts_when_the_raw_api_first_needs_it(tmp_path, call):
    install_backend(tmp_path)
    code = f"import llama_cpp; print('imported', flush=True); {call}; {call}"
    assert run_python(code, env={"PYTHONPATH": str(tmp_path)}).stdout == "imported\nstarted\n"


@on_linux
def test_ctrl_c_is_not_lost_while_a_driver_starts(tmp_path):
    source = "#include <signal.h>\n" + WITHOUT_DEVICES.replace("fflush(stdout);", "fflush(stdout); raise(SIGINT);")
    backend = compile_library(tmp_path / "slow.so", source, _library.load("ggml-base")._name)
    code = """
        import llama_cpp
        try:
            llama_cpp.llama_backend_init()
        except KeyboardInterrupt:
            print("interrupted")
        llama_cpp.llama_backend_init()
    """
    assert run_python(code, env={"GGML_BACKEND_PATH": str(backend)}).stdout == "started\ninterrupted\n"


@on_linux
def test_a_handler_of_ctrl_c_from_c_code_outlasts_a_drivers_start(tmp_path):
    install_backend(tmp_path)
    code = """
        import faulthandler, signal, llama_cpp
        faulthandler.register(signal.SIGINT, chain=False)
        llama_cpp.llama_backend_init()
        signal.raise_signal(signal.SIGINT)
    """
    assert "most recent call first" in run_python(code, env={"PYTHONPATH": str(tmp_path)}).stderr


@on_linux
def test_the_best_cpu_variant_of_a_chosen_build_starts_quietly_on_import(tmp_path):
    folder = shutil.copytree(_library.library_folder(), tmp_path / "lib", ignore=shutil.ignore_patterns("converter"))
    for score in (0, 1000, 2000):
        source = f"""
            #include <stdio.h>
            int ggml_backend_score(void) {{ return {score}; }}
            void * ggml_backend_init(void) {{ puts("{score}"); fflush(stdout); return 0; }}
        """
        compile_library(folder / f"libggml-cpu-x{score}.so", source)
    result = run_python("import llama_cpp.llama_cpp", env={"LLAMA_CPP_LIB_PATH": str(folder)})
    # Each of these fails to start, so the next best is tried.
    assert (result.stdout, result.stderr) == ("2000\n1000\n", "")


@on_linux
def test_what_a_cpu_variant_logs_as_it_starts_is_shown(tmp_path):
    """Such as a kernel that failed its check."""
    folder = shutil.copytree(_library.library_folder(), tmp_path / "lib", ignore=shutil.ignore_patterns("converter"))
    source = WITHOUT_DEVICES + "int ggml_backend_score(void) { return 1000; }"
    compile_library(folder / "libggml-cpu-best.so", source, folder / "libggml-base.so")
    assert "too old" in run_python("import llama_cpp.llama_cpp", env={"LLAMA_CPP_LIB_PATH": str(folder)}).stderr


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("f5e6915", "f5e6915c2", True),
        ("f5e6915c3", "f5e6915c2", False),
        ("f5e6915-dirty", "f5e6915", False),
        ("unknown", "unknown", False),
    ],
)
def test_commits_are_compared_whole(one, other, same):
    assert _backends.same_commit(one, other) == _backends.same_commit(other, one) == same


def test_the_imports_of_a_windows_program_are_read():
    from pip._vendor import distlib

    launcher = Path(distlib.__file__).with_name("t64.exe")
    assert {name.lower() for name in _dependencies.imported_dlls(launcher)} == {"kernel32.dll", "shlwapi.dll"}


@on_windows
@pytest.mark.parametrize("place", [None, "nvidia/cu13/bin/x86_64", "torch/lib", "llama_cpp_backends/cuda13"])
def test_windows_finds_the_runtime_or_names_it(tmp_path, place):
    """A CPU backend that asks for its ggml under another name stands for one that needs a runtime."""
    base = Path(_library.load("ggml-base")._name)
    runtime = "cublas".ljust(len(base.stem), "x") + ".dll"
    content = _library.backends().cpu_files(base.parent)[0].read_bytes()
    (backend := tmp_path / "llama_cpp_backends" / "cuda13" / "ggml-cuda.dll").parent.mkdir(parents=True)
    backend.write_bytes(content.replace(base.name.encode(), runtime.encode()))
    if place:
        (tmp_path / place).mkdir(parents=True, exist_ok=True)
        shutil.copy(base, tmp_path / place / runtime)
    # Once it has loaded, it turns out to be no GPU backend of ours.
    assert (f"{backend} is refused" if place else f"{runtime} was not found") in load_twice(tmp_path).stderr

    code = "import runpy, sys; print(*(file for file, to in runpy.run_path(sys.argv[1])['datas'] if 'cuda13' in to))"
    hook = Path(_library.__file__).with_name("_pyinstaller") / "hook-llama_cpp.py"
    frozen_beside_it = run_python(code, hook, env={"PYTHONPATH": str(tmp_path)}).stdout
    assert frozen_beside_it.count(runtime) == bool(place)


@on_windows
def test_windows_finds_what_a_chosen_library_needs_on_path_or_names_it(tmp_path, monkeypatch):
    base = Path(_library.load("ggml-base")._name)
    runtime = "toolkit".ljust(len(base.stem), "x") + ".dll"
    content = Path(_library.load("ggml")._name).read_bytes()
    (tmp_path / "chosen.dll").write_bytes(content.replace(base.name.encode(), runtime.encode()))
    (tmp_path / "bin").mkdir()
    shutil.copy(base, tmp_path / "bin" / runtime)
    code = """
        import sys
        from llama_cpp._ctypes_extensions import load_shared_library
        try:
            print(hasattr(load_shared_library("chosen", sys.argv[1]), "ggml_backend_load"))
        except RuntimeError as error:
            print(error)
    """
    assert f"{runtime} was not found" in run_python(code, tmp_path).stdout
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    assert run_python(code, tmp_path).stdout.split() == ["True"]
