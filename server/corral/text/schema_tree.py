"""Walking a JSON schema."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_ONE = {"items", "additionalItems", "additionalProperties", "contains", "not", "if", "then", "else"}
_SEVERAL = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions"}

DEFINITIONS = {"$defs", "definitions"}
APPLICATORS = (_ONE | _SEVERAL | _NAMED) - DEFINITIONS
"""The keywords that apply other schemas."""


def rewrite(schema: Any, change: Callable[[dict[str, Any]], None]) -> Any:
    """A copy in which `change` has been applied to every subschema, and to no mere value."""
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NAMED and isinstance(value, Mapping):
            copy[keyword] = {name: rewrite(each, change) for name, each in value.items()}
        elif keyword in _SEVERAL and isinstance(value, list):
            copy[keyword] = [rewrite(each, change) for each in value]
        elif keyword in _ONE:
            copy[keyword] = rewrite(value, change)
    change(copy)
    return copy


def places(schema: Any, pointer: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Every subschema itself, with its JSON pointer."""
    if not isinstance(schema, dict):
        return
    yield pointer, schema
    for keyword, value in schema.items():
        if keyword in _NAMED and isinstance(value, Mapping):
            for name, each in value.items():
                yield from places(each, extend(pointer, keyword, name))
        elif keyword in _SEVERAL and isinstance(value, list):
            for at, each in enumerate(value):
                yield from places(each, extend(pointer, keyword, at))
        elif keyword in _ONE:
            yield from places(value, extend(pointer, keyword))


def extend(pointer: str, *path: str | int) -> str:
    return pointer + "".join("/" + str(s).replace("~", "~0").replace("/", "~1") for s in path)


def follow(root: Any, reference: object) -> Any:
    """What a local `$ref` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    try:
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            root = root[int(name) if isinstance(root, list) else name]
    except (LookupError, TypeError, ValueError):
        return None
    return root


def endless_references(root: Any) -> dict[str, dict[str, Any]]:
    """The subschemas, by pointer, whose `$ref` leads round and round and never to a whole value."""
    nodes = dict(places(root))
    if not any("$ref" in node for node in nodes.values()):
        return {}
    known = set(map(id, nodes.values()))
    unmet: dict[int, set[int]] = {}
    waiting = defaultdict(list)
    for node in nodes.values():
        needs = [need for need in _needs(root, node) if need and known.issuperset(map(id, need))]
        unmet[id(node)] = set(range(len(needs)))
        for number, need in enumerate(needs):
            for option in need:
                waiting[id(option)].append((id(node), number))
    finite = [node for node, needs in unmet.items() if not needs]
    while finite:
        for waiter, number in waiting.pop(finite.pop(), ()):
            unmet[waiter].discard(number)
            if not unmet[waiter]:
                finite.append(waiter)
    return {at: node for at, node in nodes.items() if "$ref" in node and unmet[id(node)]}


def _needs(root: Any, node: dict[str, Any]) -> Iterator[list[Any]]:
    """Lists of subschemas. A value for `node` takes a value for one from each list."""

    def listed(keyword: str) -> list[Any]:
        return value if isinstance(value := node.get(keyword), list) else []

    yield [follow(root, node.get("$ref"))]
    yield from ([each] for each in listed("allOf"))
    yield from map(listed, ("anyOf", "oneOf"))
    if node.get("type") == "object" and isinstance(properties := node.get("properties"), dict):
        yield from ([properties.get(str(name))] for name in listed("required"))
    if node.get("type") == "array" and node.get("minItems") and "prefixItems" not in node:
        yield [node.get("items")]
