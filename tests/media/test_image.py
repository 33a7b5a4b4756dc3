import ctypes
import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, UnidentifiedImageError, features

from llama_cpp import mtmd_cpp
from llama_cpp._errors import ImageDecodeError, MediaError, MediaLimitError
from llama_cpp._media.bounds import Budget
from llama_cpp._media.image import decode_image

from .samples import PNG_SIGNATURE, encoded, noise

ORANGE = (250, 120, 20)


def pixels(source):
    """What mtmd holds, as rows of RGB."""
    bitmap = decode_image(source, Budget())
    address = bitmap.handle.pointer
    shape = (mtmd_cpp.mtmd_bitmap_get_ny(address), mtmd_cpp.mtmd_bitmap_get_nx(address), 3)
    data = ctypes.string_at(mtmd_cpp.mtmd_bitmap_get_data(address), mtmd_cpp.mtmd_bitmap_get_n_bytes(address))
    return np.frombuffer(data, np.uint8).reshape(shape).astype(int)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP", "PPM", "TGA"])
def test_pixels_reach_mtmd_unchanged(kind):
    image = noise(size=(31, 17))
    assert np.array_equal(pixels(encoded(image, kind)), image)


@pytest.mark.parametrize(
    "case", ["JPEG RGB", "JPEG CMYK", "WEBP RGB", "AVIF RGB", "GIF P", "PNG P", "TIFF CMYK", "TIFF LAB", "ICO RGBA"]
)
def test_formats_and_modes(case):
    kind, mode = case.split()
    if kind == "AVIF" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    image = Image.new("RGB", (32, 32), ORANGE).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert np.abs(pixels(encoded(image, kind)) - ORANGE).max() <= 4


@pytest.mark.parametrize("mode", Image.MODES)
def test_a_pil_image_of_every_mode(mode):
    assert pixels(Image.new(mode, (3, 2))).shape == (2, 3, 3)


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("PPM", "<u2", 65535), ("TIFF", "<i4", 255), ("TIFF", "<f4", 1)],
)
def test_deep_grey_is_scaled_not_clipped(kind, dtype, white):
    image = Image.fromarray((np.array([[0, 0.2, 0.6, 1]]) * white).astype(dtype))
    assert pixels(encoded(image, kind))[0, :, 0].tolist() == [0, 51, 153, 255]


@pytest.mark.parametrize(("dtype", "white"), [("<f4", 1), ("<f4", 6), ("<f4", 255), ("<i4", 255), ("<i4", 4095)])
def test_grey_beyond_a_usual_range_does_not_turn_black(dtype, white):
    # Bicubic resizing overshoots at the edge.
    image = Image.fromarray(np.array([[0, 0, white, white]], dtype)).resize((16, 1))
    row = pixels(image)[0, :, 0]
    assert (row[0], row[-1] > 230) == (0, True)


def test_a_transparent_colour_left_over_from_another_mode_is_passed_over():
    with Image.open(io.BytesIO(encoded(Image.new("RGB", (1, 1), ORANGE), transparency=(1, 2, 3)))) as opened:
        assert (pixels(opened.quantize()) == ORANGE).all()


def test_transparency_is_flattened_on_white():
    assert pixels(encoded(Image.new("RGBA", (1, 1), (255, 0, 0, 128)))).tolist() == [[[255, 127, 127]]]
    for data in (
        encoded(Image.new("LA", (1, 1))),
        encoded(Image.new("P", (1, 1)), "GIF", transparency=0),
        encoded(Image.new("RGB", (1, 1), ORANGE), transparency=ORANGE),
        encoded(Image.new("I;16", (1, 1), 300), transparency=300),
    ):
        assert pixels(data).tolist() == [[[255, 255, 255]]]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_exif_turns_the_picture_upright_once(kind):
    image, exif = noise(size=(8, 4)), Image.Exif()
    exif[0x0112] = 6
    data = encoded(image, kind, exif=exif, lossless=True)
    with Image.open(io.BytesIO(data)) as opened:
        for source in (data, opened, opened):
            assert np.array_equal(pixels(source), np.rot90(image, -1))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_exif_is_passed_over():
    assert np.array_equal(pixels(encoded(noise(), exif=b"Exif\0\0nonsense")), noise())


def test_a_tag_of_the_wrong_type_beside_the_orientation():
    image = noise(size=(8, 4))
    # The camera's make, which is text, as a float.
    tags = struct.pack("<H HHIf HHII I", 2, 0x010F, 11, 1, 1.5, 0x0112, 3, 1, 6, 0)
    assert np.array_equal(pixels(encoded(image, exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)), np.rot90(image, -1))


def test_a_pil_image_whose_file_was_closed_unread(tmp_path):
    noise().save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as unread, Image.open(tmp_path / "a.png") as read:
        read.load()
    assert np.array_equal(pixels(read), noise())
    with pytest.raises(ImageDecodeError, match=r"closed.*load\(\)"):
        pixels(unread)


def test_an_animation_gives_its_first_frame():
    frames = [Image.new("RGB", (4, 4), colour) for colour in (ORANGE, "blue")]
    assert (pixels(encoded(frames[0], "GIF", save_all=True, append_images=frames[1:])) == ORANGE).all()


@pytest.mark.parametrize(
    "source",
    [b"", PNG_SIGNATURE, b"<html>", encoded(noise())[:500], encoded(noise(), "JPEG")[:900], Image.new("RGB", (0, 5))],
    ids=["empty", "signature", "html", "half a PNG", "half a JPEG", "no pixels"],
)
def test_undecodable_bytes_raise_what_old_programs_catch(source):
    with pytest.raises(UnidentifiedImageError) as caught:
        pixels(source)
    assert isinstance(caught.value, ValueError)


def test_postscript_is_not_given_to_ghostscript():
    with pytest.raises(ImageDecodeError, match="no known format"):
        pixels(encoded(noise(), "EPS"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP"])
def test_damage_gives_a_picture_or_a_media_error(kind, limits):
    limits.image_pixels = 10**6
    chance, good, refused = random.Random(0), encoded(noise(size=(16, 16)), kind), 0
    for _ in range(100):
        data = bytearray(good)
        data[chance.randrange(60)] = chance.randrange(256)
        try:
            pixels(bytes(data))
        except MediaError:
            refused += 1
    assert 0 < refused < 100


def png_header(width, height):
    """A PNG without pixel data: only a refusal from the header can name its size."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    return PNG_SIGNATURE + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "limit"),
    [
        ((20000, 20000), "image_pixels"),
        ((12000, 12000), "image_pixels"),
        ((1, 20000), "image_aspect_ratio"),
        ((20000, 1), "image_aspect_ratio"),
    ],
)
def test_refusal_from_the_header(size, limit):
    with pytest.raises(MediaLimitError, match=limit):
        pixels(png_header(*size))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_small_icon_cannot_hide_a_large_picture():
    inner = png_header(12000, 12000)
    with pytest.raises(MediaLimitError, match="12000x12000"):
        pixels(struct.pack("<3H 4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(inner), 22) + inner)
    with pytest.raises(ImageDecodeError, match="no known format"):
        pixels(struct.pack(">4sI 4sI", b"icns", len(inner) + 16, b"ic07", len(inner) + 8) + inner)


def test_the_limits_are_adjustable(limits):
    limits.image_aspect_ratio = 20000
    assert pixels(noise(size=(1, 20000))).shape == (20000, 1, 3)
    limits.image_pixels = 19999
    with pytest.raises(MediaLimitError, match="1x20000"):
        pixels(noise(size=(1, 20000)))
