"""What a child process needs of Windows and the standard library lacks: to end with its parent, and on a crash."""

# ruff: noqa: E402
import sys

assert sys.platform == "win32"  # elsewhere, type checkers stop here

import _winapi
import ctypes
import struct
from contextlib import suppress
from typing import NoReturn

from . import handle

_kernel = ctypes.WinDLL("kernel32")
_kernel.CreateJobObjectW.restype = ctypes.c_size_t
_EXTENDED_LIMIT_INFORMATION, _KILL_ON_JOB_CLOSE = 9, 0x2000
# JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only LimitFlags is set.
_LIMITS = struct.Struct("16xI124x" if sys.maxsize > 2**32 else "16xI92x")
_OUT_TO_STDERR = 1
_ACCESS_VIOLATION, _UNHANDLED_EXCEPTION = 0xC0000005, 0xC0000144
# ctypes gives the commonest faults a text instead of their code.
_FAULTS = {"access violation": _ACCESS_VIOLATION, "integer divide by zero": 0xC0000094, "stack overflow": 0xC00000FD}


def tie_to_handle(process: int) -> int:
    """A handle whose closing ends `process` and its later children. Windows closes it when this process ends."""
    if not (job := int(_kernel.CreateJobObjectW(None, None))):
        raise ctypes.WinError()
    limits = _LIMITS.pack(_KILL_ON_JOB_CLOSE)
    _kernel.SetInformationJobObject(ctypes.c_void_p(job), _EXTENDED_LIMIT_INFORMATION, limits, len(limits))
    # A sandbox's own job may refuse this. A worker then still ends when its control pipe closes.
    _kernel.AssignProcessToJobObject(ctypes.c_void_p(job), ctypes.c_void_p(process))
    return job


def end_this_process(status: int) -> NoReturn:
    """Unlike `os._exit` it runs no DLL's clean-up, which may wait for a thread that is gone."""
    _winapi.TerminateProcess(_winapi.GetCurrentProcess(), status)
    raise SystemExit(status)


def die_quietly_on_faults() -> None:
    for runtime in ("ucrtbase", "msvcrt"):  # MinGW links the second, whose `abort` opens a message box
        with suppress(OSError, AttributeError):
            ctypes.CDLL(runtime)["_set_error_mode"](_OUT_TO_STDERR)
    handle.on_fault.append(_die)


def _die(fault: OSError) -> None:
    """The interrupted code may hold locks and have left anything half written."""
    try:
        print(fault, file=sys.stderr, flush=True)
    finally:
        named = next((code for text, code in _FAULTS.items() if text in str(fault)), _UNHANDLED_EXCEPTION)
        end_this_process(fault.winerror % 2**32 if fault.winerror else named)
