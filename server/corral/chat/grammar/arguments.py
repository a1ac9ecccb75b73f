"""The grammar of one tool's arguments, in a format's syntax."""

from collections.abc import Callable
from functools import partial

from corral.chat.conversation import Tool
from corral.chat.grammar.lark import ANY, ANY_SPACE, REST, SPACE, Lark, either, quoted
from corral.chat.grammar.values import COMMA, Spelling, ValueGrammar
from corral.chat.tools.notation import ArgumentSyntax, Json, Keywords, Quoted, Tagged
from corral.chat.tools.pairs import Pair, Pairs
from corral.chat.tools.schemas import NULLS, Node, unenforceable_keywords
from corral.chat.tools.tagged import TaggedValue
from corral.errors import InvalidRequest
from corral.text.schema_tree import places

_FREE_KEY = r"/[\w.-]{1,64}/"


class ArgumentGrammar:
    def __init__(self, lark: Lark, syntax: ArgumentSyntax, tool: Tool, parameters: Node) -> None:
        self._lark = lark
        self._syntax = syntax
        self._tool = tool
        self._parameters = parameters
        self._pairs = Pairs(parameters)
        quote = syntax.quote if isinstance(syntax, Quoted) else None
        spelling = Spelling(python=not isinstance(syntax, Json), quote=quote)
        self._values = ValueGrammar(lark, spelling, tool.param, strict=tool.strict)
        left_out = {k for _, node in places(tool.parameters) for k in unenforceable_keywords(node)}
        if left_out and not tool.strict:
            listed = ", ".join(sorted(left_out))
            lark.warnings[f"{tool.param} is enforced only in part: without {listed}."] = None

    def expression(self) -> str:
        match self._syntax:
            case Json() | Quoted():
                return self._values.arguments(self._parameters, self._pairs)
            case Tagged() as tags:
                return self._list(partial(self._tagged, tags), "")
            case Keywords():
                spaced = any(key[:1].isspace() for key in self._pairs.keys)
                if spaced:  # Optional white space before such a key could not be told from its own.
                    return self._list(self._keyword, '", "')
                return f"{SPACE} {self._list(self._keyword, COMMA)}"

    def _list(self, write: Callable[[Pair], str], separator: str) -> str:
        pairs, tool = self._pairs, self._tool
        if pairs.unmet:
            cause = f"{tool.param}: this model's tool calls cannot be held to {min(pairs.unmet)}"
            if tool.strict:
                way_out = "Move it into a property, or leave strict out."
                raise InvalidRequest(f"{cause} at the top of a schema. {way_out}", param=tool.param)
            self._lark.warnings[f"{cause} at the top of a schema."] = None
        written = {pair: write(pair) for variant in pairs.variants for pair in variant}
        return self._values.members(pairs, written, separator)

    def _key(self, pair: Pair) -> str:
        if pair.key is not None:
            return quoted(pair.key)
        return self._lark.without(map(quoted, self._pairs.keys), _FREE_KEY)

    def _keyword(self, pair: Pair) -> str:
        key = self._lark.phrase("$key=", {"$key": self._key(pair)})
        return f"{key} {self._value_or_null(pair)}"

    def _value_or_null(self, pair: Pair) -> str:
        value = self._values.value(pair.value)
        return self._values.or_null(value) if self._omissible(pair) else value

    def _tagged(self, tags: Tagged, pair: Pair) -> str:
        lark, value, gaps = self._lark, TaggedValue.of(pair.value), {"$key": self._key(pair)}
        close = lark.phrase(f"^{tags.close}")
        if not value.text:
            opening = lark.phrase(f"{tags.open}^", gaps | {"$is_text": '"false"'})
            return f"{opening} {self._value_or_null(pair)} {close}"
        nulls = NULLS if value.text.choices and self._omissible(pair) else value.text.nulls
        brackets = [f"{ANY_SPACE} {quoted(each)} {REST}" for each, _ in value.structures]
        _, after = tags.padding or ("", "")
        text = lark.without(brackets, self._values.raw_text(value.text, tags.close, nulls, after))
        text = self._padded(text, tags, may_be_empty=value.text.may_be_empty)
        options = [f"{SPACE} {self._values.value(node)} {close}" for _, node in value.structures]
        options.append(lark.up_to_first(text, tags.close))
        return f"{lark.phrase(tags.open, gaps)} {either(options)}"

    def _padded(self, text: str, tags: Tagged, *, may_be_empty: bool) -> str:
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

    def _omissible(self, pair: Pair) -> bool:
        return pair.key in self._pairs.omissible
