"""What the service keeps for as long as the server runs, and shares among requests."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

from corral.config.settings import Settings
from corral.pool.children import DeviceList
from corral.pool.files import ModelFiles
from corral.pool.instance import Instance
from corral.pool.leases import Notifier
from corral.pool.model import ServedModel
from corral.pool.pool import Pool
from corral.protocol import Devices, ListDevices, ReportStatus, Status
from corral.renderer.client import Renderers, Template
from corral.renderer.messages import TemplateSource
from corral.service.accounts.keys import Keys, revoked
from corral.service.accounts.usage import UsageBook
from corral.service.context import RequestContext
from corral.service.dispatch import Dispatcher
from corral.service.memory import ONE_OF_SEVERAL, ONLY_KEY, Ledger, Share
from corral.service.read_ahead import ReadAhead
from corral.service.reloading import Reloader
from corral.service.status.polls import Polls

_MOST_PULLS = 4
"""Each pull has a process, and an import takes much memory. Further pulls wait for a permit."""


class Runtime:
    """The HTTP server starts and stops it. Routes use it only through a `Service`."""

    def __init__(self, settings: Settings, reread: Callable[[], Settings] | None = None) -> None:
        self.settings = settings
        """The settings in force. A reload replaces them, so they are not to be kept."""
        self.reconfigured = Notifier()
        self.started = asyncio.Event()
        self.reloader = Reloader(self, reread or (lambda: settings))
        self.keys = Keys(settings)
        self.usage = UsageBook(settings.home, self.keys)
        self.renderers = Renderers()
        self.pool = pool = Pool(settings, self.renderers.check_template)
        self.begin_shutdown = pool.begin_shutdown
        self.dispatcher = Dispatcher(settings, self.usage)
        self.ledger = Ledger(_share(settings), pool.without_leases)
        self.read_ahead = ReadAhead(pool)
        self.pull_permits = asyncio.Semaphore(_MOST_PULLS)
        self.preview_permits = asyncio.Semaphore(_MOST_PULLS)
        self.devices = DeviceList()
        self.statuses = Polls(ReportStatus, Status)
        self.workers_devices = Polls(ListDevices, Devices)
        self.leasing: dict[asyncio.Task[object], RequestContext] = {}
        """The requests that are asking the pool for a model, by their tasks."""
        self._templates: WeakKeyDictionary[Instance, Template] = WeakKeyDictionary()

    async def __aenter__(self) -> None:
        await self.renderers.start()

    async def __aexit__(self, *_: object) -> None:
        await self.read_ahead.stop()
        await self.renderers.stop()
        await self.stop()

    async def start(self) -> None:
        await self.pool.start()
        self.started.set()

    async def stop(self) -> None:
        self.reloader.cancel_loads()
        await self.pool.stop()
        await self.usage.flush()

    def configure(self, settings: Settings, files: Mapping[str, ModelFiles]) -> None:
        """This neither waits nor fails, so that no request sees half of a change."""
        self.settings = self.dispatcher.settings = settings
        self.pool.configure(settings, files)
        self.ledger.share = _share(settings)
        for caller in self.keys.update(settings):
            self.ledger.evict_all(caller, revoked())
        logging.getLogger().setLevel(settings.log_level.upper())
        self.reconfigured.notify()

    def template(self, model: ServedModel) -> Template:
        source = TemplateSource.of(model.facts)  # The file may have changed between two loads.
        if not (template := self._templates.get(model.instance)) or template.source != source:
            template = self._templates[model.instance] = Template(self.renderers, source)
        return template


def _share(settings: Settings) -> Share:
    return ONE_OF_SEVERAL if settings.several_keys else ONLY_KEY
