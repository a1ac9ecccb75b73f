import json
import math
from typing import Literal

import ollama
import pydantic
import pytest

from tests.support import serve
from tests.tiny_models import write_model

HI = [{"role": "user", "content": "Hi"}]
SHORT = {"temperature": 0, "num_predict": 6}
UNENDING = {"temperature": 0, "num_predict": 30, "ignore_eos": True}
ROOM = {"type": "object", "properties": {"room": {"enum": ["hall", "attic"]}}, "required": ["room"]}
DIM = {"type": "function", "function": {"name": "dim_lamp", "parameters": ROOM}}
BEGUN_CALL = [
    {"role": "user", "content": "Dim the hall lamp."},
    {"role": "assistant", "content": "<tool_call>"},
]
"""Ollama has no `tool_choice`, so a prefill is what makes a small model call."""
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.fixture(scope="module")
def client(starters):
    with ollama.Client(str(starters.http.base_url)) as client:
        yield client


@pytest.fixture(scope="module")
def tiny_server(tmp_path_factory):
    """A model that reasons, and fills in the middle."""
    path = write_model(tmp_path_factory.mktemp("model"), "llama", markers=FIM)
    with serve(f"tiny={path}") as server:
        yield server


@pytest.fixture(scope="module")
def tiny(tiny_server):
    with ollama.Client(str(tiny_server.http.base_url)) as client:
        yield client


def calls_in(responses):
    return [call.function for each in responses for call in each.message.tool_calls or ()]


def test_chat_streams_by_default_and_folds_into_the_whole_reply(starters, client):
    body = {"model": "chat:latest", "messages": HI, "options": SHORT}
    response = starters.http.post("/api/chat", json=body)
    assert response.headers["content-type"] == "application/x-ndjson"
    *pieces, last = map(json.loads, response.text.splitlines())
    whole = client.chat(**body)
    assert "".join(piece["message"]["content"] for piece in pieces) == whole.message.content
    assert not any(piece["done"] for piece in pieces)
    for end in (last, whole):
        assert (end["model"], end["done"], end["done_reason"]) == ("chat:latest", True, "length")
        assert end["eval_count"] == 6
        assert end["total_duration"] - end["load_duration"] > end["eval_duration"] > 1e6
    assert last["prompt_eval_count"] == whole.prompt_eval_count > 0


def test_what_front_ends_send_is_taken(client):
    loading = {"num_ctx": 10**6, "num_gpu": 99, "use_mmap": True, "num_thread": 3, "num_keep": 4}
    options = SHORT | loading | {"top_k": 40.0, "mirostat": 0, "tfs_z": 1, "stop": None}
    message = {"role": "User", "content": "Hi", "images": []}
    routine = client.chat(
        "chat", [message], options=options, keep_alive="5m", think=True, format=""
    )
    assert routine.message == client.chat("chat", HI, options=SHORT).message


def test_options_steer_sampling(tiny):
    def said(**options):
        return tiny.generate("tiny", "Hi", raw=True, options=UNENDING | options).response

    assert said(temperature=1, seed=1) == said(temperature=1, seed=1) != said()
    assert said(temperature=1, top_k=1) == said()


@pytest.mark.parametrize("limit", [-1, -2])
def test_a_negative_num_predict_fills_the_context(tiny, limit):
    reply = tiny.generate("tiny", "x" * 1000, raw=True, options=UNENDING | {"num_predict": limit})
    assert (reply.done_reason, reply.prompt_eval_count + reply.eval_count) == ("length", 1024)


@pytest.mark.parametrize("source", [{}, {"raw": True}, {"suffix": "y"}], ids=str)
def test_num_ctx_is_a_limit_only_where_ollama_would_drop_no_tokens(tiny_server, source):
    def generate(num_ctx, num_predict=30, **more):
        options = UNENDING | {"num_ctx": num_ctx, "num_predict": num_predict}
        body = {"prompt": "x" * 20, "stream": False, "options": options, **source, **more}
        return tiny_server.http.post("/api/generate", json=body).json()

    whole = generate(8)
    length = whole["prompt_eval_count"]
    assert (length > 20, whole["eval_count"]) == (True, 30)
    assert generate(length + 5)["eval_count"] == 30
    for reply in (generate(length + 5, shift=False), generate(length + 5, num_predict=-2)):
        assert reply["done_reason"] == "length"
        assert reply["eval_count"] == pytest.approx(5, abs=1 if "suffix" in source else 0)
    assert "num_ctx is 8" in generate(8, truncate=False)["error"]


