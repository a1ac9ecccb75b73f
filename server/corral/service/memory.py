"""The front's memory, accounted for by key, so that no key can take it from the others.

A request reserves memory before it reads its body and before each step that expands it, and waits
while its key has none to spare. A reply cannot wait, because the worker goes on writing it. It is
counted as it grows, and the largest is cancelled when a key's replies are over their limit.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import NamedTuple, TypeAlias
from weakref import WeakSet

from corral.errors import Busy, CorralError, InvalidRequest, TooLarge
from corral.service.heap import Sweeper

BODY_COPIES = 4
"""How many times a body is in memory at once: as it came, parsed, and on its way to a model."""
MOST_REQUEST_BYTES = 272 * 2**20
MOST_REPLY_BYTES = 192 * 2**20
FREE_BYTES = 2**15
"""A request that needs no more never waits. The limit on open requests bounds their sum."""

_MOST_PASSED = 8
"""How many requests that do not fit yet a smaller one may pass. Thousands may be waiting."""
_REPLY_STEP_BYTES = 2**13
_RECENT_SECONDS = 10

_Queue: TypeAlias = dict["Claim", tuple[int, asyncio.Future[None]]]
"""The claims that wait, oldest first, each with the size that it wants."""


class Share(NamedTuple):
    """The bytes that one key may hold."""

    requests: int
    """The bytes for all of its requests. One request at a time may go beyond them."""
    replies: int
    in_all: int

    @property
    def admitting(self) -> int:
        """New requests get in only up to here, which leaves the others room to expand and end."""
        return self.requests * 3 // 4


ONE_OF_SEVERAL = Share(requests=128 * 2**20, replies=192 * 2**20, in_all=432 * 2**20)
ONLY_KEY = Share(requests=1536 * 2**20, replies=1024 * 2**20, in_all=2048 * 2**20)
"""With one key or none, all clients are in one account, and nothing is kept back for others."""


class Ledger:
    """Every key's account."""

    def __init__(
        self,
        share: Share = ONE_OF_SEVERAL,
        while_waiting: Callable[[], AbstractAsyncContextManager[None]] = nullcontext,
    ) -> None:
        """A request waits for memory inside `while_waiting`, which gives up its leases on models.

        The requests that hold the memory might otherwise be waiting for those models to leave.
        Entering it must not suspend the request, which would then miss the memory that comes free.
        """
        self.share = share
        self.while_waiting = while_waiting
        self.accounts: dict[str, Account] = {}
        self.sweeper = Sweeper()

    def claim(self, caller: str) -> "Claim":
        if caller not in self.accounts:
            self.accounts[caller] = Account(self, caller)
        return Claim(self.accounts[caller])

    def evict_all(self, caller: str, error: CorralError) -> None:
        """End the caller's open requests with `error`."""
        for claim in list(self.accounts[caller].claims) if caller in self.accounts else ():
            claim.evict(error)


