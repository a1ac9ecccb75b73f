"""What each key has used, its rate limits, and where a request's time went."""

import json
import re
import shutil
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import gguf
import openai
import pytest

from tests.support import wait_for
from tests.teams import ADMIN, ASKS, HI, command, ending, send, serve_team
from tests.tiny_models import write_model
from tests.tiny_server import ENDLESS, bearer

CHAT = "/v1/chat/completions"
SAMPLE = Path(__file__).parents[2] / "samples" / "usage-1"
KEYS = {
    "ann": {"key": "secret-of-ann"},
    "bob": {"key": "secret-of-bob"},
    "few": {"key": "secret-of-few", "requests_per_minute": 2},
    "terse": {"key": "secret-of-terse", "tokens_per_minute": 10},
}
ANN, BOB, FEW, TERSE = (each["key"] for each in KEYS.values())
PHASES = ("load_ms", "queue_ms", "prompt_ms")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    def pooled(writer):
        writer.add_pooling_type(gguf.PoolingType.LAST)

    chat = write_model(tmp_path_factory.mktemp("chat"), "llama")
    embed = write_model(tmp_path_factory.mktemp("embed"), "llama", extend=pooled)
    models = {"chat": {"source": chat, "parallel": 1}, "embed": {"source": embed}}
    models = {name: table | {"n_threads": 1} for name, table in models.items()}
    return {"admin_key": ADMIN, "keys": KEYS, "models": models}


@pytest.fixture(scope="module")
def server(tmp_path_factory, settings):
    with serve_team(tmp_path_factory.mktemp("usage"), settings) as server:
        yield server


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


def counts(prompt, cached, completion):
    return Counter(
        requests=1, prompt_tokens=prompt, cached_tokens=cached, completion_tokens=completion
    )


def counts_in(reply):
    if "eval_count" in reply:
        fields = "prompt_eval_count", "prompt_eval_cached_count", "eval_count"
        return counts(*map(reply.get, fields))
    if "tokens_evaluated" in reply:
        return counts(*map(reply.get, ("tokens_evaluated", "tokens_cached", "tokens_predicted")))
    usage = reply["usage"]
    if (cached := usage.get("cache_read_input_tokens")) is not None:
        return counts(usage["input_tokens"] + cached, cached, usage["output_tokens"])
    given, made = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
    cached = usage[f"{given}_tokens_details"]["cached_tokens"]
    return counts(usage[f"{given}_tokens"], cached, usage[f"{made}_tokens"])


def used(server, key, model="chat"):
    rows = server.http.get("/usage", params={"key": key, "model": model, "by": "key"}).json()
    return Counter({k: v for row in rows["data"] for k, v in row.items() if k != "key"})


def log_line(server, response):
    line = wait_for(lambda: re.search(rf"id={response.headers['x-request-id']} .*", server.log))
    return dict(field.split("=") for field in line[0].split())


def test_totals_equal_the_sum_of_the_replies_usage(server):
    def ask(case):
        return counts_in(ending(send(server, case[0], ANN, stream=case[1])))

    with ThreadPoolExecutor(6) as threads:
        total = sum(threads.map(ask, [*product(ASKS, (False, True))] * 3), Counter())
    assert (used(server, "ann"), total["cached_tokens"] > 0) == (total, True)

    body = {"input": ["ab", "cde"]}
    usage = server.http.post("/v1/embeddings", json=body, headers=bearer(ANN)).json()["usage"]
    assert used(server, "ann", "embed") == counts(usage["prompt_tokens"], 0, 0)

    series = f'completion_tokens_total{{key="ann",model="chat"}} {total["completion_tokens"]}.0'
    scrapes = [server.http.get("/metrics", headers=bearer(key)).text for key in (ADMIN, ANN, BOB)]
    assert [series in text for text in scrapes] == [True, True, False]
    assert "secret-of" not in scrapes[0]
    assert server.http.get("/usage", headers=bearer(ANN)).status_code == 403


@pytest.mark.parametrize("stream", [False, True])
def test_cancelled_work_is_counted_although_nobody_read_it(server, stream):
    def generated():
        return sum(each["tokens_generated"] for each in server.slots()["requests"])

    before = used(server, "bob")
    with server.flood("/v1/completions", ENDLESS | {"stream": stream}, 1, bearer(BOB), 30):
        wait_for(lambda: generated() > 50)
        seen = generated()
    grown = wait_for(lambda: used(server, "bob") - before)
    assert (grown["requests"], grown["prompt_tokens"] > 0) == (1, True)
    assert grown["completion_tokens"] >= seen
    wait_for(lambda: not generated())


