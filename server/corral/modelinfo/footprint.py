"""How much memory a model will take, worked out from its header alone."""

import re
from collections import defaultdict
from dataclasses import dataclass

from corral.errors import ModelError
from corral.modelinfo.header import TENSOR_TYPES, Header, TensorType

_TYPES = {kind.name: kind for kind in TENSOR_TYPES.values()}
_FLOAT = 4
_MOST_LAYERS = 4096
_BATCH = 512
"""The tokens that are computed at once."""
_PROCESS = 100 * 2**20
"""A worker's interpreter, libraries and tokenizer."""

_IN_LAYER = re.compile(r"blk\.(?P<index>\d+)\.(?P<name>.+)")
_EXPERTS = re.compile(r"ffn_(up|down|gate|gate_up)_(ch)?exps")
_RECURRENT = ("ssm_", "shortconv.", "time_mix_")
# llama.cpp knows this of Gemma 3n whether or not its file says so.
SMALLEST_KV = 512
"""The fewest cells that a model is given, and so must have room for."""
_LAYERS_WITH_OWN_KV = {"gemma3n": 20}


@dataclass(frozen=True)
class Layer:
    """In bytes."""

    weights: int
    experts: int
    """The part of the weights that `n_cpu_moe` keeps on the CPU."""
    per_cell: int
    """Keys and values, for each token."""
    per_slot: int
    """Recurrent state, for each sequence."""


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    layers: list[Layer]
    output: int
    """The output layer, which is the embedding table where the two are tied."""
    weights: int
    """All of them."""
    activations: int
    """What one batch needs on its way through a layer."""
    logits: int
    """For each sequence."""

    @property
    def per_cell(self) -> int:
        return sum(layer.per_cell for layer in self.layers)

    @property
    def per_slot(self) -> int:
        return sum(layer.per_slot for layer in self.layers)

    def compute(self, kv_size: int, slots: int) -> int:
        """The buffers that a batch is computed in: activations, attention mask and logits."""
        mask = _BATCH * kv_size * _TYPES["f16"].block_bytes if self.per_cell else 0
        return self.activations + mask + slots * self.logits

    def total(self, kv_size: int, slots: int) -> int:
        """The resident memory of a busy worker."""
        memory = kv_size * self.per_cell + slots * self.per_slot
        return _PROCESS + self.weights + memory + self.compute(kv_size, slots)


def estimate(header: Header, cache_type_k: str = "f16", cache_type_v: str = "f16") -> Footprint:
    model = _Hyperparameters(header)
    by_layer: dict[int, dict[str, int]] = defaultdict(dict)
    for name, size in header.tensors.items():
        if match := _IN_LAYER.fullmatch(name):
            by_layer[int(match["index"])][match["name"]] = size

    if (count := model.get("block_count")) > _MOST_LAYERS:
        raise ModelError(f"The file is damaged: it claims to have {count} layers.")
    types = _TYPES[cache_type_k], _TYPES[cache_type_v]
    layers = [_layer(model, i, by_layer[i], *types) for i in range(count)]
    vocabulary = header.shapes.get("token_embd.weight", (0,))[0]
    return Footprint(
        layers,
        output=header.tensors.get("output.weight", header.tensors.get("token_embd.weight", 0)),
        weights=sum(header.tensors.values()),
        activations=_FLOAT * _BATCH * _widest_activations(model),
        logits=_FLOAT * vocabulary if model.causal else 0,
    )


class _Hyperparameters:
    def __init__(self, header: Header) -> None:
        self._header = header
        self.architecture = header.architecture
        self.causal = bool(self.get("attention.causal", default=True))
        self.width = self.get("embedding_length")

    def get(self, key: str, layer: int | None = None, default: int = 0) -> int:
        """A list has a value for each layer. Asked for no layer, it gives the largest."""
        value = self._header.own(key)
        if isinstance(value, list) and value:
            value = max(value) if layer is None else value[layer % len(value)]
        return value if isinstance(value, int) else default


def _layer(
    model: _Hyperparameters, index: int, tensors: dict[str, int], k: TensorType, v: TensorType
) -> Layer:
    # Each hybrid architecture has its own rule for which layers are which. Their tensors agree.
    attends = any(name.startswith("attn_output") for name in tensors)
    recurs = any(name.startswith(_RECURRENT) for name in tensors)
    return Layer(
        weights=sum(tensors.values()),
        experts=sum(size for name, size in tensors.items() if _EXPERTS.match(name)),
        per_cell=_cell_bytes(model, index, k, v) if attends and _has_own_kv(model, index) else 0,
        per_slot=_FLOAT * _state_values(model) if recurs else 0,
    )


def _has_own_kv(model: _Hyperparameters, layer: int) -> bool:
    """The last layers may read the keys of earlier ones, or serve only to draft tokens."""
    without = model.get("attention.shared_kv_layers") + model.get("nextn_predict_layers")
    count = _LAYERS_WITH_OWN_KV.get(model.architecture, model.get("block_count") - without)
    return model.causal and layer < count


def _cell_bytes(model: _Hyperparameters, layer: int, k: TensorType, v: TensorType) -> int:
    heads = model.get("attention.head_count", layer)
    kv_heads = model.get("attention.head_count_kv", layer, heads)
    windowed = model.get("attention.sliding_window_pattern", layer)

    def values(key: str) -> int:
        length = model.get(key, default=model.width // max(heads, 1))
        return kv_heads * (model.get(f"{key}_swa", default=length) if windowed else length)

    keys = k.size(values("attention.key_length"))
    if model.get("attention.key_length_mla"):
        return keys  # Latent attention reads its values out of the keys.
    return keys + v.size(values("attention.value_length"))


def _state_values(model: _Hyperparameters) -> int:
    if head_size := model.get("wkv.head_size"):
        return model.width * (model.get("token_shift_count", default=2) + head_size)
    if kernel := model.get("shortconv.l_cache"):
        return model.width * (kernel - 1)

    history = model.get("ssm.conv_kernel", default=4) - 1
    if head_size := model.get("kda.head_dim"):
        return model.get("attention.head_count") * head_size * (3 * history + head_size)
    # Mamba's layout, which the gated delta net shares.
    inner, state = model.get("ssm.inner_size"), model.get("ssm.state_size")
    return history * (inner + 2 * model.get("ssm.group_count") * state) + inner * state


def _widest_activations(model: _Hyperparameters) -> int:
    """For one token: the gate, the up projection and their product, beside the residual stream."""
    routed = model.get("expert_used_count") * model.get("expert_feed_forward_length")
    hidden = max(model.get("feed_forward_length"), routed, 2 * model.get("ssm.inner_size"))
    return 3 * hidden + 4 * model.width
