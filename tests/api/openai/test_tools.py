import json

import jsonschema
import pytest

from tests.support import serve
from tests.tiny_models import write_model

PATH = "/v1/chat/completions"
JAZZ = [{"role": "user", "content": "Play jazz"}]


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, "strict": strict},
    }


LAMP = tool("dim_lamp", level={"type": "integer", "minimum": 0, "maximum": 100})
SONG = tool("play_song", genre={"type": "string", "maxLength": 16})
TOOLS = [LAMP, SONG]


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.fixture
def create(starters):
    def create(messages=JAZZ, tools=TOOLS, max_tokens=120, **options):
        return starters.openai.chat.completions.create(
            model="chat", messages=messages, tools=tools, max_tokens=max_tokens, seed=1, **options
        )

    return create


def test_a_named_tool_is_called_once_by_a_model_that_knows_no_tools(create):
    (choice,) = create(tool_choice=named("dim_lamp")).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.type, call.function.name, bool(call.id)) == ("function", "dim_lamp", True)
    jsonschema.validate(json.loads(call.function.arguments), LAMP["function"]["parameters"])


def test_arguments_stream_as_they_come_and_the_sdk_joins_them(starters):
    options = {
        "messages": JAZZ,
        "tools": TOOLS,
        "tool_choice": named("play_song"),
        "temperature": 0,
    }
    calls = [c["choices"][0]["delta"].get("tool_calls") for c in starters.chunks(PATH, **options)]
    first, *rest = (each[0] for each in calls if each)
    assert (first["function"]["name"], first["index"]) == ("play_song", 0)
    assert len(rest) > 2
    assert all(set(part) == {"index", "function"} for part in rest)
    with starters.openai.chat.completions.stream(model="chat", **options) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert json.loads(call.function.arguments).keys() == {"genre"}


def test_the_choice_decides_which_tools_and_how_many(create):
    def names(**options):
        choices = create(n=4, temperature=1.5, **options).choices
        return [[call.function.name for call in c.message.tool_calls or []] for c in choices]

    assert {len(each) for each in names(tool_choice="required", parallel_tool_calls=False)} == {1}
    allowed = {"mode": "required", "tools": [named("dim_lamp")]}
    only = names(tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert {name for each in only for name in each} == {"dim_lamp"}
    assert names(tool_choice="none", max_tokens=20) == [[]] * 4


def test_parallel_calls_have_their_own_ids(starters, create):
    bans = dict.fromkeys((0, 2), -100)  # The model cannot end, so it calls again.
    asked = {"tool_choice": "required", "parallel_tool_calls": True, "logit_bias": bans}
    (choice,) = create(**asked, max_tokens=90).choices
    assert len({call.id for call in choice.message.tool_calls}) >= 2
    assert choice.finish_reason == "length"


def test_a_taught_model_makes_one_forced_call_though_it_would_go_on(create):
    bans = dict.fromkeys((0, 2), -100)
    (choice,) = create(tool_choice="required", logit_bias=bans, max_tokens=200).choices
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")


def test_a_call_that_begins_freely_is_held_to_its_schema(create):
    begun = [*JAZZ, {"role": "assistant", "content": "On it. <tool_call>"}]
    (choice,) = create(begun, tools=[LAMP], parallel_tool_calls=False).choices
    assert list(json.loads(choice.message.tool_calls[0].function.arguments)) == ["level"]


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_the_history_of_calls_reaches_the_model(starters, content):
    call = named("play_song") | {"id": "call_1"}
    call["function"] |= {"arguments": '{"genre": "bebop"}'}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Now playing: Ko-Ko"}
    messages = [*JAZZ, {"role": "assistant", "tool_calls": [call], **content}, result]
    prompt = starters.post("/apply-template", messages=messages)["prompt"]
    assert prompt.index('{"genre": "bebop"}') < prompt.index("Ko-Ko")
    assert starters.post(PATH, messages=messages, tools=TOOLS, max_tokens=1)["choices"]


AWKWARD = {
    "path": {"type": "string", "maxLength": 65536, "pattern": "(?!\\.)x", "enum": ["x"]},
    "ids": {"type": "array", "uniqueItems": True, "items": {"enum": [1]}, "maxItems": 1},
    "when": {"type": "string", "format": "path", "maxLength": 4},
    "extra": {"$ref": "https://schemas.example/extra.json", "type": "null"},
    "kind": {"type": "boolean", "required": True},
}


def test_an_agents_schema_is_enforced_as_far_as_it_can_be_unless_it_is_strict(starters, create):
    reply = create(tools=[tool("edit", **AWKWARD)], tool_choice=named("edit"))
    arguments = json.loads(reply.choices[0].message.tool_calls[0].function.arguments)
    assert (list(arguments), arguments["path"], arguments["extra"]) == (list(AWKWARD), "x", None)
    assert len(arguments["when"]) <= 4
    error = starters.refusal(PATH, messages=JAZZ, tools=[LAMP, tool("e", True, ids=AWKWARD["ids"])])
    assert (error["param"], "uniqueItems" in error["message"]) == ("tools[1].function", True)


def custom(syntax, definition):
    grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": "shell", "format": grammar}}


@pytest.mark.parametrize(
    "grammar",
    [
        ("regex", 'say "[a-z]{3}"\n'),
        ("regex", r'^(?P<verb>say) "[a-z]{3}"\n$'),
        ("lark", 'start: "say \\"" LETTER~3 "\\"" LF\n%import common (LETTER, LF)'),
    ],
)
def test_a_custom_tool_gets_plain_text(create, grammar):
    reply = create(tools=[custom(*grammar)], tool_choice="required")
    text = reply.choices[0].message.tool_calls[0].custom.input
    assert (text[:5], text[8:]) == ('say "', '"\n')


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [(("lark", 'start: "(" start? ")"'), "start recurses"), (("regex", "(?=a)b"), "pattern")],
)
def test_a_custom_tools_grammar_is_refused_if_it_cannot_be_enforced(starters, grammar, cause):
    error = starters.refusal(PATH, messages=JAZZ, tools=[custom(*grammar)], max_tokens=1)
    assert (error["param"], error["code"]) == ("tools[0].custom", "invalid_format")
    assert cause in error["message"]


