"""A request for text, and its reply as a stream of deltas."""

import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass

from corral.chat.conversation import Conversation
from corral.pool.worker import Replies
from corral.protocol import Delta, Ending, Text
from corral.sampling_options import SamplingOptions


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    model: str | None
    prompt: Conversation | list[Text]
    sampling: SamplingOptions
    n: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    echo: bool = False
    cache_prompt: bool = True
    cache_salt: str = ""

    def cache_scope(self) -> str:
        # A scope of its own still lets a request's choices share their prompt.
        return f"salt:{self.cache_salt}" if self.cache_prompt else uuid.uuid4().hex


@dataclass(frozen=True, slots=True)
class Usage:
    """Each prompt is counted once. Times are those of the slowest choice."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    prompt_ms: float
    generation_ms: float
    first_token_ms: float
    total_ms: float


class Generation:
    """A job that the worker has accepted."""

    def __init__(self, model: str, replies: Replies, prompts: int, n: int, tokens: int) -> None:
        self.model = model
        self.choices = prompts * n
        self._replies = replies
        self._n = n
        self._prompt_tokens = tokens
        self._endings: dict[int, Ending] = {}

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        """Each item is all that has arrived since the last, so a late reader catches up at once."""
        while not self.finished:
            deltas = [await self._replies.next(Delta)]
            while self._replies.ready:
                deltas.append(await self._replies.next(Delta))
            self._endings |= {delta.choice: delta.ending for delta in deltas if delta.ending}
            yield deltas
        self._replies.close()

    @property
    def finished(self) -> bool:
        return len(self._endings) == self.choices

    async def fold(self) -> list[Delta]:
        """The whole reply, as one delta for each choice."""
        parts: list[list[Delta]] = [[] for _ in range(self.choices)]
        async for deltas in self:
            for delta in deltas:
                parts[delta.choice].append(delta)
        return [
            Delta(
                job=self._replies.job,
                choice=choice,
                text="".join(delta.text for delta in deltas),
                tokens=[token for delta in deltas for token in delta.tokens],
                scored=[scored for delta in deltas for scored in delta.scored],
                ending=deltas[-1].ending,
            )
            for choice, deltas in enumerate(parts)
        ]

    def usage(self) -> Usage:
        """Known once every choice has ended."""
        endings = [self._endings[choice] for choice in range(self.choices)]
        by_prompt = [endings[at : at + self._n] for at in range(0, self.choices, self._n)]
        return Usage(
            prompt_tokens=self._prompt_tokens,
            # What one choice takes from its sibling was computed for this request.
            cached_tokens=sum(min(e.cached_tokens for e in siblings) for siblings in by_prompt),
            completion_tokens=sum(e.completion_tokens for e in endings),
            prompt_ms=max(e.prompt_ms for e in endings),
            generation_ms=max(e.generation_ms for e in endings),
            first_token_ms=max(e.queued_ms + e.prompt_ms for e in endings),
            total_ms=max(e.queued_ms + e.prompt_ms + e.generation_ms for e in endings),
        )
