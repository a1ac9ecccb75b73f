"""Whatever happens to a server, its disk or its model, each line is answered exactly once."""

import resource
from contextlib import contextmanager

import psutil
import pytest

from tests.api.openai.batches.jobs import answered, ended, line, prompts, results, start, when
from tests.support import serve, wait_for
from tests.tiny_server import ENDLESS, LAZY, ask, loaded, serve_tiny, states

COUNT, TOKENS = 300, 40
LINES = prompts(COUNT, max_tokens=TOKENS, model="chat")


@contextmanager
def another_server(folder, *arguments):
    env = {"CORRAL_HOME": str(folder / "home")}
    with serve(*arguments, env=env) as server:
        yield server


def check_whole(client, batch):
    batch = ended(client, batch)
    assert (batch.status, batch.error_file_id, batch.errors) == ("completed", None, None)
    answers = results(client, batch.output_file_id)
    assert [each["custom_id"] for each in answers] == list(map(str, range(COUNT)))
    assert (batch.request_counts.completed, batch.usage.output_tokens) == (COUNT, COUNT * TOKENS)


def midway(client, batch):
    """Waits for more lines to be answered, and returns how many are."""
    before = client.batches.retrieve(batch.id).request_counts.completed
    count = answered(client, batch, before + 1).request_counts.completed
    assert count < COUNT, "the batch is too short for this test"
    return count


def generated(server):
    samples = server.http.get("/metrics").text.splitlines()
    name = "corral_generated_tokens_total{"
    return sum(float(each.split()[-1]) for each in samples if each.startswith(name))


def test_a_batch_outlives_kill_9_and_runs_on_one_server_at_a_time(tmp_path):
    config = f"--config={tmp_path}/corral.toml"
    with serve_tiny(tmp_path, "--parallel", 1, ctx_size=256) as first:
        (model,) = (tmp_path / "chat").glob("*.gguf")
        with (
            another_server(tmp_path, config, "--parallel", 1) as second,
            another_server(tmp_path, f"unrelated={model}", "--ctx-size", 256) as unrelated,
        ):
            batch = start(first.openai, LINES)
            midway(first.openai, batch)
            midway(second.openai, batch)
            assert generated(second) == 0
            first.process.kill()
            first.process.wait()
            when(unrelated.openai, batch, lambda _: generated(second))
            saved = midway(second.openai, batch)
            second.process.kill()
    with another_server(tmp_path, config) as restarted:
        check_whole(restarted.openai, batch)
        assert 0 < generated(restarted) <= (COUNT - saved) * TOKENS


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {"chat": {"parallel": 2, "pinned": False}, "other": LAZY}
    folder = tmp_path_factory.mktemp("recovery")
    top = "max_loaded = 1\ndrain_timeout = 600"
    with serve_tiny(folder, models=models, top=top, ctx_size=256) as server:
        yield server


def test_lines_run_again_after_a_crash_and_after_an_unload(server):
    batch = start(server.openai, LINES)
    midway(server.openai, batch)
    (worker,) = server.workers
    worker.kill()
    wait_for(lambda: set(server.workers) - {worker})
    midway(server.openai, batch)
    server.post("/models/unload", model="chat")
    check_whole(server.openai, batch)


@pytest.mark.may_skip
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux limits another process")
def test_a_full_disk_only_pauses_a_batch(server):
    client, process = server.openai, psutil.Process(server.process.pid)
    batch, usual = start(client, LINES), process.rlimit(resource.RLIMIT_FSIZE)
    midway(client, batch)
    process.rlimit(resource.RLIMIT_FSIZE, (1, usual[1]))
    try:
        wait_for(lambda: not states(server, "chat"))
        assert client.batches.retrieve(batch.id).status == "in_progress"
        refusal = server.http.post("/v1/files", data={"purpose": "batch"}, files={"file": b"ab"})
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (
            503,
            "storage_unavailable",
        )
    finally:
        process.rlimit(resource.RLIMIT_FSIZE, usual)
    check_whole(client, batch)


def test_a_batch_gives_up_its_models_place_at_once_and_does_not_take_it_back(server):
    batch = start(server.openai, [line(at, model="chat", **ENDLESS) for at in range(9)])
    wait_for(lambda: "generating" in states(server, "chat"))
    ask(server, "other")
    waiting = when(server.openai, batch, lambda batch: batch.errors)
    assert (waiting.errors.data[0].code, loaded(server)) == ("model_in_use", {"other"})
    server.openai.batches.cancel(batch.id)
    assert ended(server.openai, batch).errors is None
