"""Pictures as phones, screens and careless programs write them: profiles, HEIC, and faults beside the pixels."""

import struct
import sys
import zlib
from contextlib import suppress

import numpy as np
import psutil
import pytest
from PIL import Image, ImageFile, PngImagePlugin, features

from llama_cpp import ImageDecodeError, MediaLimitError
from tests.support import models
from tests.support.process import run_function

from .chatting import chat, load, media_ids
from .samples import PNG_SIGNATURE, encoded, heic, noise, part, user
from .test_image import ORANGE, pixels

D50 = (0.9642, 1, 0.8249)
ORANGE_IN_P3 = (233, 128, 53)  # the matrices of CSS Color 4 turn ORANGE into this
TURNED = Image.Exif()
TURNED[0x0112] = 6


def fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def profile(space, tags):
    table, body = b"", b""
    for name, data in ({b"wtpt": b"XYZ \0\0\0\0" + fixed(*D50)} | tags).items():
        table += struct.pack(">4sII", name, 144 + 12 * len(tags) + len(body), len(data))
        body += data
    size = 132 + len(table + body)
    header = struct.pack(">I4xB3x4s4s4s12x4s28x12s48x", size, 2, b"mntr", space, b"XYZ ", b"acsp", fixed(*D50))
    return header + struct.pack(">I", len(tags) + 1) + table + body


def display(red, green, blue, padding=0):
    curve = b"para\0\0\0\0\0\3\0\0" + fixed(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
    tags = {b"vcgt": b"data" + bytes(8 + padding)}
    for channel, colourant in {b"r": red, b"g": green, b"b": blue}.items():
        tags |= {channel + b"XYZ": b"XYZ \0\0\0\0" + fixed(*colourant), channel + b"TRC": curve}
    return profile(b"RGB ", tags)


P3_COLOURANTS = (0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)
P3 = display(*P3_COLOURANTS)
CALIBRATED = display(*P3_COLOURANTS, padding=1_200_000)
SRGB = display((0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141))
LINEAR_GREY = profile(b"GRAY", {b"kTRC": b"curv" + bytes(8)})


def chunk(kind, body=b""):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


@pytest.mark.parametrize("case", ["PNG RGB", "PNG RGBA", "PNG P", "JPEG RGB", "TIFF RGB", "WEBP RGB", "HEIC RGB"])
@pytest.mark.parametrize("icc", [P3, CALIBRATED], ids=["small", "1.2 MB"])
def test_a_colour_profile_is_applied(case, icc):
    kind, mode = case.split()
    image = Image.new("RGB", (64, 64), ORANGE_IN_P3).convert(mode, palette=Image.Palette.ADAPTIVE)
    data = heic(image, icc_profile=icc) if kind == "HEIC" else encoded(image, kind, icc_profile=icc, lossless=True)
    assert np.abs(pixels(data) - ORANGE).max() <= 4
    # Pillow's switches for the whole process are as they were.
    assert len(CALIBRATED) > PngImagePlugin.MAX_TEXT_CHUNK
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_callers_image_keeps_its_own_colours():
    image = Image.new("RGB", (4, 4), ORANGE_IN_P3)
    image.info["icc_profile"] = P3
    assert np.abs(pixels(image) - ORANGE).max() <= 2
    assert (image.getpixel((0, 0)), image.info["icc_profile"]) == (ORANGE_IN_P3, P3)


def test_a_grey_profile_is_applied_before_the_white_background():
    image = Image.fromarray(np.array([[[55, 255], [55, 0]]], np.uint8))
    assert np.abs(pixels(encoded(image, icc_profile=LINEAR_GREY))[0] - [[128], [255]]).max() <= 1


@pytest.mark.parametrize("icc", [SRGB, LINEAR_GREY, P3[:200], b"nonsense"], ids=["sRGB", "grey", "cut", "nonsense"])
def test_a_profile_that_is_srgb_or_of_no_use_changes_no_pixel(icc):
    assert np.array_equal(pixels(encoded(noise(), icc_profile=icc)), noise())


@pytest.mark.parametrize(("bits", "row", "other"), [(2, 0b01_10_0000, 170), (4, 0x12, 34), (8, 0x0102, 2)])
def test_the_transparent_level_of_shallow_grey(bits, row, other):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 1, bits, 0, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress(b"\0" + row.to_bytes(1 + bits // 8, "big")))
    data = PNG_SIGNATURE + header + chunk(b"tRNS", b"\0\1") + rows + chunk(b"IEND")
    assert pixels(data)[0, :, 0].tolist() == [255, other]


PNG_FAULTS = {
    "long text": chunk(b"zTXt", b"key\0\0" + zlib.compress(bytes(2**21))),
    "long XMP": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(bytes(2**21))),
    "wrong checksum": chunk(b"tEXt", b"key\0text")[:-4] + bytes(4),
    "short density": chunk(b"pHYs", b"123"),
    "short transparency": chunk(b"tRNS", b"\0"),
    "unknown compression": chunk(b"iCCP", b"name\0\1zzz"),
}


@pytest.mark.parametrize("fault", PNG_FAULTS)
@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "behind them"])
def test_a_png_with_a_fault_beside_its_pixels(fault, place):
    data = encoded(noise(size=(8, 4)), exif=TURNED)
    assert np.array_equal(pixels(data[:place] + PNG_FAULTS[fault] + data[place:]), np.rot90(noise(size=(8, 4)), -1))