def test_load_duration_is_the_wait_for_the_model(tiny_server, tiny):
    tiny_server.post("/models/unload", model="tiny")
    cold, warm = (tiny.generate("tiny", "Hi", raw=True, options=SHORT) for _ in range(2))
    assert cold.total_duration > cold.load_duration > warm.load_duration > 0


def test_format(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]

    options = {"temperature": 0, "num_predict": 40}
    reply = client.chat("chat", HI, format=Pet.model_json_schema(), options=options)
    assert Pet.model_validate_json(reply.message.content).kind in ("cat", "dog")
    assert client.generate("chat", "Hi", format="json", options=SHORT).response.strip()[0] == "{"


def test_thinking(tiny):
    for think in (None, True, "low"):
        message = tiny.chat("tiny", HI, think=think, options=UNENDING).message
        assert (bool(message.thinking), message.content) == (True, "")
    pieces = tiny.generate("tiny", "Hi", think=True, options=UNENDING, stream=True)
    assert "".join(piece.thinking or "" for piece in pieces) == message.thinking
    message = tiny.chat("tiny", HI, think=False, options=UNENDING).message
    assert (message.thinking, bool(message.content)) == (None, True)


@pytest.mark.parametrize("stream", [False, True])
def test_calls_come_whole_or_not_at_all(client, stream):
    def responses(limit):
        options = {"temperature": 0, "num_predict": limit}
        reply = client.chat("chat", BEGUN_CALL, tools=[DIM], options=options, stream=stream)
        return list(reply) if stream else [reply]

    whole, cut = responses(60), responses(14)
    call = calls_in(whole)[0]
    assert call.name == "dim_lamp"
    assert call.arguments["room"] in ("hall", "attic")
    assert (calls_in(cut), cut[-1].done_reason) == ([], "length")


def test_python_functions_are_tools(client):
    def dim_lamp(on: bool | None, level: int | bool):
        """Dim a lamp."""

    options = {"temperature": 0, "num_predict": 60}
    reply = client.chat("chat", BEGUN_CALL, tools=[dim_lamp], options=options)
    assert isinstance(calls_in([reply])[0].arguments["level"], int)


def test_tool_history_is_rendered_as_in_chat_completions(starters):
    call = {"function": {"index": 0, "name": "dim_lamp", "arguments": {"room": "hall"}}}
    called = {"role": "assistant", "tool_calls": [call]}
    messages = [*HI, called, {"role": "tool", "tool_name": "dim_lamp", "content": "Dimmed"}]
    same = starters.post("/v1/chat/completions", messages=messages, max_tokens=1)["usage"]
    reply = starters.post("/api/chat", messages=messages, stream=False, options=SHORT)
    assert reply["prompt_eval_cached_count"] + 1 == reply["prompt_eval_count"]
    assert reply["prompt_eval_count"] == same["prompt_tokens"]


def test_logprobs(client):
    asked = {"logprobs": True, "top_logprobs": 2, "options": SHORT}
    whole = client.chat("chat", HI, **asked)
    assert "".join(each.token for each in whole.logprobs) == whole.message.content
    assert all(len(each.top_logprobs) == 2 and each.logprob <= 0 for each in whole.logprobs)
    pieces = client.generate("chat", "Hi", stream=True, **asked)
    streamed = [each.token for piece in pieces for each in piece.logprobs or ()]
    assert streamed == [each.token for each in whole.logprobs]


def test_generate_with_a_system_prompt_is_a_chat(client):
    generated = client.generate("chat", "Hi", system="Be brief.", options=SHORT)
    chatted = client.chat("chat", [{"role": "system", "content": "Be brief."}, *HI], options=SHORT)
    assert generated.response == chatted.message.content
    assert generated.prompt_eval_count == chatted.prompt_eval_count


def test_raw_is_continued_up_to_the_stop(client):
    options = SHORT | {"stop": ["Friday"]}
    reply = client.generate("chat", "Monday, Tuesday, Wednesday,", raw=True, options=options)
    assert (reply.response, reply.done_reason) == (" Thursday, ", "stop")


def test_a_suffix_reaches_a_model_that_says_it_can_insert(tiny):
    short, long = (tiny.generate("tiny", "a", suffix="b" * n, options=SHORT) for n in (1, 11))
    assert long.prompt_eval_count - short.prompt_eval_count == 10
    shown = tiny.show("tiny")
    assert shown.capabilities == ["completion", "tools", "insert", "thinking"]
    assert ".Suffix" in shown.template


