"""The memory that is worked out from a header, against what llama.cpp takes."""

from contextlib import closing

import llama_cpp
import pytest

from corral.modelinfo.footprint import PROCESS_BYTES, estimate
from corral.modelinfo.header import Header, read_header
from tests import tiny_models
from tests.tiny_models import HEADS, HIDDEN, LAYERS, WIDTH, write_model


def _deepseek2(writer):
    """Latent attention."""
    latent, rotated, head = 32, 16, 24
    writer.add_head_count_kv(1)
    writer.add_kv_lora_rank(latent)
    writer.add_q_lora_rank(0)
    writer.add_rope_dimension_count(rotated)
    writer.add_key_length(latent + rotated)
    writer.add_value_length(latent)
    writer.add_key_length_mla(head + rotated)
    writer.add_value_length_mla(head)
    writer.add_leading_dense_block_count(LAYERS)
    writer.add_expert_feed_forward_length(HIDDEN)
    writer.add_expert_shared_count(0)
    attention = {
        "attn_q": (HEADS * (head + rotated), WIDTH),
        "attn_kv_a_mqa": (latent + rotated, WIDTH),
        "attn_kv_a_norm": (latent,),
        "attn_k_b": (HEADS, latent, head),
        "attn_v_b": (HEADS, head, latent),
        "attn_output": (WIDTH, HEADS * head),
    }
    return {"output_norm.weight": (WIDTH,)} | tiny_models._layers(tiny_models._DECODER | attention)


def stored(path, **options):
    """The bytes that llama.cpp saves for each token of a sequence, and for the sequence itself."""
    with closing(
        llama_cpp.Llama(str(path), n_threads=1, n_threads_batch=1, verbose=False, **options)
    ) as llama:
        sizes = []
        for _ in range(2):
            llama.eval([0])
            sizes.append(llama_cpp.llama_state_seq_get_size(llama.ctx, 0))
    return sizes[1] - sizes[0], 2 * sizes[0] - sizes[1]


@pytest.mark.parametrize(
    "architecture", ["llama", "gemma3", "lfm2", "mamba", "qwen35", "qwen3moe", "deepseek2"]
)
def test_cells_and_slots_cost_what_llama_cpp_stores(tmp_path, monkeypatch, architecture):
    monkeypatch.setitem(tiny_models._ARCHITECTURES, "deepseek2", _deepseek2)
    path = write_model(tmp_path, architecture)
    footprint, (per_cell, per_slot) = estimate(read_header(path)), stored(path)
    # A saved state also has each cell's position and owner, and each tensor's type and size.
    assert 0 <= per_cell - footprint.per_cell <= 24
    assert 0 <= per_slot - footprint.per_slot <= 256


def test_keys_and_values_have_their_own_types(tmp_path):
    path = write_model(tmp_path, "llama")
    types = {"type_k": llama_cpp.GGML_TYPE_Q8_0, "type_v": llama_cpp.GGML_TYPE_Q4_0}
    per_cell, _ = stored(path, flash_attn=True, **types)
    assert 0 <= per_cell - estimate(read_header(path), "q8_0", "q4_0").per_cell <= 24


def test_windowed_layers_may_have_narrower_heads_and_later_layers_may_share():
    settings = {
        "block_count": 4,
        "attention.head_count": 8,
        "attention.head_count_kv": [2, 1, 2, 1],
        "attention.key_length": 512,
        "attention.value_length": 512,
        "attention.key_length_swa": 128,
        "attention.value_length_swa": 64,
        "attention.sliding_window_pattern": [True, False, True, False],
        "attention.shared_kv_layers": 2,
    }
    metadata = {f"gemma4.{key}": value for key, value in settings.items()}
    tensors = {f"blk.{layer}.attn_output.weight": 1 for layer in range(4)}
    layers = estimate(Header(metadata | {"general.architecture": "gemma4"}, tensors)).layers
    assert [layer.state.per_cell for layer in layers] == [2 * (128 + 64) * 2, (512 + 512) * 2, 0, 0]


def test_experts_are_told_apart(tmp_path):
    footprint = estimate(read_header(write_model(tmp_path, "qwen3moe")))
    assert [layer.experts for layer in footprint.layers] == [3 * 4 * HIDDEN * WIDTH * 4] * LAYERS


def test_windowed_layers_can_be_counted_at_the_size_of_their_windows(tmp_path):
    footprint = estimate(read_header(write_model(tmp_path, "gemma3")))
    saved = footprint.total(8192, 3) - footprint.total(8192, 3, swa_full=False)
    assert saved == (8192 - 4 * tiny_models.WINDOW - 512) * footprint.per_cell * 5 // 6


def test_recurrent_states_are_counted_for_the_fewest_slots_that_a_worker_has(tmp_path):
    footprint = estimate(read_header(write_model(tmp_path, "mamba")))
    least = footprint.total(512, None)
    assert least > PROCESS_BYTES + footprint.weights + 4 * footprint.per_slot
    assert footprint.total(512, 8) - least == (9 - 4) * (footprint.per_slot + footprint.logits)


def test_an_encoder_keeps_nothing_between_requests(tmp_path):
    footprint = estimate(read_header(write_model(tmp_path, "bert")))
    assert footprint.total(0, 0) == footprint.total(8192, 64) > footprint.weights
