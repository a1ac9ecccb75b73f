"""A transcript in each of OpenAI's formats."""

import html
import math
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NotRequired

from msgspec.structs import asdict
from typing_extensions import TypedDict

from corral.api.core.replies import event, warnings_field
from corral.protocol.reports import Segment
from corral.service import Service
from corral.service.transcription.languages import NAMES
from corral.service.transcription.transcription import Transcription, TranscriptionRequest


class TranscriptReply(TypedDict):
    """`verbose_json` adds `task`, `language`, `duration`, `segments` and, if asked, `words`."""

    text: str
    languages: list[dict[str, str]]
    usage: dict[str, str | int]
    logprobs: NotRequired[list[dict[str, object]]]
    task: NotRequired[str]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[dict[str, object]]]
    words: NotRequired[list[dict[str, str | float]]]
    warnings: NotRequired[list[str]]


def brief(
    transcription: Transcription, segments: Sequence[Segment], *, with_logprobs: bool
) -> dict[str, object]:
    language, seconds = transcription.language, transcription.request.sound.seconds
    return {
        "text": _text(segments),
        "languages": [{"code": language}] if language and segments else [],
        **(_logprobs(segments) if with_logprobs else {}),
        "usage": {"type": "duration", "seconds": math.ceil(seconds)},
        **warnings_field(transcription.context),
    }


def verbose(transcription: Transcription, segments: Sequence[Segment]) -> dict[str, object]:
    request = transcription.request
    language = "en" if request.translate else transcription.language
    reply = brief(transcription, segments, with_logprobs=False) | {
        "task": "translate" if request.translate else "transcribe",
        "language": NAMES.get(language or "", "unknown"),
        "duration": request.sound.seconds,
        "segments": [_segment(number, segment) for number, segment in enumerate(segments)],
    }
    if request.with_words:
        reply["words"] = [word for segment in segments for word in segment.words]
    return reply


async def events(
    service: Service, request: TranscriptionRequest, *, with_logprobs: bool
) -> AsyncIterator[bytes]:
    transcription, segments = await service.transcribe(request), list[Segment]()
    async for window in transcription:
        for segment in window:
            text = segment.text.rstrip() if segments else segment.text.strip()
            more = _logprobs([segment]) if with_logprobs else {}
            yield event({"type": "transcript.text.delta", "delta": text, **more})
            segments.append(segment)
    read, written = transcription.prompt_tokens, sum(len(each.tokens) for each in segments)
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    whole = brief(transcription, segments, with_logprobs=with_logprobs)
    yield event({"type": "transcript.text.done", **whole, "usage": {"type": "tokens", **usage}})
    yield b"data: [DONE]\n\n"


def _text(segments: Sequence[Segment]) -> str:
    return "".join(segment.text.rstrip() for segment in segments).lstrip()


def _segment(number: int, segment: Segment) -> dict[str, object]:
    fields = asdict(segment) | {"id": number, "tokens": [each.token for each in segment.tokens]}
    del fields["words"]
    return fields


def _logprobs(segments: Sequence[Segment]) -> dict[str, object]:
    tokens = (token for segment in segments for token in segment.tokens)
    return {
        "logprobs": [
            {"token": t.piece.decode(errors="replace"), "bytes": [*t.piece], "logprob": t.logprob}
            for t in tokens
        ]
    }


def _srt(segments: Sequence[Segment]) -> str:
    cues = (f"{_times(each, ',')}\n{_line(each).replace('-->', '->')}" for each in segments)
    return "".join(f"{number}\n{cue}\n\n" for number, cue in enumerate(cues, 1))


def _vtt(segments: Sequence[Segment]) -> str:
    cues = (f"{_times(each, '.')}\n{html.escape(_line(each), quote=False)}" for each in segments)
    return "".join(f"{block}\n\n" for block in ("WEBVTT", *cues))


def _line(segment: Segment) -> str:
    """An empty line would end the cue."""
    return " ".join(segment.text.split())


def _times(segment: Segment, decimal_mark: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(time * 1000), 1000)
        hours, minutes = divmod(seconds // 60, 60)
        return f"{hours:02}:{minutes:02}:{seconds % 60:02}{decimal_mark}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"


PLAIN: dict[str, Callable[[Sequence[Segment]], str]] = {
    "text": lambda segments: f"{_text(segments)}\n",
    "srt": _srt,
    "vtt": _vtt,
}
