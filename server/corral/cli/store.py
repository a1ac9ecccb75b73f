"""`pull`, `list`, `cp`, `rm` and `devices`, none of which needs a server."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Argument

from corral.cli.arguments import AsJson, Config, Model, StoredModels, settings_from
from corral.cli.output import note, period, print_json, print_table, size
from corral.config.model import ModelSettings
from corral.config.settings import STARTER_MODELS, Settings
from corral.config.sources import Repository, Source, parse_source, split_name
from corral.config.spelling import meant
from corral.errors import ModelError
from corral.pool import pulls
from corral.pool.children import list_devices
from corral.pool.files import ModelFiles
from corral.protocol import Summary
from corral.store.names import (
    Stored,
    add_name,
    checked_name,
    drop_spare_name,
    find_by_name,
    find_stored,
    stored_model,
    stored_models,
)


async def pull(
    sources: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]SOURCE...",
            help="A Hugging Face repository, a folder, a GGUF file, or the name of a model to "
            "update. SOURCE:Q4_K_M picks the weight type.",
        ),
    ],
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """A server loads them on first use."""
    settings, cards = settings_from(config), []
    for name, source in [what_to_pull(text, settings) for text in sources]:
        model, updated = await pull_and_tell(source, name, settings)
        cards.append(_card(model, settings) | {"updated": updated})
        if not as_json:
            print(f"{model.name} is {'updated' if updated else 'ready'}.")
    if as_json:
        print_json(cards)


def what_to_pull(argument: str, settings: Settings) -> tuple[str | None, Source]:
    """Read `[NAME=]SOURCE`. A model's name stands for its source, unless it is also a path."""
    given, text = split_name(argument)
    name = checked_name(given) if given else None
    with suppress(ModelError):
        if not isinstance(source := parse_source(text, Path.cwd()), Repository):
            return name, source
    if stored := find_by_name(text, (m for m in stored_models(settings.home) if m.pulled)):
        name, text = name or stored.name, stored.source
    elif table := settings.table_of(text):
        text = table.source
    return name, _parse(text, settings)


async def pull_and_tell(source: Source, name: str | None, settings: Settings) -> pulls.Pulled:
    before = find_by_name(name, stored_models(settings.home)) if name else None
    pulled = await pulls.pull(source, name, settings)
    _tell_of_clashes(pulled.model, before, settings)
    return pulled


def copy(
    model: Model,
    name: Annotated[str, Argument(help="The new name.")],
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """The files are not copied, and stay until its last name is removed."""
    settings, name = settings_from(config), checked_name(name)
    stored = stored_model(model, settings.home)
    before = find_by_name(name, stored_models(settings.home))
    add_name(stored, name, settings.home)
    copied = stored_model(name, settings.home)
    _tell_of_clashes(copied, before, settings)
    if as_json:
        print_json(_card(copied, settings))
    else:
        print(f"{name} is ready.")


def _tell_of_clashes(model: Stored, before: Stored | None, settings: Settings) -> None:
    """`before` is the model that had the name until now."""
    if settings.hides(model.name):
        note(f"A server whose settings name a model {model.name} serves that one instead.")
    if before and before.folder != model.folder:
        note(f"{before.name} was the name of {before.source}, which is still in the store.")


def list_models(config: Config = None, as_json: AsJson = False) -> None:
    settings = settings_from(config)
    models = stored_models(settings.home)
    cards = [_card(model, settings) for model in models]
    if as_json:
        print_json(cards)
        return
    rows = (
        (
            model.name,
            card.get("weight_type", "damaged" if model.path.exists() else "missing"),
            size(card["size"]),
            ", ".join(card.get("capabilities", ())),
            f"{period(time.time() - model.modified)} ago" if model.pulled else "no",
        )
        for model, card in zip(models, cards, strict=True)
    )
    print_table(rows, header=("NAME", "TYPE", "SIZE", "CAN", "PULLED"))


async def remove(names: StoredModels, config: Config = None, as_json: AsJson = False) -> None:
    home, removed = settings_from(config).home, []
    # Every name is checked before anything is removed.
    models = {stored_model(text, home).name: text for text in names}
    for name, text in models.items():
        if not (model := find_stored(name, home)):
            continue  # It has just gone, with another of its names.
        # A source stands for the model with all of its names.
        is_spare = bool(find_by_name(text, [model])) and drop_spare_name(name, home)
        freed = 0 if is_spare else await pulls.remove(model, home)
        kept = [str(path) for path in model.files if path.exists()]
        removed.append({"name": name, "freed": freed, "kept": kept})
        if as_json:
            continue
        if is_spare:
            print(f"Removed the name {name}. The model has another, so it stays.")
            continue
        print(f"Removed {name}, which freed {size(freed)}.")
        for path in kept:
            print(f"Kept {path}, which corral did not fetch for this model alone.")
    if as_json:
        print_json(removed)


async def devices(as_json: AsJson = False) -> None:
    found = await list_devices()
    if as_json:
        print_json(msgspec.to_builtins(found))
        return
    rows = (
        (d.name, d.kind, d.backend, size(d.total_memory), size(d.free_memory), d.description)
        for d in found
    )
    print_table(rows, header=("NAME", "KIND", "BACKEND", "MEMORY", "FREE", "DESCRIPTION"))


def resolve(name: str, settings: Settings) -> ModelSettings:
    """The settings for `name`: a configured model, a model in the store, or else a source."""
    if table := settings.table_of(name):
        return table
    if stored := find_stored(name, settings.home):
        own = settings.for_stored(str(stored.path))  # Its source may have been deleted.
        projector = str(stored.projector) if stored.projector else None
        return own.model_copy(update={"mmproj": projector})
    return settings.for_stored(str(_parse(name, settings)))


def is_starter(name: str, settings: Settings) -> bool:
    """Whether the settings have this name only because they name no model of their own."""
    return name in settings.models and settings.models[name].source == STARTER_MODELS.get(name)


def _parse(text: str, settings: Settings) -> Source:
    try:
        return parse_source(text, Path.cwd())
    except ModelError:
        stored = [model.name for model in stored_models(settings.home)]
        if likely := meant(text, [*settings.models, *stored]):
            raise ModelError(f"There is no model named {text}. Did you mean {likely}?") from None
        raise


def _card(model: Stored, settings: Settings) -> dict[str, Any]:
    modified = datetime.fromtimestamp(model.modified, UTC).isoformat(timespec="seconds")
    card = {
        "name": model.name,
        "source": model.source,
        "path": str(model.path),
        "size": sum(path.stat().st_size for path in model.files if path.exists()),
        "pulled_at": modified if model.pulled else None,
    }
    try:
        summary = ModelFiles(model.path, model.projector).summary(settings.for_stored(model.source))
    except ModelError as error:
        return card | {"error": error.message}
    return card | facts_of(summary)


def facts_of(summary: Summary) -> dict[str, object]:
    return {
        "architecture": summary.architecture,
        "weight_type": summary.weight_type,
        "n_params": summary.parameters or None,
        "n_ctx_train": summary.trained_ctx_size or None,
        "n_embd": summary.dimensions or None,
        "capabilities": summary.abilities,
    }
