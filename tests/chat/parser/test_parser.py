import json
import os
import re
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.chat.parser.reply import Call, ContentText, ReasoningText, ReplyParser, join_parts
from corral.chat.tools.formats import CALL_FORMATS, HERMES, REASONING
from corral.chat.tools.freeform import FreeformText
from corral.chat.tools.markup import Markup
from corral.chat.tools.notation import GAPS, fill
from corral.chat.tools.schemas.node import SchemaNode
from corral.chat.tools.syntax import ReplySyntax
from corral.protocol import Marker
from corral.text.holdback import first_complete
from tests.chat.speaker import read

FORMATS = {calls.name: calls for calls in CALL_FORMATS}
TOOLS = {"f": SchemaNode.of({"properties": {"k": {"type": "string"}}})}


def parts(text, calls=HERMES, reasoning=REASONING[-1], markers=None, opening=""):
    parser = ReplyParser(ReplySyntax(Markup(calls, reasoning, markers or {}), TOOLS), opening)
    found = read(parser, text, Random(0))
    return [(part.name, part.text) if isinstance(part, Call) else part for part in found]


@given(st.text("<tool_cal> \n/think"))
def test_content_that_holds_no_whole_marker_comes_out_unchanged(text):
    closes_reasoning = text.lstrip().startswith("</think>")
    if not ("<tool_call>" in text or "<think>" in text or closes_reasoning):
        assert parts(text) == [ContentText(text)] * bool(text)


def test_a_closing_tag_alone_at_the_start_is_dropped():
    assert parts("</think>\n\nYes") == [ContentText("Yes")]


def test_a_marker_that_has_a_token_counts_only_as_that_token():
    text = '<think>a</think><tool_call>{"name": "f", "arguments": {}}</tool_call>'
    markers = {name: Marker(0, control=False) for name in ("<think>", "<tool_call>")}
    assert parts(text, markers=markers) == [ContentText(text)]


def test_the_prompt_can_open_the_reasoning_or_begin_the_content():
    assert parts("hm</think>\n\nYes", opening="<think>") == [
        ReasoningText("hm"),
        ContentText("Yes"),
    ]
    assert parts("b>", opening="So: <") == [ContentText("b>")]
    assert parts("two", opening="one ") == [ContentText("two")]


def test_a_cut_call_gives_what_arrived():
    assert parts('<tool_call>{"name": "f", "arguments": {"k": "ab') == [("f", '{"k": "ab')]
    assert parts('Hm. <tool_call>{"na') == [ContentText("Hm.")]


@pytest.mark.parametrize("head", FORMATS["harmony"].written.heads)
def test_harmonys_channels(head):
    turn = "<|end|><|start|>assistant"
    text = f"<|channel|>analysis<|message|>hm{turn}<|channel|>commentary<|message|>Wait{turn} "
    text += fill(head, name="f", type="code") + '{"k": "v"}'
    expected = [ReasoningText("hm"), ContentText("Wait"), ("f", '{"k": "v"}')]
    assert parts(text, FORMATS["harmony"], REASONING[0]) == expected


def test_python_values_become_json():
    text = r"<|tool_call_start|>[f(k='it\'s \"a\"\n', b=True, n=None, l=['x', 'y'])]"
    arguments = r"""{"k": "it's \"a\"\n", "b": true, "n": null, "l": ["x", "y"]}"""
    assert parts(text, FORMATS["lfm2"]) == [("f", arguments)]


@given(st.text(), st.integers(1, 7), st.booleans())
def test_free_text_survives_any_cut_of_its_json(text, size, ensure_ascii):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=ensure_ascii), FreeformText()
    cuts = range(0, len(arguments), size)
    assert "".join(reader.feed(arguments[at : at + size]) for at in cuts) == text


def test_a_call_that_the_prompt_began_comes_out_whole():
    assert parts("1}}</tool_call>", opening='<tool_call>{"name": "f", "arguments": {"k": ') == [
        ("f", '{"k": 1}')
    ]


def test_a_long_opening_is_searched_a_piece_at_a_time(monkeypatch):
    searched = []

    def counted(text, words):
        searched.append(len(text))
        return first_complete(text, words)

    monkeypatch.setattr("corral.chat.parser.cursor.first_complete", counted)
    opening = "<function= " * 2000 + '<function=f>{"k": "'
    assert parts('v"}</function>', FORMATS["llama-3"], opening=opening) == [("f", '{"k": "v"}')]
    assert max(searched) < len(opening) / 10


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.thorough
def test_no_text_makes_a_parser_fail_or_depend_on_where_it_was_cut(name):
    """A prefill is held to no grammar before it is parsed, so this text is not either."""
    calls, random = FORMATS[name], Random(name)
    for _ in range(int(os.environ.get("FUZZ_EXAMPLES", 60))):
        reasoning = random.choice(REASONING)
        literals = re.findall(r"'(.+?)'", repr((calls, reasoning)).replace("\\n", "\n"), re.DOTALL)
        head = fill(
            calls.written.opening + calls.written.heads[0], name="f", id="abcdefghi", index=0
        )
        words = [piece for each in literals for piece in GAPS.split(each)[::2]]
        words += [*"{}[]()\"',:=\\ \nfk1\0é", "null", "True", "1e999", "\\ud800", head, head]
        text = "".join(random.choices(words, k=random.randrange(30)))
        syntax = ReplySyntax(Markup(calls, reasoning, {}), TOOLS)
        whole, cut = (
            ReplyParser(syntax).feed(text, last=True),
            read(ReplyParser(syntax), text, random),
        )
        said = [[(type(part), part.text) for part in join_parts(each)] for each in (whole, cut)]
        assert said[0] == said[1], text
        assert json.dumps([part.text for part in whole], ensure_ascii=False).encode()
        ReplyParser(syntax, opening=text).feed(text, last=True)


@given(st.lists(st.sampled_from([*'{}":\\ua0', '{"input": "', "\\ud83d", "\\ude00", "\\u00"])))
def test_free_text_is_text_whatever_its_json(pieces):
    reader = FreeformText()
    assert "".join(map(reader.feed, pieces)).encode() is not None
