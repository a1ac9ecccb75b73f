"""The table of limits in the docs, and odd values in every field."""

import copy
import json
import re
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from corral.api.core import parsing
from corral.api.middleware import bodies, connection, guard
from corral.chat.grammar import reply as grammar
from corral.chat.tools import schemas
from corral.config.access import AccessSettings
from corral.renderer import messages as orders
from corral.service import context, memory
from corral.service.generation_request import MOST_CHOICES, MOST_ECHOED, MOST_SCORES
from corral.text.limits import MOST_CHARACTERS
from corral.worker import intake
from corral.worker.prepare import media, tokenizer
from tests.support import wait_for
from tests.tiny_server import serve_tiny

CHAT, COMPLETE, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
USER = {"role": "user", "content": "Hi"}
DOCS = (Path(__file__).parents[3] / "docs" / "operations.md").read_text()
ROWS = re.findall(
    r"^\| (.+?) \| ([\d,]+)( [KM]iB)?.*\|$",
    DOCS.split("## Limits")[1].split("\n## ")[0],
    re.MULTILINE,
)
UNITS = {"": 1, " KiB": 2**10, " MiB": 2**20}
STATED = {name: int(number.replace(",", "")) * UNITS[unit] for name, number, unit in ROWS}


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth - 1), [])


def tools(count):
    return [{"type": "function", "function": {"name": f"f{number}"}} for number in range(count)]


