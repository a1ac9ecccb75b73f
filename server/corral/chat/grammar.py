"""The grammar of a whole reply: any reasoning, then words, an answer in a format, or calls."""

from collections.abc import Sequence

from corral.chat import schemas
from corral.chat.argument_grammar import ArgumentGrammar
from corral.chat.conversation import OutputFormat, Tool, ToolChoice
from corral.chat.formats import GENERIC
from corral.chat.lark import SPACE, Lark, either, escape_regex, quoted
from corral.chat.parser import Syntax
from corral.chat.wire import Wire
from corral.protocol import Grammar

MOST_CALLS = 32
"""In one reply. A small model that has begun to repeat itself would otherwise never stop."""


def reply_grammar(
    syntax: Syntax,
    tools: Sequence[Tool] = (),
    choice: ToolChoice = ToolChoice(),  # noqa: B008 (it is frozen)
    output: OutputFormat | None = None,
    opening: str = "",
) -> Grammar:
    """`tools` are those that may be called, and `opening` is what the prompt holds of the reply."""
    return _ReplyGrammar(syntax, tools, choice, output).build(opening)


def answer_grammar(output: OutputFormat) -> Grammar:
    """For a raw prompt, whose continuation is the answer and nothing else."""
    return reply_grammar(Syntax(Wire(GENERIC, None, {}), {}, has_format=True), output=output)


class _ReplyGrammar:
    def __init__(
        self, syntax: Syntax, tools: Sequence[Tool], choice: ToolChoice, output: OutputFormat | None
    ) -> None:
        self.syntax, self.tools, self.choice, self.output = syntax, tools, choice, output
        self.wire = syntax.wire
        self.reasoning = self.wire.reasoning if syntax.may_think else None
        self.lark = Lark(self.wire)

    def build(self, opening: str) -> Grammar:
        lark = self.lark
        rests = self._calls_after_triggers() if self.tools else {}
        calls = either(f"{lark.spaced(trigger)} {rest}" for trigger, rest in rests.items())
        if self.choice.mode == "required":
            body = [calls]
        elif self.output:
            body = [f"{self._opened()} {self._answer(self.output)}", *[calls] * bool(rests)]
        else:
            body = self._words_or_calls(rests, calls)
        return lark.grammar(f"{self._reasoning()} {either(body)}", opening)

    def _reasoning(self) -> str:
        if not self.reasoning:
            return ""
        lark, close = self.lark, self.reasoning.close
        opening = lark.spaced(self.reasoning.open)
        # Free words take newlines in themselves; the lexer could not tell who is to have them.
        gap = r"/\n{1,4}/?" if self.output and not self.tools else ""
        return f"({opening} {lark.up_to(lark.without([close]), close)} {gap})?"

    def _words_or_calls(self, rests: dict[str, str], calls: str) -> list[str]:
        lark, triggers, wrapper = self.lark, self.syntax.triggers, self.wire.calls.wrapper
        if wrapper and wrapper.required:
            words = lark.without([wrapper.close])
            closed = f"{self._opened()} {lark.up_to(words, wrapper.close)}"
            return [f"{self._opened()} {words}", closed, *[f"({closed})? {calls}"] * bool(rests)]
        starts = [self.reasoning.open] if self.reasoning else []
        if self.syntax.anchored:
            return [lark.without([], starts + triggers), *[calls] * bool(rests)]
        words = lark.without(triggers, starts)
        return [words, *(f"{lark.up_to(words, trigger)} {rest}" for trigger, rest in rests.items())]

    def _opened(self) -> str:
        wrapper = self.wire.calls.wrapper
        return either(map(self.lark.spaced, wrapper.opens)) if wrapper and wrapper.required else ""

    def _answer(self, output: OutputFormat) -> str:
        kind, value = output.kind, output.value
        if kind == "json":
            value = schemas.tidy(value, output.param)
        elif kind == "choice":
            kind, value = "regex", "|".join(map(escape_regex, value))
        return self.lark.subgrammar(kind, value, output.param, strict=True)

    def _calls_after_triggers(self) -> dict[str, str]:
        """For each trigger, all that follows it."""
        lark, calls, heads = self.lark, self.wire.calls, self.syntax.heads
        tail = lark.template(calls.tail)
        bodies = {
            tool.name: lark.rule(
                f"{ArgumentGrammar(lark, tool, self.syntax.tools[tool.name]).expression()} {tail}"
            )
            for tool in self.tools
        }

        def call(templates: Sequence[str]) -> str:
            return lark.rule(
                either(
                    f"{lark.template(template, {'$name': quoted(name)})} {body}"
                    for template in templates
                    for name, body in bodies.items()
                )
            )

        more = ""
        if self.choice.parallel and calls.separator is not None:
            more = f"{call([calls.separator + head for head in heads])}{{0,{MOST_CALLS - 1}}}"
        ending = f"{more} {lark.template(calls.closing)}"
        if more and not calls.closing and calls.separator == "~":
            ending += SPACE  # or a model that ends its last call with a newline must make another
        rests: dict[str, list[str]] = {}
        for head in heads:
            trigger = self.wire.trigger(head)
            rests.setdefault(trigger, []).append((calls.opening + head).removeprefix(trigger))
        return {trigger: lark.rule(f"{call(rest)} {ending}") for trigger, rest in rests.items()}
