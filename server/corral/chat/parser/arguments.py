"""From a call's arguments in any syntax to JSON, as they arrive.

The grammar has already held them to their syntax, so nothing here looks for mistakes.
"""

import ast
import json
import re
import warnings
from collections.abc import Collection
from contextlib import suppress

from corral.chat.parser.cursor import Cursor, Emit, Waiting
from corral.chat.tools.markup import Markup, key_pattern
from corral.chat.tools.notation import (
    BARE_CHARACTER,
    CallSyntax,
    JsonArguments,
    KeywordArguments,
    QuotedArguments,
    TaggedArguments,
)
from corral.chat.tools.properties import Properties
from corral.chat.tools.schemas.node import SchemaNode, json_types
from corral.chat.tools.schemas.text import NULLS
from corral.chat.tools.tagged import TaggedValue
from corral.text.markers import TAG

_PUNCTUATION = {"{": "{", "}": "}", "[": "[", "]": "]", ",": ", ", ":": ": "}
_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1}
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_JSON_ESCAPES = set('"\\/bfnrtu')
_KEY_ENDS = re.compile(r'[=<>")]')
_KEY_SUFFIXES = ("=", ">", '">')
_SIGN = re.compile(r"""[{}\[\],:"']""")
_WORD = re.compile(rf"(?:(?!{TAG}){BARE_CHARACTER})++(?=([\s,:)}}\]<{TAG}]))")
_OPEN, _COLON = re.compile(r"\{"), re.compile(":")


