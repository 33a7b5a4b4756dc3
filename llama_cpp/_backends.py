"""Starts ggml's loadable backends, and keeps the reason of each GPU backend that gave no device.

ggml's own loader is not used. It searches the working directory, fails in silence, takes a backend of any build, and on
Windows finds no DLL that lies beside the backend.
"""

import contextlib
import ctypes
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from . import _cuda
from ._dependencies import MissingLibrary, close_library, open_library
from ._environment import share_environment
from ._locks import fork_safe_lock

# The folder of site-packages that backend wheels install into.
_WHEELS = "llama_cpp_backends"
_FILE = re.compile(r"(?:lib)?ggml-(?!base\b)(?P<kind>[a-z]+)(?:-[\w.-]+)?\.(?:so|dll|dylib)")
_ON_THE_CPU = ("cpu", "blas", "zdnn", "zendnn", "rpc")
_CHOSEN = "GGML_BACKEND_PATH"
_DRIVERS = re.compile(r"libcuda\.so|nvcuda\.dll|libvulkan\.so|vulkan-1\.dll", re.IGNORECASE)
_SHORTEST_COMMIT = 7
_SIGACTION_BYTES = 256  # glibc's struct is the largest, at 152
_Log = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)


class Unused(NamedTuple):
    """A backend that gave no device."""

    kind: str
    reason: str
    # False for the Vulkan backend that every wheel has, where there is simply no driver or no GPU.
    is_fault: bool

    def __str__(self) -> str:
        return f"{self.kind}: {self.reason}"


class Backends:
    def __init__(self, folder: Path, ggml: ctypes.CDLL, ggml_base: ctypes.CDLL, *, is_ours: bool) -> None:
        self._folder, self._ggml, self._base, self._is_ours = folder, ggml, ggml_base, is_ours
        self._lock = fork_safe_lock()
        self._started: dict[str, Path] = {}
        self._unused: list[Unused] | None = None

    def start_cpu(self) -> None:
        """With a backend registered, llama.cpp no longer searches for any."""
        share_environment()
        failures = []
        for kind, files in _by_kind(self._folder).items():
            if kind in _ON_THE_CPU:
                failures += [failure for failure in self._start_first(kind, _best_first(files)) if kind == "cpu"]
        if failures and "cpu" not in self._started:
            raise RuntimeError(f"No CPU backend in {self._folder} can be used. {failures[0].reason}")

    def start_gpus(self) -> list[Unused]:
        with self._lock:
            if self._unused is None:
                share_environment()
                # CUDA comes before Vulkan, which may give way to it.
                kinds = sorted(_by_kind(self._folder, *_wheel_folders()).items())
                gpus = [(kind, files) for kind, files in kinds if kind not in _ON_THE_CPU]
                if chosen := os.environ.get(_CHOSEN):
                    gpus.append((_CHOSEN, [Path(chosen).absolute()]))
                with _ctrl_c_postponed() if gpus else contextlib.nullcontext():
                    self._unused = [failure for kind, files in gpus for failure in self._start_first(kind, files)]
            return self._unused

    def cpu_files(self, folder: Path) -> list[Path]:
        """The CPU backends of `folder`, with the variant that this process uses first."""
        in_use = self._started.get("cpu", Path()).name
        return sorted(_by_kind(folder).get("cpu", ()), key=lambda file: file.name != in_use)

    def _start_first(self, kind: str, files: list[Path]) -> list[Unused]:
        failures = []
        for file in files:
            if kind in self._started:
                break
            if failure := self._start(kind, file):
                failures.append(failure)
            else:
                self._started[kind] = file
        return [] if kind in self._started else failures

    def _start(self, kind: str, file: Path) -> Unused | None:
        if kind == "vulkan" and (reason := self._reason_against_vulkan()):
            return Unused(kind, reason, False)
        if kind == "cuda" and (reason := _cuda.unfit_reason(file)):
            return Unused(kind, reason, True)
        try:
            library = open_library(file, [] if kind in _ON_THE_CPU else runtime_folders())
        except MissingLibrary as missing:
            if _DRIVERS.match(missing.name):
                # A container often has the GPU's driver, but not the library through which Vulkan reaches it.
                lacking = "driver or no loader" if kind == "vulkan" else "driver"
                return Unused(kind, f"no {lacking} is installed ({missing}).", kind != "vulkan")
            if "ggml-base" in missing.name:
                return self._refusal(kind, file)
            return Unused(kind, f"{file} did not load, because {missing}.", True)
        except OSError as error:
            return Unused(kind, f"{file} did not load ({error}).", True)

        is_trusted = kind in (_CHOSEN, *_ON_THE_CPU) or (file.parent == self._folder and not self._is_ours)
        ours, theirs = text_of(self._base, "ggml_commit"), text_of(library, "llama_cpp_backend_commit")
        if not (same_commit(ours, theirs) if theirs else is_trusted):
            return self._refusal(kind, file, theirs)
        if not hasattr(library, "ggml_backend_init"):
            return None  # It is linked to ggml, which starts it.

        library.ggml_backend_init.restype = ctypes.c_void_p
        count_devices = self._base["ggml_backend_reg_dev_count"]
        count_devices.restype = ctypes.c_size_t
        with contextlib.ExitStack() as stack:
            lines = [] if kind in _ON_THE_CPU else stack.enter_context(self._captured_log())
            backend = ctypes.c_void_p(library.ggml_backend_init())
            if backend and (kind in _ON_THE_CPU or count_devices(backend)):
                self._ggml["ggml_backend_register"](backend)
                return None
        reason = "its driver has no GPU to offer" if backend else "no working driver was found"
        return Unused(kind, f"{reason} ({lines[-1].rstrip('.')})." if lines else f"{reason}.", kind != "vulkan")

    def _reason_against_vulkan(self) -> str | None:
        """Beside a CUDA wheel it would offer each card again, also those that CUDA_VISIBLE_DEVICES hides."""
        if "GGML_DISABLE_VULKAN" in os.environ:
            return "GGML_DISABLE_VULKAN is set."
        wheels = _by_kind(*_wheel_folders()).get("cuda", [])
        is_cuda_chosen = self._started.get("cuda") in wheels or "CUDA_VISIBLE_DEVICES" in os.environ
        if wheels and is_cuda_chosen and "GGML_VK_VISIBLE_DEVICES" not in os.environ:
            return "it stays off beside a CUDA wheel. Set GGML_VK_VISIBLE_DEVICES to the cards that it may use."
        return None

    def _refusal(self, kind: str, file: Path, commit: str = "") -> Unused:
        origin = f"llama.cpp {commit}" if commit else "another build of llama.cpp"
        ours = text_of(self._base, "ggml_commit")
        return Unused(kind, f"{file} is refused. It belongs to {origin}, and this package has {ours}.", True)

    @contextlib.contextmanager
    def _captured_log(self) -> Iterator[list[str]]:
        """A backend without a driver logs errors, which are none for a program that wants no GPU."""
        lines: list[str] = []
        capture = _Log(lambda _level, text, _data: lines.extend(text.decode(errors="replace").strip().splitlines()))
        callback, user_data = ctypes.c_void_p(), ctypes.c_void_p()
        if hasattr(self._base, "ggml_log_get"):
            self._base["ggml_log_get"](ctypes.byref(callback), ctypes.byref(user_data))
        try:
            self._base["ggml_log_set"](capture, None)
            yield lines
        finally:
            self._base["ggml_log_set"](callback, user_data)
            for line in lines:
                logging.getLogger("llama-cpp-python").debug("%s", line)


