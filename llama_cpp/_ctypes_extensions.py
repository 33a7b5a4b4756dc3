"""The helpers with which programs bind more functions of the native libraries."""

from ctypes import byref

from ._library import ctypes_function_for_shared_library, load_shared_library

__all__ = ["byref", "ctypes_function_for_shared_library", "load_shared_library"]
