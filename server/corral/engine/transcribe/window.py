"""One window's way from sound to segments, a token at a time."""

import math
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher

import numpy as np

from corral.backends.llama.batch import Floats
from corral.backends.whisper.network import Network, Prediction
from corral.engine.transcribe.alignment import token_starts, words_in
from corral.engine.transcribe.vocabulary import Vocabulary, log_sum_exp
from corral.protocol import (
    POSITION_SAMPLES,
    SAMPLE_RATE,
    Activity,
    Candidate,
    Segment,
    Transcribe,
    Word,
)
from corral.text.repetition import compression_ratio

_POSITIONS_A_SECOND = SAMPLE_RATE // POSITION_SAMPLES
_WARMER_BY = 0.2
_MOST_COMPRESSION, _LEAST_LOGPROB = 2.4, -1.0
"""Whisper's own thresholds for text that repeats itself, and for text that is a guess."""
_NO_SPEECH, _SURE_LOGPROB = 0.6, -0.7
"""Where the model thinks it this likely that nobody speaks, only text this sure is kept."""
_LEAST_LIKENESS = 0.8
"""Two attempts that share this much of their text say the same, but for a word or two."""


@dataclass
class Attempt:
    """The tokens that were written at one temperature."""

    temperature: float
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    queries: list[Floats] = field(default_factory=list)
    compression_ratio: float = 0.0

    @property
    def avg_logprob(self) -> float:
        return sum(self.logprobs) / len(self.logprobs)

    @property
    def repeats(self) -> bool:
        return self.compression_ratio > _MOST_COMPRESSION


