"""Tokenizing a long text piece by piece, to the same tokens as if it were whole.

A tokenizer takes hundreds of times its text's memory and cannot be interrupted. llama.cpp's also
takes time that grows with the square of the added tokens, and stack that grows with a word.
"""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice

PIECE = 2**14
"""The most characters that are tokenized at once, beside the context."""

_CONTEXT = 128
_PLACES = [re.compile(pattern) for pattern in (r"(?<=\S) (?=\S)", r"(?<=\w)\W", r"(?<=\s)\S")]
"""Where tokenizers usually begin a new word, the surest first."""
_TRIES_PER_KIND = 4
_NEAR = 2**10

_Encode = Callable[[str], list[int]]


def tokenize_in_pieces(text: str, encode: _Encode) -> Iterator[list[int]]:
    start = 0
    while True:
        end = len(text) if len(text) - start <= PIECE else _cut(text, start + PIECE, encode)
        yield _continuation(text, start, end, encode) if start else encode(text[:end])
        if (start := end) == len(text):
            return


def _continuation(text: str, start: int, end: int, encode: _Encode) -> list[int]:
    """The text before the piece goes in too, since SentencePiece adds a space where it starts."""
    before, tokens = encode(text[start - _CONTEXT : start]), encode(text[start - _CONTEXT : end])
    return tokens[len(before) :] if tokens[: len(before)] == before else encode(text[start:end])


def _cut(text: str, latest: int, encode: _Encode) -> int:
    """A place up to `latest` at which what follows does not change the tokens before it.

    Only a word of thousands of characters has to be cut within itself. Its tokens then spell it,
    but may not be those that the whole would get.
    """
    between_words = (
        found.start()
        for reach in (_NEAR, PIECE - 2 * _CONTEXT)
        for place in _PLACES
        for found in islice(place.finditer(text, latest - reach, latest), _TRIES_PER_KIND)
    )
    for cut in chain(between_words, range(latest, latest - _CONTEXT // 2, -1)):
        before = encode(text[cut - _CONTEXT : cut])
        if encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
            return cut
    return latest
