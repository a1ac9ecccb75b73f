"""The longest text that is ever tokenized."""

from collections.abc import Sized

from corral.errors import InvalidRequest

MOST_CHARACTERS = 2**23
"""About two million tokens, which is more than any model's context."""
MOST_PIECES = 2**18
MOST_TOKENS = 2**22
"""The limit for one text, and for all prompts of a request. A rare character can take four."""


def check_text(text: Sized, param: str | None = None) -> None:
    if len(text) > MOST_CHARACTERS:
        raise InvalidRequest(
            f"The prompt is too long: {len(text)} characters > {MOST_CHARACTERS} maximum, which "
            "is beyond any model's maximum context length.",
            param=param,
            code="context_length_exceeded",
        )
