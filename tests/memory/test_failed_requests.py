"""A request that fails among its pictures frees those that were already decoded."""

import json
import signal
import sys
import threading

import pytest
from PIL import Image, UnidentifiedImageError

from llama_cpp import live_handles
from llama_cpp._native.projector import Bitmap
from tests.media.chatting import answer, chat, load
from tests.media.samples import PNG_SIGNATURE, data_uri, encoded, noise, part, user
from tests.support import models
from tests.support.process import run_python

SIDE = 1024
BITMAP_BYTES = SIDE * SIDE * 3


def fail_repeatedly(fault, requests):
    """Print the resident bytes after each of the failed requests."""
    import psutil

    colours = ("red", "green", "blue", "yellow", "grey")
    good = [part(data_uri(encoded(Image.new("RGB", (SIDE, SIDE), colour)))) for colour in colours]
    bad, resident, made, make = part(data_uri(PNG_SIGNATURE)), [], [], Bitmap.from_rgb
    interrupt_at, lock = None, threading.Lock()

    def counted(*arguments):
        bitmap = make(*arguments)
        with lock:
            made.append(1)
            if len(made) == interrupt_at:
                if sys.platform == "win32":
                    signal.raise_signal(signal.SIGINT)  # there Ctrl-C always comes on another thread
                else:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return bitmap

    Bitmap.from_rgb = counted
    # Python drops a Ctrl-C that strikes while a WeakSet forgets an ended thread.
    dropped, n_dropped = [], 0
    sys.unraisablehook = lambda report: dropped.append((report.exc_type, report.exc_traceback.tb_frame.f_code.co_name))
    with load() as llm:
        expected, handles = answer(llm, user(part(noise()))), live_handles()
        for index in range(requests):
            parts, position = list(good), index % 6
            made.clear()
            if fault == "interrupt":
                interrupt_at, raises = index % 5 + 1, pytest.raises(KeyboardInterrupt)
            else:
                parts.insert(position, bad)
                if fault == "two bad":
                    parts.insert(position + 1 + index // 6 % (6 - position), bad)
                raises = pytest.raises(UnidentifiedImageError, match=f"Image {position + 1} of {len(parts)}")
            with raises:
                chat(llm, user(*parts))
                if dropped == [(KeyboardInterrupt, "_remove")]:
                    n_dropped += 1
                    raise dropped.pop()[0]
            # `raises` still holds the exception, and with it every frame of the request.
            assert len(made) >= (interrupt_at or position)
            assert live_handles() == handles
            assert threading.active_count() == 1
            del raises
            resident.append(psutil.Process().memory_info().rss)
        interrupt_at = None
        assert answer(llm, user(part(noise()))) == expected
    assert not dropped
    assert n_dropped <= requests // 20
    print(json.dumps(resident))


@pytest.mark.parametrize("fault", ["one bad", "two bad", "interrupt"])
def test_a_hundred_failed_requests_leave_memory_flat(fault):
    models.tiny_vision()
    code = f"import gc; gc.disable(); from {__name__} import fail_repeatedly; fail_repeatedly({fault!r}, 100)"
    resident = json.loads(run_python(code, timeout=300).stdout)
    # The allocator keeps a few buffers, now more and now fewer. One lost bitmap in ten requests would be six here.
    assert min(resident[-20:]) - max(resident[20:40]) < 2 * BITMAP_BYTES
