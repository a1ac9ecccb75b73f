"""The HTTP client of a running server, and the commands `ps` and `stop`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any
from urllib.parse import quote

import httpx
from typer import Argument

from corral.cli.arguments import AsJson, Config, Key, Url, settings_from
from corral.cli.output import period, print_json, print_table, printable, size
from corral.config.settings import Settings
from corral.errors import CorralError, NotFound, Unauthorized, Unavailable

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class NoServer(Unavailable):
    """Nothing answers at the address."""


def own_key(settings: Settings) -> str | None:
    """The API key for a command to send. Where there are several, a named one is someone else's."""
    return next(iter(settings.api_key if settings.several_keys else settings.client_keys), None)


@contextmanager
def connect(
    settings: Settings, url: str | None, key: str | None, *, admin: bool = False
) -> Iterator[httpx.Client]:
    """The settings' key goes only to the settings' server, and through no proxy.

    `admin` prefers the settings' admin key to their other keys.
    """
    own = url is None
    if url is None:
        host = _ANY_ADDRESS.get(settings.host, settings.host)
        url = str(httpx.URL(scheme="http", host=host, port=settings.port))
        preferred = settings.admin_key if admin else None
        key = key or preferred or own_key(settings) or settings.admin_key
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {b"authorization": f"Bearer {key}".encode()} if key else {}
    timeout = httpx.Timeout(None, connect=10)  # A reply may wait for its model to load.
    try:
        with httpx.Client(
            base_url=url, headers=headers, timeout=timeout, trust_env=not own
        ) as client:
            yield client
    except httpx.ConnectError:
        raise NoServer(f"No server answers at {url}. Start one with: corral serve") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Unavailable(f"The connection to {url} failed: {error}") from None


def read_json(response: httpx.Response) -> Any:
    """The response's body. Raises the server's own message if it refused the request."""
    response.read()
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise Unauthorized("The API key is missing or wrong. Give yours with --api-key.")
    try:
        body = response.json()
        if response.is_success:
            return body
        error = body["error"]  # In Ollama's API it is only the message.
        message, code = (
            (error, None) if isinstance(error, str) else (error["message"], error["code"])
        )
    except (ValueError, LookupError, TypeError):
        message = f"{response.url} answered {response.status_code}, and not as corral does."
        code = None
    raise (NotFound if code == "model_not_found" else CorralError)(message, code=code)


def card_of(client: httpx.Client, name: str) -> Any:
    """A model's entry in `/v1/models`. Raises `NotFound` if the server has no such name."""
    # Dots are escaped too, or `..` in a name would be read as a step in the URL's path.
    return read_json(client.get(f"/v1/models/{quote(name, safe='').replace('.', '%2E')}"))


def stop(
    models: Annotated[list[str], Argument(help="Names from `corral ps`.")],
    url: Url = None,
    api_key: Key = None,
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """Their requests get time to finish, and the next request loads them again."""
    with connect(settings_from(config), url, api_key, admin=True) as client:
        cards = [card_of(client, name) for name in models]  # No model stops if a name is wrong.
        for card in cards:
            read_json(client.post("/models/unload", json={"model": card["id"]}))
            if not as_json:
                outcome = "was not loaded" if card["status"] == "unloaded" else "is stopped"
                print(printable(f"{card['id']} {outcome}."))
    if as_json:
        print_json([{"name": c["id"], "was_loaded": c["status"] != "unloaded"} for c in cards])


def ps(
    url: Url = None, api_key: Key = None, config: Config = None, as_json: AsJson = False
) -> None:
    with connect(settings_from(config), url, api_key) as client:
        cards = read_json(client.get("/models"))["data"]
        slots = {each["model"]: each for each in read_json(client.get("/status"))["models"]}
        devices = read_json(client.get("/v1/devices"))["data"]
    running = [
        {
            "name": card["id"],
            "size": card["meta"]["size"],
            "devices": [each["device_name"] for each in devices if card["id"] in each["models"]],
            "n_ctx": card["meta"].get("n_ctx") or None,
            "active": slots[card["id"]]["active_slots"],
            "queued": slots[card["id"]]["queued_requests"],
            "pinned": card["pinned"],
            "expires_at": card["expires_at"],
        }
        for card in cards
        if card["id"] in slots and "meta" in card
    ]
    if as_json:
        print_json(running)
        return
    header = ("NAME", "SIZE", "DEVICES", "CONTEXT", "ACTIVE", "QUEUED", "STAYS")
    print_table(map(_row, running), header=header)


def _row(model: dict[str, Any]) -> tuple[object, ...]:
    loaded = size(model["size"]), "+".join(model["devices"]), model["n_ctx"] or "-"
    return model["name"], *loaded, model["active"], model["queued"], _stay(model)


def _stay(model: dict[str, Any]) -> str:
    if model["expires_at"]:
        return period(model["expires_at"] - time.time())
    if model["pinned"]:
        return "pinned"
    return "while in use" if model["active"] or model["queued"] else "until room is needed"
