"""What every kind of loaded model offers the worker's loop."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from corral.protocol import Accepted, AnyEvent, Facts, Job, Status
from corral.worker.prepare.tokenizer import Tokenizer

Prepared: TypeAlias = tuple[Accepted, Callable[[], None]]
"""A job that was found sound, and the call that hands it to the engine, on the engine's thread."""


class Engine(Protocol):
    @property
    def busy(self) -> bool: ...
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
