"""One key's loads neither stop nor starve another's requests."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest

from corral.config.settings import load_settings
from corral.errors import Unavailable
from corral.pool import load_queue
from corral.pool.pool import Pool
from tests.tiny_models import write_model
from tests.tiny_server import bearer, serve_tiny

pytestmark = pytest.mark.thorough


class Request:
    """It keeps its model busy from the time that it gets it until it is ended."""

    def __init__(self, pool, caller, model):
        self.served = asyncio.Event()
        self._task = asyncio.create_task(self._run(pool, caller, model))

    async def _run(self, pool, caller, model):
        with suppress(Unavailable):  # Some are still waiting when the pool stops.
            await pool.choose(model, caller=caller)
            self.served.set()
            await asyncio.Future()

    async def end(self):
        self._task.cancel()
        await asyncio.wait([self._task])


class Harness:
    def __init__(self, pool):
        self.pool = pool

    async def serve(self, caller, model):
        request = Request(self.pool, caller, model)
        await request.served.wait()
        return request

    async def queue(self, caller, model):
        request = Request(self.pool, caller, model)
        await until(lambda: self.instance(model).status.phase == "loading")
        await self.instance(model).summary()
        return request

    def instance(self, model):
        return self.pool.named(model).instance

    @property
    def loaded(self):
        return {model.name for model in self.pool.listed() if model.loaded}


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


@pytest.fixture
def pool_of(tmp_path):
    table = f'source = "{write_model(tmp_path, "llama")}"\nload_on_startup = false\nn_threads = 1'
    # Tables that load alike would share a worker, so each has a batch size of its own.
    (config := tmp_path / "corral.toml").write_text(
        "".join(f"[models.{name}]\n{table}\nn_batch = {ord(name)}\n" for name in "abcd")
    )

    @asynccontextmanager
    async def pool_of(max_loaded):
        flags = {"home": tmp_path, "max_loaded": max_loaded, "ctx_size": 64, "parallel": 1}
        pool = Pool(load_settings([], flags, config, {}))
        try:
            async with asyncio.timeout(60):
                await pool.start()
                yield Harness(pool)
        finally:
            await pool.stop()

    return pool_of


def test_a_key_cannot_make_others_wait_for_its_own_endless_request(pool_of):
    async def scenario():
        async with pool_of(1) as server:
            endless = await server.serve("ann", "a")
            newcomer = await server.queue("ann", "b")
            await until(lambda: server.instance("a").leases.is_draining)
            anns_next = Request(server.pool, "ann", "a")
            await (await server.serve("bob", "a")).end()
            await endless.end()
            await newcomer.served.wait()
            assert not anns_next.served.is_set()

    asyncio.run(scenario())


def test_keys_take_turns_to_load_and_an_abandoned_load_evicts_nothing(pool_of):
    async def scenario():
        async with pool_of(1) as server:
            first = await server.serve("cat", "a")
            abandoned = await server.queue("ann", "b")
            await until(lambda: server.instance("a").leases.is_draining)
            await abandoned.end()
            await until(lambda: server.instance("b").status.phase == "unloaded")
            await (await server.serve("cat", "a")).end()

            anns = [await server.queue("ann", model) for model in "bc"]
            bobs = await server.queue("bob", "d")
            await first.end()
            await anns[0].served.wait()
            await anns[0].end()
            await bobs.served.wait()
            assert not anns[1].served.is_set()

    asyncio.run(scenario())


def test_a_load_takes_whichever_place_comes_free(pool_of):
    async def scenario():
        async with pool_of(2) as server:
            oldest = await server.serve("ann", "a")
            await server.serve("bob", "b")
            newcomer = await server.queue("cat", "c")
            await until(lambda: server.instance("b").leases.is_draining)
            await oldest.end()
            await newcomer.served.wait()
            await server.serve("bob", "b")
            assert server.loaded == {"b", "c"}

    asyncio.run(scenario())


def test_a_load_that_gets_no_place_in_time_lets_the_busy_model_go_on(pool_of, monkeypatch):
    async def scenario():
        async with pool_of(1) as server:
            await server.serve("bob", "a")
            monkeypatch.setattr(load_queue, "EVICTION_TIMEOUT_SECONDS", 0.1)
            with pytest.raises(
                Unavailable, match="needs the place of another, which was still busy"
            ):
                await server.pool.choose("b")
            await server.serve("bob", "a")

    asyncio.run(scenario())


def test_a_key_displaces_its_own_idle_model_before_anothers(pool_of):
    async def scenario():
        async with pool_of(2) as server:
            for caller, model in (("bob", "a"), ("ann", "b"), ("ann", "c")):
                await (await server.serve(caller, model)).end()
            assert server.loaded == {"a", "c"}

    asyncio.run(scenario())


def test_among_several_keys_only_an_admin_key_loads_and_unloads(tmp_path):
    with serve_tiny(tmp_path, "--api-key", "ann", "--api-key", "bob") as server:
        server.http.headers.update(bearer("ann"))
        for path in ("/models/load", "/models/unload"):
            assert server.refusal(path, 403, model="chat")["code"] == "admin_key_required"
