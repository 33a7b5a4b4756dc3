"""Ctrl-C for a child process, as a terminal or a Windows console sends it."""

import signal
import subprocess
import sys

if sys.platform == "win32":
    # Ctrl-C goes to every process of a console, so the child gets a hidden one to itself.
    INTERRUPTIBLE = {"creationflags": subprocess.CREATE_NO_WINDOW}
    ENDED_BY_CTRL_C = 0xC000013A
else:
    INTERRUPTIBLE = {}
    ENDED_BY_CTRL_C = -signal.SIGINT

# Only a process of that console can send it.
PRESS_IN_CONSOLE = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
assert kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def press_ctrl_c(child):
    """`child` was started with the options INTERRUPTIBLE."""
    if sys.platform == "win32":
        subprocess.run([sys.executable, "-IS", "-c", PRESS_IN_CONSOLE, str(child.pid)], check=True, **INTERRUPTIBLE)
    else:
        child.send_signal(signal.SIGINT)
