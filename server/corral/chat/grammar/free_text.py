"""The grammar of text that may hold anything, except what the parser would read as a call."""

from collections.abc import Mapping, Sequence

from corral.chat.grammar.calls import FalseStarts
from corral.chat.grammar.lark import LarkBuilder, either


class FreeText:
    def __init__(
        self,
        lark: LarkBuilder,
        banned: Sequence[str],
        *,
        at_start: FalseStarts,
        mentions: Sequence[str],
        after_mentions: FalseStarts,
    ) -> None:
        """`mentions` are literals that can end the text, but after which it may also go on."""
        self._lark = lark
        self._first = lark.without([*banned, *at_start.with_prefix, *at_start.without_prefix])
        starts = (at_start, after_mentions)
        calls = [text for each in starts for text in (*each.with_prefix, *each.after_prefix)]
        self._later = lark.without([*banned, *calls])
        first = [*at_start.prefixes, *(lark.up_to(self._first, mention) for mention in mentions)]
        later = [*at_start.prefixes, *after_mentions.prefixes]
        later += [lark.up_to(self._later, mention) for mention in mentions]
        self._false_starts = lark.rule(f"{either(first)} {either(later)}*") if first else ""

    def until(self, exits: Mapping[str, str]) -> str:
        """The text, then one of the literals with what follows it. An empty one ends the reply."""
        options = [self._through(self._first, exits)]
        if self._false_starts:
            options.append(f"{self._false_starts} {self._through(self._later, exits)}")
        return either(options)

    def _through(self, text: str, exits: Mapping[str, str]) -> str:
        options = (f"{self._lark.up_to(text, end)} {rest}" for end, rest in exits.items())
        return self._lark.rule(either(options))
