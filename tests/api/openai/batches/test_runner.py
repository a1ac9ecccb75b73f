"""The runner is the server's main task, so the server stops only when it does."""

import asyncio

from corral.api.app import create_app
from corral.api.openai.batches.runner import Runner
from corral.config.settings import load_settings
from corral.service import Runtime


def test_a_stop_is_not_lost_when_a_batch_ends_at_the_same_moment(tmp_path):
    async def run():
        runtime = Runtime(load_settings([], {}, None, {"CORRAL_HOME": str(tmp_path)}))
        runner = Runner(create_app(runtime))
        serving = asyncio.create_task(runner.serve())
        await asyncio.sleep(0.01)
        runner.wake()
        serving.cancel()
        await asyncio.wait([serving], timeout=5)
        await runtime.stop()
        return serving.cancelled()

    assert asyncio.run(run())