class Window:
    def __init__(self, job: Transcribe, vocabulary: Vocabulary) -> None:
        self.job, self._vocabulary = job, vocabulary
        self._context = vocabulary.context(job.prompt)
        self._positions = math.ceil(len(job.samples) / 2 / POSITION_SAMPLES)
        self.prompt_tokens = len(self._context) + self._positions
        self.arrived = time.perf_counter()
        self.language = ""
        self.segments: list[Segment] = []
        self._heard = 0
        """How many positions of the sound the segments cover."""
        self._began = 0.0
        self._no_speech_prob = 0.0
        self._prompt: list[int] = []
        self._attempts = [Attempt(job.temperature)]
        self._random = np.random.default_rng(None if job.temperature else zlib.crc32(job.samples))

    @property
    def unheard(self) -> Floats:
        samples = np.frombuffer(self.job.samples, "<i2")[self._heard * POSITION_SAMPLES :]
        return samples.astype(np.float32) / np.float32(2**15)

    @property
    def is_done(self) -> bool:
        return self._heard >= self._positions

    @property
    def last_token(self) -> int:
        return self._attempts[-1].tokens[-1]

    @property
    def last_position(self) -> int:
        return len(self._prompt) + len(self._attempts[-1].tokens) - 1

    def begin(self, network: Network, slot: int) -> None:
        """Choose the language and the first token, once `unheard` has been encoded."""
        vocabulary, config = self._vocabulary, self._vocabulary.config
        self._began = self._began or time.perf_counter()
        logits = network.start(slot, [config.decoder_start_token_id]).logits
        self._no_speech_prob = math.exp(logits[config.no_speech_token_id] - log_sum_exp(logits))
        self.language = self.language or vocabulary.likeliest_language(logits, self.job.languages)
        instruction = vocabulary.instruction(self.language, translate=self.job.translate)
        self._prompt, self._attempts = self._context + instruction, []
        self._try_at(self.job.temperature, network, slot)

    def advance(self, prediction: Prediction, network: Network, slot: int) -> bool:
        """Returns whether the window still needs its slot."""
        self._write(prediction)
        attempt, vocabulary = self._attempts[-1], self._vocabulary
        is_full = self.last_position + 1 >= vocabulary.config.max_target_positions
        if self.last_token != vocabulary.end and not is_full:
            return True
        attempt.compression_ratio = compression_ratio(vocabulary.text(attempt.tokens))
        is_sure = attempt.avg_logprob > _SURE_LOGPROB and not attempt.repeats
        if self._no_speech_prob > _NO_SPEECH and not is_sure:
            self._heard = self._positions
            return False
        if confirmed := self._confirmed_repetition():
            attempt = confirmed
        elif attempt.avg_logprob < _LEAST_LOGPROB or attempt.repeats:
            if not self.job.temperature and attempt.temperature < 1:
                self._try_at(round(attempt.temperature + _WARMER_BY, 1), network, slot)
                return True
            attempt = max(self._attempts, key=lambda each: (not each.repeats, each.avg_logprob))
        self._keep(attempt, network, slot)
        return False

    def activity(self) -> Activity:
        return Activity(
            job=self.job.id,
            kind="transcription",
            state="generating" if self._began else "queued",
            prompt_tokens=self.prompt_tokens,
            completion_tokens=len(self._attempts[-1].tokens),
            generation_ms=(time.perf_counter() - self._began) * 1e3 if self._began else 0.0,
        )

    def _confirmed_repetition(self) -> Attempt | None:
        """The earlier attempt, if the last two show that the speaker says something many times.

        A model that is caught in a loop seldom ends its text, and at another temperature it
        loops elsewhere or not at all.
        """
        end = self._vocabulary.end
        ended = [each for each in self._attempts[-2:] if each.repeats and each.tokens[-1] == end]
        if len(ended) < 2:
            return None
        earlier, later = ([token for token in each.tokens if token < end] for each in ended)
        likeness = SequenceMatcher(None, earlier, later, autojunk=False).ratio()
        return ended[0] if likeness >= _LEAST_LIKENESS else None

    def _try_at(self, temperature: float, network: Network, slot: int) -> None:
        self._attempts.append(Attempt(temperature))
        self._write(network.start(slot, self._prompt))

    def _write(self, prediction: Prediction) -> None:
        attempt, logits = self._attempts[-1], prediction.logits
        self._vocabulary.restrict(logits, attempt.tokens)
        noise = self._random.gumbel(size=len(logits)) if attempt.temperature else 0
        token = int((logits + attempt.temperature * noise).argmax())
        attempt.tokens.append(token)
        attempt.logprobs.append(float(logits[token]) - log_sum_exp(logits))
        attempt.queries.append(prediction.queries)

    def _keep(self, attempt: Attempt, network: Network, slot: int) -> None:
        """Make segments of the attempt, and note how far into the sound they reach."""
        tokens, times = attempt.tokens, self._vocabulary.first_timestamp
        length = self._positions - self._heard
        marks = [at for at, token in enumerate(tokens) if token >= times]
        spans = list(zip(marks[::2], marks[1::2], strict=False))
        has_open_segment, has_ended = len(marks) % 2, tokens[-1] == self._vocabulary.end
        reached = length
        if has_open_segment or not has_ended:
            resumed = tokens[spans[-1][1]] - times if spans else 0
            if resumed >= _POSITIONS_A_SECOND:  # A shorter step could repeat hundreds of times.
                reached = resumed if length - resumed >= _POSITIONS_A_SECOND // 2 else length
        if has_open_segment and reached == length:
            spans.append((marks[-1], len(tokens) - has_ended))
        starts = []
        if self.job.with_words:
            scores = network.attention_scores(slot, np.stack(attempt.queries))
            starts = [*token_starts(scores[..., :length]), length]
        self.segments += self._segments(attempt, spans, starts)
        self._heard += reached

    def _segments(
        self, attempt: Attempt, spans: list[tuple[int, int]], starts: list[int]
    ) -> Iterator[Segment]:
        """Each span is the index of a segment's first timestamp, and of the end of its text."""
        vocabulary, times = self._vocabulary, self._vocabulary.first_timestamp
        language = "en" if self.job.translate else self.language
        for opening, closing in spans:
            first, stamp = opening + 1, attempt.tokens[min(closing, len(attempt.tokens) - 1)]
            tokens = attempt.tokens[first:closing]
            if not any(map(str.isalnum, text := vocabulary.text(tokens))):
                continue
            pieces = list(map(vocabulary.piece, tokens))
            words = [
                Word(word, self._seconds(starts[first + a]), self._seconds(starts[first + b]))
                for word, a, b in (words_in(pieces, language) if starts else ())
            ]
            yield Segment(
                start=self._seconds(attempt.tokens[opening] - times),
                end=self._seconds(stamp - times if stamp >= times else self._positions),
                text=text,
                tokens=list(map(Candidate, tokens, pieces, attempt.logprobs[first:closing])),
                words=words,
                temperature=attempt.temperature,
                avg_logprob=attempt.avg_logprob,
                compression_ratio=attempt.compression_ratio,
                no_speech_prob=self._no_speech_prob,
            )

    def _seconds(self, position: int) -> float:
        """The time in the window of a position in the part that is being heard."""
        sample = (self._heard + position) * POSITION_SAMPLES
        return min(sample, len(self.job.samples) // 2) / SAMPLE_RATE
