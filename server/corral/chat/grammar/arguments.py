"""The grammar of one tool's arguments, in a format's syntax."""

from collections.abc import Callable
from functools import partial

from corral.chat.conversation import Tool
from corral.chat.grammar.lark import ANY, ANY_SPACE, REST, SPACE, LarkBuilder, either, quoted
from corral.chat.grammar.values import COMMA, ValueGrammar, ValueSpelling
from corral.chat.tools.notation import (
    ArgumentSyntax,
    JsonArguments,
    KeywordArguments,
    QuotedArguments,
    TaggedArguments,
)
from corral.chat.tools.properties import Properties, Property
from corral.chat.tools.schemas.node import SchemaNode
from corral.chat.tools.schemas.text import NULLS
from corral.chat.tools.schemas.tidy import unenforceable_keywords
from corral.chat.tools.tagged import TaggedValue
from corral.errors import InvalidRequest
from corral.text.schema_tree import places

_FREE_KEY = r"/[\w.-]{1,64}/"


class ArgumentGrammar:
    def __init__(
        self, lark: LarkBuilder, syntax: ArgumentSyntax, tool: Tool, parameters: SchemaNode
    ) -> None:
        self._lark = lark
        self._syntax = syntax
        self._tool = tool
        self._parameters = parameters
        self._props = Properties(parameters)
        quote = syntax.quote if isinstance(syntax, QuotedArguments) else None
        spelling = ValueSpelling(python=not isinstance(syntax, JsonArguments), quote=quote)
        self._values = ValueGrammar(lark, spelling, tool.param, strict=tool.strict)
        left_out = {k for _, node in places(tool.parameters) for k in unenforceable_keywords(node)}
        if left_out and not tool.strict:
            listed = ", ".join(sorted(left_out))
            lark.warnings[f"{tool.param} is enforced only in part: without {listed}."] = None

    def expression(self) -> str:
        match self._syntax:
            case JsonArguments() | QuotedArguments():
                return self._values.arguments(self._parameters, self._props)
            case TaggedArguments() as tags:
                return self._list(partial(self._tagged, tags), "")
            case KeywordArguments():
                spaced = any(key[:1].isspace() for key in self._props.keys)
                if spaced:  # Optional white space before such a key could not be told from its own.
                    return self._list(self._keyword, '", "')
                return f"{SPACE} {self._list(self._keyword, COMMA)}"

    def _list(self, write: Callable[[Property], str], separator: str) -> str:
        props, tool = self._props, self._tool
        if props.unmet:
            cause = f"{tool.param}: this model's tool calls cannot be held to {min(props.unmet)}"
            if tool.strict:
                way_out = "Move it into a property, or leave strict out."
                raise InvalidRequest(f"{cause} at the top of a schema. {way_out}", param=tool.param)
            self._lark.warnings[f"{cause} at the top of a schema."] = None
        written = {prop: write(prop) for variant in props.variants for prop in variant}
        return self._values.members(props, written, separator)

    def _key(self, prop: Property) -> str:
        if prop.key is not None:
            return quoted(prop.key)
        return self._lark.without(map(quoted, self._props.keys), _FREE_KEY)

    def _keyword(self, prop: Property) -> str:
        key = self._lark.phrase("$key=", {"$key": self._key(prop)})
        return f"{key} {self._values.property_value(prop, self._props.omissible)}"

    def _tagged(self, tags: TaggedArguments, prop: Property) -> str:
        lark, value, gaps = self._lark, TaggedValue.of(prop.value), {"$key": self._key(prop)}
        close = lark.phrase(f"^{tags.close}")
        if not value.text:
            opening = lark.phrase(f"{tags.open}^", gaps | {"$is_text": '"false"'})
            return f"{opening} {self._values.property_value(prop, self._props.omissible)} {close}"
        may_omit = value.text.choices and prop.key in self._props.omissible
        nulls = NULLS if may_omit else value.text.nulls
        brackets = [f"{ANY_SPACE} {quoted(each)} {REST}" for each, _ in value.structures]
        _, after = tags.padding or ("", "")
        text = lark.without(brackets, self._values.raw_text(value.text, tags.close, nulls, after))
        text = self._padded(text, tags, may_be_empty=value.text.may_be_empty)
        options = [f"{SPACE} {self._values.value(node)} {close}" for _, node in value.structures]
        options.append(lark.up_to_first(text, tags.close))
        return f"{lark.phrase(tags.open, gaps)} {either(options)}"

    def _padded(self, text: str, tags: TaggedArguments, *, may_be_empty: bool) -> str:
        """The text with its padding, or with none, or with only the padding after it."""
        if not tags.padding:
            return text
        before, after = map(quoted, tags.padding)
        bare = self._lark.without([f"{before} {REST}"], text)
        unpadded = self._lark.without([f"{ANY} {after}"], bare)
        options = [f"{before} {text} {after}", f"{bare} {after}", unpadded]
        if may_be_empty and before == after:
            options.append(before)
        return self._lark.terminal(either(options))
