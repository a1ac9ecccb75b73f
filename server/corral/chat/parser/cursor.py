"""Reading text as it arrives, in straight-line code.

Each method is a generator that yields whenever it must wait for more text.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from corral.text.holdback import certain_length, first_complete

T = TypeVar("T")
Emit: TypeAlias = Callable[[str], None]
Waiting: TypeAlias = Generator[None, None, T]


class EndOfText(Exception):
    """The text ended before what was waited for."""


class Cursor:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False

    def settle(self, unfinished: Sequence[re.Pattern[str]]) -> Waiting[str]:
        """Wait until none of the patterns matches, and return the text after any white space."""
        while not self.ended and any(each.match(self.unread.lstrip()) for each in unfinished):
            yield
        return self.unread.lstrip()

    def accept(self, options: Sequence[str]) -> Waiting[str | None]:
        """Read the option that comes next, if one does."""
        while options:
            if option := next(filter(self.unread.startswith, options), None):
                self.drop(option)
                return option
            if self.ended or not any(option.startswith(self.unread) for option in options):
                break
            yield
        return None

    def drop(self, literal: str) -> None:
        self.unread = self.unread.removeprefix(literal)

    def drop_through(self, found: re.Match[str]) -> None:
        """Read up to the end of a match that was made on the unread text."""
        self.unread = found.string[found.end() :]

    def skip(self, characters: str | None = None) -> Waiting[None]:
        """Read any run of these characters, or of white space."""
        while not (rest := self.unread.lstrip(characters)) and not self.ended:
            yield
        self.unread = rest

    def match(
        self, *patterns: re.Pattern[str], whole: Sequence[str] = ()
    ) -> Waiting[re.Match[str]]:
        """Read whichever pattern comes next, after any white space. One of them must.

        Nothing is read while the text ends in the midst of one of `whole`.
        """
        while True:
            text = self.unread.lstrip()
            cut = whole and not self.ended and certain_length(self.unread, whole) < len(self.unread)
            for pattern in () if cut else patterns:
                if found := pattern.match(self.unread) or pattern.match(text):
                    self.drop_through(found)
                    return found
            yield from self._more()

    def take(self, size: int) -> Waiting[str]:
        while len(self.unread) < size:
            yield from self._more()
        text, self.unread = self.unread[:size], self.unread[size:]
        return text

    def until(self, ends: Sequence[str], emit: Emit, *, trim: bool = False) -> Waiting[str]:
        """Emit the text up to the first of `ends`, which is returned and left unread.

        With `trim`, the white space just before that end is left unread too.
        """
        while not (found := first_complete(self.unread, ends)):
            text = self.unread
            if not self.ended:
                text = text[: certain_length(text, ends)]
                text = text.rstrip() if trim and ends else text
            self.drop(text)
            emit(text)
            yield from self._more()
        start, end = found
        text = self.unread[:start].rstrip() if trim else self.unread[:start]
        self.drop(text)
        emit(text)
        return end

    def _more(self) -> Waiting[None]:
        if self.ended:
            raise EndOfText
        yield
