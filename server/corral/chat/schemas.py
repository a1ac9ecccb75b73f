"""Reading JSON schemas as far as the formats need to. llguidance enforces them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from corral.chat.conversation import Schema
from corral.chat.text_patterns import FORMATS, uuid_pattern, whole_match
from corral.errors import InvalidRequest
from corral.schema_tree import (
    APPLICATORS,
    DEFINITIONS,
    endless_references,
    extend,
    follow,
    places,
    rewrite,
)

_COMBINING = {"anyOf", "oneOf", "allOf", "$ref"}
_CONSTRAINING = (
    APPLICATORS
    | _COMBINING
    | {
        *("type", "enum", "const", "required", "pattern", "format", "minLength", "maxLength"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains", "unevaluatedItems"),
        *("minProperties", "maxProperties", "propertyNames", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    }
)
_MOST_HOPS = 32
_LONGEST_TEXT = 2**24
"""More than any reply holds, and few enough for the lexer to count."""
_UUIDS = {f"uuid{n}": f"^{uuid_pattern(str(n), '[89abAB]')}$" for n in range(1, 6)}
_NULLS = ("null", "None")


def constraints(schema: Schema) -> set[str]:
    """The keywords of one level that narrow what is valid."""
    return _CONSTRAINING & schema.keys()


def tidy(schema: Schema, param: str = "schema", *, strict: bool = True) -> dict[str, Any]:
    """The schema to generate from. All that it allows, the original allows.

    Keywords that ask for nothing go. Objects get only the properties that they list, since a
    model that may invent more often never stops.
    """
    intersects = False

    def drop_idle(node: dict[str, Any]) -> None:
        nonlocal intersects
        node.pop("x-guidance", None)
        for keyword, idle in (("uniqueItems", False), ("propertyNames", {"type": "string"})):
            if node.get(keyword) == idle:
                del node[keyword]
        _translate_format(node, strict)
        combined = node.get("allOf")
        intersects |= isinstance(combined, list) and len(combined) > 1
        intersects |= bool(node.keys() & _COMBINING) and len(constraints(node) - {"type"}) > 1

    tidied: dict[str, Any] = rewrite(schema, drop_idle)
    nodes = dict(places(tidied))
    anchors = {f"#{n['$anchor']}": f"#{quote(at)}" for at, n in nodes.items() if "$anchor" in n}
    for node in nodes.values():
        if str(node.get("$ref")) in anchors:
            node["$ref"] = anchors[node["$ref"]]
    _end_loops(tidied, param, strict)
    rivals = [
        branch
        for node in nodes.values()
        if "oneOf" in node and not _require_tag(node, tidied)
        for branch in Node(tidied, node).each("oneOf")
    ]
    # Where schemas are intersected, each part lists only some of the properties. And closing the
    # branches of a `oneOf` would hide that a value fits two of them.
    if not intersects and (kept_open := _reached(rivals)) is not None:
        for node in nodes.values():
            if id(node) not in kept_open:
                _close(node)
    return tidied


def _end_loops(schema: Schema, param: str, strict: bool) -> None:
    for pointer, node in endless_references(schema).items():
        if strict:
            raise InvalidRequest(
                f"{param} cannot be enforced: the $ref at #{pointer[:200]} leads round in a "
                "circle, so no value can ever be complete.",
                param=param,
                code="invalid_format",
            )
        del node["$ref"]


def _translate_format(node: dict[str, Any], strict: bool) -> None:
    name = str(node.get("format"))
    if name == "url":
        node["format"] = "uri"
    elif name in _UUIDS and "pattern" not in node:
        node["pattern"] = _UUIDS[node.pop("format")]
    elif not strict and name not in FORMATS:
        node.pop("format", None)


def _close(node: dict[str, Any]) -> None:
    listed = properties(node)
    open_ended = node.keys() & {"patternProperties", "minProperties"}
    if listed and not open_ended and required(node) <= listed.keys():
        node.setdefault("additionalProperties", False)


def _require_tag(union: dict[str, Any], root: Schema) -> bool:
    """Require a `oneOf`'s discriminator. Says whether that alone tells its branches apart."""
    tag = follow(union, "#/discriminator/propertyName")
    if not isinstance(tag, str):
        return False
    union["required"] = sorted({tag, *required(union)})
    tags: list[str] = []
    for branch in Node(root, union).each("oneOf"):
        text = branch.argument(tag).text()
        if not (text and text.choices) or text.nullable or branch.schema.get("type") != "object":
            return False
        tags += text.choices
    return len(tags) == len(set(tags))


def _reached(starts: list["Node"]) -> set[int] | None:
    """The `id` of each subschema that these lead to. None if a reference cannot be followed."""
    pending, reached = list(starts), set()
    while pending:
        start = pending.pop()
        for _, node in places(None if id(start.value) in reached else start.value):
            reached.add(id(node))
            if target := Node(start.root, node).target():
                pending.append(target)
            elif "$ref" in node:
                return None
    return reached


def parameters(schema: Schema, param: str = "tools", *, strict: bool = True) -> dict[str, Any]:
    """A tool's schema to generate from: always an object, and an empty one if it lists nothing."""
    tidied = tidy(schema, param, strict=strict) | {"type": "object"}
    if constraints(tidied) <= {"type", "properties", "required"} and not required(tidied):
        tidied.setdefault("additionalProperties", False)
    return tidied


def properties(schema: Schema) -> Mapping[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, Mapping) else {}


def required(schema: Schema) -> set[str]:
    names = schema.get("required")
    return {name for name in names if isinstance(name, str)} if isinstance(names, list) else set()


