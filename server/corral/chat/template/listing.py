"""Having a template list tools without leaving any of their parameters out.

Some templates print a schema whole. Others walk it, and pass over what their authors never met,
such as a `$ref`, the items of an array, or a parameter that is called `type`.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from corral.chat.conversation import Schema, Tool
from corral.chat.template.jinja import PROBE_USER, JinjaTemplate, plain_tool
from corral.chat.tools.schemas.node import SchemaNode, properties
from corral.text.schema_tree import DEFINITIONS, places, rewrite

_VARIABLES = ("tools", "xml_tools")
_KEYWORDS = (
    "type",
    "description",
    "properties",
    "required",
    "nullable",
    "items",
    "enum",
    "default",
)
_MOST_INLINED = 1000
"""The most references to inline in one schema, since each could double the schema's size."""
_WORD = re.compile(r"\w+")


def _described(name: str) -> dict[str, Any]:
    return {"type": "string", "description": f"probe_{name}"}


def _object(**listed: Any) -> dict[str, Any]:
    return {"type": "object", "properties": listed}


_AWKWARD = _object(
    referred={"$ref": "#/$defs/a"},
    either={"anyOf": [_object(a=_described("branch")), {"type": "null"}]},
    many={"type": "array", "items": _object(a=_described("item"))},
) | {"$defs": {"a": _object(a=_described("definition"))}}


@dataclass(frozen=True)
class ToolListing:
    variable: str
    """The name under which the template takes the tools."""
    prints_schemas: bool
    hidden_names: frozenset[str]
    """The template leaves out a parameter that has one of these names."""

    def complete(self, tool: Tool, template: JinjaTemplate) -> Tool:
        """The tool, with whatever the template would leave out of it added to its description."""
        tool = replace(tool, parameters=_simplified(tool.parameters))
        bare = replace(tool, parameters={})
        if not (prompt := _prompt(template, self.variable, tool)):
            return _with_note(bare, "its parameters", tool.parameters)
        without = _prompt(template, self.variable, bare)

        def is_shown(schema: Schema) -> bool:
            return not any(
                word in self.hidden_names or prompt.count(word) <= without.count(word)
                for word in set(_words(schema))
            )

        listed = properties(tool.parameters)
        if not is_shown({**tool.parameters, "properties": {}}):
            return _with_note(tool, "its parameters", tool.parameters)
        for name in [name for name in listed if not is_shown(_object(**{name: listed[name]}))]:
            tool = _with_note(tool, f"its parameter {name}", listed[name])
        return tool


def probe_listing(template: JinjaTemplate) -> ToolListing | None:
    def prompt(variable: str, parameters: Schema) -> str:
        return _prompt(template, variable, Tool("probe_tool", "probe_use", parameters))

    plain = _object(a=_described("parameter"))
    if not (name := next((v for v in _VARIABLES if "probe_use" in prompt(v, plain)), None)):
        return None
    keywords = prompt(name, _object(**{each: _described(each) for each in _KEYWORDS}))
    hidden = frozenset(each for each in _KEYWORDS if f"probe_{each}" not in keywords)
    awkward = prompt(name, _AWKWARD)
    whole = all(f"probe_{each}" in awkward for each in ("branch", "item", "definition"))
    return ToolListing(name, whole and not hidden, hidden)


def _prompt(template: JinjaTemplate, variable: str, tool: Tool) -> str:
    return template.attempt(PROBE_USER, **{variable: [plain_tool(tool)]})


def _words(schema: Schema) -> Iterator[str]:
    """A word from each thing that a model must be shown: names, choices and descriptions."""
    for _, node in places(schema):
        choices = node.get("enum") if isinstance(node.get("enum"), list) else [node.get("const")]
        yield from properties(node)
        for text in (*(choices or ()), node.get("description")):
            if isinstance(text, str) and (words := _WORD.findall(text[:200])):
                yield max(words, key=len)


def _with_note(tool: Tool, subject: str, schema: Any) -> Tool:
    note = f"The JSON schema of {subject}: {json.dumps(schema, ensure_ascii=False)}"
    return replace(tool, description=f"{tool.description} {note}".lstrip())


def _simplified(root: Schema) -> Schema:
    """A copy in which references are inlined, and optional values are marked `nullable`."""
    inlined = count()

    def simplify(schema: Any, trail: tuple[str, ...]) -> Any:
        def change(node: dict[str, Any]) -> None:
            target = SchemaNode(root, node).target()
            if target and target.pointer not in trail and next(inlined) < _MOST_INLINED:
                _absorb(node, "$ref", simplify(target.schema, (*trail, target.pointer)))
            for keyword in ("allOf", "anyOf", "oneOf"):
                branches = SchemaNode(node, node).each(keyword)
                others = [branch.schema for branch in branches if not branch.is_null()]
                if len(others) == 1:
                    _absorb(node, keyword, others[0])
                    node |= {"nullable": True} if len(branches) > 1 else {}

        return rewrite({k: v for k, v in schema.items() if k not in DEFINITIONS}, change)

    simplified: dict[str, Any] = simplify(root, ("",))
    if any("$ref" in node for _, node in places(simplified)):
        simplified |= {keyword: root[keyword] for keyword in DEFINITIONS & root.keys()}
    return simplified


def _absorb(node: dict[str, Any], keyword: str, inner: Schema) -> None:
    """Put a schema's keywords in the place of the one that held it, if none of them clashes."""
    clashes = {key for key in inner.keys() & node.keys() if inner[key] != node[key]}
    if clashes <= {keyword, "description", "title", "default"}:
        del node[keyword]
        node |= {key: value for key, value in inner.items() if key not in node}
