"""What one request's reply may hold. The parser and the grammar both follow it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from corral.chat.tools.markup import Markup
from corral.chat.tools.notation import CallSyntax
from corral.chat.tools.schemas.node import SchemaNode, properties

_MOST_PARAMETERS = 1500
"""Beyond this many parameters, variant syntaxes would take llguidance past its 65,000 rules."""


@dataclass(frozen=True)
class ReplySyntax:
    markup: Markup
    tools: Mapping[str, SchemaNode]
    """The parameters of each tool that may be called."""
    has_format: bool = False
    """Whether the answer is held to a format. A call then cannot begin inside it."""
    reasoning_shown: Literal["apart", "inline", "both"] = "apart"

    @cached_property
    def call_syntaxes(self) -> list[CallSyntax]:
        """The calls that may begin a block of the reply."""
        calls = self.markup.calls
        syntaxes = [calls.written, *calls.variants] if self.tools else []
        if sum(len(properties(each.schema)) for each in self.tools.values()) > _MOST_PARAMETERS:
            syntaxes = [each for each in syntaxes if each.arguments == calls.written.arguments]
        # A call that looks like ordinary text could not be told from an answer in a format.
        return [each for each in syntaxes if not self.has_format or each.begins == "at its lead"]

    @cached_property
    def calls_in_content(self) -> list[CallSyntax]:
        if self.has_format or self.markup.calls.wraps_all_content:
            return []
        return [each for each in self.call_syntaxes if each.begins != "before content"]

    @cached_property
    def calls_in_reasoning(self) -> list[CallSyntax]:
        """Models often begin a call without having closed their reasoning."""
        if self.markup.calls.wraps_all_content:
            return []
        return [each for each in self.call_syntaxes if each.begins == "at its lead"]

    @cached_property
    def content_ends(self) -> list[str]:
        """What ends a block of content, other than a call."""
        if self.has_format:
            return []
        wrapper, reasoning = self.markup.calls.wrapper, self.markup.reasoning
        if wrapper and wrapper.required:
            return [wrapper.close]
        ends = [wrapper.close] if wrapper else []
        if reasoning and self.markup.begins_with_control(reasoning.open):
            ends.append(reasoning.open)
        return ends

    @cached_property
    def noise(self) -> list[str]:
        """Meaningless text that may stand before a block."""
        calls, reasoning = self.markup.calls, self.markup.reasoning
        # Some models write the closing tag alone when they do not reason.
        return [*calls.noise, *([reasoning.close] if reasoning and not calls.wrapper else [])]
