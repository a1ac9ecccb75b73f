"""The Files and Batches APIs on a server with several keys."""

import gzip
import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import httpx
import openai
import pytest
from openai.types import Batch, FileObject

from tests.api.openai.batches.jobs import (
    COMPLETIONS,
    answered,
    ended,
    line,
    numbers,
    prompts,
    results,
    start,
    upload,
    when,
)
from tests.support import wait_for
from tests.test_manual import examples
from tests.tiny_server import ENDLESS, ask, bearer, serve_tiny, states

KEYS = """
admin_key = "admin"
api_key = ["none"]
max_requests = 3
keys.ann = { key = "ann", requests_per_minute = 1 }
keys.bob.key = "bob"
keys.cat.key = "cat"
keys.dan = { key = "dan", models = ["embed"] }
"""
ADMIN = bearer("admin")
ENDLESS_LINES = [line(at, **ENDLESS) for at in range(30)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("batches")


@pytest.fixture(scope="module")
def server(folder):
    models = {"chat": {"parallel": 2, "kv_size": 1024, "cache_ram": 0}, "embed": {}}
    with serve_tiny(folder, models=models, top=KEYS, ctx_size=512) as server:
        server.http.headers.update(bearer("none"))
        yield server


@pytest.fixture
def client(server):
    return server.openai


def comparable(value):
    """A reply, less what differs each time."""
    if isinstance(value, dict):
        varying = {"id", "created", "created_at", "completed_at", "timings", "cached_tokens"}
        return {name: comparable(each) for name, each in value.items() if name not in varying}
    if isinstance(value, float):
        return pytest.approx(value, abs=1e-2)
    return list(map(comparable, value)) if isinstance(value, list) else value


SHORT = {"max_tokens": 4, "temperature": 0}
BODIES = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]} | SHORT,
    "/v1/completions": lambda text: {"prompt": text, "n": 2} | SHORT,
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 16, "temperature": 0},
    "/v1/embeddings": lambda text: {"input": [text, "b"]},
}


@pytest.mark.parametrize("endpoint", BODIES)
def test_a_line_gives_what_its_route_would(server, client, endpoint):
    bodies = [BODIES[endpoint](text) for text in ("c", "a b", "é")]
    bodies += [bodies[0] | {"model": "absent"}, BODIES[endpoint](5.5), BODIES[endpoint]("a " * 900)]
    lines = [line(at, endpoint, **body) for at, body in enumerate(bodies)]
    created = start(client, lines, endpoint, metadata={"night": "1"})
    assert (created.status, created.metadata) == ("validating", {"night": "1"})

    batch = ended(client, created)
    Batch.model_validate(batch.to_dict(), strict=True)
    assert batch.request_counts.to_dict() == {"total": 6, "completed": 3, "failed": 3}
    times = [batch.created_at, batch.in_progress_at, batch.finalizing_at, batch.completed_at]
    assert (batch.status, batch.errors, times) == ("completed", None, sorted(times))
    assert batch.expires_at == batch.created_at + 86_400
    good, bad = results(client, batch.output_file_id), results(client, batch.error_file_id)
    for at, (body, result) in enumerate(zip(bodies, good + bad, strict=True)):
        direct = server.http.post(endpoint, json=body)
        assert (result["custom_id"], result["line"], result["error"]) == (str(at), at + 1, None)
        assert result["response"]["status_code"] == direct.status_code
        assert result["response"]["body"].keys() == direct.json().keys()
        assert comparable(direct.json()) == comparable(result["response"]["body"])
    replies = [result["response"]["body"] for result in good]
    assert batch.model == replies[0]["model"]
    assert batch.usage.total_tokens == sum(reply["usage"]["total_tokens"] for reply in replies)
    assert batch.usage.total_tokens == batch.usage.input_tokens + batch.usage.output_tokens
    if endpoint == "/v1/responses":
        assert client.responses.retrieve(replies[0]["id"]).status == replies[0]["status"]


