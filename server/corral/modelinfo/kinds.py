"""The kinds of model that corral serves. A new kind is a new row of `KINDS`."""

from collections.abc import Callable
from typing import NamedTuple

from corral.modelinfo.model_file import ModelFile, is_piper
from corral.protocol import Ability


class Kind(NamedTuple):
    name: str
    matches: Callable[[ModelFile], object]
    ability: Ability
    loader: str
    """The `module:function` in `worker/load/` that serves it. Only a worker imports that."""
    llama: bool = True
    """Whether the loader is given llama.cpp's `LoadedModel`, and not just the `ModelFile`."""

    def abilities(self, file: ModelFile) -> list[Ability]:
        return file.generator_abilities() if self.ability == "complete" else [self.ability]


KINDS = (
    Kind("piper", lambda file: is_piper(file.path), "speak", "speech:serve_piper", llama=False),
    Kind("whisper", ModelFile.is_whisper, "transcribe", "whisper:serve", llama=False),
    Kind("voice", ModelFile.only_speaks, "speak", "speech:serve_backbone"),
    Kind("reranker", lambda file: file.pooling == "rank", "rerank", "encoder:serve"),
    Kind("embedder", lambda file: file.pooling or not file.header.causal, "embed", "encoder:serve"),
    Kind("generator", lambda file: True, "complete", "generator:serve"),
)


def kind_of(file: ModelFile) -> Kind:
    return next(kind for kind in KINDS if kind.matches(file))
