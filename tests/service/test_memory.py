"""Each key's share of the front's memory and threads."""

import asyncio
import threading
from random import Random

import pytest

from corral.errors import Busy, InvalidRequest, TooLarge
from corral.service import memory
from corral.service.threads import FairThreads

MIB = 2**20


async def simulate(random):
    ledger, claims = memory.Ledger(), []

    async def request():
        claims.append(claim := ledger.claim("ann"))
        try:
            for part in ("body", "items", "body", "prompt"):
                await claim.reserve(part, random.choice([0, 99, MIB, 9 * MIB, 90 * MIB]))
                *others, _ = sorted(
                    each.size for each in claims if each.size > memory.FREE_BYTES
                ) or [0]
                assert sum(others) <= memory.ONE_OF_SEVERAL.requests
                for _ in range(random.randrange(9)):
                    await asyncio.sleep(0)
        finally:
            claim.close()

    requests = [asyncio.create_task(request()) for _ in range(100)]
    for leaver in random.sample(requests, 20):
        await asyncio.sleep(0)
        leaver.cancel()
        assert ledger.claim("ann").try_reserve("body", memory.FREE_BYTES), "a small one never waits"
        (other := ledger.claim("bob")).try_reserve("body", memory.MOST_REQUEST_BYTES)
        assert other.size, "nor does another key"
        other.close()
    async with asyncio.timeout(30):
        await asyncio.wait(requests)
    assert not any(each.exception() for each in requests if not each.cancelled())
    assert ledger.claim("ann").try_reserve("body", memory.MOST_REQUEST_BYTES), "none is lost"


@pytest.mark.parametrize("seed", range(10))
def test_reservations_are_bounded_and_every_request_ends(seed):
    asyncio.run(simulate(Random(seed)))


def test_a_requests_parts_count_together():
    claim = memory.Ledger().claim("ann")
    claim.try_reserve("body", memory.MOST_REQUEST_BYTES)
    with pytest.raises(TooLarge, match="With its stored items"):
        claim.try_reserve("stored items", 1)


def test_a_keys_largest_reply_gives_way():
    async def evictions(*sizes, share=memory.ONE_OF_SEVERAL):
        ledger = memory.Ledger(share)
        claims = [ledger.claim(caller) for caller, _ in sizes]
        for claim, (_, size) in zip(claims, sizes, strict=True):
            claim.count_reply(size * MIB)
        return [claim.eviction and type(claim.eviction) for claim in claims]

    shared = evictions(("ann", 9), ("ann", 150), ("bob", 190), ("ann", 50))
    assert asyncio.run(shared) == [None, Busy, None, None]
    assert asyncio.run(evictions(("ann", 9), ("ann", 193))) == [None, InvalidRequest]
    only_key = evictions(*[("", 12)] * 64, ("", 193), share=memory.ONLY_KEY)
    assert asyncio.run(only_key) == [*[None] * 64, InvalidRequest]


def test_keys_take_turns_at_a_thread():
    threads, order, begin = FairThreads(1, "test"), [], threading.Event()
    ledger = memory.Ledger()

    async def work(caller):
        await threads.run(
            ledger.claim(caller).account, lambda: begin.wait() and order.append(caller)
        )

    async def flood():
        asyncio.get_running_loop().call_later(0.01, begin.set)
        await asyncio.gather(*map(work, "aaaaab"))

    asyncio.run(flood())
    assert "".join(order) == "abaaaa"
