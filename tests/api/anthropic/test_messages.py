import json
import re
from typing import Literal

import anthropic
import pydantic
import pytest

from tests.support import serve
from tests.tiny_models import write_model

KEY = "sesame"
DIM = {
    "name": "dim_lamp",
    "description": "Dim a lamp.",
    "input_schema": {
        "type": "object",
        "properties": {"room": {"enum": ["hall", "attic"]}, "level": {"enum": [1, 2]}},
        "required": ["room", "level"],
        "additionalProperties": False,
    },
}
PLAY = {"name": "play_song", "input_schema": {"type": "object", "additionalProperties": False}}
FORCED = {"tools": [DIM, PLAY], "tool_choice": {"type": "tool", "name": "dim_lamp"}}
BUDGET = {"type": "enabled", "budget_tokens": 8}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
ECHOING_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }} {{ m.reasoning_content }}{{ m.content }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant<think>{% endif %}"
)


def connect(server, key=KEY):
    return anthropic.Anthropic(base_url=str(server.http.base_url), api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client(starters):
    with connect(starters) as client:
        yield client


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """A model that reasons, behind a key."""
    path = write_model(tmp_path_factory.mktemp("model"), "llama", template=ECHOING_TEMPLATE)
    with serve(f"chat={path}", env={"CORRAL_API_KEY": KEY}) as server:
        yield server


@pytest.fixture(scope="module")
def thinker(locked):
    with connect(locked) as client:
        yield client


def user(content):
    return {"role": "user", "content": content}


def text(words):
    return {"type": "text", "text": words}


def ask(content="Hi", sampling=(), **more):
    extra = {"temperature": 0, **dict(sampling)}
    asked = {"model": "chat", "max_tokens": 6, "messages": [user(content)], "extra_body": extra}
    return asked | more


def unending(**more):
    return ask(sampling={"ignore_eos": True}, **more)


def count(client, messages, **more):
    return client.messages.count_tokens(model="chat", messages=messages, **more).input_tokens


def prompt_size(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@pytest.fixture(params=["whole", "streamed"])
def reply(request):
    def streamed(client, asked):
        with client.messages.stream(**asked) as stream:
            return stream.get_final_message()

    def whole(client, asked):
        return client.messages.create(**asked)

    return whole if request.param == "whole" else streamed


def test_events_come_in_order_and_fold_into_the_whole_reply(thinker):
    asked = unending(thinking=BUDGET, max_tokens=40)
    events = list(thinker.messages.create(**asked, stream=True))
    kinds = [e.delta.type if e.type == "content_block_delta" else e.type for e in events]
    assert re.fullmatch(
        "message_start content_block_start (thinking_delta )+signature_delta content_block_stop "
        "content_block_start (text_delta )+content_block_stop message_delta message_stop",
        " ".join(kinds),
    )
    assert [e.index for e in events if e.type == "content_block_stop"] == [0, 1]
    thought, words = thinker.messages.create(**asked).content
    deltas = [e.delta for e in events if e.type == "content_block_delta"]
    assert "".join(getattr(d, "thinking", "") for d in deltas) == thought.thinking
    assert "".join(getattr(d, "text", "") for d in deltas) == words.text


def test_end_of_turn(client, reply):
    sooner = {"logit_bias": [["<|im_end|>", 4]]}  # Unaided, the model may or may not ramble on.
    message = reply(client, ask("What is the capital of France?", sooner, max_tokens=60))
    assert (message.stop_reason, message.stop_sequence) == ("end_turn", None)
    assert "Paris" in message.content[0].text


def test_a_prefill_is_continued_up_to_the_stop_sequence(client, reply):
    prefill = {"role": "assistant", "content": "Monday, Tuesday,"}
    messages = [user("List the days of the week."), prefill]
    message = reply(client, ask(messages=messages, stop_sequences=["x!", "Thursday"]))
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "Thursday")
    assert message.content[0].text.strip() == "Wednesday,"


@pytest.mark.parametrize("limit", [0, 3])
def test_max_tokens(client, reply, limit):
    message = reply(client, ask(max_tokens=limit))
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", limit)
    assert prompt_size(message.usage) == count(client, [user("Hi")])


def test_a_full_context_says_so(thinker, reply):
    message = reply(thinker, unending(content="x" * 980, max_tokens=500))
    assert message.stop_reason == "model_context_window_exceeded"


def test_overflow_has_the_words_that_claude_code_looks_for(thinker):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        thinker.messages.create(**ask("x" * 2000), stream=True)
    found = re.search(r"prompt is too long: (\d+) tokens > (\d+) maximum", refusal.value.message)
    assert int(found[1]) == count(thinker, [user("x" * 2000)]) > int(found[2])


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}])
def test_sampling(thinker, narrow):
    def said(**sampling):
        asked = ask(sampling={"ignore_eos": True, **sampling}, max_tokens=30)
        return thinker.messages.create(**asked).content

    assert said(temperature=1, **narrow) == said() != said(temperature=1, seed=1)


