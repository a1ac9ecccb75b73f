import json
import re
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support import serve
from tests.tiny_models import write_model

PATH = "/v1/responses"
BRIEF = {"model": "chat", "temperature": 0, "max_output_tokens": 6}
ROOM = {
    "type": "object",
    "properties": {"room": {"enum": ["hall", "attic"]}},
    "required": ["room"],
    "additionalProperties": False,
}
DIM = {"type": "function", "name": "dim_lamp", "parameters": ROOM}
PLAY = {"type": "function", "name": "play_song", "parameters": ROOM}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "regex", "definition": "add [a-c]{2}"},
}
HOUSE = {"type": "namespace", "name": "mcp__house", "description": "A house.", "tools": [DIM]}
SEARCH = {"type": "web_search", "external_web_access": False}
FORCE_DIM = {"type": "function", "name": "dim_lamp"}
THINK = {"input": "Hi", "temperature": 0, "reasoning_budget_tokens": 8, "max_output_tokens": 24}

read_event = TypeAdapter(ResponseStreamEvent).validate_python


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    with serve(write_model(folder, "llama"), env={"CORRAL_HOME": str(folder)}) as server:
        yield server


def events_of(lines):
    """A stream's events, each checked against the SDK's types."""
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert [line[7:] for line in lines if line.startswith("event: ")] == [e["type"] for e in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        read_event(event)
    return events


def streamed(server, **body):
    response = server.http.post(PATH, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    return events_of(response.text.split("\n"))


def stages(events):
    kinds = [event["type"].removeprefix("response.") for event in events]
    return [kind for at, kind in enumerate(kinds) if not at or kind != kinds[at - 1]]


def deltas(events, kind):
    return "".join(e["delta"] for e in events if e["type"] == f"response.{kind}.delta")


def count(server, **body):
    return server.post(f"{PATH}/input_tokens", **body)["input_tokens"]


def test_a_stream_has_the_documented_events_and_folds_to_the_whole(starters):
    body = BRIEF | {"input": "Describe the ocean.", "instructions": "Be kind."}
    events, whole = streamed(starters, **body), Response.model_validate(starters.post(PATH, **body))
    assert stages(events) == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "incomplete",
    ]
    assert deltas(events, "output_text") == whole.output_text != ""
    assert (whole.status, whole.output[0].status) == ("incomplete", "incomplete")
    assert whole.incomplete_details.reason == "max_output_tokens"
    assert whole.usage.output_tokens == 6
    assert whole.usage.input_tokens == count(starters, input=body["input"], instructions="Be kind.")


def test_the_sdk_parses_an_answer(starters):
    class Pet(BaseModel):
        kind: Literal["cat", "dog"]

    ask = {"model": "chat", "input": "Name a pet.", "text_format": Pet, "temperature": 0}
    with starters.openai.responses.stream(**ask) as stream:
        final = stream.get_final_response()
    assert final.status == "completed"
    assert isinstance(final.output_parsed, Pet)
    assert starters.openai.responses.parse(**ask).output_parsed == final.output_parsed


def test_the_sdk_replays_a_streamed_call(starters):
    ask = {"model": "chat", "tools": [PLAY, DIM | {"strict": True}], "temperature": 0}
    question = {"role": "user", "content": "Play jazz"}
    with starters.openai.responses.stream(**ask, input=[question], tool_choice=FORCE_DIM) as stream:
        pieces = [e.delta for e in stream if e.type == "response.function_call_arguments.delta"]
        (call,) = stream.get_final_response().output
    assert (call.name, call.status, call.arguments) == ("dim_lamp", "completed", "".join(pieces))
    assert call.parsed_arguments["room"] in ("hall", "attic")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Dimmed."}
    later = starters.openai.responses.create(
        **ask, input=[question, call, result], max_output_tokens=1
    )
    assert later.usage.input_tokens > count(starters, tools=ask["tools"], input=[question]) + 10


def test_a_call_cut_short_says_so(starters):
    body = {"input": "Dim it", "tools": [DIM], "tool_choice": FORCE_DIM, "temperature": 0}
    needed = starters.post(PATH, **body)["usage"]["output_tokens"]
    cut = starters.post(PATH, **body, max_output_tokens=needed - 8)
    assert [cut["status"], *(item["status"] for item in cut["output"])] == ["incomplete"] * 2


def test_a_custom_tool_gets_bare_text(starters):
    choice = {"type": "custom", "name": "patch"}
    events = streamed(starters, input="Patch it", tools=[PATCH], tool_choice=choice, temperature=0)
    (call,) = events[-1]["response"]["output"]
    assert call["type"] == "custom_tool_call"
    assert re.fullmatch("add [a-c]{2}", call["input"])
    assert deltas(events, "custom_tool_call_input") == call["input"]


@pytest.mark.parametrize(
    "choice",
    [
        FORCE_DIM,
        {"type": "namespace", "name": "mcp__house"},
        {"type": "allowed_tools", "mode": "required", "tools": [SEARCH, FORCE_DIM]},
    ],
)
def test_a_call_is_mapped_back_to_its_namespace(starters, choice):
    added = {"type": "additional_tools", "role": "developer", "tools": [HOUSE]}
    (call,) = starters.post(
        PATH,
        input=[added, {"role": "user", "content": "Play jazz"}],
        tools=[PLAY],
        tool_choice=choice,
        parallel_tool_calls=False,
        temperature=0,
    )["output"]
    assert (call["namespace"], call["name"]) == ("mcp__house", "dim_lamp")


def test_a_request_as_codex_sends_it(thinker):
    def said(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    lark = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
    body = {
        "instructions": "Code.",
        "input": [
            said("developer", "Ask."),
            said("user", "Fix it."),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAAB"},
            {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
            {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "x"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"},
        ],
        "tools": [PATCH | {"format": lark}, SEARCH],
        "tool_choice": "auto",
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn": "1"},
        "text": {"verbosity": "low"},
        "max_output_tokens": 1,
    }
    for _ in range(2):
        response = streamed(thinker, **body)[-1]["response"]
        assert [tool["type"] for tool in response["tools"]] == ["custom"]
    assert thinker.log.count("'web_search'") == 1
    assert "unknown request field" not in thinker.log


def test_hosted_tools_are_not_shown_and_verbosity_is(thinker):
    plain = count(thinker, input="Hi")
    assert count(thinker, input="Hi", tools=[SEARCH]) == plain
    assert count(thinker, input="Hi", text={"verbosity": "low"}) > plain


def test_only_a_strict_tool_is_refused_for_its_schema(starters):
    unique = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    tool = {"type": "function", "name": "f", "parameters": unique}
    starters.post(PATH, **BRIEF, input="Hi", tools=[tool | {"strict": None}])
    error = starters.refusal(PATH, input="Hi", tools=[tool | {"strict": True}])
    assert "uniqueItems" in error["message"]
    assert error["param"].startswith("tools[0]")


def test_reasoning_is_an_item_before_the_answer(thinker):
    include = ["reasoning.encrypted_content", "message.output_text.logprobs"]
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"const": "yes"}}}
    events = streamed(thinker, **THINK, text=text, include=include, reasoning={"summary": "auto"})
    response = events[-1]["response"]
    thought, message = response["output"]
    assert deltas(events, "reasoning_text") == thought["content"][0]["text"] != ""
    assert deltas(events, "reasoning_summary_text") == thought["summary"][0]["text"]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] > 0
    (answer,) = message["content"]
    assert b"".join(bytes(each["bytes"]) for each in answer["logprobs"]).decode() == answer["text"]
    assert {e["output_index"] for e in events if e.get("item_id") == message["id"]} == {1}


