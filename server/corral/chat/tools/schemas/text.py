"""Schemas of strings, which many formats write without JSON's quotes."""

from dataclasses import dataclass
from typing import Any

from corral.chat.conversation import Schema
from corral.chat.tools.schemas.node import SchemaNode, bounds, constraints
from corral.chat.tools.schemas.patterns import FORMATS, whole_match

NULLS = ("null", "None")


@dataclass(frozen=True, slots=True)
class TextSchema:
    """A schema of strings, simple enough to enforce on text that has no quotes or escapes."""

    nullable: bool = False
    choices: tuple[str, ...] = ()
    shortest: int = 0
    longest: int | None = None
    patterns: tuple[str, ...] = ()

    @classmethod
    def of(cls, node: SchemaNode) -> "TextSchema | None":
        schema, nullable = node.schema, False
        if branches := node.alternatives() or _exclusive_choices(node):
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
            text = cls(nullable or (None in listed and "null" in kinds), choices)
            plain = choices and all(isinstance(choice, str) for choice in choices)
            return text if plain and text.nullable == bool(text.nulls) else None
        nullable |= "null" in kinds
        sizes = bounds(schema, "minLength", "maxLength")
        spelt = {
            "format": FORMATS.get(str(schema.get("format"))),
            "pattern": whole_match(schema.get("pattern")),
        }
        patterns = {keyword: pattern for keyword, pattern in spelt.items() if pattern}
        if keywords - {"minLength", "maxLength", *patterns} == {"type"} and sizes:
            return cls(nullable, (), *sizes, tuple(patterns.values()))
        return None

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


def _exclusive_choices(node: SchemaNode) -> list[SchemaNode]:
    """The branches of a `oneOf` that only spells out an `enum`."""
    branches, keywords = node.each("oneOf"), constraints(node.schema)
    stands_alone = (
        keywords - {"type"} == {"oneOf"} and node.schema.get("type", "string") == "string"
    )
    return branches if stands_alone and _all_choices([b.schema for b in branches]) else []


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