REQUESTS = {
    "JSON nesting": lambda n: (COMPLETE, {"prompt": "a", "user": nested(n - 1)}),
    "Messages": lambda n: ("/apply-template", {"messages": [USER] * n}),
    "Tools": lambda n: ("/apply-template", {"messages": [USER], "tools": tools(n)}),
    "Prompts": lambda n: (COMPLETE, {"prompt": [[9]] * n}),
    "Embedding inputs": lambda n: (EMBED, {"input": ["a"] * n}),
    "Documents to rerank": lambda n: ("/v1/rerank", {"query": "a", "documents": ["b"] * n}),
    "`n`": lambda n: (COMPLETE, {"prompt": "a", "n": n}),
    "Stop strings": lambda n: (COMPLETE, {"prompt": "a", "stop": ["b"] * n}),
    "Characters in a stop string": lambda n: (COMPLETE, {"prompt": "a", "stop": "b" * n}),
    "Alternatives in logprobs": lambda n: (COMPLETE, {"prompt": "a", "logprobs": n}),
    "`choices`": lambda n: (COMPLETE, {"prompt": "a", "choices": ["b"] * n}),
}
CONSTANTS = {
    "Request body": bodies.MOST_BODY_BYTES,
    "Request headers": connection.MOST_HEADER_BYTES,
    "Header lines": connection.MOST_HEADERS,
    "Requests pipelined behind another": connection.MOST_PIPELINED,
    "Seconds to send the headers": connection.HEADER_SECONDS,
    "Seconds for which a client reads nothing of a reply": connection.STALLED_SECONDS,
    "Memory of the connections with no request open": connection.MOST_IDLE_BYTES,
    "Properties in a schema": schemas.MOST_PROPERTIES,
    "Seconds that a body may fall behind 4 KiB a second": bodies.BODY_SECONDS,
    "One key's further requests": guard.SPARE_REQUESTS,
    "Memory of one request": memory.MOST_REQUEST_BYTES,
    "Memory of one reply": memory.MOST_REPLY_BYTES,
    "Warnings in one reply": context.MOST_WARNINGS,
    "One key's requests for one model": AccessSettings().max_requests,
    "JSON values": parsing.MOST_VALUES,
    "JSON arrays and objects": parsing.MOST_CONTAINERS,
    "JSON fields": parsing.MOST_FIELDS,
    "Characters in one prompt or text": MOST_CHARACTERS,
    "Prompts times `n`": MOST_CHOICES,
    "Echoed characters or token ids, times `n`": MOST_ECHOED,
    "Log probabilities in one reply": MOST_SCORES,
    "Tool calls in one reply": grammar.MOST_CALLS,
    "Characters in a schema, grammar or regex": schemas.MOST_CHARACTERS,
    "Seconds to render a prompt": orders.MOST_SECONDS,
    "Memory to render a prompt": orders.MOST_BYTES,
    "Tokens with `with_pieces`": tokenizer.MOST_PIECES,
    "Tokens in one text, or in one request's prompts": tokenizer.MOST_TOKENS,
    "Seconds of CPU time to tokenize a request and read its media": intake.MOST_SECONDS,
    "Pixels in a picture": media.MOST_PIXELS,
    "Seconds of a sound": media.MOST_SECONDS,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = ("chat", "embed", "rerank")
    with serve_tiny(tmp_path_factory.mktemp("limits"), models=models) as server:
        yield server


def test_the_table_states_the_codes_limits():
    assert {name: STATED[name] for name in STATED.keys() - REQUESTS.keys()} == CONSTANTS
    for several, only in zip(memory.ONE_OF_SEVERAL, memory.ONLY_KEY, strict=True):
        assert f"| {several >> 20:,} MiB | {only >> 20:,} MiB |" in DOCS


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_at_a_stated_limit_is_served_and_one_past_it_refused(server, name):
    path, body = REQUESTS[name](STATED[name])
    with server.http.stream("POST", path, json=body | {"max_tokens": 0, "stream": True}) as reply:
        assert reply.status_code == 200
    path, body = REQUESTS[name](STATED[name] + 1)
    assert str(STATED[name]) in server.refusal(path, **body)["message"]


def test_too_many_echoed_alternatives_are_refused_and_not_computed(server):
    asked = {"prompt": [[9] * 100] * 3, "n": 128, "echo": True, "logprobs": 100}
    assert server.refusal(COMPLETE, **asked)["param"] == "logprobs"
    wait_for(lambda: not server.slots()["requests"])


def test_signs_inside_strings_are_no_json_values(server):
    code = '[{"a\\\\": ,}]' * parsing.MOST_CONTAINERS
    assert server.post(COMPLETE, prompt="a", max_tokens=0, user=code)


def test_a_schema_with_too_many_properties_is_refused_unless_its_tool_is_not_strict(server):
    schema = {"properties": {f"p{number}": {} for number in range(schemas.MOST_PROPERTIES + 1)}}
    assert "5,000 properties" in server.refusal(COMPLETE, prompt="a", json_schema=schema)["message"]
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    server.post(CHAT, messages=[USER], tools=[tool], max_tokens=1, ctx_shift=True)


SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer", "maximum": 9}},
    "required": ["a"],
}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SAMPLING = {"seed": 1, "top_k": 5, "temperature": 1, "repeat_penalty": 2, "stop": ["b"]}
SOUND = {
    CHAT: {
        "messages": [
            USER,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "a"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "chat_template_kwargs": {"a": 1},
        "model": "chat",
    },
    COMPLETE: SAMPLING
    | {
        "prompt": [9],
        "logit_bias": [[9, 1]],
        "json_schema": SCHEMA,
        "cache_salt": "a",
        "lora": [],
        "dry_multiplier": 1,
        "dry_sequence_breakers": ["a"],
        "prediction": {"type": "content", "content": "a"},
    },
    "/completion": {
        "prompt": ["a", 9],
        "n_probs": 1,
        "n_indent": 1,
        "t_max_predict_ms": 9,
        "grammar": 'root ::= "a"',
    },
    "/v1/messages": {"model": "chat", "messages": [USER], "system": "a", "stop_sequences": ["b"]},
    "/v1/responses": {
        "input": [USER | {"id": "a"}],
        "metadata": {"a": "b"},
        "max_output_tokens": 16,
    },
    "/api/generate": {
        "model": "chat",
        "stream": False,
        "prompt": "a",
        "options": SAMPLING | {"num_predict": 1},
    },
    EMBED: {"input": ["a"], "dimensions": 2},
    "/v1/rerank": {"query": "a", "documents": ["b"], "top_n": 1, "max_tokens_per_doc": 5},
    "/detokenize": {"tokens": [9]},
}
ODD = [
    "NaN",
    '"\\ud800"',
    '"\\u0000"',
    '"\\ufdd0m0\\ufdd0."',
    '""',
    "-1",
    "2147483648",
    "9" * 30,
    "1e308",
    "[]",
    "{}",
]


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[step], (*path, step))


@pytest.mark.parametrize("path", SOUND)
def test_an_odd_value_in_any_field_is_no_5xx(server, path):
    short = {} if path == "/v1/responses" else {"max_tokens": 1}
    server.post(path, **SOUND[path], **short)
    for *inside, last in filter(None, places(SOUND[path])):
        body = copy.deepcopy(SOUND[path]) | short
        reduce(getitem, inside, body)[last] = "ODD"
        for odd in ODD:
            response = server.http.post(path, content=json.dumps(body).replace('"ODD"', odd))
            assert response.status_code < 500, (inside, last, odd, server.log[-2000:])
    assert "Traceback" not in server.log
