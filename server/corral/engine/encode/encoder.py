"""The engine for embedding and rerank models: inputs from all waiting jobs, packed together."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from corral.backends.llama.batch import Floats
from corral.backends.llama.context import EncoderContext
from corral.backends.llama.tensors import Table
from corral.engine.encode.queue import EncoderQueue, Encoding, Input, Pack
from corral.errors import CorralError
from corral.protocol import Activity, AnyEvent, Failed, Status

PACK_TOKENS = 256
"""Attention spans a whole pack, padded to a multiple of this, so a CPU is slower on more."""
_STEP_SECONDS = 0.1

_log = logging.getLogger(__name__)


class Segments:
    """Input rows for a BERT cross-encoder, which was trained with segment 1 on the document.

    llama.cpp adds segment 0's embedding to every token, so these rows carry the difference.
    """

    def __init__(self, tokens: Table, segments: Table) -> None:
        first, second = segments.rows([0, 1])
        self._tokens = tokens
        self._difference = second - first

    def rows(self, inputs: list[Input]) -> Floats:
        rows = self._tokens.rows([token for each in inputs for token in each.tokens])
        end = 0
        for each in inputs:
            end += len(each)
            rows[end - each.second_segment : end] += self._difference
        return rows


@dataclass(eq=False)
class Encoder:
    """The encoder runs packs in lanes: contexts that each have a share of the threads.

    A pack is too small for many threads to work on together, so lanes that never wait for each
    other get more done. An input that is too long for the last lane runs alone, in the first.
    """

    lanes: list[EncoderContext]
    free_threads: Callable[[], int]
    segments: Segments | None
    cpu_lock: AbstractContextManager[object]
    pack_tokens: int = PACK_TOKENS

    def __post_init__(self) -> None:
        self._helpers = ThreadPoolExecutor(len(self.lanes), thread_name_prefix="lane")
        self._queue = EncoderQueue()
        self._answers: dict[int, AnyEvent] = {}
        """The last event of each job that has finished in this step."""
        self._packing = threading.Lock()

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def callers(self) -> Iterator[str]:
        return (encoding.caller for encoding in self._queue)

    def add(self, encoding: Encoding) -> None:
        self._queue.add(encoding)

    def cancel(self, job: int) -> None:
        self._queue.remove(job)

    def status(self, job: int) -> Status:
        activities = [
            Activity(
                job=each.job,
                kind=each.kind,
                state="processing_prompt" if each.packed else "queued",
                prompt_tokens=each.tokens,
            )
            for each in self._queue
        ]
        return Status(job, activities)

    def finish(self) -> None:
        """An encoder keeps nothing that must outlast the worker."""

    def step(self) -> list[AnyEvent]:
        """Encode until a job has finished or the step's time is up."""
        firsts = [self._pack(longest=math.inf)]
        encoding, index = firsts[0][0]
        if len(encoding.inputs[index]) <= self.lanes[-1].batch_size:
            firsts += islice(iter(self._pack, []), len(self.lanes) - 1)
        for lane in self.lanes[: len(firsts)]:
            lane.use_threads(max(self.free_threads() // len(firsts), 1))
        self._answers = {}
        with self.cpu_lock:
            work = partial(self._work, time.perf_counter() + _STEP_SECONDS)
            others = self._helpers.map(work, self.lanes[1:], firsts[1:])
            work(self.lanes[0], firsts[0])
            list(others)
        return list(self._answers.values())

    def _pack(self, longest: float | None = None) -> Pack:
        """By default, the pack is one that any lane can run."""
        lane = self.lanes[-1]
        room = min(self.pack_tokens, lane.batch_size)
        return self._queue.pack(room, lane.slots, longest or lane.batch_size)

    def _work(self, until: float, lane: EncoderContext, pack: Pack) -> None:
        while pack:
            self._run(lane, pack)
            with self._packing:
                pack = [] if self._answers or time.perf_counter() > until else self._pack()

    def _run(self, lane: EncoderContext, pack: Pack) -> None:
        try:
            outputs = self._encode(lane, [encoding.inputs[index] for encoding, index in pack])
        except Exception as error:
            if len(pack) == 1:
                self._fail(pack[0][0], error)
            else:  # A pack holds several jobs, and only those whose inputs fail alone should fail.
                for entry in pack:
                    self._run(lane, [entry])
        else:
            for (encoding, index), output in zip(pack, outputs, strict=True):
                self._record(encoding, index, output)

    def _encode(self, lane: EncoderContext, inputs: list[Input]) -> Floats:
        rows = self.segments.rows(inputs) if self.segments else None
        outputs = lane.encode([each.tokens for each in inputs], rows)
        if not np.isfinite(outputs).all():
            raise CorralError("The model's output is not finite. Its file may be damaged.")
        return outputs

    def _record(self, encoding: Encoding, index: int, output: Floats) -> None:
        try:
            with self._packing:
                encoding.rows[index] = output
                if len(encoding.rows) == len(encoding.inputs):
                    rows = np.stack([encoding.rows.pop(at) for at in range(len(encoding.inputs))])
                    self._answers[encoding.job] = encoding.result(rows)
        except Exception as error:
            self._fail(encoding, error)

    def _fail(self, encoding: Encoding, error: Exception) -> None:
        with self._packing:
            if encoding.job in self._answers:
                return
            _log.error("An input could not be encoded", exc_info=error)
            if not isinstance(error, CorralError):
                error = CorralError("The input could not be encoded. The server's log says why.")
            self._answers[encoding.job] = Failed.of(encoding.job, error)
            self._queue.remove(encoding.job)


def normalize(vectors: Floats, norm: int) -> Floats:
    """Scale each row as llama.cpp's `embd_normalize` does: -1 raw, 0 to int16's range, else Lp."""
    if norm < 0:
        return vectors
    tiny = np.finfo(np.float32).tiny
    # With the largest element at 1, no power overflows.
    scaled: Floats = vectors / np.abs(vectors).max(axis=1, keepdims=True, initial=tiny)
    if norm == 0:
        return scaled * np.float32(32760)
    scaled /= np.maximum(np.linalg.norm(scaled, norm, axis=1, keepdims=True), tiny)
    return scaled
