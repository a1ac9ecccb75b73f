"""Several keys on one server: what each may do, and that none is at another's mercy."""

import json
import re
import time
from contextlib import ExitStack

import anthropic
import ollama
import openai
import pytest

from corral.api.core.replies import KEEP_ALIVE_SECONDS
from corral.config.settings import load_settings
from corral.errors import ConfigError
from tests.support import wait_for
from tests.tiny_server import ENDLESS, bearer, serve_tiny

ANN, BOB, ADMIN = "secret-of-ann", "secret-of-bob", "secret-of-admin"
COMPLETE, HI = "/v1/completions", [{"role": "user", "content": "Hi"}]
MOST_REQUESTS = 300
OPEN = re.compile(r"(GET|HEAD) /(health|console|console/.*)?")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    keys = ("--api-key", ANN, "--api-key", BOB, "--admin-key", ADMIN, "--log-format", "json")
    keys += ("--cors-origin", "chrome-extension://*")
    top = f'max_requests = {MOST_REQUESTS}\nlog_level = "debug"'
    with serve_tiny(
        tmp_path_factory.mktemp("keys"), *keys, top=top, parallel=2, pinned=False
    ) as server:
        server.http.headers.update(bearer(ADMIN))
        yield server


@pytest.fixture(autouse=True)
def _idle(server):
    wait_for(lambda: load(server) == 0)


def load(server):
    slots = server.slots()
    return slots["active_slots"] + slots["queued_requests"]


def flood(server, key, count, **body):
    return server.flood(COMPLETE, body, count, bearer(key), timeout=30)


def test_a_key_guards_every_route_but_health_and_the_consoles_files(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(method.upper(), path) for path in paths for method in paths[path]]
    routes += [("GET", "/docs"), ("GET", "/consoles"), ("POST", "/"), ("POST", "/console/app.js")]
    unguarded = [("GET", "/health"), ("GET", "/"), ("HEAD", "/"), ("GET", "/console/app.js")]
    unguarded += [("GET", "/console")]
    assert ("GET", "/metrics") in routes
    for method, path in routes + unguarded:
        status = server.http.request(method, path, headers=bearer(ANN[:-1])).status_code
        assert (status != 401) == bool(OPEN.fullmatch(f"{method} {path}")), path


@pytest.mark.parametrize(
    "path", ["/models/load", "/models/unload", "/slots/0%0A", "/lora-adapters", "/slots/0"]
)
def test_what_affects_others_is_for_the_admin(server, path):
    assert server.http.post(path, json=7, headers=bearer(ANN)).status_code == 403
    assert server.http.post(path, json=7).status_code in (400, 404)


def test_pages_that_match_a_pattern_are_served(server):
    page = {"origin": "chrome-extension://abc"}
    preflight = server.http.options(
        COMPLETE, headers=page | {"access-control-request-method": "POST"}
    )
    for response in (preflight, server.http.get("/v1/models", headers=page)):
        assert response.status_code == 200
        assert response.headers["access-control-allow-origin"] == page["origin"]
    assert server.http.get("/v1/models", headers={"origin": "https://a.example"}).status_code == 403


def test_only_the_admins_keep_alive_unloads_a_model(server):
    def loaded_after(key):
        server.http.post("/api/chat", json={"model": "chat", "keep_alive": 0}, headers=bearer(key))
        return len(server.http.get("/api/ps").json()["models"])

    assert [loaded_after(key) for key in (ANN, ADMIN, BOB)] == [1, 0, 1]


def test_keys_share_no_cached_prefix(server):
    def cached(key):
        body = {"prompt": "a long and private prompt", "max_tokens": 1}
        return server.http.post(COMPLETE, json=body, headers=bearer(key)).json()["timings"][
            "cache_n"
        ]

    assert [cached(key) > 0 for key in (ANN, BOB, ANN, BOB)] == [False, False, True, True]


def test_keys_share_no_stored_response(server):
    body = {"input": "Hi", "max_output_tokens": 16}
    stored = server.http.post("/v1/responses", json=body, headers=bearer(ANN)).json()["id"]
    for key, status in ((ANN, 200), (BOB, 404), (ADMIN, 404)):
        assert server.http.get(f"/v1/responses/{stored}", headers=bearer(key)).status_code == status


