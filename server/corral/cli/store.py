"""`pull`, `list`, `show`, `rm` and `devices`, none of which needs a server."""

import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Argument

from corral import system
from corral.cli.arguments import AsJson, Config, Model, StoredModels, settings_from
from corral.cli.output import period, print_json, print_table, size
from corral.config.model import ModelSettings
from corral.config.settings import Settings
from corral.config.sources import parse_source
from corral.errors import ModelError
from corral.pool.children import free_on_gpus, list_devices, run_store
from corral.pool.files import ModelFiles
from corral.protocol import Summary
from corral.store.names import Stored, find_stored, register, stored_model, stored_models


async def pull(
    sources: Annotated[
        list[str],
        Argument(help="A Hugging Face repository, a folder or a GGUF file; :Q4_K_M picks a type."),
    ],
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    settings, pulled = settings_from(config), []
    for text in sources:
        source = parse_source(text, Path.cwd())
        own = settings.for_stored(str(source))
        files = await ModelFiles.fetch(own, settings.home)
        files.summary(own)  # A damaged file is refused here.
        model = register(source, files.path, files.projector, settings.home)
        pulled.append(_card(model, settings))
        if not as_json:
            print(f"{model.name} is ready.")
    if as_json:
        print_json(pulled)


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


async def show(model: Model, config: Config = None, as_json: AsJson = False) -> None:
    name, settings = model, settings_from(config)
    own = resolve(name, settings)
    if not (files := ModelFiles.find(own, settings.home)):
        raise ModelError(f"{name} is not on this machine. Get it with: corral pull {own.source}")
    summary = files.summary(own)
    free = system.free_memory() + sum(await free_on_gpus(own))
    fits = summary.least_memory <= free
    if as_json:
        where = {"name": name, "path": str(files.path)}
        memory = {"memory_needed": summary.least_memory, "memory_free": free, "fits": fits}
        print_json(where | _facts(summary) | memory | {"chat_template": summary.chat_template})
        return
    verdict = f"it needs at least {size(summary.least_memory)}, and {size(free)} is free"
    rows = {
        "File": files.path,
        "Architecture": summary.architecture,
        "Parameters": summary.parameters and summary.parameter_size,
        "Weights": f"{summary.weight_type}, {size(summary.size)}",
        "Context": summary.trained_ctx_size and f"{summary.trained_ctx_size} tokens",
        "Dimensions": summary.dimensions,
        "Can": ", ".join(summary.abilities),
        "Fits": f"{'yes' if fits else 'no'}: {verdict}",
    }
    print_table(row for row in rows.items() if row[1])  # A Piper voice has only some of them.


async def remove(names: StoredModels, config: Config = None, as_json: AsJson = False) -> None:
    settings = settings_from(config)
    # Every name is checked before anything is removed.
    models = {model.name: model for model in (stored_model(name, settings.home) for name in names)}
    removed = []
    for name, model in models.items():
        freed = int(await run_store(str(model.folder), settings.home, "--remove"))
        kept = [str(path) for path in model.files if path.exists()]
        removed.append({"name": name, "freed": freed, "kept": kept})
        if not as_json:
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
    if name in settings.models:
        return settings.models[name]
    if stored := find_stored(name, settings.home):
        own = settings.for_stored(str(stored.path))  # Its source may have been deleted.
        projector = str(stored.projector) if stored.projector else None
        return own.model_copy(update={"mmproj": projector})
    return settings.for_stored(str(parse_source(name, Path.cwd())))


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
    return card | _facts(summary)


def _facts(summary: Summary) -> dict[str, object]:
    return {
        "architecture": summary.architecture,
        "weight_type": summary.weight_type,
        "n_params": summary.parameters or None,
        "n_ctx_train": summary.trained_ctx_size or None,
        "n_embd": summary.dimensions or None,
        "capabilities": summary.abilities,
    }
