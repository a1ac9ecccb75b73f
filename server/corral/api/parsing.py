"""Reading a client's JSON, at a cost that has a bound.

The parser and the validator keep the interpreter to themselves until they return, so what they
are given is measured first.
"""

import codecs
from typing import Any

import msgspec

from corral.errors import InvalidRequest, TooLarge

MOST_DEPTH = 128
MOST_VALUES = 2**21
MOST_CONTAINERS = 2**18
MOST_FIELDS = 2**19

_BOUNDS = (
    ((b",",), MOST_VALUES, "values"),
    ((b"[", b"{"), MOST_CONTAINERS, "arrays and objects"),
    ((b":",), MOST_FIELDS, "fields"),
)
_COLLECTIONS = {"list", "tuple", "set", "frozenset", "dict"}


def parse(body: bytes) -> Any:
    if len(body) > MOST_CONTAINERS and _excess(body) and (excess := _excess(_outline(body))):
        raise _too_many(*excess)
    try:
        # Unlike the standard parser, this one refuses NaN and lone surrogates.
        value = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise InvalidRequest(f"The request body is not valid JSON: {error}.") from error
    except RecursionError as error:
        raise _too_deep() from error
    if body.count(b"[") + body.count(b"{") > MOST_DEPTH:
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


def _excess(text: bytes) -> tuple[int, str] | None:
    over = ((most, what) for signs, most, what in _BOUNDS if sum(map(text.count, signs)) > most)
    return next(over, None)


def _outline(body: bytes) -> bytes:
    """The text without its strings. Code and prose are full of commas too."""
    most_quotes = 2 * (MOST_VALUES + MOST_FIELDS + 2)
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if plain.count(b'"') > most_quotes:
        raise _too_many(MOST_VALUES, "values")
    return b"".join(plain.split(b'"')[::2])


def _check_depth(value: object) -> None:
    level: list[Any] = [[value]]
    for _ in range(MOST_DEPTH + 1):
        members = (each.values() if type(each) is dict else each for each in level)
        level = [each for inner in members for each in inner if type(each) in (dict, list)]
        if not level:
            return
    raise _too_deep()


def _too_many(most: int, what: str) -> TooLarge:
    return TooLarge(f"The request body is over the limit of {most:,} JSON {what}.")


def _too_deep() -> InvalidRequest:
    return InvalidRequest(f"The request body is nested deeper than {MOST_DEPTH} levels.")