def test_an_empty_request_is_a_load_ping(client):
    assert client.chat("chat").done_reason == client.generate("embed").done_reason == "load"
    assert [piece.done for piece in client.generate("chat", keep_alive=0, stream=True)] == [True]
    assert client.embed("embed", []).embeddings == client.embeddings("embed").embedding == []


def test_embed(starters, client):
    reply = client.embed("embed:latest", ["tea", "coffee"], keep_alive=-1, options={"num_ctx": 9})
    same = starters.post("/v1/embeddings", input=["tea", "coffee"])
    assert reply.embeddings[1] == pytest.approx(same["data"][1]["embedding"], abs=1e-3)
    assert reply.prompt_eval_count == same["usage"]["prompt_tokens"]
    assert len(client.embed("embed", "tea", dimensions=8).embeddings[0]) == 8
    raw = client.embeddings("embed", "tea").embedding
    assert math.hypot(*raw) > 2
    assert [x / math.hypot(*raw) for x in raw] == pytest.approx(reply.embeddings[0], abs=1e-3)


def test_embed_truncates_unless_told_not_to(client):
    assert client.embed("embed", "tea " * 600).prompt_eval_count == 512
    with pytest.raises(ollama.ResponseError, match="maximum context length"):
        client.embed("embed", "tea " * 600, truncate=False)


def test_inspection(starters, client):
    names = ["chat:latest", "embed:latest", "rerank:latest"]
    assert [model.model for model in client.list().models][:3] == names
    running = client.ps().models
    assert [model.name for model in running] == names
    chat, embed = client.show("chat:latest"), client.show("embed")
    assert (chat.capabilities, embed.capabilities) == (["completion", "tools"], ["embedding"])
    assert chat.details.parameter_size == "134.52M"
    architecture = chat.modelinfo["general.architecture"]
    assert chat.modelinfo[f"{architecture}.context_length"] == running[0].context_length
    assert starters.post("/api/show", name="embed")["details"]["family"] == "bert"
    version = starters.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) > (0, 6, 4)


@pytest.mark.parametrize(
    ("route", "body", "status", "named"),
    [
        ("chat", {"model": "llama3", "messages": HI}, 404, "llama3"),
        ("generate", {"model": "llama3"}, 404, "llama3"),
        ("show", {"model": "llama3"}, 404, "llama3"),
        ("chat", {"model": "embed", "messages": HI}, 400, "cannot chat"),
        ("chat", {"messages": [HI[0] | {"images": ["aGk="]}]}, 400, "see images"),
        ("chat", {"messages": [HI[0] | {"images": ["?"]}]}, 400, "messages[0].images[0]"),
        ("generate", {"prompt": "a", "raw": True, "images": ["aGk="]}, 400, "images cannot"),
        ("chat", {"messages": HI, "format": "yaml"}, 400, "format"),
        ("chat", {"messages": HI, "think": "hard"}, 400, "think"),
        ("chat", {"messages": HI, "options": {"num_predict": 1e300}}, 400, "options.num_predict"),
        ("chat", {"messages": HI, "options": {"temperature": 1e308}}, 400, "options.temperature"),
        ("chat", {"messages": HI, "options": 7}, 400, "options"),
        ("generate", {"prompt": "tea " * 9000}, 400, "too long"),
        ("generate", {"prompt": "a", "suffix": "b"}, 400, "infill"),
        ("generate", {"prompt": "a", "raw": True, "system": "b"}, 400, "system"),
        ("generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "template"),
        ("generate", {"prompt": "a", "context": [1]}, 400, "context"),
        ("embed", {"input": [{"image": "aGk="}]}, 400, "input"),
    ],
)
def test_refusals_name_their_cause(starters, route, body, status, named):
    response = starters.http.post(f"/api/{route}", json=body)
    assert response.status_code == status
    assert named in response.json()["error"]


def test_a_worker_that_dies_ends_the_stream_with_an_error(tiny_server, tiny):
    pieces = tiny.chat("tiny", HI, options=UNENDING | {"num_predict": -1}, stream=True)
    next(pieces)
    tiny_server.workers[0].kill()
    with pytest.raises(ollama.ResponseError, match="worker"):
        list(pieces)
