"""The longest text that is ever tokenized."""

from collections.abc import Sized

from corral.errors import InvalidRequest

MOST_CHARACTERS = 2**23
"""About two million tokens, which is more than any model's context."""


def check_text(text: Sized, param: str | None = None) -> None:
    if len(text) > MOST_CHARACTERS:
        raise InvalidRequest(
            f"The prompt is too long: {len(text)} characters > {MOST_CHARACTERS} maximum, which "
            "is beyond any model's maximum context length.",
            param=param,
            code="context_length_exceeded",
        )
