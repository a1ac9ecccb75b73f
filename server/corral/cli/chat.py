"""`chat`: a conversation in the terminal, with the running server or with one of its own."""

import importlib
import json
import secrets
import sys
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
from typer import Argument, Option

from corral.cli.arguments import Config, Key, ModelOrFirst, Url
from corral.cli.client import NoServer, connect, read_json
from corral.cli.output import printable
from corral.cli.store import resolve
from corral.config.settings import Settings, load_settings
from corral.errors import CorralError, InvalidRequest

_QUOTES = '"""'
_HELP = (
    f"/clear starts afresh, {_QUOTES} encloses several lines, Ctrl-C stops a reply, /bye leaves."
)


class Chat:
    def __init__(self, client: httpx.Client, model: str | None, system: str | None) -> None:
        self._client = client
        self._model = model
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening

    def converse(self) -> None:
        importlib.import_module("readline")  # It gives `input` editing keys and a history.
        _note(_HELP)
        with suppress(EOFError):
            while (text := _read_message()) not in ("/bye", "/exit"):
                if text == "/clear":
                    self._messages = self._opening
                elif text in ("/?", "/help"):
                    _note(_HELP)
                elif text:
                    self._try_to_say(text)

    def say(self, text: str) -> None:
        """Prints the reply as it comes. Whatever was printed stays in the conversation."""
        asked, words = [*self._messages, {"role": "user", "content": text}], ""
        has_reasoned = False
        try:
            for choice in self._choices(asked):
                if reasoning := choice["delta"].get("reasoning_content"):
                    has_reasoned = True
                    _note(reasoning, end="")
                if more := choice["delta"].get("content"):
                    if has_reasoned and not words:
                        _note("\n")
                    words += more
                    print(printable(more), end="", flush=True)
                if choice["finish_reason"] == "length":
                    _note("\nThe reply was cut short by a limit.", end="")
        finally:
            if words:
                print()
                self._messages = [*asked, {"role": "assistant", "content": words}]

    def _try_to_say(self, text: str) -> None:
        try:
            self.say(text)
        except CorralError as error:
            _note(error.message)
        except KeyboardInterrupt:
            pass  # The connection has closed, which stops the work.
        print()

    def _choices(self, messages: list[dict[str, str]]) -> Iterator[Any]:
        body = json.dumps({"model": self._model, "messages": messages, "stream": True})
        with self._client.stream("POST", "/v1/chat/completions", content=body) as response:
            if not response.is_success:
                read_json(response)
            for chunk in _chunks(response):
                if "error" in chunk:
                    raise CorralError(chunk["error"]["message"])
                yield from chunk["choices"]


def chat(
    model: ModelOrFirst = None,
    prompt: Annotated[
        list[str] | None, Argument(help="Get one reply and leave. Piped text is added to it.")
    ] = None,
    system: Annotated[str | None, Option(help="Instructions for the model.")] = None,
    url: Url = None,
    api_key: Key = None,
    config: Config = None,
) -> None:
    with server_for(model, config, url, api_key) as (client, name):
        _talk(client, name, " ".join(prompt or ()), system)


def _talk(client: httpx.Client, model: str | None, prompt: str, system: str | None) -> None:
    """Words on the command line or from a pipe get one reply. Without any, it converses."""
    conversation, typing = Chat(client, model, system), sys.stdin.isatty()
    piped = "" if typing else sys.stdin.buffer.read().decode("utf-8-sig", "replace").strip()
    if text := "\n\n".join(filter(None, (prompt, piped))):
        conversation.say(text)
    elif typing:
        conversation.converse()
    else:
        raise InvalidRequest("There is nothing to send. Give a prompt, or run this in a terminal.")


@contextmanager
def server_for(
    model: str | None, config: Path | None, url: str | None, key: str | None
) -> Iterator[tuple[httpx.Client, str | None]]:
    """A client of the running server, or else of a private one, and the model's name there."""
    settings = load_settings([], {}, config)
    if url or _is_served(settings, key):
        with connect(settings, url, key) as client:
            yield client, model
    else:
        with _own_server(model or next(iter(settings.models)), settings, config) as client:
            yield client, None


def _is_served(settings: Settings, key: str | None) -> bool:
    with suppress(NoServer), connect(settings, None, key) as client:
        client.get("/health")
        return True
    return False


@contextmanager
def _own_server(name: str, settings: Settings, config: Path | None) -> Iterator[httpx.Client]:
    from corral.api.server import run_in_background

    key = secrets.token_hex()
    private = load_settings([], {"host": "127.0.0.1", "port": 0, "api_key": key}, config)
    private = private.only(name, resolve(name, settings))
    _note(f"No server is running, so {name} is loaded for this chat alone.")
    port, serving = run_in_background(private)
    with connect(private.model_copy(update={"port": port}), None, key) as client:
        while not serving.done() and not _is_ready(client):
            wait([serving], timeout=0.05)
        if serving.done():
            serving.result()
        yield client


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):  # A server that failed to start raises its own error.
        return client.get("/health").is_success
    return False


def _chunks(response: httpx.Response) -> Iterator[Any]:
    """`iter_lines` is avoided, as it also splits at characters that JSON may hold (U+2028)."""
    unread = b""
    for data in response.iter_bytes():
        *events, unread = (unread + data).split(b"\n\n")
        yield from (json.loads(each[6:]) for each in events if each.startswith(b"data: {"))


def _read_message() -> str:
    try:
        text = input(">>> ").strip()
        if not text.startswith(_QUOTES):
            return text
        text = text.removeprefix(_QUOTES)
        while not text.rstrip().endswith(_QUOTES):
            text += "\n" + input("... ")
        return text.rstrip().removesuffix(_QUOTES).strip()
    except KeyboardInterrupt:
        _note("\nCtrl-D or /bye leaves.")
        return ""


def _note(text: str, end: str = "\n") -> None:
    """Print on stderr, so that a pipe gets only the replies."""
    typer.secho(printable(text) + end, dim=True, nl=False, err=True)
