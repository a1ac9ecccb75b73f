"""The names that a server answers to: those of its settings, and those of the store."""

import logging
from pathlib import Path

from corral.config.sources import LATEST, repository_key
from corral.errors import ConfigError, ModelError
from corral.pool.files import ModelFiles
from corral.pool.instance import Instance, PoolContext
from corral.pool.model import ServedModel
from corral.store import names

_log = logging.getLogger(__name__)


class Registry:
    def __init__(self, context: PoolContext) -> None:
        self.configured = _configured_models(context)
        self.pulled: dict[str, ServedModel] = {}
        """The store's pulled models, as of the last time that it was read."""
        self.removed: list[Instance] = []
        """The models that have left the store, and may still be finishing their requests."""
        self._context = context
        self._aliases: dict[str, ServedModel] = {}
        """The store's names for the files of configured models. They are not listed."""
        self._stored: list[names.Stored] = []
        self._revision: object = ()
        """The revision of the store that `_stored` is from, or None if the last read failed."""
        self.read_store()

    def find(self, name: str) -> ServedModel | None:
        """As in Ollama, `name` and `name:latest` are the same, unless both exist."""
        if model := self.configured.get(name):
            return model
        self.refresh()
        other = name.removesuffix(LATEST) if name.endswith(LATEST) else name + LATEST
        known = self.configured | self.pulled | self._aliases
        if model := known.get(name) or known.get(other):
            return model
        if key := repository_key(name):
            spellings = list(known.items())  # Earlier ones take precedence.
            if self._context.settings.serve_store:
                spellings += [(each.settings.source, each) for each in self.configured.values()]
            return next((each for text, each in spellings if repository_key(text) == key), None)
        return None

    def refresh(self) -> None:
        """Read the store again if a model has been pulled or removed. Checking costs two stats."""
        settings = self._context.settings
        if settings.serve_store and names.revision(settings.home) != self._revision:
            self.read_store()

    def read_store(self) -> None:
        if self._context.settings.serve_store:
            self._update_stored(self._context.settings.home)
        served = {
            model.instance.files.path: model
            for model in reversed(self.configured.values())
            if model.instance.files
        }
        before, self.pulled, self._aliases = self.pulled, {}, {}
        for stored in self._stored:
            if stored.name in self.configured:
                continue
            if same := served.get(stored.path):
                self._aliases[stored.name] = same
            else:
                self.pulled[stored.name] = self._model_of(stored, before.pop(stored.name, None))
        for instance in (model.instance for model in before.values()):
            instance.leases.pin(False)
            instance.leases.keep_for(0)
            self.removed.append(instance)
        self.removed = [each for each in self.removed if each.resident or each.leases.busy]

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

    def _model_of(self, stored: names.Stored, known: ServedModel | None) -> ServedModel:
        files = ModelFiles(stored.path, stored.projector)
        settings = self._context.settings.for_stored(stored.source)
        model = known or ServedModel(
            stored.name, Instance(stored.name, settings, self._context, files)
        )
        # If a worker has other files open than these, the next request replaces it.
        model.instance.files, model.created = files, int(stored.modified)
        return model


def _configured_models(context: PoolContext) -> dict[str, ServedModel]:
    instances = [Instance(name, each, context) for name, each in context.settings.models.items()]
    models = {each.name: ServedModel(each.name, each) for each in instances}
    for instance in instances:
        for name in dict.fromkeys(filter(None, (a.name for a in instance.settings.lora_list))):
            if name in models:
                raise ConfigError(f"An adapter and another model are both named {name}.")
            models[name] = ServedModel(name, instance, adapter=name)
    return models
