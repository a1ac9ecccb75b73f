import asyncio
from random import Random

import pytest

from corral.service.admission import Admission

PARALLEL, MOST = 4, 30


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


async def simulate(random):
    admission, jobs = Admission(PARALLEL, several_keys=True), {}
    for _ in range(400):
        if random.random() < 0.6:
            key = random.choices("abc", [20, 2, 1])[0]
            if list(jobs.values()).count(key) == MOST:
                continue
            entering = asyncio.create_task(admission.enter(key, random.randint(1, 3), key))
            await settle()
            assert entering.done() or key in jobs.values(), "a newcomer never waits"
            jobs[entering] = key
        elif jobs:
            job = random.choice(list(jobs))
            if not job.cancel():
                random.choice([job.result().finish_sequence, job.result().release])()
            await settle()
            if job.cancelled() or not job.result().sequences:
                del jobs[job]
        held = sum(job.result().sequences for job in jobs if job.done())
        assert sorted(admission.waiting) == sorted(jobs[job] for job in jobs if not job.done())
        assert not admission.waiting or held >= 2 * PARALLEL, "the worker is kept full"
        assert held <= 5 * PARALLEL + 6


@pytest.mark.parametrize("seed", range(10))
def test_permits_are_bounded_fair_and_never_lost(seed):
    asyncio.run(simulate(Random(seed)))
