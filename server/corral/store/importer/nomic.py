"""The recipe for Nomic's text embedders: a BERT with rotary positions and a gated feed-forward."""

from gguf import GGUFWriter, PoolingType

from corral.store.importer.checkpoint import Checkpoint
from corral.store.importer.encoders import EncoderShape
from corral.store.importer.pooling import read_pooling
from corral.store.importer.recipe import Recipe
from corral.store.importer.rope import Rope
from corral.store.importer.tensors import Tensor, Weights, in_each_layer

_EMBEDDING_MODULES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "emb_ln": "token_embd_norm",
}
_LAYER_MODULES = {
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm1": "attn_output_norm",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
    "norm2": "layer_output_norm",
}
# transformers' name for each setting, and the name in Nomic's own code.
_SPELLINGS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "layer_norm_eps": "layer_norm_epsilon",
    "max_position_embeddings": "max_trained_positions",
    "rope_theta": "rotary_emb_base",
}
_DEFAULTS = {"max_position_embeddings": 2048, "rope_theta": 1000.0}


class NomicBert(Recipe):
    architecture = "nomic-bert"
    prefix = "nomic_bert."
    tokenizer_class = "BertTokenizer"
    follows_custom_code = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.require(
            activation_function=("swiglu",),
            hidden_act=("silu",),
            causal=(False,),
            prenorm=(False,),
            parallel_block=(False,),
            use_rms_norm=(False,),
            moe_every_n_layers=(0,),
            qkv_proj_bias=(False,),
            mlp_fc1_bias=(False,),
            mlp_fc2_bias=(False,),
            rotary_emb_fraction=(1,),
            rotary_emb_interleaved=(False,),
            rotary_emb_scale_base=(),
        )
        checkpoint.require_class("Model")

        given = checkpoint.config
        respelt = {name: given[old] for name, old in _SPELLINGS.items() if old in given}
        checkpoint = checkpoint.with_config(_DEFAULTS | respelt | given)
        self.config = checkpoint.parse_config(EncoderShape)
        self.rope = Rope.read(checkpoint, ("default", "dynamic"))
        self.vocab_size = self.config.vocab_size
        self.pooling = read_pooling(checkpoint) or PoolingType.MEAN

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_context_length(self.config.max_position_embeddings)
        self.config.describe(writer)
        self.rope.describe(writer)

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        layers = in_each_layer(_LAYER_MODULES, self.config.num_hidden_layers, "encoder.layers")
        return weights.modules(_EMBEDDING_MODULES | layers)
