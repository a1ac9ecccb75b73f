"""Phonemes from the espeak-ng program, which is GPL and so stays in a process of its own."""

import re
import unicodedata
from collections.abc import Iterator

from corral import programs
from corral.text.clauses import CLAUSE_END, abbreviates

_LANGUAGE_SWITCH = re.compile(r"\([^)]*\)")
_PHONEME_INPUT = re.compile(r"\[(?=\[)")
"""espeak-ng would read what follows `[[` as phonemes."""


def phonemes(text: str, language: str) -> str:
    """The text in IPA, with the punctuation that Piper's voices were trained to pause at."""
    # The program drops punctuation, so it gets a clause at a time.
    spoken = [(_ipa(clause, language), mark) for clause, mark in _clauses(text)]
    return unicodedata.normalize("NFD", " ".join(ipa + mark for ipa, mark in spoken if ipa))


def _clauses(text: str) -> Iterator[tuple[str, str]]:
    start = 0
    for match in CLAUSE_END.finditer(text):
        if match.end() == len(text) or not abbreviates(text[start : match.end()]):
            yield text[start : match.end()], match[1] or ","
            start = match.end()
    if start < len(text):
        yield text[start:], ""


def _ipa(clause: str, language: str) -> str:
    command = ["espeak-ng", "-q", "--ipa", "-b", "1", "--stdin", "-v", language]
    # The line break matters: the program drops its input's last byte.
    written = programs.run(command, f"{_PHONEME_INPUT.sub('[ ', clause)}\n".encode())
    return " ".join(_LANGUAGE_SWITCH.sub("", written.decode(errors="replace")).split())
