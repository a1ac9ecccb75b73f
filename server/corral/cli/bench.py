"""`bench`: how fast this machine prefills and decodes, by the number of sequences."""

import random
import sys
import time
import uuid
from collections.abc import Iterable
from statistics import median
from typing import Annotated, NamedTuple

from rich.console import Console
from rich.progress import track
from typer import Option

from corral.cli.arguments import AsJson, Config, ModelOrFirst, settings_from
from corral.cli.output import note, print_json, print_table
from corral.cli.store import is_starter, resolve
from corral.config.settings import Settings
from corral.errors import InvalidRequest
from corral.pool.model import ServedModel
from corral.pool.pool import Pool
from corral.protocol import Accepted, Delta, Embed, Finish, Generate, Sampling, Vectors

_TOKEN_IDS = range(256)
"""The tokens that prompts are drawn from. Every vocabulary has at least these."""
_SAMPLING = Sampling(ignore_eos=True, speculative=False)
"""Drafts would measure how predictable the text is, and not the machine."""
_SPARE_TOKENS = 16


class Trial(NamedTuple):
    batch: int
    prompt_tokens: int
    output_tokens: int


class Speeds(NamedTuple):
    """Tokens a second, for all of the sequences together."""

    prompt: float
    generation: float | None


async def bench(
    model: ModelOrFirst = None,
    batch: Annotated[
        list[int] | None,
        Option(min=1, max=255, help="Sequences at once. Repeat it.", show_default="1, 4, 16"),
    ] = None,
    prompt_tokens: Annotated[int, Option(min=1, max=2**20, help="In each prompt.")] = 128,
    output_tokens: Annotated[int, Option(min=2, max=2**20, help="In each reply.")] = 32,
    repeats: Annotated[int, Option(min=1, max=1000, help="Runs to take the median of.")] = 3,
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    settings, sizes = settings_from(config), sorted(set(batch or (1, 4, 16)))
    trials = [Trial(size, prompt_tokens, output_tokens) for size in sizes]
    if is_starter(name := model or next(iter(settings.models)), settings):
        note(f"{name} is the starter model {settings.models[name].source}, whatever a server has.")
    await _bench(name, trials, repeats, settings, as_json)


async def _bench(
    name: str, trials: list[Trial], repeats: int, settings: Settings, as_json: bool
) -> None:
    pool = Pool(_sized_for(name, max(trials), settings))
    try:
        await pool.start()
        model = pool.named(name)
        generates = await model.can(["complete"])
        await pool.choose(name, "complete" if generates else "embed")
        _check_length(model, trials[0], generates=generates)
        measure = _generate if generates else _embed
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
    """Each prompt has its own first token, so that the prefix cache shares nothing."""
    rest = trial.prompt_tokens - 1
    return [[first, *random.choices(_TOKEN_IDS, k=rest)] for first in range(trial.batch)]


async def _generate(model: ServedModel, trial: Trial) -> Speeds:
    """Time the prefill alone. Then time decoding, which all sequences start from the cache."""
    prompts, scope = _prompts(trial), uuid.uuid4().hex

    async def run(max_tokens: int) -> list[Finish]:
        job = Generate([*prompts], _SAMPLING, max_tokens=max_tokens, cache_scope=scope)
        replies, finishes = await model.submit(job), list[Finish]()
        await replies.next(Accepted)
        while len(finishes) < trial.batch:
            if finish := (await replies.next(Delta)).finish:
                finishes.append(finish)
        return finishes

    began = time.perf_counter()
    await run(1)
    prefill_seconds = time.perf_counter() - began
    finishes = await run(trial.output_tokens)
    # Each first token is a result of the prefill, so it is in neither the count nor the time.
    steps, seconds = sum(e.completion_tokens - 1 for e in finishes), _span(finishes)
    return Speeds(trial.batch * trial.prompt_tokens / prefill_seconds, steps / seconds)


def _span(finishes: list[Finish]) -> float:
    """The seconds from the first token of any sequence to the last token of all."""
    firsts = [each.queued_ms + each.prompt_ms for each in finishes]
    lasts = [first + each.generation_ms for first, each in zip(firsts, finishes, strict=True)]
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
        (batch, f"{prompt:.0f}", *(f"{rate / n:.1f}" if rate else "-" for n in (1, batch)))
        for (batch, _, _), (prompt, rate) in results.items()
    )
    print_table(cells, header=("BATCH", "PROMPT", "GENERATION", "EACH SEQUENCE"))
