"""What agents send again with every request, and the ways in which clients spell a field."""

import json

import pytest

from corral.api.anthropic.request import MessageBody
from corral.api.core.requests.chat import ChatBody
from corral.api.ollama.request import GenerateBody, OllamaChatBody
from corral.api.openai.responses.items import read_item
from corral.api.openai.responses.request import ResponseBody
from corral.chat.conversation import ReasoningRequest
from corral.errors import InvalidRequest

WARNINGS = []


def user(content):
    return {"role": "user", "content": content}


def assistant(content=None, **more):
    return {"role": "assistant", "content": content, **more}


def text(words):
    return {"type": "text", "text": words}


def result(*content):
    return user([{"type": "tool_result", "tool_use_id": "c", "content": list(content)}])


def chat(*messages, **more):
    return ChatBody.model_validate({"messages": list(messages), **more}).conversation(
        WARNINGS.append
    )


def anthropic(*messages, **more):
    body = {"messages": list(messages), "max_tokens": 1, **more}
    return MessageBody.model_validate(body).conversation(WARNINGS.append)


def ollama(*messages, **more):
    return OllamaChatBody.model_validate({"messages": list(messages), **more}).conversation(
        WARNINGS.append
    )


def responses(*given, **more):
    body = ResponseBody.model_validate({"input": list(given), **more})
    items = [
        read_item(json.loads(json.dumps(item.listed()))) for item in body.items()
    ]  # As stored.
    conversation, _ = body.conversation_of(items, WARNINGS.append)
    return conversation


def said(conversation):
    return [
        (each.role, each.content, *((call.name, dict(call.arguments)) for call in each.calls))
        for each in conversation.messages
    ]


HI, BYE = user("Hi"), user("Bye")
PDF = {"type": "document", "source": {"type": "base64", "data": "JVBERg=="}}
DIALECTS = [chat, anthropic, ollama, responses]


@pytest.fixture(autouse=True)
def warnings():
    WARNINGS.clear()
    return WARNINGS


@pytest.mark.parametrize(
    "reply",
    [
        assistant([{"type": "thinking", "thinking": "Hm", "signature": "a"}, text("Hello")]),
        assistant([{"type": "thinking", "thinking": [text("H"), text("m")]}, text("Hello")]),
        assistant([{"type": "redacted_thinking", "data": "a"}, text("Hello")], reasoning="Hm"),
        assistant([{"type": "reasoning", "text": "Hm"}, {"type": "output_text", "text": "Hello"}]),
        assistant("Hello", reasoning_content="", reasoning="Hm"),
        assistant("Hello", thinking_blocks=[{"type": "thinking", "thinking": "Hm"}]),
        assistant("Hello", reasoning_details=[{"data": "a"}, {"text": "Hm"}]),
    ],
)
def test_an_earlier_replys_reasoning_is_found(reply):
    message = chat(HI, reply, BYE).messages[1]
    assert (message.reasoning, message.content) == ("Hm", "Hello")


@pytest.mark.parametrize(
    ("dialect", "message", "named"),
    [
        (chat, user([{"type": "file", "file": {"file_id": "a"}}]), "'file'"),
        (chat, user([{"type": "image_url", "image_url": "?"}]), "A picture"),
        (chat, user([{"type": "input_image", "file_id": "a"}]), "A picture"),
        (anthropic, user([PDF]), "A PDF"),
        (anthropic, user([{"type": "image", "data": "a", "mimeType": "image/png"}]), "A picture"),
        (anthropic, user([{"type": "container_upload"}]), "'container_upload'"),
        (anthropic, user([{"type": "image", "source": {"type": "file"}}]), "A picture"),
        (ollama, user("") | {"images": ["?"]}, "A picture"),
        (responses, user([{"type": "input_file", "file_id": "a"}]), "'input_file'"),
        (responses, user([{"type": "input_image", "file_id": "a"}]), "A picture"),
        (responses, {"type": "compaction", "encrypted_content": "a"}, "'compaction'"),
    ],
)
def test_what_cannot_be_read_is_refused_once_and_then_noted(warnings, dialect, message, named):
    for begun in ([], [assistant("It")]):
        with pytest.raises(InvalidRequest) as refusal:
            dialect(HI, message, *begun)
    noted = dialect(HI, message, BYE).messages[1].content
    assert f"{named} was left out here" in noted
    assert [warning.partition(": ")[0] for warning in warnings] == [refusal.value.param]


