"""`launch`: starting a coding agent against the running server."""

import os
import shlex
import shutil
from typing import Annotated, Literal

import httpx
from typer import Argument, Option

from corral.cli.agents import AGENTS, Target
from corral.cli.arguments import Config, Key, Url, settings_from
from corral.cli.client import card_of, connect, own_key, read_json
from corral.cli.output import note, printable
from corral.errors import ConfigError, InvalidRequest

_NO_KEY = "none"
"""Agents insist on a key, and a server that has none takes any."""
_SERVER_KEYS = ("CORRAL_ADMIN_KEY", "CORRAL_API_KEY")


def launch(
    agent: Annotated[Literal["codex", "claude", "opencode"], Argument(help="The agent to start.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- ARGUMENTS...]", help="The agent's own.")
    ] = None,
    model: Annotated[
        str | None,
        Option("--model", "-m", help="A served model.", show_default="the first to chat"),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the command and its variables, and start nothing.")
    ] = False,
    url: Url = None,
    api_key: Key = None,
    config: Config = None,
) -> None:
    """It gets the address, the model and its context length. corral changes none of its files."""
    settings, (prepare, package, least_ctx_size) = settings_from(config), AGENTS[agent]
    if not (program := shutil.which(agent)) and not dry_run:
        raise ConfigError(f"{agent} is not installed. Get it with: npm install -g {package}")
    # An agent runs what a model tells it to, so it gets the admin key only if the user passes it.
    key = api_key or (None if url else own_key(settings)) or _NO_KEY
    with connect(settings, url, key) as client:
        target = _load(client, model or _first_to_chat(client), key)
        direct = {} if client.trust_env else _without_proxy(client.base_url.host)
    if target.ctx_size < least_ctx_size:
        note(
            f"{target.model} has a context of {target.ctx_size} tokens, and {agent} needs about "
            f"{least_ctx_size}. Serve it with a larger --ctx-size, or choose another with --model."
        )

    own_arguments, variables = prepare(
        target._replace(key="KEY") if dry_run else target, os.environ
    )
    command, variables = [agent, *own_arguments, *(arguments or ())], variables | direct
    if program and not dry_run:
        inherited = {name: value for name, value in os.environ.items() if name not in _SERVER_KEYS}
        os.execve(program, command, inherited | variables)
    assignments = (f"{name}={shlex.quote(value)}" for name, value in variables.items())
    print(printable(" \\\n".join([*assignments, shlex.join(command)])))


def _first_to_chat(client: httpx.Client) -> str:
    for card in read_json(client.get("/v1/models"))["data"]:
        if "chat" in card.get("capabilities", ()):
            return str(card["id"])
    raise InvalidRequest("The server has no model that can chat. `corral pull` one.")


def _load(client: httpx.Client, name: str, key: str) -> Target:
    """A model's context length is settled only when it loads."""
    if card_of(client, name)["status"] != "ready":
        note(f"Loading {name}.")
    # An empty request in Ollama's API loads a model, and needs no admin key.
    read_json(client.post("/api/generate", json={"model": name, "stream": False}))
    shown = read_json(client.post("/api/show", json={"model": name}))
    if "tools" not in shown["capabilities"]:
        raise InvalidRequest(f"The model '{name}' cannot chat. Choose another with --model.")
    ctx_size = shown["model_info"][f"{shown['details']['family']}.context_length"]
    url = str(client.base_url).rstrip("/")
    return Target(url, key, name, ctx_size, sees_images="vision" in shown["capabilities"])


def _without_proxy(host: str) -> dict[str, str]:
    """The variables that keep prompts for the settings' server away from a proxy."""
    present = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = present if present == "*" else ",".join(filter(None, (present, host)))
    return {"NO_PROXY": hosts, "no_proxy": hosts}
