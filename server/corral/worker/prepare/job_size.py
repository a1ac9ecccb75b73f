"""Estimating how long a job takes to prepare, as the characters of a text that takes as long."""

from collections.abc import Iterable

from corral.protocol import (
    AnyJob,
    Detokenize,
    Embed,
    Generate,
    Infill,
    ManageState,
    Prompt,
    Rendered,
    Rerank,
    Speak,
    Tokenize,
)
from corral.worker.intake import MEDIUM, SHORT

_PER_ITEM = 64
"""What each text, choice or bias costs, however short it is."""


def job_size(job: AnyJob) -> int:
    match job:
        case Generate():
            return _generation_size(job)
        case Embed():
            return _size(job.inputs)
        case Rerank():
            return _size(job.documents) + len(job.query) * len(job.documents)
        case Speak() | Tokenize():
            return _size([job.text])
        case Detokenize():
            return len(job.tokens)
        case ManageState():
            return MEDIUM + 1  # It waits for the engine and for the disk.
    return 0


def _generation_size(job: Generate) -> int:
    sampling = job.sampling
    size = _size([*job.prompts, job.prediction]) + _PER_ITEM * job.n * len(job.prompts)
    size += _size(target if isinstance(target, str) else "" for target, _ in sampling.logit_bias)
    if job.reasoning:
        size += len(job.reasoning.closing_words)
    # A grammar, and the breakers of a DRY sampler, can take seconds though their text is short.
    if grammar := job.grammar:
        size += SHORT + _size([grammar.lark, grammar.opening, *(p.text for p in grammar.parts)])
    if sampling.dry_multiplier:
        size += SHORT
    return size


def _size(prompts: Iterable[Prompt]) -> int:
    size = 0
    for prompt in prompts:
        match prompt:
            case Rendered():  # A small file can unpack to a very large picture.
                size += len(prompt.text) + sum(MEDIUM + len(each.data) for each in prompt.media)
            case Infill():
                size += _size([prompt.prefix, prompt.suffix, *map("".join, prompt.files)])
            case _:
                size += len(prompt)
        size += _PER_ITEM
    return size
