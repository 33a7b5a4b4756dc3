"""What the socket module cannot do."""

import ctypes
import socket
import sys


def wake_readers(connection: socket.socket) -> None:
    """On Windows a shutdown fails later reads, but does not wake one that is waiting."""
    if sys.platform == "win32":
        ctypes.WinDLL("kernel32").CancelIoEx(ctypes.c_void_p(connection.fileno()), None)
