"""The grammars of tools that take free text."""

import re

import pytest

from corral.chat.conversation import ToolCall
from corral.chat.grammar.reply import ReplyPolicy, reply_grammar
from corral.chat.tools.formats import CALL_FORMATS
from corral.chat.tools.freeform import enforced_parameters, freeform_tool
from corral.chat.tools.lark_pattern import lark_pattern
from corral.chat.tools.schemas.tidy import tool_parameters
from corral.chat.tools.syntax import ReplySyntax
from corral.chat.tools.writer import write_calls
from corral.errors import InvalidRequest

EDITS = """
start: "*** Begin" LF edit+ "*** End" LF?  // A patch, as coding agents describe one.
edit: create
    | change
create: "*** Create: " path LF ("+" /(.*)/ LF)+ -> created
change: "*** Change: " path LF (("@@" | "@@ " /(.+)/) LF | ("+" | "-" | " ") /(.*)/ LF)+
path: /(.+)/
%import common.LF
"""
EDIT = '*** Begin\n*** Change: a/b.py\n@@ def f():\n-\tprint("a\\n")\n+\tprint("é")\n*** End'


@pytest.mark.parametrize(
    ("grammar", "sentences", "others"),
    [
        ('start: "a" | "b" "c"', ["a", "bc"], ["ac", ""]),
        ('start: "ab"+ ["c" | "d"]', ["abab", "abd"], ["abb", "abcd"]),
        ('start: /a|b/ "."', ["a.", "b."], ["a", "bx"]),
        ('start: "a"~2 "b" ~ 1..2 "c"{,1}', ["aab", "aabbc"], ["ab", "aabbb"]),
        ('?start: A\nA.2: "a".."c" "x"i /y/i', ["bXY"], ["dxy", "Bxy"]),
        (r'start: "\x41\\x\n" "#" "//" # note', ["A\\x\n#//"], ["A"]),
        ('start: "a" (| "b")\nunused: unused', ["a", "ab"], ["b"]),
        ("start: SIGNED_NUMBER\n%import common.SIGNED_NUMBER", ["-1.5e3", "7"], ["1e", "."]),
        ('start: sum\nsum: N ("+" N)*\nN: "1" "0"\n%ignore " "', [" 10 +10 "], ["1 0"]),
        (EDITS, [EDIT], [EDIT.replace("@@", "!!"), "*** Begin\n*** End"]),
    ],
)
def test_a_pattern_matches_the_sentences_of_its_grammar(grammar, sentences, others):
    pattern = re.compile(lark_pattern(grammar))
    assert [text for text in sentences + others if pattern.fullmatch(text)] == sentences


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start: a\na: "(" b ")"\nb: a?', "recurses"),
        ("start: a", "define a"),
        ('a: "b"', "define start"),
        ('start: ("a"', "unexpected"),
        ('start: "a" )', "unexpected"),
        ('start: "a', "unexpected|define"),
        ("start: %json {}", "unexpected"),
        ("%import python.NAME\nstart: NAME", "not supported"),
        ("start: " + "(" * 5000, "too deeply"),
        (
            "start: a40\na0: /x/\n" + "\n".join(f"a{n + 1}: a{n} a{n}" for n in range(40)),
            "longer than",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_a_grammar_that_is_no_pattern_is_refused(grammar, cause):
    with pytest.raises(InvalidRequest, match=cause):
        enforced_parameters(freeform_tool("edit", "", ("lark", grammar), "tools[0]"))


@pytest.mark.parametrize("calls", CALL_FORMATS, ids=lambda calls: calls.name)
@pytest.mark.thorough
def test_every_format_holds_the_input_to_its_grammar(speaker, calls):
    tool = freeform_tool("edit", "", ("lark", EDITS), "tools[0]")
    arguments = tool_parameters(enforced_parameters(tool))
    syntax = ReplySyntax(speaker.markup(calls), {"edit": arguments})
    grammar = reply_grammar(syntax, [tool], ReplyPolicy(must_call=True))

    def allows(text):
        call = ToolCall("a1b2c3d4e", "edit", {"input": text})
        return speaker.allows(grammar, write_calls(calls.written, [call]))

    assert allows(EDIT)
    assert not allows(EDIT.replace("@@", "!!"))
