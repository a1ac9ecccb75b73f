"""One model's formats, spelt with its vocabulary.

A marker that has a token of its own counts only as that token. In a model's output such a token
is tagged (`corral.markers.TAG`), which tells it from the same letters in ordinary tokens.
"""

import functools
import re
from collections.abc import Collection, Mapping
from string import Template

from corral.chat.conversation import NAME_CHARACTER
from corral.chat.formats import CallFormat, Reasoning
from corral.markers import TAG, Markers
from corral.protocol import Marker

GAPS = re.compile(r"(~|\$name|\$id|\$index|\$key|\$is_text)")
"""Splits a row's string into literals and, between them, what varies."""

PATTERNS = {"$id": "[a-zA-Z0-9]{9}", "$index": "[0-9]{1,4}", "$is_text": "(?:true|false)"}
_UNLISTED_KEY = rf'[^\s"<>=(){TAG}]+'


def fill(template: str, **values: object) -> str:
    """A row's string as a chat template would write it."""
    return Template(template.replace("~", "\n")).substitute(values)


def key_pattern(listed: Collection[str]) -> str:
    """Captures a listed key, whatever it is made of, or else a plain one."""
    literal = map(re.escape, sorted(listed, key=len, reverse=True))
    return f"({'|'.join([*literal, _UNLISTED_KEY])})"


class Wire:
    def __init__(
        self, calls: CallFormat, reasoning: Reasoning | None, markers: Mapping[str, Marker]
    ) -> None:
        self.calls = calls
        self.reasoning = reasoning
        written = repr((calls, reasoning))
        self.markers = {text: marker for text, marker in markers.items() if text in written}
        """The vocabulary's markers that these formats use."""
        self.split = functools.lru_cache(4096)(Markers(self.markers).split)
        """Text and markers in turn."""

    def __reduce__(self) -> tuple[object, ...]:
        """Every turn is pickled with its wire, which is slow to build afresh."""
        return _shared, (self.calls, self.reasoning, tuple(self.markers.items()))

    def tag(self, literal: str) -> str:
        parts = self.split(literal)
        return "".join(TAG + part if at % 2 else part for at, part in enumerate(parts))

    def untag(self, text: str) -> str:
        """For markers that turn up out of place: control tokens go, and the others are words."""
        if TAG in text:
            for spelt, marker in self.markers.items():
                text = text.replace(TAG + spelt, "" if marker.control else spelt)
        return text

    def trigger(self, head: str) -> str:
        """The literal start of a first call, from which there is no way back to words."""
        return GAPS.split(self.calls.opening + head)[0]

    def pattern(self, template: str, names: Collection[str] = ()) -> str:
        """A regular expression for a row's string, capturing its `$name` or `$key`.

        `names` are the tools, or the listed keys.
        """
        parts = GAPS.split(template.rstrip("~").lstrip("~\n"))  # The cursor skips white space.
        name = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        # With no literal after it, only the next character says that a name is whole.
        whole = f"(?={NAME_CHARACTER.replace('[', '[^')})" if parts[-1] == "" else ""
        gaps = {"~": r"\s*", "$name": f"({name}){whole}", **PATTERNS}
        gaps |= {"$key": key_pattern(names), "$is_text": "(?P<is_text>true|false)"}
        return "".join(
            gaps[part] if at % 2 else re.escape(self.tag(part)) for at, part in enumerate(parts)
        )


@functools.cache
def _shared(
    calls: CallFormat, reasoning: Reasoning | None, markers: tuple[tuple[str, Marker], ...]
) -> Wire:
    return Wire(calls, reasoning, dict(markers))
