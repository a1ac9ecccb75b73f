"""Reading a client's JSON, at a cost that has a bound.

The parser and the validator keep the interpreter to themselves until they return, so what they
are given is measured first.
"""

import codecs
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import msgspec

from corral.errors import InvalidRequest, TooLarge
from corral.service.memory import BODY_COPIES

JsonText: TypeAlias = bytes | bytearray

MOST_DEPTH = 128
MOST_VALUES = 2**21
MOST_CONTAINERS = 2**18
MOST_FIELDS = 2**19

_VALUE_BYTES, _CONTAINER_BYTES, _FIELD_BYTES = 64, 640, 64
"""The memory that each takes once it is parsed and validated."""
_WIDEST_CHARACTER = 4
"""One emoji makes Python give this many bytes to every character of its string."""
_STEP_BYTES = 2**18
_COLLECTIONS = {"list", "tuple", "set", "frozenset", "dict"}
_SURROGATES = re.compile(
    rb"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(\\u[dD][89a-fA-F][\da-fA-F]{2}|\xed[\xa0-\xbf][\x80-\xbf])"
)
"""The group matches a lone surrogate. The other forms skip escaped backslashes and whole pairs."""


class Shape(NamedTuple):
    """An upper bound on what a JSON text holds."""

    size: int = 0
    wide_bytes: int = 0
    """The size of the strings that go beyond ASCII."""
    values: int = 0
    containers: int = 0
    fields: int = 0

    @property
    def memory(self) -> int:
        text = BODY_COPIES * self.size + _WIDEST_CHARACTER * self.wide_bytes
        members = _VALUE_BYTES * self.values + _FIELD_BYTES * self.fields
        return text + members + _CONTAINER_BYTES * self.containers


def measure(text: JsonText) -> Shape:
    """A short text is measured as if its strings' commas and brackets were JSON's own."""
    if len(text) <= _STEP_BYTES:
        return _shape(len(text), len(text) if _is_wide(text) else 0, text)
    outline, wide_bytes, strings = bytearray(), 0, 0
    length, wide = 0, False
    for piece, in_string, ends in _pieces(text):
        if not in_string:
            outline += piece
            continue
        length, wide = length + len(piece), wide or _is_wide(piece)
        if ends:
            wide_bytes += length if wide else 0
            length, wide, strings = 0, False, strings + 1
            _check_count(strings - MOST_FIELDS - 2, MOST_VALUES, "values")
    shape = _shape(len(text), wide_bytes, outline)
    _check_count(shape.values, MOST_VALUES, "values")
    _check_count(shape.containers, MOST_CONTAINERS, "arrays and objects")
    _check_count(shape.fields, MOST_FIELDS, "fields")
    return shape


def parse(body: bytearray, shape: Shape) -> Any:
    try:
        try:
            value = _decode(body)
        except ValueError:
            _mend_surrogates(body)
            value = _decode(body)
    except ValueError as error:
        raise InvalidRequest(f"The request body is not valid JSON: {error}.") from None
    except RecursionError:
        raise _too_deep() from None
    if shape.containers > MOST_DEPTH:
        _check_depth(value)
    return value


def fail_fast(schema: object) -> None:
    """Make the collections in a pydantic core schema report one faulty item, not millions."""
    if isinstance(schema, dict):
        if isinstance(kind := schema.get("type"), str) and kind in _COLLECTIONS:
            schema["fail_fast"] = True
        if kind != "model" or not schema["cls"].__pydantic_complete__:
            fail_fast(
                [part for name, part in schema.items() if name not in ("default", "metadata")]
            )
    elif isinstance(schema, list | tuple):
        for part in schema:
            fail_fast(part)


def _decode(body: bytearray) -> Any:
    """Unlike the standard parser, this one refuses NaN and lone surrogates."""
    start = len(codecs.BOM_UTF8) if body.startswith(codecs.BOM_UTF8) else 0
    return msgspec.json.decode(memoryview(body)[start:])


def _mend_surrogates(body: bytearray) -> None:
    """JavaScript leaves half an emoji where it cuts a text. Each half becomes U+FFFD, in place."""
    for found in _SURROGATES.finditer(body):
        if half := found[1]:
            body[found.start() : found.end()] = rb"\ufffd" if half.isascii() else "\ufffd".encode()


def _shape(size: int, wide_bytes: int, outline: JsonText) -> Shape:
    containers = outline.count(b"[") + outline.count(b"{")
    return Shape(size, wide_bytes, outline.count(b","), containers, outline.count(b":"))


def _is_wide(text: JsonText) -> bool:
    return not text.isascii() or b"\\u" in text


def _pieces(text: JsonText) -> Iterator[tuple[JsonText, bool, bool]]:
    """The pieces between quotes, each with whether it is in a string and whether a quote ends it.

    The text is taken in steps, so that it is never copied whole and other threads get to run.
    """
    in_string, escape = False, b""
    for start in range(0, len(text), _STEP_BYTES):
        step = (escape + text[start : start + _STEP_BYTES]).replace(b"\\\\", b"  ")
        escape = b"\\" if step.endswith(b"\\") else b""
        *ended, last = step.removesuffix(escape).replace(b'\\"', b"  ").split(b'"')
        for piece in ended:
            yield piece, in_string, True
            in_string = not in_string
        yield last, in_string, False


def _check_depth(value: object) -> None:
    level: list[Any] = [[value]]
    for _ in range(MOST_DEPTH + 1):
        members = (each.values() if type(each) is dict else each for each in level)
        level = [each for inner in members for each in inner if type(each) in (dict, list)]
        if not level:
            return
    raise _too_deep()


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise TooLarge(f"The request body is over the limit of {most:,} JSON {what}.")


def _too_deep() -> InvalidRequest:
    return InvalidRequest(f"The request body is nested deeper than {MOST_DEPTH} levels.")
