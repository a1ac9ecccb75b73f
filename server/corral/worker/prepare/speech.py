"""Turning a `Speak` job into pieces that the engine can speak."""

from dataclasses import dataclass
from functools import partial

from corral.engine.speech.speaker import Reading, Speaker
from corral.errors import InvalidRequest
from corral.protocol import Accepted, Facts, Job, Speak
from corral.worker.prepare.tokenizer import Tokenizer
from corral.worker.served import Prepared


@dataclass
class ServedSpeaker:
    facts: Facts
    engine: Speaker

    @property
    def tokenizer(self) -> Tokenizer:
        raise InvalidRequest("A model that speaks has no tokens to show.", param="model")

    def prepare(self, job: Job) -> Prepared:
        assert isinstance(job, Speak)
        return Accepted(job.id, len(job.text)), partial(self.engine.add, Reading(job))
