"""What particular schemas allow, in each syntax for arguments."""

import json
from itertools import permutations
from random import Random

import pytest

from corral.chat.conversation import Conversation, Message, OutputFormat, Tool, ToolCall
from corral.chat.grammar.reply import ReplyPolicy, answer_grammar, reply_grammar
from corral.chat.parser.reply import ReplyParser
from corral.chat.template.chat_template import ChatTemplate
from corral.chat.tools.formats import CALL_FORMATS
from corral.chat.tools.schemas.node import SchemaNode
from corral.chat.tools.schemas.tidy import tool_parameters
from corral.chat.tools.syntax import ReplySyntax
from corral.chat.tools.writer import write_calls
from corral.errors import InvalidRequest
from tests.chat.speaker import read
from tests.chat.templates import JSON_CALLS

NAMES = ["hermes", "qwen3-coder", "glm", "deepseek-v4", "lfm2", "gemma-4"]
FORMATS = {calls.name: calls for calls in CALL_FORMATS}
TEXT, WHOLE, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def shape(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def answer(schema):
    return answer_grammar(OutputFormat("json", schema, "response_format"))


def passes(speaker, name, schema, arguments, strict=False):
    """Whether the call is allowed in the model's own spelling. If so, it must be read back."""
    markup = speaker.markup(FORMATS[name])
    syntax = ReplySyntax(markup, {"f": tool_parameters(schema, strict=strict)})
    grammar = reply_grammar(
        syntax, [Tool("f", "", schema, strict)], ReplyPolicy(must_call=True, several_calls=False)
    )
    text = write_calls(markup.calls.written, [ToolCall("a1b2c3d4e", "f", arguments)])
    if not speaker.allows(grammar, text):
        return False
    for seed in range(8):
        (call,) = read(ReplyParser(syntax), markup.tag(text), Random(seed))
        assert json.loads(call.text) == arguments
    return True


@pytest.mark.parametrize("first", [shape(a=WHOLE), ref("first")])
def test_a_one_of_whose_branches_overlap_is_refused(speaker, first):
    schema = {"oneOf": [first, shape(a=WHOLE, b=WHOLE)], "$defs": {"first": shape(a=WHOLE)}}
    with pytest.raises(InvalidRequest, match="oneOf"):
        speaker.matcher(answer(schema))


def test_a_discriminator_is_required(speaker):
    kinds = {k: shape(kind={"const": k}) | {"required": []} for k in ("cat", "dog")}
    union = {"oneOf": [ref("cat"), ref("dog")], "discriminator": {"propertyName": "kind"}}
    grammar = answer(union | {"$defs": kinds})
    assert speaker.allows(grammar, '{"kind":"dog"}')
    assert not speaker.allows(grammar, "{}")
    assert not speaker.allows(grammar, '{"kind":"dog","more":1}')


def test_an_escape_cannot_repeat_a_key(speaker):
    grammar = answer(shape(**{"a/": WHOLE}) | {"additionalProperties": True})
    assert speaker.allows(grammar, r'{"a/":1,"b":"x\n"}')
    assert not speaker.allows(grammar, r'{"a/":1,"\u0061/":"x"}')
    assert not speaker.allows(grammar, r'{"a/":1,"a\/":"x"}')


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT | {"format": "uri"}, ["https://a.b/c?d=e#f"], ["a b"]),
        (TEXT | {"format": "url"}, ["https://a.b/"], ["a b"]),
        (TEXT | {"format": "date-time"}, ["2024-01-31T10:00:00Z"], ["2024-04-31T10:00:00Z"]),
        (TEXT | {"format": "email"}, ["a.b@c.d"], ["a"]),
        (TEXT | {"format": "ipv6"}, ["fe80::1"], ["1::2::3"]),
        (TEXT | {"format": "uuid4"}, ["00000000-0000-4000-8000-000000000000"], ["0"]),
        (TEXT | {"format": "path"}, ["/tmp"], []),
        (TEXT | {"pattern": r"^[a-z\d]+/\w$|x-"}, ["a1/b", "(x-)"], ["a1/bb"]),
        (TEXT | {"maxLength": 2**53 - 1}, ["a"], []),
        (TEXT | {"format": "uri", "minLength": 1, "maxLength": 9}, ["a:b"], ["a", "a:bcdefghij"]),
        (TEXT | {"format": "date", "pattern": "^19"}, ["1999-01-02"], ["2000-01-02", "19"]),
        (TEXT | {"format": "email", "pattern": r"^(?!\.)"}, ["a@b.c"], ["a"]),
        (TEXT | {"pattern": r"^\S+?[^\s]$"}, ["ab"], ["a b"]),
        ({"type": "array", "items": TEXT, "uniqueItems": True}, [["a", "b"]], [[1]]),
        ({"anyOf": [{"const": "a"}, {"enum": ["b", ""]}, NULL]}, ["a", "b", "", None], ["c"]),
        (TEXT | {"oneOf": [{"const": "a"}, {"const": "b"}]}, ["b"], ["c"]),
        ({"allOf": [{"enum": ["a"]}], "description": "A"}, ["a"], ["b"]),
        ({"anyOf": [{"not": {}}, TEXT]}, ["a"], []),
        ({"anyOf": [{"enum": ["auto"]}, TEXT]}, ["auto", "b"], []),
        ({"anyOf": [{"const": "auto"}, WHOLE | {"minimum": 2}]}, ["auto", 2], ["b", 1]),
        ({"enum": ["auto", 1, False, None]}, ["auto", 1, False, None], ["b", 2]),
        ({"anyOf": [TEXT, WHOLE | {"minimum": 1 - 2**53, "maximum": 2**53 - 1}]}, ["a", 1], []),
        ({"oneOf": [TEXT, {"type": "array", "items": TEXT}]}, ["a", ["a"]], [[1]]),
        ({"type": "STRING"}, ["a"], []),
        ({"type": "dict"}, [{"src/é.py": "a", "@type": "b"}], ["a"]),
        ({"items": {"properties": {"b": TEXT}}}, [[{"b": "c"}]], [[{"d": "c"}]]),
        ({}, ["hello", 1, None, {"b": ["c", True]}], []),
        ({"enum": ["a", None]}, ["a", None], ["b"]),
        ({"anyOf": [{"enum": ["None", "Low"]}, NULL]}, ["None", None], ["b"]),
        ({"type": "array", "items": TEXT, "minItems": 1, "maxItems": 2}, [["a"]], [[], ["a"] * 3]),
        (shape(x=ref("absent"), y=WHOLE), [{"x": 1, "y": 2}], [{"x": 1, "y": "2"}]),
    ],
)
@pytest.mark.thorough
def test_values(speaker, name, schema, good, bad):
    for value in good + bad:
        assert passes(speaker, name, shape(a=schema), {"a": value}) == (value in good), value


