"""What an import writes besides the model's arithmetic, and what it refuses."""

import json
from dataclasses import replace

import gguf
import pytest
from gguf import PoolingType

from corral.config.sources import Folder
from corral.errors import ModelError
from corral.modelinfo.header import read_header
from corral.store import weight_types
from corral.store.fetch import fetch
from tests.store import tiny
from tests.store.tiny import BERT, LLAMA3, MISTRAL, QWEN2, QWEN3, modules
from tests.store.tiny_tokenizers import BYTE_LEVEL, FIRST_ADDED

RERANKER = tiny.RERANKERS["xlmr-reranker"]


@pytest.fixture
def imported(tmp_path):
    """Imports a checkpoint, and gives the file's metadata and the type of each tensor."""

    def run(checkpoint, weight_type=None):
        folder = Folder(checkpoint.write(tmp_path / "model"), weight_type)
        reader = gguf.GGUFReader(fetch(folder, tmp_path / "home"))
        metadata = {key: field.contents() for key, field in reader.fields.items()}
        return metadata, {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}

    return run


def amended(checkpoint, name, **changes):
    return checkpoint.but({name: checkpoint.files[name] | changes})


@pytest.mark.parametrize(
    ("checkpoint", "default"),
    [(QWEN2, weight_types.GENERATOR_DEFAULT), (BERT, weight_types.ENCODER_DEFAULT)],
)
def test_default_weight_types(imported, checkpoint, default):
    assert imported(checkpoint)[1]["blk.0.attn_q.weight"] == default


