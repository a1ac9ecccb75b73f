"""Tokenizing only as much of a text as an encoder can read.

A tokenizer takes a few hundred times its text's memory, and a document may be a whole book.
"""

from collections.abc import Callable
from typing import NamedTuple

MOST_BYTES = 2**20
"""What lies beyond this in a text is never read, however few tokens came before it."""
_FEWEST_BYTES = 2**14
_BYTES_PER_TOKEN = 6
"""The first estimate of how much text to read, which is generous for prose."""
_MARGIN_TOKENS = 128
"""This many tokens before a cut may differ from the whole text's. WordPiece's reach is 100."""


class Excerpt(NamedTuple):
    tokens: list[int]
    cut: bool
    """Whether the text goes on after the tokens."""


def excerpt(text: str, most_tokens: int, encode: Callable[[str], list[int]]) -> Excerpt:
    """The text's first tokens, up to `most_tokens`."""
    data = text[:MOST_BYTES].encode()[:MOST_BYTES]
    size = max(_FEWEST_BYTES, _BYTES_PER_TOKEN * most_tokens)
    while True:
        start = data[:size].decode(errors="ignore")
        tokens = encode(start)
        if size >= len(data) or len(tokens) >= most_tokens + _MARGIN_TOKENS:
            cut = len(start) < len(text) or len(tokens) > most_tokens
            return Excerpt(tokens[:most_tokens], cut)
        size *= 2