@pytest.mark.parametrize("name", NAMES)
def test_listed_keys_are_matched_literally(speaker, name):
    keys = sorted(["size (cm)", "a", "a=b", " a", "a>\nb", ""])
    schema = shape(**dict.fromkeys(keys, WHOLE)) | {"required": []}
    for chosen in [keys, *([key] for key in keys)]:
        assert passes(speaker, name, schema, dict.fromkeys(chosen, 1)), chosen


@pytest.mark.parametrize("name", NAMES[:-1])
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "schema",
    [
        ref("A") | {"required": ["b"], "$defs": {"A": shape(a=WHOLE, b=TEXT) | {"required": []}}},
        {"allOf": [shape(a=WHOLE), shape(b=TEXT)]},
        {"anyOf": [shape(a=WHOLE, b=TEXT), shape(c=WHOLE)]},
    ],
)
@pytest.mark.thorough
def test_schemas_combine_at_the_top(speaker, name, strict, schema):
    assert passes(speaker, name, schema, {"a": 1, "b": "x"}, strict)
    assert not passes(speaker, name, schema, {"a": 1}, strict)


def test_a_long_chain_of_references_is_accepted(speaker):
    chain = {f"d{n}": shape(a=ref(f"d{n + 1}")) | {"required": []} for n in range(300)}
    schema = shape(a=ref("d0")) | {"$defs": chain | {"d300": WHOLE}}
    assert passes(speaker, "gemma-4", schema, {"a": {"a": {}}})


def test_a_property_takes_along_only_the_definitions_that_it_needs():
    schema = shape(a={"items": ref("x")}) | {"$defs": {"x": WHOLE, "y": TEXT}}
    assert list(SchemaNode.of(schema).argument("a").standalone()["$defs"].values()) == [WHOLE]


def test_a_prefill_may_spell_a_control_token(speaker):
    syntax = ReplySyntax(speaker.markup(FORMATS["hermes"]), {"f": SchemaNode.of(shape())})
    grammar = reply_grammar(syntax, [Tool("f", "", shape())])
    assert speaker.allows(grammar, " ends a reply.", opening="The token <|return|>")


