"""Keeping a client's text as text when it spells a marker such as `<|im_end|>`.

The front breaks each such string with `ESCAPE` before it renders the chat template. The worker
then finds only the template's own markers, and tokenizes what is between them as plain text.
"""

import re
import string
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate, groupby

ESCAPE = "\ufdd0"
"""A noncharacter, which Unicode sets aside for a program's own use."""

TAG = "\ufdd1"
"""In a model's output, comes before a marker that was written as its own token."""

MEDIA_PLACE = re.compile(f"{ESCAPE}m([0-9]+){ESCAPE}\\.")
"""Stands for a picture or a sound. A client cannot write it, since `escape` doubles ESCAPE."""

SEAL = f"{ESCAPE}\ufdd2"
"""At the edge of a text, keeps it from making a marker together with its neighbour."""

_ESCAPED = re.compile(f"{SEAL}|{ESCAPE}({ESCAPE}?)")
_SIGNS = string.punctuation + "\N{FULLWIDTH VERTICAL LINE}"


class Markers:
    """A set of marker strings, each at least two characters long."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = sorted(markers)
        pattern = _trie_pattern(self._markers) or "(?!)"
        self._whole = re.compile(f"({pattern})")
        self._first_character = re.compile(f"(?={pattern}).", re.DOTALL)

    def escape(self, text: str) -> str:
        text = text.replace(ESCAPE, ESCAPE * 2)
        if not self._whole.search(text):
            return text
        return self._first_character.sub(rf"\g<0>{ESCAPE}", text)

    def seal(self, text: str) -> str:
        """Escaped text, sealed where it holds a part of a marker. Templates may trim it first."""
        reversed_heads, tails, names, longest = self._fragments
        core = text.strip()
        inside = len(core) < longest and core.strip(_SIGNS) in names
        before = inside or not tails.isdisjoint(accumulate(core[:longest]))
        after = not reversed_heads.isdisjoint(accumulate(core[-longest:][::-1]))
        return text.replace(core, SEAL * before + core + SEAL * after, 1) if core else text

    @cached_property
    def _fragments(self) -> tuple[set[str], set[str], set[str], int]:
        cuts = [(each[:at], each[at:]) for each in self._markers for at in range(1, len(each))]
        names = {each.strip(_SIGNS) for each in self._markers}
        longest = max(map(len, self._markers), default=1)
        return {head[::-1] for head, _ in cuts}, {tail for _, tail in cuts}, names, longest

    def split(self, text: str) -> list[str]:
        """Text and, at the odd places, unescaped markers."""
        return self._whole.split(text)


def media_place(index: int) -> str:
    return f"{ESCAPE}m{index}{ESCAPE}."


def unescape(text: str) -> str:
    return _ESCAPED.sub(r"\1", MEDIA_PLACE.sub("<__media__>", text))


def _trie_pattern(words: list[str]) -> str:
    """Matches the longest of the sorted `words`, at a cost that does not grow with their number."""
    if len(words) <= 1:
        return re.escape("".join(words))
    branches = [
        re.escape(first) + _trie_pattern([word[1:] for word in group])
        for first, group in groupby(words, key=lambda word: word[:1])
    ]
    return f"(?:{'|'.join(reversed(branches))})"
