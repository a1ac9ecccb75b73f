"""Recipes for BERT and XLM-RoBERTa, as embedders and as cross-encoders."""

from typing import ClassVar

import numpy as np
from gguf import GGUFWriter, PoolingType

from corral.store.importer.checkpoint import Checkpoint, Unsupported
from corral.store.importer.pooling import has_default_prompt, read_pooling
from corral.store.importer.recipe import Recipe, Shape
from corral.store.importer.tensors import Tensor, Weights, in_each_layer

_EMBEDDING_MODULES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
}
_LAYER_MODULES = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}


class EncoderShape(Shape):
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_layer_norm_eps(self.layer_norm_eps)
        writer.add_token_type_count(self.type_vocab_size)
        writer.add_causal_attention(False)


class _Config(EncoderShape):
    id2label: dict[str, str] | None = None
    num_labels: int = 2


class Bert(Recipe):
    architecture = "bert"
    prefix = "bert."
    tokenizer_class = "BertTokenizer"
    head_modules: ClassVar[dict[str, str]] = {"pooler.dense": "cls", "classifier": "cls.output"}

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.require(
            hidden_act=("gelu", "gelu_new", "gelu_pytorch_tanh"),
            position_embedding_type=("absolute",),
            is_decoder=(False,),
        )
        self.config = checkpoint.parse_config(_Config)
        self.vocab_size = self.config.vocab_size
        self.pooling = self._choose_pooling(checkpoint)
        self.first_position = 0

    def _choose_pooling(self, checkpoint: Checkpoint) -> PoolingType:
        named = read_pooling(checkpoint)
        if checkpoint.model_class.endswith("ForSequenceClassification") and named is None:
            labels = len(self.config.id2label or ()) or self.config.num_labels
            if labels != 1:
                raise Unsupported(f"a classifier with {labels} labels (a reranker has one)")
            if has_default_prompt(checkpoint):
                raise Unsupported("a cross-encoder with a default_prompt_name")
            return PoolingType.RANK
        if named is None:
            checkpoint.require_class("Model", "ForMaskedLM", "ForPreTraining")
        return named or PoolingType.MEAN

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_context_length(self.config.max_position_embeddings - self.first_position)
        self.config.describe(writer)

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        layers = in_each_layer(_LAYER_MODULES, self.config.num_hidden_layers, "encoder.layer")
        modules = _EMBEDDING_MODULES | layers
        if self.pooling == PoolingType.RANK:
            modules |= self.head_modules

        tensors = weights.modules(modules)
        positions = tensors["position_embd.weight"]
        used = np.arange(self.first_position, positions.shape[0])
        return tensors | {"position_embd.weight": positions.take_rows(used)}


class XlmRoberta(Bert):
    prefix = "roberta."
    tokenizer_class = "XLMRobertaTokenizer"
    head_modules: ClassVar[dict[str, str]] = {
        "classifier.dense": "cls",
        "classifier.out_proj": "cls.output",
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        # RoBERTa numbers its positions from just after the padding token's id.
        self.first_position = checkpoint.config.get("pad_token_id", 1) + 1
