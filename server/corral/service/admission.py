"""Letting jobs through to a model: a bounded number at a time, and fairly among the keys."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

_SEEN_AHEAD = 256
"""As far as a worker looks into its queue, for shared prefixes and short prompts."""

Label = TypeVar("Label")


@dataclass(eq=False, slots=True)
class Permit:
    sequences: int
    """Those that have not ended, of as many as a worker queues of one job."""
    _give_back: Callable[["Permit", int], None]
    _further: int

    def finish_sequence(self) -> None:
        if self._further:
            self._further -= 1
        elif self.sequences:
            self._give_back(self, 1)

    def release(self, _: object = None) -> None:
        if self.sequences:
            self._give_back(self, self.sequences)


@dataclass(eq=False, slots=True)
class _Account(Generic[Label]):
    """One key's jobs for one model."""

    requests: int = 0
    held: int = 0
    """Sequences in the worker."""
    waiting: dict[Permit, tuple[asyncio.Future[None], Label]] = field(default_factory=dict)
    """Oldest first."""


class Admission(Generic[Label]):
    """The worker is given what it can run and some more. The rest wait here, where keys are known.

    A key that holds less than an equal share goes through at once, so all that it ever waits for
    is the little that was let through before it.
    """

    def __init__(self, parallel: int, *, several_keys: bool) -> None:
        self._window = parallel + (parallel if several_keys else _SEEN_AHEAD)
        self._parallel = parallel
        self._accounts: defaultdict[str, _Account[Label]] = defaultdict(_Account)

    @property
    def waiting(self) -> list[Label]:
        return [label for each in self._accounts.values() for _, label in each.waiting.values()]

    async def enter(self, caller: str, sequences: int, label: Label) -> Permit:
        account = self._accounts[caller]
        queued, turn = min(sequences, self._parallel), asyncio.Future[None]()
        permit = Permit(queued, partial(self._take_back, caller), sequences - queued)
        account.requests += 1
        account.waiting[permit] = turn, label
        self._grant()
        try:
            await turn
        except asyncio.CancelledError:
            permit.release()
            raise
        return permit

    def _take_back(self, caller: str, permit: Permit, sequences: int) -> None:
        account = self._accounts[caller]
        permit.sequences -= sequences
        if not account.waiting.pop(permit, None):
            account.held -= sequences
        if not permit.sequences:
            account.requests -= 1
        if not account.requests:
            del self._accounts[caller]
        self._grant()

    def _grant(self) -> None:
        accounts = self._accounts.values()
        while waiting := [account for account in accounts if account.waiting]:
            poorest = min(waiting, key=lambda account: account.held)
            full = sum(account.held for account in accounts) >= self._window
            if full and poorest.held * len(accounts) >= self._window:
                return
            permit = next(iter(poorest.waiting))
            turn, _ = poorest.waiting.pop(permit)
            poorest.held += permit.sequences
            if not turn.cancelled():
                turn.set_result(None)
