"""A GGUF's header, and the memory worked out from it, against gguf's reader and llama.cpp."""

import json
from contextlib import closing

import gguf
import llama_cpp
import numpy as np
import pytest

from corral.errors import ModelError
from corral.modelinfo.footprint import estimate
from corral.modelinfo.ggml_types import TENSOR_TYPES
from corral.modelinfo.header import Header, read_header
from tests import tiny_models
from tests.tiny_models import HEADS, HIDDEN, LAYERS, WIDTH, write_model


def write_file(path, tensors, describe=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    describe(writer)
    for name, (values, kind) in tensors.items():
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_the_header_agrees_with_ggufs_reader(tmp_path):
    path = write_model(tmp_path, "lfm2")
    header, reader = read_header(path), gguf.GGUFReader(path)
    left_out = ("GGUF.", "tokenizer.ggml.tokens", "tokenizer.ggml.token_type")
    fields = {key: field for key, field in reader.fields.items() if not key.startswith(left_out)}
    assert header.metadata == {key: field.contents() for key, field in fields.items()}
    assert header.tensors == {tensor.name: tensor.n_bytes for tensor in reader.tensors}
    assert header.shapes == {tensor.name: tensor.data.shape for tensor in reader.tensors}


def test_metadata_can_be_written_as_json(tmp_path):
    def describe(writer):
        writer.add_float32("limit", float("inf"))
        writer.add_array("tags", ["a", b"\xff"])
        writer.add_string("tokenizer.huggingface.json", "{}")

    metadata = read_header(write_file(tmp_path / "m.gguf", {}, describe)).metadata
    expected = {"general.architecture": "test", "limit": None, "tags": ["a", "\ufffd"]}
    assert json.loads(json.dumps(metadata, allow_nan=False)) == expected


def test_tensors_of_every_type_and_every_part_are_weighed(tmp_path):
    tensors = {
        kind.name: (np.zeros((32, size), np.uint8), kind)
        for kind, (_, size) in gguf.GGML_QUANT_SIZES.items()
    }
    write_file(tmp_path / "m.gguf", tensors, split_max_tensors=20)
    header = read_header(max(tmp_path.iterdir()))
    assert header.metadata["general.architecture"] == "test"
    assert header.tensors == {name: values.nbytes for name, (values, _) in tensors.items()}
    for number, kind in TENSOR_TYPES.items():
        assert kind.name == gguf.GGMLQuantizationType(number).name.lower()


def test_a_truncated_foreign_or_missing_file(tmp_path):
    path = write_model(tmp_path, "llama")
    whole = path.read_bytes()
    for length in (*range(4, 12_000, 97), len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelError, match="truncated"):
            read_header(path)
    for content, message in (
        (b"", "not a GGUF"),
        (b"<html>", "not a GGUF"),
        (b"GGUF\x01" + whole[5:], "version 1"),
        (whole[:24] + b"\xff" * 8 + whole[32:], "damaged"),
    ):
        path.write_bytes(content)
        with pytest.raises(ModelError, match=message):
            read_header(path)
    with pytest.raises(ModelError, match="No such file"):
        read_header(tmp_path / "absent.gguf")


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


def test_weights_are_told_apart_by_where_they_can_be_placed(tmp_path):
    footprint = estimate(read_header(write_model(tmp_path, "qwen3moe")))
    assert [layer.experts for layer in footprint.layers] == [3 * 4 * HIDDEN * WIDTH * 4] * LAYERS
    assert footprint.output == 400 * WIDTH * 4
    in_layers, last_norm = sum(layer.weights for layer in footprint.layers), WIDTH * 4
    assert footprint.weights == in_layers + footprint.output + last_norm


def test_an_encoder_keeps_nothing_between_requests(tmp_path):
    footprint = estimate(read_header(write_model(tmp_path, "bert")))
    assert footprint.total(0, 0) == footprint.total(8192, 64) > footprint.weights
