import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from corral.backends.llama.context import DecoderContext
from corral.backends.llama.layouts import Layouts, cpu_has
from corral.backends.llama.model import Model
from corral.backends.llama.options import ContextOptions
from corral.backends.llama.quantize import quantize
from corral.protocol import Load
from tests import tiny_models
from tests.engine.probing import random_tokens

pytestmark = [
    pytest.mark.skipif(not cpu_has("AVX512_BF16"), reason="there is no second layout"),
    pytest.mark.may_skip,
]


def probe(model, cb_eval):
    DecoderContext(model, ContextOptions(cb_eval=cb_eval)).decode([(0, [0], 0, 1)])


def quantized(folder, architecture, kind):
    quantize(tiny_models.write_model(folder, architecture), folder / "small.gguf", kind)
    return Model(Load(str(folder / "small.gguf")))


@pytest.fixture
def wide_enough_for_k_quants(monkeypatch):
    monkeypatch.setattr(tiny_models, "WIDTH", 256)
    monkeypatch.setattr(tiny_models, "HIDDEN", 256)
    matrices = [*tiny_models._ATTENTION, "ffn_up", "ffn_gate", "ffn_down"]
    shapes = dict.fromkeys(matrices, (256, 256)) | {"attn_norm": (256,), "ffn_norm": (256,)}
    tensors = {"output_norm.weight": (256,)} | tiny_models._layers(shapes)
    monkeypatch.setitem(tiny_models._ARCHITECTURES, "llama", lambda writer: tensors)


def logits(model, fit=lambda size: None):
    context = DecoderContext(model, cells=256, slots=1, batch_size=64, threads=1)
    rows, start, tokens = [], 0, random_tokens(100)
    for size in (40, 1, 1, 5, 1, 51, 1):
        fit(size)
        rows.append(context.decode([(0, tokens[start : start + size], start, size)]).copy())
        start += size
    return np.concatenate(rows)


def assert_layouts_agree(folder, architecture, kind):
    model = quantized(folder, architecture, kind)
    own, exact = logits(model), logits(tiny_models.load_tiny(folder, architecture))
    layouts = Layouts(model)
    layouts.add(partial(probe, model), threads=2, room=2**30)
    switched = logits(model, layouts.fit)
    assert not np.array_equal(own, switched)
    assert np.abs(switched - exact).mean() < 1.05 * np.abs(own - exact).mean()
    assert np.array_equal(logits(model, lambda size: layouts.fit(1)), own)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2", "mamba", "qwen35", "qwen3moe"])
def test_calls_in_both_layouts_share_one_memory(tmp_path, architecture):
    assert_layouts_agree(tmp_path, architecture, "Q8_0")


@pytest.mark.usefixtures("wide_enough_for_k_quants")
def test_k_quants_are_read_from_the_file_for_prompts(tmp_path):
    assert_layouts_agree(tmp_path, "llama", "Q4_K_M")


def test_a_layout_without_room_is_not_made(tmp_path):
    model = quantized(tmp_path, "llama", "Q8_0")
    layouts = Layouts(model)
    layouts.add(partial(probe, model), threads=2, room=1000)
    assert layouts.size == 0


def test_openvino_is_imported_without_its_telemetry():
    program = "import sys, corral.engine.encode.bert; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "openvino" in modules
    assert "telemetry" not in modules
