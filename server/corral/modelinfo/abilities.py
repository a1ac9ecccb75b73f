"""What a model can do, read from its files. The front and a worker must agree on it."""

from pathlib import Path
from typing import Literal

from corral.modelinfo.header import Header
from corral.protocol import Ability, Pooling

_POOLINGS: dict[object, Pooling | Literal["rank"]] = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
"""By `pooling_type`."""
_CLASSIFIERS = {"cls.weight", "cls.output.weight"}
_SUFFIX_KEYS = {"tokenizer.ggml.fim_suf_token_id", "tokenizer.ggml.suffix_token_id"}
_SUFFIX_TOKENS = (
    *(
        "<|fim_suffix|>",
        "<fim-suffix>",
        "<fim_suffix>",
        "<\uff5cfim▁hole\uff5c>",
        "<SUF>",
        "▁<SUF>",
    ),
    *("<|code_suffix|>", "<|suffix|>", "<|plamo:fim_suffix|>"),
)
"""Those that llama.cpp looks for in a file that has neither key."""


def is_piper(path: Path) -> bool:
    return path.suffix == ".onnx"


def only_speaks(projector: Header | None, chat_template: str | None) -> bool:
    """One that has a chat template as well as a vocoder is served for chat."""
    vocoder = projector and projector.metadata.get("clip.has_gen_audio_encoder")
    return bool(vocoder) and not chat_template


def is_causal(header: Header) -> bool:
    return header.own("attention.causal") is not False


def pooling_of(header: Header, asked: Pooling | None) -> Pooling | Literal["rank"] | None:
    """How an encoder's tokens become one vector. None for a generator."""
    if not is_causal(header) and header.tensors.keys() & _CLASSIFIERS:
        return "rank"
    stated = header.own("pooling_type")
    return asked or (_POOLINGS.get(stated) if isinstance(stated, int) else None)


def marks_infill(header: Header) -> bool:
    return bool(header.metadata.keys() & _SUFFIX_KEYS) or any(map(header.has_token, _SUFFIX_TOKENS))


def generator_abilities(
    header: Header, projector: Header | None, template: str | None, *, infills: bool
) -> list[Ability]:
    senses = projector.metadata if projector else {}
    able: dict[Ability, object] = {
        "chat": template,
        "complete": True,
        "infill": infills,
        "see": senses.get("clip.has_vision_encoder"),
        "hear": senses.get("clip.has_audio_encoder"),
        "decide": template or header.metadata.get("tokenizer.chat_template.systemone"),
    }
    return [ability for ability in able if able[ability]]
