"""Whether a CUDA wheel has kernels for this machine's cards. Without them it starts, and its first kernel aborts.

Asking the runtime would make a context on each card, which holds memory there until the process ends.
"""

import ctypes
import json
import re
import sys
from pathlib import Path

_Version = tuple[int, int]
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


def unfit_reason(backend: Path) -> str | None:
    """None also where the driver does not answer, since the backend then says why in CUDA's own words."""
    try:
        built = json.loads(backend.with_name("kernels.json").read_bytes())
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except (OSError, ValueError):
        return None
    version, count, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    driver.cuDeviceGetCount(ctypes.byref(count))
    supported, needed = divmod(version.value // 10, 100), tuple(built["toolkit"])
    for index in range(count.value):
        device = ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(device), index)
        for value, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
            if driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device):
                return None
        forms = {form for name in built["architectures"] for form in _forms_for((major.value, minor.value), name)}
        card = f"card {index} (compute capability {major.value}.{minor.value})"
        if not forms:
            return f"{backend} has no kernels for {card}."
        if forms == {"virtual"} and supported < needed:
            return "{} needs a driver for CUDA {}.{}, and this one is for {}.{}.".format(card, *needed, *supported)
    return None


def _forms_for(card: _Version, architecture: str) -> set[str]:
    """What the card can use of one of CMake's CUDA_ARCHITECTURES: machine code, or PTX for the driver to compile."""
    found = re.fullmatch(r"(\d+)([af]?)(?:-(real|virtual))?", architecture)
    if not found:
        return {"real"}  # "native" or "all": the builder knew the cards
    target, scope = divmod(int(found[1]), 10), found[2]
    is_of_family = card[0] == target[0] and card >= target
    if scope:
        fits = dict.fromkeys(("real", "virtual"), card == target if scope == "a" else is_of_family)
    else:
        fits = {"real": is_of_family, "virtual": card >= target}
    return {form for form in fits if fits[form] and found[3] in (None, form)}
