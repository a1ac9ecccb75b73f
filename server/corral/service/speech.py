"""Choosing a voice, and its audio as a stream."""

from collections.abc import AsyncIterator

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


async def audio_of(context: RequestContext, audio: Audio, replies: Replies) -> AsyncIterator[bytes]:
    """The bytes of `audio`, which is the job's first, and then those of the rest."""
    try:
        while True:
            if audio.data:
                yield audio.data
            if audio.last:
                return
            audio = await replies.next(Audio)
    except CorralError as error:
        context.failed(error)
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
