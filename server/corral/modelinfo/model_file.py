"""A model's file. The front and a worker both read it through this, and so agree on it."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec

from corral.errors import ModelError
from corral.modelinfo import whisper
from corral.modelinfo.draft_heads import DrafterKind, kind_of_drafter
from corral.modelinfo.footprint import Footprint, estimate
from corral.modelinfo.header import Header, read_header
from corral.protocol import Ability, Load, PoolingName
from corral.protocol.embedding_prompts import EmbeddingPrompts

PROMPTS_KEY = "corral.embedding_prompts"
"""The GGUF key under which imported files store their prompts, as JSON. It must never change."""

_POOLING_TYPES: dict[int, PoolingName] = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
_CLASSIFIERS = {"cls.weight", "cls.output.weight"}
_SUFFIX_KEYS = {"tokenizer.ggml.fim_suf_token_id", "tokenizer.ggml.suffix_token_id"}
_SUFFIX_TOKENS = (
    "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|> <|plamo:fim_suffix|>"
)
"""The tokens that llama.cpp looks for in a file that has neither key."""


def is_piper(path: Path) -> bool:
    return path.suffix == ".onnx"


class ModelFile:
    """A model's file as its settings make it appear. Each header is read when first needed."""

    def __init__(self, spec: Load) -> None:
        self.spec = spec
        self.path = Path(spec.path)

    @cached_property
    def header(self) -> Header:
        header = read_header(self.path)
        for key, value in self.spec.override_kv.items():
            # llama.cpp would pass over a value of another type, with a line in its debug log.
            if (stored := type(header.metadata.get(key, value))) not in (type(value), list):
                raise ModelError(f"override_kv: {key} is of the type {stored.__name__}.")
        return replace(header, metadata=header.metadata | self.spec.override_kv)

    @cached_property
    def projector(self) -> Header:
        """The projector's header, which is empty for a model without one."""
        return read_header(Path(self.spec.projector)) if self.spec.projector else Header({}, {})

    @cached_property
    def drafter(self) -> Header:
        """The header of the file that drafts, which may be the model's own."""
        return read_header(Path(self.spec.draft_path)) if self.spec.draft_path else self.header

    @cached_property
    def drafter_kind(self) -> DrafterKind:
        return kind_of_drafter(self.header, self.drafter) if self.spec.draft_path else "head"

    @cached_property
    def footprint(self) -> Footprint:
        return estimate(self.header, self.spec.cache_type_k, self.spec.cache_type_v)

    @property
    def layers(self) -> int:
        """How many layers can go on a GPU, with the output layer."""
        return len(self.footprint.layers) + 1

    def stretched(self, trained: int) -> int:
        """The longest context that the settings for RoPE make of the trained one."""
        spec = self.spec
        scale = 1 if spec.rope_scaling == "none" else spec.rope_freq_scale or 1
        # The setting replaces the file's own factor, which the trained length already includes.
        factor = self.header.own("rope.scaling.factor")
        unscaled = trained / factor if isinstance(factor, float) and factor > 1 else trained
        original = spec.yarn_orig_ctx or self.header.number("rope.scaling.original_context_length")
        return max(trained, int((original or unscaled) / scale)) if scale < 1 else trained

    @property
    def chat_template(self) -> str | None:
        return self.spec.chat_template or self.header.chat_template()

    @property
    def pooling(self) -> PoolingName | None:
        """How an encoder's tokens become one vector. It is None for a generator."""
        if not self.header.causal and self.header.tensors.keys() & _CLASSIFIERS:
            return "rank"
        return self.spec.pooling_type or _POOLING_TYPES.get(self.header.number("pooling_type"))

    def is_whisper(self) -> bool:
        return self.header.architecture == whisper.ARCHITECTURE

    def only_speaks(self) -> bool:
        """A model that has a chat template as well as a vocoder is served for chat."""
        vocoder = self.projector.metadata.get("clip.has_gen_audio_encoder")
        return not self.chat_template and bool(vocoder)

    def generator_abilities(self, infills: bool | None = None) -> list[Ability]:
        """A worker passes `infills`, since it knows which tokens llama.cpp has really found."""
        header = self.header
        if infills is None:
            has_key = not _SUFFIX_KEYS.isdisjoint(header.metadata)
            infills = has_key or any(map(header.has_token, _SUFFIX_TOKENS.split()))
        hears = self.projector.metadata.get("clip.has_audio_encoder")
        able: dict[Ability, object] = {
            "chat": self.chat_template,
            "complete": True,
            "infill": infills,
            "see": self.projector.metadata.get("clip.has_vision_encoder"),
            "hear": hears,
            "decide": self.chat_template or header.chat_template("systemone"),
            "transcribe": hears and self.chat_template,
        }
        return [ability for ability in able if able[ability]]


def read_prompts(header: Header) -> EmbeddingPrompts | None:
    """Returns None if the file does not say whether its model has prompts."""
    if PROMPTS_KEY not in header.metadata:
        return None
    try:
        return msgspec.json.decode(str(header.metadata[PROMPTS_KEY]), type=EmbeddingPrompts)
    except msgspec.DecodeError as error:
        raise ModelError(f"The file's {PROMPTS_KEY} is not valid: {error}.") from error
