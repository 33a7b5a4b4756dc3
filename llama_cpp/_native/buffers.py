"""Passing arrays to native code."""

import ctypes
from typing import Any


def address_of(array: Any) -> int:
    """Of a writable, contiguous array. `ndarray.ctypes` is slower, and leaves strings in CPython's method cache."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array)) if array.size else 0
