"""Turning a `Transcribe` job into a window for the engine."""

from dataclasses import dataclass
from functools import partial

from corral.engine.transcribe.transcriber import Transcriber
from corral.engine.transcribe.vocabulary import Vocabulary
from corral.engine.transcribe.window import Window
from corral.errors import InvalidRequest
from corral.protocol import Accepted, Facts, Job, Transcribe
from corral.worker.prepare.tokenizer import Tokenizer
from corral.worker.served import Prepared


@dataclass
class ServedTranscriber:
    facts: Facts
    engine: Transcriber
    vocabulary: Vocabulary

    @property
    def tokenizer(self) -> Tokenizer:
        raise InvalidRequest("A model that only transcribes has no tokens to show.", param="model")

    def prepare(self, job: Job) -> Prepared:
        assert isinstance(job, Transcribe)
        window = Window(job, self.vocabulary)
        return Accepted(job.id, window.prompt_tokens), partial(self.engine.add, window)
