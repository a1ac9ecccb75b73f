"""From the bytes of tokens to text that is safe to send."""

import codecs
from collections.abc import Sequence

from corral.text.holdback import certain_length, first_complete
from corral.text.markers import TAG

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """The stream holds back half a character, and anything that may begin a stop string."""

    def __init__(self, stop: Sequence[str] = ()) -> None:
        self.word: str | None = None
        """The stop string that ended the text, once one has."""
        self.released = 0
        """How many characters have been given out."""
        self._stop = stop
        self._decoder = _Utf8Decoder(errors="replace")
        self._held = ""

    @property
    def length(self) -> int:
        """How many characters have been seen, held ones included."""
        return self.released + len(self._held)

    @property
    def between_characters(self) -> bool:
        return not self._decoder.getstate()[0]

    def pass_through(self, piece: bytes) -> str:
        """Add text that no stop string applies to, and return all that was held."""
        self._held += self._decoded(piece)
        return self.flush()

    def push(self, piece: bytes) -> str:
        """Add a token, and return the text that is now certain."""
        self._held += self._decoded(piece)
        if found := first_complete(self._held, self._stop):
            start, self.word = found
            self._held = self._held[:start]
            return self.flush()
        return self._release(certain_length(self._held, self._stop))

    def push_marker(self, marker: str, *, may_stop: bool = True) -> str:
        """Add a token whole and tagged. It stops the text only by being a stop string itself."""
        if may_stop and marker in self._stop:
            self.word = marker
        else:
            self._held += TAG + marker
        return self.flush()

    def flush(self) -> str:
        """End the text. A character that a limit cut in half is left out."""
        return self._release(len(self._held))

    def _decoded(self, piece: bytes) -> str:
        return self._decoder.decode(piece).replace(TAG, "\ufffd")

    def _release(self, size: int) -> str:
        text, self._held = self._held[:size], self._held[size:]
        self.released += size
        return text
