"""Finding the name that a mistyped one was meant to be. A wrong guess is worse than none."""

import re
from collections.abc import Iterable
from os.path import commonprefix

_COUNT_PREFIXES = ("n", "num")
_SHORTEST_WITH_TYPO = 4


def meant(name: str, known: Iterable[str]) -> str | None:
    """The known name that has the same words, however they are joined, or else is one typo away."""
    words = _words(name)
    candidates = {each: _words(each) for each in known}
    for is_alike in (_has_same_words, _has_one_typo):
        for each, its_words in candidates.items():
            if words and its_words and is_alike(words, its_words):
                return each
    return None


def _words(name: str) -> list[str]:
    words = re.findall(r"[^\W_]+", name.lower())
    return words[1:] if words and words[0] in _COUNT_PREFIXES else words


def _has_same_words(typed: list[str], known: list[str]) -> bool:
    return "".join(typed) == "".join(known) or sorted(typed) == sorted(known)


def _has_one_typo(typed: list[str], known: list[str]) -> bool:
    """Whether one letter was added, dropped or changed, or two neighbours were swapped."""
    if len(typed[-1]) == 1 and typed[-1] != known[-1]:
        return False  # A lone letter is a whole word, so `top_a` is no slip for `top_p`.
    ours, theirs = "".join(typed), "".join(known)
    if len(theirs) < _SHORTEST_WITH_TYPO:
        return False
    for _ in ("from the start", "from the end"):
        alike = len(commonprefix([ours, theirs]))  # noqa: RUF071 (these are not paths)
        ours, theirs = ours[alike:][::-1], theirs[alike:][::-1]
    if ours.isdigit() or theirs.isdigit():
        return False  # Another number makes another model, such as qwen2 beside qwen3.
    return max(len(ours), len(theirs)) == 1 or (len(ours) == 2 and ours == theirs[::-1])
