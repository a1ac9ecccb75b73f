"""The grammar of tool calls, in each of the ways in which a model may write them."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

from corral.chat.conversation import Tool
from corral.chat.grammar.arguments import ArgumentGrammar
from corral.chat.grammar.lark import SPACE, LarkBuilder, either, quoted
from corral.chat.tools.markup import crossed_heads
from corral.chat.tools.notation import ArgumentSyntax, CallSyntax, lead
from corral.chat.tools.syntax import ReplySyntax

MOST_CALLS = 32
"""The most calls in one reply. A small model that repeats itself would otherwise never stop."""


class FalseStarts(NamedTuple):
    """How ordinary text may begin like a call, up to where a call would name a tool.

    The lexer is greedy, so such text must be cut into the same lexemes as the call.
    """

    prefixes: list[str]
    """The terminals for what precedes a name."""
    with_prefix: list[str]
    """The texts that begin with one of those."""
    after_prefix: list[str]
    """The texts that make a call if they follow one."""
    without_prefix: list[str]
    """The texts that are a call by themselves."""


class CallGrammar:
    """A block is one call or, in a syntax that lists them, one list of calls."""

    def __init__(
        self, lark: LarkBuilder, syntax: ReplySyntax, tools: Sequence[Tool], *, several: bool
    ) -> None:
        self._lark = lark
        self._syntax = syntax
        self._tools = {tool.name: tool for tool in tools}
        self._several = several
        self._arguments = cache(self._build_arguments)
        self._named = cache(self._build_named)

    def block(self) -> str:
        """A block in any of the syntaxes, after any white space."""
        syntaxes = self._syntax.call_syntaxes
        certain = [each for each in syntaxes if each.begins == "at its lead"]
        certain = [each for each in certain if all(map(self._stands_alone, each.leads))]
        options = [
            f"{self._lark.up_to(SPACE, literal)} {rest}"
            for literal, rest in self.after_leads(certain).items()
        ]
        options += (
            self._block(each, [f"^{prefix}" for prefix in _prefixes(each)])
            for each in syntaxes
            if each not in certain
        )
        return self._lark.rule(either(options))

    def after_leads(self, syntaxes: Sequence[CallSyntax]) -> dict[str, str]:
        """For each literal that can begin a block, the rest of that block."""
        rests: dict[str, list[str]] = {}
        for each in syntaxes:
            for literal, prefixes in _prefixes_after_leads(each).items():
                rests.setdefault(literal, []).append(self._block(each, prefixes))
        return {literal: self._lark.rule(either(options)) for literal, options in rests.items()}

    def false_starts(self, syntaxes: Sequence[CallSyntax], *, after_lead: bool) -> FalseStarts:
        """The false starts of these calls, after their leads or else at the start of a text."""
        lark, starts = self._lark, FalseStarts([], [], [], [])
        names = {"$name": lark.terminal(either(map(quoted, self._tools)))} if self._tools else {}
        for each in syntaxes:
            calls = [t for s in _suffixes(each) for t in lark.starting_with(f"$name{s}", names)]
            starts.after_prefix.extend(calls)
            rests = chain.from_iterable(_prefixes_after_leads(each).values())
            for prefix in rests if after_lead else (f"^{prefix}" for prefix in _prefixes(each)):
                if not prefix.strip("~^"):
                    starts.without_prefix.extend(calls)
                elif lark.markup.is_text(prefix):
                    starts.prefixes.append(lark.phrase(prefix))
                    starts.with_prefix.extend(lark.starting_with(prefix))
        return starts

    def _block(self, syntax: CallSyntax, prefixes: Sequence[str]) -> str:
        """A block from one of `prefixes` on, which are what is left to write before a name."""
        first = self._call(syntax, prefixes)
        if not syntax.is_list:
            return first
        more = ""
        if self._several:
            separated = [f"{syntax.separator}{prefix}" for prefix in crossed_heads(syntax)[0]]
            more = f"{self._call(syntax, separated)}{{0,{MOST_CALLS - 1}}}"
        return f"{first} {more} {self._lark.phrase(syntax.closing)}"

    def _call(self, syntax: CallSyntax, prefixes: Sequence[str]) -> str:
        lark = self._lark
        starts = [
            f"{lark.phrase(prefix)} {self._named(syntax, '')}"
            if self._stands_alone(prefix)
            else self._named(syntax, prefix)
            for prefix in prefixes
        ]
        closers = [lark.phrase(f"^{each.lstrip('~^')}") for each in syntax.closers if each]
        tail = f"{either(map(lark.phrase, syntax.tails))} {either([*closers, ''])}"
        return lark.rule(f"{either(starts)} {tail}")

    def _stands_alone(self, prefix: str) -> bool:
        """Whether the prefix can be a lexeme: not if the greedy lexer could run on past it."""
        text, others = prefix.strip("~^"), self._lark.markup.calls.content_opens
        return bool(text) and not any(other.startswith(text) for other in others)

    def _build_named(self, syntax: CallSyntax, before: str) -> str:
        """Any tool's name, the rest of the head, and that tool's arguments."""
        lark = self._lark
        gap = SPACE if any(head.endswith(("~", "^", ": ")) for head in syntax.heads) else ""
        return lark.rule(
            either(
                f"{lark.phrase(f'{before}$name{suffix}', {'$name': quoted(name)})} {gap} "
                f"{self._arguments(syntax.arguments, name)}"
                for name in self._tools
                for suffix in _suffixes(syntax)
            )
        )

    def _build_arguments(self, syntax: ArgumentSyntax, name: str) -> str:
        grammar = ArgumentGrammar(self._lark, syntax, self._tools[name], self._syntax.tools[name])
        return self._lark.rule(grammar.expression())


def _prefixes(syntax: CallSyntax) -> list[str]:
    return [syntax.opening + prefix for prefix in crossed_heads(syntax)[0]]


def _suffixes(syntax: CallSyntax) -> list[str]:
    """What follows a name, less any last white space, which the parser does not wait for."""
    return [suffix.rstrip("~^ ") for suffix in crossed_heads(syntax)[1]]


def _prefixes_after_leads(syntax: CallSyntax) -> dict[str, list[str]]:
    rests: dict[str, list[str]] = {}
    for prefix in _prefixes(syntax):
        rests.setdefault(lead(prefix), []).append(prefix.removeprefix(lead(prefix)))
    return rests
