"""The writer, the grammar and the parser of every format agree with each other."""

import json
from random import Random

import jsonschema
import pytest

from corral.chat.conversation import OutputFormat, Tool, ToolCall
from corral.chat.grammar.reply import ReplyPolicy, reply_grammar
from corral.chat.parser.reply import Call, ContentText, ReasoningText, ReplyParser
from corral.chat.tools.formats import CALL_FORMATS, HERMES, REASONING
from corral.chat.tools.schemas.tidy import tool_parameters
from corral.chat.tools.syntax import ReplySyntax
from corral.chat.tools.writer import write_calls
from tests.chat.random_schemas import random_arguments
from tests.chat.speaker import read

NAMES = ["get", "get_weather", "files.read"]
THINK = REASONING[-1]
ROUNDS = 12

every_format = pytest.mark.parametrize("calls", CALL_FORMATS, ids=lambda calls: calls.name)


def syntax_for(markup, tools, **options):
    nodes = {tool.name: tool_parameters(tool.parameters) for tool in tools}
    return ReplySyntax(markup, nodes, **options)


def reasoning_for(calls):
    own = (each for each in REASONING if calls.wrapper and each.close == calls.wrapper.close)
    return next(own, REASONING[1] if calls.name == "gemma-4" else THINK)


@every_format
@pytest.mark.thorough
def test_a_written_call_is_allowed_and_read_back_however_it_is_cut(speaker, calls):
    reasoning = reasoning_for(calls)
    markup = speaker.markup(calls, reasoning)
    for seed in range(ROUNDS):
        random = Random(f"{calls.name} {seed}")
        drawn = {name: random_arguments(random) for name in NAMES}
        tools = [Tool(name, "", schema, strict=True) for name, (schema, _) in drawn.items()]
        names = random.choices(
            NAMES, k=1 if calls.written.separator is None else random.randint(1, 3)
        )
        made = [ToolCall("a1b2c3d4e", name, drawn[name][1]) for name in names]
        thought = random.choice(["", "I need </ a tool"])
        words = (
            ""
            if calls.wraps_all_content or calls.written.begins == "before content"
            else random.choice(["", "Let me look <it> up."])
        )
        text = f"{reasoning.open}\n{thought}\n{reasoning.close}\n\n" if thought else ""
        text += f"{words}\n{write_calls(calls.written, made)}"

        syntax = syntax_for(markup, tools)
        assert speaker.allows(reply_grammar(syntax, tools), text), text
        parser = ReplyParser(syntax)
        parts = read(parser, markup.tag(text), random)
        said = [part for part in (ReasoningText(thought), ContentText(words)) if part.text]
        assert parts[: len(said)] == said, text
        assert [(part.index, part.name, json.loads(part.text)) for part in parts[len(said) :]] == [
            (index, call.name, call.arguments) for index, call in enumerate(made)
        ], text
        assert parser.calls == len(made)


@every_format
@pytest.mark.parametrize("mode", ["auto", "required", "with a format"])
@pytest.mark.thorough
def test_whatever_the_grammar_allows_is_read_as_valid(speaker, calls, mode):
    markup, finished = speaker.markup(calls, reasoning_for(calls)), 0
    for seed in range(50):
        random = Random(f"{calls.name} {mode} {seed}")
        tools = [Tool(n, "", random_arguments(random, narrow=True)[0], strict=True) for n in NAMES]
        answer = random_arguments(random, narrow=True)[0] if mode == "with a format" else None
        output = answer and OutputFormat("json", answer, "response_format")
        choice = ReplyPolicy(must_call=mode == "required", several_calls=seed % 2 == 0)
        syntax = syntax_for(markup, tools, has_format=bool(output))
        if (
            text := speaker.say(reply_grammar(syntax, tools, choice, output), markup, random)
        ) is None:
            continue
        finished += 1
        parser = ReplyParser(syntax)
        parts = read(parser, text, random)
        made = [part for part in parts if isinstance(part, Call)]
        assert (parser.calls, parser.in_call) == (len(made), False), text
        assert (mode == "required") <= len(made) <= (32 if choice.several_calls else 1), text
        for call in made:
            jsonschema.validate(json.loads(call.text), tools[NAMES.index(call.name)].parameters)
        if answer and not made:
            jsonschema.validate(json.loads(parts[-1].text), answer)
        if finished == ROUNDS // 3:
            return
    pytest.fail("too few replies came to an end")


def test_json_may_be_indented_but_white_space_cannot_go_on_for_ever(speaker):
    output = OutputFormat.json_object("response_format")
    grammar = reply_grammar(syntax_for(speaker.markup(HERMES), [], has_format=True), output=output)
    for indent in (None, 2, "\t"):
        assert speaker.allows(grammar, json.dumps({"a": [1, {"b": {}}]}, indent=indent))
    assert not speaker.allows(grammar, "{\n\n\n\n}")
