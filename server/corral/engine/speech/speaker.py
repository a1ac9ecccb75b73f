"""Speaking for many listeners, a piece at a time.

Callers get equal time. Of one caller's listeners, the one whose audio would run out first is next.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np
import soxr

from corral.backends.llama.batch import Floats
from corral.engine.speech import formats
from corral.engine.speech.sentences import pieces
from corral.engine.speech.tempo import at_speed
from corral.engine.speech.voice import Voice
from corral.engine.time_shares import TimeShares
from corral.errors import CorralError, InvalidRequest, ModelError
from corral.protocol import Activity, AnyEvent, Audio, Failed, Sampling, Speak, Status


class Reading:
    """One job, and how far it has come."""

    def __init__(self, job: Speak) -> None:
        self.job = job
        self.pieces = deque(pieces(job.text))
        if not self.pieces:
            raise InvalidRequest("input has no letter or digit to speak.", param="input")
        self.started: float | None = None
        self.runs_out_at = time.perf_counter()
        """When a listener who plays the audio as it comes will have heard all of it."""
        self._encoder = formats.AudioEncoder(job.format)

    def deliver(self, samples: Floats, rate: int) -> Audio:
        if not np.isfinite(samples).all():
            raise CorralError("The model made no valid audio. Its file may be damaged.")
        samples = at_speed(soxr.resample(samples, rate, formats.RATE), formats.RATE, self.job.speed)
        self.runs_out_at = max(self.runs_out_at, time.perf_counter()) + len(samples) / formats.RATE
        last = not self.pieces
        return Audio(self.job.id, self._encoder.encode(samples.clip(-1, 1), last=last), last)

    def activity(self) -> Activity:
        return Activity(
            job=self.job.id,
            kind="speech",
            state="generating" if self.started else "queued",
            prompt_tokens=len(self.job.text),
            generation_ms=(time.perf_counter() - self.started) * 1e3 if self.started else 0.0,
        )


class Speaker:
    def __init__(self, voice: Voice, cpu_lock: AbstractContextManager[object]) -> None:
        self._voice = voice
        self._cpu_lock = cpu_lock
        self._readings: dict[int, Reading] = {}
        self._shares = TimeShares()
        self._current: tuple[Reading, Iterator[Floats | None]] | None = None
        """The job and the piece that are being spoken. A voice has the state for only one piece."""

    @property
    def busy(self) -> bool:
        return bool(self._readings)

    def callers(self) -> set[str]:
        return {reading.job.caller for reading in self._readings.values()}

    def rehearse(self, sampling: Sampling) -> None:
        """Say one word at load, since a first run is slow and shows whether the model works."""
        voice = next(iter(self._voice.names), "")
        self.add(Reading(Speak("Hello.", voice, 1.0, "pcm", sampling)))
        while self.busy:
            for event in self.step():
                if isinstance(event, Failed):
                    raise ModelError(f"It failed to say a first word. {event.message}")

    def add(self, reading: Reading) -> None:
        self._readings[reading.job.id] = reading

    def cancel(self, job: int) -> None:
        self._readings.pop(job, None)
        if self._current and self._current[0].job.id == job:
            self._current = None

    def status(self, job: int) -> Status:
        return Status(job, [reading.activity() for reading in self._readings.values()])

    def finish(self) -> None:
        """A speaker keeps nothing that must outlast the worker."""

    def step(self) -> list[AnyEvent]:
        reading, work = self._current = self._current or self._begin()
        started = time.perf_counter()
        events = self._advance(reading, work)
        self._shares.charge({reading.job.caller: time.perf_counter() - started}, self.callers())
        return events

    def _advance(self, reading: Reading, work: Iterator[Floats | None]) -> list[AnyEvent]:
        try:
            with self._cpu_lock:
                samples = next(work)
            if samples is None:
                return []
            self._current = None
            audio = reading.deliver(samples, self._voice.rate)
        except CorralError as error:
            self.cancel(reading.job.id)
            return [Failed.of(reading.job.id, error)]
        if audio.last:
            self.cancel(audio.job)
        return [audio]

    def _begin(self) -> tuple[Reading, Iterator[Floats | None]]:
        resting = self._shares.resting(self.callers())
        due = (each for each in self._readings.values() if each.job.caller not in resting)
        reading = min(due, key=lambda each: each.runs_out_at)
        reading.started = reading.started or time.perf_counter()
        return reading, self._voice.say(reading.pieces.popleft(), reading.job)
