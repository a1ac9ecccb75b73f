"""How the threads that run a node meet, and share its work."""

from collections.abc import Iterator

from corral.backends.kernels.ir.control import Variable, call_at, loop, repeat, when
from corral.backends.kernels.ir.memory import Fields, atomic_add, atomic_load, store
from corral.backends.kernels.ir.types import I32, I64
from corral.backends.kernels.ir.values import Value, const, intrinsic, minimum
from corral.backends.kernels.isa import Isa
from corral.backends.kernels.workspace import LINE_WORDS, Workspace

_SPINS = 200
"""After this many spins, a waiting thread offers its core to the one that it may be waiting for."""
_NEIGHBOURS = 4
"""A thread works on the shares of this many threads, its own included."""


def even_share(count: Value, part: Value, parts: Value) -> tuple[Value, Value]:
    """Where one of several even shares of so many things starts and stops."""
    return count * part // parts, count * (part + 1) // parts


class Team:
    """The threads that run one node. ggml calls a custom op with these arguments in each."""

    def __init__(self, isa: Isa, thread: Value, threads: Value, workspace: Value) -> None:
        self._isa = isa
        self.thread, self.threads = (each.to(I32).to(I64) for each in (thread, threads))
        self.workspace = Fields(Workspace, workspace)
        self.scratch = self.workspace["memory", 0]

    def share(self, count: Value, thread: Value | None = None) -> tuple[Value, Value]:
        return even_share(count, self.thread if thread is None else thread, self.threads)

    def start_together(self) -> None:
        """Wait for all threads. What each has written so far is then seen by all."""
        arrived, passed = map(self.workspace.address_of, ("arrived", "passed"))
        store(self._next_unit(self.thread), 0)
        round_number, spins = atomic_load(passed), Variable(0)
        with when(atomic_add(arrived, 1) == self.threads - 1):
            store(arrived, 0)
            self.workspace["has_run"] = 1
            atomic_add(passed, 1)
        with repeat(lambda: atomic_load(passed) == round_number):
            name, *arguments = self._isa.pause
            intrinsic(str(name), None, *(const(I32, int(each)) for each in arguments))
            spins.value += 1
            with when(spins.value > _SPINS):
                call_at(self.workspace["sched_yield"])

    def units(self, count: Value) -> Iterator[Value]:
        """A loop over units of work: a thread's own share in order, then what others have left.

        It may follow each `start_together` once.
        """
        for offset in loop(0, minimum(self.threads, _NEIGHBOURS)):
            owner = (self.thread + offset) % self.threads
            first, stop = self.share(count, owner)
            unit = Variable(first + atomic_add(self._next_unit(owner), 1))
            with repeat(lambda: unit.value < stop):  # noqa: B023 (it is called at once)
                yield unit.value
                unit.value = first + atomic_add(self._next_unit(owner), 1)

    def _next_unit(self, thread: Value) -> Value:
        return self.workspace.address_of(("next_units", thread * LINE_WORDS))
