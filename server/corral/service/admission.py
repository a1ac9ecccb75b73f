"""Letting jobs through to a model: a bounded number at a time, and fairly among the keys."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

_LOOKAHEAD_SEQUENCES = 256
"""How many queued sequences a worker searches for shared prefixes and short prompts."""

Entry = TypeVar("Entry")


@dataclass(eq=False, slots=True)
class Permit:
    sequences: int
    """How many of the job's unfinished sequences are in the worker's queue or running."""
    _give_back: Callable[["Permit", int], None]
    _further: int
    """How many more the job has. The worker begins one whenever another finishes."""

    def finish_sequence(self) -> None:
        if self._further:
            self._further -= 1
        elif self.sequences:
            self._give_back(self, 1)

    def release(self, _: object = None) -> None:
        if self.sequences:
            self._give_back(self, self.sequences)


@dataclass(eq=False, slots=True)
class _Account(Generic[Entry]):
    """One key's jobs for one model."""

    held: int = 0
    """The number of its sequences that are in the worker."""
    waiting: dict[Permit, tuple[asyncio.Future[None], Entry]] = field(default_factory=dict)
    """The jobs that have not been admitted, oldest first."""


class Admission(Generic[Entry]):
    """The worker gets what it can run and a few more. The rest wait here, where keys are known.

    A key that holds less than an equal share goes through at once, so all that it ever waits for
    is the little that was let through before it.
    """

    def __init__(self, parallel: int, *, several_keys: bool) -> None:
        self._window = parallel + (parallel if several_keys else _LOOKAHEAD_SEQUENCES)
        self._parallel = parallel
        self._accounts: defaultdict[str, _Account[Entry]] = defaultdict(_Account)

    @property
    def waiting(self) -> list[Entry]:
        return [entry for each in self._accounts.values() for _, entry in each.waiting.values()]

    async def enter(self, caller: str, sequences: int, entry: Entry) -> Permit:
        account = self._accounts[caller]
        queued, admitted = min(sequences, self._parallel), asyncio.Future[None]()
        permit = Permit(queued, partial(self._take_back, caller), sequences - queued)
        account.waiting[permit] = admitted, entry
        self._grant()
        try:
            await admitted
        except asyncio.CancelledError:
            permit.release()
            raise
        return permit

    def _take_back(self, caller: str, permit: Permit, sequences: int) -> None:
        account = self._accounts[caller]
        permit.sequences -= sequences
        if not account.waiting.pop(permit, None):
            account.held -= sequences
        if not (account.held or account.waiting):
            del self._accounts[caller]
        self._grant()

    def _grant(self) -> None:
        accounts = self._accounts.values()
        while waiting := [account for account in accounts if account.waiting]:
            smallest = min(waiting, key=lambda account: account.held)
            full = sum(account.held for account in accounts) >= self._window
            if full and smallest.held * len(accounts) >= self._window:
                return
            permit = next(iter(smallest.waiting))
            admitted, _ = smallest.waiting.pop(permit)
            smallest.held += permit.sequences
            if not admitted.cancelled():
                admitted.set_result(None)
