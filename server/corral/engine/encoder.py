"""The engine for embedding and rerank models: inputs from all waiting jobs, packed together."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from corral.errors import CorralError
from corral.llama.batch import Floats
from corral.llama.context import EncoderContext
from corral.llama.tensors import Table
from corral.protocol import Activity, AnyEvent, Failed, Status

PACK_TOKENS = 256
"""Attention spans a whole pack, padded to a multiple of this, so a larger one is slower."""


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
    rows: list[Floats] = field(default_factory=list)
    packed: int = 0

    @cached_property
    def tokens(self) -> int:
        return sum(len(each.tokens) for each in self.inputs)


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
    def __init__(
        self,
        context: EncoderContext,
        segments: Segments | None,
        turn: AbstractContextManager[object],
    ) -> None:
        """`turn` is held while the model computes."""
        self._context = context
        self._segments = segments
        self._turn = turn
        self._queue: deque[Encoding] = deque()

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
                state="processing_prompt" if each.rows else "queued",
                prompt_tokens=each.tokens,
            )
            for each in self._queue
        ]
        return Status(job, activities)

    def step(self) -> list[AnyEvent]:
        pack = self._pack()
        inputs = [each for _, each in pack]
        rows = self._segments.rows(inputs) if self._segments else None
        with self._turn:
            outputs = self._context.encode([each.tokens for each in inputs], rows)
        events = []
        for (encoding, _), output in zip(pack, outputs, strict=True):
            encoding.rows.append(output)
            if len(encoding.rows) == len(encoding.inputs):
                events.append(_result(encoding))
        return events

    def _pack(self) -> list[tuple[Encoding, Input]]:
        """Take an input from each job in turn, so that a query never waits for a whole corpus."""
        pack: list[tuple[Encoding, Input]] = []
        room = min(PACK_TOKENS, self._context.batch_size)
        while self._queue and len(pack) < self._context.slots:
            encoding = self._queue[0]
            following = encoding.inputs[encoding.packed]
            room -= len(following.tokens)
            if pack and room < 0:
                break
            pack.append((self._queue.popleft(), following))
            encoding.packed += 1
            if encoding.packed < len(encoding.inputs):
                self._queue.append(encoding)
        return pack


def _result(encoding: Encoding) -> AnyEvent:
    rows = np.stack(encoding.rows)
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