def test_a_file_that_an_agent_sends_beside_a_result_is_noted():
    answer = {"role": "tool", "content": "Read"}
    output = {"type": "function_call_output", "output": "Read"}
    for conversation in (
        chat(HI, answer, user([{"type": "file", "file": {"file_data": "JVBERg=="}}])),
        anthropic(HI, user([*result(text("Read"))["content"], PDF])),
        ollama(HI, answer, user("") | {"images": ["?"]}),
        responses(HI, output, user([{"type": "input_file", "file_data": "JVBERg=="}])),
    ):
        assert "was left out here" in conversation.messages[2].content


def test_a_calls_id_may_be_a_number():
    call = assistant(tool_calls=[{"id": 0, "function": {"name": "f"}}])
    _, asked, answer = chat(HI, call, {"role": "tool", "tool_call_id": 0, "content": "a"}).messages
    assert asked.calls[0].id == answer.call_id == "0"


def test_a_result_keeps_its_words_around_a_pdf():
    found = {"type": "search_result", "source": "s", "title": "t", "content": "After"}
    message = anthropic(HI, result(text("Before"), PDF, found | {"citations": {"enabled": True}}))
    words = message.messages[1].content
    assert words.index("Before") < words.index("[A PDF was left out") < words.index("After")


@pytest.mark.parametrize("value", [{"tide": 2}, [{"type": "spring"}], [1, "a"], 7])
def test_a_result_may_be_any_json(value):
    for conversation in (
        chat(HI, {"role": "tool", "content": value}),
        anthropic(HI, user([{"type": "tool_result", "tool_use_id": "c", "content": value}])),
        responses(HI, {"type": "function_call_output", "output": value}),
    ):
        assert json.loads(conversation.messages[1].content) == value


@pytest.mark.parametrize(
    ("arguments", "shown"), [(None, {}), ({"a": 1}, {"a": 1}), ([1], {"text": "[1]"})]
)
@pytest.mark.parametrize("name", ["", "read file<|x|>"])
def test_an_earlier_call_may_be_odd(name, arguments, shown):
    call = {"name": name, "arguments": arguments}
    listed = assistant(tool_calls=[{"id": None, "type": "", "function": call}])
    for conversation in (
        chat(HI, listed),
        ollama(HI, listed),
        anthropic(HI, assistant([{"type": "tool_use", "name": name, "input": arguments}])),
        responses(HI, {"type": "function_call", "call_id": "c", **call}),
    ):
        assert said(conversation)[1] == ("assistant", "", (name, shown))


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("empty", [None, "", [], [text("")], [text(None)]], ids=str)
def test_earlier_content_may_be_empty(dialect, empty):
    empty = "" if dialect is ollama and empty is not None else empty
    conversation = dialect(user(empty), assistant(empty), BYE)
    assert said(conversation) == [("user", ""), ("assistant", ""), ("user", "Bye")]


def test_anthropics_own_tools_are_shown_as_any_other():
    call = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}}
    found = [{"title": "Tides", "encrypted_content": "a"}]
    answer = {"type": "web_search_tool_result", "tool_use_id": "s", "content": found}
    reply = assistant([text("Wait"), call, answer, {"type": "fallback"}, text("Found")])
    assert said(anthropic(HI, reply, BYE))[1:4] == [
        ("assistant", "Wait", ("web_search", {"query": "q"})),
        ("tool", '[{"title":"Tides"}]'),
        ("assistant", "Found"),
    ]


def test_openais_own_tools_are_shown_as_any_other():
    shell = {"type": "local_shell_call", "call_id": "c", "action": {"command": ["ls"]}}
    listing = {"type": "local_shell_call_output", "id": "c", "output": "a.txt"}
    drawing = {"type": "image_generation_call", "id": "i", "result": "A" * 4000}
    *shown, (role, picture) = said(responses(HI, shell, listing, drawing))
    assert shown[1:] == [
        ("assistant", "", ("local_shell", {"action": {"command": ["ls"]}})),
        ("tool", "a.txt"),
        ("assistant", "", ("image_generation", {})),
    ]
    assert (role, "A file was left out" in picture) == ("tool", True)


def test_a_summary_replaces_what_came_before_it():
    compacted = assistant([{"type": "compaction", "content": "We met."}, text("So")])
    system, summary, *rest = said(anthropic(HI, compacted, BYE, system="Be kind."))
    assert (system, summary[1].endswith("We met.")) == (("system", "Be kind."), True)
    assert rest == [("assistant", "So"), ("user", "Bye")]


