"""From a reply's Markdown to a tree of elements, which the console builds without parsing HTML."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, TypeAlias

import msgspec
from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from corral.errors import InvalidRequest

Element: TypeAlias = list[Any]
"""A tag, a dict of properties, and then the children, each of which is an element or text."""

_MOST_DEPTH = 64
_MOST_TREE_BYTES = 16 * 2**20
_MOST_HIGHLIGHTED_CHARACTERS = 2**16
_FOLLOWABLE = re.compile("https?://|mailto:", re.IGNORECASE)
_LINE_END = re.compile("\r\n?|\n")
_CLASSES = {
    kinds.Comment: "comment",
    kinds.Keyword: "keyword",
    kinds.Operator.Word: "keyword",
    kinds.Name.Tag: "keyword",
    kinds.String: "string",
    kinds.Number: "number",
    kinds.Name.Attribute: "name",
    kinds.Name.Builtin: "name",
    kinds.Name.Class: "name",
    kinds.Name.Decorator: "name",
    kinds.Name.Function: "name",
    kinds.Generic.Inserted: "string",
    kinds.Generic.Deleted: "deleted",
}


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:  # noqa: N802
        return bool(_FOLLOWABLE.match(url))


# The parser drops what is nested past its own limit, so `_elements` refuses the text before that.
_parser = _Parser("commonmark", {"html": False, "maxNesting": _MOST_DEPTH + 2})
_parser.enable(["table", "strikethrough"])


def tree_json(text: str) -> bytes:
    """The text's `blocks`, and how many of its first blocks and lines are `settled`.

    More text at the end cannot change where a settled block ends, so a client that is given a
    reply in pieces need not send those lines again.
    """
    tokens = _parser.parse(text)
    starts = [each.map[0] for each in tokens if each.level == 0 and each.map]
    # A table is known only from its second line, so that many lines must be whole.
    last_sure_line = len(_LINE_END.findall(text)) - 2
    settled = sum(start <= last_sure_line for start in starts[1:])
    extent = {"blocks": settled, "lines": starts[settled] if settled else 0}
    tree = msgspec.json.encode({"blocks": _elements(tokens), "settled": extent})
    if len(tree) > _MOST_TREE_BYTES:
        message = f"The text would take over {_MOST_TREE_BYTES // 2**20} MiB once formatted."
        raise InvalidRequest(message, param="text")
    return tree


def _elements(tokens: Sequence[Token]) -> list[Element]:
    open_elements: list[Element] = [[]]
    for token in _flattened(tokens):
        if token.nesting < 0:
            open_elements.pop()
        elif token.nesting > 0:
            open_elements[-1].append(element := [token.tag, _properties(token)])
            open_elements.append(element)
        elif leaf := _leaf(token):
            open_elements[-1].append(leaf)
        if len(open_elements) > _MOST_DEPTH:
            raise InvalidRequest(f"The text is nested over {_MOST_DEPTH} deep.", param="text")
    return open_elements[0]


def _flattened(tokens: Sequence[Token]) -> Iterator[Token]:
    for token in tokens:
        yield from (token.children or []) if token.type == "inline" else [token]


def _properties(token: Token) -> dict[str, object]:
    properties: dict[str, object] = dict(token.attrs)
    if style := properties.pop("style", None):
        properties["className"] = str(style).removeprefix("text-align:")
    return properties


def _leaf(token: Token) -> Element | str:
    match token.type:
        case "fence" | "code_block":
            language = "".join(token.info.split()[:1])
            return ["pre", {"language": language}, *_highlighted(token.content, language)]
        case "code_inline":
            return ["code", {}, token.content]
        case "image":  # Fetching it would tell another host what the conversation is about.
            return ["a", {"href": token.attrs["src"]}, token.content or token.attrs["src"]]
        case "hr" | "hardbreak":
            return [token.tag, {}]
        case "softbreak":
            return "\n"
    return token.content


def _highlighted(code: str, language: str) -> list[Element | str]:
    code = code.removesuffix("\n")
    if len(code) > _MOST_HIGHLIGHTED_CHARACTERS or not (lexer := _lexer(language)):
        return [code]
    # Many lexers know a line only by its end.
    pieces = [(_class_of(kind), text) for kind, text in lexer.get_tokens(code + "\n") if text]
    if "".join(text for _, text in pieces) != code + "\n":  # A few lexers drop or rewrite text.
        return [code]
    pieces[-1] = pieces[-1][0], pieces[-1][1][:-1]
    runs = (
        (name, "".join(text for _, text in run)) for name, run in groupby(pieces, lambda p: p[0])
    )
    return [["span", {"className": name}, text] if name else text for name, text in runs if text]


@lru_cache(64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


def _class_of(kind: Any) -> str:
    while kind and kind not in _CLASSES:
        kind = kind.parent
    return _CLASSES.get(kind, "")
