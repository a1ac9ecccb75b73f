"""From GBNF to Lark with the same sentences.

GBNF has no lexer. llguidance is fast only within a lexeme, and its lexer is greedy: it never ends
one lexeme where another can go on. So lexemes start as large as they can be, and those that could
take a character from a neighbour are broken up until none can.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from corral.chat.grammar.gbnf_syntax import (
    Alternatives,
    Characters,
    Expression,
    Repeat,
    RuleName,
    Series,
    TokenLiteral,
    names,
    parse,
    parts,
)

_MOST_STEPS = 1_000_000
"""The steps of the search for greedy lexemes. Past them, each character is a lexeme of its own."""


def gbnf_to_lark(text: str) -> str:
    """Raises ValueError."""
    rules = parse(text)
    lexemes = _regular(rules)
    if rules["root"] not in lexemes:
        try:
            search = _GreedySearch(rules, lexemes)
            while greedy := search.greedy_lexemes():
                lexemes -= greedy
        except (_TooLong, RecursionError):
            lexemes = {each for each in lexemes if isinstance(each, Characters)}
    return _LarkWriter(rules, lexemes).lark()


def _regular(rules: Mapping[str, Expression]) -> set[Expression]:
    """The expressions that lead to no recursion and to no token."""
    regular: set[Expression] = set()

    def visit(expression: Expression) -> None:
        inner = parts(expression)
        for part in inner:
            visit(part)
        if isinstance(expression, RuleName):
            inner = [rules[expression.name]]
        if regular.issuperset(inner) and not isinstance(expression, TokenLiteral):
            regular.add(expression)

    order = TopologicalSorter({name: set(names(body)) for name, body in rules.items()})
    with suppress(CycleError):  # It still gives the rules that lead to no cycle.
        order.prepare()
    while ready := order.get_ready():
        for name in ready:
            visit(rules[name])
        order.done(*ready)
    for body in rules.values():
        visit(body)
    return regular


class _TooLong(Exception):
    pass


@dataclass(eq=False)
class _State:
    after: list["_State"] = field(default_factory=list)
    reads: list[int] | None = None
    """Classes of characters. None for a state that is passed without reading."""
    lexeme: Expression | None = None
    ends_lexeme: bool = False


class _GreedySearch:
    """Runs an automaton that allows all that the grammar does, by forgetting counts and stacks."""

    def __init__(self, rules: Mapping[str, Expression], lexemes: set[Expression]) -> None:
        self._rules, self._lexemes = rules, lexemes
        ranges = (r for each in lexemes if isinstance(each, Characters) for r in each.ranges)
        self._bounds = sorted({bound for low, high in ranges for bound in (low, high + 1)})
        self._steps = 0
        self._entries: dict[str, _State] = {}
        self._exits: dict[str, _State] = {}

    def greedy_lexemes(self) -> set[Expression]:
        self._entries = {name: _State() for name in self._rules}
        self._exits = {name: _State() for name in self._rules}
        for name, body in self._rules.items():
            self._entries[name].after.append(self._build(body, self._exits[name], None))
        greedy: set[Expression] = set()
        pending = [frozenset([self._entries["root"]])]
        seen = set(pending)
        while pending:
            going_on, beginning = self._moves(pending.pop())
            for character in going_on.keys() & beginning.keys():
                greedy.update(state.lexeme for state in going_on[character] if state.lexeme)
            reached = {frozenset(states) for states in (beginning | going_on).values()}
            pending += reached - seen
            seen |= reached
        return greedy

    def _moves(self, states: frozenset[_State]) -> list[dict[int, list[_State]]]:
        """The states that can read each character next: within a lexeme, and in a new one."""
        moves: list[dict[int, list[_State]]] = [defaultdict(list), defaultdict(list)]
        pending = [(after, state.lexeme is None) for state in states for after in state.after]
        seen = set()
        while pending:
            state, anew = step = pending.pop()
            if step not in seen:
                seen.add(step)
                self._spend(1 + len(state.reads or ()))
                if state.reads is None:
                    pending += [(after, anew or state.ends_lexeme) for after in state.after]
                for character in state.reads or ():
                    moves[anew][character].append(state)
        return moves

    def _build(self, expression: Expression, then: _State, lexeme: Expression | None) -> _State:
        self._spend(4)
        if lexeme is None and expression in self._lexemes:
            lexeme, then = expression, _State([then], ends_lexeme=True)
        match expression:
            case Characters(ranges):
                reads = list(self._classes(ranges))
                self._spend(len(reads))
                return _State([then], reads, lexeme)
            case TokenLiteral():
                return _State([then], [-1])
            case RuleName(name) if lexeme:
                return self._build(self._rules[name], then, lexeme)
            case RuleName(name):
                self._exits[name].after.append(then)
                return self._entries[name]
            case Series(items):
                for item in reversed(items):
                    then = self._build(item, then, lexeme)
                return then
            case Alternatives(items):
                return _State([self._build(item, then, lexeme) for item in items])
            case Repeat(item, least, most):
                again = _State([then])
                once = self._build(item, again, lexeme)
                again.after += [once] * (most != 1)
                return once if least else _State([once, then])

    def _classes(self, ranges: tuple[tuple[int, int], ...]) -> Iterator[int]:
        for low, high in ranges:
            yield from range(bisect_left(self._bounds, low), bisect_left(self._bounds, high + 1))

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise _TooLong


class _LarkWriter:
    def __init__(self, rules: Mapping[str, Expression], lexemes: set[Expression]) -> None:
        self._rules, self._lexemes = rules, lexemes
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._terminals: dict[str, str] = {}

    def lark(self) -> str:
        lines = [f"start: r{self._numbers['root']}"]
        regular = _regular(self._rules)
        for number, body in enumerate(self._rules.values()):
            lines.append(f"r{number}: {self._write(body, in_lexeme=False)}")
            if body in regular:
                lines.append(f"R{number}: {self._write(body, in_lexeme=True)}")
        return "\n".join([*lines, *(f"{name}: {body}" for body, name in self._terminals.items())])

    def _write(self, expression: Expression, *, in_lexeme: bool) -> str:
        if not in_lexeme and expression in self._lexemes:
            body = self._write(expression, in_lexeme=True)
            return self._terminals.setdefault(body, f"T{len(self._terminals)}")
        inner = [self._write(part, in_lexeme=in_lexeme) for part in parts(expression)]
        match expression:
            case Characters(ranges):
                listed = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
                return f"/[{listed}]/" if ranges else r"/[^\s\S]/"
            case TokenLiteral(lark):
                return lark
            case RuleName(name):
                return f"{'R' if in_lexeme else 'r'}{self._numbers[name]}"
            case Series():
                return " ".join(inner) or '""'
            case Alternatives():
                return f"({' | '.join(inner)})"
            case Repeat(_, least, most):
                return '""' if most == 0 else f"({inner[0]}){{{least},{most or ''}}}"
