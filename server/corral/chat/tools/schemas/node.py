"""Reading JSON schemas as far as the formats need to. llguidance enforces them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from corral.chat.conversation import Schema
from corral.chat.tools.text_patterns import FORMATS, uuid_pattern, whole_match
from corral.text.grammar_errors import unenforceable
from corral.text.schema_tree import (
    APPLICATORS,
    DEFINITIONS,
    endless_references,
    extend,
    follow,
    places,
    rewrite,
)

MOST_CHARACTERS = 2**19
"""In one schema or grammar."""
MOST_PROPERTIES = 5000
"""In one schema, as at OpenAI. The time to compile grows with their square."""

_COMBINING = {"anyOf", "oneOf", "allOf", "$ref"}
_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_CONSTRAINING = (
    APPLICATORS
    | _COMBINING
    | _NUMERIC
    | {
        *("type", "enum", "const", "required", "pattern", "format", "minLength", "maxLength"),
        *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains", "unevaluatedItems"),
        *("minProperties", "maxProperties", "propertyNames", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    }
)
_UNENFORCEABLE = {
    *("uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else"),
    *("propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_IDLE = {"uniqueItems": False, "propertyNames": {"type": "string"}}
_IRREGULAR = re.compile(r"\(\?<?[=!]|(?<!\\)\\[bB1-9]")
"""Look-arounds, word boundaries and back-references, which llguidance's patterns lack."""
_TYPE_NAMES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_MOST_HOPS = 32
_LONGEST_TEXT = 2**24
"""More than any reply holds, and few enough for the lexer to count."""
_UUIDS = {f"uuid{n}": f"^{uuid_pattern(str(n), '[89abAB]')}$" for n in range(1, 6)}

NULLS = ("null", "None")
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


def tidy(schema: Schema, param: str = "schema", *, strict: bool = True) -> dict[str, Any]:
    """The schema to generate from. All that it allows, the original allows.

    Keywords that ask for nothing go. Objects get only the properties that they list, since a
    model that may invent more often never stops.
    """
    if strict:
        _check_enforceable(schema, param)
    intersects = False

    def drop_idle(node: dict[str, Any]) -> None:
        nonlocal intersects
        node.pop("x-guidance", None)
        for keyword, idle in _IDLE.items():
            if node.get(keyword) == idle:
                del node[keyword]
        if not strict:
            _make_plain(node)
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


def unenforceable_keywords(node: Schema) -> list[str]:
    """Those of one level that a tool does without, unless it is strict."""
    found = [k for k in node if k in _UNENFORCEABLE and node[k] not in ({}, _IDLE.get(k))]
    return found + ["pattern"] * bool(_IRREGULAR.search(str(node.get("pattern"))))


def _make_plain(node: dict[str, Any]) -> None:
    """A model can write a value in its own syntax only if the schema is plain."""
    for keyword in unenforceable_keywords(node):
        del node[keyword]
    # Zod writes these bounds for every integer.
    if (node.get("minimum"), node.get("maximum")) == (1 - 2**53, 2**53 - 1):
        del node["minimum"], node["maximum"]
    implied = "object" if "properties" in node else "array" if "items" in node else "any"
    if isinstance(kind := node.pop("type", implied), str):
        kind = _TYPE_NAMES.get(kind.lower(), kind.lower())
    if kind != "any":
        node["type"] = kind


def excess(text: str, kind: str) -> str:
    """Why a schema or a grammar is too large to compile, if it is."""
    if len(text) > MOST_CHARACTERS:
        return f"it is longer than {MOST_CHARACTERS:,} characters"
    if kind == "json" and text.count(":") > MOST_PROPERTIES:
        listed = sum(len(properties(node)) for _, node in places(json.loads(text)))
        if listed > MOST_PROPERTIES:
            return f"it has more than {MOST_PROPERTIES:,} properties"
    return ""


