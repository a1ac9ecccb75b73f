from pathlib import Path

import pytest

from corral.modelinfo.draft_heads import has_usable_mtp_head
from corral.modelinfo.drafters import known_sibling
from corral.modelinfo.header import Header, StoredTensor


def header_of(architecture, tensor, size=1, **numbers):
    metadata = {"general.architecture": architecture, "tokenizer.ggml.pre": "qwen2"}
    metadata |= {f"{architecture}.{key}": value for key, value in numbers.items()}
    return Header(metadata, {tensor: size}, {tensor: StoredTensor(Path(), 0, (size,), 0)})


@pytest.mark.parametrize(
    ("architecture", "heads", "usable"),
    [("qwen35", 1, True), ("qwen3next", 1, False), ("qwen35", 2, False), ("step35", 3, True)],
)
def test_a_head_is_loaded_only_if_it_can_be_run_and_undone(architecture, heads, usable):
    sizes = {"block_count": 6 + heads, "nextn_predict_layers": heads}
    header = header_of(architecture, "blk.6.nextn.eh_proj.weight", **sizes)
    assert has_usable_mtp_head(header) is usable


def test_a_sibling_is_advised_by_the_weights_that_a_token_reads():
    def sibling(architecture, billions, **numbers):
        tensor = "blk.0.ffn_up_exps.weight" if numbers else "blk.0.ffn_up.weight"
        return known_sibling(header_of(architecture, tensor, billions * 10**9, **numbers))

    small = "Qwen/Qwen3-0.6B-GGUF"
    assert [sibling("qwen3", 8), sibling("qwen3", 2), sibling("phi3", 8)] == [small, None, None]
    moes = [sibling("qwen3moe", size, expert_count=128, expert_used_count=8) for size in (30, 235)]
    assert moes == [None, small]
