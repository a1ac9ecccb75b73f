"""Telling what an argument between tags is, since text stands there without quotes."""

from typing import NamedTuple

from corral.chat import schemas
from corral.chat.schemas import Node, Text

_BRACKETS = {"array": "[", "object": "{"}


class TaggedValue(NamedTuple):
    text: Text | None
    """None if the value is never text, and so is always written as JSON."""
    types: frozenset[str] = frozenset()
    """The JSON types that a text is read as, if it spells a value of one."""
    structures: tuple[tuple[str, Node], ...] = ()
    """The schema that the value follows, in place of being text, after each opening bracket."""

    @classmethod
    def of(cls, node: Node) -> "TaggedValue":
        if node.value is not False and not schemas.constraints(node.schema):
            return cls(Text(), schemas.TYPES)
        if text := node.text():
            return cls(text)
        texts, types, structures = [], set(), []
        for branch in node.branches(overlapping=False) or ():
            kind = str(branch.schema.get("type"))
            if (text := branch.text()) and text.is_free and not text.nullable:
                texts.append(text)
            elif schemas.constraints(branch.schema) == {"type"} and kind in schemas.TYPES:
                types.add(kind)
            elif kind in _BRACKETS:
                structures.append((_BRACKETS[kind], branch))
            else:
                return cls(None)
        return cls(texts[0], frozenset(types), tuple(structures)) if texts else cls(None)

    @property
    def reading(self) -> object:
        """Equal for any two values that are read in the same way."""
        brackets = {bracket for bracket, _ in self.structures}
        return self.text and (self.text.nulls, self.types, brackets)
