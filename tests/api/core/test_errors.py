import openai
import pytest

CHAT, COMPLETE, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RERANK = "/v1/rerank"
SOUND = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    COMPLETE: {"prompt": "Hi", "max_tokens": 1},
    EMBED: {"input": "Hi"},
    RERANK: {"query": "Hi", "documents": ["Hi"]},
    "/tokenize": {"content": "Hi"},
    "/detokenize": {"tokens": [1]},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("path", "fault", "param"),
    [
        (CHAT, {"messages": 7}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": [{"role": "pilot", "content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": 7}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        (CHAT, {"top_p": "high"}, "top_p"),
        (CHAT, {"top_p": 1.5}, "top_p"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"max_tokens": -2}, "max_tokens"),
        (CHAT, {"max_tokens": 10**30}, "max_tokens"),
        (CHAT, {"seed": 10**30}, "seed"),
        (CHAT, {"stream": "yes"}, "stream"),
        (CHAT, {"stop": [1]}, "stop[0]"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"999999": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"cat": 1}}, "logit_bias.cat"),
        (CHAT, {"logit_bias": {"5": 101}}, "logit_bias.5"),
        (CHAT, {"samplers": ["top_q"]}, "samplers[0]"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"adaptive_target": 0.5}, "adaptive_target"),
        (CHAT, {"n_indent": 4}, "n_indent"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"bad_words": ["Hi"]}, "bad_words"),
        (COMPLETE, {"truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
        (CHAT, {"model": "embed"}, "model"),
        (COMPLETE, {"prompt": []}, "prompt"),
        (COMPLETE, {"prompt": [49_152]}, "prompt"),
        (COMPLETE, {"prompt": [-1]}, "prompt[0]"),
        (COMPLETE, {"prompt": ["a"] * 100, "n": 100}, "n"),
        (COMPLETE, {"best_of": 3}, "best_of"),
        (EMBED, {"input": ""}, "input"),
        (EMBED, {"input": []}, "input"),
        (EMBED, {"input": [[]]}, "input[0]"),
        (EMBED, {"input": [100_257]}, "input"),
        (EMBED, {"dimensions": 385}, "dimensions"),
        (EMBED, {"encoding_format": "hex"}, "encoding_format"),
        (EMBED, {"model": "chat"}, "model"),
        (RERANK, {"documents": [7]}, "documents[0]"),
        (RERANK, {"documents": [{"title": "a"}]}, "documents[0].text"),
        (RERANK, {"top_n": 0}, "top_n"),
        (RERANK, {"model": "embed"}, "model"),
        ("/tokenize", {"content": 7}, "content"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_clients_mistake_is_a_400_that_names_the_field(starters, path, fault, param):
    error = starters.refusal(path, **SOUND[path] | fault)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)


@pytest.mark.parametrize("path", SOUND)
@pytest.mark.parametrize(
    "body",
    [b'{"a": [', b"", b"[]", b"null", b'{"a": NaN}', b'"\xff"', b"[" * 10**5],
    ids=lambda body: repr(body[:16]),
)
def test_a_body_that_is_no_json_object_is_a_400(starters, path, body):
    response = starters.http.post(path, content=body)
    assert response.status_code == 400
    assert "body" in response.json()["error"]["message"]


@pytest.mark.parametrize("path", SOUND)
def test_an_unknown_model_is_a_404_that_lists_the_real_ones(starters, path):
    error = starters.refusal(path, 404, **SOUND[path], model="gpt-4o")
    assert error["code"] == "model_not_found"
    assert "chat, embed, rerank" in error["message"]


def test_the_sdk_raises_its_own_errors(starters):
    with pytest.raises(openai.NotFoundError):
        starters.openai.models.retrieve("org/absent")
    with pytest.raises(openai.BadRequestError, match="Use embed"):
        starters.openai.embeddings.create(model="chat", input="Hi")


def test_a_wrong_route_or_method_has_the_error_shape(starters):
    assert "/v1/chat" in starters.refusal("/v1/chat", 404)["message"]
    assert "POST /health" in starters.refusal("/health", 405)["message"]


def test_json_is_read_as_curl_and_windows_send_it(starters):
    form = {"content-type": "application/x-www-form-urlencoded"}
    response = starters.http.post(
        EMBED, content=b'\xef\xbb\xbf{"input": "a\\u0000"}\r\n', headers=form
    )
    assert response.status_code == 200


def test_a_body_over_the_limit_is_a_413(starters):
    response = starters.http.post(EMBED, content=(b" " * 2**20 for _ in range(65)))
    assert (response.status_code, "64 MiB" in response.text) == (413, True)


def test_a_foreign_web_page_cannot_drive_the_server(starters):
    def status(origin):
        return starters.http.post(EMBED, json=SOUND[EMBED], headers={"origin": origin}).status_code

    assert status("https://pages.example") == status("null") == 403
    assert status(str(starters.http.base_url).rstrip("/")) == 200


def test_a_page_that_points_its_own_name_here_is_refused(starters):
    def status(host):
        return starters.http.get("/v1/models", headers={"host": host}).status_code

    assert status("rebound.example:8080") == status("localhost.example") == 403
    assert status("localhost:8080") == status("[::1]:8080") == status("127.0.0.1") == 200
