"""A place in a JSON schema, and the shape of the values that it allows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from corral.chat.conversation import Schema
from corral.text.schema_tree import APPLICATORS, DEFINITIONS, extend, follow, places, rewrite

COMBINING = {"anyOf", "oneOf", "allOf", "$ref"}
_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_CONSTRAINING = (APPLICATORS | COMBINING | _NUMERIC) | {
    *("type", "enum", "const", "required", "pattern", "format", "minLength", "maxLength"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains", "unevaluatedItems"),
    *("minProperties", "maxProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
_MOST_REFERENCE_HOPS = 32
_LARGEST_BOUND = 2**24
"""A larger bound counts as none: no reply is as long, and the lexer could not count that far."""

TYPES = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})
ANYTHING = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_NO_CONSTRAINT: Schema = {}
_KEYWORDS_OF = {
    "string": {"pattern", "format", "minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
    **dict.fromkeys(("number", "integer"), _NUMERIC),
}
_PYTHON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def json_types(value: object) -> set[str]:
    return _PYTHON_TYPES[type(value)]


def constraints(schema: Schema) -> set[str]:
    """The keywords of one level that narrow what is valid."""
    return _CONSTRAINING & schema.keys()


def properties(schema: Schema) -> Mapping[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, Mapping) else {}


def required(schema: Schema) -> set[str]:
    names = schema.get("required")
    return {name for name in names if isinstance(name, str)} if isinstance(names, list) else set()


@dataclass(frozen=True, slots=True, eq=False)
class SchemaNode:
    root: Schema
    value: Any
    pointer: str = ""

    @classmethod
    def of(cls, schema: Schema) -> "SchemaNode":
        return cls(schema, schema).resolved()

    @property
    def schema(self) -> Schema:
        return self.value if isinstance(self.value, Mapping) else {}

    def child(self, *path: str | int) -> "SchemaNode":
        return self._at(*path).resolved()

    def each(self, keyword: str) -> list["SchemaNode"]:
        listed = self.schema.get(keyword)
        return [self.child(keyword, at) for at in range(len(listed) if type(listed) is list else 0)]

    def target(self) -> "SchemaNode | None":
        """Where a local `$ref` leads."""
        value = follow(self.root, reference := self.schema.get("$ref"))
        return None if value is None else SchemaNode(self.root, value, unquote(str(reference))[1:])

    def resolved(self) -> "SchemaNode":
        """Where a `$ref` or an `allOf` of one schema leads, if nothing beside it asks for more."""
        node = self
        for _ in range(_MOST_REFERENCE_HOPS):
            parts = node.schema.get("allOf")
            is_wrapped = isinstance(parts, list) and len(parts) == 1
            if not (target := node._at("allOf", 0) if is_wrapped else node.target()):
                break
            beside = constraints(node.schema) - {"allOf" if is_wrapped else "$ref"}
            if beside - {"type"} or (beside and node.schema["type"] != target.schema.get("type")):
                break
            node = target
        return node

    def standalone(self) -> Any:
        """This place as a schema of its own, with just the definitions that it needs."""
        if self.value is self.root or not isinstance(self.value, Mapping):
            return self.value
        if "$ref" not in repr(self.value):  # Schemas that differ only in prose share a grammar.
            return {key: value for key, value in self.value.items() if key in _CONSTRAINING}
        names: dict[str, str] = {}
        targets: list[SchemaNode] = []

        def move(node: dict[str, Any]) -> None:
            for keyword in ("$id", "$anchor", *DEFINITIONS):
                node.pop(keyword, None)
            if target := self.derived(node).target():
                if target.pointer not in names:
                    names[target.pointer] = f"moved-{len(names)}"
                    targets.append(target)
                node["$ref"] = f"#/$defs/{names[target.pointer]}"

        def moved(node: SchemaNode) -> Any:
            if not isinstance(node.value, Mapping):
                return node.value
            return rewrite({k: v for k, v in node.value.items() if k not in DEFINITIONS}, move)

        # Moving one target can add more to `targets`, and this loop reaches those too.
        return moved(self) | {"$defs": {names[each.pointer]: moved(each) for each in targets}}

    def alternatives(self) -> list["SchemaNode"] | None:
        """The branches of an `anyOf` that stands alone, without Zod's one for `undefined`."""
        branches = self.each("anyOf") if constraints(self.schema) == {"anyOf"} else []
        return [each for each in branches if each.value != {"not": {}}] or None

    def array(self) -> "tuple[SchemaNode, int, int | None] | None":
        """Every item's schema and the bounds on their number, if nothing else is asked for."""
        schema, counts = self.schema, bounds(self.schema, "minItems", "maxItems")
        plain = constraints(schema) - _KEYWORDS_OF["array"] == {"type"}
        if not (plain and counts and schema["type"] == "array"):
            return None
        if "items" not in schema:
            return self.derived(_NO_CONSTRAINT), *counts
        return (self.child("items"), *counts) if isinstance(schema["items"], Mapping) else None

    def branches(self, *, overlapping: bool) -> list["SchemaNode"] | None:
        """The schemas of a union, or one for each type of several.

        With `overlapping`, a `oneOf` counts too, though a value may then fit two of its branches.
        """
        schema, keywords = self.schema, constraints(self.schema)
        if keywords == {"oneOf"} and (rivals := self.each("oneOf")):
            types = {str(each.schema.get("type")).replace("integer", "number") for each in rivals}
            return rivals if overlapping or len(types & TYPES) == len(rivals) else None
        if keywords == {"enum"} and isinstance(schema["enum"], list):
            typed: dict[str, list[Any]] = {}
            for each in schema["enum"]:
                typed.setdefault(min(json_types(each)), []).append(each)
            return [self.derived({"type": kind, "enum": its}) for kind, its in typed.items()]
        kinds = schema.get("type")
        if not (isinstance(kinds, list) and TYPES.issuperset(map(str, kinds))):
            return self.alternatives()
        if not keywords <= {"type"}.union(*_KEYWORDS_OF.values()):
            return None
        own = [(kind, keywords & _KEYWORDS_OF.get(kind, set())) for kind in kinds]
        return [self.derived({"type": kind} | {k: schema[k] for k in its}) for kind, its in own]

    def is_object(self, depth: int = 0) -> bool:
        """Whether every value that it allows is an object."""
        if "type" in self.schema or depth > 4:
            return self.schema.get("type") == "object"
        parts = [*self.each("allOf"), *filter(None, [self.target()])]
        choices = self.each("anyOf")
        return any(part.is_object(depth + 1) for part in parts) or (
            bool(choices) and all(choice.is_object(depth + 1) for choice in choices)
        )

    def refuses_null(self) -> bool:
        """Whether null is sure to be invalid here."""
        kinds, listed = self.schema.get("type", "null"), self.schema.get("enum")
        return "null" not in str(kinds) or (isinstance(listed, list) and None not in listed)

    def has_optional_property(self) -> bool:
        """The search goes to any depth, and through references."""
        schemas = reachable([self]) or {}
        return any(properties(each).keys() - required(each) for each in schemas.values())

    def is_null(self) -> bool:
        return self.schema.get("type") == "null" and constraints(self.schema) == {"type"}

    def argument(self, key: str | None) -> "SchemaNode":
        """The schema of one property, listed or not."""
        if key is not None and key in properties(self.schema):
            return self.child("properties", key)
        patterned = key is not None and "patternProperties" in self.schema
        if "additionalProperties" in self.schema and not patterned:
            return self.child("additionalProperties")
        return self.derived(_NO_CONSTRAINT)

    def derived(self, value: Any) -> "SchemaNode":
        """Another schema, whose references lead into the same root."""
        return SchemaNode(self.root, value)

    def _at(self, *path: str | int) -> "SchemaNode":
        value = self.value
        for step in path:
            value = value[step]
        return SchemaNode(self.root, value, extend(self.pointer, *path))


def bounds(schema: Schema, lower: str, upper: str) -> tuple[int, int | None] | None:
    """The least and the most that two keywords allow. None if they are invalid or extreme."""
    least, most = schema.get(lower, 0), schema.get(upper, _LARGEST_BOUND)
    if type(least) is int and type(most) is int and 0 <= least <= min(most, 2**16) and most:
        return least, most if most < _LARGEST_BOUND else None
    return None


def reachable(starts: list[SchemaNode]) -> dict[int, Schema] | None:
    """The subschemas that these lead to, by `id`. None if a reference cannot be followed."""
    pending = list(starts)
    reached: dict[int, Schema] = {}
    while pending:
        start = pending.pop()
        for _, node in places(None if id(start.value) in reached else start.value):
            reached[id(node)] = node
            if target := start.derived(node).target():
                pending.append(target)
            elif "$ref" in node:
                return None
    return reached
