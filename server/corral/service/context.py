"""The request that is being served: who sent it, and what is known of it so far."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from corral.errors import CorralError
from corral.service.memory import Claim, Ledger

COPIES = 4
"""How many times a body is in memory at once: as it came, parsed, and on its way to a model."""
MOST_WARNINGS = 32

_KEYLESS = Ledger()


@dataclass(slots=True, eq=False)
class RequestContext:
    id: str
    began: float = field(default_factory=time.perf_counter)
    caller: str = ""
    """Stands for the API key, and does not reveal it. Empty without one."""
    admin: bool = False
    """Whether the caller may change what the server does for others."""
    memory: Claim = field(default_factory=lambda: _KEYLESS.claim(""))
    """The guard opens it in the key's account."""
    cache_scope: str | None = ""
    """The request's `cache_salt`. None if it is to leave nothing in any cache."""
    warnings: list[str] = field(default_factory=list)
    """For the client: what of its request was not honoured, though it was served."""
    notes: dict[str, str | int] = field(default_factory=dict)
    """For the request's line in the log, so never a client's text."""

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    @property
    def body_bytes(self) -> int:
        """The size of a plain body that would take as much memory as this request has so far."""
        return self.memory.size // COPIES

    def warn(self, warning: str) -> None:
        if len(self.warnings) < MOST_WARNINGS and warning not in self.warnings:
            self.warnings.append(warning)

    def count(self, name: str, amount: int) -> None:
        self.notes[name] = int(self.notes.get(name, 0)) + amount

    def failed(self, error: CorralError) -> None:
        """The message stays out of the log, since it may quote the client."""
        self.notes["error"] = error.code or type(error).__name__


VISIT: ContextVar[RequestContext] = ContextVar("visit")


def current_caller() -> str:
    """Empty outside a request, as when the models load at the start."""
    visit = VISIT.get(None)
    return visit.caller if visit else ""
