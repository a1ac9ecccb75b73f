"""Which files have an MTP head that can draft."""

from corral.modelinfo.header import Header

_ARCHITECTURES = (
    "bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 deepseek41 glm-dsa glm4moe glm5-next "
    "hy_v3 mellum mimo2 nemotron_h_moe qwen35 qwen35moe qwen4exp step35 xing4_0"
)
"""For the heads of others, llama.cpp has no graph or (for qwen3next) cannot take a draft back."""


def has_usable_head(header: Header) -> bool:
    present = any(".nextn.eh_proj." in name for name in header.tensors)
    return present and header.architecture in _ARCHITECTURES.split()
