"""What the service keeps for as long as the server runs, and shares among requests."""

import asyncio
from weakref import WeakKeyDictionary

from corral.config.settings import Settings
from corral.pool.children import DeviceList
from corral.pool.instance import Instance
from corral.pool.model import ServedModel
from corral.pool.pool import Pool
from corral.protocol import Status
from corral.renderer.client import Renderers, Template
from corral.renderer.messages import TemplateSource
from corral.service.dispatch import Dispatcher
from corral.service.keys import Keys
from corral.service.memory import ONE_OF_SEVERAL, ONLY_KEY, Ledger


class Runtime:
    """The HTTP server starts and stops it. Routes use it only through a `Service`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.keys = Keys(settings)
        self.renderers = Renderers()
        self.pool = pool = Pool(settings, self.renderers.check_template)
        self.start, self.begin_shutdown, self.stop = pool.start, pool.begin_shutdown, pool.stop
        self.dispatcher = Dispatcher(settings)
        self.ledger = Ledger(
            ONE_OF_SEVERAL if settings.several_keys else ONLY_KEY, pool.without_leases
        )
        self.devices = DeviceList()
        self.pending_reports: dict[Instance, asyncio.Task[Status]] = {}
        self._templates: WeakKeyDictionary[ServedModel, Template] = WeakKeyDictionary()

    async def __aenter__(self) -> None:
        await self.renderers.start()

    async def __aexit__(self, *_: object) -> None:
        await self.renderers.stop()
        await self.stop()

    def template(self, model: ServedModel) -> Template:
        source = TemplateSource.of(model.facts)  # The file may have changed between two loads.
        if model not in self._templates or self._templates[model].source != source:
            self._templates[model] = Template(self.renderers, source)
        return self._templates[model]
