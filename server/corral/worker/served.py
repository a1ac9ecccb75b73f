"""What every kind of loaded model offers the worker's loop."""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeAlias

from corral.protocol import Accepted, AnyEvent, Facts, Job, Status
from corral.worker.prepare.tokenizer import Tokenizer

Prepared: TypeAlias = tuple[Accepted, Callable[[], None]]
"""The answer to a valid job, and the call by which the engine's thread adds it to the engine."""


class Engine(Protocol):
    @property
    def busy(self) -> bool: ...
    def callers(self) -> Iterable[str]:
        """Those whose work it has. One may be named more than once."""

    def step(self) -> list[AnyEvent]: ...
    def cancel(self, job: int) -> None: ...
    def status(self, job: int) -> Status: ...
    def finish(self) -> None:
        """Complete what must not be lost when the worker exits. Any thread may call it."""


class Served(Protocol):
    facts: Facts

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def engine(self) -> Engine: ...

    def prepare(self, job: Job) -> Prepared:
        """Check and tokenize a job of a kind that `facts.abilities` lists."""
        ...