def test_a_bad_line_fails_alone_with_its_number(client):
    good, last = (each.encode() for each in prompts(2))
    bad = {
        b'{"custom_id": "cut': "invalid_json_line",
        b'{"custom_id": "caf\xe9", "body": {}}': "invalid_json_line",
        b"[" * 5000: "invalid_json_line",
        b'{"body": {}}': "invalid_request",
        b"[]": "invalid_request",
        good: "duplicate_custom_id",
        line("other", "/v1/embeddings", input="a").encode(): "mismatched_url",
        line("streamed", prompt="a", stream=True).encode(): "unsupported_parameter",
    }
    batch = ended(client, start(client, b"\r\n".join([b"\xef\xbb\xbf" + good, b" ", *bad, last])))
    assert (batch.status, numbers(client, batch.output_file_id)) == ("completed", [1, 11])
    errors = [result["error"] for result in results(client, batch.error_file_id)]
    assert [(error["line"], error["code"]) for error in errors] == [*enumerate(bad.values(), 3)]
    assert all(error["message"].startswith(f"Line {error['line']}: ") for error in errors)


@pytest.mark.parametrize(
    ("content", "code", "number"),
    [(b"", "empty_file", None), (b"\n\nid,prompt\n1,a", "invalid_json_line", 3)],
)
def test_a_file_without_a_request_fails_as_a_whole(client, content, code, number):
    batch = ended(client, start(client, content))
    assert (batch.status, batch.output_file_id, batch.error_file_id) == ("failed", None, None)
    assert (batch.errors.data[0].code, batch.errors.data[0].line) == (code, number)


def test_lines_run_in_the_order_that_shares_prefixes(client):
    """The documents do not fit in the cache together, so in the file's order none would be hit."""
    documents = [[10 + (at + token) % 50 for token in range(300)] for at in range(40)]
    lines = [
        line(f"{question} {at}", prompt=[*document, 5 + question], max_tokens=1)
        for question in range(3)
        for at, document in enumerate(documents)
    ]
    batch = ended(client, start(client, lines))
    assert batch.usage.input_tokens_details.cached_tokens >= 2 * 40 * 300
    assert numbers(client, batch.output_file_id) == list(range(1, 121))


def test_interactive_requests_pass_a_batch_and_cancelling_keeps_its_results(server, client):
    batch = start(client, [line("first", prompt="", max_tokens=1, model="chat"), *ENDLESS_LINES])
    wait_for(lambda: states(server, "chat").count("generating") == 2)
    wait_for(lambda: len(states(server, "chat")) > 8)  # Lines that wait for a permit show too.
    assert ask(server, "chat")["usage"]["completion_tokens"]  # Every slot and permit was taken.
    client.files.delete(batch.input_file_id)

    assert client.batches.cancel(batch.id).status == "cancelling"
    batch = ended(client, batch)
    assert (batch.status, batch.cancelled_at >= batch.cancelling_at) == ("cancelled", True)
    assert batch.request_counts.to_dict() == {"total": 31, "completed": 1, "failed": 30}
    codes = {result["error"]["code"] for result in results(client, batch.error_file_id)}
    assert (numbers(client, batch.output_file_id), codes) == ([1], {"batch_cancelled"})
    assert client.batches.cancel(batch.id) == batch
    wait_for(lambda: not states(server, "chat"))


def test_a_batch_expires_at_the_end_of_its_window(client):
    batch = ended(client, start(client, ENDLESS_LINES, completion_window="1s"))
    assert (batch.status, batch.request_counts.failed) == ("expired", 30)
    assert {each["error"]["code"] for each in results(client, batch.error_file_id)} == {
        "batch_expired"
    }
    with pytest.raises(openai.BadRequestError, match="too late"):
        client.batches.cancel(batch.id)


def test_a_key_sees_only_its_own_and_the_admin_sees_no_text(server, client):
    batch = ended(client, start(client, prompts(1), metadata={"secret": "secret"}))
    for other in client.with_options(api_key="dan"), client.with_options(api_key="admin"):
        for use in other.files.retrieve, other.files.content, other.files.delete:
            with pytest.raises(openai.NotFoundError):
                use(batch.output_file_id)
        for use in other.batches.retrieve, other.batches.cancel:
            with pytest.raises(openai.NotFoundError):
                use(batch.id)
        with pytest.raises(openai.NotFoundError):
            other.batches.create(
                input_file_id=batch.input_file_id, endpoint=COMPLETIONS, completion_window="24h"
            )
        assert (other.files.list().data, other.batches.list().data) == ([], [])

    assert server.http.get("/status/batches").status_code == 403
    listing = server.http.get("/status/batches", headers=ADMIN)
    newest = listing.json()["data"][0]
    assert (newest["id"], newest["key"], newest["status"]) == (batch.id, "1", "completed")
    assert "secret" not in listing.text + server.log


