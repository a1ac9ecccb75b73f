"""`corral batch`, with a running server and without."""

import json
import socket
import sqlite3
import subprocess
from contextlib import closing, suppress
from datetime import date

import pytest

from corral.service.accounts.usage_file import UsageFile
from tests.api.openai.batches.jobs import line, prompts
from tests.support import CORRAL, environment, share_kernels, wait_for
from tests.tiny_models import write_model
from tests.tiny_server import ENDLESS, serve_tiny, states


def run(*arguments, env=None):
    command = [CORRAL, "batch", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=env, check=False)


def saved(path):
    return [json.loads(each) for each in path.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_tiny(tmp_path_factory.mktemp("batch"), ctx_size=256) as server:
        yield server


def test_results_and_errors_are_saved_in_order_and_the_servers_copies_deleted(server, tmp_path):
    first, second = prompts(2)
    (file := tmp_path / "in.jsonl").write_text("\n".join(["{", first, "", line("x"), second]))
    url = f"--url={server.http.base_url}"
    done = run(file, url)
    assert (done.returncode, done.stdout) == (1, "")
    problems = [each.partition(":")[0] for each in done.stderr.splitlines()]
    assert problems == ["Line 1", "Line 4", "Completed"]
    assert "2 answered, 2 failed" in done.stderr
    results = saved(output := tmp_path / "in.results.jsonl")
    assert [each["custom_id"] for each in results] == [None, "0", "x", "1"]
    assert server.openai.files.list().data == []

    assert "exists" in run(file, url).stderr
    assert "overwrite the requests" in run(file, url, "-o", file).stderr
    assert saved(output) == results


def test_a_batch_that_was_left_running_can_be_cancelled(server, tmp_path):
    (file := tmp_path / "in.jsonl").write_text(line("endless", **ENDLESS))
    url = f"--url={server.http.base_url}"
    with subprocess.Popen([CORRAL, "batch", file, url]) as command:
        wait_for(lambda: states(server, "chat"))
        command.kill()
    assert "Cancelled: 0 answered, 1 failed" in run(file, url, "--cancel").stderr
    assert saved(tmp_path / "in.results.jsonl")[0]["error"]["code"] == "batch_cancelled"


def test_without_a_server_it_resumes_after_kill_9(tmp_path):
    def batches():
        with suppress(sqlite3.Error), closing(sqlite3.connect(catalog, uri=True)) as database:
            return [json.loads(body) for (body,) in database.execute("SELECT body FROM batches")]
        return []

    def requests_counted():
        return sum(counts.requests for _, counts in UsageFile(home).read(date.min, date.max))

    home, model = tmp_path / "home", write_model(tmp_path, "llama")
    catalog = f"file:{home}/batches/catalog.sqlite3?mode=ro"
    share_kernels(home)
    table = f'[models.chat]\nsource = "{model}"\nn_threads = 1\nctx_size = 256'
    (config := tmp_path / "corral.toml").write_text(f"{table}\nparallel = 1")
    (file := tmp_path / "in.jsonl").write_text("\n".join(prompts(200, max_tokens=40)))
    with socket.socket() as unserved:  # It holds a port on which nothing listens.
        unserved.bind(("127.0.0.1", 0))
        env = environment(CORRAL_HOME=str(home), CORRAL_PORT=str(unserved.getsockname()[1]))
        with subprocess.Popen([CORRAL, "batch", file, "--config", config], env=env) as command:
            wait_for(lambda: any(each["request_counts"]["completed"] for each in batches()), 120)
            command.kill()
        assert [each["status"] for each in batches()] == ["in_progress"]
        with closing(sqlite3.connect(*home.glob("batches/jobs/*.sqlite3"))) as journal:
            (left,) = journal.execute("SELECT count(*) FROM lines WHERE failed IS NULL").fetchone()
        before = requests_counted()
        config.write_text(f"{table}\nparallel = 32")
        done = run(file, "--config", config, "-o", tmp_path / "out", env=env)
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 2), done.stderr
    assert requests_counted() == before + left
    assert [each["line"] for each in saved(tmp_path / "out")] == list(range(1, 201))
    assert [each["status"] for each in batches()] == ["completed"]
