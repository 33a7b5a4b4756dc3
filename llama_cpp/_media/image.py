"""Decodes a picture to upright RGB pixels."""

import io
import struct
from collections.abc import Callable
from contextlib import closing, suppress

from PIL import IcoImagePlugin, Image, ImageOps, UnidentifiedImageError

from .._errors import ImageDecodeError, LlamaError, MediaLimitError
from .._locks import fork_safe_lock
from .._native.projector import Bitmap
from .bounds import Budget, check_dimensions
from .colour import scale_transparent_grey, to_srgb
from .salvage import salvage

# Pillow gives EPS to Ghostscript and WMF to Windows to run. The others can wrap a picture of any size.
_REFUSED = ("EPS", "WMF", "BLP", "ICNS", "IPTC")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_BOMBS = (Image.DecompressionBombError, Image.DecompressionBombWarning)
_TOO_LARGE = (MediaLimitError, MemoryError, *_BOMBS)
# A caller's image loads lazily from its one file, and may be in several parts or requests at once.
_callers_images = fork_safe_lock()


def decode_image(source: bytes | Image.Image, budget: Budget) -> Bitmap:
    try:
        with closing(_copy(source, budget) if isinstance(source, Image.Image) else _load(source, budget)) as image:
            _turn_upright(image)
            size, pixels = image.size, to_srgb(image).tobytes()
    except (LlamaError, MemoryError):
        raise
    except _BOMBS as error:
        raise MediaLimitError(
            f"it has too many pixels; see llama_cpp.limits.image_pixels and PIL.Image.MAX_IMAGE_PIXELS. {error}"
        ) from error
    except Exception as error:  # Pillow's plugins raise many kinds of error on damaged data.
        raise ImageDecodeError(f"it is damaged and cannot be decoded: {error}") from error
    return Bitmap.from_rgb(*size, pixels)


def _copy(image: Image.Image, budget: Budget) -> Image.Image:
    budget.spend(_checked(image).width * image.height * 3)
    with _callers_images:
        if getattr(image, "tile", None) and getattr(image, "fp", True) is None:
            raise ImageDecodeError("its file was closed before the pixels were read; call its load() before that")
        return image.copy()


def _load(data: bytes, budget: Budget) -> Image.Image:
    """A decoded image of our own. A second attempt at it takes nothing more from the budget."""
    paid = 0

    def decoded(image: Image.Image) -> Image.Image:
        nonlocal paid
        size = image.width * image.height * 3
        budget.spend(size - paid)
        paid = size
        scale_transparent_grey(image)
        try:
            image.load()
        except BaseException:
            image.close()  # or the traceback holds its pixels
            raise
        return image

    try:
        return decoded(_open(data))
    except _TOO_LARGE:
        raise
    except Exception:
        try:
            return decoded(salvage(data, _open))
        except _TOO_LARGE:
            raise
        except Exception:
            pass  # The first error describes the file as it was sent.
        raise


def _open(data: bytes) -> Image.Image:
    """Refuses from its header a picture that is too large."""
    # Pillow decodes an icon as it opens it, however large the picture inside.
    with suppress(SyntaxError, IndexError, struct.error):
        check_dimensions(*IcoImagePlugin.IcoFile(io.BytesIO(data)).frame(0).size)
    # The common formats first, which spares importing every plugin.
    for import_plugins in (Image.preinit, Image.init):
        import_plugins()
        with suppress(UnidentifiedImageError):
            return _checked(Image.open(io.BytesIO(data), formats=[name for name in Image.ID if name not in _REFUSED]))
    if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS:
        return _checked(_open_heif(data))
    if not data:
        raise ImageDecodeError("cannot identify image file: it is empty")
    raise ImageDecodeError(f"cannot identify image file: its {len(data)} bytes are cut short or in no known format")


def _open_heif(data: bytes) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise ImageDecodeError(
            "cannot identify image file: HEIC and HEIF need this package's `pillow-heif` extra "
            "(or `pip install pillow-heif`)"
        ) from error
    # Not registered with Pillow, which would change what the rest of the program opens.
    reader: Callable[[io.BytesIO], Image.Image] = HeifImageFile
    return reader(io.BytesIO(data))


def _checked(image: Image.Image) -> Image.Image:
    if 0 in image.size:
        raise ImageDecodeError("it has no pixels")
    check_dimensions(*image.size)
    return image


def _turn_upright(image: Image.Image) -> None:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:
        pass  # A damaged EXIF block is no reason to refuse the pixels. Pillow turns them before it rewrites the block.