@contextlib.contextmanager
def _ctrl_c_postponed() -> Iterator[None]:
    """A driver takes seconds to start and then logs, and ctypes would drop a KeyboardInterrupt in that callback."""
    handler = signal.getsignal(signal.SIGINT)
    presses: list[tuple[int, FrameType | None]] = []
    with contextlib.ExitStack() as stack:
        if callable(handler):
            stack.callback(lambda: presses and handler(*presses.pop()))
            with contextlib.suppress(ValueError):  # Only the main thread may, and only there do handlers run.
                _set_python_handler(lambda number, frame: presses.append((number, frame)))
                stack.callback(_set_python_handler, handler)
        yield


def _set_python_handler(handler: Callable[[int, FrameType | None], object]) -> None:
    """`signal.signal` alone would also replace a handler and flags that C code has set for Ctrl-C."""
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, handler)
    else:
        sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
        sigaction(signal.SIGINT, None, action)
        signal.signal(signal.SIGINT, handler)
        sigaction(signal.SIGINT, action, None)


def text_of(library: ctypes.CDLL, function: str) -> str:
    """What a function without arguments returns. Empty if the library lacks it."""
    if not hasattr(library, function):
        return ""
    return str(ctypes.CFUNCTYPE(ctypes.c_char_p)((function, library))().decode(errors="replace"))


def same_commit(one: str, other: str) -> bool:
    """Git shortens a hash to a length of its own choice. Any other label, such as a changed tree's, must be equal."""
    if all(re.fullmatch(f"[0-9a-f]{{{_SHORTEST_COMMIT},}}", commit) for commit in (one, other)):
        return one.startswith(other) or other.startswith(one)
    return one == other and one not in ("", "unknown")


def _by_kind(*folders: Path) -> dict[str, list[Path]]:
    kinds: dict[str, list[Path]] = {}
    for folder in folders:
        for file in sorted(folder.glob("*ggml-*")):
            # Only a library that ggml links to has a versioned twin, and opening the plain name would load it twice.
            if (found := _FILE.fullmatch(file.name)) and len(list(folder.glob(f"{file.stem}.[sd0-9]*"))) == 1:
                kinds.setdefault(found["kind"], []).append(file)
    return kinds


def _best_first(variants: list[Path]) -> list[Path]:
    """Each scores itself for this CPU, with 0 if it cannot run. Where none can, trying them gives the reason."""
    if len(variants) == 1:
        return variants
    scores = {}
    for file in variants:
        with contextlib.suppress(OSError):
            library = open_library(file)
            scores[file] = library.ggml_backend_score() if hasattr(library, "ggml_backend_score") else 0.5
            close_library(library)
    usable = sorted((file for file in scores if scores[file]), key=lambda file: -scores[file])
    return usable + [file for file in variants if file not in scores]


def _wheel_folders() -> list[Path]:
    """The newest CUDA comes first."""
    return [folder for entry in sys.path for folder in sorted(Path(entry, _WHEELS).absolute().glob("*/"), reverse=True)]


def runtime_folders() -> list[Path]:
    """Where NVIDIA's packages and PyTorch keep the CUDA runtime."""
    # PyTorch's own come first: imported later, it would be bound to ours.
    places = ("torch/lib", "nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/*64")
    return [folder for place in places for entry in sys.path for folder in Path(entry).absolute().glob(place)]