def test_lines_obey_their_keys_models(server, client):
    dan = client.with_options(api_key="dan")
    batch = ended(dan, start(dan, prompts(1, model="chat")))
    (result,) = results(dan, batch.error_file_id)
    body = {"model": "chat", "prompt": "a"}
    refusal = server.http.post(COMPLETIONS, json=body, headers=bearer("dan"))
    assert (refusal.is_client_error, refusal.json()) == (True, result["response"]["body"])


def test_lines_count_as_usage_but_not_toward_limits_or_latency(server, client):
    def first_tokens():
        samples = server.http.get("/metrics", headers=ADMIN).text.splitlines()
        return [each for each in samples if "time_to_first_token_seconds_count" in each]

    ask(server, "chat")
    ann, before = client.with_options(api_key="ann"), first_tokens()
    usage = ended(ann, start(ann, prompts(30))).usage
    (row,) = server.http.get("/usage", params={"key": "ann"}, headers=ADMIN).json()["data"]
    counted = row["requests"], row["prompt_tokens"], row["completion_tokens"]
    assert counted == (30, usage.input_tokens, 60)
    assert first_tokens() == before != []


def test_a_batch_stops_while_its_key_is_revoked(server, client, folder):
    def reload(text):
        config.write_text(text)
        server.http.post("/reload", headers=ADMIN).raise_for_status()

    usual = (config := folder / "corral.toml").read_text()
    eve = client.with_options(api_key="eve")
    reload(with_eve := f'keys.eve.key = "eve"\n{usual}')
    batch = start(eve, ENDLESS_LINES)
    wait_for(lambda: states(server, "chat"))
    reload(usual)
    wait_for(lambda: not states(server, "chat"))
    reload(with_eve)
    wait_for(lambda: states(server, "chat"))
    assert eve.batches.cancel(batch.id).request_counts.failed == 0
    ended(eve, batch)


def test_lists_are_paged_even_while_their_items_are_deleted(client):
    bob = client.with_options(api_key="bob")
    batches = [ended(bob, start(bob, prompts(1))) for _ in range(3)]
    assert list(bob.batches.list(limit=2)) == batches[::-1]
    ids = [id_ for batch in batches for id_ in (batch.input_file_id, batch.output_file_id)]
    assert [file.id for file in bob.files.list(limit=4, order="asc")] == ids
    assert [file.id for file in bob.files.list(purpose="batch_output")] == ids[::-2]
    first = bob.files.list(limit=2).to_dict()
    assert (first["first_id"], first["last_id"], first["has_more"]) == (ids[5], ids[4], True)
    assert [bob.files.delete(file.id).id for file in bob.files.list(limit=2)] == ids[::-1]
    assert bob.files.list().data == []


def test_files_are_private_and_gone_when_deleted_or_expired(client, folder):
    cat, store = client.with_options(api_key="cat"), folder / "home" / "batches"
    content = bytes(range(256)) * 5000
    file = cat.files.create(file=("é.html", content), purpose="batch")
    FileObject.model_validate(file.to_dict(), strict=True)
    assert (file.filename, file.bytes) == ("é.html", len(content))
    assert (cat.files.wait_for_processing(file.id), file.expires_at - file.created_at) == (
        file,
        30 * 86_400,
    )
    download = cat.files.content(file.id)
    assert download.content == content
    assert download.response.headers["content-type"] == "application/octet-stream"
    assert cat.files.delete(file.id).deleted
    assert not (store / "files" / file.id).exists()

    hour = {"anchor": "created_at", "seconds": 3600}
    batch = ended(cat, start(cat, prompts(1), output_expires_after=hour))
    files = [upload(cat, b"a", expires_after=hour), cat.files.retrieve(batch.output_file_id)]
    assert [each.expires_at - each.created_at for each in files] == [3600, 3600]
    assert not any(path.stat().st_mode & 0o077 for path in (store, *store.glob("[cf]*/*")))
    with closing(sqlite3.connect(store / "catalog.sqlite3")) as database, database:
        database.execute("UPDATE files SET expires_at = 1 WHERE expires_at - created_at = 3600")
    assert [each.id for each in cat.files.list()] == [batch.input_file_id]
    ended(cat, start(cat, prompts(1)))
    wait_for(lambda: not any((store / "files" / each.id).exists() for each in files))
    wait_for(lambda: not any((store / "jobs").iterdir()))


