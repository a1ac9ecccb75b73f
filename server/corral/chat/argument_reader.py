"""From a call's arguments in any syntax to JSON, as they arrive.

The grammar has already held them to their syntax, so nothing here looks for mistakes.
"""

import json
import re
from collections.abc import Callable

from corral.chat.cursor import Cursor, Waiting
from corral.chat.formats import Json, Keywords, Quoted, Tagged
from corral.chat.pairs import Pairs
from corral.chat.schemas import Node
from corral.chat.wire import Wire, key_pattern
from corral.markers import TAG

_PUNCTUATION = {"{": "{", "}": "}", "[": "[", "]": "]", ",": ", ", ":": ": "}
_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1}
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_KEY_ENDS = re.compile(r'[=<>")]')
_ENDINGS = ("=", ">\n", '">')
_SIGN = re.compile(r"""[{}\[\],:"']""")
_WORD = re.compile(rf"[\w.+$-]+(?=([\s,:)}}\]<{TAG}]))")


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
                pairs = Pairs(parameters)
                yield from self._pairs(pairs, self._wire.pattern(opening, pairs.keys), close)
            case Keywords():
                pairs = Pairs(parameters)
                yield from self._pairs(pairs, f"(?:, )?{key_pattern(pairs.keys)}=", None)

    def _pairs(self, pairs: Pairs, opening: str, close: str | None) -> Waiting[None]:
        before, key, cursor = "{", re.compile(opening), self._cursor
        # The start of such a key could pass for a whole one, or for the tail.
        awkward = [each + end for each in pairs.keys if _KEY_ENDS.search(each) for end in _ENDINGS]
        while (found := (yield from cursor.match(key, self._tail, whole=awkward))).re is key:
            self._emit(f"{before}{json.dumps(found[1], ensure_ascii=False)}: ")
            before = ", "
            if close is None:
                yield from self._value()
            else:
                is_text = found.groupdict().get("is_text") == "true"
                schema = pairs.spelling(found[1])
                yield from self._tagged_value(schema, self._wire.tag(close), is_text)
        self._emit("{}" if before == "{" else "}")

    def _tagged_value(self, schema: Node, close: str, is_text: bool) -> Waiting[None]:
        cursor = self._cursor
        if not (text := schema.text()):
            yield from self._value()
            yield from cursor.match(re.compile(re.escape(close.lstrip())))
            return
        if text.untyped and not is_text:
            pieces: list[str] = []
            cursor.drop((yield from cursor.until([close], pieces.append)))
            self._emit(_as_json("".join(pieces)))
            return
        nulls = [null + close for null in text.nulls]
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


def _as_json(written: str) -> str:
    """For a value of no set type: JSON if it is that, and otherwise text."""
    try:
        value = json.loads(_PYTHON.get(written, written))
        return json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return json.dumps(written, ensure_ascii=False)
