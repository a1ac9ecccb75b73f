"""The routes, and the form that they share."""

from collections.abc import AsyncIterator
from contextlib import closing
from typing import Annotated, Any, ClassVar, Literal, Self

from fastapi import APIRouter, Depends, Request, Response
from pydantic import Field, model_validator

from corral.api.core import Access, Body, Json, TheService, Unsupported
from corral.api.core.replies import EventStream
from corral.api.openai.forms import least_file_size, read_form
from corral.api.openai.transcriptions import replies
from corral.errors import InvalidRequest
from corral.service import Service
from corral.service.transcription.languages import code_of
from corral.service.transcription.sound_file import SoundFile, check_size
from corral.service.transcription.transcription import TranscriptionRequest

router = APIRouter(prefix="/v1/audio", tags=["Transcribe"])


class _Form(Body):
    unsupported: ClassVar[Unsupported] = dict.fromkeys(
        ("known_speaker_names", "known_speaker_references"), ()
    )

    file: str = Field(json_schema_extra={"format": "binary"})
    model: str = ""
    language: str = ""
    languages: list[str] = []
    prompt: str = ""
    keywords: list[str] = []
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=1)
    timestamp_granularities: list[Literal["word", "segment"]] = []
    include: list[Literal["logprobs"]] = []
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, formats in (
            ("timestamp_granularities", ["verbose_json"]),
            ("include", ["json"]),
            ("stream", ["json", "text"]),
        ):
            if getattr(self, name) and self.response_format not in formats:
                message = f"{name} needs a response_format of {' or '.join(formats)}."
                raise InvalidRequest(message, param=name)
        if self.language and self.languages:
            raise InvalidRequest("Give language or languages, but not both.", param="languages")
        return self

    def request(self, sound: SoundFile, *, translate: bool) -> TranscriptionRequest:
        one = [] if self.language.lower() in ("", "auto") else [code_of(self.language, "language")]
        return TranscriptionRequest(
            model=self.model or None,
            sound=sound,
            languages=one or [code_of(each, "languages") for each in self.languages],
            translate=translate,
            prompt=" ".join(filter(None, (self.prompt, ", ".join(self.keywords)))),
            temperature=self.temperature,
            with_words="word" in self.timestamp_granularities,
        )


async def _sound_file(service: TheService) -> AsyncIterator[SoundFile]:
    """As a dependency, it stays open until a streamed reply has ended."""
    with closing(SoundFile(service.context.caller)) as sound:
        yield sound


_TheSound = Annotated[SoundFile, Depends(_sound_file)]
_CONTENT = {"multipart/form-data": {"schema": _Form.model_json_schema()}}
_DOCUMENTED: dict[str, Any] = {
    "response_model": replies.TranscriptReply,
    "openapi_extra": {"requestBody": {"required": True, "content": _CONTENT}},
    "responses": {200: {"content": {"text/plain": {}, EventStream.media_type: {}}}},
}


@router.post("/transcriptions", **_DOCUMENTED)
@Access.UPLOAD_AND_WAIT
async def transcriptions(request: Request, service: TheService, sound: _TheSound) -> Response:
    """The words in a file of sound."""
    return await _answer(request, service, sound, translate=False)


@router.post("/translations", **_DOCUMENTED)
@Access.UPLOAD_AND_WAIT
async def translations(request: Request, service: TheService, sound: _TheSound) -> Response:
    """The words in a file of sound, in English."""
    return await _answer(request, service, sound, translate=True)


async def _answer(
    request: Request, service: Service, sound: SoundFile, *, translate: bool
) -> Response:
    check_size(least_file_size(request))
    form = await read_form(request, _Form, sound.write, "-F file=@speech.mp3")
    wanted = form.request(sound, translate=translate)
    if form.stream:
        return EventStream(replies.events(service, wanted, with_logprobs=bool(form.include)))
    transcription = await service.transcribe(wanted)
    segments = [segment async for window in transcription for segment in window]
    match form.response_format:
        case "json":
            return Json(replies.brief(transcription, segments, with_logprobs=bool(form.include)))
        case "verbose_json":
            return Json(replies.verbose(transcription, segments))
    return Response(replies.PLAIN[form.response_format](segments), media_type="text/plain")
