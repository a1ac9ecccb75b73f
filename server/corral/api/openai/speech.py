"""`/v1/audio/speech`, and `/tts`, which is llama-server's name for it."""

import base64
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import AliasChoices, Field

from corral.api.core import Access, Body, JsonRoute, TheService, Unsupported
from corral.api.core.replies import EventStream, event
from corral.protocol.values import AudioFormat
from corral.service import Service

MOST_CHARACTERS = 32_768

_MEDIA_TYPES: dict[AudioFormat, str] = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}
_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {"content": {kind: {} for kind in (*_MEDIA_TYPES.values(), EventStream.media_type)}}
}

Name = Annotated[str, Field(max_length=256)]

router = APIRouter(route_class=JsonRoute, tags=["Speak"])


class CustomVoice(Body):
    id: Name


class _SpeechBody(Body):
    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("instructions", "lang", "speaker_ref_b64", "speaker_ref_text"), ("",)),
        **dict.fromkeys(("loudness", "cfg_scale", "flow_steps", "top_k", "top_p"), (0,)),
        **dict.fromkeys(("seed", "n_predict"), (-1,)),
        **dict.fromkeys(("temperature", "repeat_penalty"), ()),
        "raw_prompt": (False,),
    }
    inert = frozenset({"stream"})

    model: str | None = None
    input: str = Field(
        min_length=1, max_length=MOST_CHARACTERS, validation_alias=AliasChoices("input", "prompt")
    )
    voice: Name | CustomVoice | None = Field(None, description="One of those that /props lists.")
    speed: float = Field(1.0, ge=0.25, le=4)

    async def speak(self, service: Service, audio_format: AudioFormat) -> AsyncIterator[bytes]:
        voice = self.voice.id if isinstance(self.voice, CustomVoice) else self.voice
        return await service.speak(self.model, self.input, voice, self.speed, audio_format)


class SpeechBody(_SpeechBody):
    response_format: AudioFormat = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"


class TtsBody(_SpeechBody):
    response_format: Literal["wav", "pcm16"] = "wav"


@router.post("/v1/audio/speech", response_class=Response, responses=_REPLIES)
@Access.KEY
async def speech(body: SpeechBody, service: TheService) -> Response:
    """Audio at 24 kHz in mono, sent sentence by sentence."""
    if body.stream_format == "sse":
        return EventStream(_events(service, body))
    return _audio(
        await body.speak(service, body.response_format), _MEDIA_TYPES[body.response_format]
    )


@router.post("/tts", response_class=Response, responses=_REPLIES)
@Access.KEY
async def tts(body: TtsBody, service: TheService) -> Response:
    """Speech as from `/v1/audio/speech`, in llama-server's formats."""
    if body.response_format == "wav":
        return _audio(await body.speak(service, "wav"), _MEDIA_TYPES["wav"])
    media_type = "audio/pcm;rate=24000;encoding=signed-int;bits=16"
    return _audio(await body.speak(service, "pcm"), media_type)


def _audio(spoken: AsyncIterator[bytes], media_type: str) -> Response:
    """A failure on the way breaks the connection, so that cut audio never passes for whole."""
    return StreamingResponse(spoken, media_type=media_type, headers={"x-accel-buffering": "no"})


async def _events(service: Service, body: SpeechBody) -> AsyncIterator[bytes]:
    async for audio in await body.speak(service, body.response_format):
        yield event({"type": "speech.audio.delta", "audio": base64.b64encode(audio).decode()})
    characters = len(body.input)
    usage = {"input_tokens": characters, "output_tokens": 0, "total_tokens": characters}
    yield event({"type": "speech.audio.done", "usage": usage})
