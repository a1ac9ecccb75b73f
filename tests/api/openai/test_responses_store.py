import asyncio
import sqlite3
from asyncio import run
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from corral.api.core.packed_reasoning import pack_reasoning
from corral.api.openai.responses.database import Database
from corral.api.openai.responses.history import History
from corral.api.openai.responses.items import read_item
from corral.api.openai.responses.messages import messages_of
from corral.api.openai.responses.store import Store
from corral.config.settings import load_settings
from corral.errors import Unavailable
from corral.service.context import RequestContext

WRITTEN_BY_THE_FIRST_RELEASE = Path(__file__).with_name("responses-v1.sql")


def request_by(caller):
    return RequestContext("test", caller=caller)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "home" / "responses.sqlite3"


@pytest.fixture
def store(path):
    return Store(Database(path), request_by("ada"))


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
    other = replace(store, context=request_by("bob"))
    assert not run(other.response("a"))
    assert not run(other.size("a"))
    assert not run(other.chain("a", 9)).entries
    assert not run(other.find({"msg_a"}))
    assert not run(other.delete("a"))
    entries = run(store.find({"msg_a"})).values()
    assert run(store.read(entries, logprobs=True))
    assert not run(other.read(entries, logprobs=True))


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
    run(store.database.scrub(store.context))
    assert path.stat().st_size < 260_000
    assert not run(store.response("0"))
    assert run(store.response("35"))


def test_the_largest_holder_gives_way_first(store):
    ada = replace(store, most_bytes=400_000)
    bob = replace(ada, context=request_by("bob"))
    run(save(bob, "b0", "x" * 20_000))
    for n in range(60):
        run(save(ada, f"a{n}", "x" * 20_000))
    assert run(bob.response("b0"))
    for n in range(1, 60):
        run(save(bob, f"b{n}", "x" * 20_000))
    kept = [
        sum(bool(run(each.response(f"{each.context.caller[0]}{n}"))) for n in range(60))
        for each in (ada, bob)
    ]
    assert min(kept) >= max(kept) - 1 > 5
    assert run(ada.response("a59"))


def test_a_file_of_the_first_release_opens_whole_and_is_shared_fairly(path):
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as old:
        old.executescript(WRITTEN_BY_THE_FIRST_RELEASE.read_text())
    keyless = Store(Database(path), request_by(""), lifetime_seconds=10**10, most_bytes=200_000)

    async def conversation():
        return messages_of(await History(keyless).before_reply("resp_2", []), pytest.fail)

    before = run(conversation())
    assert [each.content for each in before] == ["I am Ada.", "Hello.", "I am Ada.", "Again?"]
    assert msgspec.json.decode(run(keyless.response("resp_1"))["metadata"]) == {"a": "b"}
    for n in range(20):
        run(save(replace(keyless, context=request_by("bob")), str(n), "x" * 20_000))
    assert run(conversation()) == before
    with closing(sqlite3.connect(path)) as old, old:  # The first release may still be running.
        old.execute("PRAGMA foreign_keys = ON")
        old.execute("DELETE FROM responses")
        assert old.execute("PRAGMA user_version").fetchone() == (1,)
        assert old.execute("SELECT * FROM holdings").fetchall() == [("", 0), ("bob", 0)]


def test_a_long_chain_gives_its_newest_items(store):
    for n in range(5):
        run(save(store, f"r{n}", previous=f"r{n - 1}" if n else None))
    chain = run(store.chain("r4", 2))
    assert ([entry.id for entry in chain.entries], chain.too_long) == (["msg_r3", "msg_r4"], True)


def test_a_chain_stores_each_item_once(store, path):
    for n in range(50):
        run(save(store, f"r{n}", "x" * 10_000, f"r{n - 1}" if n else None))
    run(store.database.scrub(store.context))
    assert len(run(store.chain("r49", 50)).entries) == 50
    assert path.stat().st_size < 2 * 50 * 10_000


def test_servers_share_a_new_file(path):
    stores = [Store(Database(path), request_by("ada")) for _ in range(4)]

    async def all_at_once():
        await asyncio.gather(*(save(stores[n % 4], str(n)) for n in range(40)))

    run(all_at_once())
    assert len(run(stores[0].find({f"msg_{n}" for n in range(40)}))) == 40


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
    run(
        store.database.read(
            store.context,
            lambda db: db.execute("PRAGMA max_page_count = 1").fetchone(),
        )
    )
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
    reply, result = messages_of(
        [read_item(read_item(item).listed()) for item in given], pytest.fail
    )
    assert (reply.reasoning, reply.content) == ("Hm, 🧭", "On it.")
    calls = [(call.name, call.arguments) for call in reply.calls]
    assert calls == [("house.dim", {}), ("patch", {"input": "x"})]
    assert (result.role, result.call_id, result.content) == ("tool", "1", "Dim.")


@pytest.mark.parametrize("longer", ["365d", -1])
def test_a_server_with_default_settings_erases_nothing_that_another_keeps(path, longer):
    def store_of(**flags):
        return Store.of(Database(path), request_by("ada"), load_settings([], flags, None, {}))

    team, casual = store_of(keep_responses=longer), store_of()
    run(save(team, "old"))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE responses SET stored_at = stored_at - 40 * 86400")
    run(casual.erase_expired())
    run(save(casual, "new"))
    assert (bool(run(team.response("old"))), run(casual.response("old"))) == (True, None)
    run(store_of(keep_responses="30d").erase_expired())
    assert not run(team.response("old"))