def test_the_older_functions_field_works(starters):
    body = {"functions": [SONG["function"]], "function_call": {"name": "play_song"}}
    (choice,) = starters.post(PATH, messages=JAZZ, **body)["choices"]
    assert choice["finish_reason"] == "function_call"
    assert "genre" in json.loads(choice["message"]["function_call"]["arguments"])


@pytest.mark.parametrize(
    ("fault", "param"),
    [
        ({"tools": TOOLS, "tool_choice": named("absent")}, "tool_choice"),
        ({"tool_choice": "required"}, "tools"),
        ({"tools": [LAMP, LAMP]}, "tools"),
        ({"tools": [tool("two words")]}, "tools[0].function"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
    ],
)
def test_a_mistake_about_tools_is_a_400(starters, fault, param):
    assert starters.refusal(PATH, messages=JAZZ, **fault)["param"] == param


@pytest.fixture(scope="module")
def think(tmp_path_factory):
    """Asks a model whose template opens its reasoning, and which never closes it by itself."""
    with serve(write_model(tmp_path_factory.mktemp("thinker"), "llama")) as server:

        def think(**options):
            body = {"messages": JAZZ, "max_tokens": 400, "seed": 1, "choices": ["yes"]} | options
            reply = server.post(PATH, **body)
            return reply["choices"][0]["message"], reply["usage"]["completion_tokens_details"]

        yield think


def test_a_budget_ends_reasoning_and_the_format_begins_after_it(think):
    message, usage = think(reasoning_budget_tokens=20, reasoning_budget_message=" Time.")
    assert message["reasoning_content"].endswith(" Time.")
    assert message["content"] == "yes"
    assert 20 < usage["reasoning_tokens"] < 40


def test_thinking_can_be_turned_off_or_down_whatever_the_template(think):
    off = [{"enable_thinking": False}, {"reasoning_effort": "none"}]
    for options in [*off, {"chat_template_kwargs": off[0]}]:
        assert think(**options)[0] == {"role": "assistant", "content": "yes", "refusal": None}
    assert 256 < think(reasoning_effort="minimal")[1]["reasoning_tokens"] < 270


def test_reasoning_can_stay_in_the_content(think):
    thought = think(reasoning_budget_tokens=9)[0]["reasoning_content"]
    inline, _ = think(reasoning_budget_tokens=9, reasoning_format="none")
    both, _ = think(reasoning_budget_tokens=9, reasoning_format="deepseek-legacy")
    assert inline["content"] == both["content"]
    assert inline["content"].removesuffix("yes").rstrip("\n") == f"<think>{thought}\n</think>"
    assert ("reasoning_content" in inline, both["reasoning_content"]) == (False, f"{thought}\n")


def test_tools_together_with_functions_are_refused(starters):
    error = starters.refusal(PATH, messages=JAZZ, tools=TOOLS, functions=[{"name": "f"}])
    assert error["param"] == "functions"
