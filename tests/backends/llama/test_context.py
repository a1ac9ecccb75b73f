import threading

import numpy as np
import pytest

from corral.backends.llama import runtime
from corral.backends.llama.context import DecoderContext, EncoderContext
from corral.backends.llama.options import ContextOptions
from corral.errors import CorralError, ModelError
from tests import tiny_models
from tests.engine.probing import random_tokens
from tests.tiny_models import load_tiny


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_a_generator_pools_a_long_input_as_if_in_one_pass(tmp_path, pooling):
    model, tokens = load_tiny(tmp_path, "llama"), random_tokens(900)
    one_pass = EncoderContext(model, pooling, cells=1024, slots=1, batch_size=1024, threads=1)
    in_passes = EncoderContext(model, pooling, cells=1024, slots=1, batch_size=256, threads=1)
    assert np.allclose(in_passes.encode([tokens]), one_pass.encode([tokens]), atol=0.01)


def test_a_shift_moves_keys_as_if_the_dropped_tokens_had_never_been_there(tmp_path, monkeypatch):
    """With one layer, a cell depends on its own token alone, so the two must agree."""
    monkeypatch.setattr(tiny_models, "LAYERS", 1)
    context = DecoderContext(
        load_tiny(tmp_path, "llama"), cells=256, slots=2, batch_size=128, threads=1
    )
    tokens = random_tokens(100)
    context.decode([(0, tokens[:-1], 0, 0)])
    context.shift(0, 4, 30)
    shifted = context.decode([(0, tokens[-1:], 69, 1)]).copy()
    assert np.allclose(shifted, context.decode([(1, tokens[:4] + tokens[34:], 0, 1)]), atol=0.02)


def test_a_recurrent_slot_that_was_taken_back_forks_from_where_it_now_is(tmp_path):
    model = load_tiny(tmp_path, "qwen35")
    context = DecoderContext(model, ContextOptions(undo_limit=3), slots=3)
    context.decode([(0, [300, 301, 302], 0, 1), (2, [300, 301, 302], 0, 1)])
    context.decode([(0, [303, 310, 311, 312], 3, 4)])
    context.truncate(0, 4)
    context.share(0, 1, 4)
    expected = context.decode([(2, [303, 304], 3, 1)]).copy()
    for slot in (1, 0):
        assert context.decode([(slot, [304], 4, 1)]) == pytest.approx(expected, abs=0.01)


def test_a_failure_is_not_blamed_on_an_error_of_an_earlier_call(tmp_path):
    def log_an_error():
        runtime.log_callback(4, b"somewhere: an old complaint", None)

    model = load_tiny(tmp_path, "llama")
    context = DecoderContext(model, cells=256, slots=1, batch_size=32, threads=1)
    log_an_error()
    with pytest.raises(CorralError, match="invalid token"):
        context.decode([(0, [10**6], 0, 1)])
    log_an_error()
    with pytest.raises(ModelError, match="output_norm"):
        load_tiny(tmp_path, "gemma3", edit=lambda tensors: tensors.pop("output_norm.weight"))
    other = threading.Thread(target=log_an_error)
    other.start()
    other.join()
    assert runtime.last_error() == "llama.cpp gave no reason"