def test_without_an_admin_each_key_has_its_own_slots_and_saved_states(tmp_path):
    def manage(key, action, **body):
        return server.http.post(f"/slots/0?action={action}", json=body, headers=bearer(key))

    with serve_tiny(tmp_path, "--api-key", ANN, "--api-key", BOB, "--cache-disk", "9MiB") as server:
        server.http.post(COMPLETE, json={"prompt": "a private prompt"}, headers=bearer(ANN))
        assert manage(BOB, "save", filename="mine").status_code == 400
        assert manage(BOB, "erase").json()["n_erased"] == 0
        saved = manage(ANN, "save", filename="mine").json()["n_saved"]
        for action in ("restore", "erase"):
            assert "no saved state" in manage(BOB, action, filename="mine").text
        server.http.post(COMPLETE, json={"prompt": "b"}, headers=bearer(BOB))
        assert manage(BOB, "save", filename="mine").json()["n_saved"] != saved
        assert manage(ANN, "restore", filename="mine").json()["n_restored"] == saved


def test_a_full_queue_is_a_429_in_each_dialect_and_only_for_that_key(server):
    url = str(server.http.base_url)
    with ExitStack() as stack:
        stack.enter_context(flood(server, ANN, MOST_REQUESTS, **ENDLESS))
        wait_for(lambda: load(server) == MOST_REQUESTS)
        assert server.http.get("/health", timeout=1).status_code == 200
        with pytest.raises(openai.RateLimitError, match="max_requests") as refused:
            server.openai.with_options(api_key=ANN).chat.completions.create(model="", messages=HI)
        assert refused.value.response.headers["retry-after"] == "1"
        with (
            anthropic.Anthropic(base_url=url, api_key=ANN, max_retries=0) as client,
            pytest.raises(anthropic.RateLimitError, match="rate_limit_error"),
        ):
            client.messages.create(model="chat", messages=HI, max_tokens=1)
        with (
            ollama.Client(url, headers=bearer(ANN)) as client,
            pytest.raises(ollama.ResponseError, match="429"),
        ):
            client.chat("chat", HI)

        # Bob waits for none of Ann's, since one of hers gives up its slot.
        with flood(server, BOB, 1, prompt="a", max_tokens=1) as (bob,):
            assert bob.getresponse().status == 200


def test_a_client_that_reads_nothing_holds_no_place(server):
    wordy = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "logprobs": 100, "stream": True}
    with flood(server, ANN, 5, **wordy):
        reply = server.http.post(COMPLETE, json={"prompt": "a"}, headers=bearer(ANN))
        assert reply.status_code == 200


def test_a_stream_that_waits_is_kept_alive(server):
    asked = {"model": "chat", "messages": HI, "max_tokens": 1, "stream": True}
    signs = {"/v1/chat/completions": ": keep-alive\n\n", "/v1/messages": "event: ping\n"}
    with ExitStack() as stack:
        # Each key has its half of the slots, so their later streams must wait.
        with flood(server, ANN, 1, **ENDLESS) as hers, flood(server, BOB, 1, **ENDLESS) as his:
            wait_for(lambda: load(server) == 2)
            streams = {
                path: stack.enter_context(
                    server.http.stream("POST", path, json=body, headers=bearer(key))
                )
                for key, path, body in (
                    (BOB, "/v1/chat/completions", asked),
                    (BOB, "/v1/messages", asked),
                    (BOB, "/api/chat", asked | {"options": {"num_predict": 1}}),
                )
            }
            time.sleep(KEEP_ALIVE_SECONDS + 0.5)
            for connection in hers + his:
                connection.close()
        texts = {path: stream.read().decode() for path, stream in streams.items()}
    assert all(sign in texts[path] for path, sign in signs.items())
    assert re.match(" +{", texts["/api/chat"])
    assert [json.loads(line) for line in texts["/api/chat"].splitlines()][-1]["done"]


def test_the_log_is_json_and_holds_no_key_or_prompt(server):
    server.http.get(f"/{ANN}?key={ANN}", headers=bearer(f"{BOB}-mistyped"))
    body = {"messages": [{"role": "user", "content": "secret-of-a-user"}], "max_tokens": 1}
    reply = server.http.post("/v1/chat/completions", json=body, headers=bearer(BOB))
    wait_for(lambda: reply.headers["x-request-id"] in server.log)
    entries = [json.loads(line) for line in server.log.splitlines()]
    (entry,) = [each for each in entries if each.get("id") == reply.headers["x-request-id"]]
    assert (entry["key"], entry["status"], entry["level"]) == ("2", 200, "info")
    assert any("llama" in each["message"] for each in entries), "the worker's lines are there"
    assert "secret-of" not in server.log


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "example.internal"])
def test_serving_beyond_loopback_takes_a_key_or_an_opt_out(host):
    def settings(**environment):
        return load_settings([], {"host": host}, None, environment)

    with pytest.raises(ConfigError, match="--allow-keyless"):
        settings(CORRAL_ADMIN_KEY=ADMIN).check_guarded()
    settings(CORRAL_ALLOW_KEYLESS="true").check_guarded()
    (keyed := settings(CORRAL_API_KEY=f"{ANN}, {BOB}")).check_guarded()
    assert keyed.api_key == [ANN, BOB]
