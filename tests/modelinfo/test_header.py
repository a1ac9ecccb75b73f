"""A GGUF's header, against gguf's own reader."""

import json

import gguf
import numpy as np
import pytest

from corral.errors import ModelError
from corral.modelinfo.ggml_types import TENSOR_TYPES
from corral.modelinfo.header import read_header
from tests.tiny_models import write_model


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