class Account:
    """One key's memory."""

    def __init__(self, ledger: Ledger, caller: str) -> None:
        self.ledger = ledger
        self.caller = caller
        self.reserved = 0
        self.last_active = 0.0
        self.claims: WeakSet[Claim] = WeakSet()
        self._reply_bytes = 0
        self._replies: dict[Claim, int] = {}
        self._oversized: Claim | None = None
        """The one request that may exceed the share. It never waits, which prevents a deadlock."""
        self._expanding: _Queue = {}
        self._arriving: _Queue = {}

    @property
    def _share(self) -> Share:
        return self.ledger.share

    @property
    def others_are_active(self) -> bool:
        since = time.monotonic() - _RECENT_SECONDS
        others = (account for account in self.ledger.accounts.values() if account is not self)
        return any(account.reserved or account.last_active > since for account in others)

    def resize(self, claim: "Claim", size: int) -> bool:
        """Returns whether the claim now has that size. Shrinking always succeeds."""
        growth = _counted(size) - _counted(claim.size)
        if growth > 0 and not self._make_room(claim, growth):
            return False
        self.reserved += growth
        self.last_active = time.monotonic()
        claim.size = size
        if growth < 0:
            self._wake()
        return True

    async def wait_to_resize(self, claim: "Claim", size: int) -> None:
        granted = asyncio.Future[None]()
        queue = self._expanding if _counted(claim.size) else self._arriving
        queue[claim] = size, granted
        try:
            await granted
        finally:
            queue.pop(claim, None)

    def resize_reply(self, claim: "Claim", size: int) -> None:
        growth = size - self._replies.pop(claim, 0)
        self._reply_bytes += growth
        if size:
            self._replies[claim] = size
        if growth < 0:
            self._wake()
        if size > MOST_REPLY_BYTES:
            message = (
                f"The reply was cancelled at the limit of {MOST_REPLY_BYTES >> 20} MiB. Ask for "
                "fewer choices or logprobs, or stream it and read it as it comes."
            )
            claim.evict(InvalidRequest(message, code="reply_too_large"))
        room = min(self._share.replies, self._share.in_all - self.reserved)
        while growth > 0 and self._reply_bytes > max(room, 0):
            message = (
                "This key's unread replies have filled its share of the server's memory, so the "
                "largest was cancelled. Send it again when some have ended."
            )
            largest = max(self._replies, key=self._replies.__getitem__)
            largest.evict(Busy(message, code="rate_limit_exceeded"))

    def _make_room(self, claim: "Claim", growth: int) -> bool:
        if claim is self._oversized:
            return True
        share = self._share
        shared = self.reserved - (self._oversized.size if self._oversized else 0)
        if shared + growth <= (share.requests if _counted(claim.size) else share.admitting):
            return True
        if self._oversized or self.reserved + growth + self._reply_bytes > share.in_all:
            return False
        self._oversized = claim
        return True

    def _wake(self) -> None:
        """Grant what now fits: first to requests that already hold memory, then by age."""
        if self._oversized and (
            self.reserved <= self._share.admitting or not _counted(self._oversized.size)
        ):
            self._oversized = None
        for queue in filter(None, (self._expanding, self._arriving)):
            passed = 0
            for claim, (size, granted) in list(queue.items()):
                if granted.done():
                    continue
                if self.resize(claim, size):
                    granted.set_result(None)
                elif (passed := passed + 1) > _MOST_PASSED:
                    break


class Claim:
    """One request's memory."""

    def __init__(self, account: Account) -> None:
        self.size = 0
        """The bytes that it has reserved."""
        self.reply_bytes = 0
        self.eviction: CorralError | None = None
        """The error with which it was cancelled, to free memory or as its key was revoked."""
        self.when_evicted: list[Callable[[CorralError], None]] = []
        self.account = account
        account.claims.add(self)
        self._parts: dict[str, int] = {}
        self._counts_reply = True
        self._counted_reply = 0

    def try_reserve(self, part: str, size: int) -> bool:
        """Set the bytes for a part of the request, such as its body, unless that means waiting."""
        if granted := self.account.resize(self, self._size_with(part, size)):
            self._parts[part] = size
        return granted

    async def reserve(self, part: str, size: int) -> None:
        if not self.try_reserve(part, size):
            async with self.account.ledger.while_waiting():
                await self.account.wait_to_resize(self, self._size_with(part, size))
                self._parts[part] = size

    def count_reply(self, change: int) -> None:
        """This is called for every token, so the account is told only in steps."""
        self.reply_bytes += change
        if self._counts_reply and abs(self.reply_bytes - self._counted_reply) > _REPLY_STEP_BYTES:
            self._counted_reply = self.reply_bytes
            self.account.resize_reply(self, self.reply_bytes)

    def evict(self, error: CorralError) -> None:
        self.eviction = error
        self._end_reply()
        while self.when_evicted:
            self.when_evicted.pop()(error)

    def close(self) -> None:
        self.account.ledger.sweeper.note_freed(self.size + self.reply_bytes)
        self.account.claims.discard(self)
        self.when_evicted.clear()
        self._end_reply()
        if self.size > FREE_BYTES:
            self.account.resize(self, 0)

    def _end_reply(self) -> None:
        self._counts_reply = False
        if self._counted_reply:
            self.account.resize_reply(self, 0)

    def _size_with(self, part: str, size: int) -> int:
        total = self.size - self._parts.get(part, 0) + size
        if total > MOST_REQUEST_BYTES:
            raise TooLarge(
                f"With its {part}, this request would take {total >> 20} MiB of the server's "
                f"memory, and the limit is {MOST_REQUEST_BYTES >> 20} MiB. Send less at once.",
                code="request_too_large",
            )
        return total


def _counted(size: int) -> int:
    return size if size > FREE_BYTES else 0
