"""Compiling grammars with llguidance, off the engine's thread."""

import functools
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import is_lark_syntax

from corral.errors import InvalidRequest
from corral.protocol import Grammar, Subgrammar
from corral.schema_tree import DEFINITIONS, follow, places, rewrite
from corral.worker.gbnf import gbnf_to_lark
from corral.worker.intake import stop_if_cancelled
from corral.worker.tokenizer import Tokenizer

MOST_CHARACTERS = 2**19
"""In one schema or grammar. llguidance recurses along references, and this much fits the stack."""

MOST_PROPERTIES = 5000
"""In one schema, as at OpenAI. The time to compile grows with their square."""

_MOST_FOR_ALL_TOOLS = 16 * MOST_CHARACTERS
_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=20_000, step_max_items=500_000)
_JSON_SPACE = r" |\n[ \t]{0,64}"
"""Bounded, or a model can write it for ever. With none, one that would indent invents odd keys."""
_BY_TYPE_ALONE = {"type", "properties", "required", "items", "enum", "anyOf"}
_REFERRING = {"$ref", *DEFINITIONS}


class _Vocabulary:
    """A vocabulary as llguidance asks for it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocab = tokenizer.vocab
        self._tokenizer = tokenizer
        self.tokens = [vocab.piece(token) for token in range(vocab.size)]
        self.eos_token_id = min(vocab.endings)
        self.special_token_ids = sorted(tokenizer.marker_tokens | vocab.unknown | vocab.endings)

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_exactly(text)


class Grammars:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # It takes up to a second, which neither the load nor the first request should wait for.
        self._vocabulary = ThreadPoolExecutor(1).submit(self._read_vocabulary)
        self._compile = functools.lru_cache(maxsize=64)(self._compile_afresh)

    def matcher(self, grammar: Grammar) -> LLMatcher:
        """A matcher that has read the grammar's opening. Copy it for each sequence."""
        matcher = self._compile(grammar.lark, grammar.parts).deep_copy()
        opening = list(self._opening(grammar))
        if matcher.try_consume_tokens(opening) < len(opening):
            raise InvalidRequest(
                "The assistant's message that is to be continued does not fit the format or the "
                "tool call that is asked for.",
                param="messages",
            )
        return matcher

    def _opening(self, grammar: Grammar) -> Iterator[int]:
        """A marker that the reply's format has no use for is only text."""
        tokenizer = self._tokenizer
        for token in tokenizer.encode_reply(grammar.opening):
            if token in tokenizer.marker_tokens and f"<[{token}]>" not in grammar.lark:
                yield from tokenizer.encode_exactly(tokenizer.vocab.piece(token))
            else:
                yield token

    def _read_vocabulary(self) -> llguidance.LLTokenizer:
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer))
        return llguidance.LLTokenizer(wrapper, eos_token=sorted(self._tokenizer.vocab.endings))

    def _compile_afresh(self, lark: str, parts: tuple[Subgrammar, ...]) -> LLMatcher:
        if len(lark) > _MOST_FOR_ALL_TOOLS:
            raise _refusal("tools", "they have too many parameters")
        fits = not any(_excess(part.text, part.kind) for part in parts)
        matcher = self._build(lark, list(map(_definition if fits else _enforceable, parts)))
        if matcher.is_error():
            matcher = self._build(lark, list(map(_enforceable, parts)))
        trial = matcher.deep_copy()
        trial.compute_bitmask()  # A grammar with no sentence compiles, and fails only here.
        if trial.is_error():
            raise _refusal(parts[0].param if parts else "tools", trial.get_error())
        return matcher

    def _build(self, lark: str, definitions: list[dict[str, Any]]) -> LLMatcher:
        named = [{"name": f"g{number}", **each} for number, each in enumerate(definitions)]
        grammar = json.dumps({"grammars": [{"lark_grammar": lark}, *named]})
        return LLMatcher(self._vocabulary.result(), grammar, log_level=0, limits=_LIMITS)


def _excess(text: str, kind: str) -> str:
    """Why it is too large to compile, if it is."""
    if len(text) > MOST_CHARACTERS:
        return f"it is longer than {MOST_CHARACTERS:,} characters"
    if kind == "json" and text.count(":") > MOST_PROPERTIES:
        listed = (node.get("properties") for _, node in places(json.loads(text)))
        if sum(len(each) for each in listed if isinstance(each, dict)) > MOST_PROPERTIES:
            return f"it has more than {MOST_PROPERTIES:,} properties"
    return ""


