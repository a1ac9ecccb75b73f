"""Recipes for causal models: the Llama family and Qwen."""

from typing import ClassVar

import numpy as np
from gguf import GGUFWriter, PoolingType

from corral.store.importer.checkpoint import Checkpoint
from corral.store.importer.pooling import read_pooling
from corral.store.importer.recipe import Recipe, Shape
from corral.store.importer.rope import Rope
from corral.store.importer.tensors import Tensor, Weights, in_each_layer

LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def interleave_halves(projection: Tensor, head_size: int) -> Tensor:
    """Reorder rows for RoPE: transformers pairs a head's halves, and llama.cpp adjacent rows."""
    rows = np.arange(projection.shape[0]).reshape(-1, 2, head_size // 2)
    return projection.take_rows(rows.swapaxes(1, 2).ravel())


class _Config(Shape):
    max_position_embeddings: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False


class _Decoder(Recipe):
    prefix = "model."
    rope_types: ClassVar[tuple[str, ...]] = ("default", "dynamic", "linear", "yarn")
    default_head_size: ClassVar[int | None] = None
    layer_modules: ClassVar[dict[str, str]] = LAYER_MODULES

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.require(
            hidden_act=("silu", "swish"),
            is_causal=(True,),
            use_bidirectional_attention=(False,),
            use_sliding_window=(False,),
            rope_interleaved=(False,),
        )
        self.config = config = checkpoint.parse_config(_Config)
        self.vocab_size = config.vocab_size
        self.pooling = self._choose_pooling(checkpoint)
        self.head_size = (
            config.head_dim
            or self.default_head_size
            or config.hidden_size // config.num_attention_heads
        )
        self.rope = Rope.read(checkpoint, self.rope_types)
        self.context_length = self.rope.context_length(config.max_position_embeddings)

    def _choose_pooling(self, checkpoint: Checkpoint) -> PoolingType | None:
        checkpoint.require_class("ForCausalLM", "Model")
        return read_pooling(checkpoint)

    def describe(self, writer: GGUFWriter) -> None:
        config = self.config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(self.context_length)
        config.describe(writer)
        writer.add_head_count_kv(config.num_key_value_heads or config.num_attention_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_size)
        self.rope.describe(writer)

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        modules = {"embed_tokens": "token_embd"}
        modules |= in_each_layer(self.layer_modules, self.config.num_hidden_layers, "layers")
        modules["norm"] = "output_norm"
        if self.pooling is None and not self.config.tie_word_embeddings:
            modules["lm_head"] = "output"
        return weights.modules(modules)


class Llama(_Decoder):
    architecture = "llama"
    tokenizer_class = "LlamaTokenizer"
    rope_types = (*_Decoder.rope_types, "llama3")

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        tensors = super().tensors(weights)
        for name, tensor in tensors.items():
            if ".attn_q." in name or ".attn_k." in name:
                tensors[name] = interleave_halves(tensor, self.head_size)
        if self.rope.rope_type == "llama3":
            tensors["rope_freqs.weight"] = Tensor.of(self.rope.llama3_divisors(self.head_size))
        return tensors


class Mistral(Llama):
    tokenizer_class = "TokenizersBackend"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        # llama.cpp's Llama has no sliding window, so it is exact only up to one window's length.
        if window := checkpoint.config.get("sliding_window", 4096):
            self.context_length = min(self.context_length, window)


class SmolLM3(Llama):
    """A Llama in which every fourth layer has no position encoding."""

    architecture = "smollm3"
    tokenizer_class = "TokenizersBackend"
    rope_types = _Decoder.rope_types

    def __init__(self, checkpoint: Checkpoint) -> None:
        # transformers' defaults for these settings differ from those of the other decoders.
        defaults = {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}
        super().__init__(checkpoint.with_config(defaults | checkpoint.config))
        # llama.cpp reads no key for the pattern of layers, and loads no bias for their outputs.
        layers = range(1, self.config.num_hidden_layers + 1)
        checkpoint.require(
            no_rope_layers=([int(layer % 4 != 0) for layer in layers],),
            no_rope_layer_interval=(4,),
            layer_types=(["full_attention"] * len(layers),),
            attention_bias=(False,),
            mlp_bias=(False,),
        )


class Qwen2(_Decoder):
    architecture = "qwen2"
    tokenizer_class = "Qwen2Tokenizer"


class Qwen3(Qwen2):
    architecture = "qwen3"
    default_head_size = 128
    layer_modules = Qwen2.layer_modules | {
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.require(attention_bias=(False,))
        super().__init__(checkpoint)
