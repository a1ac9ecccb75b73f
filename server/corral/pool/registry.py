"""The names that a server answers to: those of its settings, and those of the store."""

import logging
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from corral.config.patterns import matches
from corral.config.sources import LATEST, repository_key
from corral.errors import ModelError
from corral.pool.configured import configured_models, instance_for
from corral.pool.feed import StatusFeed
from corral.pool.files import ModelFiles
from corral.pool.instance import Instance, PoolContext
from corral.pool.model import ServedModel
from corral.pool.pulls import after_updates
from corral.store import names

_log = logging.getLogger(__name__)


class Retirement(NamedTuple):
    names: frozenset[str]
    """The names that the instance last had."""
    since: float


class Registry:
    def __init__(self, context: PoolContext) -> None:
        self.configured: dict[str, ServedModel] = {}
        self.pulled: dict[str, ServedModel] = {}
        """The store's pulled models, as of the last time that it was read."""
        self.retired: WeakKeyDictionary[Instance, Retirement] = WeakKeyDictionary()
        """The instances that no name leads to, for as long as any request may still use them."""
        self._store_names: dict[str, ServedModel] = {}
        """The store's names for the files of configured models. They are not listed."""
        self._stored: list[names.Stored] = []
        self._revision: object = ()
        """The revision of the store that `_stored` is from, or None if the last read failed."""
        self.configure(context, {})

    def configure(self, context: PoolContext, files: Mapping[str, ModelFiles]) -> None:
        """Follow the context's settings. `files` are those of new instances, by their `loading`."""
        self._context, before = context, self.configured
        self.configured = configured_models(context, before, files)
        aliases = [(alias, model) for model in self.configured.values() for alias in model.aliases]
        self._aliases = {alias: model for alias, model in aliases if "*" not in alias}
        self._patterns = [(alias, model) for alias, model in aliases if "*" in alias]
        self._patterns.sort(key=lambda each: -len(each[0]))
        self.read_store()
        self._retire(before.values())

    def find(self, name: str) -> ServedModel | None:
        """As in Ollama, `name` and `name:latest` are the same, unless both exist."""
        self.refresh()
        if model := self.configured.get(name) or self._aliases.get(name):
            return model
        other = name.removesuffix(LATEST) if name.endswith(LATEST) else name + LATEST
        known = self.configured | self.pulled | self._store_names | self._aliases
        if model := known.get(name) or known.get(other) or self._of_repository(name, known):
            return model
        return next((model for alias, model in self._patterns if matches(alias, name)), None)

    def refresh(self) -> None:
        """Read the store again if a model was pulled, updated or removed. It costs two stats."""
        if names.revision(self._context.settings.home) != self._revision:
            self.read_store()

    def read_store(self) -> None:
        home = self._context.settings.home
        if self._context.settings.serve_store:
            self._update_stored(home)
        else:
            self._stored, self._revision = [], names.revision(home)
        for instance in dict.fromkeys(model.instance for model in self.configured.values()):
            if instance.files:
                instance.files = after_updates(instance.files, instance.settings, home)
        served = {
            model.instance.files.path: model
            for model in reversed(self.configured.values())
            if model.instance.files
        }
        before, self.pulled, self._store_names = self.pulled, {}, {}
        by_entry: dict[Path, list[names.Stored]] = {}
        for stored in self._stored:
            if stored.name in self.configured or stored.name in self._aliases:
                continue
            if same := served.get(stored.path):
                self._store_names[stored.name] = same
            else:
                by_entry.setdefault(stored.folder, []).append(stored)
        by_loading: dict[str, dict[str, ServedModel]] = {}
        for name, model in before.items():
            by_loading.setdefault(model.settings.loading, {})[name] = model
        for copies in by_entry.values():
            self.pulled |= self._models_of(copies, by_loading)
        self._retire(before.values())

    def _of_repository(self, name: str, known: dict[str, ServedModel]) -> ServedModel | None:
        if not (key := repository_key(name)):
            return None
        spellings = list(known.items())  # Earlier ones take precedence.
        if self._context.settings.serve_store:
            spellings += [(each.settings.source, each) for each in self.configured.values()]
        return next((each for text, each in spellings if repository_key(text) == key), None)

    def _retire(self, former: Iterable[ServedModel]) -> None:
        """Let the instances that have lost all of their names leave when their requests end."""
        models = self.configured | self.pulled
        in_use = {model.instance for model in models.values()}
        gone = [model for model in former if model.instance not in in_use]
        for instance in dict.fromkeys(model.instance for model in gone):
            had = frozenset(model.name for model in gone if model.instance is instance)
            self.retired[instance] = Retirement(had, time.monotonic())
            instance.leases.set_defaults(0, pinned=False)
            instance.leases.restore_defaults()
            if successor := models.get(instance.name):  # The status of that name is now another's.
                instance.context.feed.publish(instance.name, successor.instance.status)
                instance.context = instance.context._replace(feed=StatusFeed())

    def _update_stored(self, home: Path) -> None:
        previous, self._revision = self._revision, names.revision(home)
        try:
            self._stored = [model for model in names.stored_models(home) if model.pulled]
        except ModelError as error:
            _log.warning("The models of the store are not served. %s", error)
            self._stored = []
        except OSError as error:  # This may pass, so the models stay and the next lookup retries.
            if previous is not None:
                _log.warning("The store could not be read. %s", error)
            self._revision = None

    def _models_of(
        self, copies: list[names.Stored], before: Mapping[str, dict[str, ServedModel]]
    ) -> dict[str, ServedModel]:
        """The names of one entry of the store share an instance. `before` is keyed by `loading`."""
        stored = copies[0]
        files = ModelFiles(stored.path, stored.projector)
        settings = self._context.settings.for_stored(stored.source)
        known = before.get(settings.loading, {})
        earlier = next((model.instance for model in known.values()), None)
        instance = instance_for({stored.name: settings}, self._context, earlier, files)
        # If a worker has other files open than these, the next request replaces it.
        instance.files = files
        models = {
            c.name: known.get(c.name) or ServedModel(c.name, settings, instance) for c in copies
        }
        for model in models.values():
            model.created = int(stored.modified)
        return models
