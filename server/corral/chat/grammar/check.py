"""Trying a grammar with llguidance before a worker is given it.

A compile cannot be interrupted, and some small schemas take minutes. This runs where rendering
does, in a process that has a deadline, so a worker compiles only what is known to be quick.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import is_lark_syntax
from msgspec.structs import replace

from corral.chat.grammar.gbnf import gbnf_to_lark
from corral.chat.grammar.lark import Subgrammar, UncheckedGrammar
from corral.chat.grammar.values import JSON_SPACE
from corral.chat.memo import Memo
from corral.chat.tools.schemas import MOST_CHARACTERS
from corral.chat.tools.schemas.tidy import size_problem
from corral.protocol import PARSER_LIMITS, Grammar, GrammarPart
from corral.text.grammar_errors import one_line, unenforceable
from corral.text.schema_tree import DEFINITIONS, follow, places, rewrite

_MOST_LARK_CHARACTERS = 16 * MOST_CHARACTERS
_LIMITS = LLParserLimits(**PARSER_LIMITS)  # type: ignore[arg-type]
_BYTES = LLTokenizer("byte")
_TOKEN_ID = re.compile(r"<\[\d+\]>")
_BY_TYPE_ALONE = {"type", "properties", "required", "items", "enum", "anyOf"}
_REFERRING = {"$ref", *DEFINITIONS}


def checked(
    build: Callable[[], UncheckedGrammar], memo: Memo, *inputs: object
) -> tuple[Grammar, tuple[str, ...]]:
    """The grammar, and a sentence about each schema that is enforced only in part.

    `inputs` are all that `build` depends on.
    """
    key = memo.key("grammar", *inputs)
    grammar, warnings = memo.get(key, lambda: _check(build()))
    return replace(grammar, key=key), warnings


def _check(unchecked: UncheckedGrammar) -> tuple[Grammar, tuple[str, ...]]:
    if len(unchecked.lark) > _MOST_LARK_CHARACTERS:
        raise unenforceable(unchecked.param, "they have too many parameters")
    if not any(size_problem(part.text, part.kind) for part in unchecked.parts):
        grammar = _grammar(unchecked, map(_definition, unchecked.parts))
        if not _compile_problem(grammar):
            return grammar, unchecked.warnings
    parts = list(map(_enforceable, unchecked.parts))
    grammar = _grammar(unchecked, (definition for definition, _ in parts))
    if problem := _compile_problem(grammar):
        raise unenforceable(unchecked.param, problem)
    warnings = dict.fromkeys(warning for _, warning in parts if warning)
    return grammar, (*unchecked.warnings, *warnings)


def _grammar(unchecked: UncheckedGrammar, definitions: Iterable[dict[str, Any]]) -> Grammar:
    parts = (
        GrammarPart(part.kind, part.text, json.dumps({"name": f"g{number}", **definition}))
        for number, (part, definition) in enumerate(zip(unchecked.parts, definitions, strict=True))
    )
    return Grammar(unchecked.lark, tuple(parts), unchecked.param)


def _definition(part: Subgrammar) -> dict[str, Any]:
    if part.kind == "json":
        return _json_definition(json.loads(part.text), lenient=False)
    if too_large := size_problem(part.text, part.kind):
        raise unenforceable(part.param, too_large)
    if part.kind == "regex":
        (definition,) = json.loads(LLMatcher.grammar_from_regex(part.text))["grammars"]
        return {"lark_grammar": definition["lark_grammar"]}
    try:
        return {"lark_grammar": part.text if is_lark_syntax(part.text) else gbnf_to_lark(part.text)}
    except RecursionError as error:
        raise unenforceable(part.param, "it is nested too deeply") from error
    except ValueError as error:
        raise unenforceable(part.param, str(error)) from error


def _json_definition(schema: Any, *, lenient: bool = True) -> dict[str, Any]:
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        return {"json_schema": schema}
    options: dict[str, object] = {"whitespace_pattern": JSON_SPACE, "lenient": lenient}
    if any(_takes_unlisted_keys(node) for _, node in places(schema)):
        # With \u, an unlisted key could be another spelling of a listed one.
        options["json_allowed_escapes"] = 'nrbtf"\\'
    else:
        options["json_allow_general_unicode_escapes"] = True
    return {"json_schema": schema | {"x-guidance": options}}


def _takes_unlisted_keys(node: dict[str, Any]) -> bool:
    lists = node.get("properties") or node.get("patternProperties")
    return bool(lists) and node.get("additionalProperties") is not False


def _enforceable(part: Subgrammar) -> tuple[dict[str, Any], str]:
    """The part if it compiles. If it need not be strict, as much of it as does, and a warning."""
    definition, too_large = _definition(part), size_problem(part.text, part.kind)
    if not (problem := too_large or _part_problem(definition)):
        return definition, ""
    broken: list[str] = []
    if part.kind == "json" and not too_large:
        rewrite(json.loads(part.text), lambda node: broken.extend(_broken_keywords(node)))
    problem = ": ".join([*broken[:1], problem])
    if part.strict:
        raise unenforceable(part.param, problem)
    warning = f"{part.param} is enforced only in part: {one_line(problem)}"
    return _loosened(json.loads(part.text), too_large=bool(too_large)), warning


def _loosened(schema: Any, *, too_large: bool) -> dict[str, Any]:
    """The first of ever looser schemas that compiles. Only the last steps make one smaller."""
    for loosen in (
        lambda node: None,
        partial(_drop_broken_keywords, schema),
        partial(_keep_only, _BY_TYPE_ALONE | _REFERRING),
        partial(_keep_only, _BY_TYPE_ALONE),
    )[2 if too_large else 0 :]:
        schema = rewrite(schema, loosen)
        definition = _json_definition(schema)
        if not (size_problem(json.dumps(schema), "json") or _part_problem(definition)):
            return definition
    is_object = isinstance(schema, dict) and schema.get("type") == "object"
    return _json_definition({"type": "object"} if is_object else {})


def _drop_broken_keywords(root: Any, node: dict[str, Any]) -> None:
    if follow(root, node.get("$ref")) is None:
        node.pop("$ref", None)
    for keyword in list(_broken_keywords(node)):
        del node[keyword]


def _broken_keywords(node: dict[str, Any]) -> Iterator[str]:
    """The keywords that llguidance refuses, such as a `required` that is no list."""
    for keyword, value in node.items():
        local = keyword == "$ref" and str(value).startswith("#")
        nested = isinstance(value, dict) or keyword in ("anyOf", "oneOf", "allOf", "prefixItems")
        if not (local or nested) and _part_problem(_json_definition({keyword: value})):
            yield keyword


def _keep_only(keywords: set[str], node: dict[str, Any]) -> None:
    for keyword in node.keys() - keywords:
        del node[keyword]
    if node.get("properties"):
        node["additionalProperties"] = False


def _compile_problem(grammar: Grammar) -> str:
    """Why the grammar is unusable, if it is. Validating misses some faults that compiling finds.

    There is no vocabulary here, so the worker is left to find fault with special tokens.
    """
    if problem := LLMatcher.validate_grammar(grammar.definition, limits=_LIMITS):
        return problem
    definition = _TOKEN_ID.sub("<[256]>", grammar.definition)
    error = LLMatcher(_BYTES, definition, log_level=0, limits=_LIMITS).get_error()
    return "it is too large" if error.startswith("panic") else ""


def _part_problem(definition: dict[str, Any]) -> str:
    return LLMatcher.validate_grammar(json.dumps({"grammars": [definition]}), limits=_LIMITS)
