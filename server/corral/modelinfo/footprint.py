"""Roughly how much memory a model will take, worked out from its header alone.

The front decides by this what to unload, since it runs no llama.cpp. A worker asks llama.cpp.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from corral.errors import ModelError
from corral.modelinfo.ggml_types import TENSOR_TYPES, TYPE_NUMBERS, TensorType
from corral.modelinfo.header import Header

SMALLEST_KV = 512
"""The fewest cells that a model is given, and so must have room for."""
USEFUL_CONTEXT = 16_384
"""A coding agent's first prompt fits in this. Idle models are unloaded to make room for it."""
PROCESS_BYTES = 200 * 2**20
"""What a worker's interpreter, libraries, kernels and tokenizer take."""
EXPERT_TENSORS = r"ffn_(up|down|gate|gate_up)_(ch)?exps"

_FEWEST_SLOTS = 4
_FLOAT, _HALF = 4, 2
_MOST_LAYERS = 4096
_BATCH_TOKENS = 512
_IN_LAYER = re.compile(r"blk\.(?P<index>\d+)\.(?P<name>.+)")
_RECURRENT = ("ssm_", "shortconv.", "time_mix_")
_LAYERS_WITH_OWN_KV = {"gemma3n": 20}
"""llama.cpp assumes these counts whatever a file says."""
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4}
"""The other layers of these have a sliding window, where a file gives no pattern."""


def fewest_slots(parallel: int | None) -> int:
    """A sequence that is admitted needs a slot beside the one whose prefix it reuses."""
    return max((parallel or 1) + 1, _FEWEST_SLOTS)


class StateCosts(NamedTuple):
    """The bytes of keys and values for each token, and of recurrent state for each sequence."""

    per_cell: int
    per_slot: int

    def total(self, cells: int, slots: int) -> int:
        return cells * self.per_cell + slots * self.per_slot


class Layer(NamedTuple):
    experts: int
    """The bytes of the weights that `n_cpu_moe` keeps on the CPU."""
    state: StateCosts
    window: int
    """How far back it looks, or 0 if it sees every token."""


@dataclass(frozen=True)
class Footprint:
    """All sizes are in bytes."""

    layers: list[Layer]
    weights: int
    activations: int
    """What one batch needs on its way through a layer."""
    logits: int
    """The row of logits that each sequence needs."""

    @property
    def per_cell(self) -> int:
        return sum(layer.state.per_cell for layer in self.layers)

    @property
    def per_slot(self) -> int:
        return sum(layer.state.per_slot for layer in self.layers)

    def total(self, kv_size: int, parallel: int | None, *, swa_full: bool = True) -> int:
        """The resident memory of a busy worker."""
        slots = fewest_slots(parallel)

        def cells(layer: Layer) -> int:
            windows = layer.window * slots + _BATCH_TOKENS
            return kv_size if swa_full or not layer.window else min(windows, kv_size)

        mask = _HALF * _BATCH_TOKENS * kv_size if self.per_cell else 0
        state = sum(layer.state.total(cells(layer), slots) for layer in self.layers)
        return PROCESS_BYTES + self.weights + self.activations + mask + state + slots * self.logits


def estimate(header: Header, cache_type_k: str = "f16", cache_type_v: str = "f16") -> Footprint:
    by_layer: dict[int, dict[str, int]] = defaultdict(dict)
    for name, size in header.tensors.items():
        if match := _IN_LAYER.fullmatch(name):
            by_layer[int(match["index"])][match["name"]] = size

    if (count := header.number("block_count")) > _MOST_LAYERS:
        raise ModelError(f"The file is damaged: it claims to have {count} layers.")
    k, v = (TENSOR_TYPES[TYPE_NUMBERS[name]] for name in (cache_type_k, cache_type_v))
    layers = [_layer(header, index, by_layer[index], k, v) for index in range(count)]
    vocabulary = header.shapes.get("token_embd.weight", (0,))[0]
    return Footprint(
        layers,
        weights=header.size,
        activations=_FLOAT * _BATCH_TOKENS * _widest_activations(header),
        logits=_FLOAT * vocabulary if header.causal else 0,
    )


def _layer(
    header: Header, index: int, tensors: dict[str, int], k: TensorType, v: TensorType
) -> Layer:
    # Hybrid architectures list their kinds of layer in many ways, but name their tensors alike.
    attends = any(name.startswith("attn_output") for name in tensors)
    recurs = any(name.startswith(_RECURRENT) for name in tensors)
    experts = sum(size for name, size in tensors.items() if re.match(EXPERT_TENSORS, name))
    per_cell = _cell_bytes(header, index, k, v) if attends and _has_own_kv(header, index) else 0
    per_slot = _FLOAT * _state_values(header) if recurs else 0
    return Layer(experts, StateCosts(per_cell, per_slot), _window(header, index))


def _window(header: Header, layer: int) -> int:
    """The pattern is a flag for each layer, or the period of the layers that have no window."""
    pattern = "attention.sliding_window_pattern"
    period = header.number(pattern, layer, _FULL_ATTENTION_EVERY.get(header.architecture, 0))
    is_windowed = (
        period if isinstance(header.own(pattern), list) else period and (layer + 1) % period
    )
    return header.number("attention.sliding_window") if is_windowed else 0


def _has_own_kv(header: Header, layer: int) -> bool:
    """The last layers may read the keys of earlier ones, or serve only to draft tokens."""
    without = header.number("attention.shared_kv_layers") + header.number("nextn_predict_layers")
    count = _LAYERS_WITH_OWN_KV.get(header.architecture, header.number("block_count") - without)
    return header.causal and layer < count


def _cell_bytes(header: Header, layer: int, k: TensorType, v: TensorType) -> int:
    width, heads = header.number("embedding_length"), header.number("attention.head_count", layer)
    kv_heads = header.number("attention.head_count_kv", layer, heads)
    windowed = header.number("attention.sliding_window_pattern", layer)

    def values(key: str) -> int:
        length = header.number(key, default=width // max(heads, 1))
        return kv_heads * (header.number(f"{key}_swa", default=length) if windowed else length)

    keys = k.size(values("attention.key_length"))
    if header.number("attention.key_length_mla"):
        return keys  # Latent attention reads its values out of the keys.
    return keys + v.size(values("attention.value_length"))


def _state_values(header: Header) -> int:
    width = header.number("embedding_length")
    if head_size := header.number("wkv.head_size"):
        return width * (header.number("token_shift_count", default=2) + head_size)
    if kernel := header.number("shortconv.l_cache"):
        return width * (kernel - 1)

    history = header.number("ssm.conv_kernel", default=4) - 1
    if head_size := header.number("kda.head_dim"):
        return header.number("attention.head_count") * head_size * (3 * history + head_size)
    # The gated delta net lays its state out as Mamba does.
    inner, state = header.number("ssm.inner_size"), header.number("ssm.state_size")
    return history * (inner + 2 * header.number("ssm.group_count") * state) + inner * state


def _widest_activations(header: Header) -> int:
    """One token's values in the gate, the up projection, their product and the residual stream."""
    routed = header.number("expert_used_count") * header.number("expert_feed_forward_length")
    hidden = max(header.number("feed_forward_length"), routed, 2 * header.number("ssm.inner_size"))
    return 3 * hidden + 4 * header.number("embedding_length")
