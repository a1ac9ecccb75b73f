import asyncio
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from corral.api.openai.responses.database import Database
from corral.api.openai.responses.items import messages_of, pack_reasoning, read_item
from corral.api.openai.responses.store import Store
from corral.errors import Unavailable

run = asyncio.run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "home" / "responses.sqlite3"


@pytest.fixture
def store(path):
    return Store(Database(path), "ada")


def save(store, name, text="Hi", previous=None):
    item = {"type": "message", "id": f"msg_{name}", "content": text}
    return store.save({"id": name, "previous_response_id": previous, "output": [item]}, [])


def on_disk(path):
    return b"".join(file.read_bytes() for file in path.parent.iterdir())


def test_the_file_is_made_at_first_use_and_is_private(store, path):
    assert not path.exists()
    run(save(store, "a"))
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}


def test_another_caller_sees_nothing(store):
    run(save(store, "a"))
    other = replace(store, caller="bob")
    assert not run(other.response("a"))
    assert not run(other.chain("a"))
    assert not run(other.items({"msg_a"}))
    assert not run(other.delete("a"))
    assert run(store.items({"msg_a"}))


def test_deleted_text_leaves_the_disk(store, path):
    run(save(store, "a", "a secret " * 2000))
    run(save(store, "b", previous="a"))
    assert b"a secret" in on_disk(path)
    assert run(store.delete("a"))
    assert b"a secret" not in on_disk(path)
    assert run(store.response("b"))


def test_an_expired_response_is_hidden_and_then_dropped(store):
    run(save(store, "a"))
    later = replace(store, lifetime_seconds=0)
    assert not run(later.response("a"))
    run(save(later, "b"))
    assert not run(store.response("a"))


def test_the_oldest_go_when_the_store_is_full(store, path):
    store = replace(store, most_bytes=200_000)
    for n in range(40):
        run(save(store, str(n), "x" * 20_000))
    run(store.database.scrub())
    assert path.stat().st_size < 260_000
    assert not run(store.response("0"))
    assert run(store.response("35"))


def test_a_chain_stores_each_item_once(store, path):
    for n in range(50):
        run(save(store, f"r{n}", "x" * 10_000, f"r{n - 1}" if n else None))
    run(store.database.scrub())
    assert len(run(store.chain("r49"))) == 50
    assert path.stat().st_size < 2 * 50 * 10_000


def test_servers_share_a_new_file(path):
    stores = [Store(Database(path), "ada") for _ in range(4)]

    async def all_at_once():
        await asyncio.gather(*(save(stores[n % 4], str(n)) for n in range(40)))

    run(all_at_once())
    assert len(run(stores[0].items({f"msg_{n}" for n in range(40)}))) == 40


def test_a_newer_file_is_refused_and_left_alone(store, path):
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as newer:
        newer.execute("PRAGMA user_version = 2")
    before = on_disk(path)
    with pytest.raises(Unavailable, match="newer corral"):
        run(save(store, "a"))
    assert on_disk(path) == before


def test_a_file_upgraded_while_open_is_refused(store, path):
    run(save(store, "a"))
    with closing(sqlite3.connect(path)) as newer:
        assert newer.execute("PRAGMA user_version").fetchone() == (1,)
        newer.execute("PRAGMA user_version = 2")
    with pytest.raises(Unavailable, match="newer corral"):
        run(store.delete("a"))


def test_a_full_disk_fails_one_save_and_harms_nothing(store):
    run(save(store, "a"))
    run(store.database.read(lambda db: db.execute("PRAGMA max_page_count = 1").fetchone()))
    with pytest.raises(Unavailable, match="full"):
        run(save(store, "b", "x" * 100_000))
    assert run(store.response("a"))
    assert not run(store.response("b"))


def test_a_turn_comes_back_from_storage_as_one_message():
    given = [
        {"type": "reasoning", "encrypted_content": pack_reasoning("Hm, 🧭")},
        {"role": "assistant", "content": "On it."},
        {"type": "function_call", "call_id": "1", "namespace": "house", "name": "dim"},
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "x"},
        {"type": "function_call_output", "call_id": "1", "output": "Dim."},
    ]
    reply, result = messages_of(read_item(read_item(item).listed()) for item in given)
    assert (reply.reasoning, reply.content) == ("Hm, 🧭", "On it.")
    calls = [(call.name, call.arguments) for call in reply.calls]
    assert calls == [("house.dim", {}), ("patch", {"input": "x"})]
    assert (result.role, result.call_id, result.content) == ("tool", "1", "Dim.")
