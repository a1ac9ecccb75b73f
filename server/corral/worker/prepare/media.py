"""From the bytes of a picture or a sound to the cells that stand for it in a prompt."""

import hashlib
import re
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
from PIL import Image, UnidentifiedImageError

from corral.backends.llama.projector import MediaChunk, Projector, Split, sound_seconds
from corral.engine.cache.radix import Tokens
from corral.engine.generate.media import Medium, Tile
from corral.engine.sequence import Span
from corral.errors import CorralError, InvalidRequest
from corral.fair_cache import FairCache
from corral.protocol import Media
from corral.system import return_freed_blocks
from corral.worker.intake import lower_priority, stop_if_cancelled, wait_until
from corral.worker.prepare.pictures import FORMATS, MOST_PIXELS, open_picture, pixel_count

MOST_SECONDS = 1800
"""The longest sound. A small file can hold hours, and mtmd unpacks all of it at once."""
_FEWEST_SECONDS = 0.1
"""mtmd aborts on a sound that has next to no samples."""
_SMALL_PIXELS, _SMALL_SECONDS = 2_500_000, 60
"""Larger media can take hundreds of megabytes to unpack, so they go one at a time."""
_REMEMBERED_BYTES = 128 * 2**20
_LEAST_REMEMBERED_BYTES = 2**17
"""Each medium counts for at least this, which bounds their number."""
_UNENCODED_CELLS = 1024
"""A caller keeps pixels (up to 48 KiB a cell) for about this many cells that await encoding."""
_SECONDS_FOR_ROOM = 5
_LARGE_BLOCK_BYTES = 2 * 2**20
"""A picture's tile is larger than this, and the row of logits that each step needs is smaller."""
_SOUND = re.compile(rb"RIFF....WAVE|(?:ID3|fLaC|\xff[\xe0-\xff]).{10}", re.DOTALL)


class Cells(NamedTuple):
    tokens: Tokens
    spans: list[Span]
    """Their positions count from the first of the tokens."""


class _Shape(NamedTuple):
    """What is remembered of a medium. Its chunks gain their encodings as the engine makes them."""

    tokens: Tokens
    starts: list[int]
    chunks: list[MediaChunk]


class MediaReader:
    """Remembers recent media with their encodings, so that none is encoded twice in one scope."""

    def __init__(
        self, projector: Projector, most_in_a_call: int, most_bytes: int = _REMEMBERED_BYTES
    ) -> None:
        return_freed_blocks(_LARGE_BLOCK_BYTES)
        self._projector = projector
        self._most_in_a_call = most_in_a_call
        self._recent = FairCache[tuple[str, bytes], _Shape](most_bytes)
        self._large: deque[object] = deque()
        """A ticket for each large medium that is being unpacked or waits to be, in order."""
        self._in_use = WeakSet[Medium]()
        self._counting = threading.Lock()
        self._rereader = ThreadPoolExecutor(1, "media", lower_priority)

    def cells(self, media: Media, caller: str, scope: str | None, *, first: bool = False) -> Cells:
        """With a `scope` of None, the medium is neither looked up nor remembered.

        The `first` medium of a job waits a while for the caller's earlier ones to be encoded, since
        it would have to be read twice if there were no room for its pixels.
        """
        stop_if_cancelled()
        digest, pixels = _digest(media), None
        if scope is None or not (shape := self._recent.get((scope, digest))):
            until = time.monotonic() + _SECONDS_FOR_ROOM * first
            wait_until(lambda: self._has_room(caller) or time.monotonic() >= until)
            parts, pixels = self._split(media)
            shape = self._shape(media, digest, parts)
            if scope is not None:
                size = max(4 * self._projector.width * len(shape.tokens), _LEAST_REMEMBERED_BYTES)
                self._recent.put((scope, digest), shape, caller, size)
        unpack = partial(self._rereader.submit, lambda: self._split(media).pixels)
        medium = Medium(caller, shape.chunks, {}, unpack)
        if pixels and self._has_room(caller):
            medium.keep(pixels)
        with self._counting:
            self._in_use.add(medium)
        spans = [
            Span(start, start + chunk.cells, chunk.positions, Tile(medium, chunk))
            for start, chunk in zip(shape.starts, shape.chunks, strict=True)
        ]
        return Cells(shape.tokens, spans)

    def _has_room(self, caller: str) -> bool:
        with self._counting:
            theirs = [medium for medium in self._in_use if medium.caller == caller]
        cells = sum(chunk.cells for medium in theirs for chunk in list(medium.pixels))
        return cells < _UNENCODED_CELLS

    def _shape(self, media: Media, digest: bytes, parts: list[list[int] | MediaChunk]) -> _Shape:
        shape = _Shape(array("i"), [], [])
        for index, part in enumerate(parts):
            if isinstance(part, list):
                shape.tokens.extend(part)
                continue
            if part.whole and part.cells > self._most_in_a_call:
                raise _refusal(
                    media, f"it takes {part.cells} tokens, more than the model's n_batch"
                )
            shape.starts.append(len(shape.tokens))
            shape.chunks.append(part)
            # A chunk's tokens are negative numbers from its hash, so the prefix cache can match it.
            drawn = hashlib.shake_256(digest + index.to_bytes(4)).digest(4 * part.cells)
            shape.tokens.extend((np.frombuffer(drawn, "<i4") | np.int32(-(2**31))).tolist())
        return shape

    def _split(self, media: Media) -> Split:
        try:
            if media.kind == "image":
                with self._queued() if pixel_count(media.data) > _SMALL_PIXELS else nullcontext():
                    return self._projector.split_picture(*_in_rgb(media.data))
            with self._queued() if _checked_seconds(media.data) > _SMALL_SECONDS else nullcontext():
                return self._projector.split_sound(media.data)
        except UnidentifiedImageError:
            raise _refusal(media, f"it is not one of {', '.join(FORMATS)}") from None
        except Image.DecompressionBombError:
            raise _refusal(media, f"it is over the limit of {MOST_PIXELS:,} pixels") from None
        except MemoryError:
            raise CorralError(f"The server has too little memory to read {media.param}.") from None
        except (OSError, ValueError, SyntaxError, RuntimeError, EOFError) as error:
            raise _refusal(media, str(error)) from error

    @contextmanager
    def _queued(self) -> Iterator[None]:
        """Wait for earlier large media. A caller has few intake threads, so callers alternate."""
        self._large.append(ticket := object())
        try:
            wait_until(lambda: self._large[0] is ticket)
            yield
        finally:
            self._large.remove(ticket)


def _digest(media: Media) -> bytes:
    digest = hashlib.sha256(media.kind.encode())
    digest.update(media.data)
    return digest.digest()


def _in_rgb(data: bytes) -> tuple[int, int, bytes]:
    picture = open_picture(data)
    return picture.width, picture.height, picture.tobytes()


def _checked_seconds(data: bytes) -> float:
    if not _SOUND.match(data):
        raise ValueError("it is not WAV, MP3 or FLAC")
    if not (seconds := sound_seconds(data)):
        raise ValueError("it is empty or damaged, or does not state its length")
    if not _FEWEST_SECONDS <= seconds <= MOST_SECONDS:
        raise ValueError(
            f"it must last {_FEWEST_SECONDS} to {MOST_SECONDS} seconds, not {seconds:.6g}"
        )
    return seconds


def _refusal(media: Media, cause: str) -> InvalidRequest:
    message = f"{media.param}: this {media.kind} cannot be read: {cause.rstrip('.')}."
    return InvalidRequest(message, param=media.param, code=f"invalid_{media.kind}")
