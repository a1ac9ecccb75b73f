"""The pulled models of a server whose store changes, or cannot be read for a while."""

import asyncio
import errno
from pathlib import Path

import pytest

from corral.config.model import ModelSettings
from corral.config.settings import load_settings
from corral.config.sources import GgufFile
from corral.pool.pool import Pool
from corral.store.names import register


@pytest.fixture
def pull(tmp_path):
    def pull(name):
        (path := tmp_path / f"{name}.gguf").touch()
        register(GgufFile(path), path, None, tmp_path)

    return pull


def test_a_change_to_the_store_does_not_compare_each_model_with_every_other(
    tmp_path, monkeypatch, pull
):
    for number in range(20):
        pull(f"model{number}")
    pool = Pool(load_settings([], {"home": tmp_path}, None, {}))
    first, asked, loading = pool.named("model0"), [], ModelSettings.loading.fget
    monkeypatch.setattr(ModelSettings, "loading", property(lambda m: asked.append(m) or loading(m)))
    pull("new")
    assert pool.find("new")
    assert pool.find("model0") is first
    assert 0 < len(asked) < 100
    asyncio.run(pool.stop())


@pytest.mark.parametrize("unreadable", ["names.json", "record.json"])
def test_running_out_of_descriptors_loses_no_model(tmp_path, monkeypatch, caplog, pull, unreadable):
    def read_bytes(path, real=Path.read_bytes):
        if path.name == unreadable:
            raise OSError(errno.EMFILE, "Too many open files")
        return real(path)

    pull("old")
    pool = Pool(load_settings([], {"home": tmp_path}, None, {}))
    old = pool.named("old")
    pull("new")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", read_bytes)
        assert (pool.find("old"), pool.find("new")) == (old, None)
    assert pool.find("new")
    assert pool.find("old") is old
    assert len(caplog.records) == 1
    asyncio.run(pool.stop())
