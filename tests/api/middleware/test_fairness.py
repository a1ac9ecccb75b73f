"""What one key sends to a worker neither stops another key nor shows to it."""

import resource
import select
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_for
from tests.tiny_server import ENDLESS, bearer, serve_tiny

ANN, BOB = "secret-of-ann", "secret-of-bob"
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = ("--api-key", ANN, "--api-key", BOB, "--cache-disk", "2MiB")
    with serve_tiny(tmp_path_factory.mktemp("fairness"), *options, parallel=4) as server:
        server.http.headers.update(bearer(BOB))
        workers = server.workers
        if sys.platform == "linux":
            workers[0].rlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))
        yield server
        assert server.workers == workers, server.log


def from_ann(server, count, path, **body):
    return server.flood(path, body, count, bearer(ANN), timeout=60)


def test_a_burst_is_served_under_a_data_limit(server):
    with ThreadPoolExecutor(60) as clients:
        replies = clients.map(lambda _: server.http.post(CHAT, json=HI), range(60))
        assert [reply.status_code for reply in replies] == [200] * 60


def test_endless_replies_in_every_slot_give_way_to_another_key(server):
    with from_ann(server, 6, COMPLETE, **ENDLESS):
        wait_for(lambda: server.slots()["active_slots"] == 4)
        assert server.post(CHAT, **HI)["choices"]
        wait_for(lambda: server.slots()["active_slots"] == 4)
    wait_for(lambda: server.slots()["active_slots"] == 0)


def test_a_chat_passes_long_texts_that_wait_to_be_tokenized(server):
    with from_ann(server, 20, "/tokenize", content="ab " * 330_000) as connections:
        assert server.post(CHAT, **HI, regex="[a-z]+")["choices"]
        answered, _, _ = select.select([each.sock for each in connections], [], [], 0)
        assert len(answered) < 10


def test_one_key_cannot_fill_the_disk_for_another_nor_lose_its_states_to_it(server):
    def ask(key, path, **body):
        return server.http.post(path, json=body, headers=bearer(key))

    def computed(key):
        reply = ask(key, COMPLETE, prompt=[300] * 200, max_tokens=0, id_slot=9)
        return reply.json()["timings"]["prompt_n"]

    assert [computed(ANN), computed(BOB)] == [200, 200]
    saves = [ask(ANN, "/slots/9?action=save", filename=f"s{at}").status_code for at in range(12)]
    assert saves[0] == 200
    assert saves[-1] == 400
    assert ask(BOB, "/slots/9?action=save", filename="mine").status_code == 200
    for at in range(saves.count(200)):
        ask(ANN, "/slots/9?action=erase")
        assert ask(ANN, "/slots/9?action=restore", filename=f"s{at}").json()["n_restored"] == 200
        assert computed(ANN) == 1
