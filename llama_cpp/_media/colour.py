"""From any of Pillow's modes and any colour profile to opaque sRGB."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image

_TRANSPARENT_COLOUR: dict[str, tuple[type, ...]] = {"1": (int,), "L": (int,), "P": (int, bytes), "RGB": (tuple,)}


def to_srgb(image: Image.Image) -> Image.Image:
    """It may overwrite the image's pixels."""
    profile = image.info.get("icc_profile")
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _to_8_bits(image)
    space = image.mode if image.mode in ("CMYK", "LAB") else "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if not isinstance(image.info.get("transparency"), _TRANSPARENT_COLOUR.get(image.mode, ())):
        image.info.pop("transparency", None)  # left over from the mode that a caller's image had before
    if not image.has_transparency_data:
        return _in_mode(_through_profile(image, space, profile), "RGB")
    image = _in_mode(image.convert("LA") if image.mode == "La" else image, "RGBA")
    flat = Image.new("RGB", image.size, "white")
    flat.paste(_through_profile(image, space, profile), mask=image)
    return flat


def scale_transparent_grey(unread: Image.Image) -> None:
    """Pillow scales a PNG's 2 or 4 bits of grey to 8, but not the level that stands for transparent."""
    if unread.format == "PNG" and unread.mode == "L" and (level := unread.info.get("transparency")):
        white = {"L;2": 3, "L;4": 15}.get(unread.tile[0].args, 255)  # type: ignore[attr-defined]
        unread.info["transparency"] = level * 255 // white if level <= white else level


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _through_profile(image: Image.Image, space: str, profile: object) -> Image.Image:
    """A profile that is damaged, or made for other channels than `space`, is passed over, as in a browser."""
    if not (profile and isinstance(profile, bytes)) or space == "LAB":
        return image
    from PIL import ImageCms

    with suppress(ImageCms.PyCMSError):
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), space, "RGB")
        if space != "RGB":
            return transform.apply(_in_mode(image, space))
        # Most profiles are sRGB under some name. They would cost time, and change only the rounding.
        levels = np.arange(0, 256, 17, dtype=np.uint8)
        probe = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(64, 64, 3))
        if np.abs(np.asarray(transform.apply(probe), int) - np.asarray(probe)).max() > 1:
            return transform.apply_in_place(_in_mode(image, "RGB"))
    return image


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
