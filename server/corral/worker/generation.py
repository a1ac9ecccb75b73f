"""Turning a `Generate` job into choices that the engine can run."""

import copy
import hashlib
import math
import uuid
from dataclasses import dataclass
from functools import partial

from corral.engine.choice import Choice, Steering
from corral.engine.generator import Generator
from corral.engine.lookup import Lookup
from corral.engine.reasoning import ReasoningWatch
from corral.engine.sampling import Bias, Sampler
from corral.errors import InvalidRequest
from corral.protocol import Accepted, Facts, Generate, Job, Sampling
from corral.worker.grammars import Grammars
from corral.worker.prompts import PromptReader
from corral.worker.reasoning import closing_tokens
from corral.worker.served import Prepared
from corral.worker.tokenizer import Tokenizer


@dataclass
class ServedGenerator:
    facts: Facts
    tokenizer: Tokenizer
    engine: Generator
    prompts: PromptReader
    grammars: Grammars

    def prepare(self, job: Job) -> Prepared:
        assert isinstance(job, Generate)
        vocab, ctx_size, rules = self.tokenizer.vocab, self.facts.ctx_size, job.reasoning
        prompts = [self.prompts.read(job, source) for source in job.prompts]
        bias, scope = self._bias(job.sampling), _scope(job)
        constraint = self.grammars.constraint(job.grammar) if job.grammar else None
        closing = (
            closing_tokens(self.tokenizer, rules) if rules and rules.budget is not None else []
        )
        prediction = self.tokenizer.encode(job.prediction, parse_special=False)
        drafts = job.sampling.speculative and (bool(prediction) or not job.sampling.repeatable)
        choices: list[Choice] = []
        for prompt in prompts:
            lookup = Lookup(prompt.tokens, prediction) if drafts else None
            for k in range(job.n):
                steering = Steering(
                    Sampler(vocab, job.sampling, bias, k, longest=ctx_size),
                    constraint.copy() if constraint else None,
                    ReasoningWatch(rules, closing) if rules else None,
                    copy.deepcopy(lookup),
                )
                sequence = prompt.sequence(job, scope, ctx_size)
                choices.append(Choice(job, len(choices), prompt, sequence, steering, vocab))
        accepted = Accepted(job.id, sum(len(prompt.tokens) for prompt in prompts))
        return accepted, partial(self.engine.add, choices)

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
            amounts |= dict.fromkeys(vocab.endings, -math.inf)
        if list(amounts.values()).count(-math.inf) == vocab.size:
            raise InvalidRequest("logit_bias bans every token.", param="logit_bias")
        return Bias(amounts)


def _scope(job: Generate) -> str:
    """Hashed, since it may reach the disk. A scope of its own still lets choices share a prompt."""
    asked = uuid.uuid4() if job.cache_scope is None else job.cache_scope
    return hashlib.sha256(ascii((asked, job.adapters)).encode()).hexdigest()
