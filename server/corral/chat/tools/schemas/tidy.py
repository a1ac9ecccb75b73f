"""From a client's JSON schema to the one that a model generates from."""

import json
import re
from typing import Any
from urllib.parse import quote

from corral.chat.conversation import Schema
from corral.chat.tools.schemas import MOST_CHARACTERS, MOST_PROPERTIES
from corral.chat.tools.schemas.node import (
    COMBINING,
    SchemaNode,
    constraints,
    properties,
    reachable,
    required,
)
from corral.chat.tools.schemas.patterns import FORMATS, uuid_pattern
from corral.chat.tools.schemas.text import TextSchema
from corral.text.grammar_errors import unenforceable
from corral.text.schema_tree import endless_references, follow, places, rewrite

_UNENFORCEABLE = {
    *("uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else"),
    *("propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_NO_EFFECT = {"uniqueItems": False, "propertyNames": {"type": "string"}}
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
_UUIDS = {f"uuid{n}": f"^{uuid_pattern(str(n), '[89abAB]')}$" for n in range(1, 6)}


def tool_parameters(schema: Schema, param: str = "tools", *, strict: bool = True) -> SchemaNode:
    """A tool's schema to generate from: always an object, and an empty one if it lists nothing."""
    tidied = tidy(schema, param, strict=strict) | {"type": "object"}
    if constraints(tidied) <= {"type", "properties", "required"} and not required(tidied):
        tidied.setdefault("additionalProperties", False)
    return SchemaNode.of(tidied)


def tidy(schema: Schema, param: str, *, strict: bool = True) -> dict[str, Any]:
    """A copy to generate from. With `strict`, it allows nothing that the original refuses.

    Keywords with no effect are dropped. Objects get only the properties that they list,
    since a model that may invent more often never stops.
    """
    if strict:
        _check_enforceable(schema, param)
    intersects = False

    def normalize(node: dict[str, Any]) -> None:
        nonlocal intersects
        node.pop("x-guidance", None)
        for keyword, harmless in _NO_EFFECT.items():
            if node.get(keyword) == harmless:
                del node[keyword]
        if not strict:
            _make_plain(node)
        _translate_format(node, strict)
        combined = node.get("allOf")
        intersects |= isinstance(combined, list) and len(combined) > 1
        intersects |= bool(node.keys() & COMBINING) and len(constraints(node) - {"type"}) > 1

    tidied: dict[str, Any] = rewrite(schema, normalize)
    nodes = dict(places(tidied))
    anchors = {f"#{n['$anchor']}": f"#{quote(at)}" for at, n in nodes.items() if "$anchor" in n}
    for node in nodes.values():
        if str(node.get("$ref")) in anchors:
            node["$ref"] = anchors[node["$ref"]]
    _end_loops(tidied, param, strict)
    one_of_branches = [
        branch
        for node in nodes.values()
        if "oneOf" in node and not _require_tag(node, tidied)
        for branch in SchemaNode(tidied, node).each("oneOf")
    ]
    # Where schemas are intersected, each part lists only some of the properties. And closing the
    # branches of a `oneOf` would hide that a value fits two of them.
    if not intersects and (kept_open := reachable(one_of_branches)) is not None:
        for node in nodes.values():
            if id(node) not in kept_open:
                _forbid_unlisted(node)
    return tidied


def unenforceable_keywords(node: Schema) -> list[str]:
    """The keywords of one level that llguidance lacks. A tool that is not strict loses them."""
    found = [k for k in node if k in _UNENFORCEABLE and node[k] not in ({}, _NO_EFFECT.get(k))]
    return found + ["pattern"] * bool(_IRREGULAR.search(str(node.get("pattern"))))


def _make_plain(node: dict[str, Any]) -> None:
    """Drop what cannot be enforced, and mend names of types, in one level of a schema."""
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


def size_problem(text: str, kind: str) -> str:
    """Why a schema or a grammar is too large to compile, if it is."""
    if len(text) > MOST_CHARACTERS:
        return f"it is longer than {MOST_CHARACTERS:,} characters"
    if kind == "json" and text.count(":") > MOST_PROPERTIES:
        listed = sum(len(properties(node)) for _, node in places(json.loads(text)))
        if listed > MOST_PROPERTIES:
            return f"it has more than {MOST_PROPERTIES:,} properties"
    return ""


def _check_enforceable(schema: Schema, param: str) -> None:
    if too_large := size_problem(json.dumps(schema, ensure_ascii=False), "json"):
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
            problem = "leads round in a circle, so no value can ever be complete."
            raise unenforceable(param, f"the $ref at #{pointer[:200]} {problem}")
        del node["$ref"]


def _translate_format(node: dict[str, Any], strict: bool) -> None:
    name = str(node.get("format"))
    if name == "url":
        node["format"] = "uri"
    elif name in _UUIDS and "pattern" not in node:
        node["pattern"] = _UUIDS[node.pop("format")]
    elif not strict and name not in FORMATS:
        node.pop("format", None)


def _forbid_unlisted(node: dict[str, Any]) -> None:
    listed = properties(node)
    open_ended = node.keys() & {"patternProperties", "minProperties"}
    if listed and not open_ended and required(node) <= listed.keys():
        node.setdefault("additionalProperties", False)


def _require_tag(union: dict[str, Any], root: Schema) -> bool:
    """Require a `oneOf`'s discriminator. Returns whether that alone tells its branches apart."""
    tag = follow(union, "#/discriminator/propertyName")
    if not isinstance(tag, str):
        return False
    union["required"] = sorted({tag, *required(union)})
    tags: list[str] = []
    for branch in SchemaNode(root, union).each("oneOf"):
        text = TextSchema.of(branch.argument(tag))
        if not (text and text.choices) or text.nullable or branch.schema.get("type") != "object":
            return False
        tags += text.choices
    distinct = len(tags) == len(set(tags))
    if distinct and "anyOf" not in union:  # No value can then fit two branches.
        union["anyOf"] = union.pop("oneOf")
    return distinct
