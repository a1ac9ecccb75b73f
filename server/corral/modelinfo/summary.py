"""What a model is and can do, as far as its header tells without loading it."""

import math
from dataclasses import dataclass
from pathlib import Path

from corral.config.model import ModelSettings
from corral.errors import ModelError
from corral.modelinfo.abilities import (
    generator_abilities,
    is_causal,
    is_piper,
    marks_infill,
    only_speaks,
    pooling_of,
)
from corral.modelinfo.embedding_prompts import EmbeddingPrompts, read_prompts
from corral.modelinfo.footprint import SMALLEST_KV, Footprint, estimate
from corral.modelinfo.header import Header, read_header
from corral.protocol import Ability

_PIPER_MEMORY = 4
"""Times the file's size, for onnxruntime's copy of the weights and its buffers."""


@dataclass(frozen=True, kw_only=True)
class Summary:
    abilities: list[Ability]
    architecture: str
    weight_type: str
    parameters: int
    size: int
    """Of the weights, in bytes."""
    trained_ctx_size: int
    dimensions: int
    chat_template: str | None
    least_memory: int
    """The bytes that it needs, with the smallest sizes that its settings allow."""
    prompts: EmbeddingPrompts | None = None

    @property
    def parameter_size(self) -> str:
        millions = self.parameters / 1e6
        return f"{millions:.2f}M" if millions < 1000 else f"{millions / 1000:.1f}B"


def summarize(path: Path, projector: Path | None, settings: ModelSettings) -> Summary:
    if is_piper(path):
        return _of_piper(path)
    header, senses = read_header(path), read_header(projector) if projector else None
    footprint = estimate(header, settings.cache_type_k, settings.cache_type_v)
    template = (
        settings.chat_template or str(header.metadata.get("tokenizer.chat_template", "")) or None
    )
    trained = _number(header, "context_length")
    beside = sum(senses.tensors.values()) if senses else 0
    return Summary(
        abilities=_abilities(header, senses, template, settings),
        architecture=header.architecture,
        weight_type=header.weight_type,
        parameters=sum(map(math.prod, header.shapes.values())),
        size=footprint.weights,
        trained_ctx_size=trained,
        dimensions=_number(header, "embedding_length"),
        chat_template=template,
        least_memory=_least_memory(footprint, trained, settings) + beside,
        prompts=read_prompts(header),
    )


def _of_piper(path: Path) -> Summary:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    return Summary(
        abilities=["speak"],
        architecture="piper",
        weight_type="ONNX",
        parameters=0,
        size=size,
        trained_ctx_size=0,
        dimensions=0,
        chat_template=None,
        least_memory=_PIPER_MEMORY * size,
    )


def _number(header: Header, key: str) -> int:
    value = header.own(key)
    return value if isinstance(value, int) else 0


def _abilities(
    header: Header, projector: Header | None, template: str | None, settings: ModelSettings
) -> list[Ability]:
    if only_speaks(projector, template):
        return ["speak"]
    pooling = pooling_of(header, settings.pooling_type)
    if pooling or not is_causal(header):
        return ["rerank" if pooling == "rank" else "embed"]
    return generator_abilities(header, projector, template, infills=marks_infill(header))


def _least_memory(footprint: Footprint, trained: int, settings: ModelSettings) -> int:
    cells = settings.kv_size or min(settings.ctx_size or SMALLEST_KV, trained)
    # Whoever asks for mapped weights may mean them to be paged in as they are needed.
    paged = footprint.weights if settings.use_mmap and not settings.use_mlock else 0
    return footprint.total(cells, settings.parallel or 1) - paged
