"""Token counts and timings, which several dialects report alike."""

from typing import Literal

from typing_extensions import TypedDict

from corral.service import Generation

StopType = Literal["eos", "word", "limit"]


class InputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


class Timings(TypedDict):
    load_ms: float
    queue_ms: float
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float
    draft_n: int
    draft_n_accepted: int
    time_to_first_token_ms: float
    total_time_ms: float


def timings(generation: Generation) -> Timings:
    usage, phases = generation.usage, generation.usage.phases
    computed = usage.prompt_tokens - usage.cached_tokens
    # A choice's first token comes from the last step of its prefill, and is timed with that.
    decoded = usage.completion_tokens - generation.choices
    return {
        "load_ms": phases.load_ms,
        "queue_ms": phases.queue_ms,
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": phases.prompt_ms,
        "prompt_per_token_ms": phases.prompt_ms / computed,
        "prompt_per_second": 1e3 * computed / phases.prompt_ms,
        "predicted_n": usage.completion_tokens,
        "predicted_ms": phases.generation_ms,
        "predicted_per_token_ms": phases.generation_ms / decoded if decoded > 0 else 0.0,
        "predicted_per_second": 1e3 * decoded / phases.generation_ms if decoded > 0 else 0.0,
        "draft_n": usage.drafted_tokens,
        "draft_n_accepted": usage.accepted_tokens,
        "time_to_first_token_ms": usage.first_token_ms,
        "total_time_ms": usage.total_ms,
    }
