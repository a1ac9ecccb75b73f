"""A generation in llama-server's format."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from io import StringIO
from typing import Any, NotRequired

from typing_extensions import TypedDict

from corral.api.core.logprobs import Logprobs, token_logprobs
from corral.api.core.usage import StopType, Timings, timings
from corral.api.llamacpp.completion_request import ContinuationBody
from corral.api.llamacpp.line_limits import LineLimits
from corral.service import FinishCause, Generation, Update

_STOP_TYPES: dict[FinishCause | None, StopType] = {"eos": "eos", "word": "word"}


class Chunk(TypedDict):
    index: int
    content: str
    tokens: list[int]
    stop: bool
    id_slot: int
    tokens_predicted: int
    tokens_evaluated: int
    completion_probabilities: NotRequired[Logprobs]


class Continuation(Chunk):
    """A completion. `timings` and `tokens_cached` are left out if a line limit ended it."""

    model: str
    generation_settings: dict[str, Any]
    has_new_line: bool
    truncated: bool
    tokens_dropped: int
    stop_type: StopType
    stopping_word: str
    tokens_cached: NotRequired[int]
    timings: NotRequired[Timings]


@dataclass(slots=True)
class _Choice:
    index: int
    limits: LineLimits
    predicted: int = 0
    has_new_line: bool = False
    finish: FinishCause | None = None
    stop_word: str | None = None
    dropped_tokens: int = 0
    text: StringIO = field(default_factory=StringIO)
    tokens: list[int] = field(default_factory=list)
    probabilities: Logprobs = field(default_factory=list)
    """`text`, `tokens` and `probabilities` gather a reply that is not streamed."""


@dataclass
class PromptReply:
    """The choices for one prompt, which llama-server counts and times apart from other prompts."""

    generation: Generation
    body: ContinuationBody
    settings: dict[str, Any]
    first_index: int

    def __post_init__(self) -> None:
        limits = self.body.n_indent, self.body.t_max_predict_ms
        indexes = range(self.first_index, self.first_index + self.generation.choices)
        self._choices = [_Choice(index, LineLimits(*limits)) for index in indexes]

    async def stream(self) -> AsyncIterator[Sequence[Mapping[str, object]]]:
        async for chunks in self._chunks(aiter(self.generation)):
            yield chunks
        yield [self._last_chunk(choice, self._chunk(choice, "", [])) for choice in self._choices]

    async def whole(self) -> list[Mapping[str, object]]:
        async for chunks in self._chunks(self.generation.kept()):
            for chunk in chunks:
                choice = self._choices[chunk["index"] - self.first_index]
                choice.text.write(chunk["content"])
                choice.tokens += chunk["tokens"]
                choice.probabilities += chunk.get("completion_probabilities", ())
        return [self._last_chunk(choice, self._joined(choice)) for choice in self._choices]

    async def _chunks(self, arrivals: AsyncIterator[list[Update]]) -> AsyncIterator[list[Chunk]]:
        async for updates in arrivals:
            yield [
                self._advance(choice, update)
                for update in updates
                if not (choice := self._choices[update.choice]).finish
            ]
            # If line limits have ended every choice, the job is cancelled as the request ends.
            if not self.generation.finished and all(choice.finish for choice in self._choices):
                return

    def _advance(self, choice: _Choice, update: Update) -> Chunk:
        text = choice.limits.allowed(update.content)
        choice.predicted += len(update.tokens)
        choice.has_new_line |= "\n" in text
        choice.dropped_tokens = update.dropped_tokens
        if choice.limits.reached:
            choice.finish = "limit"
        else:
            choice.finish, choice.stop_word = update.finish, update.stop_word
        chunk = self._chunk(choice, text, update.tokens)
        if update.scored:
            chunk["completion_probabilities"] = token_logprobs(update.scored, with_ids=True)
        return chunk

    def _chunk(self, choice: _Choice, text: str, tokens: list[int]) -> Chunk:
        return {
            "index": choice.index,
            "content": text,
            "tokens": tokens,
            "stop": False,
            "id_slot": self.body.id_slot,
            "tokens_predicted": choice.predicted,
            "tokens_evaluated": self.generation.prompt_tokens,
        }

    def _joined(self, choice: _Choice) -> Chunk:
        tokens = choice.tokens if self.body.return_tokens else []
        joined = self._chunk(choice, choice.text.getvalue(), tokens)
        if self.body.n_probs:
            joined["completion_probabilities"] = choice.probabilities
        return joined

    def _last_chunk(self, choice: _Choice, chunk: Chunk) -> Mapping[str, object]:
        last: dict[str, object] = {
            **chunk,
            "stop": True,
            "model": self.generation.model,
            "generation_settings": self.settings,
            "has_new_line": choice.has_new_line,
            "truncated": choice.finish == "context" or choice.dropped_tokens > 0,
            "tokens_dropped": choice.dropped_tokens,
            "stop_type": _STOP_TYPES.get(choice.finish, "limit"),
            "stopping_word": choice.stop_word or "",
        }
        if self.generation.finished:
            last["tokens_cached"] = self.generation.usage.cached_tokens
            last["timings"] = timings(self.generation)
        paths = self.body.response_fields
        return _select(last, paths) if paths else last


def _select(reply: Mapping[str, object], paths: list[str]) -> dict[str, object]:
    """The values at paths such as `timings/prompt_n`, each under its whole path."""
    selected = {}
    for path in paths:
        value: object = reply
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            selected[path] = value
    return selected
