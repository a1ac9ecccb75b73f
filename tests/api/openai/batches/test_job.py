"""A job with its real catalog and journal, and a script in the place of the routes."""

import asyncio
import json
import os
import sqlite3
from collections import Counter
from contextlib import closing
from random import Random

import pytest

from corral.api.openai.batches import catalog as catalogs
from corral.api.openai.batches import feeder, job, lines
from corral.api.openai.batches.catalog import Catalog, Entry
from corral.api.openai.batches.database import Database
from corral.api.openai.batches.journal import Journal
from corral.api.openai.batches.results import Answer
from corral.api.openai.batches.shapes import Batch, new_id, now
from corral.errors import InvalidRequest, Unavailable
from tests.api.openai.batches.jobs import COMPLETIONS, line, prompts

GOOD = Answer(200, "", b'{"model": "m", "usage": {"prompt_tokens": 1, "total_tokens": 1}}')


def unavailable(code):
    return Answer(503, "", json.dumps({"error": {"code": code, "message": ""}}).encode())


async def at_once(body, admitted):
    admitted()
    return GOOD


class Bench:
    def __init__(self, folder):
        self.catalog = Catalog(folder)

    async def add_file(self, content):
        await self.catalog.check_room("", 1)
        with self.catalog.new_file() as new_file:
            new_file.content.write(content)
            await self.catalog.add_file("", file := new_file.finish("in", "batch", 3600))
        return file

    async def add(self, content):
        file = await self.add_file(
            content if type(content) is bytes else "\n".join(content).encode()
        )
        fields = {"endpoint": COMPLETIONS, "input_file_id": file.id, "completion_window": "1h"}
        batch = Batch(id=new_id("b"), created_at=now(), expires_at=now() + 3600, **fields)
        await self.catalog.add_batch(entry := Entry(batch, "", "", "", 3600))
        return entry

    async def resume(self, entry, call):
        journal = Journal(self.catalog.folder / entry.batch.id)
        try:
            await job.Job(entry, self.catalog, journal, call, lambda: False).run()
        finally:
            await asyncio.shield(journal.close())
        return await self.catalog.batch("", entry.batch.id)

    def run(self, content, call=at_once):
        async def whole():
            return await self.resume(await self.add(content), call)

        return asyncio.run(whole())

    def results(self, file_id):
        return list(map(json.loads, self.catalog.path_of(file_id).read_bytes().splitlines()))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(feeder, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(job, "FIRST_PAUSE_SECONDS", 0)
    yield (bench := Bench(tmp_path / "batches"))
    asyncio.run(bench.catalog.database.close())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_is_read_as_people_save_it(tmp_path, encoding, newline):
    request = '{"custom_id": "é%d", "body": {"prompt": "a\u2028b\u0085😀"}}'
    text = newline.join([request % 1, "", " \t", f"  {request % 2} ", "\ufeff" + request % 3, ""])
    (path := tmp_path / "in").write_bytes(text.encode(encoding))
    read = [each.line for each in lines.read_requests(path)]
    assert [(each.number, each.custom_id) for each in read] == [(1, "é1"), (4, "é2"), (5, "é3")]
    assert {json.loads(each.body)["prompt"] for each in read} == {"a\u2028b\u0085😀"}


def test_limits_fail_a_line_or_the_file(bench, monkeypatch):
    monkeypatch.setattr(lines, "MOST_LINE_BYTES", 200)
    monkeypatch.setattr(lines, "MOST_REQUESTS", 3)
    batch = bench.run([line("long", prompt="a" * 900), *prompts(2)])
    assert [each["error"]["code"] for each in bench.results(batch.error_file_id)] == [
        "request_too_large"
    ]
    assert [each["line"] for each in bench.results(batch.output_file_id)] == [2, 3]
    assert bench.run(prompts(4)).errors.data[0].code == "too_many_tasks"
    assert bench.run(b"\xff\xfea").errors.data[0].code == "invalid_file"


def test_lines_are_sent_by_model_and_then_by_what_their_prompts_begin_with(bench):
    def body(model, system, question):
        messages = [{"role": "system", "content": system}, {"content": question, "role": "user"}]
        return {"seed": random.random(), "messages": messages, "model": model}

    async def call(body, admitted):
        sent.append(json.loads(body))
        return GOOD

    random, sent = Random(0), []
    bodies = [body(model, system, ask) for model in "mn" for system in "ab" for ask in "xyz"]
    bench.run([line(at, **each) for at, each in enumerate(random.sample(bodies, 12))], call)
    assert sent == bodies


def test_only_a_few_lines_are_open_beyond_those_that_a_model_has_admitted(bench):
    permits, open_lines = asyncio.Semaphore(40), [0]

    async def call(body, admitted):
        open_lines.append(open_lines[-1] + 1)
        async with permits:
            admitted()
            while max(open_lines) <= 40:  # noqa: ASYNC110
                await asyncio.sleep(0)
        open_lines.append(open_lines[-1] - 1)
        return GOOD

    assert bench.run(prompts(1000), call).request_counts.completed == 1000
    assert max(open_lines) <= 40 + 16


def test_fewer_lines_wait_for_a_model_if_they_are_large(bench, monkeypatch):
    monkeypatch.setattr(feeder, "MOST_HELD_BYTES", 2500)
    waiting = [0]

    async def call(body, admitted):
        waiting.append(waiting[-1] + 1)
        await asyncio.sleep(0)
        waiting.append(waiting[-1] - 1)
        return await at_once(body, admitted)

    batch = bench.run([line(at, prompt="a" * 1000) for at in range(5)], call)
    assert (batch.request_counts.completed, max(waiting)) == (5, 3)


def test_a_long_line_outlasts_two_unloads_that_are_far_apart(bench, monkeypatch):
    monkeypatch.setattr(feeder, "PATIENCE_SECONDS", 0.2)
    answers = [GOOD, unavailable("model_unloaded"), unavailable("model_unloaded")]

    async def call(body, admitted):
        admitted()
        await asyncio.sleep(0.25 * (len(answers) == 2))
        return answers.pop()

    assert bench.run(prompts(1), call).request_counts.completed == 1


def test_a_line_that_crashes_its_worker_fails_alone(bench):
    worker = {"crashes": 0}

    async def call(body, admitted):
        admitted()
        before = worker["crashes"]
        await asyncio.sleep(0)
        worker["crashes"] += json.loads(body)["prompt"] == "a 7"
        await asyncio.sleep(0)
        return GOOD if worker["crashes"] == before else unavailable("worker_stopped")

    batch = bench.run(prompts(50), call)
    (failure,) = bench.results(batch.error_file_id)
    assert (failure["custom_id"], failure["response"]["status_code"]) == ("7", 503)
    assert (batch.request_counts.completed, worker["crashes"]) == (49, 3)


def test_a_model_that_stays_unavailable_fails_its_own_lines(bench, monkeypatch):
    monkeypatch.setattr(feeder, "PATIENCE_SECONDS", 0.05)

    async def call(body, admitted):
        return unavailable("model_load_failed") if b"broken" in body else GOOD

    batch = bench.run([line(at, model=["broken", "sound"][at % 2]) for at in range(80)], call)
    assert [each["line"] for each in bench.results(batch.error_file_id)] == list(range(1, 80, 2))


@pytest.mark.parametrize("seed", range(8))
def test_stops_and_failing_writes_at_any_point_lose_and_repeat_nothing(bench, monkeypatch, seed):
    random, transact, calls, jobs = Random(seed), Database.write, Counter(), []

    async def unreliable(database, work):
        if random.random() < 0.1:
            raise Unavailable("The disk is full.")
        if random.random() < 0.15:
            asyncio.get_running_loop().call_later(random.random() / 500, jobs[-1].cancel)
        return await transact(database, work)

    async def call(body, admitted):
        calls[body] += 1
        await asyncio.sleep(0)
        return unavailable("model_unloaded") if random.random() < 0.05 else GOOD

    async def run():
        entry = await bench.add([*prompts(100), "bad"])
        monkeypatch.setattr(Database, "write", unreliable)
        while not (batch := await bench.catalog.batch("", entry.batch.id)).ended_at:
            jobs.append(task := asyncio.create_task(bench.resume(entry, call)))
            await asyncio.wait([task])
            assert task.cancelled() or task.result()
        return batch

    batch = asyncio.run(run())
    assert [each["line"] for each in bench.results(batch.output_file_id)] == list(range(1, 101))
    assert [each["line"] for each in bench.results(batch.error_file_id)] == [101]
    assert (batch.status, batch.usage.total_tokens, len(calls)) == ("completed", 100, 100)


def test_results_past_their_limit_end_the_batch(bench, monkeypatch):
    monkeypatch.setattr(job, "MOST_RESULT_BYTES", 1)

    async def call(body, admitted):
        return GOOD if b"a 0" in body else await asyncio.Future()

    batch = bench.run(prompts(3), call)
    assert (batch.status, batch.errors.data[0].code) == ("failed", "output_too_large")
    assert dict(batch.request_counts) == {"total": 3, "completed": 1, "failed": 2}


@pytest.mark.parametrize("limit", ["MOST_FILES", "MOST_STORED_BYTES", "MOST_UNFINISHED"])
def test_a_key_is_held_to_its_limits(bench, monkeypatch, limit):
    monkeypatch.setattr(catalogs, limit, 2)
    for _ in range(2):
        asyncio.run(bench.add(b"a"))
    with pytest.raises(InvalidRequest, match="limit"):
        asyncio.run(bench.add(b"a"))
    asyncio.run(bench.catalog.check_room("another key", 1))


def test_queued_batches_do_not_take_a_key_ever_further_past_its_room(bench, monkeypatch):
    monkeypatch.setattr(catalogs, "MOST_STORED_BYTES", 300)
    entries = [asyncio.run(bench.add(prompts(1))) for _ in range(2)]
    first, second = (asyncio.run(bench.resume(entry, at_once)) for entry in entries)
    assert (first.status, second.status) == ("completed", "failed")
    assert second.errors.data[0].code == "storage_limit_exceeded"


def test_what_a_killed_server_left_is_swept_but_not_an_upload_in_progress(bench):
    kept = bench.catalog.path_of(asyncio.run(bench.add_file(b"a")).id)
    (left := kept.with_name("file-left")).touch()
    (arriving := kept.with_name("file-arriving")).touch()
    for path in kept, left:
        os.utime(path, (0, 0))
    asyncio.run(bench.catalog.sweep())
    assert set(kept.parent.iterdir()) == {kept, arriving}


def test_a_newer_format_is_refused_and_left_alone(bench):
    bench.run(prompts(1))
    with closing(sqlite3.connect(path := bench.catalog.database.path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        database.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(Unavailable, match="a newer corral"):
        asyncio.run(bench.catalog.sweep())
    assert path.read_bytes() == before
