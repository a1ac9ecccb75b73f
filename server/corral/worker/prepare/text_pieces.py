"""Tokenizing a long text piece by piece, to the same tokens as if it were whole.

A tokenizer takes hundreds of times its text's memory and cannot be interrupted. llama.cpp's also
takes time that grows with the square of the added tokens, and stack that grows with a word.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice, product

PIECE = 2**14
"""The most characters that are tokenized at once, beside the context."""

_CONTEXT = 128
"""The characters on each side of a cut that are taken to affect its tokens."""
_PLACES = [re.compile(pattern) for pattern in (r"(?<=\S) (?=\S)", r"(?<=\w)\W", r"(?<=\s)\S")]
"""Where tokenizers usually begin a new word, the surest first."""
_TRIES_PER_KIND = 4
_NEAR = 2**10
"""A cut is first looked for within this many characters of a piece's end."""

_Encode = Callable[[str], list[int]]


def tokenize_in_pieces(text: str, encode: _Encode) -> Iterator[list[int]]:
    lead, start = "", 0
    while (latest := start + PIECE) < len(text):
        if cut := _cut_between_words(text, latest, encode):
            yield _continuation(lead, text[start:cut], encode)
            lead, start = text[cut - _CONTEXT : cut], cut
        else:
            tokens, lead, start = _cut_within_word(lead, text, start, encode)
            yield tokens
    yield _continuation(lead, text[start:], encode)


def _continuation(lead: str, piece: str, encode: _Encode) -> list[int]:
    """A `lead` goes in before the piece, since SentencePiece adds a space where a text starts."""
    if not lead:
        return encode(piece)
    before, tokens = encode(lead), encode(lead + piece)
    return tokens[len(before) :] if tokens[: len(before)] == before else encode(piece)


def _cut_between_words(text: str, latest: int, encode: _Encode) -> int | None:
    """A place up to `latest` at which what follows does not change the tokens before it."""
    for reach, place in product((_NEAR, PIECE - 2 * _CONTEXT), _PLACES):
        for found in islice(place.finditer(text, latest - reach, latest), _TRIES_PER_KIND):
            cut = found.start()
            before = encode(text[cut - _CONTEXT : cut])
            if encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
                return cut
    return None


def _cut_within_word(
    lead: str, text: str, start: int, encode: _Encode
) -> tuple[list[int], str, int]:
    """The tokens of the piece at `start`, and the next piece's lead and start.

    Where a run of digits or dashes falls into tokens depends on where it began, however far back.
    So this reads past the piece's end, and looks for a new start that gives the same last tokens.
    """
    latest = start + PIECE
    end = latest + 2 * _CONTEXT
    tokens = _continuation(lead, text[start:end], encode)
    for cut in range(latest, latest - _CONTEXT, -1):
        for next_lead in ("", "\n", text[cut - _CONTEXT : cut]):
            rest = _continuation(next_lead, text[cut:end], encode)
            if tokens[(kept := len(tokens) - len(rest)) :] == rest:
                return tokens[:kept], next_lead, cut
    return _continuation(lead, text[start:latest], encode), text[latest - _CONTEXT : latest], latest
