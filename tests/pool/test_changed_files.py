"""Files that are replaced, overwritten or removed under a running server."""

import asyncio
import shutil

import gguf
import pytest

from corral.errors import ModelError
from corral.pool.files import ModelFiles
from corral.pool.headers import HeaderCache
from tests.store.pulling import pull, rm
from tests.support import serve_config, wait_for
from tests.tiny_models import write_adapter, write_model
from tests.tiny_server import ENDLESS, cards, streaming

CONFIG = """
ctx_size = 256
parallel = 2
drain_timeout = 60
[models.plain]
source = "plain.gguf"
n_threads = 1
[models.tuned]
source = "tuned.gguf"
n_threads = 1
load_on_startup = false
lora_list = [{source = "adapter.gguf"}]
"""


def _negate(tensors):
    tensors["blk.0.attn_v.weight"] *= -1


def _pool(writer):
    writer.add_pooling_type(gguf.PoolingType.LAST)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has two generators of one size, `old` and `new`, and an embedder."""
    folder = tmp_path_factory.mktemp("changes")
    write_model(folder, "llama").rename(folder / "old")
    write_model(folder, "llama", edit=_negate).rename(folder / "new")
    write_model(folder, "llama", extend=_pool).rename(folder / "embedder")
    write_adapter(folder, "adapter", seed=1)
    for name in ("plain.gguf", "tuned.gguf"):
        shutil.copy(folder / "old", folder / name)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve_config(folder, CONFIG) as server:
        yield server


@pytest.fixture(scope="module")
def expected(server, folder):
    """What each generator answers in a worker that has only ever seen its file."""
    answers = {}
    for name in ("new", "old"):
        server.post("/models/unload", model="plain")
        shutil.copy(folder / name, folder / "plain.gguf")
        answers[name] = answer(server, "plain")
    assert answers["old"] != answers["new"]
    return answers


def answer(server, model):
    body = {
        "prompt": "abc",
        "max_tokens": 3,
        "temperature": 0,
        "logprobs": 1,
        "cache_prompt": False,
    }
    (choice,) = server.post("/v1/completions", model=model, **body)["choices"]
    return choice["logprobs"]["token_logprobs"]


def move(source, target):
    shutil.copy(source, draft := target.with_name("draft"))
    draft.replace(target)


@pytest.mark.parametrize("put", [move, shutil.copy, shutil.copy2])
def test_the_file_that_is_there_is_the_one_that_answers(server, folder, expected, put):
    for name in ("new", "old"):
        put(folder / name, folder / "plain.gguf")
        assert answer(server, "plain") == expected[name]


def test_another_kind_of_model_takes_its_place(server, folder, expected):
    move(folder / "embedder", folder / "plain.gguf")
    assert cards(server)["plain"]["capabilities"] == ["embed"]
    assert server.post("/v1/embeddings", input="a")["model"] == "plain"
    refusal = server.refusal("/v1/completions", model="plain", prompt="a")
    assert "cannot complete" in refusal["message"]
    move(folder / "old", folder / "plain.gguf")
    assert answer(server, "plain") == expected["old"]


def test_half_a_copy_is_named_and_the_whole_is_served_at_once(server, folder, expected):
    (folder / "plain.gguf").write_bytes((folder / "new").read_bytes()[:-5000])
    for _ in range(6):
        refusal = server.refusal("/v1/completions", 503, model="plain", prompt="a")
        assert "plain.gguf is truncated" in refusal["message"]
    shutil.copy(folder / "new", folder / "plain.gguf")
    assert answer(server, "plain") == expected["new"]


def test_a_reply_ends_with_the_cause_when_its_weights_are_overwritten(server, folder, expected):
    move(folder / "old", folder / "plain.gguf")
    with streaming(server, "plain") as lines:
        with (folder / "plain.gguf").open("r+b") as file:
            file.write((folder / "new").read_bytes())
        assert "model_changed" in list(lines)[-1]
    assert answer(server, "plain") == expected["new"]


def test_an_adapter_that_changes_is_loaded_again(server, folder):
    before = answer(server, "tuned")
    write_adapter(folder, "adapter", seed=2)
    after = answer(server, "tuned")
    server.post("/models/unload", model="tuned")
    assert before != after == answer(server, "tuned")


def test_a_pulled_name_follows_its_file_and_ends_with_rm(server, folder, expected):
    for place in "ab":
        (folder / place).mkdir()
        shutil.copy(folder / "old", folder / place / "mine.gguf")
    pull(folder, "a/mine.gguf")
    assert answer(server, "mine") == expected["old"]
    move(folder / "new", folder / "a/mine.gguf")
    assert answer(server, "mine") == expected["new"]
    rm(folder, "mine")
    assert pull(folder, "b/mine.gguf") == "mine"
    assert answer(server, "mine") == expected["old"]

    workers = len(server.workers)
    with streaming(server, "mine", body=ENDLESS | {"max_tokens": 400}) as lines:
        rm(folder, "mine")
        server.refusal("/v1/completions", 404, model="mine", prompt="a")
        assert list(lines)[-1] == "data: [DONE]"
    wait_for(lambda: len(server.workers) == workers - 1)


def test_every_file_of_a_model_counts_towards_its_version(tmp_path):
    names = ["m-00001-of-00002.gguf", "mmproj.gguf", "lora.gguf", "d-00001-of-00002.gguf"]
    model, projector, adapter, draft = (tmp_path / name for name in names)
    files, voice = ModelFiles(model, projector, [adapter], draft), ModelFiles(tmp_path / "v.onnx")
    for name in (*names, "m-00002-of-00002.gguf", "d-00002-of-00002.gguf", "v.onnx.json"):
        before = files.version(), voice.version()
        (tmp_path / name).touch()
        assert (files.version(), voice.version()) != before


def test_a_header_is_read_once_for_each_version_even_if_it_is_damaged():
    reads = []

    def read():
        reads.append(None)
        raise ModelError("It is damaged.")

    async def ask():
        cache = HeaderCache(read)
        for version in (("a",), ("a",), ("b",)):
            asked = (cache.get(version) for _ in range(20))
            errors = await asyncio.gather(*asked, return_exceptions=True)
            assert {error.message for error in errors} == {"It is damaged."}

    asyncio.run(ask())
    assert len(reads) == 2