def _definition(part: Subgrammar) -> dict[str, Any]:
    if part.strict and (excess := _excess(part.text, part.kind)):
        raise _refusal(part.param, excess)
    if part.kind == "json":
        schema = json.loads(part.text)
        if part.strict:
            rewrite(schema, functools.partial(_refuse_loopholes, part.param))
        return _json_definition(schema, lenient=not part.strict)
    if part.kind == "regex":
        (definition,) = json.loads(LLMatcher.grammar_from_regex(part.text))["grammars"]
        return {"lark_grammar": definition["lark_grammar"]}
    try:
        return {"lark_grammar": part.text if is_lark_syntax(part.text) else gbnf_to_lark(part.text)}
    except RecursionError as error:
        raise _refusal(part.param, "it is nested too deeply") from error
    except ValueError as error:
        raise _refusal(part.param, str(error)) from error


def _json_definition(schema: Any, *, lenient: bool) -> dict[str, Any]:
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        return {"json_schema": schema}
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient}
    if any(_takes_unlisted_keys(node) for _, node in places(schema)):
        # With \u, an unlisted key could be another spelling of a listed one.
        options["json_allowed_escapes"] = 'nrbtf"\\'
    return {"json_schema": schema | {"x-guidance": options}}


def _takes_unlisted_keys(node: dict[str, Any]) -> bool:
    lists = node.get("properties") or node.get("patternProperties")
    return bool(lists) and node.get("additionalProperties") is not False


def _refuse_loopholes(param: str, node: dict[str, Any]) -> None:
    # llguidance would count a key that is written twice as two.
    least = node.get("minProperties")
    if isinstance(least, int) and least > max(1, len(node.get("required") or ())):
        raise _refusal(param, "minProperties cannot be enforced beyond the required properties")


def _enforceable(part: Subgrammar) -> dict[str, Any]:
    """The part if it compiles. If it does not and need not be strict, as much of it as does."""
    definition = _definition(part)
    excess = _excess(part.text, part.kind)
    if not (problem := excess or _problem(definition)):
        return definition
    if part.strict:
        broken: list[str] = []
        if part.kind == "json":
            rewrite(json.loads(part.text), lambda node: broken.extend(_broken_keywords(node)))
        raise _refusal(part.param, ": ".join([*broken[:1], problem]))
    schema = json.loads(part.text)
    for loosen in (
        functools.partial(_drop_broken_keywords, schema),
        functools.partial(_keep_only, _BY_TYPE_ALONE | _REFERRING),
        functools.partial(_keep_only, _BY_TYPE_ALONE),
    )[1 if excess else 0 :]:
        schema = rewrite(schema, loosen)
        definition = _json_definition(schema, lenient=True)
        if not (_excess(json.dumps(schema), "json") or _problem(definition)):
            return definition
    return _json_definition({"type": "object"} if _is_object(schema) else {}, lenient=True)


def _drop_broken_keywords(root: Any, node: dict[str, Any]) -> None:
    if follow(root, node.get("$ref")) is None:
        node.pop("$ref", None)
    for keyword in list(_broken_keywords(node)):
        del node[keyword]


def _broken_keywords(node: dict[str, Any]) -> Iterator[str]:
    """Such as a pattern with a look-ahead, or a `required` that is no list."""
    for keyword, value in node.items():
        local = keyword == "$ref" and str(value).startswith("#")
        nested = isinstance(value, dict) or keyword in ("anyOf", "oneOf", "allOf", "prefixItems")
        if not (local or nested) and _problem(_json_definition({keyword: value}, lenient=True)):
            yield keyword


def _keep_only(keywords: set[str], node: dict[str, Any]) -> None:
    for keyword in node.keys() - keywords:
        del node[keyword]
    if node.get("properties"):
        node["additionalProperties"] = False


def _is_object(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "object"


def _problem(definition: dict[str, Any]) -> str:
    stop_if_cancelled()
    return LLMatcher.validate_grammar(json.dumps({"grammars": [definition]}), limits=_LIMITS)


def _refusal(param: str, problem: str) -> InvalidRequest:
    cause = re.sub(r"\s+", " ", problem.replace("<non-verbose>", "")).strip()[:500]
    return InvalidRequest(
        f"{param} cannot be enforced: {cause}", param=param, code="invalid_format"
    )
