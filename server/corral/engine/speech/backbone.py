"""GGUF speech models: a language model chooses each frame's token, and a vocoder sounds them."""

from collections.abc import Iterator

import numpy as np

from corral.backends.llama.audio import AudioGenerator
from corral.backends.llama.batch import Floats
from corral.backends.llama.vocab import Vocab
from corral.engine.generate.sampling import Bias, Sampler
from corral.protocol import Speak
from corral.text.markers import ESCAPE, Markers

_FEWEST_FRAMES = 2
"""Vocoders fail on fewer frames than this."""


class BackboneVoice:
    def __init__(
        self, generator: AudioGenerator, vocab: Vocab, markers: Markers, ctx_size: int
    ) -> None:
        self.rate = generator.rate
        self.names = generator.voices
        self._generator = generator
        self._vocab = vocab
        self._markers = markers
        self._most_frames = generator.most_frames or ctx_size

    def say(self, text: str, job: Speak) -> Iterator[Floats | None]:
        generator, vocab = self._generator, self._vocab
        bias = Bias(dict.fromkeys(vocab.suppressed, -np.inf))
        sampler = Sampler(vocab, job.sampling, bias, 0, longest=self._most_frames)
        # Some of mtmd's pipelines read markers in the text, so a space goes into each.
        plain = self._markers.escape(text.replace(ESCAPE, "")).replace(ESCAPE, " ")
        generator.begin(plain, job.voice, job.sampling.seed)
        for frame in range(self._most_frames):
            yield None
            logits = generator.logits()
            if frame < _FEWEST_FRAMES:
                logits[list(vocab.eog)] = -np.inf
            if not generator.advance(sampler.choose(logits)):
                break
        yield generator.samples().reshape(-1, generator.channels).mean(axis=1)
