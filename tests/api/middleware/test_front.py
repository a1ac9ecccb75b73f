"""What holds in every dialect: expansion, waiting, warnings and histories, on a real server."""

import gzip
import json
import select
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import anthropic
import ollama
import pytest

from corral.api.middleware.bodies import MOST_BODY_BYTES
from corral.api.middleware.guard import SPARE_REQUESTS
from tests.support import wait_for
from tests.tiny_projectors import data_url, encoded, noise, write_pair
from tests.tiny_server import ENDLESS, LAZY, bearer, loaded, serve_tiny

ANN, BOB, MOST_REQUESTS = "ann", "bob", 12
CHAT, COMPLETE, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("front")
    eyes = write_pair(tmp_path_factory.mktemp("eyes"), "idefics3")
    top = f"""max_requests = {MOST_REQUESTS}
        [models.eyes]
        source = "{eyes}"
        n_threads = 1"""
    with serve_tiny(folder, "--api-key", ANN, "--api-key", BOB, top=top, parallel=1) as server:
        server.http.headers.update(bearer(ANN))
        yield server


@pytest.fixture(autouse=True)
def _idle(server):
    wait_for(lambda: not load(server))


@pytest.fixture(scope="module")
def sdks(server):
    """For each dialect, what sends a conversation through its SDK and gives the reply as JSON."""
    url = str(server.http.base_url)
    client = server.openai.with_options(api_key=ANN)

    def chat(messages, stream, **more):
        asked = {"model": "chat", "messages": messages, "max_tokens": 2, **more}
        if not stream:
            return client.chat.completions.create(**asked).to_dict()
        first, *_ = client.chat.completions.create(**asked, stream=True)
        return first.to_dict()

    def responses(messages, stream, **more):
        asked = {"model": "chat", "input": messages, "max_output_tokens": 2, **more}
        if not stream:
            return client.responses.create(**asked).to_dict()
        return [*client.responses.create(**asked, stream=True)][-1].response.to_dict()

    def messages(messages, stream, **more):
        asked = {"model": "chat", "messages": messages, "max_tokens": 2, **more}
        if not stream:
            return claude.messages.create(**asked).to_dict()
        with claude.messages.stream(**asked) as events:
            return events.get_final_message().to_dict()

    def lines(messages, stream, **more):
        asked = {"model": "chat", "messages": messages, "options": {"num_predict": 2}, **more}
        list(llama.chat(**asked, stream=stream))  # It drops the fields that it does not know.
        reply = server.http.post("/api/chat", json=asked | {"stream": stream})
        return json.loads(reply.text.splitlines()[-1])

    with (
        anthropic.Anthropic(base_url=url, api_key=ANN, max_retries=0) as claude,
        ollama.Client(url, headers=bearer(ANN)) as llama,
    ):
        yield {"chat": chat, "responses": responses, "anthropic": messages, "ollama": lines}


def load(server):
    return len(server.slots("chat")["requests"])


@contextmanager
def connections(server):
    """Gives a function that sends a request. All of its clients leave at the end of the block."""
    url = server.http.base_url
    with ExitStack() as stack:

        def send(path, body, key=ANN, **headers):
            client = stack.enter_context(closing(HTTPConnection(url.host, url.port, timeout=60)))
            content = body and json.dumps({"model": "chat"} | body)
            client.request("POST", path, content, bearer(key) | headers)
            return client

        yield send


def announce(send, key=ANN, size=MOST_BODY_BYTES):
    """A request whose body never comes, so that it keeps the memory for it."""
    return send(COMPLETE, None, key, **{"content-length": size, "expect": "100-continue"})


def invited(client, seconds=30):
    return bool(select.select([client.sock], [], [], seconds)[0])


def test_a_body_stays_unread_until_its_key_has_memory_for_it(server):
    with connections(server) as send:
        assert announce(send, ANN, MOST_BODY_BYTES + 1).getresponse().status == 413
        first = announce(send)
        assert invited(first)
        second = announce(send)
        assert invited(announce(send, BOB))
        assert server.post(CHAT, model="chat", messages=HI, max_tokens=1, user="a" * 2**20)
        assert not invited(second, 0)
        first.close()
        assert invited(second)


def test_a_keyless_server_takes_64_agents_with_pictures_at_once(tmp_path):
    with serve_tiny(tmp_path) as server, connections(server) as send:
        assert all(invited(announce(send, size=4 * 2**20), 9) for _ in range(64))


def test_a_request_that_waits_for_memory_keeps_no_model_from_making_way(tmp_path):
    """Otherwise, the requests that hold the memory could be waiting for that model's place."""
    keys, models = ("--api-key", ANN, "--api-key", BOB), {"chat": LAZY, "embed": LAZY}
    with (
        serve_tiny(tmp_path, *keys, models=models, top="max_loaded = 1") as server,
        connections(server) as send,
    ):
        server.http.headers.update(bearer(ANN))
        uploads = [announce(send, size=size) for size in (MOST_BODY_BYTES, 24 * 2**20)]
        assert all(map(invited, uploads))
        waiting = send("/v1/embeddings", {"model": "embed", "input": ["a"] * 99})
        wait_for(lambda: loaded(server) == {"embed"})
        assert send(CHAT, {"messages": HI, "max_tokens": 1}).getresponse().status == 200
        assert not invited(waiting, 0)
        uploads[0].close()
        assert len(json.load(waiting.getresponse())["data"]) == 99


