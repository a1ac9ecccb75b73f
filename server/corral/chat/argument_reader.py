"""From a call's arguments in any syntax to JSON, as they arrive.

The grammar has already held them to their syntax, so nothing here looks for mistakes.
"""

import json
import re
from collections.abc import Callable

from corral.chat.cursor import Cursor, Waiting
from corral.chat.formats import Json, Keywords, Quoted, Tagged
from corral.chat.schemas import Node
from corral.chat.wire import Wire
from corral.markers import TAG

NULLS = ("null", "None")
"""How a missing value is written where text needs no quotes."""

_PUNCTUATION = {"{": "{", "}": "}", "[": "[", "]": "]", ",": ", ", ":": ": "}
_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1}
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_SIGN = re.compile(r"""[{}\[\],:"']""")
_WORD = re.compile(rf"[\w.+$-]+(?=([\s,:)}}\]<{TAG}]))")
_KEYWORD = re.compile(r"(?:, )?([^=()]+)=")


class ArgumentReader:
    def __init__(self, wire: Wire, cursor: Cursor, emit: Callable[[str], None]) -> None:
        self._wire = wire
        self._cursor = cursor
        self._emit = emit
        self._syntax = syntax = wire.calls.arguments
        self._tail = re.compile(wire.pattern(wire.calls.tail))
        self._quote = wire.tag(syntax.quote) if isinstance(syntax, Quoted) else None
        self._tokens = [_SIGN, _WORD]
        if self._quote:
            self._tokens.append(re.compile(re.escape(self._quote)))

    def read(self, parameters: Node) -> Waiting[None]:
        """Read the arguments and the call's tail."""
        match self._syntax:
            case Json() | Quoted():
                yield from self._value()
                yield from self._cursor.match(self._tail)
            case Tagged(opening, close):
                yield from self._pairs(parameters, re.compile(self._wire.pattern(opening)), close)
            case Keywords():
                yield from self._pairs(parameters, _KEYWORD, None)

    def _pairs(self, parameters: Node, key: re.Pattern[str], close: str | None) -> Waiting[None]:
        before = "{"
        while (found := (yield from self._cursor.match(self._tail, key))).re is key:
            self._emit(f"{before}{json.dumps(found[1], ensure_ascii=False)}: ")
            before = ", "
            if close is None:
                yield from self._value()
            else:
                yield from self._tagged_value(parameters.argument(found[1]), self._wire.tag(close))
        self._emit("{}" if before == "{" else "}")

    def _tagged_value(self, schema: Node, close: str) -> Waiting[None]:
        cursor = self._cursor
        if not (text := schema.text()):
            yield from self._value()
            yield from cursor.match(re.compile(re.escape(close.lstrip())))
            return
        nulls = [null + close for null in NULLS] if text.nullable else []
        while any(null.startswith(cursor.unread) and null != cursor.unread for null in nulls):
            if cursor.ended:
                break
            yield
        if null := next(filter(cursor.unread.startswith, nulls), None):
            cursor.drop(null)
            self._emit("null")
        else:
            yield from self._plain_text(close)

    def _value(self) -> Waiting[None]:
        """One value, in JSON or with the bare keys, quotes and constants of the other syntaxes."""
        depth = 0
        while True:
            found = yield from self._cursor.match(*self._tokens)
            token = found[0]
            depth += _DEPTHS.get(token, 0)
            if token in _PUNCTUATION:
                self._emit(_PUNCTUATION[token])
            elif token == '"':
                yield from self._json_text()
            elif token == "'":
                yield from self._python_text()
            elif token == self._quote:
                yield from self._plain_text(token)
            else:
                self._emit(f'"{token}"' if found[1] == ":" else _PYTHON.get(token, token))
            if not depth:
                return

    def _json_text(self) -> Waiting[None]:
        self._emit('"')
        while (yield from self._cursor.until(('"', "\\"), self._emit)) == "\\":
            self._emit((yield from self._cursor.take(2)))
        self._emit((yield from self._cursor.take(1)))

    def _python_text(self) -> Waiting[None]:
        self._emit('"')
        while (yield from self._cursor.until(("'", "\\"), self._emit_escaped)) == "\\":
            escaped = (yield from self._cursor.take(2))[1]
            self._emit_escaped(_ESCAPES.get(escaped, escaped))
        self._cursor.drop("'")
        self._emit('"')

    def _plain_text(self, close: str) -> Waiting[None]:
        self._emit('"')
        self._cursor.drop((yield from self._cursor.until([close], self._emit_escaped)))
        self._emit('"')

    def _emit_escaped(self, text: str) -> None:
        self._emit(json.dumps(text, ensure_ascii=False)[1:-1])
