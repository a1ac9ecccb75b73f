"""Reading the settings again, and putting them into force while requests go on."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING

from corral.config.settings import Settings
from corral.errors import ConfigError, ModelError
from corral.pool.files import ModelFiles
from corral.pool.model import ServedModel

if TYPE_CHECKING:
    from corral.service.runtime import Runtime

FIXED_AT_START = ("host", "port", "home", "cache_disk", "hang_timeout", "log_format")
"""The socket and the child processes hold these, so only a restart can change them."""

_FAULTS_OF_SETTINGS = ("model_load_failed", "insufficient_memory")

_log = logging.getLogger(__name__)


@dataclass
class Reloaded:
    """What a reload did. It names tables as `models.chat` and `keys.ann`, and gives no values."""

    added: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    restarting: list[str] = field(default_factory=list)
    """The models that get a new worker once their present requests have finished."""
    needs_restart: list[str] = field(default_factory=list)
    """The settings that keep their old values until the server is restarted."""
    failed: dict[str, str] = field(default_factory=dict)
    """Why each model that could not be loaded failed."""

    def __str__(self) -> str:
        parts = (f"{kind}: {', '.join(names)}" for kind, names in vars(self).items() if names)
        return "; ".join(parts).replace("needs_restart:", "needs a restart:") or "nothing changed"


class Reloader:
    """Reloads may overlap, so that one that downloads a model does not hold back the next."""

    def __init__(self, runtime: "Runtime", read: Callable[[], Settings]) -> None:
        self._runtime, self._read = runtime, read
        self._numbers = count(1)
        self._in_force = 0
        """The number of the newest reload that has taken effect."""
        self._loads: set[asyncio.Task[None]] = set()

    async def reload(self) -> Reloaded:
        """Raises `ConfigError`, and changes nothing, if the settings or their files are faulty."""
        runtime, number, report = self._runtime, next(self._numbers), Reloaded()
        try:
            settings = self._usable(await asyncio.to_thread(self._read), report)
            with runtime.keys.limited_to(settings):  # A download must not delay a revocation.
                await runtime.started.wait()
                files = await runtime.pool.prepare(settings)
        except (ConfigError, ModelError, OSError) as error:
            _log.error("%s", message := f"Nothing was reloaded. {error}")
            raise ConfigError(message, code="invalid_config") from error
        if number < self._in_force:
            return report
        self._in_force = number
        if loads := self._apply(settings, files, report):
            await asyncio.wait(loads)
        return report

    def cancel_loads(self) -> None:
        for load in self._loads:
            load.cancel()

    def _usable(self, settings: Settings, report: Reloaded) -> Settings:
        before = self._runtime.settings
        fixed = {name: getattr(before, name) for name in FIXED_AT_START}
        report.needs_restart = [name for name in fixed if getattr(settings, name) != fixed[name]]
        settings = settings.model_copy(update=fixed)
        # A file that has been emptied, or is half saved, must not open the server to everyone.
        loses_admin = before.admin_key and not settings.admin_key
        if (before.has_keys or loses_admin) and not (settings.has_keys or settings.allow_keyless):
            raise ConfigError(
                "No API key would be left, so anyone could use and manage the server. Keep one, or "
                "set allow_keyless = true."
            )
        settings.check_guarded()
        return settings

    def _apply(
        self, settings: Settings, files: Mapping[str, ModelFiles], report: Reloaded
    ) -> list[asyncio.Task[None]]:
        """Returns the loads that can begin at once. The others wait for requests to finish."""
        runtime, pool, before = self._runtime, self._runtime.pool, self._runtime.settings
        previous = dict(pool.models)
        runtime.configure(settings, files)
        _compare(before, settings, report)
        report.restarting = [name for name in pool.models if pool.is_restarting(name)]
        _log.log(logging.WARNING if report.needs_restart else logging.INFO, "Reloaded; %s", report)
        prompt = []
        for name, table in settings.models.items():
            old = previous.get(name)
            is_same = old and old.settings.load_on_startup and old.settings.loading == table.loading
            if table.load_on_startup and not is_same:
                self._loads.add(load := asyncio.create_task(self._load(name, old, report)))
                load.add_done_callback(self._loads.discard)
                prompt += [] if name in report.restarting else [load]
        return prompt

    async def _load(self, name: str, old: ServedModel | None, report: Reloaded) -> None:
        """A model that fails with its new settings goes back to those that it had."""
        runtime, table = self._runtime, self._runtime.settings.models.get(name)
        if not (table and (failure := await runtime.pool.try_load(name))):
            return
        report.failed[name] = failure.message
        is_current = runtime.settings.models.get(name) == table
        if old and not old.is_adapter and is_current and failure.code in _FAULTS_OF_SETTINGS:
            report.failed[name] += " It keeps its earlier settings."
            _log.error("%s: going back to its earlier settings", name)
            models = runtime.settings.models | {name: old.settings}
            files = {old.settings.loading: old.instance.fetched_files()}
            runtime.configure(runtime.settings.model_copy(update={"models": models}), files)
            if old.settings.load_on_startup:
                await runtime.pool.try_load(name)


def _compare(before: Settings, after: Settings, report: Reloaded) -> None:
    old, new = dict(_entries(before)), dict(_entries(after))
    report.added = [name for name in new if name not in old]
    report.changed = [name for name in new if name in old and new[name] != old[name]]
    report.removed = [name for name in old if name not in new]


def _entries(settings: Settings) -> Iterable[tuple[str, object]]:
    for name, value in settings:
        if isinstance(value, dict):
            yield from ((f"{name}.{table}", each) for table, each in value.items())
        else:
            yield name, value