def test_tools_come_and_go_in_a_history():
    def tool(name, **more):
        return {"name": name, "input_schema": {"type": "object"}, **more}

    def offered(*changes):
        tools = [tool("a"), tool("b", defer_loading=True)]
        conversation = anthropic(HI, {"role": "system", "content": list(changes)}, tools=tools)
        return [each.name for each in conversation.tools], conversation.messages[-1].content

    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "b"}}
    defined = {
        "type": "tool_addition",
        "tool": {"type": "tool_definition", "definition": tool("c")},
    }
    assert offered(added) == (["a", "b"], "The tool b can now be called.")
    assert offered(added, defined, added | {"type": "tool_removal"})[0] == ["a", "c"]
    found = {"type": "tool_search_output", "call_id": "c", "tools": [{"name": "d"}]}
    assert [each.name for each in responses(HI, found).tools] == ["d"]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("spelling", "meant"),
    [
        ({"reasoning": {"effort": "low"}}, ReasoningRequest(effort="low")),
        ({"reasoning_effort": "HIGH", "think": "low"}, ReasoningRequest(effort="high")),
        ({"reasoning": {"enabled": True, "max_tokens": 9}}, ReasoningRequest(True, budget=9)),
        ({"thinking": {"type": "disabled"}}, ReasoningRequest(False)),
        ({"thinking": {"type": "enabled", "budget_tokens": 0}}, ReasoningRequest(True, budget=0)),
        ({"thinking": True, "thinking_token_budget": 9}, ReasoningRequest(True, budget=9)),
        ({"enable_thinking": True, "thinking_budget": 9}, ReasoningRequest(True, budget=9)),
        ({"reasoning": False, "reasoning_effort": "default"}, ReasoningRequest(False)),
        ({"think": True}, ReasoningRequest(True)),
    ],
    ids=str,
)
def test_reasoning_is_asked_for_in_any_spelling(dialect, spelling, meant):
    assert dialect(HI, **spelling).reasoning == meant


@pytest.mark.parametrize("before", [[], [{"role": "system", "content": "Be kind."}]])
def test_verbosity_is_the_same_in_chat_as_in_responses(before):
    brief = said(responses(*before, HI, text={"verbosity": "low"}))
    assert brief[0][1].endswith("Keep your answers brief.")
    update = {"type": "configuration_update", "text": {"verbosity": "low"}}
    assert said(chat(*before, HI, verbosity="low")) == brief == said(responses(*before, HI, update))


@pytest.mark.parametrize(
    ("spelling", "usual"),
    [
        ({"guided_json": '{"type": "null"}'}, {"json_schema": {"type": "null"}}),
        ({"structured_outputs": {"choice": ["a"], "json": None}}, {"choices": ["a"]}),
        ({"guided_regex": "a", "random_seed": 3}, {"regex": "a", "seed": 3}),
        ({"max_new_tokens": 3, "stop_sequences": ["a"]}, {"max_tokens": 3, "stop": ["a"]}),
    ],
    ids=str,
)
def test_other_servers_fields_are_honoured(spelling, usual):
    one, other = (ChatBody.model_validate({"messages": [HI], **each}) for each in (spelling, usual))
    assert one.model_dump() == other.model_dump()


@pytest.mark.parametrize("parallel", [None, True, False])
def test_parallel_calls_are_left_open_unless_the_client_says(parallel):
    choice = {"type": "auto", "disable_parallel_tool_use": {True: False, False: True}.get(parallel)}
    for conversation in (
        chat(HI, parallel_tool_calls=parallel),
        responses(HI, parallel_tool_calls=parallel),
        anthropic(HI, tool_choice=choice),
    ):
        assert conversation.tool_choice.parallel is parallel


def test_two_spellings_that_differ_are_refused():
    with pytest.raises(InvalidRequest, match="regex and guided_regex"):
        chat(HI, regex="a", guided_regex="b")


def test_gos_zero_values_are_absent():
    common = {"model": "", "format": "", "keep_alive": "", "think": "", "top_logprobs": 0}
    common["options"] = {"num_predict": 0, "repeat_penalty": 0, "typical_p": 0, "stop": [""]}
    unset = {"suffix": "", "system": "", "template": "", "context": [], "images": [""]}
    full, bare = (GenerateBody.model_validate({"prompt": "a", **x}) for x in (common | unset, {}))
    assert full.source(True, WARNINGS.append) == bare.source(True, WARNINGS.append)
    request = full.request(["a"])
    assert (request.max_tokens, request.stop, request.output) == (None, (), None)
    assert (full.keep_alive, full.options.repeat_penalty, full.options.typical_p) == (None,) * 3

    port = {"type": "string", "description": "", "enum": None, "items": None}
    schema = {"type": "", "required": None, "properties": {"type": port, "any": {"type": None}}}
    tool = {"type": "", "function": {"name": "f", "description": "", "parameters": schema}}
    zeros = {"thinking": "", "images": None, "tool_name": "", "tool_call_id": ""}
    conversation = ollama(HI | zeros, tools=[tool], **common)
    assert conversation.messages == ollama(HI).messages
    assert conversation.tools[0].parameters == {
        "properties": {"type": {"type": "string"}, "any": {}}
    }
