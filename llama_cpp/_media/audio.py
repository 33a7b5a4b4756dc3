"""Decodes a WAV, MP3 or FLAC file to the samples that a projector hears."""

import numpy as np

from .._errors import InvalidArgumentError, MediaError
from .._limits import limits
from .._native.media import audio_samples, audio_seconds
from .._native.projector import Bitmap, Projector
from .bounds import Budget, exceeded

# mtmd's spectrograms abort on fewer than a few windows of samples.
_SHORTEST_SECONDS = 0.25
# A float file may hold anything; far beyond full scale, the spectrogram overflows.
_LOUDEST = 32768.0


def decode_audio(data: bytes, projector: Projector, budget: Budget) -> Bitmap:
    seconds = audio_seconds(data)
    if seconds is None:
        raise MediaError(f"its {len(data)} bytes are not a WAV, MP3 or FLAC file")
    if seconds == 0:
        raise MediaError("it has no samples, or its header does not say how many")
    if seconds > limits.audio_seconds:
        raise exceeded(f"its length, {seconds:.0f} s,", "audio_seconds")
    budget.spend(int(seconds * projector.sample_rate) * 4)
    try:
        samples = projector.perform(audio_samples, data)
    except InvalidArgumentError as error:
        raise MediaError("it is damaged and cannot be decoded") from error
    if not np.abs(samples).max(initial=0) <= _LOUDEST:
        raise MediaError("it holds samples that are not numbers, or far out of range")
    missing = int(_SHORTEST_SECONDS * projector.sample_rate) - len(samples)
    return Bitmap.from_samples(np.pad(samples, (0, missing)) if missing > 0 else samples)
