"""What a model is and can do, as far as its header tells without loading it."""

import math
from dataclasses import dataclass
from pathlib import Path

from corral.abilities import generator_abilities, is_causal, marks_infill, pooling_of
from corral.errors import ModelError
from corral.footprint import Footprint, estimate
from corral.gguf_header import Header, read_header
from corral.model_settings import ModelSettings
from corral.protocol import Ability
from corral.voice_kinds import is_piper, only_speaks

_SMALLEST_KV = 512
_FILE_TYPES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    7: "Q8_0",
    8: "Q5_0",
    9: "Q5_1",
    10: "Q2_K",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    18: "Q6_K",
    19: "IQ2_XXS",
    20: "IQ2_XS",
    21: "Q2_K_S",
    22: "IQ3_XS",
    23: "IQ3_XXS",
    24: "IQ1_S",
    25: "IQ4_NL",
    26: "IQ3_S",
    27: "IQ3_M",
    28: "IQ2_S",
    29: "IQ2_M",
    30: "IQ4_XS",
    31: "IQ1_M",
    32: "BF16",
    36: "TQ1_0",
    37: "TQ2_0",
    38: "MXFP4_MOE",
    39: "NVFP4",
    40: "Q1_0",
    41: "Q2_0",
}
"""`general.file_type`."""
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

    @property
    def parameter_size(self) -> str:
        millions = self.parameters / 1e6
        return f"{millions:.2f}M" if millions < 1000 else f"{millions / 1000:.1f}B"


def summarize(path: Path, projector: Path | None, settings: ModelSettings) -> Summary:
    if is_piper(path):
        return _of_piper(path)
    header, senses = read_header(path), read_header(projector) if projector else None
    metadata, architecture = header.metadata, str(header.metadata.get("general.architecture"))
    footprint = estimate(header, settings.cache_type_k, settings.cache_type_v)
    template = settings.chat_template or str(metadata.get("tokenizer.chat_template", "")) or None
    trained = _number(header, f"{architecture}.context_length")
    beside = sum(senses.tensors.values()) if senses else 0
    return Summary(
        abilities=_abilities(header, senses, template, settings),
        architecture=architecture,
        weight_type=_FILE_TYPES.get(_number(header, "general.file_type", -1), "unknown"),
        parameters=sum(map(math.prod, header.shapes.values())),
        size=footprint.weights,
        trained_ctx_size=trained,
        dimensions=_number(header, f"{architecture}.embedding_length"),
        chat_template=template,
        least_memory=_least_memory(footprint, trained, settings) + beside,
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


def _number(header: Header, key: str, default: int = 0) -> int:
    value = header.metadata.get(key)
    return value if isinstance(value, int) else default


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
    cells = settings.kv_size or min(settings.ctx_size or _SMALLEST_KV, trained)
    # Whoever asks for mapped weights may mean them to be paged in as they are needed.
    paged = footprint.weights if settings.use_mmap and not settings.use_mlock else 0
    return footprint.total(cells, settings.parallel or 1) - paged
