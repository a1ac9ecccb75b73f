"""The two rules by which editors keep a code completion short."""

import time


class LineLimits:
    """Ends a text before a line that is indented too little, or with the line that is too late.

    The first line continues one of the editor's, so its indentation does not count.
    """

    def __init__(self, indent: int, milliseconds: int) -> None:
        """A limit of 0 or less is off. Time runs from the first text."""
        self.reached = False
        self._least_indent = indent
        self._seconds = milliseconds / 1e3
        self._started: float | None = None
        self._indent: int | None = None
        """The indentation of the current line, or None once that line is no longer blank."""

    def allowed(self, text: str) -> str:
        """As much of the next text as comes before a limit."""
        if self._least_indent <= 0 and self._seconds <= 0:
            return text
        now = time.monotonic()
        self._started = self._started or now
        late = 0 < self._seconds < now - self._started
        for at, character in enumerate(text):
            if character == "\n":
                if late:
                    self.reached = True
                    return text[: at + 1]
                self._indent = 0
            elif self._indent is None or character == "\r":
                continue
            elif character in " \t":
                self._indent += 1
            elif self._indent < self._least_indent:
                self.reached = True
                return text[:at]
            else:
                self._indent = None
        return text
