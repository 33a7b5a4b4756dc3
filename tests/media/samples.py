"""Small media files and chat messages, made on the spot."""

import base64
import io
import wave

import numpy as np
from PIL import Image

from llama_cpp._call import Call
from llama_cpp._media.sources import read_source

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def read(source, call=None):
    return read_source(source, call or Call())


def noise(seed=0, size=(64, 64)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def heic(image, **options):
    import pillow_heif

    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=-1, chroma=444, **options)
    return file.getvalue()


def data_uri(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def tone(seconds, hertz=440, rate=16000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def wav(samples, rate=16000, channels=1):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.repeat(np.round(np.asarray(samples) * 32767), channels).astype("<i2").tobytes())
    return file.getvalue()


def part(source, kind="image_url"):
    return {"type": kind, kind: {"url": source}}


def user(*parts):
    """One user turn. A string is a text part."""
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]
