"""The request that is being served: who sent it, and what is known of it so far."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import TypeVar, TypeVarTuple

from corral.errors import CorralError
from corral.protocol.background import background_caller
from corral.service.accounts.rate_limits import RateLimits
from corral.service.memory import BODY_COPIES, Claim, Ledger
from corral.service.status.timeline import Timeline
from corral.service.threads import LARGE_BYTES, FairThreads

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

MOST_WARNINGS = 32

_KEYLESS = Ledger()
_THREADS = FairThreads(4, "request")
"""There are several threads, so that one key's short work does not wait for another's long work."""
_numbers = count(1)


@dataclass(slots=True, eq=False)
class RequestContext:
    id: str
    number: int = field(default_factory=_numbers.__next__)
    """Other keys see this instead of `id`, which a client may have chosen."""
    began: float = field(default_factory=time.perf_counter)
    caller: str = ""
    """A hash that stands for the API key. It is empty if the request has none."""
    admin: bool = False
    """Whether the caller may change what the server does for others."""
    limits: RateLimits | None = None
    """Its key's rate limits. Work that has no client waiting for it, such as a batch, has none."""
    timeline: Timeline = field(default_factory=Timeline)
    memory: Claim = field(default_factory=lambda: _KEYLESS.claim(""))
    """The request's memory, which is in the caller's account once the key has been checked."""
    warnings: list[str] = field(default_factory=list)
    """What the client is told was not honoured, although its request was served."""
    log_fields: dict[str, str | int] = field(default_factory=dict)
    """The fields of the request's line in the log. They never hold a client's text."""
    is_background: bool = False
    when_admitted: Callable[[], None] = lambda: None
    """A callback for when one of its jobs has got a permit."""

    @property
    def scheduled_as(self) -> str:
        """The caller among whose shares of permits, threads and models its work counts."""
        return background_caller(self.caller) if self.is_background else self.caller

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    @property
    def milliseconds(self) -> float:
        return self.seconds * 1e3

    @property
    def body_bytes(self) -> int:
        """The size of a plain body that would take as much memory as this request has so far."""
        return self.memory.size // BODY_COPIES

    @property
    def is_large(self) -> bool:
        return self.body_bytes > LARGE_BYTES

    def warn(self, warning: str) -> None:
        if len(self.warnings) < MOST_WARNINGS and warning not in self.warnings:
            self.warnings.append(warning)

    def count(self, name: str, amount: int) -> None:
        self.log_fields[name] = int(self.log_fields.get(name, 0)) + amount

    def failed(self, error: CorralError) -> None:
        """The message stays out of the log, since it may quote the client."""
        self.log_fields["error"] = error.code or type(error).__name__

    async def run_in_thread(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await _THREADS.run(self.memory.account, partial(work, *arguments))

    async def offload(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Run work that grows with the request or its reply: in a thread, if either is large."""
        large = self.body_bytes + self.memory.reply_bytes // 8 > LARGE_BYTES
        return await self.run_in_thread(work, *arguments) if large else work(*arguments)
