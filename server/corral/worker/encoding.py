"""Turning `Embed` and `Rerank` jobs into inputs for the encoder, and its outputs into answers."""

from dataclasses import dataclass
from functools import partial

from corral.engine.encoder import Encoder, Encoding, Input, normalize
from corral.errors import InvalidRequest
from corral.llama.batch import Floats
from corral.protocol import Accepted, Embed, Facts, Job, Rerank, Scores, Text, Vectors
from corral.worker.pairs import CrossEncoderPairs, TemplatePairs
from corral.worker.served import Prepared
from corral.worker.tokenizer import Tokenizer


@dataclass
class ServedEncoder:
    facts: Facts
    tokenizer: Tokenizer
    engine: Encoder
    pairs: CrossEncoderPairs | TemplatePairs | None

    def prepare(self, job: Job) -> Prepared:
        assert isinstance(job, Embed | Rerank)
        encoding = self._embedding(job) if isinstance(job, Embed) else self._reranking(job)
        return Accepted(job.id, encoding.tokens), partial(self.engine.add, encoding)

    def _embedding(self, job: Embed) -> Encoding:
        if (job.dimensions or 0) > self.facts.dimensions:
            raise InvalidRequest(
                f"dimensions is {job.dimensions}, but this model's vectors have "
                f"{self.facts.dimensions}.",
                param="dimensions",
            )

        def result(rows: Floats) -> Vectors:
            vectors = normalize(rows[:, : job.dimensions], job.normalize).astype("<f4")
            return Vectors(job.id, [vector.tobytes() for vector in vectors])

        inputs = [self._input(text, index, job.truncate) for index, text in enumerate(job.inputs)]
        return Encoding(job.id, "embedding", inputs, result)

    def _input(self, text: Text, index: int, truncate: bool) -> Input:
        tokenizer, limit = self.tokenizer, self.facts.ctx_size
        if isinstance(text, str):
            tokens = tokenizer.frame(tokenizer.encode(text, parse_special=False))
        else:
            tokens = tokenizer.frame(tokenizer.checked(text, "input"))
        if not tokens:
            raise InvalidRequest(f"Input {index} has no tokens.", param="input")
        if len(tokens) > limit and truncate:
            tokens = tokens[: limit - len(tokenizer.closing)] + tokenizer.closing
        elif len(tokens) > limit:
            raise InvalidRequest(
                f"Input {index} has {len(tokens)} tokens but the model's maximum context length "
                f"is {limit} tokens. Split it into shorter passages.",
                param="input",
                code="context_length_exceeded",
            )
        return Input(tokens)

    def _reranking(self, job: Rerank) -> Encoding:
        tokenizer, pairs, limit = self.tokenizer, self.pairs, self.facts.ctx_size
        assert pairs is not None
        query, inputs = tokenizer.encode(job.query, parse_special=False), []
        for index, text in enumerate(job.documents):
            document = tokenizer.encode(text, parse_special=False)[: job.max_document_tokens]
            pair, cut = pairs.pair(query, document, limit)
            if cut and not job.truncate:
                raise InvalidRequest(
                    f"The query and document {index} have {len(pair.tokens) + cut} tokens but the "
                    f"model's maximum context length is {limit}. Shorten them, or set truncate.",
                    param="documents",
                    code="context_length_exceeded",
                )
            inputs.append(pair)
        return Encoding(job.id, "rerank", inputs, lambda rows: Scores(job.id, pairs.logits(rows)))
