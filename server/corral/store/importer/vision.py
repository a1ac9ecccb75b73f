"""The recipe for SmolVLM and Idefics3: a Llama, and a SigLIP encoder that lets it see."""

import msgspec
from gguf import GGUFWriter, VisionProjectorType

from corral.store.importer.checkpoint import Checkpoint
from corral.store.importer.decoders import Llama
from corral.store.importer.recipe import Projector
from corral.store.importer.tensors import Tensor, Weights, in_each_layer

_OUTER_MODULES = {
    "vision_model.embeddings.patch_embedding": "v.patch_embd",
    "vision_model.embeddings.position_embedding": "v.position_embd",
    "vision_model.post_layernorm": "v.post_ln",
    "connector.modality_projection.proj": "mm.model.fc",
}
_LAYER_MODULES = {
    "layer_norm1": "ln1",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}


class _Config(msgspec.Struct):
    """The defaults are those of transformers, which leaves them out of the files that it saves."""

    hidden_size: int = 1152
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 32
    layer_norm_eps: float = 1e-6


class _Size(msgspec.Struct):
    longest_edge: int


class _Preprocessor(msgspec.Struct):
    image_mean: list[float]
    image_std: list[float]
    size: _Size
    do_image_splitting: bool = True


class _Siglip(Projector):
    prefix = "model."

    def __init__(self, checkpoint: Checkpoint, text_width: int) -> None:
        vision = checkpoint.section("vision_config")
        vision.require(hidden_act=("gelu_pytorch_tanh",), num_channels=(3,))
        self._config = vision.parse_config(_Config)
        self._preprocessor = checkpoint.read("preprocessor_config.json", _Preprocessor)
        self._scale_factor = checkpoint.config.get("scale_factor", 2)
        self._text_width = text_width

    def describe(self, writer: GGUFWriter) -> None:
        config, preprocessor = self._config, self._preprocessor
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type(VisionProjectorType.IDEFICS3)
        writer.add_vision_projection_dim(self._text_width)
        writer.add_vision_projector_scale_factor(self._scale_factor)
        writer.add_vision_image_size(config.image_size)
        writer.add_vision_patch_size(config.patch_size)
        writer.add_vision_embedding_length(config.hidden_size)
        writer.add_vision_feed_forward_length(config.intermediate_size)
        writer.add_vision_block_count(config.num_hidden_layers)
        writer.add_vision_head_count(config.num_attention_heads)
        writer.add_vision_attention_layernorm_eps(config.layer_norm_eps)
        writer.add_vision_use_gelu(True)
        writer.add_vision_image_mean(preprocessor.image_mean)
        writer.add_vision_image_std(preprocessor.image_std)
        writer.add_vision_preproc_image_size(
            preprocessor.size.longest_edge if preprocessor.do_image_splitting else config.image_size
        )

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        count = self._config.num_hidden_layers
        layers = in_each_layer(_LAYER_MODULES, count, "vision_model.encoder.layers", "v.blk")
        return weights.modules(_OUTER_MODULES | layers)


class Idefics3(Llama):
    prefix = "model.text_model."

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.require_class("ForConditionalGeneration")
        text = checkpoint.section("text_config")
        text.require(model_type=("llama",), use_resampler=(False,), qk_layer_norms=(False,))
        text.config.setdefault("num_attention_heads", 32)
        super().__init__(text)
        self.projector = _Siglip(checkpoint, self.config.hidden_size)
