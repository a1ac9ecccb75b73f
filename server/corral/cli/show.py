"""`show`: what a model is, from its files and from the running server."""

from typing import Any

from corral import system
from corral.cli.arguments import AsJson, Config, Key, Model, Url, settings_from
from corral.cli.client import card_of, connect, read_json
from corral.cli.output import print_json, print_table, size
from corral.cli.store import facts_of, is_starter, resolve
from corral.config.settings import Settings
from corral.errors import CorralError, ModelError, Unauthorized
from corral.pool.children import free_on_gpus
from corral.pool.eviction import Needs
from corral.pool.files import ModelFiles

Facts = dict[str, Any]

_SECONDS_FOR_SERVER = 10


async def show(
    model: Model,
    url: Url = None,
    api_key: Key = None,
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    settings = settings_from(config)
    served = _ask_server(model, settings, url, api_key)
    # A running server has its own idea of a name such as `chat`, unless the settings give one.
    is_the_servers = served and (url or not _is_known_here(model, settings))
    facts = served if is_the_servers else await _read_files(model, settings, served)
    if as_json:
        print_json(facts)
    else:
        print_table(row for row in _rows(facts).items() if row[1])  # A voice has only some of them.


def _is_known_here(name: str, settings: Settings) -> bool:
    try:
        own = resolve(name, settings)
        return not is_starter(name, settings) and bool(ModelFiles.find(own, settings.home))
    except ModelError:
        return False


def _ask_server(name: str, settings: Settings, url: str | None, key: str | None) -> Facts:
    """Empty if no server has the model. With `url`, that is an error."""
    try:
        with connect(settings, url, key) as client:
            client.timeout = _SECONDS_FOR_SERVER
            card = card_of(client, name)
            shown = read_json(client.post("/api/show", json={"model": name}))
            address = str(client.base_url).rstrip("/")
    except CorralError as error:
        if url or (isinstance(error, Unauthorized) and not _is_known_here(name, settings)):
            raise
        return {}
    details, about = shown["details"], shown["model_info"]
    return {
        "name": card["id"],
        "architecture": details["family"],
        "weight_type": details["quantization_level"],
        "parameter_size": details["parameter_size"],
        "n_params": about["general.parameter_count"] or None,
        "n_ctx_train": card.get("meta", {}).get("n_ctx_train") or None,
        "n_embd": about[f"{details['family']}.embedding_length"] or None,
        "size": card.get("meta", {}).get("size"),
        "capabilities": card.get("capabilities", []),
        "server": {"url": address, "status": card["status"], "n_ctx": card.get("max_input_tokens")},
    }


async def _read_files(name: str, settings: Settings, served: Facts) -> Facts:
    own = resolve(name, settings)
    if not (files := ModelFiles.find(own, settings.home)):
        raise ModelError(f"{name} is not on this machine. Get it with: corral pull {own.source}")
    summary, server = files.summary(own), served.get("server")
    free = system.free_memory() + sum(await free_on_gpus(own))
    needed = Needs.of(own, summary).least
    return {
        "name": name,
        "path": str(files.path),
        **facts_of(summary),
        "parameter_size": summary.parameter_size,
        "size": summary.size,
        "memory_needed": needed or summary.least_memory,
        "memory_free": free,
        # A loaded model has taken its own memory out of what is free.
        "fits": needed <= free or bool(server and server["status"] == "ready"),
        "chat_template": summary.chat_template,
        "server": server,
    }


def _rows(facts: Facts) -> dict[str, object]:
    weights = facts["weight_type"], facts["size"] and size(facts["size"])
    return {
        "File": facts.get("path"),
        "Architecture": facts["architecture"],
        "Parameters": facts["n_params"] and facts["parameter_size"],
        "Weights": ", ".join(filter(None, weights)),
        "Context": facts["n_ctx_train"] and f"{facts['n_ctx_train']} tokens",
        "Dimensions": facts["n_embd"],
        "Can": ", ".join(facts["capabilities"]),
        "Fits": "fits" in facts and _verdict(facts),
        "Server": facts["server"] and _on_server(facts["server"]),
    }


def _verdict(facts: Facts) -> str:
    needed, free = size(facts["memory_needed"]), size(facts["memory_free"])
    return f"{'yes' if facts['fits'] else 'no'}: it needs at least {needed}, and {free} is free"


def _on_server(server: Facts) -> str:
    context = f", with a context of {server['n_ctx']} tokens" if server["n_ctx"] else ""
    return f"{server['status']} at {server['url']}{context}"
