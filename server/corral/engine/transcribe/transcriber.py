"""Transcribing for many callers. A step encodes one window, or adds a token to all that run."""

import time
from collections import Counter
from contextlib import AbstractContextManager

from corral.backends.whisper.network import Network
from corral.engine.transcribe.spectrogram import Spectrogram
from corral.engine.transcribe.window import Window
from corral.protocol import AnyEvent, Status, Transcript
from corral.protocol.background import is_background

_YIELDING_SECONDS = 2
"""For this long, a later window of a long file gives way to the first windows of other files."""


class Transcriber:
    def __init__(
        self, network: Network, spectrogram: Spectrogram, cpu_lock: AbstractContextManager[object]
    ) -> None:
        self._network, self._spectrogram, self._cpu_lock = network, spectrogram, cpu_lock
        self._waiting: dict[int, Window] = {}
        self._running: list[Window] = []
        """The windows by slot. They stay in the first slots, which makes those one batch."""

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def callers(self) -> set[str]:
        return {window.job.caller for window in (*self._running, *self._waiting.values())}

    def add(self, window: Window) -> None:
        self._waiting[window.job.id] = window

    def cancel(self, job: int) -> None:
        self._waiting.pop(job, None)
        if window := next((each for each in self._running if each.job.id == job), None):
            self._free(self._running.index(window))

    def status(self, job: int) -> Status:
        return Status(job, [each.activity() for each in (*self._running, *self._waiting.values())])

    def finish(self) -> None:
        """A transcriber keeps nothing that must outlast the worker."""

    def step(self) -> list[AnyEvent]:
        with self._cpu_lock:
            if not (window := self._next_to_encode()):
                return self._decode()
            slot = len(self._running)
            self._running.append(self._waiting.pop(window.job.id))
            self._network.encode(slot, self._spectrogram.of(window.unheard))
            window.begin(self._network, slot)
            return []

    def _next_to_encode(self) -> Window | None:
        """Encoding comes before decoding, which costs far less for each window in a full batch."""
        if not self._waiting or len(self._running) == self._network.slots:
            return None
        held = Counter(window.job.caller for window in self._running)

        def rank(window: Window) -> tuple[bool, int, float]:
            return is_background(window.job.caller), held[window.job.caller], _due(window)

        window = min(self._waiting.values(), key=rank)
        yields = _due(window) > time.perf_counter()
        return None if yields and any(each.job.is_first for each in self._running) else window

    def _decode(self) -> list[AnyEvent]:
        tokens = [window.last_token for window in self._running]
        positions = [window.last_position for window in self._running]
        predictions = self._network.extend(tokens, positions)
        events: list[AnyEvent] = []
        for slot, window in reversed(list(enumerate(self._running))):
            if window.advance(predictions[slot], self._network, slot):
                continue
            self._free(slot)
            if window.is_done:
                events.append(Transcript(window.job.id, window.language, window.segments))
            else:  # The model stopped before the end of the sound, so the rest is encoded anew.
                self.add(window)
        return events

    def _free(self, slot: int) -> None:
        last = self._running.pop()
        if slot < len(self._running):
            self._network.move(len(self._running), slot)
            self._running[slot] = last


def _due(window: Window) -> float:
    return window.arrived + (0 if window.job.is_first else _YIELDING_SECONDS)
