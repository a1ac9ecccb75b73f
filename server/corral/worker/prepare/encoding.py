"""Turning `Embed` and `Rerank` jobs into inputs for the encoder, and its outputs into answers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from corral.backends.llama.batch import Floats
from corral.engine.encode.encoder import Encoder, normalize
from corral.engine.encode.queue import Encoding, Input
from corral.errors import InvalidRequest
from corral.protocol import Accepted, Embed, Facts, Job, Rerank, Scores, Text, Vectors
from corral.protocol.embedding_prompts import EmbeddingPrompts
from corral.worker.prepare.excerpts import MOST_BYTES, Excerpt, excerpt
from corral.worker.prepare.pairs import Pairs
from corral.worker.prepare.tokenizer import Tokenizer
from corral.worker.served import Prepared

MOST_TOKENS = 2**24
"""The limit for one job. It allows 2,048 inputs of 8,192 tokens, which take 64 MiB."""
_COUNTED_TOKENS = 2**14
"""How far past the context an input is counted, so that its refusal can give its length."""


@dataclass
class ServedEncoder:
    facts: Facts
    tokenizer: Tokenizer
    engine: Encoder
    pairs: Pairs | None

    def prepare(self, job: Job) -> Prepared:
        assert isinstance(job, Embed | Rerank)
        encoding = self._embedding(job) if isinstance(job, Embed) else self._reranking(job)
        return Accepted(job.id, encoding.tokens), partial(self.engine.add, encoding)

    def _embedding(self, job: Embed) -> Encoding:
        dimensions, norm, job_id = job.dimensions, job.normalize, job.id
        if (dimensions or 0) > self.facts.dimensions:
            raise InvalidRequest(
                f"dimensions is {dimensions}, but this model's vectors have "
                f"{self.facts.dimensions}.",
                param="dimensions",
            )
        truncated: list[int] = []
        inputs = _within_limit(self._texts(job, truncated), "input")

        # This must not refer to the job, which would keep its texts in memory while it waits.
        def result(rows: Floats) -> Vectors:
            vectors = normalize(rows[:, :dimensions], norm).astype("<f4", copy=False)
            return Vectors(job_id, [vector.tobytes() for vector in vectors], truncated)

        return Encoding(job_id, job.caller, "embedding", inputs, result)

    def _texts(self, job: Embed, truncated: list[int]) -> Iterator[Input]:
        limit, closing = self.facts.ctx_size, self.tokenizer.closing
        prompt = (self.facts.prompts or EmbeddingPrompts()).text(job.prompt_name)
        for index, text in enumerate(job.inputs):
            read = self._prompted(prompt, text, limit if job.truncate else limit + _COUNTED_TOKENS)
            tokens = self.tokenizer.frame(read.tokens)
            if not tokens:
                raise InvalidRequest(f"Input {index} has no tokens.", param="input")
            if read.cut or len(tokens) > limit:
                if not job.truncate:
                    raise _too_long(index, len(tokens), read.cut, limit)
                tokens = tokens[: min(limit, len(tokens)) - len(closing)] + closing
                truncated.append(index)
            yield Input(tokens)

    def _prompted(self, prompt: str, text: Text, most_tokens: int) -> Excerpt:
        tokenizer = self.tokenizer
        if isinstance(text, list):
            if prompt:
                raise InvalidRequest(
                    "A prompt cannot be put before token ids. Send text, or tokenize the prompt "
                    "with it and set prompt_name to false.",
                    param="input",
                )
            return Excerpt(tokenizer.checked(text, "input"), cut=False)
        if not prompt:
            return self._plain(text, most_tokens)
        # The model's own prompt may hold control tokens, while the client's text stays text.
        return excerpt(
            text,
            most_tokens,
            lambda start: tokenizer.encode_rendered(prompt + tokenizer.escape(start)),
        )

    def _plain(self, text: str, most_tokens: int) -> Excerpt:
        return excerpt(text, most_tokens, partial(self.tokenizer.encode, parse_special=False))

    def _reranking(self, job: Rerank) -> Encoding:
        pairs, job_id = self.pairs, job.id
        assert pairs is not None
        truncated: list[int] = []
        inputs = _within_limit(self._pairs(job, pairs, truncated), "documents")

        def result(rows: Floats) -> Scores:
            return Scores(job_id, pairs.logits(rows), truncated)

        return Encoding(job_id, job.caller, "rerank", inputs, result)

    def _pairs(self, job: Rerank, pairs: Pairs, truncated: list[int]) -> Iterator[Input]:
        limit = self.facts.ctx_size
        most_tokens = min(job.max_document_tokens or limit, limit)
        query = self._plain(job.query, limit)
        # Every pair begins with the query, which would otherwise be stored for each document.
        prefix = np.array(pairs.pair(query.tokens, [], limit).tokens, np.int32)
        for index, text in enumerate(job.documents):
            document = self._plain(text, most_tokens)
            pair = pairs.pair(query.tokens, document.tokens, limit)
            cut_unasked = document.cut and len(document.tokens) != job.max_document_tokens
            if (pair.cut or query.cut or cut_unasked) and not job.truncate:
                raise InvalidRequest(
                    f"The query and document {index} are together over the model's maximum "
                    f"context length of {limit} tokens. Shorten them, or set truncate.",
                    param="documents",
                    code="context_length_exceeded",
                )
            if pair.cut or query.cut or document.cut:
                truncated.append(index)
            yield Input(pair.tokens, pair.second_segment, prefix=prefix)


def _too_long(index: int, tokens: int, cut: bool, limit: int) -> InvalidRequest:
    count = f"over {tokens}" if cut else tokens
    excess = (
        f"has {count} tokens but the model's maximum context length is {limit} tokens"
        if tokens > limit
        else f"has over {MOST_BYTES} bytes, which is the limit for one text"
    )
    message = f"Input {index} {excess}. Split it into shorter passages."
    return InvalidRequest(message, param="input", code="context_length_exceeded")


def _within_limit(inputs: Iterable[Input], param: str) -> list[Input]:
    kept, tokens = [], 0
    for each in inputs:
        kept.append(each)
        if (tokens := tokens + len(each)) > MOST_TOKENS:
            raise InvalidRequest(
                f"{param}: the first {len(kept)} are already over the limit of {MOST_TOKENS:,} "
                "tokens in one request. Send them in several requests.",
                param=param,
                code="max_tokens_per_request",
            )
    return kept
