"""The two kinds of model that transcribe a window: Whisper, and a chat model that hears."""

import io
import re
import wave
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Protocol, TypeAlias

from corral.chat.conversation import Conversation, Message, ReasoningRequest
from corral.config.sampling import SamplingOptions
from corral.errors import InvalidRequest
from corral.pool.model import ServedModel
from corral.protocol import SAMPLE_RATE, Candidate, Media, Segment, Transcribe, Transcript
from corral.service.context import RequestContext
from corral.service.dispatch import Dispatcher
from corral.service.generation import Generation
from corral.service.generation_request import GenerationRequest
from corral.service.transcription.languages import CODES, NAMES
from corral.service.transcription.sound_file import BYTES_A_SECOND
from corral.text.repetition import compression_ratio

_MOST_TOKENS_A_SECOND, _SPARE_TOKENS = 25, 32
"""No speech needs more, and a model that repeats itself must stop somewhere."""
_LANGUAGE_PREFIX = re.compile(r"\s*language ([\w ]+)<asr_text>")
"""Qwen3-ASR begins each reply with this."""


class Heard(NamedTuple):
    language: str | None
    segments: list[Segment]
    prompt_tokens: int


Pending: TypeAlias = Callable[[], Awaitable[Heard]]


class Listener(Protocol):
    async def submit(self, job: Transcribe) -> Pending:
        """Returns once the model has accepted the window."""


@dataclass
class WhisperListener:
    context: RequestContext
    model: ServedModel
    dispatcher: Dispatcher

    async def submit(self, job: Transcribe) -> Pending:
        replies, meter = await self.dispatcher.submit(self.context, self.model, job)

        async def result() -> Heard:
            transcript = await replies.last(Transcript)
            return Heard(transcript.language, transcript.segments, meter.prompt_tokens)

        return result


@dataclass
class ChatListener:
    """It tells no times, so each window is one segment."""

    context: RequestContext
    model: ServedModel
    generate: Callable[[GenerationRequest], Awaitable[Generation]]

    async def submit(self, job: Transcribe) -> Pending:
        seconds = len(job.samples) / BYTES_A_SECOND
        message = Message.of("user", [Media("audio", _wav(job.samples), "file"), _instruction(job)])
        request = GenerationRequest(
            model=self.model.name,
            prompt=Conversation([message], reasoning=ReasoningRequest(enabled=False)),
            sampling=SamplingOptions(temperature=job.temperature),
            room=_SPARE_TOKENS + int(_MOST_TOKENS_A_SECOND * seconds),
            logprobs=0,
            cache_scope=None,
        )
        try:
            generation = await self.generate(request)
        except InvalidRequest as error:
            error.param = "file" if error.param == "messages" else error.param
            raise
        language = job.languages[0] if len(job.languages) == 1 else None

        async def result() -> Heard:
            (reply,) = await generation.fold()
            if reply.finish in ("limit", "context"):
                self.context.warn("The model ran out of tokens, so the text may lack a part.")
            named = _LANGUAGE_PREFIX.match(reply.content)
            text = reply.content[named.end() if named else 0 :].strip()
            tokens = [Candidate(each.token, each.piece, each.logprob or 0) for each in reply.scored]
            segment = Segment(
                start=0,
                end=seconds,
                text=f" {text}",
                tokens=tokens,
                temperature=job.temperature,
                avg_logprob=fmean([each.logprob for each in tokens] or [0]),
                compression_ratio=compression_ratio(text),
                no_speech_prob=0,
            )
            spoken = CODES.get(named[1].lower()) if named else language
            return Heard(spoken, [segment] if text else [], generation.prompt_tokens)

        return result


def _instruction(job: Transcribe) -> str:
    task = "Translate this speech into English." if job.translate else "Transcribe this speech."
    lines = [f"{task} Reply with only its words."]
    if job.languages:
        lines.append(f"It is in {' or '.join(NAMES[code].title() for code in job.languages)}.")
    if job.prompt:
        lines.append(f"For spelling and style, this came before it: {job.prompt}")
    return " ".join(lines)


def _wav(samples: bytes) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        wav.writeframes(samples)
    return file.getvalue()
