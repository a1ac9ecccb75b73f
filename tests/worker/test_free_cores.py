from types import SimpleNamespace

import pytest

from corral.worker import free_cores


@pytest.mark.parametrize(
    ("cores", "threads", "others", "takes_turns", "expected"),
    [
        (2, 2, 0.3, False, 2),
        (2, 2, 0.8, False, 1),
        (2, 2, 2.0, False, 1),
        (2, 2, 1.0, True, 2),
        (16, 8, 8.0, False, 8),
        (16, 8, 11.0, False, 5),
        (2, 4, 0.0, False, 4),
        (2, 2, -2.0, False, 2),  # A sandbox may report that no core ever works.
    ],
)
def test_threads_make_way_for_other_programs_and_come_back(
    monkeypatch, cores, threads, others, takes_turns, expected
):
    now = SimpleNamespace(wall=0.0, own=0.0, busy=0.0)
    clock = SimpleNamespace(monotonic=lambda: now.wall, process_time=lambda: now.own)
    monkeypatch.setattr(free_cores, "time", clock)
    monkeypatch.setattr(free_cores, "allowed_cores", lambda: range(cores))
    monkeypatch.setattr(free_cores, "busy_seconds", lambda _: now.busy)
    watch = free_cores.FreeCores(threads, SimpleNamespace(waited_at=0.5 if takes_turns else -1))

    def after_a_second(used_by_others):
        now.wall, now.own, now.busy = now.wall + 1, now.own + 1, now.busy + 1 + used_by_others
        return watch.threads()

    assert [after_a_second(others), after_a_second(0)] == [expected, threads]
