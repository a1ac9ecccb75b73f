"""Changing the store over HTTP: pulling, copying and deleting models.

A request names a Hugging Face repository or a pulled model. It is never read as a path.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from corral.config.access import is_loopback
from corral.config.sources import LATEST, Repository, parse_repository, repository_key
from corral.errors import Forbidden, InvalidRequest, ModelError, NotFound
from corral.modelinfo.footprint import PROCESS_BYTES
from corral.pool import pulls
from corral.pool.eviction import Needs
from corral.pool.fit import Fit, fit_of
from corral.protocol import Device
from corral.service.context import RequestContext
from corral.service.runtime import Runtime
from corral.service.storage_errors import storage_errors
from corral.store import names
from corral.store.reports import Preview
from corral.store.reports import Report as Report

LONGEST_NAME = 1000

_log = logging.getLogger(__name__)


class ModelStore:
    def __init__(self, runtime: Runtime, context: RequestContext) -> None:
        self._runtime, self._context = runtime, context

    async def pull(self, text: str) -> AsyncIterator[Report]:
        """Pull `[NAME=]REPOSITORY`, or update the model of that name. Leaving off cancels it."""
        self._check_allowed()
        name, source = self._what_to_pull(text)
        reports: asyncio.Queue[Report | None] = asyncio.Queue()
        yield Report(f"Looking at {source.id}")
        async with self._runtime.pull_permits:
            work = pulls.pull(source, name, self._runtime.settings, reports.put_nowait)
            task = asyncio.create_task(work)
            task.add_done_callback(lambda _: reports.put_nowait(None))
            try:
                while report := await reports.get():
                    yield report
                _log.info("%s was pulled", (await task).model.name)
            finally:
                task.cancel()

    async def preview(
        self, text: str, devices: Callable[[], Awaitable[list[Device]]]
    ) -> tuple[str, Preview, Fit | None]:
        """The name and the files that `pull` would give, and whether the weights alone fit."""
        self._check_allowed()
        name, source = self._what_to_pull(text)
        async with self._runtime.preview_permits:
            try:
                found = await pulls.preview(source, self._runtime.settings.home)
            except ModelError as error:
                raise InvalidRequest(error.message, param="model") from error
        fit = None
        if found.weight_bytes is not None:
            least = found.weight_bytes + PROCESS_BYTES
            candidate = self._runtime.pool.candidate(str(source))
            fit = fit_of(candidate, Needs(least, least), await devices())
        return name or text, found, fit

    async def copy(self, name: str, new_name: str) -> None:
        self._check_allowed()
        model = self._pulled(name, "Give it further names with `aliases` in its table")
        home = self._runtime.settings.home
        with storage_errors("store of models", home):
            await asyncio.to_thread(names.add_name, model, self._free_name(new_name), home)

    async def delete(self, name: str) -> None:
        self._check_allowed()
        home = self._runtime.settings.home
        model = self._pulled(name, "Take it out of them")
        with storage_errors("store of models", home):
            if await asyncio.to_thread(names.drop_spare_name, model.name, home):
                return
        for configured in self._runtime.settings.models:
            files = self._runtime.pool.named(configured).instance.files
            if files and model.path in files.paths:
                message = f"The files of '{name}' are those of '{configured}', which is served."
                raise InvalidRequest(message, param="model")
        # A client that leaves must not stop the deletion halfway.
        await asyncio.shield(pulls.remove(model, home))
        _log.info("%s was deleted", model.name)

    @property
    def refusal(self) -> Forbidden | None:
        """Loading is open to a server's only key, but filling or emptying its disk is not."""
        settings = self._runtime.settings
        is_private = is_loopback(settings.host) and not any(settings.client_keys)
        if not (settings.admin_key or is_private):
            return Forbidden(
                "Pulling, copying and deleting need the admin key, and this server has none. Set "
                "admin_key, or run `corral pull`, `cp` or `rm` on its machine."
            )
        if not settings.serve_store:
            return Forbidden("This server has serve_store = false, so it has no models to manage.")
        return None

    def _check_allowed(self) -> None:
        if refusal := self.refusal:
            raise refusal
        if not self._context.admin:
            raise Forbidden("This needs the admin key.", code="admin_key_required")

    def _what_to_pull(self, text: str) -> tuple[str | None, Repository]:
        name, _, location = text.partition("=")
        if location and "://" not in name:
            return self._free_name(name), parse_repository(location)
        if configured := self._runtime.settings.table_of(text.removesuffix(LATEST)):
            return None, _repository_of(text, configured.source)
        if model := self._find(text):
            return model.name, _repository_of(text, model.source)
        source = parse_repository(text)
        # A client goes on to ask for the model by the name that it has pulled.
        return source.default_name, source

    def _find(self, name: str) -> names.Stored | None:
        stored = names.stored_models(self._runtime.settings.home)
        return names.find_by_name(name, [model for model in stored if model.pulled])

    def _pulled(self, name: str, way_out: str) -> names.Stored:
        if model := self._find(name):
            return model
        if self._runtime.pool.find(name):
            message = f"'{name}' was not pulled: the server's settings name it. {way_out}."
            raise InvalidRequest(message, param="model")
        message = f"The model '{name[:200]}' was not found among those that were pulled."
        raise NotFound(message, param="model", code="model_not_found")

    def _free_name(self, text: str) -> str:
        if self._runtime.settings.hides(name := names.checked_name(text)):
            raise InvalidRequest(f"The server's settings already name a model '{name}'.")
        return name


def _repository_of(name: str, source: str) -> Repository:
    if not repository_key(source):
        message = f"'{name}' is not from Hugging Face. Update it with `corral pull` on the server."
        raise InvalidRequest(message, param="model")
    return parse_repository(source)
