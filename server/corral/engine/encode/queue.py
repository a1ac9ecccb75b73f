"""An encoder's waiting jobs, and the order in which their inputs are packed."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corral.backends.llama.batch import Floats
from corral.protocol import AnyEvent
from corral.protocol.background import is_background

Tokens: TypeAlias = NDArray[np.int32]

_NO_TOKENS: Tokens = np.empty(0, np.int32)


class Input:
    """One sequence for the model, stored compactly because a job may hold thousands."""

    __slots__ = ("_own", "_shared", "second_segment")

    def __init__(
        self, tokens: list[int], second_segment: int = 0, *, prefix: Tokens = _NO_TOKENS
    ) -> None:
        """As much of `prefix` as the tokens begin with is shared, and not stored again."""
        whole = np.array(tokens, np.int32)
        overlap = min(len(whole), len(prefix))
        common = int(np.append(whole[:overlap] != prefix[:overlap], True).argmax())
        self._shared, self._own = prefix[:common], whole[common:].copy()
        self.second_segment = second_segment
        """How many of the last tokens are the document of a query-document pair."""

    def __len__(self) -> int:
        return len(self._shared) + len(self._own)

    @property
    def tokens(self) -> list[int]:
        return [*self._shared.tolist(), *self._own.tolist()]


@dataclass(eq=False)
class Encoding:
    """A job, and how far it has come."""

    job: int
    caller: str
    kind: Literal["embedding", "rerank"]
    inputs: list[Input]
    result: Callable[[Floats], AnyEvent]
    """A function that makes the answer from one row for each input."""
    rows: dict[int, Floats] = field(default_factory=dict)
    packed: int = 0
    """How many of the inputs have left the queue."""

    @cached_property
    def tokens(self) -> int:
        return sum(map(len, self.inputs))


Pack: TypeAlias = list[tuple[Encoding, int]]
"""Inputs that run in one call, each by its job and its index there."""


@dataclass
class _Share:
    """The waiting jobs of one caller."""

    served: int
    """The queue's clock when the caller began to wait, plus the tokens packed for it since."""
    jobs: deque[Encoding] = field(default_factory=deque)

    @property
    def next_length(self) -> int:
        return len(self.jobs[0].inputs[self.jobs[0].packed])


class EncoderQueue:
    """Self-clocked fair queueing: callers get equal tokens, however many jobs they send.

    A caller's own jobs give one input each in turn, so a query never waits for a whole corpus.
    """

    def __init__(self) -> None:
        self._shares: dict[str, _Share] = {}
        self._clock = 0

    def __bool__(self) -> bool:
        return bool(self._shares)

    def __iter__(self) -> Iterator[Encoding]:
        return (encoding for share in self._shares.values() for encoding in share.jobs)

    def add(self, encoding: Encoding) -> None:
        self._shares.setdefault(encoding.caller, _Share(self._clock)).jobs.append(encoding)

    def remove(self, job: int) -> None:
        for share in self._shares.values():
            share.jobs = deque(encoding for encoding in share.jobs if encoding.job != job)
        self._shares = {caller: share for caller, share in self._shares.items() if share.jobs}

    def pack(self, room: int, slots: int, longest: float) -> Pack:
        """The next inputs that fit in `room` tokens, or else a single one of up to `longest`."""
        pack: Pack = []
        # Background inputs wait for the others, and are not packed with them, which takes longer.
        due = [share for caller, share in self._shares.items() if not is_background(caller)]
        due = due or list(self._shares.values())
        while (due := [share for share in due if share.jobs]) and len(pack) < slots:
            share = min(due, key=lambda each: each.served + each.next_length)
            length = share.next_length
            if length > (room if pack else longest):
                break
            room -= length
            share.served += length
            self._clock = max(self._clock, share.served)
            encoding = share.jobs.popleft()
            pack.append((encoding, encoding.packed))
            encoding.packed += 1
            if encoding.packed < len(encoding.inputs):
                share.jobs.append(encoding)
            elif not share.jobs:
                del self._shares[encoding.caller]
        return pack
