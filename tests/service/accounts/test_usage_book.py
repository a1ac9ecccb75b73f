"""Rate limits on a made-up clock, and usage whose file is shared or cannot be written."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.config.settings import load_settings
from corral.errors import ConfigError, Unauthorized
from corral.service import RequestContext, Runtime, Service
from corral.service.accounts.keys import Keys, caller_of
from corral.service.accounts.rate_limits import Bucket
from corral.service.accounts.usage import Counts, UsageBook, UsageQuery
from corral.service.accounts.usage_file import VERSION

ONE = Counts(1, 10, 2, 3)


def settings_of(home, **flags):
    return load_settings([], {"home": home, **flags}, None, {})


@given(st.integers(1, 1000), st.lists(st.tuples(st.floats(0, 30), st.integers(1, 300))))
def test_a_bucket_lets_through_its_limit_a_minute_and_says_when_to_return(limit, requests):
    now, spent = 0.0, 0
    bucket = Bucket("tokens", lambda: now)
    bucket.set_limit(limit)
    for pause, tokens in requests:
        now += pause
        if bucket.refusal():
            assert bucket.remaining == 0
            now += bucket.seconds_until_usable + 1e-6
        assert not bucket.refusal()
        assert spent < limit * (1 + now / 60)
        bucket.spend(tokens)
        spent += tokens
    now += bucket.seconds_until_full + 1e-6
    assert bucket.remaining == limit


def test_a_reload_does_not_refill_a_limit(tmp_path):
    settings = settings_of(tmp_path, keys={"ann": {"key": "a", "requests_per_minute": 1}})
    keys = Keys(settings)
    keys.limits_of(caller_of(b"a")).admit()
    keys.update(settings)
    assert keys.limits_of(caller_of(b"a")).requests.refusal()


def test_a_key_is_refused_while_the_reload_that_revokes_it_is_being_prepared(tmp_path):
    keys, callers = Keys(settings_of(tmp_path, api_key=["a", "b"])), (b"a", b"b")
    with keys.limited_to(settings_of(tmp_path, api_key=["b"])):
        assert [keys.admits(caller_of(each)) for each in callers] == [False, True]
    assert keys.admits(caller_of(b"a"))


@pytest.mark.parametrize("caller", ["", caller_of(b"former")])
def test_stored_work_of_a_revoked_key_gets_no_model(tmp_path, caller):
    async def choose():
        runtime = Runtime(settings_of(tmp_path, api_key=["present"]))
        try:
            await Service(runtime, RequestContext("stored", caller=caller)).models.choose("chat")
        finally:
            await runtime.stop()

    with pytest.raises(Unauthorized, match="revoked"):
        asyncio.run(choose())


def test_counts_wait_for_a_file_that_cannot_be_used_and_servers_add_up(tmp_path, caplog):
    def set_version(version):
        with closing(sqlite3.connect(tmp_path / "usage.sqlite3")) as connection:
            connection.execute(f"PRAGMA user_version = {version}")

    async def count():
        one, other = (UsageBook(tmp_path, Keys(settings_of(tmp_path))) for _ in range(2))
        other.add("", "chat", ONE)
        await other.flush()
        set_version(VERSION + 1)
        for _ in range(2):
            one.add("", "chat", ONE)
            await one.flush()
        set_version(VERSION)
        return await one.report(UsageQuery(by=["key"]))

    assert asyncio.run(count()) == [{"key": "keyless", **Counts(3, 30, 6, 9)._asdict()}]
    (record,) = caplog.records
    assert "a newer corral wrote the file" in record.message


def test_a_reload_does_not_drop_the_admin_key_of_a_keyless_server(tmp_path):
    async def reload():
        runtime = Runtime(settings_of(tmp_path, admin_key="ops"), lambda: settings_of(tmp_path))
        try:
            await asyncio.wait_for(runtime.reloader.reload(), 30)
        finally:
            await runtime.stop()

    with pytest.raises(ConfigError, match="No API key would be left"):
        asyncio.run(reload())