def test_a_named_tool_is_called(client, reply):
    message = reply(client, ask("Play jazz", max_tokens=80, **FORCED))
    (call,) = message.content
    assert (message.stop_reason, call.type, call.name) == ("tool_use", "tool_use", "dim_lamp")
    assert call.id
    assert call.input["room"] in ("hall", "attic")
    assert call.input["level"] in (1, 2)


def test_any_and_none(client):
    def kinds(**choice):
        asked = ask("Play jazz", max_tokens=40, tools=[PLAY], tool_choice=choice)
        return [block.type for block in client.messages.create(**asked).content]

    assert kinds(type="any", disable_parallel_tool_use=True) == ["tool_use"]
    assert kinds(type="none") == ["text"]


def test_a_call_that_is_cut_short_is_well_formed(client, reply):
    whole = client.messages.create(**ask("Play jazz", max_tokens=80, **FORCED))
    cut = reply(client, ask("Play jazz", max_tokens=whole.usage.output_tokens - 10, **FORCED))
    (call,) = cut.content
    assert (cut.stop_reason, call.name) == ("max_tokens", "dim_lamp")
    assert call.input.items() < whole.content[0].input.items()


def test_tool_history_is_rendered_as_in_chat_completions(starters, client):
    use = {"type": "tool_use", "name": "play_song", "input": {"loud": True}}
    result = {"type": "tool_result", "content": [text("No speaker")]}
    messages = [
        user("Play"),
        {"role": "assistant", "content": [text("Sure"), use | {"id": "a"}, use | {"id": "b"}]},
        user(
            [
                result | {"tool_use_id": "a", "is_error": True},
                result | {"tool_use_id": "b", "content": "Playing"},
                text("Well?"),
            ]
        ),
        {"role": "system", "content": "Be brief."},
        user("Go on"),
    ]
    call = {"function": {"name": "play_song", "arguments": '{"loud": true}'}}
    same = [
        user("Play"),
        {"role": "assistant", "content": "Sure", "tool_calls": [call, call]},
        {"role": "tool", "content": "Error: No speaker"},
        {"role": "tool", "content": "Playing"},
        user("Well?"),
        *messages[-2:],
    ]
    starters.post("/v1/chat/completions", messages=same, max_tokens=1)
    assert client.messages.create(**ask(messages=messages, max_tokens=1)).usage.input_tokens == 1


def test_a_deferred_tool_is_hidden_until_it_is_referred_to(client):
    def cost_of_deferred(*content):
        result = {"type": "tool_result", "tool_use_id": "a", "content": list(content)}
        both = count(client, [user([result])], tools=[PLAY, DIM | {"defer_loading": True}])
        return both - count(client, [user([result])], tools=[PLAY])

    assert cost_of_deferred(text("Nothing found")) == 0
    assert cost_of_deferred({"type": "tool_reference", "tool_name": "dim_lamp"}) > 20


@pytest.mark.parametrize(
    "block",
    [
        lambda said: {"type": "document", "source": {"type": "text", "data": said}, "title": "T"},
        lambda said: {"type": "document", "source": {"type": "content", "content": [text(said)]}},
        lambda said: {
            "type": "search_result",
            "source": "s",
            "title": "T",
            "content": [text(said)],
        },
    ],
)
def test_documents_reach_the_model(thinker, block):
    short, long = (count(thinker, [user([block("x" * size)])]) for size in (1, 31))
    assert long - short == 30


def test_a_system_message_can_be_cleared_by_the_next_turn(client):
    note = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    later = [{"role": "assistant", "content": "Hello"}, user("Bye")]
    assert count(client, [user("Hi"), note]) > count(client, [user("Hi")])
    assert count(client, [user("Hi"), note, *later]) == count(client, [user("Hi"), *later])


