"""Whatever happens to a server, its disk or its model, each line is answered exactly once."""

import resource

import psutil
import pytest

from tests.api.openai.batches.jobs import (
    answered,
    ended,
    line,
    numbers,
    prompts,
    results,
    start,
    when,
)
from tests.support import serve, wait_for
from tests.tiny_server import ENDLESS, LAZY, ask, loaded, serve_tiny, states

MANY_LINES = [
    line(at, prompt=f"a {at:04}", model="chat", max_tokens=8, ignore_eos=True) for at in range(5000)
]
"""They run in the order of the file, and no test waits for their end."""
ENDLESS_LINES = [line(at, model="chat", **ENDLESS) for at in range(9)]
MOST_OUT_OF_ORDER = 30


def answers_more(client, batch, more=1):
    """Returns how many lines have been answered by then."""
    before = client.batches.retrieve(batch.id).request_counts.completed
    return answered(client, batch, before + more).request_counts.completed


def check_goes_on_without_a_gap(client, batch):
    answers_more(client, batch)
    answers_more(client, batch, 2 * MOST_OUT_OF_ORDER)
    client.batches.cancel(batch.id)
    batch = ended(client, batch)
    good, others = numbers(client, batch.output_file_id), results(client, batch.error_file_id)
    assert good[:-MOST_OUT_OF_ORDER] == list(range(1, len(good) - MOST_OUT_OF_ORDER + 1))
    assert {each["error"]["code"] for each in others} == {"batch_cancelled"}
    assert (len(good) + len(others), batch.usage.output_tokens) == (len(MANY_LINES), 8 * len(good))


def generated(server):
    samples = server.http.get("/metrics").text.splitlines()
    name = "corral_generated_tokens_total{"
    return sum(float(each.split()[-1]) for each in samples if each.startswith(name))


def test_a_batch_outlives_kill_9_and_runs_on_one_server_at_a_time(tmp_path):
    count, tokens, home = 200, 40, {"CORRAL_HOME": str(tmp_path / "home")}
    with (
        serve_tiny(tmp_path, "--parallel", 1, ctx_size=256) as first,
        serve(f"--config={tmp_path}/corral.toml", "--parallel", 32, env=home) as second,
    ):
        client = second.openai
        batch = start(first.openai, prompts(count, max_tokens=tokens))
        answers_more(first.openai, batch)
        saved = answers_more(client, batch)
        assert generated(second) == 0
        first.process.kill()
        batch = ended(client, batch)
        assert 0 < generated(second) <= (count - saved) * tokens
        assert numbers(client, batch.output_file_id) == list(range(1, count + 1))
    assert (batch.status, batch.error_file_id, batch.errors) == ("completed", None, None)
    assert (batch.request_counts.completed, batch.usage.output_tokens) == (count, count * tokens)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recovery")


@pytest.fixture(scope="module")
def server(folder):
    models = {"chat": {"parallel": 2, "pinned": False}, "other": LAZY}
    top = "max_loaded = 1\ndrain_timeout = 600"
    with serve_tiny(folder, models=models, top=top, ctx_size=256) as server:
        yield server


def test_lines_run_again_after_a_crash_and_after_an_unload(server):
    batch = start(server.openai, MANY_LINES)
    answers_more(server.openai, batch)
    (worker,) = server.workers
    worker.kill()
    wait_for(lambda: set(server.workers) - {worker})
    answers_more(server.openai, batch)
    server.post("/models/unload", model="chat")
    check_goes_on_without_a_gap(server.openai, batch)


@pytest.mark.may_skip
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux limits another process")
def test_a_full_disk_only_pauses_a_batch(server):
    client, process = server.openai, psutil.Process(server.process.pid)
    batch, usual = start(client, MANY_LINES), process.rlimit(resource.RLIMIT_FSIZE)
    answers_more(client, batch)
    process.rlimit(resource.RLIMIT_FSIZE, (1, usual[1]))
    try:
        wait_for(lambda: not states(server, "chat"))
        assert client.batches.retrieve(batch.id).status == "in_progress"
        refusal = server.http.post("/v1/files", data={"purpose": "batch"}, files={"file": b"ab"})
        assert refusal.status_code == 503
        assert refusal.json()["error"]["code"] == "storage_unavailable"
    finally:
        process.rlimit(resource.RLIMIT_FSIZE, usual)
    check_goes_on_without_a_gap(client, batch)


def test_a_batch_gives_up_its_models_place_at_once_and_does_not_take_it_back(server):
    client = server.openai
    batch = start(client, ENDLESS_LINES)
    wait_for(lambda: "generating" in states(server, "chat"))
    ask(server, "other")
    client.batches.cancel(batch.id)
    ended(client, start(client, prompts(1, model="other")))  # It still counts as in use after this.
    waiting = when(client, start(client, ENDLESS_LINES), lambda batch: batch.errors)
    assert (waiting.errors.data[0].code, loaded(server)) == ("model_in_use", {"other"})
    client.batches.cancel(waiting.id)
    assert ended(client, waiting).errors is None
