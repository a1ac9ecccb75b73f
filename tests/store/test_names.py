"""The names in the store, and which of them a server answers to."""

import asyncio
import json

import pytest

from corral.config.settings import load_settings
from corral.config.sources import Folder, GgufFile, Repository
from corral.errors import ModelError
from corral.pool.pool import Pool
from corral.store import names
from corral.store.catalog import Entry
from corral.store.fetch import fetch
from tests.store import tiny
from tests.store.pulling import pull, rm


def twins(folder, count):
    paths = [folder / str(number) / "model.gguf" for number in range(count)]
    for path in paths:
        path.parent.mkdir()
        path.touch()
    return paths


def pulled(folder):
    return {m.name: m.path for m in names.stored_models(folder / "home") if m.pulled}


def with_pool(folder, check, *sources, **flags):
    async def run():
        pool = Pool(load_settings(sources, {"home": folder / "home"} | flags, None, {}))
        try:
            check(pool)
        finally:
            await pool.stop()

    asyncio.run(run())


def test_a_name_stays_with_its_model_whatever_happens_to_the_others(tmp_path):
    given = {pull(tmp_path, path): path for path in twins(tmp_path, 12)}
    assert (len(given), next(iter(given))) == (12, "model")
    assert pulled(tmp_path) == given

    given["model"].unlink()
    assert [pull(tmp_path, path) for path in given.values() if path.exists()] == list(given)[1:]
    assert pulled(tmp_path) == given
    rm(tmp_path, "model")
    del given["model"]
    assert pulled(tmp_path) == given


def test_pulling_a_folder_again_takes_the_projector_that_it_has_gained(tmp_path):
    (path,) = twins(tmp_path, 1)
    pull(tmp_path, path.parent)
    (projector := path.with_name("mmproj.gguf")).touch()
    assert names.stored_model(pull(tmp_path, path.parent), tmp_path / "home").projector == projector


def in_format_1(source, home, path):
    """An entry as the first release wrote it, whether it was pulled or served."""
    entry = Entry(source, home)
    entry.folder.mkdir(parents=True, exist_ok=True)
    entry.write([path])
    record = entry.folder / "record.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 1}))
    return entry.folder


def test_a_store_of_format_1_opens_whole_and_keeps_its_names(tmp_path):
    home, (*old, new) = tmp_path / "home", twins(tmp_path, 4)
    paths = {in_format_1(GgufFile(path), home, path): path for path in old}
    first, second, third = sorted(paths)
    tuned = Folder(tiny.QWEN2.write(tmp_path / "tuned"), "F16")
    imported = fetch(tuned, tmp_path / "other-home")
    expected = {
        "model": paths[first],
        f"model-{second.name[-6:]}": paths[second],
        f"model-{third.name[-6:]}": paths[third],
        "tuned:F16": imported,
    }
    in_format_1(tuned, home, imported)
    assert pulled(tmp_path) == expected

    tiny.QWEN2.but(rope_theta=123.0).write(tuned.path)
    expected["tuned:F16"] = fetch(tuned, home)
    expected[pull(tmp_path, new)] = new
    rm(tmp_path, "model")
    del expected["model"]
    assert pulled(tmp_path) == expected


def test_damaged_names_offer_nothing_and_say_why(tmp_path):
    pull(tmp_path, *twins(tmp_path, 1))
    (tmp_path / "home/models/names.json").write_text("{")
    with pytest.raises(ModelError, match=r"names\.json is damaged"):
        pulled(tmp_path)

    def check(pool):
        assert list(pool.models) == ["a"]

    with_pool(tmp_path, check, "a=org/a")


def test_only_what_was_pulled_is_offered(tmp_path):
    private = tiny.QWEN2.write(tmp_path / "private")
    fetch(Folder(private), tmp_path / "home")

    def check(pool):
        assert [model.name for model in pool.listed()] == ["a"]
        assert [pool.find(name) for name in ("private", str(private))] == [None, None]
        pull(tmp_path, private)
        assert pool.find("private").name == "private"
        rm(tmp_path, "private")
        assert pool.find("private") is None

    with_pool(tmp_path, check, "a=org/a")


def test_a_repository_is_found_as_ollamas_clients_spell_it(tmp_path):
    (path,) = twins(tmp_path, 1)
    in_format_1(Repository("u/Pulled"), tmp_path / "home", path)
    spellings = {
        "u/r:Q4_K_M": ("hf.co/u/r:Q4_K_M", "huggingface.co/u/r:q4_k_m", "u/r:Q4_K_M:latest"),
        "u/r": ("hf.co/u/r:latest", "hf.co/u/r", "u/r:latest"),
        "u/Pulled": ("hf.co/u/Pulled:latest", "hf.co/u/pulled"),
        "chat": ("chat:latest", "hf.co/u/named"),
    }

    def check(pool):
        for name, others in spellings.items():
            assert {pool.find(other).name for other in others} == {name}
        assert pool.find("hf.co/u/r:Q8_0") is None

    with_pool(tmp_path, check, "hf.co/u/r:Q4_K_M", "hf.co/u/r:latest", "chat=u/named")
    assert names.stored_model("hf.co/u/Pulled:latest", tmp_path / "home").name == "u/Pulled"


def test_the_store_is_read_only_when_it_has_changed(tmp_path, monkeypatch):
    first, second = twins(tmp_path, 2)
    pull(tmp_path, first)
    reads, read = [], names.stored_models

    def check(pool):
        name = pull(tmp_path, second)
        monkeypatch.setattr(names, "stored_models", lambda home: reads.append(home) or read(home))
        for _ in range(3):
            found = [pool.find(each) for each in ("a:latest", "model:latest", name, "unknown")]
            assert found == [*pool.listed(), None]
        assert len(reads) == 1

    with_pool(tmp_path, check, "a=org/a")
