"""A model that really reasons and calls tools, used through each API as its clients would."""

import json
import os

import anthropic
import ollama
import pytest
from pydantic import BaseModel

from tests.support import HOME, serve

MODEL = "HuggingFaceTB/SmolLM3-3B:Q4_K_M"
SYSTEM = "You are a helpful assistant."
CAPITAL = "What is the capital of France?"
WEATHER = "What is the weather in Paris and in Oslo?"
FORECASTS = {"Paris": "17 degrees and sunny", "Oslo": "4 degrees and snowing"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "The weather in one city", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


class Country(BaseModel):
    name: str
    capital: str


@pytest.fixture(scope="module")
def server():
    home = {"CORRAL_HOME": os.environ.get("CORRAL_HOME", str(HOME))}
    with serve(f"smol={MODEL}", "--ctx-size", 4096, "--kv-size", 8192, env=home) as server:
        server.http.timeout = 600
        yield server


def said(words):
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": words}]


def chat(server, messages, **fields):
    reply = server.post("/v1/chat/completions", messages=messages, temperature=0, **fields)
    return reply["choices"][0]["message"]


def asked(words):
    """Under a system message of a client's own, the model chooses not to reason."""
    return said(words)[1:]


def assert_uses_forecasts(answer):
    assert all(fact in answer for fact in ("17", "4")), answer


def test_it_reasons_unless_told_not_to(server):
    thinking, quick = (chat(server, asked(CAPITAL), enable_thinking=on) for on in (True, False))
    assert len(thinking["reasoning_content"]) > 20
    assert "reasoning_content" not in quick
    assert all("Paris" in each["content"] for each in (thinking, quick))
    assert not any("think>" in each["content"] for each in (thinking, quick))


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Capital of France?", "Paris"),
        ("Largest planet?", "Jupiter"),
        ("Who wrote Emma?", "Austen"),
        ("What gas do plants take in?", "dioxide"),
    ],
)
def test_it_answers_once_its_budget_is_spent(server, question, answer):
    message = chat(server, asked(question), reasoning_budget_tokens=8, max_tokens=120)
    assert answer in message["content"]
    assert "think>" not in message["content"]


def test_a_stop_string_leaves_the_reasoning_alone(server):
    message = chat(server, asked(CAPITAL), stop=["."], reasoning_budget_tokens=40)
    assert "." in message["reasoning_content"]
    assert message["content"].endswith(("Paris", "Paris**"))


def test_a_schema_holds_after_the_reasoning(server):
    reply = server.openai.chat.completions.parse(
        model="smol",
        messages=said("Give Norway's name and capital as JSON."),
        response_format=Country,
        temperature=0,
        extra_body={"reasoning_budget_tokens": 32},
    )
    assert reply.choices[0].message.parsed == Country(name="Norway", capital="Oslo")


@pytest.mark.parametrize("thinking", [{"enable_thinking": False}, {"reasoning_effort": "minimal"}])
def test_parallel_calls_and_their_results_in_chat(server, thinking):
    messages = said(WEATHER)
    messages.append(chat(server, messages, tools=TOOLS, **thinking))
    calls = messages[-1]["tool_calls"]
    cities = [json.loads(call["function"]["arguments"])["city"] for call in calls]
    assert cities == list(FORECASTS)
    messages += [
        {"role": "tool", "tool_call_id": call["id"], "content": FORECASTS[city]}
        for call, city in zip(calls, cities, strict=True)
    ]
    answer = chat(server, messages, tools=TOOLS, **thinking)
    assert "tool_calls" not in answer
    assert_uses_forecasts(answer["content"])


def test_parallel_calls_and_their_results_in_responses(server):
    tools = [{"type": "function", **FUNCTION}]
    common = {"model": "smol", "tools": tools, "temperature": 0, "instructions": SYSTEM}
    common["reasoning"] = {"effort": "none"}
    with server.openai.responses.stream(input=WEATHER, **common) as stream:
        first = stream.get_final_response()
    results = [
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": FORECASTS[json.loads(call.arguments)["city"]],
        }
        for call in first.output
    ]
    assert len(results) == 2
    second = server.openai.responses.create(input=results, previous_response_id=first.id, **common)
    assert_uses_forecasts(second.output_text)


def test_parallel_calls_and_their_results_in_messages(server):
    tools = [
        {"name": "get_weather", "description": FUNCTION["description"], "input_schema": SCHEMA}
    ]
    common = {"model": "smol", "tools": tools, "max_tokens": 2000}
    common |= {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    messages = [{"role": "user", "content": WEATHER}]
    with anthropic.Anthropic(base_url=str(server.http.base_url), api_key="none") as client:
        with client.messages.stream(
            messages=messages, extra_body={"temperature": 0}, **common
        ) as s:
            blocks = s.get_final_message().content
        assert [block.type for block in blocks] == ["thinking", "tool_use", "tool_use"]
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": FORECASTS[use.input["city"]]}
            for use in blocks[1:]
        ]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        answer = client.messages.create(messages=messages, extra_body={"temperature": 0}, **common)
    assert_uses_forecasts(answer.content[-1].text)


def test_parallel_calls_and_their_results_in_ollama(server):
    common = {"model": "smol", "tools": TOOLS, "think": False, "options": {"temperature": 0}}
    with ollama.Client(str(server.http.base_url)) as client:
        messages = said(WEATHER)
        messages.append(client.chat(messages=messages, **common).message)
        cities = [call.function.arguments["city"] for call in messages[-1].tool_calls]
        assert cities == list(FORECASTS)
        messages += [{"role": "tool", "content": FORECASTS[city]} for city in cities]
        assert_uses_forecasts(client.chat(messages=messages, **common).message.content)
