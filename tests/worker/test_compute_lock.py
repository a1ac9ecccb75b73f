"""Turns at the CPU, on a clock that only steps and waits move."""

import fcntl
import os
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from corral.protocol import Load
from corral.worker import compute_lock


class Worker:
    """It has a real turn, and its rival is a real lock."""

    def __init__(self, folder):
        self.now = 0.0
        self.turn = compute_lock.ComputeLock(folder)
        self._rival = os.open(folder / "0.lock", os.O_RDONLY)
        self._rivals_step = 0.0

    def rival_takes(self, seconds):
        """False if the worker still has the turn."""
        try:
            fcntl.flock(self._rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self._rivals_step = seconds
        return True

    def wait(self, futures, timeout, real=compute_lock.wait):
        self.now += self._rivals_step
        fcntl.flock(self._rival, fcntl.LOCK_UN)
        return real(futures, 10)

    def step(self, seconds, **kind):
        with self.turn.step(**kind), self.turn:
            self.now += seconds

    def steps_in_a_turn(self, seconds, rivals_step):
        for steps in range(1, 1000):
            self.step(seconds)
            if self.rival_takes(rivals_step):
                return steps
        raise AssertionError("it never passed the turn on")


@pytest.fixture
def worker(tmp_path, monkeypatch):
    worker = Worker(tmp_path)
    monkeypatch.setattr(compute_lock, "time", SimpleNamespace(monotonic=lambda: worker.now))
    monkeypatch.setattr(compute_lock, "wait", worker.wait)
    return worker


@pytest.mark.parametrize(
    ("own", "rivals", "steps"), [(1 / 64, 1 / 8, 8), (1 / 8, 1 / 64, 1), (1 / 64, 7 / 8, 16)]
)
def test_a_turn_lasts_as_long_as_the_wait_for_it_up_to_a_limit(worker, own, rivals, steps):
    assert worker.steps_in_a_turn(own, rivals) == 1
    assert not worker.turn.is_shared()
    assert [worker.steps_in_a_turn(own, rivals) for _ in range(3)] == [steps] * 3
    assert worker.turn.is_shared()


def test_a_worker_that_was_idle_has_one_longer_turn(worker):
    worker.turn.note_idle()
    assert [worker.steps_in_a_turn(1 / 64, 1 / 64) for _ in range(3)] == [6, 1, 1]


def test_no_turn_is_kept_while_idle_or_outside_a_step(worker):
    worker.turn.note_idle()
    worker.step(0.001)
    worker.turn.note_idle()
    assert worker.rival_takes(0.2)
    with worker.turn:
        assert not worker.rival_takes(0)
    assert worker.rival_takes(0)


@pytest.mark.parametrize(
    ("rival_in_background", "rival_is_idle", "in_background", "waits", "rest"),
    [
        (False, False, True, True, 1 / 16),
        (True, False, True, True, 0),
        (False, True, True, True, 0),
        (False, False, False, True, 0),
        (False, False, True, False, 0),
    ],
)
def test_only_background_work_rests_and_only_for_interactive_work_on_its_cores(
    worker, tmp_path, rival_in_background, rival_is_idle, in_background, waits, rest
):
    rival = compute_lock.ComputeLock(tmp_path)
    with rival.step(in_background=rival_in_background), rival:
        worker.now += 1
    if rival_is_idle:
        rival.note_idle()
    if waits:
        assert worker.rival_takes(1 / 8)
    worker.step(1 / 64, in_background=in_background)
    assert worker.turn.rest_seconds() == rest
    assert worker.rival_takes(0) or not rest
    rival.note_idle()
    assert worker.turn.rest_seconds() == 0


FOUR, ALL = {"n_threads": 4}, {}


@pytest.mark.parametrize(
    ("others", "last", "waits"),
    [
        ([FOUR], FOUR, False),
        ([FOUR, FOUR], {"n_threads": 1}, True),
        ([FOUR], ALL, True),
        ([{"n_threads": 100}], FOUR, True),
        ([{"cpu_mask": [0, 1, 2]}], {"cpu_mask": [3, 4]}, False),
        ([{"cpu_mask": [0, 1, 2]}], {"cpu_mask": [2, 3]}, True),
        ([{"cpu_mask": [0, 1, 2]}], FOUR, False),
        ([{"cpu_mask": [7]}], ALL, True),
        ([FOUR | {"cpu_strict": True}], FOUR | {"cpu_strict": True}, True),
    ],
)
def test_workers_take_turns_only_if_they_need_the_same_of_eight_cores(
    tmp_path, monkeypatch, others, last, waits
):
    monkeypatch.setattr(
        "corral.system.physical_cores", lambda mask: [[n] for n in mask or range(8)]
    )
    monkeypatch.setattr("corral.system.allowed_cores", lambda: range(8))
    monkeypatch.setattr("corral.system._cgroups", list)
    monkeypatch.setattr(compute_lock, "_cpu_lock", compute_lock._cpu_lock.__wrapped__)

    def lock(settings):
        return compute_lock.cpu_lock(Load("", lock_folder=str(tmp_path), **settings))

    def wait(futures, _, real=compute_lock.wait):
        held.close()
        return real(futures, 10)

    monkeypatch.setattr(compute_lock, "wait", wait)
    with ExitStack() as held:
        for settings in others:
            held.enter_context(lock(settings))
        with (newcomer := lock(last)):
            assert newcomer.is_shared() == waits
    with (whole := lock(ALL)):
        assert not whole.is_shared()
