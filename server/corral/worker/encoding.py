"""Turning `Embed` and `Rerank` jobs into inputs for the encoder, and its outputs into answers."""

from dataclasses import dataclass
from functools import partial

from corral.engine.encoder import Encoder, Encoding, Input, normalize
from corral.errors import InvalidRequest
from corral.llama.batch import Floats
from corral.protocol import Accepted, Embed, Facts, Generate, Rerank, Scores, Text, Vectors
from corral.worker.served import Prepared
from corral.worker.tokenizer import Tokenizer


@dataclass
class ServedEncoder:
    facts: Facts
    tokenizer: Tokenizer
    engine: Encoder

    def prepare(self, job: Generate | Embed | Rerank) -> Prepared:
        assert not isinstance(job, Generate)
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
        tokenizer, limit = self.tokenizer, self.facts.ctx_size
        opening, closing = tokenizer.opening, tokenizer.closing
        # BERT has one separator between the two, and RoBERTa has two.
        between = closing if tokenizer.vocab.word_pieces else closing * 2
        room = limit - len(opening + between + closing)
        query, inputs = tokenizer.encode(job.query, parse_special=False), []
        for index, text in enumerate(job.documents):
            document = tokenizer.encode(text, parse_special=False)[: job.max_document_tokens]
            if (excess := len(query) + len(document) - room) > 0 and not job.truncate:
                raise InvalidRequest(
                    f"The query and document {index} have {limit + excess} tokens but the model's "
                    f"maximum context length is {limit} tokens. Shorten them, or set truncate.",
                    param="documents",
                    code="context_length_exceeded",
                )
            # The document is cut first, and the query only down to half of the room.
            first = query[: max(room // 2, room - len(document))]
            second = document[: room - len(first)] + closing
            inputs.append(Input(opening + first + between + second, len(second)))
        return Encoding(job.id, "rerank", inputs, lambda rows: Scores(job.id, rows[:, 0].tolist()))
