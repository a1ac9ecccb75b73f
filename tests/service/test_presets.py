"""Further names for a model, with defaults of their own, on one worker."""

import pytest

from corral.config.settings import load_settings
from corral.errors import ConfigError
from tests.teams import ASKS, HI, ending, send, serve_team, toml
from tests.tiny_models import write_model
from tests.tiny_server import bearer, loaded

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}"
    "<{{ enable_thinking }} {{ reasoning_effort }} {{ tone }} {{ year }}>"
)
PIRATE = {
    "extends": "chat",
    "aliases": ["claude-haiku-*"],
    "system": "Arr.",
    "enable_thinking": True,
    "reasoning_effort": "high",
    "max_tokens": 5,
    "chat_template_kwargs": {"tone": "gruff", "year": 1700},
}
UNLIMITED = {
    "/v1/chat/completions": {"max_tokens": None},
    "/v1/completions": {"max_tokens": None, "prompt": "a", "n": 1},
    "/v1/responses": {"max_output_tokens": None},
    "/api/chat": {"options": {"num_ctx": 200}, "shift": False},
    "/completion": {"n_predict": None},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("presets")
    loading = {"source": write_model(folder, "llama", template=TEMPLATE), "n_threads": 1}
    models = {
        "chat": loading | {"aliases": ["gpt-4o", "claude-*"], "ignore_eos": True},
        "pirate": PIRATE,
        "quiet": loading | {"chat_template_kwargs": {"enable_thinking": False}},
        "curt": {"extends": "pirate", "stop": ["a", " "], "logit_bias": [["a", 100]]},
    }
    keys = {"ops": {"key": "secret-of-ops"}, "app": {"key": "app", "models": ["gpt-4o"]}}
    with serve_team(folder, {"models": models, "keys": keys, "max_loaded": 1}) as server:
        yield server


def prompt(server, model, messages=HI, **more):
    return server.post("/apply-template", model=model, messages=messages, **more)["prompt"]


def test_tables_that_load_alike_share_a_worker_and_its_cache(server):
    def cached(model):
        reply = send(server, "/v1/completions", model=model, prompt="a shared prompt", n=1)
        return ending(reply)["timings"]["cache_n"] > 0

    assert [cached("chat"), cached("quiet")] == [False, True]
    assert (len(server.workers), loaded(server)) == (1, {"chat", "pirate", "quiet", "curt"})
    assert [each["model"] for each in server.http.get("/status").json()["models"]] == ["chat"]


@pytest.mark.parametrize("path", ASKS)
def test_an_alias_is_answered_in_every_dialect(server, path):
    for stream in (False, True):
        assert ending(send(server, path, model="claude-opus-9", stream=stream))


def test_the_longest_pattern_wins_and_only_plain_aliases_are_listed(server):
    names = "gpt-4o", "gpt-4o:latest", "claude-opus-9", "claude-haiku-9"
    found = [server.http.get(f"/v1/models/{name}").json()["id"] for name in names]
    assert found == ["chat", "chat", "chat", "pirate"]
    assert server.http.get("/v1/models/gpt-4").status_code == 404
    listed = server.http.get("/v1/models", headers=bearer("app")).json()["data"]
    assert [card["id"] for card in listed] == ["chat", "gpt-4o"]


@pytest.mark.parametrize(
    ("model", "asked", "expected"),
    [
        ("chat", {}, "[user: Hi]<   >"),
        ("pirate", {}, "[system: Arr.][user: Hi]<True high gruff 1700>"),
        ("pirate", {"messages": [{"role": "system", "content": "No."}, *HI]}, "[system: No.][user"),
        ("pirate", {"verbosity": "low"}, "[system: Arr.\n\nKeep your answers brief.]"),
        ("pirate", {"chat_template_kwargs": {"tone": "mild"}}, "<True high mild 1700>"),
        ("pirate", {"reasoning_effort": "low"}, "<True low "),
        ("pirate", {"reasoning_effort": "none"}, "<False "),
        ("pirate", {"enable_thinking": True}, "<True high "),
        ("pirate", {"think": False}, "<False  gruff"),
        ("quiet", {}, "<False "),
        ("quiet", {"enable_thinking": True}, "<True "),
        ("quiet", {"reasoning_effort": "low"}, "<True low "),
    ],
)
def test_a_request_overrides_only_the_defaults_that_it_speaks_of(server, model, asked, expected):
    assert expected in prompt(server, model, **asked)


def test_every_dialect_gets_the_same_prompt(server):
    tokens = len(
        server.post("/tokenize", content=prompt(server, "pirate"), add_special=True)["tokens"]
    )
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages"):
        timings = ending(send(server, path, model="pirate"))["timings"]
        assert timings["cache_n"] + timings["prompt_n"] == tokens
    assert ending(send(server, "/api/chat", model="pirate"))["prompt_eval_count"] == tokens
    counted = server.post("/v1/messages/count_tokens", model="pirate", messages=HI)
    assert counted["input_tokens"] == tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", UNLIMITED)
def test_max_tokens_and_stop_are_defaults(server, path, stream):
    def generated(model, **more):
        reply = ending(send(server, path, model=model, stream=stream, **more))
        return reply.get("eval_count") or reply["timings"]["predicted_n"]

    assert generated("pirate", **UNLIMITED[path]) == 5
    assert generated("curt", **UNLIMITED[path]) == 1
    assert generated("pirate") != 5


def test_llama_servers_routes_show_the_defaults_that_are_in_force(server):
    def shown(settings):
        return settings["n_predict"], settings["stop"]

    def props(model):
        reply = server.http.get("/props", params={"model": model}).json()
        return shown(reply["default_generation_settings"]["params"])

    def used(**more):
        reply = server.post("/completion", model="curt", prompt="a", **more)
        return shown(reply["generation_settings"])

    assert (props("chat"), props("curt"), used()) == ((-1, []), *[(5, ["a", " "])] * 2)
    assert used(n_predict=2, stop="b") == (2, ["b"])


def test_no_limit_can_be_asked_for(server):
    reply = ending(send(server, "/v1/chat/completions", model="pirate", max_tokens=-1))
    assert reply["usage"]["completion_tokens"] > 5


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"models": {"a": {"extends": "b"}}}, "models.a.extends: it names b, but there is no"),
        ({"models": {"a": {"extends": "b"}, "b": {"extends": "a"}}}, "makes a circle"),
        ({"models": {"chat": {"aliases": ["x"]}, "embed": {"aliases": ["x"]}}}, "it names chat"),
        ({"models": {"chat": {"reasoning_effort": "much"}}}, "models.chat.reasoning_effort"),
        ({"keys": {"a": {"key": "k"}, "b": {"key": "k"}}}, "a and b have the same key"),
        ({"keys": {"1": {"key": "k"}}}, "cannot name a key"),
        ({"keys": {"a": {"key": " "}}}, "keys.a.key"),
        ({"keys": {"a": "k"}}, "write each named key as a table"),
    ],
)
def test_mistakes_are_named(tmp_path, settings, problem):
    (path := tmp_path / "corral.toml").write_text(toml(settings))
    with pytest.raises(ConfigError, match=problem):
        load_settings([], {}, path, {})