@pytest.mark.parametrize("weight_type", ["f16", "BF16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_a_reranker_keeps_its_head_and_tables_exact_in_any_weight_type(imported, weight_type):
    metadata, types = imported(RERANKER, weight_type)
    assert metadata["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{weight_type.upper()}"]
    assert metadata["bert.pooling_type"] == PoolingType.RANK
    assert types["blk.0.attn_q.weight"] != "F32"
    for name in ("cls", "cls.output", "token_types", "position_embd"):
        assert types[f"{name}.weight"] == "F32"


def test_an_unknown_weight_type_lists_the_known(imported):
    with pytest.raises(ModelError, match=r"'Q4_X' is not a weight type.*Q4_K_M"):
        imported(QWEN2, "Q4_X")


def test_sampling_defaults_and_every_end_token(imported):
    end_of_text, end_of_turn, first_custom, second_custom = range(FIRST_ADDED + 1, FIRST_ADDED + 5)
    config = {
        "eos_token_id": [end_of_text, first_custom, end_of_turn, second_custom],
        "temperature": 0.5,
        "top_k": 20,
        "top_p": 0.75,
        "repetition_penalty": 1.125,
    }
    metadata, _ = imported(LLAMA3.but({"generation_config.json": config}))
    ends = [metadata[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")]
    assert ends == [end_of_turn, first_custom, second_custom]
    assert {key: value for key, value in metadata.items() if "sampling" in key} == {
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
        "general.sampling.top_p": 0.75,
        "general.sampling.penalty_repeat": 1.125,
    }


def test_template_files_win_over_the_tokenizer_config(imported):
    checkpoint = amended(QWEN2, "tokenizer_config.json", chat_template="old")
    assert imported(checkpoint)[0]["tokenizer.chat_template"] == "old"

    files = {"chat_template.jinja": "new", "additional_chat_templates/tool_use.jinja": "tools"}
    metadata, _ = imported(checkpoint.but(files))
    assert metadata["tokenizer.chat_template"] == "new"
    assert metadata["tokenizer.chat_template.tool_use"] == "tools"


@pytest.mark.parametrize(
    ("checkpoint", "length"),
    [(MISTRAL, 200), (MISTRAL.but(sliding_window=None), 256), (tiny.XLMR, 256)],
)
def test_the_context_is_as_long_as_results_are_exact(imported, checkpoint, length):
    metadata, _ = imported(checkpoint)
    assert metadata[f"{metadata['general.architecture']}.context_length"] == length


def test_an_added_token_without_an_embedding_is_left_out(imported):
    checkpoint = amended(LLAMA3, "tokenizer_config.json", pad_token="[PAD]")
    metadata, _ = imported(checkpoint.but(vocab_size=FIRST_ADDED + 6))
    assert "tokenizer.ggml.padding_token_id" not in metadata
    assert "[PAD]" not in metadata["tokenizer.huggingface.json"]


def test_sentence_transformers_may_ask_for_lower_case(imported):
    metadata, _ = imported(BERT.but({"sentence_bert_config.json": {"do_lower_case": True}}))
    normalizer = json.loads(metadata["tokenizer.huggingface.json"])["normalizer"]
    assert normalizer["normalizers"][0] == {"type": "Lowercase"}
    assert metadata["tokenizer.ggml.normalizer.lowercase"]


def test_a_qwen3_reranker_is_known_by_its_name_or_the_title_of_its_card(imported, tmp_path):
    mentioned = tiny.QWEN3_RERANKER.but({"README.md": "# Chat\n## Qwen3-Reranker is a relative"})
    assert "qwen3.pooling_type" not in imported(mentioned)[0]

    named = Folder(mentioned.write(tmp_path / "Qwen3-Reranker-4B"))
    metadata = read_header(fetch(named, tmp_path / "home")).metadata
    assert metadata["qwen3.pooling_type"] == PoolingType.RANK
    assert metadata["qwen3.classifier.output_labels"] == ["yes", "no"]
    assert "{query}\n<Document>: {document}" in metadata["tokenizer.chat_template.rerank"]


def test_nomic_imports_from_the_settings_of_its_own_code(imported):
    config = {
        "model_type": "nomic_bert",
        "architectures": ["NomicBertModel"],
        "auto_map": {"AutoModel": "modeling_hf_nomic_bert.NomicBertModel"},
        "vocab_size": 384,
        "n_embd": tiny.WIDTH,
        "n_inner": tiny.FEED_FORWARD,
        "n_layer": tiny.LAYERS,
        "n_head": tiny.HEADS,
        "n_positions": 8192,
        "rotary_emb_base": 1000,
        "rotary_emb_fraction": 1.0,
        "rotary_emb_scale_base": None,
    }
    assert imported(replace(tiny.NOMIC, config=config)) == imported(tiny.NOMIC)


WHITESPACE_THEN_BYTES = {
    "type": "Sequence",
    "pretokenizers": [{"type": "Whitespace"}, BYTE_LEVEL],
}
REFUSED = {
    "hidden_act": QWEN2.but(hidden_act="relu"),
    "quantization_config": QWEN2.but(quantization_config={"quant_method": "awq"}),
    "auto_map": QWEN2.but(auto_map={"AutoModel": "modeling.Custom"}),
    "use_sliding_window": QWEN2.but(use_sliding_window=True),
    "is_causal": QWEN2.but(is_causal=False),
    "attention_bias": QWEN3.but(attention_bias=True),
    "no_rope_layers": tiny.SMOLLM3.but(no_rope_layers=[1, 0, 1, 0, 1]),
    "no_rope_layer_interval": tiny.SMOLLM3.but(no_rope_layer_interval=2),
    "mlp_bias": tiny.SMOLLM3.but(mlp_bias=True),
    "longrope": QWEN3.but(rope_parameters={"rope_type": "longrope"}),
    "beta_fast": QWEN2.but(rope_scaling={"type": "yarn", "factor": 2, "beta_fast": 8}),
    "partial_rotary_factor": LLAMA3.but(partial_rotary_factor=0.5),
    "LlamaForTokenClassification": LLAMA3.but(architectures=["LlamaForTokenClassification"]),
    "eos_token_id": LLAMA3.but(eos_token_id=list(range(FIRST_ADDED + 3, FIRST_ADDED + 6))),
    "pre-tokenizer.*Whitespace": amended(
        LLAMA3, "tokenizer.json", pre_tokenizer=WHITESPACE_THEN_BYTES
    ),
    "normalizer NFKD": amended(LLAMA3, "tokenizer.json", normalizer={"type": "NFKD"}),
    "without a tokenizer.json": LLAMA3.but({"tokenizer.json": None}),
    "moe_every_n_layers": tiny.NOMIC.but(moe_every_n_layers=2),
    "rotary_emb_interleaved": tiny.NOMIC.but(rotary_emb_interleaved=True),
    "reranker that is a Qwen3Model": tiny.QWEN3_RERANKER.but(architectures=["Qwen3Model"]),
    "position_embedding_type": BERT.but(position_embedding_type="alibi"),
    "BertForQuestionAnswering": BERT.but(architectures=["BertForQuestionAnswering"]),
    "3 labels": RERANKER.but(id2label={"0": "no", "1": "maybe", "2": "yes"}),
    "models.Dense": BERT.but(modules("Dense", "Normalize")),
    "max_tokens pooling": BERT.but(modules(pooling_mode_max_tokens=True)),
    r"cls\+mean pooling": BERT.but(modules(pooling_mode=["cls", "mean"])),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_would_change_results_is_refused_by_name(imported, reason):
    with pytest.raises(ModelError, match=f"Cannot import .*{reason}.*Serve a GGUF"):
        imported(REFUSED[reason])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "model.safetensors is truncated"),
        ("model.safetensors", lambda data: data[:100], "model.safetensors is truncated"),
        ("model.safetensors", lambda data: b"", "model.safetensors is truncated"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"I32"'), "stored as I32"),
        ("model.safetensors", lambda data: data.replace(b"up_", b"no_"), "lack layers.0.mlp.up_"),
        ("config.json", lambda data: data[:-1], "config.json is not valid"),
        ("config.json", lambda data: data.replace(b"hidden_size", b"width"), "`hidden_size`"),
        ("config.json", lambda data: data.replace(b"384", b"400"), "embed 384 tokens"),
        ("tokenizer.json", lambda data: data[:-1], "tokenizer.json is not valid"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, damage, message):
    path = QWEN2.write(tmp_path / "model") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=message):
        fetch(Folder(path.parent), tmp_path / "home")