def test_no_effort_means_no_reasoning(thinker):
    response = thinker.post(PATH, **THINK, reasoning={"effort": "none"})
    assert [item["type"] for item in response["output"]] == ["message"]


def test_logprobs_spell_the_text(starters):
    response = starters.openai.responses.create(**BRIEF, input="Describe a sea.", top_logprobs=2)
    logprobs = response.output[0].content[0].logprobs
    assert "".join(each.token for each in logprobs) == response.output_text
    assert {len(each.top_logprobs) for each in logprobs} == {2}


def test_truncation_drops_old_turns_only_when_asked(thinker):
    turns = [{"role": role, "content": "x" * 100} for role in ("user", "assistant") * 10]
    body = {"input": [*turns, {"role": "user", "content": "Hi"}], "max_output_tokens": 1}
    assert thinker.refusal(PATH, **body)["code"] == "context_length_exceeded"
    assert 500 < thinker.post(PATH, **body, truncation="auto")["usage"]["input_tokens"] < 1024
    error = thinker.refusal(PATH, input="x" * 2000, truncation="auto")
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": None}, "input"),
        ({"input": 7}, "input"),
        ({"input": [7]}, "input[0]"),
        ({"input": [{"type": ["compaction"]}]}, "input[0]"),
        ({"input": [{"role": "pilot", "content": "Hi"}]}, "input[0].role"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        ({"tools": [{"type": "funtion"}]}, "tools[0]"),
        ({"tools": [{"type": "function", "function": DIM}]}, "tools[0].name"),
        ({"tools": [DIM, DIM]}, "tools[1]"),
        ({"tools": [SEARCH], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [DIM, SEARCH], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [PLAY], "tool_choice": FORCE_DIM}, "tool_choice"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        ({"max_output_tokens": 2**70}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ],
)
def test_a_refusal_names_the_field(thinker, body, param):
    assert thinker.refusal(PATH, **{"input": "Hi", "stream": True} | body)["param"] == param


def test_a_stored_conversation_is_the_same_as_a_replayed_one(starters):
    client = starters.openai.responses
    first = client.create(**BRIEF, input="I am Ada.", instructions="Rhyme.", metadata={"a": "b"})
    assert client.retrieve(first.id) == first
    asked, ask = ({"role": "user", "content": text} for text in ("I am Ada.", "Who am I?"))
    linked = client.create(**BRIEF, input=[ask], previous_response_id=first.id)
    replayed = client.create(**BRIEF, input=[asked, *first.output, ask], store=False)
    referred = client.create(**BRIEF, input=[asked, {"id": first.output[0].id}, ask])
    assert len({each.usage.input_tokens for each in (linked, replayed, referred)}) == 1
    for response in (linked, referred):
        listed = client.input_items.list(response.id, limit=2, order="asc")
        texts = [item.content[0].text for item in listed]
        assert texts == ["I am Ada.", first.output_text, "Who am I?"]
    with pytest.raises(openai.NotFoundError):
        client.retrieve(replayed.id)

    client.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.retrieve(first.id)
    with pytest.raises(openai.NotFoundError):
        client.create(**BRIEF, input=[{"type": "item_reference", "id": first.output[0].id}])
    with pytest.raises(openai.BadRequestError, match=first.id):
        client.create(**BRIEF, input="And?", previous_response_id=linked.id)


def test_a_reply_outlives_a_broken_store_and_a_stream_reports_a_dead_worker(tmp_path):
    (tmp_path / "responses.sqlite3").mkdir()
    with serve(write_model(tmp_path, "llama"), env={"CORRAL_HOME": str(tmp_path)}) as server:
        response = server.post(PATH, **THINK)
        assert response["output"]
        assert response["store"] is False
        assert response["id"] in server.log
        assert server.http.get(f"{PATH}/{response['id']}").status_code == 503
        (tmp_path / "responses.sqlite3").rmdir()
        assert server.post(PATH, **THINK)["store"] is True

        (worker,) = server.workers
        endless = {"input": "Hi", "stream": True, "ignore_eos": True}
        with server.http.stream("POST", PATH, json=endless) as stream:
            lines = []
            for line in stream.iter_lines():
                # A job that has given no output would go to the worker's replacement.
                if line == "event: response.output_item.added" and line not in lines:
                    worker.kill()
                lines.append(line)
            events = events_of(lines)
    assert stages(events)[-2:] == ["error", "failed"]
    assert events[-2]["error"]["message"] == events[-1]["response"]["error"]["message"]
