"""Choosing a voice, and its audio as a stream."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from corral.errors import CorralError, InvalidRequest
from corral.pool.model import ServedModel
from corral.pool.replies import Replies
from corral.protocol import Audio
from corral.service.context import RequestContext

_OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
_MOST_NAMED = 20


@dataclass(frozen=True, slots=True)
class Speech:
    _context: RequestContext
    _first: Audio
    _replies: Replies

    async def __aiter__(self) -> AsyncIterator[bytes]:
        audio = self._first
        while True:
            if audio.data:
                yield audio.data
            if audio.last:
                return
            try:
                audio = await self._replies.next(Audio)
            except CorralError as error:
                self._context.failed(error)
                raise


def voice_named(model: ServedModel, name: str | None) -> str:
    voices = model.facts.voices
    if name is None or (len(voices) == 1 and name in (*_OPENAI_VOICES, model.name)):
        return voices[0]
    if name in voices:
        return name
    raise InvalidRequest(
        f"The model '{model.name}' has no voice '{name}'. It has "
        f"{', '.join(voices[:_MOST_NAMED])}{', and more' * (len(voices) > _MOST_NAMED)}; "
        "/props lists them.",
        param="voice",
    )
