"""What the importer must be told about an architecture."""

from abc import ABC, abstractmethod
from typing import ClassVar

import msgspec
from gguf import GGUFWriter, PoolingType

from corral.store.importer.checkpoint import Checkpoint
from corral.store.importer.tensors import Tensor, Weights


class Shape(msgspec.Struct):
    """What every transformer's config.json gives."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_block_count(self.num_hidden_layers)
        writer.add_head_count(self.num_attention_heads)


class _Layout(ABC):
    """The metadata and the tensors of one GGUF file."""

    architecture: ClassVar[str]
    """llama.cpp's name for the architecture."""
    prefix: ClassVar[str]
    """What a model with a head puts before the names of the bare model's tensors."""

    @abstractmethod
    def describe(self, writer: GGUFWriter) -> None:
        """Adds the hyperparameters."""

    @abstractmethod
    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        """Every tensor of the GGUF, by its name there."""


class Projector(_Layout):
    """The `mmproj` file, which turns media into a model's input."""

    architecture = "clip"


class Recipe(_Layout):
    """How to import one architecture. The constructor refuses settings that it cannot honour."""

    tokenizer_class: ClassVar[str]
    """The class that transformers uses when tokenizer_config.json names none."""
    follows_custom_code: ClassVar[bool] = False
    """Whether the recipe matches the custom code (`auto_map`) that such checkpoints come with."""

    vocab_size: int
    pooling: PoolingType | None
    """How token vectors become one, or None for a model that generates text."""
    projector: Projector | None = None

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint) -> None: ...