def _check_enforceable(schema: Schema, param: str) -> None:
    if too_large := excess(json.dumps(schema, ensure_ascii=False), "json"):
        raise unenforceable(param, too_large)
    for _, node in places(schema):
        # llguidance would count a key that is written twice as two.
        least = node.get("minProperties")
        if isinstance(least, int) and least > max(1, len(required(node))):
            problem = "minProperties cannot be enforced beyond the required properties"
            raise unenforceable(param, problem)


def _end_loops(schema: Schema, param: str, strict: bool) -> None:
    for pointer, node in endless_references(schema).items():
        if strict:
            raise unenforceable(
                param,
                f"the $ref at #{pointer[:200]} leads round in a circle, so no value can ever be "
                "complete.",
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
    distinct = len(tags) == len(set(tags))
    if distinct and "anyOf" not in union:  # No value can then fit two branches.
        union["anyOf"] = union.pop("oneOf")
    return distinct


def _reached(starts: list["Node"]) -> dict[int, Schema] | None:
    """The subschemas that these lead to, by `id`. None if a reference cannot be followed."""
    pending = list(starts)
    reached: dict[int, Schema] = {}
    while pending:
        start = pending.pop()
        for _, node in places(None if id(start.value) in reached else start.value):
            reached[id(node)] = node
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
    patterns: tuple[str, ...] = ()

    @property
    def is_free(self) -> bool:
        return (self.choices, self.shortest, self.longest, self.patterns) == ((), 0, None, ())

    @property
    def may_be_empty(self) -> bool:
        return "" in self.choices if self.choices else not (self.shortest or self.patterns)

    @property
    def nulls(self) -> tuple[str, ...]:
        """How a missing value is written where text needs no quotes."""
        return tuple(null for null in NULLS if self.nullable and null not in self.choices)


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
        """Where a `$ref` or an `allOf` of one schema leads, if nothing beside it asks for more."""
        node = self
        for _ in range(_MOST_HOPS):
            parts = node.schema.get("allOf")
            is_wrapped = isinstance(parts, list) and len(parts) == 1
            if not (target := node._at("allOf", 0) if is_wrapped else node.target()):
                break
            beside = constraints(node.schema) - {"allOf" if is_wrapped else "$ref"}
            if beside - {"type"} or (beside and node.schema["type"] != target.schema.get("type")):
                break
            node = target
        return node

    def alone(self) -> Any:
        """This place as a schema of its own, with just the definitions that it needs."""
        if self.value is self.root or not isinstance(self.value, Mapping):
            return self.value
        if "$ref" not in repr(self.value):  # Without their descriptions, many schemas are equal.
            return {key: value for key, value in self.value.items() if key in _CONSTRAINING}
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
        """The branches of an `anyOf` that stands alone, less Zod's for a value that is absent."""
        branches = self.each("anyOf") if constraints(self.schema) == {"anyOf"} else []
        return [each for each in branches if each.value != {"not": {}}] or None

    def array(self) -> "tuple[Node, int, int | None] | None":
        """Every item's schema and the bounds on their number, if nothing else is asked for."""
        schema, counts = self.schema, _bounds(self.schema, "minItems", "maxItems")
        plain = constraints(schema) - _KEYWORDS_OF["array"] == {"type"}
        if not (plain and counts and schema["type"] == "array"):
            return None
        if "items" not in schema:
            return Node(self.root, _NO_CONSTRAINT), *counts
        return (self.child("items"), *counts) if isinstance(schema["items"], Mapping) else None

    def branches(self, *, overlapping: bool) -> list["Node"] | None:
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
            return [Node(self.root, {"type": kind, "enum": its}) for kind, its in typed.items()]
        kinds = schema.get("type")
        if not (isinstance(kinds, list) and TYPES.issuperset(map(str, kinds))):
            return self.alternatives()
        if not keywords <= {"type"}.union(*_KEYWORDS_OF.values()):
            return None
        own = [(kind, keywords & _KEYWORDS_OF.get(kind, set())) for kind in kinds]
        return [Node(self.root, {"type": kind} | {k: schema[k] for k in its}) for kind, its in own]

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
        """False if in doubt."""
        kinds, listed = self.schema.get("type", "null"), self.schema.get("enum")
        return "null" not in str(kinds) or (isinstance(listed, list) and None not in listed)

    def has_optional_property(self) -> bool:
        """At any depth, through references too."""
        schemas = _reached([self]) or {}
        return any(properties(each).keys() - required(each) for each in schemas.values())

    def is_null(self) -> bool:
        return self.schema.get("type") == "null" and constraints(self.schema) == {"type"}

    def text(self) -> Text | None:
        schema, nullable = self.schema, False
        if branches := self.alternatives() or self._exclusive_choices():
            others = [branch.schema for branch in branches if not branch.is_null()]
            merged = others[0] if len(others) == 1 else _all_choices(others)
            schema, nullable = merged, len(others) < len(branches)
        keywords = constraints(schema)
        if not keywords:
            return None
        kinds = schema.get("type", ["string", "null"])
        if kinds not in ("string", ["string"], ["string", "null"], ["null", "string"]):
            return None
        if keywords - {"type"} in ({"enum"}, {"const"}):
            listed = schema["enum"] if "enum" in schema else [schema["const"]]
            if not isinstance(listed, list):
                return None
            choices = tuple(choice for choice in listed if choice is not None)
            text = Text(nullable or (None in listed and "null" in kinds), choices)
            plain = choices and all(isinstance(choice, str) for choice in choices)
            return text if plain and text.nullable == bool(text.nulls) else None
        nullable |= "null" in kinds
        sizes = _bounds(schema, "minLength", "maxLength")
        spelt = {
            "format": FORMATS.get(str(schema.get("format"))),
            "pattern": whole_match(schema.get("pattern")),
        }
        patterns = {keyword: pattern for keyword, pattern in spelt.items() if pattern}
        if keywords - {"minLength", "maxLength", *patterns} == {"type"} and sizes:
            return Text(nullable, (), *sizes, tuple(patterns.values()))
        return None

    def _exclusive_choices(self) -> list["Node"]:
        """The branches of a `oneOf` that only spells out an `enum`."""
        branches = self.each("oneOf")
        stands_alone = constraints(self.schema) == {"oneOf"} or (
            constraints(self.schema) == {"oneOf", "type"} and self.schema["type"] == "string"
        )
        return branches if stands_alone and _all_choices([b.schema for b in branches]) else []

    def argument(self, key: str | None) -> "Node":
        """The schema of one property, listed or not."""
        if key is not None and key in properties(self.schema):
            return self.child("properties", key)
        patterned = key is not None and "patternProperties" in self.schema
        if "additionalProperties" in self.schema and not patterned:
            return self.child("additionalProperties")
        return Node(self.root, _NO_CONSTRAINT)

    def _at(self, *path: str | int) -> "Node":
        value = self.value
        for step in path:
            value = value[step]
        return Node(self.root, value, extend(self.pointer, *path))


def _all_choices(schemas: list[Schema]) -> Schema:
    """One `enum` for schemas that each list other texts. Empty if any of them does not."""
    choices: list[Any] = []
    for schema in schemas:
        listed = schema.get("enum", [schema.get("const")])
        is_plain = constraints(schema) - {"type"} in ({"enum"}, {"const"})
        if not (is_plain and schema.get("type", "string") == "string" and type(listed) is list):
            return {}
        choices += listed
    distinct = len({each for each in choices if isinstance(each, str)}) == len(choices)
    return {"enum": choices} if distinct else {}


def _bounds(schema: Schema, lower: str, upper: str) -> tuple[int, int | None] | None:
    """None if they are odd, or leave room for nothing."""
    least, most = schema.get(lower, 0), schema.get(upper, _LONGEST_TEXT)
    if type(least) is int and type(most) is int and 0 <= least <= min(most, 2**16) and most:
        return least, most if most < _LONGEST_TEXT else None
    return None
