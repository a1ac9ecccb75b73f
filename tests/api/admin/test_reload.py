"""Changing the config file of a running server."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, product, takewhile

import pytest

from tests.support import wait_for
from tests.teams import ADMIN, ASKS, command, ending, reload, rewrite, send, serve_team, toml
from tests.tiny_models import write_model
from tests.tiny_server import ENDLESS, bearer, loaded, streaming

CHAT = "/v1/chat/completions"
ANN, BOB = "secret-of-ann", "secret-of-bob"


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Makes the settings that each test starts from, with some changed."""
    first, second = (write_model(tmp_path_factory.mktemp("model"), "llama") for _ in range(2))

    def but(chat=(), more=(), **top):
        models = {
            "chat": {"source": first, "n_threads": 1, "ctx_size": 256, **dict(chat)},
            "other": {"source": second, "n_threads": 1},
            **dict(more),
        }
        return {"admin_key": ADMIN, "api_key": [ANN], "drain_timeout": 60, "models": models} | top

    return but


@pytest.fixture(scope="module")
def running(tmp_path_factory, settings):
    with serve_team(tmp_path_factory.mktemp("reload"), settings()) as server:
        yield server


@pytest.fixture
def server(running, settings):
    reload(running, settings())
    wait_for(lambda: len(running.workers) == 2 and loaded(running) == {"chat", "other"})
    yield running
    assert "Traceback" not in running.log


def pids(server):
    return {worker.pid for worker in server.workers}


def context_size(server):
    return server.http.get("/props?model=chat").json()["default_generation_settings"]["n_ctx"]


def test_sighup_brings_keys_names_and_defaults_and_restarts_no_worker(server, settings):
    before, page = pids(server), {"origin": "https://notes.example"}
    changed = settings(
        chat={"max_tokens": 2, "ignore_eos": True, "aliases": ["gpt-4o"]},
        keys={"bob": {"key": BOB}},
        cors_origin=["notes.example"],
    )
    assert send(server, CHAT, BOB).status_code == 401
    rewrite(server, changed)
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "added: keys.bob; changed: cors_origin, models.chat" in server.log)
    reply = ending(send(server, CHAT, BOB, model="gpt-4o", max_tokens=None))
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("chat", 2)
    allowed = server.http.get("/v1/models", headers=page).headers["access-control-allow-origin"]
    assert (allowed, pids(server)) == (page["origin"], before)


def test_a_model_whose_loading_changed_restarts_alone_after_its_requests(server, settings):
    before = pids(server)
    with ThreadPoolExecutor() as threads, streaming(server, "chat") as lines:
        report = reload(server, settings(chat={"ctx_size": 128}))
        assert report == {"changed": ["models.chat"], "restarting": ["chat"]}
        waiting = threads.submit(context_size, server)
        ending(send(server, CHAT, model="other"))
        assert all("error" not in next(lines) for _ in range(200))
        assert (pids(server), waiting.done()) == (before, False)
    assert waiting.result() == 128
    assert (len(pids(server)), len(pids(server) & before)) == (2, 1)


def test_an_endless_reply_neither_ends_nor_shuts_others_out(server, settings):
    with streaming(server, "chat") as lines:
        reload(server, settings(chat={"ctx_size": 128}, drain_timeout=0.2))
        assert (context_size(server), len(pids(server))) == (128, 3)
        assert all("error" not in next(lines) for _ in range(200))
    wait_for(lambda: len(pids(server)) == 2)
    assert loaded(server) == {"chat", "other"}


def test_a_renamed_model_keeps_its_worker_and_a_removed_one_finishes_first(server, settings):
    before, changed = pids(server), settings()
    changed["models"] = {"renamed": changed["models"]["chat"]}
    with streaming(server, "other") as lines:
        report = reload(server, changed)
        assert report == {"added": ["models.renamed"], "removed": ["models.chat", "models.other"]}
        assert send(server, CHAT, model="other").status_code == 404
        assert all("error" not in next(lines) for _ in range(200))
    wait_for(lambda: len(pids(server)) == 1)
    assert (pids(server) < before, loaded(server)) == (True, {"renamed"})


def test_a_revoked_key_fails_at_once_and_so_does_its_stream(server, settings):
    body = ENDLESS | {"stream": True}
    with server.http.stream("POST", "/v1/completions", json=body, headers=bearer(ANN)) as stream:
        reload(server, settings(api_key=[BOB]))
        assert send(server, CHAT, ANN).status_code == 401
        *_, last = filter(None, stream.iter_lines())
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "invalid_api_key"


def test_what_a_plain_key_stored_stays_its_own_once_it_has_a_name(server, settings):
    stored = f"/v1/responses/{ending(send(server, '/v1/responses', ANN))['id']}"
    ending(send(server, CHAT, ANN))
    reload(server, settings(api_key=[BOB], keys={"ann": {"key": ANN}}))
    found = [server.http.get(stored, headers=bearer(key)).status_code for key in (ANN, BOB)]
    assert found == [200, 404]
    assert server.http.get("/usage?key=ann&by=key").json()["data"][0]["requests"] >= 2
    assert ending(send(server, CHAT, ANN))["timings"]["cache_n"] > 0