def test_a_compressed_body_is_read(server):
    def sent(content, encoding):
        return server.http.post(
            "/tokenize", content=content, headers={"content-encoding": encoding}
        )

    body = b'{"content": "Hi"}'
    assert sent(gzip.compress(body), "gzip").json() == sent(body, "identity").json()
    assert sent(body, "UTF-8").json() == sent(body, "identity").json()
    assert sent(gzip.compress(bytes(MOST_BODY_BYTES + 1)), "gzip").status_code == 413
    refusal = sent(body, "br")
    assert (refusal.status_code, refusal.headers["accept-encoding"]) == (415, "gzip, deflate, zstd")


def test_stored_items_count_each_time_that_they_are_named(server):
    def search(name):
        return {"type": "web_search_call", "id": name, "action": {"query": "a" * 2**20}}

    def refusal(status, *items, **more):
        return server.refusal(RESPONSES, status, **asked, input=[*items, *HI], **more)["message"]

    asked, reference = {"model": "chat", "max_output_tokens": 1}, {"id": "large"}
    server.post(RESPONSES, **asked, input=[search("large"), *HI])
    assert "stored items" in refusal(413, *[reference] * 4000)
    earlier = server.post(RESPONSES, **asked, input=[*[reference] * 40, *HI])["id"]
    assert "stored items" in refusal(413, *[reference] * 40, previous_response_id=earlier)
    many = [{"type": "web_search_call"}] * 16_380
    assert "16384 items" in refusal(400, *many, previous_response_id=earlier)


def test_a_reply_that_outgrows_its_limit_is_cancelled(server):
    wordy = ENDLESS | {"model": "chat", "logprobs": 100}
    assert server.refusal(COMPLETE, **wordy)["code"] == "reply_too_large"
    wait_for(lambda: not load(server))
    with connections(server) as send:
        send(COMPLETE, wordy | {"stream": True}).getresponse()  # Its client reads no further.
        wait_for(lambda: not load(server), seconds=120)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (COMPLETE, {"prompt": "a" * 2**15, "echo": True, "ctx_shift": True}, 400, "may echo"),
        ("/completion", {"prompt": ["a"] * 16, "grammar": "a" * 2**17}, 413, "settings"),
        (CHAT, {"messages": [*HI, {"role": "assistant", "content": "a" * 2**22}]}, 413, "prompt"),
    ],
    ids=["echo", "settings", "continued"],
)
def test_what_each_choice_repeats_counts_for_each(server, path, body, status, cause):
    assert cause in server.refusal(path, status, model="chat", n=128, **body)["message"]


QUERIES = {
    "/tokenize": {"content": "a"},
    "/detokenize": {"tokens": [9]},
    "/apply-template": {"messages": HI},
    "/v1/messages/count_tokens": {"messages": HI},
    "/v1/responses/input_tokens": {"input": HI},
    "/v1/chat/completions/render": {"messages": HI},
    "/v1/completions/render": {"prompt": ["a", "b"]},
    "/slots/0?action=erase": {},
}


def test_queries_count_toward_max_requests_but_wait_for_no_permit(server):
    def statuses(key):
        sent = (
            server.http.post(path, json=body | {"model": "chat"}, headers=bearer(key))
            for path, body in QUERIES.items()
        )
        return {reply.status_code for reply in sent}

    with connections(server) as send:
        for _ in range(MOST_REQUESTS - 1):
            send(COMPLETE, ENDLESS)
        wait_for(lambda: load(server) == MOST_REQUESTS - 1)
        assert statuses(ANN) == {200}
        send(COMPLETE, ENDLESS)
        wait_for(lambda: load(server) == MOST_REQUESTS)
        assert (statuses(ANN), statuses(BOB)) == ({429}, {200})


