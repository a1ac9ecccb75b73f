"""Turning a `Generate` job into choices that the engine can run."""

import copy
import hashlib
import math
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from msgspec.structs import replace

from corral.backends.llama.chain import DrySettings, DryStage
from corral.engine.drafts.lookup import Lookup
from corral.engine.generate.choice import Choice
from corral.engine.generate.generator import Generator
from corral.engine.generate.guesser import Guesser, History
from corral.engine.generate.job import GenerationJob
from corral.engine.generate.prompt import Prompt
from corral.engine.generate.reasoning import ReasoningWatch
from corral.engine.generate.sampling import Bias, Sampler
from corral.errors import InvalidRequest
from corral.fair_cache import FairCache
from corral.protocol import Accepted, Facts, Generate, Job, ReasoningRules, Sampling
from corral.worker.prepare.grammars import Grammars
from corral.worker.prepare.prompts import PromptReader
from corral.worker.prepare.tokenizer import Tokenizer
from corral.worker.served import Prepared

_KEPT_DRY_STAGES = 32
_KEPT_HISTORIES = 8


@dataclass
class ServedGenerator:
    facts: Facts
    tokenizer: Tokenizer
    engine: Generator
    prompts: PromptReader
    grammars: Grammars
    has_adapters: bool

    def __post_init__(self) -> None:
        # Each scope has its own, since a quick start would reveal another caller's settings.
        self._dry_stages = FairCache[tuple[str, DrySettings], DryStage](_KEPT_DRY_STAGES)
        # Histories are by scope, since a quick reply would reveal what another caller was told.
        self._histories = FairCache[str, History](_KEPT_HISTORIES)

    def prepare(self, job: Job) -> Prepared:
        assert isinstance(job, Generate)
        prompts = self.prompts.read_all(job)
        accepted = Accepted(job.id, sum(len(prompt.tokens) for prompt in prompts))
        return accepted, partial(self.engine.add, self.engine_job(job, prompts, _scope(job)))

    def engine_job(self, job: Generate, prompts: list[Prompt], scope: str) -> GenerationJob:
        """The choices that can run at once are made here, and the engine makes the rest."""
        vocab, ctx_size, rules = self.tokenizer.vocab, self.facts.ctx_size, job.reasoning
        bias, dry = self._bias(job.sampling), self._dry_stage(job)
        constraint = self.grammars.constraint(job.grammar, job) if job.grammar else None
        closing = self._closing_tokens(rules)
        # Each choice searches the prediction, and no reply could follow more of it than this.
        prediction = self.tokenizer.encode(job.prediction, parse_special=False)[:ctx_size]
        # Drafts change the sizes of calls, whose rounding may make a seed draw other tokens.
        could_differ = job.sampling.repeatable and not self.facts.batch_invariant
        drafts = job.sampling.speculative and (bool(prediction) or not could_differ)
        history = self._history(job) if drafts else History()
        job = replace(job, prompts=[], prediction="")  # This frees the texts while the job runs.

        def choices() -> Iterator[Choice]:
            for at, prompt in enumerate(prompts):
                lookup = Lookup(prompt.tokens, prediction, history.replies) if drafts else None
                for k in range(job.n):
                    sequence = prompt.sequence(job, scope, ctx_size)
                    sampler = Sampler(vocab, job.sampling, bias, k, ctx_size, dry)
                    own = constraint.copy() if constraint else None
                    watch = ReasoningWatch(rules, closing) if rules else None
                    guesser = None
                    if lookup:
                        seen = copy.deepcopy(lookup)
                        guesser = Guesser(sequence, seen, history, sampler, own, vocab.eog)
                    index = at * job.n + k
                    yield Choice(job, index, prompt, sequence, vocab, sampler, own, watch, guesser)

        later = choices()
        first = list(islice(later, self.facts.parallel))
        held = deque(prompt for prompt in prompts for _ in range(job.n))
        return GenerationJob(job, scope, held, chain(first, later))

    def _history(self, job: Generate) -> History:
        if job.cache_scope is None:
            return History()
        return self._histories.get_or_make(job.cache_scope, History, job.caller)

    def _closing_tokens(self, rules: ReasoningRules | None) -> list[int]:
        """The tokens that end reasoning once its budget is spent. The client's words stay text."""
        if not rules or rules.budget is None:
            return []
        words = self.tokenizer.encode_exactly(rules.closing_words.encode())
        return words + self.tokenizer.encode_reply(rules.closing)

    def _dry_stage(self, job: Generate) -> DryStage | None:
        if not job.sampling.dry_multiplier:
            return None
        settings = DrySettings.of(job.sampling, self.facts.ctx_size)
        make = partial(DryStage, self.tokenizer.vocab, settings)
        if job.cache_scope is None:
            return make()
        return self._dry_stages.get_or_make((job.cache_scope, settings), make, job.caller)

    def _bias(self, sampling: Sampling) -> Bias:
        vocab = self.tokenizer.vocab
        amounts: dict[int, float] = {}
        for target, amount in sampling.logit_bias:
            if isinstance(target, str):
                tokens = self.tokenizer.encode(target, parse_special=True)
            else:
                tokens = self.tokenizer.checked([target], "logit_bias")
            amounts |= {token: amounts.get(token, 0) + amount for token in tokens}
        amounts |= dict.fromkeys(vocab.suppressed, -math.inf)
        if sampling.ignore_eos:
            amounts |= dict.fromkeys(vocab.eog, -math.inf)
        if list(amounts.values()).count(-math.inf) == vocab.size:
            raise InvalidRequest("logit_bias bans every token.", param="logit_bias")
        return Bias(amounts)


def _scope(job: Generate) -> str:
    """It is hashed, since it may reach the disk. A random scope lets choices share a prompt."""
    asked = uuid.uuid4() if job.cache_scope is None else job.cache_scope
    return hashlib.sha256(ascii((asked, job.adapters)).encode()).hexdigest()
