"""What mtmd knows about media before it encodes any: sound files, how to sample a video, what a prompt takes."""

import ctypes
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .. import mtmd_cpp
from .bridge import Function, take_text
from .projector import Bitmap, MediaChunk, Projector, Text

_audio_seconds = Function("shim_audio_seconds", ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p)
_audio_decode = Function("shim_audio_decode", ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t)

# What mtmd takes for sound. It would try anything else as a video, and log an error.
_SOUND = re.compile(rb"(?=.{12})(RIFF....WAVE|ID3|\xff[\xe0-\xff]|fLaC)", re.DOTALL)


def audio_seconds(data: bytes) -> float | None:
    """The length that the header of a WAV, MP3 or FLAC file gives; None for anything else."""
    if not _SOUND.match(data):
        return None
    seconds = ctypes.c_float()
    _audio_seconds(data, len(data), ctypes.byref(seconds))
    return seconds.value if seconds.value >= 0 else None


def audio_samples(projector: Projector, data: bytes) -> npt.NDArray[np.float32]:
    """Mono samples at the projector's rate. As much is allocated as `audio_seconds` announces: check that first."""
    with projector.handle.lock:
        size = _audio_decode(projector.handle, data, len(data))
    return np.frombuffer(take_text(size), np.float32)


class VideoAdvice(NamedTuple):
    """Zero stands for no preference."""

    frames: int
    width: int
    height: int
    stamps_pairs: bool


def video_advice(projector: Projector, width: int, height: int, frames: int, fps: float) -> VideoAdvice:
    with projector.handle.lock:
        config = mtmd_cpp.mtmd_get_video_config(projector.handle.pointer, width, height, min(frames, 2**31 - 1), fps)
    stamps_pairs = config.tmpl != mtmd_cpp.MTMD_VIDEO_TEMPLATE_DEFAULT
    return VideoAdvice(config.n_frames, config.frame_width, config.frame_height, stamps_pairs)


def cells_without_sound(projector: Projector, parts: Sequence[Text | Bitmap]) -> int:
    """The context that the texts and pictures take. mtmd works it out from bitmaps that have a size but no pixels."""
    with ExitStack() as stack:
        outline: list[Text | Bitmap] = []
        for part in parts:
            if isinstance(part, Text):
                outline.append(part)
            elif not mtmd_cpp.mtmd_bitmap_is_audio(part.handle.pointer):
                outline.append(stack.enter_context(closing(part.blank())))
        return projector.perform(_count_cells, outline)


def _count_cells(projector: Projector, outline: Sequence[Text | Bitmap]) -> int:
    owner, chunks = projector.split(outline, False)
    owner.close()
    return sum(chunk.n_cells if isinstance(chunk, MediaChunk) else len(chunk) for chunk in chunks)
