import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import wait_for
from tests.tiny_server import ENDLESS, serve_tiny

COMPLETE = "/v1/completions"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    with serve_tiny(folder, models=["m"], parallel=2, kv_size=512) as server:
        yield server


def scrape(server):
    """A function that sums the samples with a name and labels."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert all(sample.name.startswith("corral_") for sample in samples)
    return lambda name, **labels: sum(
        s.value
        for s in samples
        if s.name == f"corral_{name}" and labels.items() <= s.labels.items()
    )


def line_of(server, request_id):
    (line,) = wait_for(lambda: re.findall(rf"^id={request_id} .*", server.log, re.MULTILINE))
    return dict(field.split("=") for field in line.split())


def test_the_counts_are_those_that_clients_were_told(server):
    before = scrape(server)
    body = {"prompt": "abc " * 20, "max_tokens": 60, "ignore_eos": True, "temperature": 0}
    replies = [server.post(COMPLETE, **body) for _ in range(2)]
    server.refusal(COMPLETE, prompt=7)
    after = scrape(server)

    def grown(name, **labels):
        return after(name, **labels) - before(name, **labels)

    told = {
        "prompt_tokens_total": sum(reply["usage"]["prompt_tokens"] for reply in replies),
        "generated_tokens_total": 120,
        "cached_tokens_total": sum(reply["timings"]["cache_n"] for reply in replies),
        "drafted_tokens_total": sum(reply["timings"]["draft_n"] for reply in replies),
        "accepted_tokens_total": sum(reply["timings"]["draft_n_accepted"] for reply in replies),
    }
    assert {name: grown(name, model="m") for name in told} == told
    assert told["cached_tokens_total"] > 0
    for name in ("time_to_first_token", "inter_token", "queue", "request_duration"):
        assert grown(f"{name}_seconds_count", model="m") == 2
        assert grown(f"{name}_seconds_sum", model="m") > 0
    assert [grown("requests_total", route=COMPLETE, status=s) for s in ("200", "400")] == [2, 1]


def test_the_load_of_the_moment_is_shown(server):
    with server.hanging(COMPLETE, **ENDLESS, n=5):
        wait_for(lambda: scrape(server)("preemptions_total", model="m"))
        now = scrape(server)
        assert now("running_sequences") + now("queued_sequences") == 5
        assert 0 < now("kv_live_tokens") <= now("kv_size_tokens") == 512
    wait_for(lambda: scrape(server)("requests_total", model="m", status="499") == 1)
    wait_for(lambda: scrape(server)("kv_live_tokens") == 0)


def test_a_request_has_one_line_under_its_id(server):
    reply = server.openai.chat.completions.create(
        model="m", messages=[{"role": "user", "content": "a"}], max_completion_tokens=1
    )
    line = line_of(server, reply._request_id)
    expected = {
        "route": "/v1/chat/completions",
        "status": "200",
        "model": "m",
        "generated_tokens": "1",
    }
    assert expected.items() <= line.items()
    server.http.get("/api/tags", headers={"x-request-id": "from-a-router"})
    assert line_of(server, "from-a-router")["route"] == "/api/tags"


def test_no_words_of_a_client_reach_the_log_or_the_metrics(server):
    message = {"role": "user", "content": "private"}
    server.post("/v1/chat/completions", messages=[message], max_tokens=1)
    server.refusal(COMPLETE, prompt="private", regex="(private")
    server.refusal(COMPLETE, 404, prompt="a", model="private")
    server.http.get("/private%0Aid=forged?key=private", headers={"x-request-id": "private words"})
    last = server.http.get("/v1/models/private")
    assert line_of(server, last.headers["x-request-id"])["status"] == "404"
    assert "private" not in server.log + server.http.get("/metrics").text
