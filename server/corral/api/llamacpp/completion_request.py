"""The bodies of `/completion` and `/infill`."""

from typing import Annotated, Any, ClassVar, TypeAlias

import msgspec
from msgspec.structs import asdict
from pydantic import AliasChoices, Field, field_validator, model_validator

from corral.api.core import Body, Unsupported
from corral.api.core.parsing import measure
from corral.api.core.requests.generation import GenerationBody, TopLogprobs, stop_strings
from corral.api.core.requests.texts import MOST_TEXTS
from corral.config.sampling import INT32_MAX, TokenId
from corral.protocol.values import Infill
from corral.service import ModelDescription

_CHOICE_BYTES = 2**12
_RANDOM_SEED = 2**32 - 1
_UNTIL_CONTEXT_IS_FULL = -2

_SAMPLER_LETTERS = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
}
_SAMPLER_ALIASES = {
    "typical_p": "typ_p",
    "typical": "typ_p",
    "nucleus": "top_p",
    "temp": "temperature",
}
_SKIPPED_SAMPLERS = ("tfs_z", "adaptive_p", "infill")
"""The first two do nothing at the only settings allowed. llama.vim always asks for the third."""


class ContinuationBody(GenerationBody):
    unsupported = {
        **GenerationBody.unsupported,
        "image_data": ([],),
        "preserved_tokens": ([],),
        "reasoning_budget_tokens": (-1,),
        "return_progress": (False,),
        "timings_per_token": (False,),
    }
    inert = GenerationBody.inert | {
        "adaptive_decay",
        "backend_sampling",
        "dynatemp_exponent",
        "n_cache_reuse",
        "penalize_nl",
        "slot_id",
        "sse_ping_interval",
        "t_max_prompt_ms",
        "verbose",
    }

    max_tokens: int = Field(
        -1,
        ge=-1,
        le=INT32_MAX,
        validation_alias=AliasChoices("n_predict", "max_completion_tokens", "max_tokens"),
        description="-1 is no limit; 0 only fills the cache.",
    )
    n: int = Field(1, ge=1, le=128, validation_alias=AliasChoices("n_cmpl", "n"))
    n_probs: TopLogprobs = Field(0, validation_alias=AliasChoices("n_probs", "logprobs"))
    n_indent: int = Field(0, ge=0, description="Ends before a line that is indented less.")
    t_max_predict_ms: int = Field(
        0, ge=-1, le=INT32_MAX, description="Ends with the line on which this time runs out."
    )
    response_fields: list[str] = Field(
        [], max_length=256, description="Keeps only these, such as `timings/prompt_n`."
    )

    @model_validator(mode="before")
    @classmethod
    def _stop_at_the_context(cls, data: Any) -> Any:
        """An `n_predict` of -2 stops at a full context, even with a model whose context slides."""
        if isinstance(data, dict) and data.get("n_predict") == _UNTIL_CONTEXT_IS_FULL:
            return data | {"ctx_shift": False, "kv_window": 0}
        return data

    @field_validator("max_tokens", mode="before")
    @classmethod
    def _read_limit(cls, limit: object) -> object:
        return -1 if limit == _UNTIL_CONTEXT_IS_FULL else limit

    @field_validator("seed", mode="before")
    @classmethod
    def _read_seed(cls, seed: object) -> object:
        return -1 if seed == _RANDOM_SEED else seed

    @field_validator("temperature", mode="before")
    @classmethod
    def _read_temperature(cls, temperature: object) -> object:
        return max(temperature, 0) if isinstance(temperature, int | float) else temperature

    @field_validator("samplers", mode="before")
    @classmethod
    def _read_samplers(cls, samplers: object) -> object:
        if isinstance(samplers, str):
            return [_SAMPLER_LETTERS.get(letter, letter) for letter in samplers]
        if not isinstance(samplers, list):
            return samplers
        names = (str(name).replace("-", "_") for name in samplers)
        return [_SAMPLER_ALIASES.get(name, name) for name in names if name not in _SKIPPED_SAMPLERS]

    def size_of_settings(self) -> int:
        """The memory that the settings take in one job and in one choice's reply."""
        long: list[object] = [self.grammar, self.regex, self.choices, self.stop, self.logit_bias]
        long += [self.json_schema, self.response_format and self.response_format.model_dump()]
        return _CHOICE_BYTES + measure(msgspec.json.encode(long)).memory

    def settings(self, model: ModelDescription) -> dict[str, Any]:
        """What is in force for this request, under llama-server's names."""
        preset = model.settings
        own_limit = "max_tokens" in self.model_fields_set or preset.max_tokens is None
        return asdict(self.over(model.sampling)) | {
            "n_predict": self.max_tokens if own_limit else preset.max_tokens,
            "n_probs": self.n_probs,
            "stop": list(stop_strings(self.stop) or preset.stop),
            "stream": self.stream,
            "grammar": self.grammar,
        }


class PromptObject(Body):
    unsupported: ClassVar[Unsupported] = {"multimodal_data": ([],)}

    prompt_string: str


Pieces: TypeAlias = Annotated[list[TokenId | str], Field(min_length=1, fail_fast=True)]
_Prompt: TypeAlias = str | Pieces | PromptObject
_Prompts: TypeAlias = Annotated[
    list[_Prompt], Field(min_length=1, max_length=MOST_TEXTS, fail_fast=True)
]


class PromptBody(ContinuationBody):
    prompt: _Prompt | _Prompts = Field(
        description="A list with a token id in it is one prompt. Any other list is several."
    )

    def prompts(self) -> list[str | Pieces]:
        given: Any = self.prompt
        several = isinstance(given, list) and not any(isinstance(each, int) for each in given)
        prompts = given if several else [given]
        return [each.prompt_string if isinstance(each, PromptObject) else each for each in prompts]


class ExtraFile(Body):
    inert = frozenset({"time"})

    filename: str = "tmp"
    text: str


class InfillBody(ContinuationBody):
    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] = Field([], max_length=MOST_TEXTS)
    prompt: str = Field("", description="Follows `input_prefix`: the line so far.")

    def infill(self) -> Infill:
        files = [(extra.filename, extra.text) for extra in self.input_extra]
        return Infill(self.input_prefix + self.prompt, self.input_suffix, files)
