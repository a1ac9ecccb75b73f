"""Which smaller model can draft for a generator, as far as their headers tell."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from corral.modelinfo.draft_heads import is_draft_head
from corral.modelinfo.footprint import EXPERT_TENSORS
from corral.modelinfo.header import Header
from corral.modelinfo.model_file import ModelFile

MOST_PADDING = 128
"""Models of one family pad the same vocabulary to sizes that differ by up to this."""

_LEAST_RATIO, _BEST_RATIO = 5, 15
"""These are of the weights that a token reads in the served model, to those in the draft model."""


class _Sibling(NamedTuple):
    source: str
    parameters: float


_QWEN3 = _Sibling("Qwen/Qwen3-0.6B-GGUF", 0.6e9)
_SIBLINGS = {
    ("gemma3", "default"): _Sibling("ggml-org/gemma-3-270m-it-GGUF", 0.27e9),
    ("llama", "llama-bpe"): _Sibling("bartowski/Llama-3.2-1B-Instruct-GGUF", 1.24e9),
    ("llama", "smollm"): _Sibling("HuggingFaceTB/SmolLM2-135M-Instruct", 0.135e9),
    ("qwen2", "qwen2"): _Sibling("Qwen/Qwen2.5-0.5B-Instruct-GGUF", 0.63e9),
    ("qwen3", "qwen2"): _QWEN3,
    ("qwen3moe", "qwen2"): _QWEN3,
}
"""The smallest chat model of each family, by architecture and pre-tokenizer."""


def is_attention_generator(file: ModelFile) -> bool:
    """A recurrent state cannot be taken back far, so this holds for both of a pair."""
    attends = file.footprint.per_cell and not file.footprint.per_slot
    return bool(attends and not file.pooling and not is_draft_head(file.header))


def best_draft_model(served: ModelFile, others: Iterable[ModelFile]) -> ModelFile | None:
    """One that chats if the served model does, and whose size is nearest to the best."""

    def ratio(other: ModelFile) -> float:
        return _active_parameters(served.header) / max(_active_parameters(other.header), 1)

    def unfitness(other: ModelFile) -> tuple[bool, float]:
        differs = bool(other.chat_template) != bool(served.chat_template)
        return differs, abs(math.log(ratio(other) / _BEST_RATIO))

    fitting = (
        other
        for other in others
        if ratio(other) >= _LEAST_RATIO and _share_a_vocabulary(served.header, other.header)
    )
    return min(fitting, key=unfitness, default=None)


def known_sibling(header: Header) -> str | None:
    """The source of a model that would draft for this one."""
    pre_tokenizer = str(header.metadata.get("tokenizer.ggml.pre", "default"))
    sibling = _SIBLINGS.get((header.architecture, pre_tokenizer))
    pays = sibling and _active_parameters(header) >= _LEAST_RATIO * sibling.parameters
    return sibling.source if sibling and pays else None


def _active_parameters(header: Header) -> float:
    """The weights that one token reads. It needs only a few of an MoE's experts."""
    used = header.number("expert_used_count", default=1) / (header.number("expert_count") or 1)
    return sum(
        math.prod(shape) * (used if re.search(EXPERT_TENSORS, name) else 1)
        for name, shape in header.shapes.items()
        if name != "token_embd.weight" or "output.weight" not in header.shapes
    )


def _share_a_vocabulary(one: Header, other: Header) -> bool:
    """Only the middle is compared, since a family's models differ in the markers at the ends."""
    sizes = [each.shapes.get("token_embd.weight", (0,))[0] for each in (one, other)]
    middle = one.tokens[len(one.tokens) // 4 : len(one.tokens) // 2]
    return max(sizes) - min(sizes) <= MOST_PADDING and middle in other.tokens
