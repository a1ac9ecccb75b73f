from queue import SimpleQueue
from types import SimpleNamespace

from corral.protocol import Embed, Failed, Load
from corral.worker import loop


class Panic(BaseException):
    """What PyO3 raises when tokenizers or llguidance panics."""


def test_a_job_whose_preparation_panics_is_answered(monkeypatch):
    def prepare(job):
        raise Panic

    monkeypatch.setattr(loop, "load", lambda spec, progress: SimpleNamespace(prepare=prepare))
    monkeypatch.setattr("sys.setswitchinterval", lambda seconds: None)
    sent = SimpleQueue()
    loop.Worker(SimpleNamespace(send=sent.put), Load("")).take(Embed(["text"], id=7))
    (failed,) = sent.get(timeout=10)
    assert isinstance(failed, Failed)
    assert (failed.job, failed.clients_fault) == (7, False)
