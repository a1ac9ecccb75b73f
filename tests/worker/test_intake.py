import os
import sys
import threading
from itertools import count
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from corral.errors import CorralError
from corral.protocol import Generate, Grammar, Media, Rendered, Sampling, Tokenize
from corral.protocol.background import background_caller
from corral.worker import intake
from corral.worker.intake import MEDIUM, SHORT, Intake, stop_if_cancelled, wait_until
from corral.worker.prepare.job_size import job_size

LONG = MEDIUM + 1


class Jobs:
    """Each job reports that it has begun, and then waits to be let go."""

    def __init__(self):
        self.engine_is_busy = False
        self.intake = Intake(lambda: self.engine_is_busy)
        self._begun, self._gates = SimpleQueue(), {}

    def add(self, name, caller, size):
        gate = self._gates[name] = threading.Event()

        def work():
            self._begun.put(name)
            gate.wait()

        self.intake.prepare(len(self._gates), caller, size, work)
        return len(self._gates)

    def begun(self):
        return self._begun.get(timeout=10)

    def end(self, *names):
        for name in names or self._gates:
            self._gates[name].set()


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.setattr("sys.setswitchinterval", lambda seconds: None)
    yield (jobs := Jobs())
    jobs.end()


def test_a_flood_of_long_jobs_holds_up_neither_shorter_ones_nor_another_caller(jobs):
    threads = threading.active_count()
    for at in range(40):
        jobs.add(at, "ann", LONG)
    assert {jobs.begun(), jobs.begun()} == {0, 1}
    for name, caller, size in [("chat", "ann", 9), ("tools", "ann", MEDIUM), ("his", "bob", LONG)]:
        jobs.add(name, caller, size)
        assert jobs.begun() == name
    assert threading.active_count() <= threads


def test_callers_take_turns_when_every_thread_is_taken(jobs):
    for caller in "abc":
        jobs.add(caller, caller, 1)
        jobs.begun()
    for name in ("a1", "a2", "a3", "d1", "d2"):
        jobs.add(name, name[0], 1)
    order = ["a"]
    for _ in range(5):
        jobs.end(order[-1])
        order.append(jobs.begun())
    assert order[1:] == ["a1", "d1", "a2", "d2", "a3"]


def test_smaller_jobs_overtake_but_not_for_ever(jobs):
    jobs.add(latest := "first", "", 1)
    jobs.begun()
    jobs.add("large", "", 1000)
    passed = 0
    while latest != "large":
        jobs.add(passed := passed + 1, "", 100)
        jobs.end(latest)
        latest = jobs.begun()
    assert passed == 10


def test_a_cancelled_job_never_begins(jobs):
    jobs.add("first", "", 1)
    jobs.begun()
    withdrawn = threading.Event()
    jobs.intake.cancel(jobs.add("gone", "", 1), withdrawn.set)
    jobs.add("next", "", 1)
    assert withdrawn.is_set()
    jobs.end("first")
    assert jobs.begun() == "next"


@pytest.mark.parametrize(("seconds", "cause"), [(60, "cancelled"), (0, "seconds of CPU time")])
def test_a_job_ends_when_its_client_leaves_or_its_time_is_up(jobs, monkeypatch, seconds, cause):
    monkeypatch.setattr(intake, "MOST_SECONDS", seconds)
    news = SimpleQueue()

    def work():
        news.put("begun")
        try:
            wait_until(lambda: False)
        except CorralError as error:
            news.put(error.message)

    jobs.intake.prepare(1, "", LONG, work)
    news.get(timeout=10)
    if seconds:
        jobs.intake.cancel(1, lambda: None)
    assert cause in news.get(timeout=10)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a niceness for each thread")
def test_only_slow_jobs_give_way_to_the_engine(jobs):
    niceness, own = SimpleQueue(), os.nice(0)
    for job, (size, more) in enumerate([(SHORT, 0), (MEDIUM, 10), (LONG, 10)]):
        jobs.intake.prepare(job, "", size, lambda: niceness.put(os.nice(0)))
        assert niceness.get(timeout=10) == min(own + more, 19)
    assert os.nice(0) == own


def test_a_slow_job_pauses_only_while_another_caller_may_need_the_engine(jobs, monkeypatch):
    pauses, done, job_ids = [], SimpleQueue(), count()
    clock = SimpleNamespace(thread_time=lambda: 0, sleep=pauses.append, monotonic=lambda: 0)
    monkeypatch.setattr(intake, "time", clock)

    def pauses_of(caller, seconds, *, engine_is_busy=True):
        def work():
            clock.thread_time = lambda: seconds
            done.put(stop_if_cancelled())

        pauses.clear()
        jobs.engine_is_busy, clock.thread_time = engine_is_busy, lambda: 0
        jobs.intake.prepare(next(job_ids), caller, LONG, work)
        done.get(timeout=10)
        return pauses

    assert not pauses_of("ann", 0.15), "a lone key"
    assert not pauses_of("bob", 0.05), "a quick job"
    assert not pauses_of("ann", 0.15, engine_is_busy=False)
    assert pauses_of("ann", 0.15) == pytest.approx([7 * 0.05])
    clock.monotonic = lambda: 61
    assert not pauses_of("ann", 0.15), "the other key has gone"


def test_what_is_slow_counts_as_large_however_short_its_text():
    def chat(media=(), **more):
        return Generate([Rendered("Hi", [*media])], **{"sampling": Sampling()} | more)

    assert job_size(chat()) <= SHORT
    assert SHORT < job_size(chat(grammar=Grammar("start: /a/", (), "grammar"))) <= MEDIUM
    assert SHORT < job_size(chat(sampling=Sampling(dry_multiplier=1))) <= MEDIUM
    assert job_size(chat([Media("image", b"", "")])) > MEDIUM
    assert job_size(Tokenize("a" * 10**6)) > MEDIUM


def test_a_free_thread_takes_an_interactive_job_before_a_background_one(jobs):
    for caller in "abc":
        jobs.add(caller, caller, 9)
        assert jobs.begun() == caller
    jobs.add("batch", background_caller("ann"), 9)
    jobs.add("chat", "ann", 9)
    jobs.end("a")
    assert jobs.begun() == "chat"