class ArgumentReader:
    def __init__(self, markup: Markup, syntax: CallSyntax, cursor: Cursor, emit: Emit) -> None:
        self._markup = markup
        self._cursor = cursor
        self._emit = emit
        self._syntax = arguments = syntax.arguments
        self._tails = [re.compile(markup.pattern(tail)) for tail in syntax.tails]
        self._tokens, self._quote = [_SIGN, _WORD], None
        if isinstance(arguments, QuotedArguments):
            self._quote = markup.tag(arguments.quote)
            self._tokens.append(re.compile(re.escape(self._quote)))
        self._before_key = "{"

    def read(self, parameters: SchemaNode) -> Waiting[None]:
        """Read the arguments and the call's tail."""
        props = Properties(parameters)
        match self._syntax:
            case JsonArguments() | QuotedArguments():
                yield from self._object(props)
            case TaggedArguments() as tags:
                opening = self._markup.pattern(tags.open, props.keys)
                while found := (yield from self._next_key(opening, props)):
                    yield from self._tagged(tags, found, props)
            case KeywordArguments():
                opening = rf"(?:,(?: |\n[ \t]*)?)?{key_pattern(props.keys)}="
                while found := (yield from self._next_key(opening, props)):
                    yield from self._argument(found["key"], props)
        self._emit("{}" if self._before_key == "{" else "}")
        if isinstance(self._syntax, JsonArguments | QuotedArguments):
            yield from self._cursor.match(*self._tails)

    def _object(self, props: Properties) -> Waiting[None]:
        cursor = self._cursor
        yield from cursor.match(_OPEN)
        while True:
            yield from cursor.skip()
            if (sign := (yield from cursor.accept(["}", ","]))) == "}":
                return
            if not sign:
                pieces: list[str] = []
                yield from self._value(pieces.append)
                yield from cursor.match(_COLON)
                yield from self._argument(str(_decoded("".join(pieces))), props)

    def _next_key(self, opening: str, props: Properties) -> Waiting[re.Match[str] | None]:
        """The opening of the next argument, or None once the call's tail has been read."""
        key = re.compile(opening)
        # The start of a key that holds a delimiter could pass for a whole key, or for the tail.
        awkward = filter(_KEY_ENDS.search, props.keys)
        whole = [each + end for each in awkward for end in _KEY_SUFFIXES]
        found = yield from self._cursor.match(key, *self._tails, whole=whole)
        return found if found.re is key else None

    def _argument(self, key: str, props: Properties) -> Waiting[None]:
        yield from self._cursor.skip()
        if not (key in props.omissible and (yield from self._cursor.accept(NULLS))):
            self._emit_key(key)
            yield from self._value(self._emit)

    def _emit_key(self, key: str) -> None:
        self._emit(f"{self._before_key}{json.dumps(key, ensure_ascii=False)}: ")
        self._before_key = ", "

    def _tagged(
        self, tags: TaggedArguments, opening: re.Match[str], props: Properties
    ) -> Waiting[None]:
        cursor, key, close = self._cursor, opening["key"], self._markup.tag(tags.close)
        value = TaggedValue.of(props.spelling(key))
        if value.structures:
            yield from cursor.settle([re.compile(r"\Z")])
        brackets = tuple(bracket for bracket, _ in value.structures)
        if not value.text or cursor.unread.lstrip().startswith(brackets):
            yield from self._argument(key, props)
            yield from cursor.match(re.compile(re.escape(close)))
            return
        omitted = bool(value.text.choices) and key in props.omissible
        nulls = [n for n in NULLS if n not in value.text.choices] if omitted else value.text.nulls
        before, after = tags.padding or ("", "")
        if before and before == after and (yield from cursor.accept([before + close])):
            cursor.unread = close + cursor.unread  # One line break serves as both paddings.
        padded = yield from cursor.accept([before] if before else [])
        ends = [after + close] if padded else [after + close, close]
        if (yield from cursor.accept([null + end for null in nulls for end in ends])):
            if not omitted:
                self._emit_key(key)
                self._emit("null")
            return
        self._emit_key(key)
        if value.types and opening.groupdict().get("kind") not in ("true", "string"):
            pieces: list[str] = []
            cursor.drop((yield from cursor.until(ends, pieces.append)))
            self._emit(_as_json("".join(pieces), value.types))
        else:
            yield from self._plain_text(ends, self._emit)

    def _value(self, emit: Emit) -> Waiting[None]:
        """One value, in JSON or with the bare keys, quotes and constants of the other syntaxes."""
        depth = 0
        while True:
            found = yield from self._cursor.match(*self._tokens)
            token = found[0]
            depth += _DEPTHS.get(token, 0)
            if token in _PUNCTUATION:
                emit(_PUNCTUATION[token])
            elif token in "\"'":
                yield from self._escaped_text(token, emit)
            elif token == self._quote:
                yield from self._plain_text([token], emit)
            else:
                emit(f'"{token}"' if found[1] == ":" else _PYTHON.get(token, token))
            if not depth:
                return

    def _escaped_text(self, mark: str, emit: Emit) -> Waiting[None]:
        """A backslash that begins no escape stands for itself, as in a regular expression."""
        emit('"')
        while (yield from self._cursor.until((mark, "\\"), _escaping(emit))) == "\\":
            escape = yield from self._cursor.take(2)
            if escape[1] in _JSON_ESCAPES:
                emit(escape)
            else:
                _escaping(emit)("'" if escape[1] == "'" else escape)
        self._cursor.drop(mark)
        emit('"')

    def _plain_text(self, ends: list[str], emit: Emit) -> Waiting[None]:
        emit('"')
        self._cursor.drop((yield from self._cursor.until(ends, _escaping(emit))))
        emit('"')


def _escaping(emit: Emit) -> Emit:
    return lambda text: emit(json.dumps(text, ensure_ascii=False)[1:-1])


def _decoded(written: str) -> object:
    """The value that the text spells in JSON or in Python, or else the text itself."""
    for decode in (json.loads, ast.literal_eval):
        errors = ValueError, TypeError, SyntaxError, RecursionError, MemoryError
        with suppress(*errors), warnings.catch_warnings(action="ignore"):
            value = decode(written)
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
            if not isinstance(value, tuple):  # To Python, any text with a comma could be one.
                return value
    return written


def _as_json(written: str, types: Collection[str]) -> str:
    value = _decoded(written.strip())
    is_typed = not isinstance(value, str) and not json_types(value).isdisjoint(types)
    return json.dumps(value if is_typed else written, ensure_ascii=False)
