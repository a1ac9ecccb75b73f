"""The sampling settings as requests and config files write them, and their limits."""

import math
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, Strict

from corral.protocol import SamplerName, Sampling

INT32_MAX = 2**31 - 1

TokenId = Annotated[int, Field(ge=0, le=INT32_MAX)]
_Probability = Annotated[float, Field(ge=0, le=1)]
_Window = Annotated[int, Field(ge=-1, le=INT32_MAX)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Amount = Annotated[float, Field(ge=-100, le=100)] | Literal[False]
_BiasPair = Annotated[tuple[TokenId | str, _Amount], Strict(False)]
_BiasKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Breaker = Annotated[str, Field(min_length=1, max_length=40)]


class SamplingOptions(BaseModel):
    """A setting that is left out keeps the model's default."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    temperature: float | None = Field(None, ge=0, le=2, description="0 is greedy.")
    top_k: _Window | None = Field(None, description="0 or -1 is off.")
    top_p: _Probability | None = None
    min_p: _Probability | None = None
    typical_p: _Probability | None = None
    top_n_sigma: float | None = Field(None, ge=-1, le=100, description="0 or less is off.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="-1 is random.")
    repeat_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: _Window | None = Field(
        None,
        description="How many generated tokens the penalties see; -1 is all. Left out, it is 64 "
        "for repeat_penalty and all for frequency_penalty and presence_penalty.",
    )
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    dry_multiplier: float | None = Field(None, ge=0, le=100)
    dry_base: float | None = Field(None, ge=1, le=100)
    dry_allowed_length: int | None = Field(None, ge=0, le=INT32_MAX)
    dry_penalty_last_n: _Window | None = None
    dry_sequence_breakers: list[_Breaker] | None = Field(None, max_length=64)
    xtc_probability: _Probability | None = None
    xtc_threshold: _Probability | None = None
    mirostat: Literal[0, 1, 2] | None = None
    mirostat_tau: float | None = Field(None, ge=0, le=100)
    mirostat_eta: _Probability | None = None
    logit_bias: dict[_BiasKey, _Amount] | list[_BiasPair] | None = Field(
        None,
        description="Token ids mapped to amounts, or [id or text, amount] pairs. false bans.",
    )
    ignore_eos: bool | None = None
    speculative: bool | None = Field(None, description="false turns drafts off.")
    samplers: list[SamplerName] | None = Field(
        None, max_length=32, description="The stages to run, in order."
    )

    def over(self, defaults: Sampling) -> Sampling:
        """`defaults`, changed by every setting that was given."""
        given: dict[str, Any] = {}
        for name in self.model_fields_set & SamplingOptions.model_fields.keys():
            if (value := getattr(self, name)) is not None:
                given[name] = tuple(value) if isinstance(value, list) else value
        if self.logit_bias is not None:
            bias = self.logit_bias
            pairs = [(int(key), bias[key]) for key in bias] if isinstance(bias, dict) else bias
            given["logit_bias"] = tuple((t, -math.inf if a is False else a) for t, a in pairs)
        return replace(defaults, **given)
