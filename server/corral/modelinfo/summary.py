"""What a model is, can do and needs, as far as its files tell without loading it."""

import math
from pathlib import Path

from corral.errors import ModelError
from corral.modelinfo.footprint import SMALLEST_KV, USEFUL_CONTEXT
from corral.modelinfo.header import read_header
from corral.modelinfo.kinds import Kind, kind_of
from corral.modelinfo.model_file import ModelFile, read_prompts
from corral.modelinfo.whisper import read_config
from corral.protocol import Summary

_MEMORY_PER_FILE_BYTE = 4
"""A runtime other than llama.cpp copies the weights, and has buffers that nothing predicts."""
_WHISPER_BYTES_PER_WIDTH = 2**19
"""The buffers of Whisper's encoder grow with the width of its layers."""


def summarize(file: ModelFile) -> Summary:
    kind, spec = kind_of(file), file.spec
    if kind.name == "whisper":
        return _of_whisper(file, kind)
    summary = _of_gguf(file, kind) if kind.llama else _of_other_format(file, kind)
    needed = [*spec.adapters, None if spec.draft_is_optional else spec.draft_path]
    size = sum(read_header(Path(path)).size for path in needed if path)
    summary.least_memory += size
    summary.useful_memory += size
    return summary


def _of_gguf(file: ModelFile, kind: Kind) -> Summary:
    spec, header, footprint = file.spec, file.header, file.footprint
    trained = header.number("context_length")
    # Whoever asks for mapped weights may mean them to be paged in as they are needed.
    paged = footprint.weights if spec.use_mmap and not spec.use_mlock else 0
    # The server's sizes reach every model, but a worker applies these two only to a generator.
    generates = kind.ability == "complete"
    kv_size, parallel = (spec.kv_size, spec.parallel) if generates else (None, None)

    def memory(context: int) -> int:
        cells = kv_size or min(spec.ctx_size or context, file.stretched(trained))
        own = footprint.total(cells, parallel, swa_full=bool(spec.swa_full))
        return own + file.projector.size - paged

    return Summary(
        abilities=kind.abilities(file),
        architecture=header.architecture,
        weight_type=header.weight_type,
        size=footprint.weights,
        least_memory=memory(SMALLEST_KV),
        useful_memory=memory(USEFUL_CONTEXT),
        parameters=sum(map(math.prod, header.shapes.values())),
        trained_ctx_size=trained,
        dimensions=header.number("embedding_length"),
        chat_template=file.chat_template,
        prompts=read_prompts(header),
    )


def _of_whisper(file: ModelFile, kind: Kind) -> Summary:
    header, config = file.header, read_config(file.header)
    parameters = sum(map(math.prod, header.shapes.values()))
    weights = header.size if header.weight_type == "Q8_0" else 4 * parameters
    slots = config.slots(file.spec.parallel) * config.slot_bytes
    memory = 2 * weights + slots + _WHISPER_BYTES_PER_WIDTH * config.d_model
    return Summary(
        abilities=kind.abilities(file),
        architecture=header.architecture,
        weight_type=header.weight_type,
        size=header.size,
        least_memory=memory,
        useful_memory=memory,
        parameters=parameters,
        trained_ctx_size=config.max_target_positions,
        dimensions=config.d_model,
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
        useful_memory=_MEMORY_PER_FILE_BYTE * size,
    )
