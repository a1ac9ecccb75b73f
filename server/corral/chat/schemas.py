"""Reading JSON schemas as far as the formats need to. llguidance enforces them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from corral.chat.conversation import Schema
from corral.schema_tree import APPLICATORS, rewrite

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
_MOVED_ROOT = "#/$defs/root"
_MOST_HOPS = 32


def constraints(schema: Schema) -> set[str]:
    """The keywords of one level that narrow what is valid."""
    return _CONSTRAINING & schema.keys()


def tidy(schema: Schema) -> dict[str, Any]:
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
        combined = node.get("allOf")
        intersects |= isinstance(combined, list) and len(combined) > 1
        intersects |= bool(node.keys() & _COMBINING) and len(constraints(node) - {"type"}) > 1

    def close(node: dict[str, Any]) -> None:
        listed = properties(node)
        open_ended = node.keys() & {"patternProperties", "minProperties"}
        if listed and not open_ended and required(node) <= listed.keys():
            node.setdefault("additionalProperties", False)

    tidied: dict[str, Any] = rewrite(schema, drop_idle)
    # Where schemas are intersected, each part lists only some of the properties.
    return tidied if intersects else rewrite(tidied, close)


def parameters(schema: Schema) -> dict[str, Any]:
    """A tool's schema to generate from: always an object, and an empty one if it lists nothing."""
    tidied = tidy(schema) | {"type": "object"}
    if constraints(tidied) <= {"type", "properties", "required"} and not required(tidied):
        tidied.setdefault("additionalProperties", False)
    return tidied


def _move_reference(node: dict[str, Any]) -> None:
    node.pop("$id", None)
    if str(node.get("$ref")).partition("/")[0] == "#":
        node["$ref"] = _MOVED_ROOT + node["$ref"][1:]


def properties(schema: Schema) -> Mapping[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, Mapping) else {}


def required(schema: Schema) -> set[str]:
    names = schema.get("required")
    return {name for name in names if isinstance(name, str)} if isinstance(names, list) else set()


@dataclass(frozen=True, slots=True)
class Text:
    """A schema for which text without quotes or escapes will do."""

    nullable: bool
    choices: tuple[str, ...] | None
    shortest: int
    longest: int | None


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

    def resolved(self) -> "Node":
        """Where a `$ref` leads, if it is local and stands alone."""
        node = self
        for _ in range(_MOST_HOPS):
            target = node.schema.get("$ref")
            alone = constraints(node.schema) <= {"$ref"} or node.value is self.root
            if not (alone and isinstance(target, str) and target.partition("/")[0] == "#"):
                break
            steps = [s.replace("~1", "/").replace("~0", "~") for s in unquote(target).split("/")]
            try:
                node = Node(self.root, self.root)._at(*steps[1:])
            except (LookupError, TypeError, ValueError):
                break
        return node

    def alone(self) -> Any:
        """This place as a schema of its own, whose references still lead where they did."""
        if "$ref" not in repr(self.value):
            return self.value
        if self.value is self.root:
            return self.root
        root = rewrite(self.root, _move_reference)
        return {"$defs": {"root": root}, "$ref": _MOVED_ROOT + quote(self.pointer)}

    def alternatives(self) -> list["Node"] | None:
        """The branches of an `anyOf` that stands alone."""
        branches = self.schema.get("anyOf")
        if constraints(self.schema) != {"anyOf"} or not isinstance(branches, list):
            return None
        return [self.child("anyOf", at) for at in range(len(branches))]

    def item(self) -> "Node | None":
        """The schema of every item, if this is an array with no other constraint."""
        schema = self.schema
        plain = schema.get("type") == "array" and constraints(schema) == {"type", "items"}
        return self.child("items") if plain and isinstance(schema["items"], Mapping) else None

    def text(self) -> Text | None:
        schema, nullable = self.schema, False
        if (branches := self.alternatives()) is not None:
            others = [branch for branch in branches if branch.schema.get("type") != "null"]
            if len(others) != 1:
                return None
            schema, nullable = others[0].schema, len(branches) > 1
        keywords = constraints(schema)
        kinds = schema.get("type", "string")
        if kinds in (["string", "null"], ["null", "string"]):
            kinds, nullable = "string", nullable or not keywords & {"enum", "const"}
        if kinds not in ("string", ["string"]):
            return None
        if keywords - {"type"} in ({"enum"}, {"const"}):
            choices = schema["enum"] if "enum" in schema else [schema["const"]]
            plain = isinstance(choices, list) and all(isinstance(c, str) and c for c in choices)
            return Text(nullable, tuple(choices), 0, None) if plain and choices else None
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength")
        sized = type(shortest) is int and (longest is None or type(longest) is int)
        if keywords - {"minLength", "maxLength"} == {"type"} and sized:
            fits = shortest >= 0 and (longest is None or longest >= max(shortest, 1))
            return Text(nullable, None, shortest, longest) if fits else None
        return None

    def _at(self, *path: str | int) -> "Node":
        value, pointer = self.value, self.pointer
        for step in path:
            value = value[int(step) if isinstance(value, list) else step]
            pointer += "/" + str(step).replace("~", "~0").replace("/", "~1")
        return Node(self.root, value, pointer)

    def argument(self, key: str) -> "Node":
        """The schema of one property, listed or not."""
        if key in properties(self.schema):
            return self.child("properties", key)
        if isinstance(self.schema.get("additionalProperties"), Mapping):
            return self.child("additionalProperties")
        return Node(self.root, {})
