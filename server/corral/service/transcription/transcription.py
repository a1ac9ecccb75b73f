"""A file's transcript, as a stream of segments."""

import re
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from corral.errors import InvalidRequest
from corral.pool.model import ServedModel
from corral.protocol import Segment, Transcribe, Word
from corral.service.context import RequestContext
from corral.service.dispatch import Dispatcher
from corral.service.transcription.languages import NAMES
from corral.service.transcription.listeners import Listener, Pending
from corral.service.transcription.sound_file import BYTES_A_SECOND, SoundFile
from corral.service.transcription.windows import WINDOW_BYTES, Cut, next_cut

OPENAI_MODELS = re.compile(r"whisper-1|gpt-(4o-(mini-)?)?transcribe[-\d]*")
"""Many front ends send one of these names, and have no setting for another."""

_MOST_WINDOWS = 4
_COPIES = 3
"""A window is in memory as it was read, as it was cut, and on its way to the worker."""


@dataclass(kw_only=True)
class TranscriptionRequest:
    model: str | None
    sound: SoundFile
    languages: list[str]
    """The codes of the languages that the sound may be in. With none, it may be in any."""
    translate: bool
    prompt: str
    temperature: float
    with_words: bool

    def check(self, model: ServedModel) -> None:
        known = model.facts.languages
        if not known and self.with_words:
            message = f"The model '{model.name}' cannot time words. A Whisper model can."
            raise InvalidRequest(message, param="timestamp_granularities")
        if self.translate and len(known) == 1:
            message = f"The model '{model.name}' knows only English, so it cannot translate."
            raise InvalidRequest(message, param="model", code="model_not_supported")
        for code in self.languages:
            if known and code not in known:
                message = f"The model '{model.name}' does not know {NAMES[code].title()}."
                raise InvalidRequest(message, param="language", code="invalid_language")


@dataclass
class Transcription:
    context: RequestContext
    request: TranscriptionRequest
    listener: Listener
    model: ServedModel
    dispatcher: Dispatcher
    language: str | None = None
    """The language of the first speech, which is taken for that of the rest."""
    prompt_tokens: int = 0
    _pending: deque[tuple[float, Pending]] = field(default_factory=deque)
    """The windows that the model has, each with the second at which it starts."""

    async def __aiter__(self) -> AsyncIterator[list[Segment]]:
        """Each item is a window's segments, with times that count from the start of the file."""
        # It stays counted between its windows, so that `max_requests` cannot end it halfway.
        with self.dispatcher.counted(self.context, self.model):
            async for segments in self._transcribe():
                yield segments

    async def _transcribe(self) -> AsyncIterator[list[Segment]]:
        request, is_first = self.request, True
        # A file takes at most half of the model's slots, so a short one finds some free.
        most = min(max(self.model.facts.parallel // 2, 1), _MOST_WINDOWS)
        held = min(request.sound.size, most * WINDOW_BYTES)
        await self.context.memory.reserve("sound", _COPIES * held)
        self.language = request.languages[0] if len(request.languages) == 1 else None
        async for start, samples in self._windows():
            # Until the language is known, the windows go one by one.
            while len(self._pending) >= (most if self.language else 1):
                yield await self._receive()
            job = Transcribe(
                samples=samples,
                is_first=is_first,
                languages=[self.language] if self.language else request.languages,
                translate=request.translate,
                prompt=request.prompt,
                temperature=request.temperature,
                with_words=request.with_words,
            )
            self._pending.append((start, await self.listener.submit(job)))
            is_first = False
        while self._pending:
            yield await self._receive()

    async def _windows(self) -> AsyncIterator[tuple[float, bytes]]:
        sound, at = self.request.sound, 0

        def read() -> tuple[bytes, Cut]:
            samples = sound.read(at, WINDOW_BYTES)
            return samples, next_cut(samples, is_last=at + WINDOW_BYTES >= sound.size)

        while at < sound.size:
            samples, cut = await self.context.run_in_thread(read)
            if cut.speech:
                yield (at + cut.speech.start) / BYTES_A_SECOND, samples[cut.speech]
            at += cut.end

    async def _receive(self) -> list[Segment]:
        start, result = self._pending.popleft()
        language, segments, prompt_tokens = await result()
        self.prompt_tokens += prompt_tokens
        if segments:
            self.language = self.language or language
        for segment in segments:
            segment.seek = round(100 * start)
            timed: list[Segment | Word] = [segment, *segment.words]
            for each in timed:
                each.start, each.end = round(start + each.start, 3), round(start + each.end, 3)
        return segments
