"""What mtmd knows about sound files, and about how its model wants a video sampled."""

import ctypes
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .. import mtmd_cpp
from .bridge import Function, take_text
from .projector import Projector

_audio_seconds = Function("shim_audio_seconds", ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p)
_audio_decode = Function("shim_audio_decode", ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t)


def audio_seconds(data: bytes) -> float | None:
    """The length that the header of a WAV, MP3 or FLAC file gives; None for anything else."""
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