@pytest.mark.parametrize("victim", [b"PLTE", b"tRNS", b"IDAT"])
@pytest.mark.parametrize("offset", [0, 5], ids=["name", "content"])
def test_damage_to_what_a_png_shows_still_raises(victim, offset):
    whole = encoded(noise().quantize(16), transparency=3, icc_profile=CALIBRATED)
    assert (pixels(whole) == 255).all(axis=2).any()
    data = bytearray(whole)
    data[data.index(victim) + offset] ^= 0x20
    with pytest.raises(ImageDecodeError):
        pixels(bytes(data))


@pytest.mark.parametrize(
    "fault",
    [segment(0xE0, b"JFIF\0"), segment(0xEE, b"Adobe"), segment(0xED, b"Photoshop 3.0\x008BIM\4\4"), b"\xff\x01"],
    ids=["JFIF", "Adobe", "Photoshop", "a marker without a segment"],
)
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_with_a_fault_beside_its_pixels(fault, progressive):
    data = encoded(noise(size=(24, 16)), "JPEG", exif=TURNED, icc_profile=CALIBRATED, progressive=progressive)
    assert np.array_equal(pixels(data[:2] + fault + data[2:]), pixels(data))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.parametrize("flat", [False, True])
def test_a_jpeg_may_lack_its_end_marker_and_nothing_more(progressive, restarts, flat):
    image = noise(size=(5, 5)).resize((40, 40))
    if flat:  # whose last blocks take a few bits each
        image.paste("grey", (0, 16, 40, 40))
    data = encoded(image, "JPEG", progressive=progressive, restart_marker_blocks=restarts)
    whole = pixels(data)
    assert np.array_equal(pixels(data[:-2]), whole)
    for length in range(len(data) - 150, len(data)):
        with suppress(ImageDecodeError):
            assert np.array_equal(pixels(data[:length]), whole), length


def test_a_png_that_is_cut_anywhere_is_whole_or_refused():
    image = noise(size=(6, 6))
    data = encoded(image)
    data = data[:33] + PNG_FAULTS["short density"] + data[33:]
    assert np.array_equal(pixels(data[:-16]), image)
    for length in range(len(data) - 150, len(data)):
        with suppress(ImageDecodeError):
            assert np.array_equal(pixels(data[:length]), image), length


def bmp(bits, compression, n_colours, table, rows):
    header = struct.pack("<IiiHHI12xI4x", 40, 2, 2, 1, bits, compression, n_colours)
    return struct.pack("<2s8xI", b"BM", 54 + len(table)) + header + table + rows


def test_a_bmp_with_four_bits_a_channel():
    data = bmp(16, 3, 0, struct.pack("<3I", 0xF00, 0xF0, 0xF), struct.pack("<4H", 0xF00, 0x0F0, 0x00F, 0x123))
    assert pixels(data).tolist() == [[[0, 0, 255], [17, 34, 51]], [[255, 0, 0], [0, 255, 0]]]
    with pytest.raises(ImageDecodeError):
        pixels(data[:-1])


def test_a_bmp_with_more_colours_than_its_pixels_can_name():
    assert (pixels(bmp(8, 0, 300, bytes([*ORANGE[::-1], 0]) * 300, bytes(8))) == ORANGE).all()


@pytest.mark.skipif(not features.check("avif"), reason="this Pillow has no AVIF")
def test_an_avif_with_malformed_exif():
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "A maker"})
    data = encoded(noise(size=(32, 16)), "AVIF", exif=exif)
    assert pixels(data).shape == (32, 16, 3)
    assert np.array_equal(pixels(data.replace(b"MM\0*", b"????")), pixels(data))


def test_a_second_attempt_is_held_to_the_limits_and_pays_once(limits):
    data = encoded(noise(), icc_profile=CALIBRATED)
    late = encoded(noise())[:-12] + PNG_FAULTS["long text"] + chunk(b"IEND")
    limits.decoded_bytes_per_request = 64 * 64 * 3
    assert np.array_equal(pixels(late), noise())
    limits.image_pixels = 1000
    for source in (data, heic(noise())):
        with pytest.raises(MediaLimitError, match="64x64"):
            pixels(source)


def test_a_heic_is_turned_once_and_reaches_the_model():
    image = noise(size=(4, 2)).resize((128, 64))
    data = heic(image, exif=TURNED.tobytes())
    assert np.abs(pixels(data) - np.rot90(image, -1)).max() <= 3
    with load() as llm:
        same = Image.fromarray(pixels(data).astype(np.uint8))
        assert media_ids(llm, user(part(data))) == media_ids(llm, user(part(same)))
    assert "HEIF" not in Image.OPEN
    with pytest.raises(ImageDecodeError, match="damaged"):
        pixels(data[:-100])


def test_a_heic_names_the_extra_that_it_needs(monkeypatch):
    data = heic(noise())
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageDecodeError, match="`pillow-heif` extra"):
        pixels(data)


def print_what_stays():
    image = noise(size=(8, 8)).resize((512, 512))
    whole = [encoded(image, kind, icc_profile=CALIBRATED) for kind in ("PNG", "JPEG")]
    whole.append(heic(Image.new("RGB", image.size), icc_profile=CALIBRATED))
    with load() as llm:
        for turn in range(25):
            if turn == 5:
                before = psutil.Process().memory_info().rss
            for data in whole:
                with pytest.raises(ImageDecodeError, match="Image 2 of 2"):
                    chat(llm, user(part(data), part(data[:-100])))
        print((psutil.Process().memory_info().rss - before) / 2**20)


@pytest.mark.skipif(psutil.MACOS, reason="its allocator keeps more")
def test_broken_pictures_leave_nothing_behind():
    models.tiny_vision()
    assert float(run_function(print_what_stays, timeout=200)) < 10  # one picture a turn would be 20
