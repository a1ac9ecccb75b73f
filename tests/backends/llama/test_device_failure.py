"""Metal's way of failing: the call returns 0, and the log tells once its work is awaited."""

import llama_cpp
import pytest

from corral.backends.llama import runtime
from corral.backends.llama.context import DecoderContext
from corral.protocol import Load
from corral.worker.load.loader import load
from tests.tiny_models import load_tiny, write_model


def log_error(line):
    runtime.log_callback(4, line.encode(), None)


@pytest.fixture
def next_wait_fails(monkeypatch):
    def fail(_context):
        monkeypatch.undo()
        log_error("ggml_metal_synchronize: error: command buffer 0 failed with status 5")
        log_error("error: Insufficient Memory")

    monkeypatch.setattr(llama_cpp, "llama_synchronize", fail)


@pytest.mark.usefixtures("next_wait_fails")
def test_the_logits_of_work_that_failed_are_not_used(tmp_path):
    with pytest.raises(runtime.DeviceFailed, match="Insufficient Memory"):
        DecoderContext(load_tiny(tmp_path, "llama")).decode([(0, [5], 0, 1)])


@pytest.mark.usefixtures("next_wait_fails")
def test_a_load_whose_first_token_fails_is_tried_again_with_less(tmp_path, caplog):
    spec = Load(str(write_model(tmp_path, "llama")), cpu_kernels=False)
    assert load(spec, id).facts.ctx_size
    assert "It is tried again with less memory" in caplog.text


def test_a_call_on_a_device_that_has_failed_is_not_taken_for_one_jobs_failure():
    def compute():
        log_error("ggml_metal_graph_compute: backend is in error state from a previous command")
        return -3

    with pytest.raises(runtime.DeviceFailed):
        runtime.call("status {}", compute)
