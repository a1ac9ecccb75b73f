"""The two ways in which rerankers read a query with a document, and give a score."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from corral.backends.llama.batch import Floats
from corral.worker.prepare.tokenizer import Tokenizer


class Pair(NamedTuple):
    tokens: list[int]
    cut: bool
    """Whether the query or the document lost tokens."""
    second_segment: int = 0
    """How many of the last tokens a cross-encoder reads as the document."""


def _cut(query: list[int], document: list[int], room: int) -> tuple[list[int], list[int]]:
    """The document is cut first, and the query only down to half of the room."""
    query = query[: max(room // 2, room - len(document))]
    return query, document[: room - len(query)]


@dataclass
class CrossEncoderPairs:
    tokenizer: Tokenizer

    def pair(self, query: list[int], document: list[int], limit: int) -> Pair:
        opening, closing = self.tokenizer.opening, self.tokenizer.closing
        # BERT has one separator between the two, and RoBERTa has two.
        between = closing if self.tokenizer.vocab.word_pieces else closing * 2
        first, second = _cut(query, document, limit - len(opening + between + closing))
        tokens = opening + first + between + second + closing
        return Pair(tokens, (first, second) != (query, document), len(second + closing))

    def logits(self, rows: Floats) -> list[float]:
        return list(rows[:, 0].tolist())


class TemplatePairs:
    """For a generator that is asked whether the document answers the query, and says yes or no."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._before, _, rest = template.partition("{query}")
        self._between, _, self._after = rest.partition("{document}")
        self._frame = len(self._tokens([], []))

    def pair(self, query: list[int], document: list[int], limit: int) -> Pair:
        room = limit - self._frame
        while True:  # Joined, the texts can take a token or two more than they do apart.
            first, second = _cut(query, document, max(room, 0))
            tokens = self._tokens(first, second)
            if len(tokens) <= limit or room <= 0:
                return Pair(tokens[-limit:], (first, second) != (query, document))
            room -= len(tokens) - limit

    def logits(self, rows: Floats) -> list[float]:
        # llama.cpp has taken the softmax already.
        yes, no = np.log(np.maximum(rows, np.finfo(np.float32).tiny)).T
        return list((yes - no).tolist())

    def _tokens(self, query: list[int], document: list[int]) -> list[int]:
        tokenizer = self._tokenizer
        first, second = (tokenizer.escape(tokenizer.vocab.detokenize(t)) for t in (query, document))
        text = self._before + first + self._between + second + self._after
        return tokenizer.open(tokenizer.encode_rendered(text))


Pairs: TypeAlias = CrossEncoderPairs | TemplatePairs
