"""What a model is and can do, as far as its files tell without loading it."""

import math
from dataclasses import dataclass

from corral.errors import ModelError
from corral.modelinfo.abilities import ModelFile
from corral.modelinfo.embedding_prompts import EmbeddingPrompts, read_prompts
from corral.modelinfo.footprint import SMALLEST_KV
from corral.modelinfo.kinds import Kind, kind_of
from corral.protocol import Ability, Load

_MEMORY_PER_FILE_BYTE = 4
"""A runtime other than llama.cpp copies the weights, and has buffers that nothing predicts."""


@dataclass(frozen=True, kw_only=True)
class Summary:
    abilities: list[Ability]
    architecture: str
    weight_type: str
    size: int
    """The bytes of the weights."""
    least_memory: int
    """The bytes that the model needs with the smallest sizes that its settings allow."""
    parameters: int = 0
    trained_ctx_size: int = 0
    dimensions: int = 0
    chat_template: str | None = None
    prompts: EmbeddingPrompts | None = None

    @property
    def parameter_size(self) -> str:
        millions = self.parameters / 1e6
        return f"{millions:.2f}M" if millions < 1000 else f"{millions / 1000:.1f}B"


def summarize(spec: Load) -> Summary:
    file = ModelFile(spec)
    kind = kind_of(file)
    return _of_gguf(file, kind) if kind.gguf else _of_other_format(file, kind)


def _of_gguf(file: ModelFile, kind: Kind) -> Summary:
    spec, header, footprint = file.spec, file.header, file.footprint
    trained = header.number("context_length")
    cells = spec.kv_size or min(spec.ctx_size or SMALLEST_KV, trained)
    memory = footprint.total(cells, spec.parallel or 1) + sum(file.projector.tensors.values())
    # Whoever asks for mapped weights may mean them to be paged in as they are needed.
    paged = footprint.weights if spec.use_mmap and not spec.use_mlock else 0
    return Summary(
        abilities=kind.abilities(file),
        architecture=header.architecture,
        weight_type=header.weight_type,
        size=footprint.weights,
        least_memory=memory - paged,
        parameters=sum(map(math.prod, header.shapes.values())),
        trained_ctx_size=trained,
        dimensions=header.number("embedding_length"),
        chat_template=file.chat_template,
        prompts=read_prompts(header),
    )


def _of_other_format(file: ModelFile, kind: Kind) -> Summary:
    try:
        size = file.path.stat().st_size
    except OSError as error:
        raise ModelError(f"Cannot read {file.path}: {error.strerror}.") from error
    return Summary(
        abilities=kind.abilities(file),
        architecture=kind.name,
        weight_type=file.path.suffix.lstrip(".").upper(),
        size=size,
        least_memory=_MEMORY_PER_FILE_BYTE * size,
    )
