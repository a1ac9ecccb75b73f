"""The grammar of a whole reply: any reasoning, then words, an answer in a format, or calls."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from corral.chat.conversation import OutputFormat, Tool
from corral.chat.grammar.calls import MOST_CALLS, CallGrammar
from corral.chat.grammar.free_text import FreeText
from corral.chat.grammar.lark import (
    ANY,
    REST,
    SPACE,
    Lark,
    Subgrammar,
    either,
    escape_regex,
    quoted,
)
from corral.chat.grammar.values import Spelling, ValueGrammar
from corral.chat.tools import schemas
from corral.chat.tools.formats import TAUGHT
from corral.chat.tools.notation import CallSyntax
from corral.chat.tools.syntax import Syntax
from corral.chat.tools.wire import Wire

_MOST_THOUGHTS = 4


class Policy(NamedTuple):
    """What a reply must do, and may do, with its tools and its reasoning."""

    must_call: bool = False
    several_calls: bool = True
    words_after_calls: bool = True
    reasons_once: bool = False


class Draft(NamedTuple):
    """A grammar whose parts have yet to be checked."""

    lark: str
    parts: tuple[Subgrammar, ...]
    param: str
    """The request field to blame."""
    warnings: tuple[str, ...]


def reply_grammar(
    syntax: Syntax,
    tools: Sequence[Tool] = (),
    policy: Policy = Policy(),  # noqa: B008 (it is a tuple)
    output: OutputFormat | None = None,
) -> Draft:
    """`tools` are those that may be called."""
    lark = Lark(syntax.wire)
    start = _ReplyGrammar(lark, syntax, tools, policy, output).start()
    return Draft(
        lark.text(start),
        lark.subgrammars,
        output.param if output else "tools",
        tuple(lark.warnings),
    )


def answer_grammar(output: OutputFormat) -> Draft:
    """For a raw prompt, whose continuation is the answer and nothing else."""
    return reply_grammar(Syntax(Wire(TAUGHT, None, {}), {}, has_format=True), output=output)


class _ReplyGrammar:
    def __init__(
        self,
        lark: Lark,
        syntax: Syntax,
        tools: Sequence[Tool],
        policy: Policy,
        output: OutputFormat | None,
    ) -> None:
        self._lark, self._syntax, self._policy, self._output = lark, syntax, policy, output
        self._wire = syntax.wire
        self._calls = CallGrammar(lark, syntax, tools, several=policy.several_calls)

    def start(self) -> str:
        lark, reasoning = self._lark, self._wire.reasoning
        body = lark.rule(f"{self._noise} {self._body()}")
        if not reasoning:
            return body
        syntaxes = self._syntax.calls_in_reasoning
        leads = self._calls.after_leads(syntaxes)
        # A tag such as <tool_call> is also what a model calls that tag while it reasons.
        mentions = [lead for lead in leads if not self._wire.begins_with_control(lead)]
        thought = FreeText(
            lark,
            [each for end in (reasoning.close, *leads) for each in lark.holding(end)],
            at_start=self._calls.false_starts([], after_lead=False),
            asides=mentions,
            after_asides=self._calls.false_starts(syntaxes, after_lead=True),
        )
        opening = f"{self._noise} {lark.phrase('^' + reasoning.open)}"
        closed = lark.rule(f"{opening} {thought.until({reasoning.close: ''})}")
        if not self._wire.calls.wrapper:  # A model that does not reason may write the close alone.
            closed = either([closed, lark.phrase(f"^{reasoning.close}")])
        elif not self._policy.reasons_once:
            closed = f"{closed}{{1,{_MOST_THOUGHTS}}}"
        # Free words take white space in themselves, and the lexer could not tell who is to have it.
        gap = r"/\n{1,4}/?" if self._output else ""
        options = [f"({closed} {gap})? {body}"]
        if leads:
            options.append(f"{opening} {thought.until(leads)} {self._after_first_calls}")
        return either(options)

    @cached_property
    def _noise(self) -> str:
        noise = [self._lark.phrase(f"^{each}") for each in self._wire.calls.noise]
        return f"{either(noise)}{{0,2}}" if noise else ""

    def _body(self) -> str:
        calls = [f"{self._calls.block()} {self._after_first_calls}"] if self._syntax.tools else []
        if self._policy.must_call:
            return either(calls)
        if self._output:
            return either([f"{self._wrapper_opening} {self._answer(self._output)}", *calls])
        lark, wrapper = self._lark, self._wire.calls.wrapper
        if wrapper and wrapper.required:
            text = lark.without(lark.holding(wrapper.close))
            closed = f"{self._wrapper_opening} {lark.up_to(text, wrapper.close)} {self._noise}"
            unclosed = f"{self._wrapper_opening} {text}"
            return f"({closed}){{0,2}} {either([unclosed, closed, *calls])}"
        words = self._words()
        if leads := self._calls.after_leads(self._syntax.calls_in_words):
            calls.append(f"{words.until(leads)} {self._after_first_calls}")
        return either([words.until({"": ""}), *calls])

    @cached_property
    def _after_first_calls(self) -> str:
        policy, syntax = self._policy, self._syntax
        if not policy.several_calls or self._wire.calls.written.separator is None:
            return self._noise if self._wire.calls.wrapper else SPACE
        block, more = f"{self._noise} {self._calls.block()}", f"{{0,{MOST_CALLS - 1}}}"
        free = policy.words_after_calls and not (policy.must_call or self._output)
        if not free or self._wire.calls.wraps_all_words:
            return self._lark.rule(f"({block}){more} {self._noise} {SPACE}")
        # What begins with a tag after a call is a made-up result, which only the client may give.
        closers = [closer for each in syntax.call_syntaxes for closer in each.closers if closer]
        words = self._words(["<", *closers])
        leads = self._calls.after_leads(syntax.calls_in_words)
        further = either([block, words.until(leads)]) if leads else f"({block})"
        return self._lark.rule(f"{further}{more} {words.until({'': ''})}")

    def _words(self, bad_starts: Sequence[str] = ()) -> FreeText:
        lark, wire, syntax, reasoning = self._lark, self._wire, self._syntax, self._wire.reasoning
        leads = [lead for each in syntax.calls_in_words for lead in each.leads]
        banned = [each for lead in leads for each in lark.holding(lead)]
        if not syntax.tools:  # A model that may not call must not write a call as text either.
            banned += [
                f"{ANY} {quoted(lead)} {REST}" for lead in _certain_leads(wire.calls.written)
            ]
        for start in (*bad_starts, *([reasoning.open] if reasoning else []), *syntax.noise):
            banned += lark.starting_with(start)
        named = [each for each in syntax.calls_in_words if each.begins == "at its name"]
        first = [each for each in syntax.call_syntaxes if each.begins == "before words"]
        heads = repr([(s.opening, s.heads) for s in (wire.calls.written, *wire.calls.variants)])
        # The parser drops a control token that is out of place, so the model may write one.
        strays = [m for m in wire.markers if wire.begins_with_control(m) and m not in heads]
        return FreeText(
            lark,
            banned,
            at_start=self._calls.false_starts(first, after_lead=False),
            asides=[*(lead for each in named for lead in each.leads), *strays],
            after_asides=self._calls.false_starts(named, after_lead=True),
        )

    @cached_property
    def _wrapper_opening(self) -> str:
        wrapper = self._wire.calls.wrapper
        opens = wrapper.opens if wrapper and wrapper.required else ()
        return self._lark.rule(either(self._lark.phrase(f"^{x}") for x in opens)) if opens else ""

    def _answer(self, output: OutputFormat) -> str:
        kind, value = output.kind, output.value
        if kind == "json":
            values = ValueGrammar(self._lark, Spelling(exact=True), output.param, strict=True)
            tidied = schemas.tidy(value, output.param)
            return values.value(schemas.Node.of(tidied))
        if kind == "choice":
            kind, value = "regex", "|".join(map(escape_regex, value))
        return self._lark.subgrammar(kind, value, output.param, strict=True)


def _certain_leads(syntax: CallSyntax) -> list[str]:
    return syntax.leads if syntax.begins == "at its lead" else []