def test_requests_that_name_no_model_have_a_limit_too(server):
    def status(key):
        return server.http.get("/v1/models", headers=bearer(key)).status_code

    long_headers = {"padding": "a" * 30_000}  # Such a request counts as eight.
    with ExitStack() as stack:
        for _ in range((MOST_REQUESTS + SPARE_REQUESTS) // 8 + 1):
            following = stack.enter_context(
                server.http.stream("GET", "/models/sse", headers=long_headers)
            )
            assert following.status_code == 200
        assert (status(ANN), status(BOB)) == (429, 200)
    wait_for(lambda: status(ANN) == 200)


def test_a_stream_that_waits_for_a_permit_is_kept_alive_and_can_still_be_refused(server):
    long = [{"role": "user", "content": "a" * 2000}]
    streams = {
        CHAT: ({"messages": long}, b": keep-alive\n", b'data: {"error"'),
        COMPLETE: ({"prompt": "a", "max_tokens": 1}, b": keep-alive\n", b"data: [DONE]"),
        "/completion": ({"prompt": "a" * 2000}, b": keep-alive\n", b'data: {"error"'),
        RESPONSES: ({"input": long}, b": keep-alive\n", b"event: response.failed"),
        "/v1/messages": ({"messages": long, "max_tokens": 1}, b"event: ping", b"event: error"),
        "/api/chat": ({"messages": long}, b" ", b'{"error"'),
    }
    with connections(server) as send:
        running = [send(COMPLETE, ENDLESS) for _ in range(2)]
        wait_for(lambda: load(server) == 2)
        waiting = {path: send(path, each[0] | {"stream": True}) for path, each in streams.items()}
        replies = {path: client.getresponse() for path, client in waiting.items()}
        for client in running:
            client.close()
        for path, (_, sign, ending) in streams.items():
            text = replies[path].read()
            assert (replies[path].status, text.startswith(sign), ending in text) == (
                200,
                True,
                True,
            )
            assert path == COMPLETE or b"prompt is too long" in text
    assert server.refusal(CHAT, model="chat", messages=long, stream=True)["param"] == "messages"


def after_a_picture(dialect, file):
    """A history with the picture in a tool's result."""
    call = {"name": "shoot", "arguments": {}}
    called = {"role": "assistant", "tool_calls": [{"id": "c", "function": call}]}
    part = {"type": "image_url", "image_url": {"url": data_url(file)}}
    block = {"type": "image", "source": {"type": "base64", "data": encoded(file)}}
    shot = {"type": "input_image", "image_url": data_url(file)}
    return (
        HI
        + {
            "chat": [called, {"role": "tool", "tool_call_id": "c", "content": [part]}],
            "ollama": [called, {"role": "tool", "images": [encoded(file)]}],
            "anthropic": [
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "c", "name": "shoot"}],
                },
                {"role": "user", "content": [{"type": "tool_result", "content": [block]}]},
            ],
            "responses": [
                {"type": "function_call", "call_id": "c", **call},
                {"type": "function_call_output", "call_id": "c", "output": [shot]},
            ],
        }[dialect]
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic", "ollama"])
def test_an_earlier_picture_that_is_of_no_use_is_left_out_with_a_warning(sdks, dialect, stream):
    def warnings(model, file):
        return sdks[dialect](after_a_picture(dialect, file), stream, model=model).get("warnings")

    assert warnings("eyes", noise(0)) is None
    (blind,), (damaged,) = warnings("chat", noise(0)), warnings("eyes", noise(0)[:-200])
    assert blind.endswith("A picture was left out here: this model cannot take one.")
    assert damaged.endswith("A picture was left out here: its file cannot be read.")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic", "ollama"])
def test_a_loosened_schema_is_reported(sdks, dialect, stream):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    function = {"name": "f", "parameters": schema}
    tool = {
        "responses": {"type": "function", **function},
        "anthropic": {"name": "f", "input_schema": schema},
    }.get(dialect, {"type": "function", "function": function})
    (warning,) = sdks[dialect](HI, stream, tools=[tool])["warnings"]
    assert warning.startswith("tools[0]")
    assert "uniqueItems" in warning


def test_the_model_reads_a_note_and_a_replacement_character(server):
    history = after_a_picture("chat", noise(0))
    history[-1]["content"].insert(0, {"type": "text", "text": "Cut \ud83c"})
    body = json.dumps({"model": "chat", "messages": history})
    prompt = server.http.post("/apply-template", content=body).json()["prompt"]
    assert "Cut \ufffd\n[A picture was left out here" in prompt


def test_an_earlier_picture_that_is_not_fetched_is_left_out(server):
    history = after_a_picture("chat", b"")
    history[-1]["content"][0]["image_url"]["url"] = str(server.http.base_url)
    (warning,) = server.post(CHAT, model="eyes", messages=history, max_tokens=1)["warnings"]
    assert warning.endswith("it could not be fetched.")


def test_reasoning_can_be_left_out_of_the_reply(server):
    asked = {"model": "chat", "messages": HI, "max_tokens": 20, "temperature": 0}
    asked |= {"ignore_eos": True, "reasoning": {"max_tokens": 5}}
    shown = server.post(CHAT, **asked)["choices"][0]["message"]
    assert shown.pop("reasoning_content")
    assert server.post(CHAT, **asked, include_reasoning=False)["choices"][0]["message"] == shown


def test_what_lm_eval_asks_of_a_remote_tokenizer(server):
    info = server.http.get("/tokenizer_info", params={"model": "chat"}).json()
    asked = {"model": "chat", "add_special_tokens": False}
    (end,) = server.post("/tokenize", prompt=info["eos_token"], **asked)["tokens"]
    assert server.post("/detokenize", model="chat", tokens=[end])["prompt"] == info["eos_token"]
    assert "messages" in info["chat_template"]
