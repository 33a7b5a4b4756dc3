"""Finds and loads the native libraries, and gives their functions Python signatures."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from ._backends import Backends
from ._dependencies import open_library

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A GPU's driver is started by the first of these. On import that would cost time, and spoil it for a forked child.
_NEED_DEVICES = frozenset(
    {
        "llama_backend_init",
        "llama_supports_gpu_offload",
        "llama_print_system_info",
        "llama_model_init_from_user",
        "llama_model_load_from_file",
        "llama_model_load_from_file_ptr",
        "llama_model_load_from_splits",
        "mtmd_init_from_file",
    }
)


def _library_file(name: str, folder: Path) -> Path | None:
    if sys.platform == "win32":
        spellings = [f"{name}.dll", f"lib{name}.dll"]
    elif sys.platform == "darwin":
        spellings = [f"lib{name}.dylib", f"lib{name}.so"]
    else:
        spellings = [f"lib{name}.so"]
    if name.startswith("ggml"):
        # A stock libllama links to the versioned file, of which a wheel's plain one is a separate copy.
        spellings[:0] = [file.name for end in ("so.?", "?.dylib") for file in folder.glob(f"lib{name}.{end}")]
    return next((folder / spelling for spelling in spellings if (folder / spelling).is_file()), None)


@functools.cache
def library_folder() -> Path:
    """The package's own `lib` folder. In a checkout that is the installed copy's."""
    beside = Path(__file__).absolute().with_name("lib")
    candidates = (beside, *(Path(entry, "llama_cpp", "lib").absolute() for entry in sys.path))
    return next((folder for folder in candidates if _library_file("llama", folder)), beside)


def load_shared_library(lib_base_name: str, base_path: Path) -> ctypes.CDLL:
    """Load a native library.

    Args:
        lib_base_name: Its name without prefix or suffix, such as "llama".
        base_path: The folder that holds it.
    """
    folder = Path(base_path).absolute()
    file = _library_file(lib_base_name, folder)
    if file is None:
        raise FileNotFoundError(
            f"Shared library with base name '{lib_base_name}' not found in {folder}. "
            "Build it with `pip install .`, or check LLAMA_CPP_LIB_PATH and MTMD_CPP_LIB."
        )
    if sys.platform == "win32":
        # Windows finds a DLL's dependencies only in the folders that it is told about.
        toolkits = [Path(os.environ[variable]) for variable in ("CUDA_PATH", "HIP_PATH") if variable in os.environ]
        for dependencies in (folder, *(kit / part for kit in toolkits for part in ("bin", "bin/x64", "lib"))):
            if dependencies.is_dir():
                os.add_dll_directory(str(dependencies))
    try:
        return open_library(file)
    except OSError as error:
        raise RuntimeError(f"Failed to load shared library '{file}': {error}") from None


def folder_of(name: str) -> Path:
    if name == "mtmd" and (chosen := os.environ.get("MTMD_CPP_LIB")):
        return Path(chosen)
    chosen = os.environ.get("LLAMA_CPP_LIB_PATH")
    if chosen and (name == "llama" or _library_file(name, Path(chosen))):
        return Path(chosen)
    return library_folder()


@functools.cache
def load(name: str) -> ctypes.CDLL:
    """One of "llama", "mtmd", "ggml", "ggml-base" and "llama-shim"."""
    if name in ("mtmd", "llama-shim"):
        load("llama")  # First, so that they link to the one that the user chose.
    folder = folder_of(name)
    is_ours_on_theirs = folder == library_folder() != folder_of("llama")
    if name in ("mtmd", "llama-shim") and is_ours_on_theirs and sys.platform == "linux":
        try:
            return _load_linked_to_chosen_build(name)
        except RuntimeError:
            return load("llama")  # It is of another commit. The raw API imports, and reports each missing function.
    library = load_shared_library(name, folder)
    if name == "llama":
        backends().start_cpu()
    return library


def _load_linked_to_chosen_build(name: str) -> ctypes.CDLL:
    """A stock build calls itself libllama.so.1, so the loader would add our libllama.so as a second copy."""
    import tempfile

    with tempfile.TemporaryDirectory() as links:
        for other in ("llama", "mtmd", "ggml", "ggml-base", "ggml-cpu", "llama-shim"):
            if file := _library_file(other, folder_of(other).absolute()):
                Path(links, f"lib{other}.so").symlink_to(file)
        return load_shared_library(name, Path(links))


@functools.cache
def backends() -> Backends:
    folder = folder_of("llama").absolute()
    return Backends(folder, load("ggml"), load("ggml-base"), is_ours=folder == library_folder())


def ctypes_function_for_shared_library(lib: ctypes.CDLL) -> "_Declarer":
    """A decorator factory that replaces a typed stub with the native function that it describes.

    Args:
        lib: The library that has the functions.
    """
    return _Declarer(lib)


class _FunctionOnDevices(ctypes.CFUNCTYPE(None)):  # type: ignore[misc]
    _flags_ = ctypes.CDLL._func_flags_

    def __call__(self, *arguments: object) -> Any:
        backends().start_gpus()
        return super().__call__(*arguments)


class _Declarer:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def __call__(
        self, name: str, argtypes: Sequence[Any], restype: Any, enabled: bool = True
    ) -> Callable[[_Function], _Function]:
        def replace(stub: _Function) -> _Function:
            if not enabled:
                return stub
            function = getattr(self._library, name, None)
            if function is None:
                # Another build may lack a function that the program never calls.
                function = functools.partial(self._report_missing, name)
            else:
                if name in _NEED_DEVICES:
                    function = _FunctionOnDevices((name, self._library))
                function.argtypes, function.restype = argtypes, restype
            return cast(_Function, functools.update_wrapper(function, stub))

        return replace

    def _report_missing(self, name: str, *arguments: object) -> NoReturn:
        raise AttributeError(f"{self._library._name} has no function {name}: it was built from another llama.cpp")
