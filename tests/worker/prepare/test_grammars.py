from concurrent.futures import Future
from threading import Event

import pytest

from corral.errors import CorralError
from corral.protocol import Grammar
from corral.worker.intake import Intake
from corral.worker.prepare.grammars import Grammars
from corral.worker.prepare.tokenizer import Tokenizer
from tests.tiny_models import load_tiny


def test_cancelling_a_job_does_not_make_llguidance_panic(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.setswitchinterval", lambda seconds: None)
    grammars = Grammars(Tokenizer(load_tiny(tmp_path, "llama")))
    begun, cancelled, matcher = Event(), Event(), Future()

    def compile_once_cancelled():
        begun.set()
        cancelled.wait()
        try:
            matcher.set_result(grammars.matcher(Grammar('start: "forced text"', (), "grammar")))
        except Exception as error:
            matcher.set_exception(error)

    intake = Intake(lambda: False)
    intake.prepare(1, "caller", 1, compile_once_cancelled)
    begun.wait()
    intake.cancel(1, lambda: None)
    cancelled.set()
    with pytest.raises(CorralError, match=r"^The request was cancelled\.$"):
        matcher.result(timeout=30)
