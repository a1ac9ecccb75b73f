"""Telling a worker that hangs from one that is in a long step."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import psutil

_CHECKS_PER_TIMEOUT = 10
_WORKING_SHARE_OF_CORE = 0.02
"""Less CPU time than this is not work, but a thread that wakes now and then."""
_MOST_TIMEOUTS_PER_STEP = 20
_SHADER_COMPILER = "MTLCompilerService"
"""macOS compiles a worker's Metal shaders in processes of this name, which are not its children."""


class Watchdog:
    """A worker answers a ping between steps, so a long step leaves one unanswered too.

    But a step computes or reads the disk. A silent worker that has done neither for the timeout is
    stopped or deadlocked, and one that computes for many timeouts is in a loop. Time is counted in
    checks, so a machine that slept, or a front that stalled, kills nobody.
    """

    def __init__(
        self, pid: int, timeout: float, *, ping: Callable[[], bool], kill: Callable[[str], None]
    ) -> None:
        """`ping` pings the worker, or returns False if it has no job that a hang would hold up."""
        self._pid = pid
        self._timeout = timeout
        self._period = timeout / _CHECKS_PER_TIMEOUT
        self._ping = ping
        self._kill = kill
        self._timer: asyncio.TimerHandle | None = None
        self._cpu_seconds = 0.0
        self._compiler_seconds: dict[int, float] = {}
        self._answered = False  # The command to load the model counts as the first ping.
        self._silent_checks = self._idle_checks = 0

    def watch(self) -> None:
        """Keep checking until the worker has no job, so that an idle server never wakes."""
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(self._period, self._check)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def progressed(self) -> None:
        self._silent_checks = self._idle_checks = 0

    def answered(self) -> None:
        self._answered = True
        self.progressed()

    def _check(self) -> None:
        self._timer = None
        if self._answered:
            if self._ping():
                self._answered = False
                self.watch()
            return
        self._silent_checks += 1
        self._idle_checks = 0 if self._worked() or self._compiled() else self._idle_checks + 1
        if self._idle_checks >= _CHECKS_PER_TIMEOUT:
            self._kill(f"did nothing for {self._timeout:g} s")
        elif self._silent_checks >= _CHECKS_PER_TIMEOUT * _MOST_TIMEOUTS_PER_STEP:
            self._kill(f"spent {self._timeout * _MOST_TIMEOUTS_PER_STEP:g} s on one step")
        else:
            self.watch()

    def _worked(self) -> bool:
        before = self._cpu_seconds
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._pid)
            self._cpu_seconds = sum(process.cpu_times()[:4])  # This counts finished children too.
            if process.status() == psutil.STATUS_DISK_SLEEP:
                return True
        return self._cpu_seconds - before > self._period * _WORKING_SHARE_OF_CORE

    def _compiled(self) -> bool:
        """Whether a shader compiler has worked since the last check. The worker may await it."""
        before, self._compiler_seconds = self._compiler_seconds, {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.name() == _SHADER_COMPILER:
                    self._compiler_seconds[process.pid] = sum(process.cpu_times()[:2])
        spent = sum(now - before.get(pid, now) for pid, now in self._compiler_seconds.items())
        return spent > self._period * _WORKING_SHARE_OF_CORE
