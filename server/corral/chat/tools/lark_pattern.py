"""A client's Lark grammar as one regular expression.

A tool's input is written inside a call, often as a JSON string. llguidance can hold such a string
to a pattern but not to a grammar, and a grammar whose rules do not recurse is a pattern.
"""

import json
import re
from collections import deque
from graphlib import CycleError, TopologicalSorter

from corral.chat.tools.schemas import MOST_CHARACTERS
from corral.chat.tools.schemas.patterns import escape_regex

_TOKEN = re.compile(
    r"""(?P<blank>[ \t\r]+|(?://|\#)[^\n]*|\n(?=\s*\|)|->[ \t]*\w+)
    |"(?:[^"\\\n]|\\.)*"(?:i\b)?|/(?:[^/\\\n]|\\.)+/[imslux]*
    |~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{[\d, ]+\}|\.\.|%?\w+(?:\.\w+)?|(?s:.)""",
    re.VERBOSE,
)
_NAME = re.compile(r"[A-Za-z_]\w*")
_CONTROLS = str.maketrans({"\n": r"\n", "\r": r"\r", "\t": r"\t"})
_BRACKETS = {"(": (")", ""), "[": ("]", "?")}

_DECIMAL = r"([0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = "[eE][+-]?[0-9]+"
_FLOAT = f"([0-9]+{_EXPONENT}|{_DECIMAL}({_EXPONENT})?)"
_NUMBER = f"({_FLOAT}|[0-9]+)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": _NUMBER,
    "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
    "SQL_COMMENT": r"--[^\n]*",
}
"""The terminals that `%import common` has."""


def lark_pattern(grammar: str) -> str:
    """A pattern for the grammar's whole sentences. A ValueError says why there is none."""
    definitions, ignored = _definitions(grammar)
    patterns, room = dict(_COMMON), MOST_CHARACTERS
    gap = ""

    def write(name: str) -> None:
        nonlocal room
        for each in _in_order(name, definitions):
            if each in definitions:
                is_rule = each.lstrip("_")[:1].islower()
                reader = _DefinitionReader(definitions[each], patterns, gap * is_rule, room)
                patterns[each] = reader.up_to("\n")
                room -= len(patterns[each])
            elif each not in patterns:
                raise ValueError(f"it does not define {each[:64]}")

    if ignored:
        definitions["IGNORED "] = ignored[1:]
        write("IGNORED ")
        gap = f"({patterns['IGNORED ']})*"
    write("start")
    return gap + patterns["start"]


def _definitions(grammar: str) -> tuple[dict[str, list[str]], list[str]]:
    """The tokens of each rule and terminal, and those of what is ignored, each after a `|`."""
    lines: list[list[str]] = [[]]
    for found in _TOKEN.finditer(grammar):
        if found[0] == "\n" and not found["blank"]:
            lines.append([])
        elif not found["blank"]:
            lines[-1].append(found[0])
    definitions: dict[str, list[str]] = {}
    ignored: list[str] = []
    for line in filter(None, lines):
        match line[1:] if line[0] in "?!" else line:
            case ["%import", source, *_] if source.partition(".")[0] == "common":
                pass
            case ["%ignore", *tokens]:
                ignored += ["|", *tokens]
            case [name, ":", *tokens] if name not in definitions:
                definitions[name.partition(".")[0]] = tokens  # A priority only picks among parses.
            case _:
                raise ValueError(f"the line `{' '.join(line)[:200]}` is not supported")
    return definitions, ignored


def _in_order(name: str, definitions: dict[str, list[str]]) -> list[str]:
    """All that `name` uses, each after what it uses in turn."""
    uses: dict[str, list[str]] = {}
    pending = [name]
    while pending:
        if (each := pending.pop()) not in uses:
            uses[each] = list(filter(_NAME.fullmatch, definitions.get(each, ())))
            pending += uses[each]
    try:
        return list(TopologicalSorter(uses).static_order())
    except CycleError as error:
        message = f"the rule {error.args[1][0][:64]} recurses. Write it with * or + instead"
        raise ValueError(message) from error


class _DefinitionReader:
    """Reads one definition. `gap` is what may follow each of its terminals."""

    def __init__(self, tokens: list[str], patterns: dict[str, str], gap: str, room: int) -> None:
        self._tokens = deque([*tokens, "\n"])
        self._patterns, self._gap, self._room = patterns, gap, room

    def up_to(self, end: str) -> str:
        branches = [""]
        while (token := self._tokens.popleft()) != end:
            if token == "|":
                branches.append("")
            else:
                item, count = self._item(token), self._count()
                branches[-1] += f"({item}){count}" if count else item
        return f"({'|'.join(branches)})" if branches[1:] else branches[0]

    def _item(self, token: str) -> str:
        if token in _BRACKETS:
            end, count = _BRACKETS[token]
            return f"({self.up_to(end)}){count}" if count else self.up_to(end)
        is_rule = token.lstrip("_")[:1].islower()
        item = self._leaf(token) + ("" if is_rule else self._gap)
        self._room -= len(item)
        if self._room < 0:
            raise ValueError(f"written out, it is longer than {MOST_CHARACTERS:,} characters")
        return item

    def _leaf(self, token: str) -> str:
        if token in self._patterns:
            return self._patterns[token]
        body, quote, flags = token[1:].rpartition(token[0])
        if quote == "/":
            if flags := "".join(flag for flag in flags if flag in "isx"):
                return f"(?{flags}:{body})"
            return f"({body})" if "|" in body or "(?" in body else body
        if quote != '"':
            raise ValueError(f"it has an unexpected {token[:64]!r}")
        text = _literal(token.removesuffix("i"))
        if self._tokens[0] == ".." and self._tokens[1].startswith('"'):
            self._tokens.popleft()
            return f"[{text}-{_literal(self._tokens.popleft())}]"
        return f"(?i:{text})" if flags else text

    def _count(self) -> str:
        token = self._tokens[0]
        if token not in ("?", "*", "+") and not (token[0] in "~{" and token[1:]):
            return ""
        count = self._tokens.popleft().replace(" ", "").replace("{,", "{0,")
        return f"{{{count[1:].replace('..', ',')}}}" if count[0] == "~" else count


def _literal(token: str) -> str:
    text = json.loads(re.sub(r"\\(x|.)", lambda m: r"\u00" if m[1] == "x" else m[0], token))
    return escape_regex(text).translate(_CONTROLS)