def test_only_a_strict_tool_is_refused_for_its_size(speaker):
    schema = shape(a=WHOLE | {"description": "a" * 2**19})
    assert passes(speaker, "hermes", schema, {"a": 1})
    assert not passes(speaker, "hermes", schema, {"a": "1"})
    with pytest.raises(InvalidRequest, match="longer than"):
        passes(speaker, "hermes", schema, {"a": 1}, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_only_a_strict_tool_is_refused_for_a_reference_to_itself(speaker, name):
    schema = shape(a={"$ref": "#/properties/a"}, b=WHOLE)
    assert passes(speaker, name, schema, {"a": 1, "b": 2})
    with pytest.raises(InvalidRequest, match="circle"):
        passes(speaker, name, schema, {"a": 1, "b": 2}, strict=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.thorough
def test_arguments_come_at_most_once_and_the_required_ones_always(speaker, name):
    schema = shape(a=WHOLE, b=WHOLE, c=WHOLE) | {"required": ["b"]}
    for size in range(4):
        for keys in permutations("abc", size):
            assert passes(speaker, name, schema, dict.fromkeys(keys, 1)) == ("b" in keys), keys
    markup = speaker.markup(FORMATS[name])
    syntax = ReplySyntax(markup, {"f": tool_parameters(schema)})
    call = write_calls(markup.calls.written, [ToolCall("a1b2c3d4e", "f", {"b": 1, "zzz": 2})])
    for key in "ab":
        grammar = reply_grammar(syntax, [Tool("f", "", schema)], ReplyPolicy(must_call=True))
        assert speaker.allows(grammar, call.replace("zzz", key)) == (key == "a")


@pytest.mark.parametrize("name", ["hermes", "glm"])
def test_required_arguments_are_enforced_however_many_there_are(speaker, name):
    arguments = {f"k{number}": 1 for number in range(70)}
    schema = shape(**dict.fromkeys(arguments, WHOLE))
    assert passes(speaker, name, schema, arguments)
    for lacking in ("k0", "k69"):
        assert not passes(speaker, name, schema, {k: 1 for k in arguments if k != lacking})


def test_an_answer_keeps_its_required_properties_in_order(speaker):
    grammar = answer(shape(why=TEXT, note=TEXT, so=WHOLE) | {"required": ["why", "so"]})
    assert speaker.allows(grammar, '{"why": "a", "so": 1, "note": "b"}')
    assert not speaker.allows(grammar, '{"so": 1, "why": "a"}')


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (TEXT, "a\n\n", "a\n"),
        (TEXT | {"maxLength": 99}, "\n", ""),
        (TEXT | {"minLength": 1}, "\n\n", None),
        (TEXT | {"minLength": 3}, "\nab\n", None),
    ],
)
def test_a_padded_text_ends_at_one_place_for_grammar_and_parser(speaker, schema, written, value):
    schema = shape(a=schema)
    syntax = ReplySyntax(speaker.markup(FORMATS["qwen3-coder"]), {"f": SchemaNode.of(schema)})
    grammar = reply_grammar(syntax, [Tool("f", "", schema)], ReplyPolicy(must_call=True))
    text = f"<tool_call><function=f><parameter=a>{written}</parameter>"
    assert not speaker.allows(grammar, text + "anything\n</parameter></function>")
    assert speaker.allows(grammar, text + "</function>") == (value is not None)
    if value is not None:
        (call,) = read(ReplyParser(syntax), syntax.markup.tag(text + "</function>"), Random(0))
        assert json.loads(call.text) == {"a": value}


def test_gemma_writes_any_key_bare(speaker):
    schema = shape(files={"type": "object"})
    syntax = ReplySyntax(speaker.markup(FORMATS["gemma-4"]), {"f": SchemaNode.of(schema)})
    text = "<|tool_call>call:f{files:{src/é.py:1}}<tool_call|>"
    assert speaker.allows(reply_grammar(syntax, [Tool("f", "", schema)]), text)
    (call,) = read(ReplyParser(syntax), syntax.markup.tag(text), Random(0))
    assert json.loads(call.text) == {"files": {"src/é.py": 1}}


def test_a_loosened_schema_is_reported():
    loose = Tool("f", "", shape(a={"type": "array", "uniqueItems": True}), param="tools[1]")
    conversation = Conversation([Message("user", "Hi")], [Tool("g", "", shape(a=WHOLE)), loose])
    (warning,) = ChatTemplate(JSON_CALLS, "", "", {}).render(conversation).warnings
    assert warning.startswith("tools[1] is enforced only in part")
    assert "uniqueItems" in warning