def test_requests_a_minute_are_limited_in_every_dialect(server):
    assert send(server, CHAT, FEW, model="absent").status_code == 404
    replies = [send(server, "/completion", FEW), send(server, "/v1/messages", FEW, stream=True)]
    assert [each.headers["x-ratelimit-remaining-requests"] for each in replies] == ["1", "0"]
    for path, stream in product(ASKS, (False, True)):
        refusal = send(server, path, FEW, stream=stream)
        assert (refusal.status_code, "2 requests a minute" in refusal.text) == (429, True)
    assert refusal.headers["x-ratelimit-limit-requests"] == "2"
    assert re.fullmatch(r"[\d.]+s", refusal.headers["x-ratelimit-reset-requests"])
    assert 1 < int(refusal.headers["retry-after"]) <= 30
    assert server.http.get("/v1/models", headers=bearer(FEW)).status_code == 200
    assert used(server, "few")["requests"] == 2
    assert "x-ratelimit-limit-requests" not in send(server, CHAT).headers


def test_a_burst_cannot_pass_the_limit_on_tokens(server):
    def ask(_):
        return send(server, CHAT, TERSE, messages=[{"role": "user", "content": "word " * 20}])

    with ThreadPoolExecutor(8) as threads:
        served, *refused = sorted(threads.map(ask, range(8)), key=lambda each: each.status_code)
    assert [each.status_code for each in refused] == [429] * 7
    assert used(server, "terse") == counts_in(ending(served))
    assert served.headers["x-ratelimit-remaining-tokens"] == "0"
    assert re.fullmatch(r"\d+m[\d.]+s", served.headers["x-ratelimit-reset-tokens"])
    with pytest.raises(openai.RateLimitError, match="10 tokens a minute"):
        server.openai.with_options(api_key=TERSE).chat.completions.create(model="", messages=HI)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages", "/completion"])
def test_the_phases_add_up_and_the_log_has_them(server, path, stream):
    response = send(server, path, stream=stream)
    timings, line = ending(response)["timings"], log_line(server, response)
    total = sum(timings[name] for name in (*PHASES, "predicted_ms"))
    assert total == pytest.approx(timings["total_time_ms"])
    assert timings["time_to_first_token_ms"] <= timings["total_time_ms"] <= float(line["ms"])
    logged = [int(line[name]) for name in (*PHASES, "generation_ms", "first_token_ms")]
    assert logged == [
        round(timings[n]) for n in (*PHASES, "predicted_ms", "time_to_first_token_ms")
    ]


def test_the_first_token_is_timed_from_before_its_model_loaded(server):
    def observed():
        pattern = r'time_to_first_token_seconds_sum{model="chat"} (.*)'
        return float(re.search(pattern, server.http.get("/metrics").text)[1])

    ending(send(server, CHAT))
    server.post("/models/unload", model="chat")
    before, timings = observed(), ending(send(server, CHAT, model="chat"))["timings"]
    first_token = timings["time_to_first_token_ms"]
    assert first_token > timings["load_ms"] > timings["prompt_ms"]
    assert server.slots()["totals"]["first_token_seconds"] == pytest.approx(first_token / 1e3)
    assert observed() - before == pytest.approx(first_token / 1e3)


def test_waiting_behind_another_request_is_queueing(server):
    def generating_ms():
        return max(each["generation_ms"] for each in server.slots()["requests"])

    with ThreadPoolExecutor() as threads:
        with server.flood("/v1/completions", ENDLESS, 1, bearer(ADMIN), 30):
            wait_for(lambda: server.slots()["active_slots"])
            waiting = threads.submit(send, server, CHAT)
            wait_for(lambda: server.slots()["queued_requests"])
            later = generating_ms() + 200
            wait_for(lambda: generating_ms() > later)
        timings = ending(waiting.result())["timings"]
    assert timings["time_to_first_token_ms"] > timings["queue_ms"] > 200


def test_usage_survives_a_restart_holds_no_text_and_adds_to_the_sample(
    tmp_path, settings, closed_port
):
    def report(*arguments, port=closed_port):
        done = command(tmp_path, "usage", *arguments, port=port)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    (tmp_path / "home").mkdir()
    file = Path(shutil.copy(SAMPLE / "usage.sqlite3", tmp_path / "home"))
    earlier = json.loads((SAMPLE / "report.json").read_text())
    with serve_team(tmp_path, settings | {"models": {"new": settings["models"]["chat"]}}) as server:
        assert report("--json", port=server.http.base_url.port) == earlier
        spent = counts_in(ending(send(server, "/v1/completions", ANN, prompt="private words")))
    assert report("--json", "--model", "new", "--by", "key") == [{"key": "ann", **spent}]
    total = report("--until", "2026-01-31", "--by", "model").splitlines()[-1]
    assert total.split() == ["total", "3", "1,300", "200", "55"]
    assert not re.search(b"private|secret", file.read_bytes())
