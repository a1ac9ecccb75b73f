"""The recipe for Qwen3-Reranker: a generator that is asked whether a document is relevant."""

import re

import numpy as np
from gguf import GGUFWriter, PoolingType

from corral.errors import ModelError
from corral.store.importer.checkpoint import Checkpoint, Unsupported
from corral.store.importer.decoders import Qwen3
from corral.store.importer.tensors import Tensor, Weights
from corral.store.importer.tokenizer import read_tokenizer

_NAME = "qwen3-reranker"
_TITLE = re.compile(r"^# (.*)", re.MULTILINE)
_LABELS = ("yes", "no")
_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def is_qwen3_reranker(checkpoint: Checkpoint) -> bool:
    """Its config.json is a chat model's, so only its name or its model card tells them apart."""
    if _NAME in checkpoint.name.lower():
        return True
    if "README.md" not in checkpoint.files.names:
        return False
    title = _TITLE.search(checkpoint.path("README.md").read_text("utf-8", errors="replace"))
    return title is not None and title[1].lower().startswith(_NAME)


class Qwen3Reranker(Qwen3):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        tokenizer = read_tokenizer(checkpoint, self.tokenizer_class, self.vocab_size).compiled
        self._label_ids = [tokenizer.token_to_id(label) for label in _LABELS]
        if None in self._label_ids:
            raise ModelError("tokenizer.json lacks a token for 'yes' or for 'no'.")

    def _choose_pooling(self, checkpoint: Checkpoint) -> PoolingType:
        if not checkpoint.model_class.endswith("ForCausalLM"):
            raise Unsupported(f"a reranker that is a {checkpoint.model_class}")
        return PoolingType.RANK

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_classifier_output_labels(_LABELS)
        writer.add_chat_template([{"name": "rerank", "template": _TEMPLATE}])

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        head = "embed_tokens" if self.config.tie_word_embeddings else "lm_head"
        answers = weights[f"{head}.weight"].take_rows(np.array(self._label_ids))
        return super().tensors(weights) | {"cls.output.weight": answers}
