"""Which draft heads llama.cpp can run for a model. It aborts on most of the others."""

from typing import Literal, TypeAlias

from corral.errors import ModelError
from corral.modelinfo.header import Header

DrafterKind: TypeAlias = Literal["model", "head", "assistant"]
"""A whole model, an MTP head, or Gemma 4's head, which attends over the served model's memory."""

_ASSISTANT = "gemma4-assistant"
_HEAD_ARCHITECTURES = (_ASSISTANT, "eagle3", "dflash")
_WITH_ONE_MTP_HEAD = (
    "bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 deepseek41 glm-dsa glm4moe glm5-next "
    "mellum nemotron_h_moe qwen35 qwen35moe qwen4exp xing4_0"
)
"""For the heads of others, llama.cpp has no graph or (for qwen3next) cannot take a draft back."""
_WITH_CHAINED_MTP_HEADS = ("hy_v3", "mimo2", "step35")
"""These may have a head for each drafted token. The first one drafts them all here."""


def is_draft_head(header: Header) -> bool:
    """Whether the file holds a head, and no model."""
    has_first_layer = any(name.startswith("blk.0.") for name in header.tensors)
    only_predicts = header.number("nextn_predict_layers") > 0 and not has_first_layer
    return only_predicts or header.architecture in _HEAD_ARCHITECTURES


def has_usable_mtp_head(header: Header) -> bool:
    architecture, heads = header.architecture, header.number("nextn_predict_layers")
    is_single = heads == 1 and architecture in _WITH_ONE_MTP_HEAD.split()
    first = f"blk.{header.number('block_count') - heads}.nextn.eh_proj.weight"
    return first in header.tensors and (is_single or architecture in _WITH_CHAINED_MTP_HEADS)


def kind_of_drafter(served: Header, drafter: Header) -> DrafterKind:
    """Raises for a head that cannot draft for `served`."""
    if not is_draft_head(drafter):
        return "model"
    is_assistant = drafter.architecture == _ASSISTANT
    if not (is_assistant or has_usable_mtp_head(drafter)):
        raise ModelError(f"corral cannot run this {drafter.architecture} draft head.")
    is_akin = served.architecture == drafter.architecture
    fits = _shares_memory(served, drafter) if is_assistant else is_akin
    if not fits or _state_width(served) != _state_width(drafter):
        raise ModelError("The draft head was made for another model.")
    return "assistant" if is_assistant else "head"


def _state_width(header: Header) -> int:
    return header.number("embedding_length_out") or header.number("embedding_length")


def _shares_memory(served: Header, assistant: Header) -> bool:
    """Its layers read the cells of the model's last two: one with a window, then one without."""
    end, layers = served.number("block_count"), assistant.number("block_count")
    offered = {_cell_layout(served, end - 2), _cell_layout(served, end - 1)}
    return (
        served.architecture == "gemma4"
        and (_has_window(served, end - 2), _has_window(served, end - 1)) == (True, False)
        and assistant.number("nextn_predict_layers") == layers <= len(assistant.tensors)
        and {_cell_layout(assistant, layer) for layer in range(layers)} == offered
    )


def _has_window(header: Header, layer: int) -> bool:
    return bool(header.number("attention.sliding_window_pattern", layer))


def _cell_layout(header: Header, layer: int) -> tuple[bool, int, int]:
    has_window, heads = _has_window(header, layer), header.number("attention.head_count", layer)
    key_length = header.number("attention.key_length" + "_swa" * has_window)
    return has_window, header.number("attention.head_count_kv", layer, heads), key_length
