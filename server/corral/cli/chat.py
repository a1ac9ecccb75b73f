"""`chat` and `run`: a conversation in the terminal, with the running server or a private one."""

import importlib
import json
import os
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Annotated, Any

import httpx
import uvloop
from typer import Argument, Option

from corral.cli.arguments import Config, Key, ModelOrFirst, Url, settings_from
from corral.cli.client import card_of, connect, read_json
from corral.cli.output import note, printable
from corral.cli.private_server import is_served, private_server
from corral.cli.store import pull_and_tell, resolve, what_to_pull
from corral.config.settings import Settings
from corral.config.sources import Repository
from corral.errors import CorralError, InvalidRequest, ModelError, NotFound, Unauthorized
from corral.store.names import find_stored

_QUOTES = '"""'
_HELP = (
    f"/clear starts afresh, {_QUOTES} encloses several lines, Ctrl-C stops a reply, /bye leaves."
)
_NAME_OR_PATH = re.compile(r"[\w.:/@+=-]+|[.~]*/.*|.*\.gguf", re.ASCII)
_LONGEST_NAME_BYTES = 255
_PROMPT_HINT = 'Without a model, quote a prompt of two words or more: corral chat "Name a fruit"'

Prompt = Annotated[
    list[str] | None, Argument(help="Get one reply and leave. Piped text is added to it.")
]
System = Annotated[str | None, Option(help="Instructions for the model.")]


class Chat:
    def __init__(self, client: httpx.Client, model: str | None, system: str | None) -> None:
        self._client = client
        self._model = model
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening

    def converse(self) -> None:
        importlib.import_module("readline")  # It gives `input` editing keys and a history.
        note(_HELP)
        with suppress(EOFError):
            while (text := _read_message()) not in ("/bye", "/exit"):
                if text == "/clear":
                    self._messages = self._opening
                elif text in ("/?", "/help"):
                    note(_HELP)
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
                    note(reasoning, end="")
                if more := choice["delta"].get("content"):
                    if has_reasoned and not words:
                        note("\n")
                    words += more
                    print(printable(more), end="", flush=True)
                if choice["finish_reason"] == "length":
                    note("\nThe reply was cut short by a limit.", end="")
        finally:
            if words:
                print()
                self._messages = [*asked, {"role": "assistant", "content": words}]

    def _try_to_say(self, text: str) -> None:
        try:
            self.say(text)
        except CorralError as error:
            note(error.message)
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
    prompt: Prompt = None,
    system: System = None,
    url: Url = None,
    api_key: Key = None,
    config: Config = None,
) -> None:
    settings, words = settings_from(config), prompt or []
    with _running_server(settings, url, api_key) as client:
        if model and _is_prompt(model, settings, client):
            words, model = [model, *words], None
        elif model and (mistake := _why_not_a_model(model, settings, client)):
            raise CorralError(f"{mistake.message} {_PROMPT_HINT}")
        if client:
            _talk(client, model, " ".join(words), system)
            return
    with _own_server(model or next(iter(settings.models)), settings) as client:
        _talk(client, None, " ".join(words), system)


def run(
    model: Annotated[str, Argument(metavar="[NAME=]MODEL", help="A name, or a source.")],
    prompt: Prompt = None,
    system: System = None,
    url: Url = None,
    api_key: Key = None,
    config: Config = None,
) -> None:
    """A file or folder is pulled only if you name it, so that no server offers it unasked."""
    settings = settings_from(config)
    with _running_server(settings, url, api_key) as client:
        # Another machine's server has a store of its own, which a pull here would not reach.
        if not url and not _is_at_hand(model, settings, client):
            name, source = what_to_pull(model, settings)
            if name or isinstance(source, Repository):
                model = uvloop.run(pull_and_tell(source, name, settings)).model.name
        if client and (url or _is_at_hand(model, settings, client)):
            _talk(client, model, " ".join(prompt or ()), system)
            return
    with _own_server(model, settings) as client:
        _talk(client, None, " ".join(prompt or ()), system)


def _is_at_hand(name: str, settings: Settings, server: httpx.Client | None) -> bool:
    if server:
        return not _why_not_a_model(name, settings, server)
    stored = find_stored(name, settings.home)
    return bool(settings.table_of(name) or (stored and stored.pulled))


def _why_not_a_model(
    name: str, settings: Settings, server: httpx.Client | None
) -> CorralError | None:
    try:
        card_of(server, name) if server else resolve(name, settings)
    except (NotFound, ModelError) as error:
        return error
    except Unauthorized:
        raise
    except CorralError:
        pass  # The chat's own request reports any other refusal.
    return None


def _is_prompt(text: str, settings: Settings, server: httpx.Client | None) -> bool:
    """Whether the first argument names no model, and does not read as a mistyped name or path."""
    if _NAME_OR_PATH.fullmatch(text):
        return False
    is_long = "\n" in text or len(os.fsencode(text)) > _LONGEST_NAME_BYTES
    return is_long or bool(_why_not_a_model(text, settings, server))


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
def _running_server(
    settings: Settings, url: str | None, key: str | None
) -> Iterator[httpx.Client | None]:
    is_running = url or is_served(settings, key)
    with connect(settings, url, key) if is_running else nullcontext() as client:
        yield client


def _own_server(name: str, settings: Settings) -> AbstractContextManager[httpx.Client]:
    private = settings.only(name, resolve(name, settings))
    note(f"No running server has {name}, so it is loaded for this chat alone.")
    return private_server(private, secrets.token_hex())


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
        note("\nCtrl-D or /bye leaves.")
        return ""
