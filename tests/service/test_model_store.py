import asyncio

from corral.config.settings import STARTER_MODELS, load_settings
from corral.pool import pulls
from corral.service import RequestContext, Runtime, Service
from corral.store.reports import Preview


def test_a_starter_models_name_stands_for_its_repository(tmp_path, monkeypatch):
    async def listing_of(source, _):
        return Preview([source.id], None, None)

    async def preview():
        runtime = Runtime(load_settings([], {"home": tmp_path}, None, {}))
        service = Service(runtime, RequestContext("preview", admin=True))
        try:
            return await service.store.preview("chat", service.models.devices)
        finally:
            await runtime.stop()

    monkeypatch.setattr(pulls, "preview", listing_of)
    _, found, _ = asyncio.run(preview())
    assert found.files == [STARTER_MODELS["chat"]]
