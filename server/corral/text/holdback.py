"""Searching text that is still arriving."""

from collections.abc import Iterable


def first_complete(text: str, words: Iterable[str]) -> tuple[int, str] | None:
    """The start of the word that is complete first, as it would be one character at a time."""
    found = [(at + len(word), at, word) for word in words if (at := text.find(word)) >= 0]
    return min(found)[1:] if found else None


def certain_length(text: str, words: Iterable[str]) -> int:
    """How much of `text` cannot turn out to be the beginning of one of the words."""
    certain = len(text)
    for word in words:
        start = text.find(word[0], max(0, len(text) - len(word)))
        while 0 <= start < certain and not word.startswith(text[start:]):
            start = text.find(word[0], start + 1)
        if 0 <= start < certain:
            certain = start
    return certain
