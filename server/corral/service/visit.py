"""The request that is being served: who sent it, and what is known of it so far."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from corral.errors import CorralError


@dataclass(slots=True)
class Visit:
    id: str
    began: float = field(default_factory=time.perf_counter)
    caller: str = ""
    """Stands for the API key, and does not reveal it. Empty without one."""
    admin: bool = False
    """Whether the caller may change what the server does for others."""
    body_bytes: int = 0
    notes: dict[str, str | int] = field(default_factory=dict)
    """For the request's line in the log, so never a client's text."""

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    def count(self, name: str, amount: int) -> None:
        self.notes[name] = int(self.notes.get(name, 0)) + amount

    def failed(self, error: CorralError) -> None:
        """The message stays out of the log, since it may quote the client."""
        self.notes["error"] = error.code or type(error).__name__


VISIT: ContextVar[Visit] = ContextVar("visit")
