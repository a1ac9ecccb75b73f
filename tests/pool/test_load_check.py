"""The check that a pool's owner makes of each model that loads."""

import asyncio

import psutil
import pytest

from corral.config.settings import load_settings
from corral.errors import ModelError, Unavailable
from corral.pool.pool import Pool
from tests.tiny_models import TEMPLATE, write_model

pytestmark = pytest.mark.thorough


def test_a_model_that_fails_the_check_is_never_loaded_and_its_worker_ends(tmp_path):
    source = str(write_model(tmp_path, "llama"))
    settings = load_settings([source], {"home": tmp_path, "ctx_size": 64}, None, {})
    seen = []

    async def refuse(facts):
        seen.append((facts.chat_template, pool.named("llama").loaded))
        raise ModelError("It is unsound.")

    async def start():
        others = psutil.Process().children()
        with pytest.raises(Unavailable, match=r"'llama' could not be loaded\. It is unsound"):
            await pool.start()
        assert psutil.Process().children() == others
        await pool.stop()

    pool = Pool(settings, refuse)
    asyncio.run(start())
    assert seen == [(TEMPLATE, False)]
