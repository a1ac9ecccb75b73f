"""The threads that prepare jobs beside the engine, shared fairly among callers.

Jobs are sorted by their size into three pools, so a job never waits for a thread behind one that
is far larger. In each pool the callers take turns, and none can hold all of the threads.
Background jobs wait until no interactive one can be taken.
"""

import heapq
import logging
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field

from corral.errors import CorralError, InvalidRequest
from corral.protocol.background import is_background
from corral.system import lower_thread_priority

SHORT = 2**14
"""The largest size, in characters or their equivalent, that takes a few milliseconds to prepare."""
MEDIUM = 2**19
"""The largest size that takes well under a second."""
MOST_SECONDS = 60
"""The CPU time that one job's preparation may take."""

_NICENESS = 10
"""A thread with this niceness gets a tenth of a core that the engine also wants."""
_STACK_BYTES = 16 * 2**20
"""llama.cpp's regular expressions recurse for each character, and need 6 MiB for one piece."""
_SWITCH_SECONDS = 0.0002
"""The interpreter's switch interval. The engine may wait this long after every native call."""
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 0.1
"""The CPU time for which a job never pauses, which is enough for an agent's long history."""
_PAUSE_RATIO = 7
"""A job that delays another caller pauses for this many times as long as it has worked."""
_LONGEST_PAUSE_SECONDS = 0.5
_ACTIVE_SECONDS = 60
"""A caller counts as active for this long after it has sent a job."""

_log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Preparation:
    caller: str
    size: int
    work: Callable[[], None] | None
    delays_others: Callable[[], bool]
    done: Future[None] = field(default_factory=Future)
    cancelled: bool = False
    deadline: float = 0.0
    """The CPU time of its thread at which it is refused."""
    paused_at: float = 0.0
    """The CPU time of its thread up to which it owes no pause."""


@dataclass(slots=True)
class _Queue:
    """One caller's jobs. The smallest goes first, but a large one gains rank as others pass it."""

    heap: list[tuple[int, int, _Preparation]] = field(default_factory=list)
    """The waiting jobs, each as its rank, its id and its preparation."""
    taken: int = 0
    """The total size of the jobs that have left it."""


_CURRENT: ContextVar[_Preparation | None] = ContextVar("preparation", default=None)


class _Pool:
    def __init__(self, name: str, *, threads: int, per_caller: int, low_priority: bool) -> None:
        self._per_caller = per_caller
        self._changed = threading.Condition()
        self._queues: dict[str, _Queue] = {}
        """The caller whose turn is next comes first."""
        self._running = Counter[str]()
        for _ in range(threads):
            threading.Thread(
                target=self._serve, args=[low_priority], name=name, daemon=True
            ).start()

    def add(self, job: int, preparation: _Preparation) -> None:
        with self._changed:
            queue = self._queues.setdefault(preparation.caller, _Queue())
            heapq.heappush(queue.heap, (queue.taken + preparation.size, job, preparation))
            self._changed.notify()

    def _serve(self, low_priority: bool) -> None:
        if low_priority:
            lower_priority()
        while True:
            preparation = self._take()
            _run(preparation)
            with self._changed:
                self._running[preparation.caller] -= 1
                self._changed.notify()

    def _take(self) -> _Preparation:
        with self._changed:
            eligible = self._changed.wait_for(self._eligible)
            caller = min(eligible, key=lambda each: (is_background(each), self._running[each]))
            queue = self._queues.pop(caller)
            _, _, preparation = heapq.heappop(queue.heap)
            queue.taken += preparation.size
            if queue.heap:
                self._queues[caller] = queue
            self._running[caller] += 1
            return preparation

    def _eligible(self) -> list[str]:
        return [caller for caller in self._queues if self._running[caller] < self._per_caller]


def _run(preparation: _Preparation) -> None:
    work, preparation.work = preparation.work, None
    if not preparation.done.set_running_or_notify_cancel():
        return
    preparation.paused_at = time.thread_time() + _GRACE_SECONDS
    preparation.deadline = time.thread_time() + MOST_SECONDS
    _CURRENT.set(preparation)
    try:
        if work:
            work()
    except Exception:
        _log.exception("A job could not be answered")
        os._exit(1)  # Its client would wait for ever, whereas the front restarts a dead worker.
    preparation.done.set_result(None)


class Intake:
    """Only the thread that reads commands may call these methods."""

    def __init__(self, engine_is_busy: Callable[[], bool]) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        # All threads start now, since a burst is the worst time to find no memory for a stack.
        usual = threading.stack_size(_STACK_BYTES)
        self._short = _Pool("short", threads=3, per_caller=1, low_priority=False)
        self._medium = _Pool("medium", threads=5, per_caller=2, low_priority=True)
        self._long = _Pool("long", threads=5, per_caller=2, low_priority=True)
        threading.stack_size(usual)
        self._preparing: dict[int, _Preparation] = {}
        self._engine_is_busy = engine_is_busy
        self._latest_jobs: dict[str, float] = {}
        """When each interactive caller last sent a job."""

    def prepare(self, job: int, caller: str, size: int, work: Callable[[], None]) -> None:
        """`work` reports its own failures."""
        if not is_background(caller):
            self._latest_jobs[caller] = time.monotonic()

        def delays_others() -> bool:
            since = time.monotonic() - _ACTIVE_SECONDS
            active = {each for each, sent in self._latest_jobs.copy().items() if sent > since}
            return bool(active - {caller}) and self._engine_is_busy()

        preparation = self._preparing[job] = _Preparation(caller, size, work, delays_others)
        preparation.done.add_done_callback(lambda _: self._preparing.pop(job))
        pool = self._short if size <= SHORT else self._medium if size <= MEDIUM else self._long
        pool.add(job, preparation)

    def cancel(self, job: int, withdraw: Callable[[], None]) -> None:
        """`withdraw` is called once the job's preparation can no longer hand it to the engine."""
        if not (preparation := self._preparing.get(job)):
            withdraw()
            return
        # The work holds the job's text and media, which need not wait for their turn to be freed.
        preparation.cancelled, preparation.work = True, None
        preparation.done.cancel()
        preparation.done.add_done_callback(lambda _: withdraw())


def lower_priority() -> None:
    """Make this thread, and those that it starts, give way to the engine's.

    ggml's threads wait for each other after every operation, so one that loses its core holds up
    them all.
    """
    lower_thread_priority(_NICENESS)


def stop_if_cancelled() -> None:
    """Slow preparation calls this between its steps. It also enforces the deadline.

    A low priority is not enough to keep a job out of the engine's way, since they share the
    interpreter. So the job pauses here if it would delay other callers.
    """
    if not (preparation := _CURRENT.get()):
        return
    if preparation.cancelled:
        raise CorralError("The request was cancelled.")
    if time.thread_time() > preparation.deadline:
        raise InvalidRequest(
            f"Reading this request's texts and media took over {MOST_SECONDS} seconds of CPU time. "
            "Send them in several requests.",
            code="preparation_too_slow",
        )
    if (worked := time.thread_time() - preparation.paused_at) > _SWITCH_SECONDS:
        preparation.paused_at += worked
        if preparation.delays_others():
            time.sleep(min(_PAUSE_RATIO * worked, _LONGEST_PAUSE_SECONDS))


def wait_until(condition: Callable[[], bool]) -> None:
    """Wait for something outside this job, unless the job is cancelled meanwhile."""
    while not condition():
        stop_if_cancelled()
        time.sleep(_POLL_SECONDS)
