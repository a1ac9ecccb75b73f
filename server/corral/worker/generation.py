"""Turning a `Generate` job into choices that the engine can run."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import chain

from corral.engine.choice import Choice, Prompt, Steering
from corral.engine.constraint import Constraint
from corral.engine.generator import Generator
from corral.engine.reasoning import ReasoningWatch
from corral.engine.sampling import Bias, Sampler
from corral.engine.text import TextStream
from corral.errors import InvalidRequest
from corral.protocol import (
    Accepted,
    Embed,
    Facts,
    Generate,
    Infill,
    Rendered,
    Rerank,
    Sampling,
    Text,
)
from corral.worker.grammars import Grammars
from corral.worker.served import Prepared
from corral.worker.tokenizer import Tokenizer


@dataclass
class ServedGenerator:
    facts: Facts
    tokenizer: Tokenizer
    engine: Generator
    grammars: Grammars

    def prepare(self, job: Generate | Embed | Rerank) -> Prepared:
        assert isinstance(job, Generate)
        vocab, ctx_size = self.tokenizer.vocab, self.facts.ctx_size
        prompts = [self._prompt(job, source) for source in job.prompts]
        bias = self._bias(job.sampling)
        matcher = self.grammars.matcher(job.grammar) if job.grammar else None
        rules, closing = job.reasoning, []
        if rules and rules.budget is not None:
            # The client's words stay text, and must not end the reasoning before their end.
            closing = self.tokenizer.encode_exactly(
                rules.closing_words.replace(rules.close, "").encode()
            )
            closing += self.tokenizer.encode_reply(rules.close)
        choices: list[Choice] = []
        for prompt in prompts:
            for k in range(job.n):
                steering = Steering(
                    Sampler(vocab, job.sampling, bias, k, longest=ctx_size),
                    Constraint(matcher.deep_copy()) if matcher else None,
                    ReasoningWatch(rules, closing) if rules else None,
                )
                choices.append(Choice(job, len(choices), prompt, steering, vocab, ctx_size))
        accepted = Accepted(job.id, sum(len(prompt.tokens) for prompt in prompts))
        return accepted, partial(self.engine.add, choices)

    def _prompt(self, job: Generate, source: Rendered | Infill | Text) -> Prompt:
        tokenizer, ctx_size = self.tokenizer, self.facts.ctx_size
        param = "messages" if isinstance(source, Rendered) else "prompt"
        match source:
            case Rendered(text):
                tokens = tokenizer.open(tokenizer.encode_rendered(text))
            case Infill():
                tokens = tokenizer.open(self._infill(source))
            case str():
                tokens = tokenizer.open(tokenizer.encode(source, parse_special=True))
            case _:
                tokens = tokenizer.checked(source, param)
        if not tokens:  # The model writes from the start of a new document, as OpenAI's do.
            tokens = [t for t in (tokenizer.vocab.bos, tokenizer.vocab.eos) if t is not None][:1]
        if not tokens:
            raise InvalidRequest("The prompt is empty.", param=param)
        if len(tokens) >= ctx_size:
            raise InvalidRequest(
                # Agents shorten their history when they find Anthropic's or OpenAI's wording.
                f"The prompt is too long: {len(tokens)} tokens > {ctx_size - 1} maximum. This "
                f"model's maximum context length is {ctx_size} tokens, the reply included.",
                param=param,
                code="context_length_exceeded",
            )
        if not job.echo:
            return Prompt(tokens)
        return self._echoed(tokens, source, scored=job.logprobs is not None)

    def _infill(self, source: Infill) -> list[int]:
        vocab = self.tokenizer.vocab

        def marked(marker: int | None, text: str) -> list[int]:
            tokens = self.tokenizer.encode_exactly(text.encode())
            return tokens if marker is None else [marker, *tokens]

        files = [marked(vocab.fim_file, f"{name}\n{text}\n") for name, text in source.files]
        if files:
            # Models were trained on a project's name, then named files, the unfinished one last.
            files = [
                marked(vocab.fim_project, "project\n"),
                *files,
                marked(vocab.fim_file, "file\n"),
            ]
        return [
            *chain.from_iterable(files),
            *marked(vocab.fim_prefix, source.prefix),
            *marked(vocab.fim_suffix, source.suffix),
            *marked(vocab.fim_middle, ""),
        ]

    def _echoed(self, tokens: list[int], source: object, *, scored: bool) -> Prompt:
        stream, parts, starts = TextStream(), [], []
        for token in tokens:
            starts.append(stream.length)
            parts.append(stream.push(self.tokenizer.vocab.piece(token)))
        spelt = "".join(parts)
        text = source if isinstance(source, str) else spelt
        # Tokenizing may have put a start token or a space ahead of the client's text.
        added = len(spelt) - len(text) if spelt.endswith(text) else 0
        offsets = tuple(min(max(start - added, 0), len(text)) for start in starts)
        return Prompt(tokens, text, offsets if scored else ())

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
