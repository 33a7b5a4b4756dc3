"""Whole pictures in files that Pillow refuses and browsers show.

Pillow's own switches for these hold for the whole process, and would let half a picture pass too.
"""

import re
import struct
import zlib
from collections.abc import Callable
from contextlib import closing, suppress

import numpy as np
from PIL import Image

from .bounds import check_dimensions

# Reads a header, and refuses a picture that is too large.
Opener = Callable[[bytes], Image.Image]

_LARGEST_PROFILE = 32 * 2**20
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")  # not those that a scan's data may hold
_JPEG_END = b"\xff\xd9"
_JPEG_RESTARTS = [bytes([0xFF, marker]) for marker in range(0xD0, 0xD8)]
_JPEG_NOISE = bytes(range(170, 0, -1))


def salvage(data: bytes, open_image: Opener) -> Image.Image:
    """The picture, perhaps not yet decoded. What is really broken raises any error, here or in its `load`."""
    if data.startswith(b"\x89PNG"):
        return _png(data, open_image)
    if data.startswith(b"\xff\xd8"):
        return _jpeg(data, open_image)
    if data.startswith(b"BM"):
        return _bmp(data, open_image)
    if data[4:12] in (b"ftypavif", b"ftypavis"):
        # libavif refuses a malformed EXIF item, and passes over one of an unknown type. The orientation is elsewhere.
        return open_image(data.replace(b"Exif", b"free", 1))
    raise ValueError("no way to salvage this format")


def _png(data: bytes, open_image: Opener) -> Image.Image:
    """Without the optional chunks, which may be too large for Pillow, malformed, or cut off."""
    kept, profile, at = bytearray(data[:8]), b"", 8
    colour_type = data[25]
    lacks_palette, transparency_size = colour_type == 3, {0: 2, 2: 6}.get(colour_type, 0)
    while at + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        chunk, at = data[at : at + size + 12], at + size + 12
        is_intact = _is_intact(chunk, kind)
        if kind == b"IEND":
            break
        if kind == b"IDAT" and at > len(data):  # zlib will tell whether pixels were cut off with its end
            kept += struct.pack(">I", min(size, len(chunk) - 8)) + chunk[4:]
        elif kind in (b"IHDR", b"PLTE", b"IDAT") or (kind == b"tRNS" and size >= transparency_size):
            if not is_intact:
                raise ValueError("a wrong checksum")
            kept += chunk
            lacks_palette &= kind != b"PLTE"
        elif is_intact and kind == b"eXIf":
            kept += chunk
        elif is_intact and kind == b"iCCP":
            profile = chunk[8:-4].partition(b"\0")[2][1:]  # behind its name and compression method
        elif not is_intact and any(_is_intact(chunk, name) for name in (b"IDAT", b"tRNS")):
            raise ValueError("a chunk of the picture has lost its name")
    if lacks_palette:
        raise ValueError("no palette")
    image = open_image(bytes(kept))
    with suppress(zlib.error):
        inflater = zlib.decompressobj()
        profile = inflater.decompress(profile, _LARGEST_PROFILE)
        image.info["icc_profile"] = profile if inflater.eof else None
    return image


def _is_intact(chunk: bytes, kind: bytes) -> bool:
    return zlib.crc32(chunk[8:-4], zlib.crc32(kind)).to_bytes(4, "big") == chunk[-4:]


def _jpeg(data: bytes, open_image: Opener) -> Image.Image:
    """Without the segments of metadata, which may be malformed, and with or without the end marker."""
    kept, exif, profile, at = bytearray(data[:2]), b"", dict[bytes, bytes](), 2
    unscanned, n_scans = dict[int, int](), 0  # for each component, a mask of the coefficients that still lack bits
    # Markers below 0xC0 are reserved, and 0xD8 starts another picture.
    while (found := _JPEG_MARKER.search(data, at)) and (marker := found[0][1]) >= 0xC0 and marker not in (0xD8, 0xD9):
        end = found.end() + max(int.from_bytes(data[found.end() : found.end() + 2], "big"), 2)
        body = data[found.end() + 2 : end]
        kept += data[at : found.start()] if n_scans else b""
        at = end
        if marker in (0xC0, 0xC1, 0xC2, 0xC9, 0xCA):
            unscanned = dict.fromkeys(body[6::3], 2**64 - 1)
        elif marker == 0xDA:
            n_scans += 1
            first, last, precision = body[-3:]
            for component in body[1:-3:2] if precision & 15 == 0 else ():
                unscanned[component] &= ~(2 ** (last + 1) - 2**first)
        elif marker == 0xE1 and body.startswith(b"Exif\0\0"):
            exif = exif or body
        elif marker == 0xE2 and body.startswith(b"ICC_PROFILE\0"):
            profile[body[12:13]] = body[14:]
        # JFIF's and Adobe's segments say what the components mean.
        if marker >> 4 != 0xE or (body.startswith((b"JFIF\0", b"Adobe")) and len(body) >= 12):
            kept += data[found.start() : end]
    if any(unscanned.values()):
        raise ValueError("scans are missing")
    last_scan = data[at : found.start() if found else None].removesuffix(b"\xff")
    scans = bytes(kept) + last_scan

    # libjpeg takes an end marker anywhere, and makes up the rest. In a whole picture, what follows changes nothing.
    if n_scans == 1:  # It needs no marker, only bytes to read ahead.
        endings = [b"\xff\x00" * 8, bytes(8), _JPEG_NOISE[:8]]
    else:
        n_restarts = sum(last_scan.count(restart) for restart in _JPEG_RESTARTS)
        endings = [_JPEG_END, _JPEG_NOISE + _JPEG_RESTARTS[n_restarts % 8] + _JPEG_NOISE + _JPEG_END]
    if len({_checksum(open_image(scans + ending)) for ending in endings}) > 1:
        raise ValueError("the last scan is cut short")
    image = open_image(scans + endings[0])
    image.info |= {"exif": exif, "icc_profile": b"".join(profile[number] for number in sorted(profile))}
    return image


def _checksum(image: Image.Image) -> int:
    with closing(image):
        return zlib.crc32(image.tobytes())


def _bmp(data: bytes, open_image: Opener) -> Image.Image:
    """With channels at any bits of a pixel, or with more colours in its palette than a pixel can name."""
    start, header_size, width, height, _, bits, compression = struct.unpack_from("<IIiiHHI", data, 10)
    if header_size >= 40 and bits <= 8:
        (n_colours,) = struct.unpack_from("<I", data, 46)
        return open_image(data[:46] + struct.pack("<I", min(n_colours, 2**bits)) + data[50:])
    if header_size < 40 or bits not in (16, 32) or compression not in (3, 6) or width <= 0:
        raise ValueError("no bit fields")
    check_dimensions(width, abs(height))
    masks = struct.unpack_from("<4I" if header_size >= 56 or compression == 6 else "<3I", data, 54)
    row = (width * bits + 31) // 32 * 32 // bits
    pixels = np.frombuffer(data, f"<u{bits // 8}", row * abs(height), start).reshape(-1, row)
    pixels = pixels[:: -1 if height > 0 else 1, :width]
    channels = [np.rint((pixels & mask) * np.float32(255 / (mask or 1))).astype(np.uint8) for mask in masks]
    # Many writers declare an alpha channel, and leave it at zero.
    return Image.fromarray(np.dstack(channels if channels[-1].any() else channels[:3]))
