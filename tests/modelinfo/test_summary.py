import gguf
import pytest

from corral.modelinfo.model_file import ModelFile
from corral.modelinfo.summary import summarize
from corral.protocol import Load
from tests.tiny_models import write_model

GENERATES = ["chat", "complete", "decide"]
INFILLS = ["chat", "complete", "infill", "decide"]


@pytest.mark.parametrize(
    ("architecture", "keys", "settings", "abilities"),
    [
        ("llama", {}, {}, GENERATES),
        ("llama", {"llama.pooling_type": gguf.PoolingType.NONE}, {}, GENERATES),
        ("llama", {"tokenizer.ggml.suffix_token_id": 5}, {}, INFILLS),
        ("llama", {}, {"pooling_type": "last"}, ["embed"]),
        ("llama", {"llama.pooling_type": gguf.PoolingType.RANK}, {}, ["rerank"]),
        (
            "llama",
            {"llama.pooling_type": gguf.PoolingType.RANK},
            {"pooling_type": "last"},
            ["embed"],
        ),
        ("bert", {}, {"pooling_type": "mean"}, ["rerank"]),
    ],
)
def test_a_header_tells_what_a_model_can_do(tmp_path, architecture, keys, settings, abilities):
    def extend(writer):
        for key, value in keys.items():
            writer.add_uint32(key, value)

    path = write_model(tmp_path, architecture, extend=extend)
    assert summarize(ModelFile(Load(str(path), **settings))).abilities == abilities


def test_infill_is_known_by_its_tokens_alone(tmp_path):
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    path = write_model(tmp_path, "llama", markers=markers)
    assert summarize(ModelFile(Load(str(path)))).abilities == INFILLS


@pytest.mark.parametrize(("pooling", "grows"), [(None, True), ("last", False)])
def test_only_a_generator_is_costed_by_kv_size_and_parallel(tmp_path, pooling, grows):
    path = str(write_model(tmp_path, "llama"))
    plain, *sized = (
        summarize(ModelFile(Load(path, pooling_type=pooling, **sizes))).least_memory
        for sizes in ({}, {"kv_size": 2**20}, {"parallel": 255})
    )
    assert [each > plain for each in sized] == [grows, grows]
