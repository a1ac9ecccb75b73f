"""Estimating how long a job takes to prepare, as the characters of a text that takes as long."""

from msgspec import Struct
from msgspec.structs import astuple

from corral.protocol import Generate, Job, ManageState, Media, Rerank, Transcribe
from corral.worker.intake import MEDIUM, SHORT

_PER_ITEM = 64
"""What each text, choice or bias costs, however short it is."""


def job_size(job: Job) -> int:
    """A job needs a case here only if it costs more than the texts and media that it holds."""
    match job:
        case Generate():
            return _generation_size(job)
        case Rerank():
            return _size(job.documents) + len(job.query) * len(job.documents)
        case Transcribe():
            return _size(job.prompt)  # Its sound is left to the engine.
        case ManageState():
            return MEDIUM + 1  # It waits for the engine and for the disk.
    return _size(job)


def _generation_size(job: Generate) -> int:
    size = _size([job.prompts, job.prediction, job.sampling.logit_bias])
    size += _PER_ITEM * job.n * len(job.prompts)
    if job.reasoning:
        size += len(job.reasoning.closing_words)
    # A grammar, and the breakers of a DRY sampler, can take seconds though their text is short.
    if grammar := job.grammar:
        size += SHORT + _size([grammar.lark, grammar.opening, *(p.text for p in grammar.parts)])
    return size + SHORT if job.sampling.dry_multiplier else size


def _size(value: object) -> int:
    match value:
        case str() | bytes() | [int(), *_] | []:
            return len(value) + _PER_ITEM
        case list() | tuple():
            return sum(map(_size, value))
        case Media():  # A small file can unpack to a very large picture.
            return len(value.data) + MEDIUM
        case Struct():
            return sum(map(_size, astuple(value)))
    return 0
