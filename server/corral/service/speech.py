"""A request for speech, and its audio as a stream."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from corral.errors import CorralError, InvalidRequest
from corral.pool.model import ServedModel
from corral.pool.replies import Replies
from corral.protocol import Audio, AudioFormat, Speak
from corral.service.context import VISIT
from corral.service.metrics import metrics_of
from corral.service.service import Service

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
_MOST_NAMED = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class SpeechRequest:
    model: str | None
    text: str
    voice: str | None
    speed: float
    format: AudioFormat


@dataclass(frozen=True, slots=True)
class Speech:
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
                VISIT.get().failed(error)
                raise


async def speak(service: Service, request: SpeechRequest) -> Speech:
    """Returns with the first audio, since raw audio has no way to word a later failure."""
    model = await service.pool.choose(request.model, "speak")
    voice = _voice(model, request.voice)
    job = Speak(request.text, voice, request.speed, request.format, model.sampling)
    replies, _ = await service.dispatcher.submit(model, job)
    first = await replies.next(Audio)
    metrics_of(model.name).output_began(VISIT.get())
    return Speech(first, replies)


def _voice(model: ServedModel, name: str | None) -> str:
    voices = model.facts.voices
    if name is None or (len(voices) == 1 and name in (*OPENAI_VOICES, model.name)):
        return voices[0]
    if name in voices:
        return name
    raise InvalidRequest(
        f"The model '{model.name}' has no voice '{name}'. It has "
        f"{', '.join(voices[:_MOST_NAMED])}{', and more' * (len(voices) > _MOST_NAMED)}; "
        "/props lists them.",
        param="voice",
    )
