"""An object's schema as lists of keys and values, which may be written in any order."""

from dataclasses import dataclass, replace
from itertools import product

from corral.chat.tools.schemas.node import SchemaNode, constraints, properties, required
from corral.chat.tools.tagged import TaggedValue

_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
"""The keywords of an object that a list of properties can honour."""

_MOST_SUBSCHEMAS = 128
_MOST_VARIANTS = 32


@dataclass(frozen=True, eq=False)
class Property:
    key: str | None
    """None stands for any number of unlisted keys."""
    value: SchemaNode
    required: bool


class Properties:
    def __init__(self, parameters: SchemaNode) -> None:
        self.unmet: set[str] = set()
        """The keywords that the variants do not honour."""
        self._parameters = parameters
        self._expanded = 0
        variants = [self._merge(parts) for parts in self._expand(parameters)]
        self._values = {prop.key: prop.value for props in variants for prop in props}
        # A value is read before its variant is known, so all must spell a key's value alike.
        for key in {p.key for v in variants for p in v if self._differs(p)}:
            self._values[key] = self._all_of([self._values[key]])
        self.variants = [list(map(self._aligned, props)) for props in variants]
        """The arguments are any one of these lists."""
        self.keys = [key for key in self._values if key is not None]
        kept = {p.key for v in variants for p in v if p.required or not p.value.refuses_null()}
        self.omissible = frozenset(self.keys) - kept
        """The optional keys whose schemas refuse null. A model writes null to leave one out."""

    def spelling(self, key: str) -> SchemaNode:
        """A schema that tells how the key's value is written, whichever variant it is in."""
        return self._values.get(key) or self._values.get(None) or self._parameters.derived({})

    def _aligned(self, prop: Property) -> Property:
        return replace(prop, value=self._all_of([prop.value])) if self._differs(prop) else prop

    def _differs(self, prop: Property) -> bool:
        one, other = prop.value, self._values[prop.key]
        return one is not other and TaggedValue.of(one).reading != TaggedValue.of(other).reading

    def _expand(self, node: SchemaNode) -> list[list[SchemaNode]]:
        """The schema as alternatives, each a list of plain object schemas that must all hold."""
        self._expanded += 1
        keywords = constraints(node.schema) - _PLAIN_OBJECT
        self.unmet |= keywords - {"$ref", "allOf", "anyOf"}
        variants = [[node]]
        for keyword in sorted(keywords & {"$ref", "allOf", "anyOf", "oneOf"}):
            inner = [n for n in [node.target()] if n] if keyword == "$ref" else node.each(keyword)
            inner = [each for each in inner if each.schema.get("type", "object") == "object"]
            if not inner or self._expanded + len(inner) > _MOST_SUBSCHEMAS:
                self.unmet.add(keyword)
                continue
            factors = list(map(self._expand, inner))
            if keyword != "allOf":
                factors = [[variant for factor in factors for variant in factor]]
            for factor in factors:
                if len(variants) * len(factor) > _MOST_VARIANTS:
                    self.unmet.add(keyword)
                else:
                    variants = [one + other for one, other in product(variants, factor)]
        return variants

    def _merge(self, parts: list[SchemaNode]) -> list[Property]:
        needed = {key for part in parts for key in required(part.schema)}
        listed = [key for part in parts for key in properties(part.schema)]
        keys: list[str | None] = list(dict.fromkeys([*listed, *sorted(needed)]))
        if not keys or any("additionalProperties" in part.schema for part in parts):
            keys.append(None)
        props = []
        for key in keys:
            values = [part.argument(key) for part in parts]
            if any(value.value is False for value in values):
                self.unmet |= {"required"} if key in needed else set()
                continue
            values = [value for value in values if constraints(value.schema)] or values[:1]
            alike = all(value.value == values[0].value for value in values)
            props.append(Property(key, values[0] if alike else self._all_of(values), key in needed))
        return props

    def _all_of(self, values: list[SchemaNode]) -> SchemaNode:
        """Their intersection. Even for one schema, that makes a model write the value as JSON."""
        return self._parameters.derived({"allOf": [value.value for value in values]})