def test_an_upload_reaches_the_disk_as_it_arrives_and_leaves_nothing_if_cut_off(server, folder):
    def sizes():
        return [path.stat().st_size for path in (folder / "home/batches/files").glob("*")]

    url = server.http.base_url
    with closing(HTTPConnection(url.host, url.port)) as connection:
        headers = {"content-type": "multipart/form-data; boundary=x", "content-length": 2**28}
        head = b'--x\r\ncontent-disposition: form-data; name="file"; filename="a"\r\n\r\n'
        connection.request(
            "POST", "/v1/files", head + bytes(2**26 + 2**20), headers | bearer("bob")
        )
        wait_for(lambda: max(sizes(), default=0) > 2**26)
    wait_for(lambda: max(sizes(), default=0) < 2**26)
    assert "Traceback" not in server.log


def test_a_compressed_upload_is_decoded(server):
    form = httpx.Request("POST", "/", data={"purpose": "batch"}, files={"file": b"abc"})
    headers = {"content-type": form.headers["content-type"], "content-encoding": "gzip"}
    reply = server.http.post("/v1/files", content=gzip.compress(form.read()), headers=headers)
    assert reply.json()["bytes"] == 3


@pytest.mark.parametrize(
    ("request_", "param"),
    [
        ({"data": {"purpose": "fine-tune"}, "files": {"file": b"a"}}, "purpose"),
        ({"data": {"purpose": "batch"}, "files": {"other": b"a"}}, "file"),
        ({"files": [("file", b"a"), ("file", b"b")]}, "file"),
        (
            {"data": {"purpose": "batch", "expires_after[seconds]": "5"}, "files": {"file": b"a"}},
            "expires_after.seconds",
        ),
        ({"json": {}}, None),
        ({"content": b"--x\r\n", "headers": {"content-type": "multipart/form-data"}}, None),
    ],
)
def test_a_bad_upload_is_refused_and_not_kept(server, folder, request_, param):
    before = set((folder / "home/batches/files").glob("*"))
    response = server.http.post("/v1/files", **request_)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert set((folder / "home/batches/files").glob("*")) <= before


def test_a_file_over_the_limit_is_refused_before_it_is_sent(server):
    url = server.http.base_url
    with closing(HTTPConnection(url.host, url.port)) as connection:
        connection.request("POST", "/v1/files", None, {"content-length": 2**30} | bearer("bob"))
        response = connection.getresponse()
        assert (response.status, "512 MiB" in json.load(response)["error"]["message"]) == (
            413,
            True,
        )


@pytest.mark.parametrize(
    "field",
    [{"endpoint": "/v1/moderations"}, {"completion_window": "31d"}, {"completion_window": "soon"}],
)
def test_a_bad_batch_is_refused(server, client, field):
    body = {"input_file_id": upload(client, b"").id, "endpoint": COMPLETIONS} | field
    assert [server.refusal("/v1/batches", **body)["param"]] == [*field]


def test_a_keys_batches_wait_their_turn_and_can_be_cancelled_meanwhile(client):
    batches = [start(client, ENDLESS_LINES[:1]) for _ in range(4)]
    waiting, last = start(client, prompts(1)), start(client, prompts(1))
    when(client, batches[-1], lambda batch: batch.status == "in_progress")
    client.batches.cancel(last.id)
    assert ended(client, last).status == "cancelled"
    assert client.batches.retrieve(waiting.id).status == "validating"
    for batch in batches:
        client.batches.cancel(batch.id)
    answered(client, waiting, 1)


def test_the_manuals_example_runs(server, tmp_path):
    (tmp_path / "in.jsonl").write_text(examples("batches", "json", server)[0])
    (program,) = examples("batches", "python", server)
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert [each.split()[0] for each in printed.splitlines() if each[:2] in ("q1", "q2")] == [
        "q1",
        "q2",
    ]
