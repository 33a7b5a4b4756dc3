"""Decodes a picture to upright RGB pixels."""

import io
import struct
from contextlib import closing, suppress

import numpy as np
from PIL import IcoImagePlugin, Image, ImageOps, UnidentifiedImageError

from .._errors import ImageDecodeError, LlamaError, MediaLimitError
from .._locks import fork_safe_lock
from .._native.projector import Bitmap
from .bounds import Budget, check_dimensions

# Pillow gives EPS to Ghostscript and WMF to Windows to run. The others can wrap a picture of any size.
_REFUSED = ("EPS", "WMF", "BLP", "ICNS", "IPTC")
_TRANSPARENT_COLOUR: dict[str, tuple[type, ...]] = {"1": (int,), "L": (int,), "P": (int, bytes), "RGB": (tuple,)}
# A caller's image loads lazily from its one file, and may be in several parts or requests at once.
_callers_images = fork_safe_lock()


def decode_image(source: bytes | Image.Image, budget: Budget) -> Bitmap:
    try:
        with closing(_load(source, budget)) as image:
            _turn_upright(image)
            size, pixels = image.size, _to_rgb(image).tobytes()
    except (LlamaError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise MediaLimitError(
            f"it has too many pixels; see llama_cpp.limits.image_pixels and PIL.Image.MAX_IMAGE_PIXELS. {error}"
        ) from error
    except Exception as error:  # Pillow's plugins raise many kinds of error on damaged data.
        raise ImageDecodeError(f"it is damaged and cannot be decoded: {error}") from error
    return Bitmap.from_rgb(*size, pixels)


def _load(source: bytes | Image.Image, budget: Budget) -> Image.Image:
    """A decoded image of our own, refused from its header if it is too large."""
    image = source if isinstance(source, Image.Image) else _open(source)
    if 0 in image.size:
        raise ImageDecodeError("it has no pixels")
    check_dimensions(*image.size)
    budget.spend(image.width * image.height * 3)
    if image is source:
        with _callers_images:
            if getattr(image, "tile", None) and getattr(image, "fp", True) is None:
                raise ImageDecodeError("its file was closed before the pixels were read; call its load() before that")
            return image.copy()
    image.load()
    return image


def _open(data: bytes) -> Image.Image:
    # Pillow decodes an icon as it opens it, however large the picture inside.
    with suppress(SyntaxError, IndexError, struct.error):
        check_dimensions(*IcoImagePlugin.IcoFile(io.BytesIO(data)).frame(0).size)
    # The common formats first, which spares importing every plugin.
    for import_plugins in (Image.preinit, Image.init):
        import_plugins()
        with suppress(UnidentifiedImageError):
            return Image.open(io.BytesIO(data), formats=[name for name in Image.ID if name not in _REFUSED])
    if not data:
        raise ImageDecodeError("cannot identify image file: it is empty")
    raise ImageDecodeError(f"cannot identify image file: its {len(data)} bytes are cut short or in no known format")


def _turn_upright(image: Image.Image) -> None:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:
        pass  # A damaged EXIF block is no reason to refuse the pixels. Pillow turns them before it rewrites the block.


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _to_8_bits(image)
    if not isinstance(image.info.get("transparency"), _TRANSPARENT_COLOUR.get(image.mode, ())):
        image.info.pop("transparency", None)  # left over from the mode that a caller's image had before
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)
    return flat


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey down. Pillow's own conversion clips at 255, which leaves a white picture."""
    levels = np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        white = 65535.0
    else:
        # These modes have no fixed range: take the smallest usual one that holds the values.
        brightest = float(levels.max())
        white = next((usual for usual in (1.0, 255.0, 65535.0) if brightest <= usual), brightest)
        if 0 < brightest < white / 8:  # a range of its own, as in a depth map or after a resize has overshot
            white = brightest
    if isinstance(transparent := image.info.get("transparency"), int):
        levels[levels == transparent] = white
    levels *= 255 / white
    return Image.fromarray(levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8))
