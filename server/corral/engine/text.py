"""From the bytes of tokens to text that is safe to send."""

import codecs
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """Holds back half a character, and anything that may turn out to begin a stop string."""

    def __init__(self, stop: Sequence[str] = ()) -> None:
        self.word: str | None = None
        """The stop string that ended the text, once one has."""
        self.released = 0
        """Characters given out so far."""
        self._stop = stop
        self._decoder = _Utf8Decoder(errors="replace")
        self._held = ""

    @property
    def length(self) -> int:
        """Characters seen so far, held ones included."""
        return self.released + len(self._held)

    def push(self, piece: bytes) -> str:
        """Add a token, and return the text that is now certain."""
        self._held += self._decoder.decode(piece)
        # The string that is complete first wins, as it would if tokens were single characters.
        found = [(at + len(w), at, w) for w in self._stop if (at := self._held.find(w)) >= 0]
        if found:
            _, start, self.word = min(found)
            self._held = self._held[:start]
            return self.flush()
        return self._release(min(map(self._partial_start, self._stop), default=len(self._held)))

    def flush(self) -> str:
        """End the text. A character that a limit cut in half is left out."""
        return self._release(len(self._held))

    def _release(self, size: int) -> str:
        text, self._held = self._held[:size], self._held[size:]
        self.released += size
        return text

    def _partial_start(self, word: str) -> int:
        """Where the longest ending of the held text that begins `word` starts."""
        start = self._held.find(word[0])
        while start >= 0 and not word.startswith(self._held[start:]):
            start = self._held.find(word[0], start + 1)
        return len(self._held) if start < 0 else start
