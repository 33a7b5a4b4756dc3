"""Whether there is a GPU to use and, if not, why."""

from .. import _library
from .. import llama_cpp as raw
from . import system
from .bridge import Function
from .process import start_backend

_has_gpu = Function("shim_has_gpu")

_UNUSED = "n_gpu_layers asks for a GPU, but the model runs on the CPU. "
_NO_BACKEND = (
    "No GPU backend is installed. Install the portable wheel for Vulkan, add its CUDA wheel, "
    "or build with CMAKE_ARGS=-DGGML_CUDA=on."
)


def is_present() -> bool:
    start_backend()
    return bool(_has_gpu())


def faults() -> list[str]:
    """Why backends that were installed on purpose gave no device."""
    return [str(backend) for backend in _library.backends().start_gpus() if backend.is_fault]


def unused_backends() -> list[str]:
    return [str(backend) for backend in _library.backends().start_gpus()]


def reasons_for_none() -> list[str]:
    unused = unused_backends()
    if [backend.kind for backend in _library.backends().start_gpus()] == ["vulkan"]:
        unused.append("For an NVIDIA card, add this package's CUDA wheel.")
    # A backend that is linked to another build of llama.cpp is registered whether it has a device or not.
    linked = system.backends().keys() - {"CPU", "BLAS", "RPC"}
    return unused or [f"{name}: it has no device." for name in sorted(linked)] or [_NO_BACKEND]


def warning(placed: raw.llama_model_params) -> str | None:
    """What to say of a model whose `n_gpu_layers` asked for a GPU. None if all is well."""
    if not is_present():
        return _UNUSED + " ".join(reasons_for_none())
    if placed.split_mode == raw.LLAMA_SPLIT_MODE_NONE and placed.main_gpu < 0:
        return _UNUSED + "main_gpu=-1 names none."
    if not placed.n_gpu_layers:
        return _UNUSED + "No layer fits its free memory."
    # Vulkan on an integrated GPU may be standing in for CUDA on a fast card.
    return "A GPU backend is installed but not used. " + " ".join(faults()) if faults() else None
