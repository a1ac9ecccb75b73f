import errno
from array import array

import pytest

from corral.engine.cache import state_file
from corral.engine.cache.disk import DiskStateStore
from corral.engine.cache.state_file import Origin, StateFile
from corral.engine.cache.state_store import Prefix
from tests.engine.probing import assert_scores_as_alone, cached, complete, random_tokens
from tests.support import serve_config
from tests.tiny_models import write_model

KINDS = ["llama", "gemma3", "qwen35"]
CONFIG = "".join(f'[models.{kind}]\nsource = "{kind}.gguf"\nn_threads = 1\n' for kind in KINDS)
DISK = ("--cache-disk", "64MiB")
PROMPT = random_tokens(400)
ORIGIN = Origin("fingerprint", "model")


@pytest.fixture
def folder(tmp_path):
    for kind in KINDS:
        write_model(tmp_path, kind)
    return tmp_path


def saved_files(folder):
    return sorted(folder.glob("home/state/*/*"))


def test_a_long_prefix_outlives_a_restart_but_not_damage_or_another_model(folder):
    system = {"role": "system", "content": "Be careful. " * 30}

    def chat(server, model, text):
        messages = [system, {"role": "user", "content": text}]
        return server.post("/v1/chat/completions", model=model, messages=messages, max_tokens=1)

    with serve_config(folder, CONFIG, *DISK) as server:
        for kind in KINDS:
            complete(server, kind, PROMPT, 1)
            chat(server, kind, "First")
            complete(server, kind, random_tokens(400, seed=1), 1, n=2, cache_prompt=False)
            refusal = server.refusal("/slots/0?action=save", model=kind, filename="private")
            assert "holds nothing" in refusal["message"]
    assert len(saved_files(folder)) == 2 * len(KINDS)
    assert {path.stat().st_mode & 0o077 for path in saved_files(folder)} == {0}

    with serve_config(folder, CONFIG, *DISK) as server:
        for kind in KINDS:
            assert cached(complete(server, kind, PROMPT, 1, cache_salt="other")) == 0
            reply = complete(server, kind, PROMPT, 8)
            assert cached(reply) == 399
            assert_scores_as_alone(server, kind, PROMPT, reply)
            assert cached(chat(server, kind, "Second")) > 360

    for path in saved_files(folder):
        data = bytearray(path.read_bytes())
        data[-100] ^= 1
        path.write_bytes(data)
    with serve_config(folder, CONFIG, *DISK) as server:
        assert [cached(complete(server, kind, PROMPT, 1)) for kind in KINDS] == [0, 0, 0]

    write_model(folder, "llama", vocab_size=401)
    with serve_config(folder, CONFIG, *DISK) as server:
        assert [cached(complete(server, kind, PROMPT, 1)) for kind in KINDS] == [0, 399, 399]


def test_nothing_reaches_the_disk_by_default(folder):
    with serve_config(folder, CONFIG) as server:
        complete(server, "llama", PROMPT, 1)
    assert not (folder / "home" / "state").exists()


@pytest.mark.parametrize("more", [{"n": 2}, {"kv_window": 420}], ids=str)
def test_erasing_leaves_the_prompt_nowhere(folder, more):
    with serve_config(folder, CONFIG, *DISK) as server:
        for kind in KINDS:
            complete(server, kind, PROMPT, 80, id_slot=3, **more)
            assert server.post("/slots/3?action=erase", model=kind)["n_erased"] > 0
            assert cached(complete(server, kind, PROMPT[:200], 1)) == 0
    assert not saved_files(folder)


def test_a_state_that_has_moved_to_ram_can_be_saved(folder):
    config = '[models.llama]\nsource = "llama.gguf"\nflash_attn_type = "off"'
    with serve_config(folder, config, *DISK) as server:
        complete(server, "llama", PROMPT, 5, id_slot=1)
        complete(server, "llama", random_tokens(5, seed=2), 3, id_slot=2)
        assert server.post("/slots/1?action=save", filename="mine")["n_saved"] == 404


def test_a_prefix_whose_file_has_gone_is_written_again(folder):
    with serve_config(folder, CONFIG, *DISK) as server:
        complete(server, "llama", PROMPT, 1)
        server.post("/slots/0?action=save", model="llama", filename="after-the-first-write")
        for path in saved_files(folder):
            path.unlink()
        complete(server, "llama", PROMPT, 1)
    assert len(saved_files(folder)) == 1


def entry(size):
    return Prefix("scope", array("i", range(size)))


def put_all(store, *sizes):
    for size in sizes:
        store.put(entry(size), bytearray(10_000))
        store.finish()
    return sorted(len(each.tokens) for each in store.entries())


def test_the_least_recently_used_files_leave_and_named_ones_stay(tmp_path):
    store = DiskStateStore(tmp_path / "state", 35_000, ORIGIN)
    store.save_named("mine", "", StateFile(entry(9), bytearray(10_000)))
    assert put_all(store, 1, 2, 3) == [2, 3]
    assert sum(path.stat().st_size for path in tmp_path.glob("state/*/*")) < 35_000
    assert store.read_named("mine", "")[0].tokens == entry(9).tokens
    with pytest.raises(OSError, match="does not fit"):
        store.save_named("large", "", StateFile(entry(1), bytearray(30_000)))


def test_a_prefix_goes_only_when_its_longer_state_has_been_written(tmp_path):
    store = DiskStateStore(tmp_path / "state", 25_000, ORIGIN)
    put_all(store, 1, 2)
    outgrown = store.entries()[1:]
    for size, left in [(24_900, [1, 2]), (10_000, [1, 3])]:
        store.put(entry(3), bytearray(size), outgrown)
        store.finish()
        assert put_all(store) == left


def test_a_full_disk_fails_nothing_and_leaves_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = DiskStateStore(tmp_path / "state", 10**6, ORIGIN)
    monkeypatch.setattr(state_file.zlib, "crc32", full)  # with the partial file open
    assert put_all(store, 1, 2, 3) == []
    assert not list(tmp_path.glob("state/*/*"))


def test_a_file_cut_or_changed_anywhere_is_never_loaded(tmp_path):
    path = tmp_path / "state.kv"
    state_file.write(path, ORIGIN, StateFile(entry(5), bytearray(b"state")))
    whole = path.read_bytes()
    assert state_file.read(path, ORIGIN)[1] == b"state"
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
    for damaged in (*flipped, *(whole[:end] for end in range(len(whole)))):
        path.write_bytes(damaged)
        with pytest.raises(state_file.Unusable):
            state_file.read(path, ORIGIN)