@dataclass(frozen=True, slots=True)
class Text:
    """A schema for which text without quotes or escapes will do."""

    nullable: bool = False
    choices: tuple[str, ...] = ()
    shortest: int = 0
    longest: int | None = None
    pattern: str | None = None
    untyped: bool = False
    """Whether any other value will do as well."""

    @property
    def nulls(self) -> tuple[str, ...]:
        """How a missing value is written where text needs no quotes."""
        return tuple(null for null in _NULLS if self.nullable and null not in self.choices)


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """A place in a schema."""

    root: Schema
    value: Any
    pointer: str = ""

    @classmethod
    def of(cls, schema: Schema) -> "Node":
        return cls(schema, schema).resolved()

    @property
    def schema(self) -> Schema:
        return self.value if isinstance(self.value, Mapping) else {}

    def child(self, *path: str | int) -> "Node":
        return self._at(*path).resolved()

    def each(self, keyword: str) -> list["Node"]:
        listed = self.schema.get(keyword)
        return [self.child(keyword, at) for at in range(len(listed) if type(listed) is list else 0)]

    def target(self) -> "Node | None":
        """Where a local `$ref` leads."""
        value = follow(self.root, reference := self.schema.get("$ref"))
        return None if value is None else Node(self.root, value, unquote(str(reference))[1:])

    def resolved(self) -> "Node":
        """Where a `$ref` leads, if nothing beside it asks for more."""
        node = self
        for _ in range(_MOST_HOPS):
            if not (target := node.target()):
                break
            beside = constraints(node.schema) - {"$ref"}
            if beside - {"type"} or (beside and node.schema["type"] != target.schema.get("type")):
                break
            node = target
        return node

    def alone(self) -> Any:
        """This place as a schema of its own, with just the definitions that it needs."""
        if self.value is self.root or "$ref" not in repr(self.value):
            return self.value
        names: dict[str, str] = {}
        targets: list[Node] = []

        def move(node: dict[str, Any]) -> None:
            for keyword in ("$id", "$anchor", *DEFINITIONS):
                node.pop(keyword, None)
            if target := Node(self.root, node).target():
                if target.pointer not in names:
                    names[target.pointer] = f"moved-{len(names)}"
                    targets.append(target)
                node["$ref"] = f"#/$defs/{names[target.pointer]}"

        def moved(node: Node) -> Any:
            if not isinstance(node.value, Mapping):
                return node.value
            return rewrite({k: v for k, v in node.value.items() if k not in DEFINITIONS}, move)

        # `targets` grows as it is read.
        return moved(self) | {"$defs": {names[each.pointer]: moved(each) for each in targets}}

    def alternatives(self) -> list["Node"] | None:
        """The branches of an `anyOf` that stands alone."""
        return (self.each("anyOf") or None) if constraints(self.schema) == {"anyOf"} else None

    def array(self) -> "tuple[Node, int, int | None] | None":
        """Every item's schema and the bounds on their number, if nothing else is asked for."""
        schema, counts = self.schema, _bounds(self.schema, "minItems", "maxItems")
        plain = constraints(schema) - {"minItems", "maxItems"} == {"type", "items"}
        if plain and counts and schema["type"] == "array" and isinstance(schema["items"], Mapping):
            return self.child("items"), *counts
        return None

    def is_null(self) -> bool:
        return self.schema.get("type") == "null" and constraints(self.schema) == {"type"}

    def text(self) -> Text | None:
        schema, nullable = self.schema, False
        if (branches := self.alternatives()) is not None:
            others = [branch for branch in branches if not branch.is_null()]
            if len(others) != 1:
                return None
            schema, nullable = others[0].schema, len(branches) > 1
        keywords = constraints(schema)
        if not keywords:
            return None if self.value is False or branches else Text(untyped=True)
        kinds = schema.get("type", ["string", "null"])
        if kinds not in ("string", ["string"], ["string", "null"], ["null", "string"]):
            return None
        if keywords - {"type"} in ({"enum"}, {"const"}):
            listed = schema["enum"] if "enum" in schema else [schema["const"]]
            if not isinstance(listed, list):
                return None
            choices = tuple(choice for choice in listed if choice is not None)
            text = Text(nullable or (None in listed and "null" in kinds), choices)
            plain = choices and all(isinstance(choice, str) and choice for choice in choices)
            return text if plain and text.nullable == bool(text.nulls) else None
        nullable |= "null" in kinds
        if keywords in ({"type", "pattern"}, {"type", "format"}):
            pattern = FORMATS.get(str(schema.get("format"))) or whole_match(schema.get("pattern"))
            return Text(nullable, pattern=pattern) if pattern else None
        sizes = _bounds(schema, "minLength", "maxLength")
        if keywords - {"minLength", "maxLength"} == {"type"} and sizes:
            return Text(nullable, (), *sizes)
        return None

    def argument(self, key: str | None) -> "Node":
        """The schema of one property, listed or not."""
        if key is not None and key in properties(self.schema):
            return self.child("properties", key)
        patterned = key is not None and "patternProperties" in self.schema
        if "additionalProperties" in self.schema and not patterned:
            return self.child("additionalProperties")
        return Node(self.root, {})

    def _at(self, *path: str | int) -> "Node":
        value = self.value
        for step in path:
            value = value[step]
        return Node(self.root, value, extend(self.pointer, *path))


def _bounds(schema: Schema, lower: str, upper: str) -> tuple[int, int | None] | None:
    """None if they are odd, or leave room for nothing."""
    least, most = schema.get(lower, 0), schema.get(upper, _LONGEST_TEXT)
    if type(least) is int and type(most) is int and 0 <= least <= min(most, 2**16) and most:
        return least, most if most < _LONGEST_TEXT else None
    return None
