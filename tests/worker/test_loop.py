import subprocess
import sys
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from corral.protocol import Delta, Embed, Failed, Load, Report, Unframer
from corral.worker import loop


class Panic(BaseException):
    """What PyO3 raises when tokenizers or llguidance panics."""


def test_a_job_whose_preparation_panics_is_answered(monkeypatch):
    def prepare(job):
        raise Panic

    served = SimpleNamespace(prepare=prepare, engine=None)
    monkeypatch.setattr(loop, "load", lambda spec, progress: served)
    monkeypatch.setattr("sys.setswitchinterval", lambda seconds: None)
    sent = SimpleQueue()
    loop.Worker(SimpleNamespace(send=sent.put), Load("")).take(Embed(["text"], id=7))
    (failed,) = sent.get(timeout=10)
    assert isinstance(failed, Failed)
    assert (failed.job, failed.clients_fault) == (7, False)


@pytest.mark.parametrize("thread", ["engine", "commands"])
def test_a_worker_that_fails_never_exits_with_0(thread):
    program = f"""
import threading
from types import SimpleNamespace
from corral.protocol import Load
from corral.worker import loop

def fail_in(thread):
    if thread == {thread!r}:
        raise MemoryError
    threading.Event().wait()

def receive():
    yield Load("")
    fail_in("commands")

loop.load = lambda spec, progress: fail_in("engine")
loop.serve(SimpleNamespace(receive=receive))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert done.returncode == 1
    assert b"MemoryError" in done.stderr


def test_a_text_that_many_choices_echo_is_sent_a_copy_at_a_time():
    frames, echo = [], "a" * 2**21
    deltas = [Delta(1, choice, text) for choice in range(4) for text in (echo, "b")]
    loop.Channel(SimpleNamespace(sendall=frames.append)).send(deltas)
    assert max(map(len, frames)) < len(echo) + 200
    assert Unframer(list[Report]).feed(b"".join(frames)) == deltas