def test_parse(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        tame: bool

    message = client.messages.parse(**ask("Describe a pet.", max_tokens=60), output_format=Pet)
    assert isinstance(message.parsed_output, Pet)


@pytest.mark.parametrize(
    ("asked", "kind"),
    [
        ({}, "text"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "text"),
        ({"thinking": {"type": "between_tools"}}, "text"),
        ({"thinking": {"type": "adaptive"}}, "thinking"),
        ({"output_config": {"effort": "low"}}, "thinking"),
    ],
)
def test_thinking_is_on_only_when_asked_for(thinker, asked, kind):
    message = thinker.messages.create(**unending(max_tokens=30, **asked))
    assert [block.type for block in message.content] == [kind]


def test_a_model_that_does_not_reason_just_answers(client):
    assert [b.type for b in client.messages.create(**ask(thinking=BUDGET)).content] == ["text"]


def test_thinking_is_replayed_even_if_it_was_not_shown(thinker, reply):
    def replayed(*blocks):
        return count(thinker, [user("Hi"), {"role": "assistant", "content": blocks}, user("More")])

    shown = reply(thinker, unending(thinking=BUDGET, max_tokens=30))
    hidden = reply(thinker, unending(thinking=BUDGET | {"display": "omitted"}, max_tokens=30))
    assert 8 <= shown.usage.output_tokens_details.thinking_tokens < 30
    assert hidden.content[0].thinking == ""
    assert replayed(*hidden.content) == replayed(*shown.content) > replayed(shown.content[1])
    redacted = {"type": "redacted_thinking", "data": "abc"}
    foreign = {"type": "thinking", "thinking": "", "signature": "corral:?x"}
    assert replayed(redacted, foreign, text("Hello")) == replayed(text("Hello"))


def test_claude_codes_changing_header_keeps_the_cache(client, reply):
    def usage(stamp):
        header = f"x-anthropic-billing-header: cc_version=2.1.37; cc_entrypoint=cli; cch={stamp};"
        cached = {"cache_control": {"type": "ephemeral"}}
        schema = {"properties": {"path": {"type": "string", "maxLength": 65536, "pattern": "a+"}}}
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        asked = ask(
            [text("Hello") | cached],
            sampling={"context_management": edits},
            max_tokens=1,
            system=[text(header), text("You are a coding agent.") | cached],
            tools=[{"name": "Read", "input_schema": schema}],
            thinking={"type": "adaptive"},
            metadata={"user_id": "someone"},
            extra_query={"beta": "true"},
        )
        return reply(client, asked).usage

    first, second = usage("a1b2c"), usage("99f0e")
    assert (second.input_tokens, second.cache_read_input_tokens) == (1, prompt_size(first) - 1)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [{"type": "mcp_toolset"}]}, "mcp_toolset"),
        ({"tools": [{"name": "a"}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "tool", "name": "nope"}}, "nope"),
        ({"tool_choice": {"type": []}}, "tool_choice"),
        ({"messages": [user([IMAGE])]}, "messages[0].content[0] must be base64"),
        ({"messages": [user([IMAGE | {"source": {"type": "file"}}])]}, "no files"),
        ({"messages": [user([{"type": "document", "source": {"type": "url"}}])]}, "PDFs"),
        ({"messages": [user([{"type": "server_tool_use"}])]}, "server_tool_use"),
        ({"messages": [user([{"type": "text", "text": 7}])]}, "messages[0].content[0].text"),
        ({"messages": [user([7])]}, "messages[0].content[0]"),
        ({"messages": [{"role": "pilot", "content": "Hi"}]}, "pilot"),
        ({"messages": [{"role": "system", "content": ""}]}, "messages"),
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": 2**70}, "max_tokens"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2**70}}, "budget_tokens"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "not"),
    ],
)
def test_refusals_name_their_cause(starters, change, named):
    body = {"max_tokens": 1, "messages": [user("Hi")], "stream": True} | change
    response = starters.http.post("/v1/messages", json=body)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert named in response.json()["error"]["message"]


def test_a_wrong_key_and_a_wrong_model(locked, thinker):
    with connect(locked, "wrong") as other, pytest.raises(anthropic.AuthenticationError) as refusal:
        other.messages.create(**ask())
    assert refusal.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.NotFoundError) as missing:
        thinker.messages.create(**ask(model="claude"))
    assert missing.value.body["error"]["type"] == "not_found_error"


def test_models(client):
    assert [model.display_name for model in client.models.list()][:3] == ["chat", "embed", "rerank"]
    model = anthropic.types.ModelInfo.model_validate_json(
        json.dumps(client.models.with_raw_response.retrieve("embed").json())
    )
    assert (model.id, model.max_input_tokens) == ("embed", 512)


def test_a_worker_that_dies_ends_the_stream_with_an_error(locked, thinker):
    with thinker.messages.create(**unending(max_tokens=1000), stream=True) as events:
        # A request that has had no output would go to a new worker.
        next(event for event in events if event.type == "content_block_delta")
        locked.workers[0].kill()
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            list(events)
