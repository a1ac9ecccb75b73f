"""From a picture's file to its pixels, in bounded memory."""

import io
import math
import warnings
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from corral.worker.intake import stop_if_cancelled
from corral.worker.prepare.picture_metadata import PNG_START, bare_png, without_metadata

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MOST_PIXELS = 64_000_000
MOST_PROGRESSIVE_PIXELS = 32_000_000
"""The decoder of a progressive JPEG holds all of its coefficients."""
MOST_COPIED_PIXELS = 4096 * 4096
"""The decoders of WebP, AVIF and TIFF hold up to four copies of the picture."""
MOST_PIXELS_A_SIDE = 65_535
"""Pillow keeps a pointer for each row, and several copies of one row."""

_MOST_STRETCH = 50
"""A thinner picture gets margins, or a model would scale its short side to nothing."""
_LONGEST_SIDE = 4096
"""No model looks at more, and mtmd shrinks a picture far more slowly than Pillow."""
_STRIP_PIXELS = 2**20

# Pillow warns of damaged metadata, and of sizes that are past the limits here anyway.
warnings.filterwarnings("ignore", module=r"PIL\.")


def pixel_count(data: bytes) -> int:
    """Read the size from the file's header, and refuse a picture that is past a limit."""
    picture = _open(data)
    return picture.width * picture.height


def open_picture(data: bytes) -> Image.Image:
    """The picture as a person would see it: upright, in RGB, and on white where it is clear."""
    source = _open(data)
    picture = _flat_and_shrunk(source)
    # Pillow fails on damaged EXIF in many ways, whereas viewers show the picture as it is stored.
    with suppress(Exception):
        picture.getexif()[ExifTags.Base.Orientation] = source.getexif()[ExifTags.Base.Orientation]
    del source
    ImageOps.exif_transpose(picture, in_place=True)
    thinnest = -(-max(picture.size) // _MOST_STRETCH)
    if min(picture.size) >= thinnest:
        return picture
    padded = max(picture.width, thinnest), max(picture.height, thinnest)
    return ImageOps.pad(picture, padded, color="white")


def _open(data: bytes) -> Image.Image:
    # A PNG's metadata may follow its pixels, so damage there would show only after they were read.
    data = bare_png(data) if data.startswith(PNG_START) else data
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
    except (UnidentifiedImageError, ValueError, RuntimeError):
        picture = Image.open(io.BytesIO(without_metadata(data)), formats=FORMATS)
    most, kind = MOST_PIXELS, ""
    if picture.format in ("WEBP", "AVIF", "TIFF"):
        most, kind = MOST_COPIED_PIXELS, f" for {picture.format}"
    elif picture.info.get("progressive"):
        most, kind = MOST_PROGRESSIVE_PIXELS, " for a progressive JPEG"
    size = f"it is {picture.width} by {picture.height}"
    if picture.width * picture.height > most:
        raise ValueError(f"{size}, over the limit of {most:,} pixels{kind}")
    if max(picture.size) > MOST_PIXELS_A_SIDE:
        raise ValueError(f"{size}, over the limit of {MOST_PIXELS_A_SIDE:,} pixels a side")
    return picture


def _flat_and_shrunk(source: Image.Image) -> Image.Image:
    """This works strip by strip, so that there is never a second copy of a large picture."""
    if source.width * source.height > MOST_PROGRESSIVE_PIXELS:
        source.draft(None, (source.width // 2, source.height // 2))  # Only JPEG can do this.
    source.load()
    ratio = min(_LONGEST_SIDE / max(source.size), 1)
    width, height = (max(round(side * ratio), 1) for side in source.size)
    result, scale = Image.new("RGB", (width, height)), source.height / height
    rows = max(int(_STRIP_PIXELS / source.width / scale), 1)
    margin = math.ceil(2 * scale) + 1  # The bicubic filter reads this far.
    for top in range(0, height, rows):
        stop_if_cancelled()
        bottom = min(top + rows, height)
        first = max(int(top * scale) - margin, 0)
        last = min(int(bottom * scale) + margin, source.height)
        strip = _flat(source.crop((0, first, source.width, last)))
        box = (0, top * scale - first, source.width, min(bottom * scale, last) - first)
        result.paste(strip.resize((width, bottom - top), Image.Resampling.BICUBIC, box), (0, top))
    return result


def _flat(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):
        picture = _in_eight_bits(picture)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """Pillow would cut 16 bits off at 255, not scale them."""
    values = np.asarray(grey)
    levels = (values >> 8).astype(np.uint8)
    if (clear := grey.info.get("transparency")) is not None:
        levels[values == clear] = 255
    return Image.fromarray(levels)
