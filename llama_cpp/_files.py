"""Windows does not rename or replace what another process, such as a virus scanner, has open."""

import sys
import time
from collections.abc import Callable


def once_released(rename: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            rename()
            return
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
