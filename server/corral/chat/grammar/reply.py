"""The grammar of a whole reply: any reasoning, then content, an answer in a format, or calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from corral.chat.conversation import OutputFormat, Tool
from corral.chat.grammar.calls import MOST_CALLS, CallGrammar
from corral.chat.grammar.free_text import FreeText
from corral.chat.grammar.lark import ANY, REST, SPACE, LarkBuilder, UncheckedGrammar, either, quoted
from corral.chat.grammar.values import ValueGrammar, ValueSpelling
from corral.chat.tools.formats import TAUGHT
from corral.chat.tools.markup import Markup
from corral.chat.tools.schemas.node import SchemaNode
from corral.chat.tools.schemas.patterns import escape_regex
from corral.chat.tools.schemas.tidy import tidy
from corral.chat.tools.syntax import ReplySyntax

_MOST_REASONING_BLOCKS = 4


class ReplyPolicy(NamedTuple):
    """What a reply must do, and may do, with its tools and its reasoning."""

    must_call: bool = False
    several_calls: bool = True
    content_after_calls: bool = True
    reasons_once: bool = False


def reply_grammar(
    syntax: ReplySyntax,
    tools: Sequence[Tool] = (),
    policy: ReplyPolicy = ReplyPolicy(),  # noqa: B008 (it is a tuple)
    output: OutputFormat | None = None,
) -> UncheckedGrammar:
    """`tools` are those that may be called."""
    lark = LarkBuilder(syntax.markup)
    calls = CallGrammar(lark, syntax, tools, several=policy.several_calls)
    start = _ReplyGrammar(lark, syntax, calls, policy, output).start()
    return lark.finish(start, output.param if output else "tools")


def answer_grammar(output: OutputFormat) -> UncheckedGrammar:
    """The grammar for a raw prompt, whose continuation is the answer and nothing else."""
    return reply_grammar(ReplySyntax(Markup(TAUGHT, None, {}), {}, has_format=True), output=output)


@dataclass
class _ReplyGrammar:
    lark: LarkBuilder
    syntax: ReplySyntax
    calls: CallGrammar
    policy: ReplyPolicy
    output: OutputFormat | None

    def start(self) -> str:
        lark, markup, reasoning = self.lark, self.lark.markup, self.lark.markup.reasoning
        body = lark.rule(f"{self._noise} {self._body()}")
        if not reasoning:
            return body
        syntaxes = self.syntax.calls_in_reasoning
        leads = self.calls.after_leads(syntaxes)
        # A model may only be mentioning a tag such as <tool_call> while it reasons.
        mentions = [lead for lead in leads if not markup.begins_with_control(lead)]
        text = FreeText(
            lark,
            [each for end in (reasoning.close, *leads) for each in lark.containing(end)],
            at_start=self.calls.false_starts([], after_lead=False),
            mentions=mentions,
            after_mentions=self.calls.false_starts(syntaxes, after_lead=True),
        )
        opening = f"{self._noise} {lark.phrase('^' + reasoning.open)}"
        closed = lark.rule(f"{opening} {text.until({reasoning.close: ''})}")
        if not markup.calls.wrapper:  # A model that does not reason may write the close alone.
            closed = either([closed, lark.phrase(f"^{reasoning.close}")])
        elif not self.policy.reasons_once:
            closed = f"{closed}{{1,{_MOST_REASONING_BLOCKS}}}"
        # Free content may begin with white space, which the lexer could not tell from this gap.
        gap = r"/\n{1,4}/?" if self.output else ""
        options = [f"({closed} {gap})? {body}"]
        if leads:
            options.append(f"{opening} {text.until(leads)} {self._after_first_calls}")
        return either(options)

    @cached_property
    def _noise(self) -> str:
        noise = [self.lark.phrase(f"^{each}") for each in self.lark.markup.calls.noise]
        return f"{either(noise)}{{0,2}}" if noise else ""

    def _body(self) -> str:
        calls = [f"{self.calls.block()} {self._after_first_calls}"] if self.syntax.tools else []
        if self.policy.must_call:
            return either(calls)
        if self.output:
            return either([f"{self._wrapper_opening} {self._answer(self.output)}", *calls])
        lark, wrapper = self.lark, self.lark.markup.calls.wrapper
        if wrapper and wrapper.required:
            text = lark.without(lark.containing(wrapper.close))
            closed = f"{self._wrapper_opening} {lark.up_to(text, wrapper.close)} {self._noise}"
            unclosed = f"{self._wrapper_opening} {text}"
            return f"({closed}){{0,2}} {either([unclosed, closed, *calls])}"
        content = self._content()
        if leads := self.calls.after_leads(self.syntax.calls_in_content):
            calls.append(f"{content.until(leads)} {self._after_first_calls}")
        return either([content.until({"": ""}), *calls])

    @cached_property
    def _after_first_calls(self) -> str:
        policy, syntax = self.policy, self.syntax
        if not policy.several_calls or self.lark.markup.calls.written.separator is None:
            return self._noise if self.lark.markup.calls.wrapper else SPACE
        block, more = f"{self._noise} {self.calls.block()}", f"{{0,{MOST_CALLS - 1}}}"
        free = policy.content_after_calls and not (policy.must_call or self.output)
        if not free or self.lark.markup.calls.wraps_all_content:
            return self.lark.rule(f"({block}){more} {self._noise} {SPACE}")
        # What begins with a tag after a call is a made-up result, which only the client may give.
        closers = [closer for each in syntax.call_syntaxes for closer in each.closers if closer]
        content = self._content(["<", *closers])
        leads = self.calls.after_leads(syntax.calls_in_content)
        further = either([block, content.until(leads)]) if leads else f"({block})"
        return self.lark.rule(f"{further}{more} {content.until({'': ''})}")

    def _content(self, bad_starts: Sequence[str] = ()) -> FreeText:
        lark, markup, syntax = self.lark, self.lark.markup, self.syntax
        written, reasoning = markup.calls.written, markup.reasoning
        leads = [lead for each in syntax.calls_in_content for lead in each.leads]
        banned = [each for lead in leads for each in lark.containing(lead)]
        # A model that may not call must not write a call as text either.
        if not syntax.tools and written.begins == "at its lead":
            banned += [f"{ANY} {quoted(lead)} {REST}" for lead in written.leads]
        for start in (*bad_starts, *([reasoning.open] if reasoning else []), *syntax.noise):
            banned += lark.starting_with(start)
        named = [each for each in syntax.calls_in_content if each.begins == "at its name"]
        first = [each for each in syntax.call_syntaxes if each.begins == "before content"]
        heads = repr([(s.opening, s.heads) for s in (written, *markup.calls.variants)])
        # The parser drops a control token that is out of place, so the model may write one.
        strays = [m for m in markup.markers if markup.begins_with_control(m) and m not in heads]
        return FreeText(
            lark,
            banned,
            at_start=self.calls.false_starts(first, after_lead=False),
            mentions=[*(lead for each in named for lead in each.leads), *strays],
            after_mentions=self.calls.false_starts(named, after_lead=True),
        )

    @cached_property
    def _wrapper_opening(self) -> str:
        calls = self.lark.markup.calls
        opens = calls.content_opens if calls.wraps_all_content else ()
        return self.lark.rule(either(self.lark.phrase(f"^{x}") for x in opens)) if opens else ""

    def _answer(self, output: OutputFormat) -> str:
        kind, value = output.kind, output.value
        if kind == "json":
            values = ValueGrammar(self.lark, ValueSpelling(exact=True), output.param, strict=True)
            return values.value(SchemaNode.of(tidy(value, output.param)))
        if kind == "choice":
            kind, value = "regex", "|".join(map(escape_regex, value))
        return self.lark.subgrammar(kind, value, output.param, strict=True)
