"""Telling what an argument between tags is, since text stands there without quotes."""

from typing import NamedTuple

from corral.chat.tools.schemas.node import TYPES, SchemaNode, constraints
from corral.chat.tools.schemas.text import NULLS, TextSchema

_BRACKETS = {"array": "[", "object": "{"}
_STARTS = _BRACKETS | {"boolean": "tfTF"} | dict.fromkeys(("integer", "number"), "-0123456789")


class TaggedValue(NamedTuple):
    text: TextSchema | None
    """None if the value is never text, and so is always written as JSON."""
    types: frozenset[str] = frozenset()
    """The JSON types that a text is read as, if it spells a value of one."""
    structures: tuple[tuple[str, SchemaNode], ...] = ()
    """The schema that the value follows, in place of being text, by its first character."""

    @classmethod
    def of(cls, node: SchemaNode) -> "TaggedValue":
        if node.value is not False and not constraints(node.schema):
            return cls(TextSchema(), TYPES)
        if text := TextSchema.of(node):
            return cls(text)
        texts, types, structures = [], set(), []
        branches = node.branches(overlapping=False) or []
        if not any(text.is_free for each in branches if (text := TextSchema.of(each))):
            return cls._of_choices(branches)
        for branch in branches:
            kind = str(branch.schema.get("type"))
            if (text := TextSchema.of(branch)) and not text.nullable:
                texts.append(text)
            elif constraints(branch.schema) == {"type"} and kind in TYPES:
                types.add(kind)
            elif kind in _BRACKETS:
                structures.append((_BRACKETS[kind], branch))
            else:
                return cls(None)
        # Free text includes all of the other texts.
        return cls(TextSchema(), frozenset(types), tuple(structures))

    @classmethod
    def _of_choices(cls, branches: list[SchemaNode]) -> "TaggedValue":
        """One of some texts, or else a value of another type, as in `"auto" | int`."""
        choices: list[str] = []
        structures: list[tuple[str, SchemaNode]] = []
        nullable = False
        for branch in branches:
            kind = str(branch.schema.get("type"))
            if (text := TextSchema.of(branch)) and text.choices and not text.nullable:
                choices += text.choices
            elif kind in _STARTS:
                structures += [(start, branch) for start in _STARTS[kind]]
            elif branch.is_null() or branch.value == {"type": "null", "enum": [None]}:
                nullable = True
            else:
                return cls(None)
        starts = tuple(start for start, _ in structures)
        if not choices or any(c.lstrip().startswith(starts) or c in NULLS for c in choices):
            return cls(None)
        return cls(TextSchema(nullable, tuple(choices)), structures=tuple(structures))

    @property
    def reading(self) -> object:
        """A key that is equal for any two values which are read in the same way."""
        brackets = {bracket for bracket, _ in self.structures}
        return self.text and (self.text.nulls, self.types, brackets)
