"""The engine for embedding and rerank models: inputs from all waiting jobs, packed together."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from corral.errors import CorralError
from corral.llama.batch import Floats
from corral.llama.tensors import Table
from corral.protocol import Activity, AnyEvent, Failed, Status

PACK_TOKENS = 256
"""Attention spans a whole pack, padded to a multiple of this, so a larger one is slower."""
STEP_SECONDS = 0.1


class Lane(Protocol):
    """Runs one pack at a time, as `EncoderContext` does."""

    batch_size: int
    slots: int

    def use_threads(self, threads: int) -> None: ...
    def encode(self, inputs: Sequence[Sequence[int]], rows: Floats | None = None) -> Floats: ...


class Input(NamedTuple):
    tokens: list[int]
    second_segment: int = 0
    """How many of the last tokens are the document of a query-document pair."""


@dataclass(eq=False)
class Encoding:
    """A job, and how far it has come."""

    job: int
    kind: Literal["embedding", "rerank"]
    inputs: list[Input]
    result: Callable[[Floats], AnyEvent]
    """Makes the answer from one row for each input."""
    rows: dict[int, Floats] = field(default_factory=dict)
    packed: int = 0

    @cached_property
    def tokens(self) -> int:
        return sum(len(each.tokens) for each in self.inputs)


Pack: TypeAlias = list[tuple[Encoding, int]]
"""Inputs that run in one call, each by its job and its index there."""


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
        for tokens, second_segment in inputs:
            end += len(tokens)
            rows[end - second_segment : end] += self._difference
        return rows


class Encoder:
    """Runs packs in lanes: contexts that each have a share of the threads.

    A pack is too small for many threads to work on together, so lanes that never wait for each
    other get more done.
    """

    def __init__(
        self,
        lanes: list[Lane],
        threads: int,
        segments: Segments | None,
        turn: AbstractContextManager[object],
    ) -> None:
        """`turn` is held while the model computes."""
        self._lanes = lanes
        self._threads = threads
        self._segments = segments
        self._turn = turn
        self._helpers = ThreadPoolExecutor(len(lanes), thread_name_prefix="lane")
        self._queue: deque[Encoding] = deque()
        self._packing = threading.Lock()

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def add(self, encoding: Encoding) -> None:
        self._queue.append(encoding)

    def cancel(self, job: int) -> None:
        self._queue = deque(encoding for encoding in self._queue if encoding.job != job)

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
        """It keeps nothing."""

    def step(self) -> list[AnyEvent]:
        """Encode until a job is finished or the step's time is up."""
        firsts = list(islice(iter(self._pack, []), len(self._lanes)))
        for lane in self._lanes[: len(firsts)]:
            lane.use_threads(self._threads // len(firsts))
        finished: list[Encoding] = []
        with self._turn:
            work = partial(self._work, finished, time.perf_counter() + STEP_SECONDS)
            others = self._helpers.map(work, self._lanes[1:], firsts[1:])
            work(self._lanes[0], firsts[0])
            list(others)
        return list(map(_result, finished))

    def _work(self, finished: list[Encoding], until: float, lane: Lane, pack: Pack) -> None:
        while pack:
            inputs = [encoding.inputs[index] for encoding, index in pack]
            rows = self._segments.rows(inputs) if self._segments else None
            outputs = lane.encode([each.tokens for each in inputs], rows)
            with self._packing:
                for (encoding, index), output in zip(pack, outputs, strict=True):
                    encoding.rows[index] = output
                    if len(encoding.rows) == len(encoding.inputs):
                        finished.append(encoding)
                pack = [] if finished or time.perf_counter() > until else self._pack()

    def _pack(self) -> Pack:
        """Take an input from each job in turn, so that a query never waits for a whole corpus."""
        pack: Pack = []
        room = min(PACK_TOKENS, self._lanes[0].batch_size)
        while self._queue and len(pack) < self._lanes[0].slots:
            encoding = self._queue[0]
            room -= len(encoding.inputs[encoding.packed].tokens)
            if pack and room < 0:
                break
            pack.append((self._queue.popleft(), encoding.packed))
            encoding.packed += 1
            if encoding.packed < len(encoding.inputs):
                self._queue.append(encoding)
        return pack


def _result(encoding: Encoding) -> AnyEvent:
    rows = np.stack([encoding.rows[index] for index in range(len(encoding.inputs))])
    if not np.isfinite(rows).all():
        error = CorralError("The model's output is not finite. Its file may be damaged.")
        return Failed.of(encoding.job, error)
    return encoding.result(rows)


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
