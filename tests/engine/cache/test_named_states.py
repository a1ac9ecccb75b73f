"""Named states last: through upgrades, and through the writes of other callers."""

import hashlib
import os
import struct
import zlib
from array import array

import msgspec
import pytest

from corral.backends.llama import runtime
from corral.engine.cache import state_file
from corral.engine.cache.disk import DiskStateStore
from corral.engine.cache.state_file import Origin, StateFile
from corral.engine.cache.state_store import Prefix
from corral.protocol import Load
from corral.worker.load.fingerprint import origin_of
from tests.engine.probing import assert_scores_as_alone, cached, complete, random_tokens
from tests.support import serve_config
from tests.tiny_models import write_adapter, write_model

PROMPT = random_tokens(200)
ORIGIN = Origin("fingerprint", "model")
CONFIG = """
cache_disk = "64MiB"
[models]
plain = { source = "llama.gguf", n_threads = 1 }
hybrid = { source = "qwen35.gguf", n_threads = 1 }
base = { source = "llama.gguf", n_threads = 1, lora_list = [{name = "tuned", source = "one.gguf"}] }
"""


def first_fingerprint(model):
    """As corral computed it for its first state files."""
    settings = ("f16", "f16", "auto", True, None, None, None, None)
    facts = repr((model.stat().st_size, model.stat().st_mtime_ns)).encode()
    start = repr(("0.3.38 1.0.0-dev", None, settings)).encode()
    return hashlib.sha256(start + facts + model.read_bytes()[-(2**20) :]).hexdigest()


def write_first_format(path, fingerprint, scope, tokens, state):
    fields = {"format": 1, "fingerprint": fingerprint, "scope": scope, "tokens": tokens}
    header = msgspec.msgpack.encode(fields)
    lead = struct.pack("<II", len(header), zlib.crc32(header + state))
    path.write_bytes(b"corralKV" + lead + header + state)


def test_a_file_of_the_first_corral_opens_before_and_after_an_upgrade(tmp_path, monkeypatch):
    model, path = write_model(tmp_path, "llama"), tmp_path / "old.kv"
    write_first_format(path, first_fingerprint(model), "scope", PROMPT, b"state")
    for version, state in [("0.3.38 1.0.0-dev", b"state"), ("0.4.0 1.1.0", b"")]:
        monkeypatch.setattr(runtime, "version", lambda version=version: version)
        file = state_file.read(path, origin_of(Load(str(model))))
        assert (file.entry.scope, file.entry.tokens.tolist()) == ("scope", PROMPT)
        assert file.state == state
    with pytest.raises(state_file.Unusable, match="another model"):
        state_file.read(path, origin_of(Load(str(write_model(tmp_path, "gemma3")))))


def test_a_state_that_llama_cpp_rejects_is_refused_for_that_reason(tmp_path):
    llama, _ = write_model(tmp_path, "llama"), write_model(tmp_path, "qwen35")
    write_adapter(tmp_path, "one", seed=1)
    with serve_config(tmp_path, CONFIG) as server:
        complete(server, "plain", PROMPT, 0)
        server.post("/slots/0?action=save", model="plain", filename="cut")
        path, origin = tmp_path / "home/state/named/cut.kv", origin_of(Load(str(llama)))
        saved = state_file.read(path, origin)
        state_file.write(path, origin, saved._replace(state=saved.state[:100]))
        refusal = server.refusal("/slots/0?action=restore", model="plain", filename="cut")
        assert refusal["message"] == "Cannot restore 'cut': llama.cpp rejected its state."
        assert_scores_as_alone(server, "plain", PROMPT, complete(server, "plain", PROMPT, 6))


def test_states_are_computed_again_after_an_upgrade(tmp_path):
    llama, _ = write_model(tmp_path, "llama"), write_model(tmp_path, "qwen35")
    write_adapter(tmp_path, "one", seed=1)
    with serve_config(tmp_path, CONFIG) as server:
        for model in ("plain", "hybrid", "tuned"):
            complete(server, model, PROMPT, 0)
            server.post("/slots/0?action=save", model=model, filename=model)
    scope = hashlib.sha256(b"('', ())").hexdigest()
    old_prompt, old = random_tokens(200, seed=1), tmp_path / "home/state/named/old.kv"
    write_first_format(old, first_fingerprint(llama), scope, old_prompt, b"of no use now")

    upgrade = 'import llama_cpp\nllama_cpp.__version__ = "99"'
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nif 'corral.worker' in sys.orig_argv:\n    exec({upgrade!r})"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with serve_config(tmp_path, CONFIG, env={"PYTHONPATH": path}) as server:
        states = [(name, name, PROMPT) for name in ("plain", "hybrid", "tuned")]
        for model, name, prompt in [*states, ("plain", "old", old_prompt)]:
            restored = server.post("/slots/5?action=restore", model=model, filename=name)
            assert (restored["n_restored"], restored["n_read"]) == (200, 0)
            assert (
                server.post("/slots/5?action=save", model=model, filename="new")["n_saved"] == 200
            )
            reply = complete(server, model, [*prompt, 300], 6)
            assert cached(reply) == 200
            assert_scores_as_alone(server, model, [*prompt, 300], reply)
        refusal = server.refusal("/slots/0?action=restore", model="hybrid", filename="plain")
        assert "another model" in refusal["message"]


def state(token, size=50_000, caller=""):
    return StateFile(Prefix("scope", array("i", [token]), caller), bytearray(size), ())


def held(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*.kv"))


def test_the_largest_holder_loses_its_states_and_keeps_its_tokens(tmp_path):
    store = DiskStateStore(tmp_path, 220_000, ORIGIN)
    for token in range(4):
        store.save_named(f"s{token}", "ann", state(token))
    for token in range(2):
        store.save_named(f"s{token}", "bob", state(token))
    for owner in ("ann", "bob"):
        with pytest.raises(OSError, match="does not fit"):
            store.save_named("more", owner, state(9))
    hers = [store.read_named(f"s{token}", "ann") for token in range(4)]
    assert [file.entry.tokens[0] for file in hers] == [0, 1, 2, 3]
    assert [len(file.state) for file in hers] == [0, 0, 50_000, 50_000]
    assert all(store.read_named(f"s{token}", "bob").state for token in range(2))
    assert held(tmp_path) <= 220_000


def test_a_flood_of_prompts_replaces_only_its_own_files(tmp_path):
    store = DiskStateStore(tmp_path, 270_000, ORIGIN)
    store.save_named("operators", "", state(0))
    store.save_named("his", "bob", state(0, 20_000))
    for token, caller in enumerate(["bob", *["ann"] * 9]):
        store.put(*state(token, caller=caller)[:2])
        store.finish()
    assert sorted(entry.tokens[0] for entry in store.entries()) == [0, 8, 9]
    assert store.read_named("operators", "").state
    assert store.read_named("his", "bob").state
