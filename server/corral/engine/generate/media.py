"""Encoding pictures and sounds for the engine, in slices of time between its other work."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from corral.backends.llama.projector import MediaChunk, Pixels, Projector
from corral.engine.generate.shapes import STREAMING_SECONDS

_SHARED_SECONDS = 0.1
"""Unlike prefill, encoding loses nothing by running in slices this short."""


@dataclass(eq=False)
class Medium:
    """One job's picture or sound. Jobs share its chunks, whose encodings outlast them."""

    caller: str
    chunks: list[MediaChunk]
    pixels: dict[MediaChunk, Pixels]
    """The input of the chunks that are still to be encoded, if there was room to keep it."""
    unpack: Callable[[], Future[list[Pixels]]]
    """A function that begins to read the file again, for the input of all its chunks."""
    unpacking: Future[list[Pixels]] | None = None

    def keep(self, pixels: list[Pixels]) -> None:
        pairs = zip(self.chunks, pixels, strict=True)
        self.pixels = {chunk: each for chunk, each in pairs if chunk.rows is None}

    def release(self) -> None:
        self.pixels, self.unpacking = {}, None


class Tile(NamedTuple):
    """What a span of a sequence stands for."""

    medium: Medium
    chunk: MediaChunk


class MediaEncoder:
    """A tile takes seconds on a CPU, in one native call that would hold up every sequence.

    So that call is made on another thread, which computes only while the engine's thread waits for
    it, and stops between two operations when the step's time is up.
    """

    def __init__(self, projector: Projector, cpu_lock: AbstractContextManager[object]) -> None:
        self._projector = projector
        self._cpu_lock = cpu_lock
        self._resumed, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._encoding: tuple[MediaChunk, Future[None]] | None = None
        self._seconds = STREAMING_SECONDS
        self._until: float | None = None
        self._callers: set[str] = set()
        """The callers that have asked for a tile in this step."""

    def begin_step(self, *, shared: bool) -> None:
        """`shared` says that another caller or model may be waiting for the step to end."""
        self._seconds = _SHARED_SECONDS if shared else STREAMING_SECONDS
        self._until = None
        self._callers.clear()

    def ready(self, tile: Tile) -> bool:
        """Work on a tile for what is left of the step's time, and say whether it is encoded."""
        medium, chunk = tile
        self._until = self._until or time.perf_counter() + self._seconds
        # Only a caller's first tile has its file read again, so few are unpacked at once.
        if chunk.rows is None and chunk not in medium.pixels and medium.caller not in self._callers:
            self._unpack(medium)
        self._callers.add(medium.caller)
        while chunk.rows is None and chunk in medium.pixels and self._seconds_left():
            self._advance(tile)
        if chunk.rows is None:
            return False
        medium.pixels.pop(chunk, None)
        return True

    def _seconds_left(self) -> float:
        return max((self._until or 0) - time.perf_counter(), 0)

    def _unpack(self, medium: Medium) -> None:
        unpacking = medium.unpacking = medium.unpacking or medium.unpack()
        if wait([unpacking], self._seconds_left()).done:
            medium.unpacking = None
            medium.keep(unpacking.result())

    def _advance(self, tile: Tile) -> None:
        """The projector holds one encoding at a time, so an unfinished one comes before `tile`."""
        chunk, work = self._encoding = self._encoding or (tile.chunk, self._begin(tile))
        with self._cpu_lock:
            self._resumed.release()
            self._stopped.acquire()
        if work.done():
            self._encoding = None
            if chunk is tile.chunk:
                work.result()

    def _begin(self, tile: Tile) -> Future[None]:
        pixels = tile.medium.pixels[tile.chunk]

        def encode() -> None:
            self._resumed.acquire()
            self._projector.encode(tile.chunk, pixels, self._pause_if_late)

        # The thread ends with its tile, since OpenMP slows every team while it keeps a second one.
        thread = ThreadPoolExecutor(1, "encoder")
        work = thread.submit(encode)
        work.add_done_callback(lambda _: self._stopped.release())
        thread.shutdown(wait=False)
        return work

    def _pause_if_late(self) -> None:
        if not self._seconds_left():
            self._stopped.release()
            self._resumed.acquire()
