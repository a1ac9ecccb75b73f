"""What vllm-router 0.1.17 and sglang-router 0.3.2 send, and what they need in return.

`python -m bench.router` runs the routers themselves.
"""

import pytest

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a tree."}]
SEARCH = {"name": "search", "parameters": {"type": "object"}}
ADDED = {
    "stream": False,
    "no_stop_trim": False,
    "ignore_eos": False,
    "skip_special_tokens": True,
    "return_hidden_states": False,
}
"""The defaults that both routers write into a request as they pass it on."""
CHAT = ADDED | {
    "messages": MESSAGES,
    "max_tokens": 1,
    "logprobs": False,
    "continue_final_message": False,
    "separate_reasoning": True,
    "stream_reasoning": True,
    "include_reasoning": True,
}
RESPONSE = {
    "input": MESSAGES,
    "max_output_tokens": 16,
    "stream": None,
    "priority": 0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}


@pytest.mark.parametrize(
    ("path", "body", "counted"),
    [
        ("/v1/chat/completions", CHAT, "prompt_tokens"),
        (
            "/v1/chat/completions",
            CHAT | {"tools": [{"type": "function", "function": SEARCH}]},
            "prompt_tokens",
        ),
        ("/v1/responses", RESPONSE, "input_tokens"),
        ("/v1/responses", RESPONSE | {"tools": [{"type": "function", **SEARCH}]}, "input_tokens"),
    ],
)
def test_a_conversation_renders_to_the_prompt_that_is_run(starters, path, body, counted):
    tokens = starters.post(f"{path}/render", model="chat", **body)["token_ids"]
    assert starters.post(path, model="chat", **body)["usage"][counted] == len(tokens)
    again = starters.post("/v1/completions", prompt=[*tokens, tokens[-1]], max_tokens=1)
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(tokens)


def test_a_later_turn_renders_to_a_continuation_of_the_earlier(starters):
    more = [{"role": "assistant", "content": "Oak."}, {"role": "user", "content": "Another."}]
    earlier, later = (
        starters.post("/v1/chat/completions/render", messages=messages, stream=True)["token_ids"]
        for messages in (MESSAGES, MESSAGES + more)
    )
    assert later[: len(earlier)] == earlier
    assert len(later) > len(earlier)


@pytest.mark.parametrize(
    ("prompt", "count"), [("Once upon", 1), (["Once", "<|im_start|>a time"], 2), ([[5], [6, 7]], 2)]
)
def test_each_prompt_of_a_completion_is_rendered(starters, prompt, count):
    body = ADDED | {"prompt": prompt, "max_tokens": 1, "echo": False}
    rendered = starters.post("/v1/completions/render", **body)
    assert len(rendered) == count
    usage = starters.post("/v1/completions", **body)["usage"]
    assert usage["prompt_tokens"] == sum(len(each["token_ids"]) for each in rendered)


def test_what_cannot_be_rendered_is_refused(starters):
    assert starters.refusal("/v1/completions/render", prompt="a", suffix="b")["param"] == "suffix"
    error = starters.refusal("/v1/chat/completions/render", 404, model="other", messages=MESSAGES)
    assert error["code"] == "model_not_found"


def test_the_server_names_its_first_model(starters):
    assert starters.http.get("/server_info").json() == {"served_model_name": "chat"}
