"""`bench`: how fast this machine reads prompts and generates, by the number of sequences."""

import random
import sys
import time
import uuid
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

from rich.console import Console
from rich.progress import track

from corral.cli.output import print_json, print_table
from corral.cli.store import resolve
from corral.config.settings import Settings
from corral.errors import InvalidRequest
from corral.pool.model import ServedModel
from corral.pool.models import Pool
from corral.protocol import Accepted, Delta, Embed, Finish, Generate, Sampling, Vectors

_TOKEN_IDS = range(256)
"""Every vocabulary has these."""
_SAMPLING = Sampling(ignore_eos=True, speculative=False)
"""Drafts would measure how predictable the text is, and not the machine."""
_SPARE_TOKENS = 16


class Trial(NamedTuple):
    batch: int
    prompt_tokens: int
    output_tokens: int


class Speeds(NamedTuple):
    """In tokens a second, for all of the sequences together."""

    prompt: float
    generation: float | None


async def bench(
    name: str | None, trials: list[Trial], repeats: int, settings: Settings, as_json: bool
) -> None:
    name = name or next(iter(settings.models))
    pool = Pool(_sized_for(name, max(trials), settings))
    try:
        await pool.start()
        model = pool.named(name)
        measure = _generate if await model.can(["complete"]) else _embed
        await pool.choose(name, "complete" if measure is _generate else "embed")
        _check_length(model, trials[0], generates=measure is _generate)
        await measure(model, min(trials))  # The first call pays for paging the weights in.
        runs: dict[Trial, list[Speeds]] = {trial: [] for trial in trials}
        for trial in _with_progress(trials * repeats):
            runs[trial].append(await measure(model, trial))
    finally:
        await pool.stop()
    _report(model, {trial: _median(speeds) for trial, speeds in runs.items()}, as_json)


def _with_progress(trials: list[Trial]) -> Iterable[Trial]:
    hidden, console = not sys.stderr.isatty(), Console(stderr=True)
    return track(trials, "Measuring", transient=True, disable=hidden, console=console)


def _sized_for(name: str, largest: Trial, settings: Settings) -> Settings:
    own = resolve(name, settings)
    length = largest.prompt_tokens + largest.output_tokens + _SPARE_TOKENS
    sizes = {"ctx_size": length, "kv_size": length * largest.batch, "parallel": largest.batch}
    return settings.model_copy(update={"cache_disk": 0}).only(name, own.model_copy(update=sizes))


def _check_length(model: ServedModel, trial: Trial, *, generates: bool) -> None:
    length = trial.prompt_tokens + trial.output_tokens * generates
    if length > model.facts.ctx_size:
        raise InvalidRequest(
            f"{length} tokens do not fit in this model's context of {model.facts.ctx_size}. "
            "Lower --prompt-tokens or --output-tokens."
        )


def _prompts(trial: Trial) -> list[list[int]]:
    """No two begin alike, so that nothing is shared."""
    rest = trial.prompt_tokens - 1
    return [[first, *random.choices(_TOKEN_IDS, k=rest)] for first in range(trial.batch)]


async def _generate(model: ServedModel, trial: Trial) -> Speeds:
    """The prompts are read first. Generating then starts from the cache, all sequences at once."""
    prompts, scope = _prompts(trial), uuid.uuid4().hex

    async def run(most: int) -> list[Finish]:
        job = Generate([*prompts], _SAMPLING, max_tokens=most, cache_scope=scope)
        replies, endings = await model.submit(job), list[Finish]()
        await replies.next(Accepted)
        while len(endings) < trial.batch:
            if ending := (await replies.next(Delta)).finish:
                endings.append(ending)
        return endings

    began = time.perf_counter()
    await run(1)
    read = time.perf_counter() - began
    endings = await run(trial.output_tokens)
    # Each first token comes of reading the prompt, so it is in neither the count nor the time.
    steps, seconds = sum(e.completion_tokens - 1 for e in endings), _span(endings)
    return Speeds(trial.batch * trial.prompt_tokens / read, steps / seconds)


def _span(endings: list[Finish]) -> float:
    """The seconds from the first token of any sequence to the last token of all."""
    firsts = [each.queued_ms + each.prompt_ms for each in endings]
    lasts = [first + each.generation_ms for first, each in zip(firsts, endings, strict=True)]
    return (max(lasts) - min(firsts)) / 1e3


async def _embed(model: ServedModel, trial: Trial) -> Speeds:
    began = time.perf_counter()
    replies = await model.submit(Embed([*_prompts(trial)], truncate=True))
    accepted = await replies.next(Accepted)
    await replies.last(Vectors)
    return Speeds(accepted.prompt_tokens / (time.perf_counter() - began), None)


def _median(runs: list[Speeds]) -> Speeds:
    generating = [run.generation for run in runs if run.generation]
    return Speeds(median(run.prompt for run in runs), median(generating) if generating else None)


def _report(model: ServedModel, results: dict[Trial, Speeds], as_json: bool) -> None:
    facts = model.facts
    if as_json:
        rows = [
            trial._asdict() | {"prompt_per_second": prompt, "predicted_per_second": generation}
            for trial, (prompt, generation) in results.items()
        ]
        about = {"model": model.name, "weight_type": facts.weight_type, "devices": facts.devices}
        print_json(about | {"results": rows})
        return
    print(f"{model.name}, {facts.weight_type} on {'+'.join(facts.devices)}, in tokens a second")
    cells = (
        (
            trial.batch,
            f"{prompt:.0f}",
            *(f"{rate / n:.1f}" if rate else "-" for n in (1, trial.batch)),
        )
        for trial, (prompt, rate) in results.items()
    )
    print_table(cells, header=("BATCH", "PROMPT", "GENERATION", "EACH SEQUENCE"))
