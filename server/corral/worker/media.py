"""From the bytes of a picture or a sound to the cells that stand for it in a prompt."""

import hashlib
import io
import re
import threading
import warnings
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from corral.engine.sequence import Span
from corral.errors import InvalidRequest
from corral.llama.projector import MediaChunk, Projector, sound_seconds
from corral.protocol import Media
from corral.worker.intake import stop_if_cancelled

MOST_PIXELS = 64_000_000
_TOO_LARGE = f"over the limit of {MOST_PIXELS:,} pixels"
MOST_SECONDS = 1800
"""A small file can hold hours, and mtmd unpacks all of it at once."""
_FEWEST_SECONDS = 0.1
"""mtmd aborts on a sound that has next to no samples."""
_MOST_STRETCH = 50
"""A thinner picture gets margins, or a model would scale its short side to nothing."""
_LONGEST_SIDE = 4096
"""No model looks at more, and mtmd shrinks a picture far more slowly than Pillow."""
_REMEMBERED = 1024
_REMEMBERED_BYTES = 512 * 2**20
_PIXEL_BYTES_PER_CELL = 2**16
"""What a cell holds until it is encoded: at the most 64 by 64 pixels of three floats."""
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_SOUND = re.compile(rb"RIFF....WAVE|(?:ID3|fLaC|\xff[\xe0-\xff]).{10}", re.DOTALL)


class Cells(NamedTuple):
    tokens: list[int]
    spans: list[Span]
    """Counted from the first of the tokens."""

    @property
    def size(self) -> int:
        """In bytes. It shrinks as the chunks are encoded."""
        chunks: list[MediaChunk] = [span.media for span in self.spans]
        return sum(
            chunk.cells * _PIXEL_BYTES_PER_CELL if chunk.rows is None else chunk.rows.nbytes
            for chunk in chunks
        )


class MediaReader:
    """Remembers recent media with their encodings, so that none is read or encoded twice."""

    def __init__(
        self, projector: Projector, most_in_a_call: int, most_bytes: int = _REMEMBERED_BYTES
    ) -> None:
        self._most_bytes = most_bytes
        self._reading = threading.Lock()
        """One at a time, since an unpacked picture can take a gigabyte."""
        self._projector = projector
        self._most_in_a_call = most_in_a_call
        self._recent: OrderedDict[bytes, Cells] = OrderedDict()

    def cells(self, media: Media) -> Cells:
        digest = hashlib.sha256(media.kind.encode() + media.data).digest()
        with self._reading:
            stop_if_cancelled()
            if digest not in self._recent:
                self._recent[digest] = self._read(media, digest)
                self._forget_oldest()
            self._recent.move_to_end(digest)
            return self._recent[digest]

    def _forget_oldest(self) -> None:
        excess = sum(cells.size for cells in self._recent.values()) - self._most_bytes
        while len(self._recent) > 1 and (excess > 0 or len(self._recent) > _REMEMBERED):
            excess -= self._recent.popitem(last=False)[1].size

    def _read(self, media: Media, digest: bytes) -> Cells:
        cells = Cells([], [])
        for index, part in enumerate(self._split(media)):
            if isinstance(part, list):
                cells.tokens.extend(part)
                continue
            if part.whole and part.cells > self._most_in_a_call:
                raise _refusal(
                    media, f"it takes {part.cells} tokens, more than the model's n_batch"
                )
            start = len(cells.tokens)
            cells.spans.append(Span(start, start + part.cells, part.positions, part))
            drawn = hashlib.shake_256(digest + index.to_bytes(4)).digest(4 * part.cells)
            cells.tokens.extend((np.frombuffer(drawn, "<i4") | np.int32(-(2**31))).tolist())
        return cells

    def _split(self, media: Media) -> list[list[int] | MediaChunk]:
        try:
            if media.kind == "image":
                picture = open_picture(media.data)
                return self._projector.split_picture(*picture.size, picture.tobytes())
            _check_sound(media.data)
            return self._projector.split_sound(media.data)
        except UnidentifiedImageError:
            raise _refusal(media, f"it is not one of {', '.join(_FORMATS)}") from None
        except Image.DecompressionBombError:
            raise _refusal(media, f"it is {_TOO_LARGE}") from None
        except (OSError, ValueError, SyntaxError) as error:
            raise _refusal(media, str(error)) from error


def open_picture(data: bytes) -> Image.Image:
    """The picture as a person would see it: upright, in RGB, and on white where it is clear."""
    with warnings.catch_warnings(action="ignore"):  # Pillow's own limit on pixels is above ours.
        picture: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if picture.width * picture.height > MOST_PIXELS:
        raise ValueError(f"it is {picture.width} by {picture.height}, {_TOO_LARGE}")
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):
        picture = _in_eight_bits(picture)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    thinnest = -(-max(picture.size) // _MOST_STRETCH)
    if min(picture.size) >= thinnest:
        return picture
    padded = max(picture.width, thinnest), max(picture.height, thinnest)
    return ImageOps.pad(picture, padded, color="white")


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """Pillow would cut 16 bits off at 255, not scale them."""
    values = np.asarray(grey)
    levels = (values >> 8).astype(np.uint8)
    if (clear := grey.info.get("transparency")) is not None:
        levels[values == clear] = 255
    return Image.fromarray(levels)


def _check_sound(data: bytes) -> None:
    if not _SOUND.match(data):
        raise ValueError("it is not WAV, MP3 or FLAC")
    if not (seconds := sound_seconds(data)):
        raise ValueError("it is empty or damaged, or does not state its length")
    if not _FEWEST_SECONDS <= seconds <= MOST_SECONDS:
        raise ValueError(
            f"it must last {_FEWEST_SECONDS} to {MOST_SECONDS} seconds, not {seconds:.6g}"
        )


def _refusal(media: Media, cause: str) -> InvalidRequest:
    message = f"{media.param}: this {media.kind} cannot be read: {cause.rstrip('.')}."
    return InvalidRequest(message, param=media.param, code=f"invalid_{media.kind}")