def test_a_key_that_takes_anothers_place_is_not_shown_its_usage(server, settings):
    def sees_usage(key):
        return 'key="1"' in server.http.get("/metrics", headers=bearer(key)).text

    ending(send(server, CHAT, ANN))
    assert sees_usage(ANN)
    reload(server, settings(api_key=["newcomer"]))
    assert (sees_usage("newcomer"), sees_usage(ADMIN)) == (False, True)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"chat": {"temperature": 9}}, "models.chat.temperature"),
        ({"chat": {"source": "absent.gguf"}}, "absent.gguf does not exist"),
        ({"chat": {"source": "corral.toml"}}, "chat: "),
        ({"chat": {"chat_template": "{% if %}"}}, "chat_template"),
        ({"chat": {"aliases": ["other"]}}, "other cannot be an alias of chat"),
        ({"keys": {"bob": {"key": BOB, "modles": []}}}, "Did you mean models?"),
        ({"api_key": []}, "No API key would be left"),
        (None, "not valid TOML"),
    ],
)
def test_a_bad_file_changes_nothing_and_says_why(server, settings, fault, reason):
    before, bad = pids(server), settings(**{"api_key": [BOB]} | (fault or {}))
    rewrite(server, toml(bad) + ("" if fault else "[models"))
    error = server.refusal("/reload")
    assert (error["code"], reason in error["message"]) == ("invalid_config", True), error
    assert [send(server, CHAT, key).status_code for key in (ANN, BOB)] == [200, 401]
    assert (pids(server), "secret-of" in server.log) == (before, False)


def test_a_model_that_fails_to_load_goes_back_to_its_earlier_settings(server, settings):
    report = reload(server, settings(chat={"devices": ["Absent0"], "ctx_size": 128}))
    assert "Absent0" in report["failed"]["chat"]
    assert context_size(server) == 256


def test_the_command_names_what_changed_and_what_needs_a_restart(server, settings):
    rewrite(server, settings(max_requests=99, hang_timeout=77))
    done = command(server.folder, "reload", port=server.http.base_url.port)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert lines == ["Changed: max_requests", "Unchanged until the server restarts: hang_timeout"]
    assert server.http.post("/reload", headers=bearer(ANN)).status_code == 403


def test_keep_responses_erases_what_has_expired_and_0_stores_nothing(server, settings):
    def on_disk(text):
        files = (server.folder / "home").glob("responses.sqlite3*")
        return any(text.encode() in path.read_bytes() for path in files)

    stored = ending(send(server, "/v1/responses", input="first words"))
    assert (stored["store"], on_disk("first words")) == (True, True)
    reload(server, settings(keep_responses="1s"))
    wait_for(lambda: not on_disk("first words"))
    assert server.http.get(f"/v1/responses/{stored['id']}").status_code == 404

    reload(server, settings(keep_responses=0))
    for stream in (False, True):
        reply = ending(send(server, "/v1/responses", input="later words", stream=stream))
        assert (reply["store"], on_disk("later words")) == (False, False)


def test_constant_reloads_under_mixed_traffic_fail_no_request(server, settings):
    over = threading.Event()

    def traffic(path, stream):
        models = takewhile(lambda _: not over.is_set(), cycle(["chat", "other", None]))
        return [ending(send(server, path, ANN, stream=stream, model=model)) for model in models]

    with ThreadPoolExecutor(2 * len(ASKS)) as threads:
        clients = [threads.submit(traffic, *each) for each in product(ASKS, (False, True))]
        try:
            for turn in range(24):
                changed = settings(
                    chat={"ctx_size": 256 + 32 * (turn // 6), "temperature": turn % 2},
                    more={f"preset{turn}": {"extends": "chat", "system": "Be brief."}},
                    keys={"ann": {"key": ANN}} if turn % 2 else {"bob": {"key": BOB}},
                )
                assert "failed" not in reload(server, changed)
                server.process.send_signal(signal.SIGHUP)
                over.wait(0.15)
        finally:
            over.set()
    assert all(client.result() for client in clients)
    assert context_size(server) == 352
    wait_for(lambda: len(pids(server)) == 2)


def test_an_open_stream_of_changes_stops_telling_of_a_model_that_its_key_has_lost(server, settings):
    reload(server, settings(keys={"bob": {"key": BOB}}))
    with server.http.stream("GET", "/models/sse", headers=bearer(BOB)) as response:
        lines = filter(lambda line: line.startswith("data:"), response.iter_lines())
        told = (json.loads(line.removeprefix("data:"))["model"] for line in lines)
        assert {next(told), next(told)} == {"chat", "other"}
        reload(server, settings(keys={"bob": {"key": BOB, "models": ["chat"]}}))
        for route, model in product(("unload", "load"), ("other", "chat")):
            server.http.post(
                f"/models/{route}", json={"model": model}, headers=bearer(ADMIN)
            ).raise_for_status()
        assert next(told) == "chat"
