"""The commands' arguments. Each imports its work only when it runs, so that `--help` is quick."""

import functools
import io
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec

import typer
from typer import Argument, Option

from corral.cli.output import printable
from corral.errors import CorralError

if TYPE_CHECKING:
    from corral.config.settings import Settings

P = ParamSpec("P")

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def command(function: Callable[P, None]) -> Callable[P, None]:
    """Add a command that reports a failure in one line."""

    @functools.wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> None:
        try:
            return function(*arguments, **options)
        except CorralError as error:
            cause = error.message
        except BrokenPipeError:
            raise  # Typer ends quietly, as `corral list | head` should.
        except OSError as error:
            cause = ": ".join(map(str, filter(None, (error.strerror or error, error.filename))))
        typer.echo(f"corral: {printable(cause)}", err=True)
        raise typer.Exit(1)

    return app.command(function.__name__.removesuffix("_"))(run)


def _settings(config: Path | None) -> "Settings":
    from corral.config.settings import load_settings

    return load_settings([], {}, config)


def _run(work: Coroutine[Any, Any, None]) -> None:
    import uvloop

    uvloop.run(work)


def _stored_names(incomplete: str) -> list[str]:
    from corral.store.names import stored_models

    try:
        models = stored_models(_settings(None).home)
    except CorralError:
        return []
    return [model.name for model in models if model.name.startswith(incomplete)]


AsJson = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Config = Annotated[Path | None, Option(help="TOML file, for per-model settings too.")]
Url = Annotated[str | None, Option(help="The server.", show_default="that of the settings")]
Key = Annotated[str | None, Option(help="The server's key.", show_default="that of the settings")]
_MODEL = "A name from the settings or from `corral list`, or a source."
Model = Annotated[str, Argument(help=_MODEL, autocompletion=_stored_names)]
ModelOrFirst = Annotated[
    str | None, Argument(help=_MODEL, autocompletion=_stored_names, show_default="the first")
]


@app.callback()
def corral() -> None:
    """An OpenAI-compatible inference server for local models."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A reply may hold what the terminal cannot show.
        sys.stdout.reconfigure(errors="replace")


@command
def serve(
    context: typer.Context,
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="[NAME=]SOURCE...",
            help="A GGUF file, a Hugging Face repository or a folder; SOURCE:Q4_K_M picks the "
            "weight type. With none, three small starter models: chat, embed and rerank.",
        ),
    ] = None,
    host: Annotated[
        str | None, Option(help="Address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, Option(help="Port to listen on.", show_default="8080")] = None,
    api_key: Annotated[
        list[str] | None, Option(help="A key that clients may send. Repeat it for several.")
    ] = None,
    admin_key: Annotated[str | None, Option(help="The key for loading and unloading.")] = None,
    allow_keyless: Annotated[
        bool | None, Option("--allow-keyless", help="Serve beyond loopback with no key.")
    ] = None,
    log_format: Annotated[str | None, Option(help="text or json.", show_default="text")] = None,
    ctx_size: Annotated[
        int | None, Option(help="Most tokens in one sequence.", show_default="automatic")
    ] = None,
    kv_size: Annotated[
        int | None, Option(help="Tokens held for all sequences together.", show_default="automatic")
    ] = None,
    parallel: Annotated[
        int | None, Option(help="Most sequences that run at once.", show_default="automatic")
    ] = None,
    cache_disk: Annotated[
        str | None,
        Option(help="Keep long prompts on disk, up to this size (1GiB).", show_default="off"),
    ] = None,
    cors_origin: Annotated[
        list[str] | None, Option(help="An origin whose web pages may use the server, or *.")
    ] = None,
    max_loaded: Annotated[
        int | None, Option(help="Most models in memory at once.", show_default="as many as fit")
    ] = None,
    keep_alive: Annotated[
        str | None, Option(help="How long an idle model of the store stays.", show_default="5m")
    ] = None,
    config: Config = None,
) -> None:
    """Serve models over HTTP. Each option is also a variable, such as CORRAL_PORT."""
    from corral.api.server import run
    from corral.config.settings import Settings, load_settings
    from corral.logs import start_logging

    # Each option above is the setting of its name. A repeatable one is empty if it was not given.
    given = context.params.items()
    flags = {name: value for name, value in given if name in Settings.model_fields and value != ()}
    settings = load_settings(sources or [], flags, config)
    start_logging(settings.log_level, settings.log_format)
    run(settings)


@command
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
    """Chat in the terminal, with or without a running server."""
    from corral.cli import chat

    with chat.server_for(model, config, url, api_key) as (client, name):
        chat.chat(client, name, " ".join(prompt or ()), system)


@command
def pull(
    sources: Annotated[
        list[str],
        Argument(help="A Hugging Face repository, a folder or a GGUF file; :Q4_K_M picks a type."),
    ],
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """Bring models into the store, for a server to load on first use."""
    from corral.cli import store

    _run(store.pull(sources, _settings(config), as_json))


@command
def list_(config: Config = None, as_json: AsJson = False) -> None:
    """List the models in the store."""
    from corral.cli import store

    store.list_models(_settings(config), as_json)


@command
def show(model: Model, config: Config = None, as_json: AsJson = False) -> None:
    """Say what a model is, what it can do and whether it fits."""
    from corral.cli import store

    _run(store.show(model, _settings(config), as_json))


@command
def rm(
    models: Annotated[
        list[str], Argument(help="Names from `corral list`.", autocompletion=_stored_names)
    ],
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """Take models out of the store. Your own files stay."""
    from corral.cli import store

    _run(store.remove(models, _settings(config), as_json))


@command
def ps(
    url: Url = None, api_key: Key = None, config: Config = None, as_json: AsJson = False
) -> None:
    """List the models that the running server has in memory."""
    from corral.cli import client

    with client.connect(_settings(config), url, api_key) as server:
        client.ps(server, as_json)


@command
def devices(as_json: AsJson = False) -> None:
    """List the devices that models can run on."""
    from corral.cli import store

    _run(store.devices(as_json))


@command
def bench(
    model: ModelOrFirst = None,
    batch: Annotated[
        list[int] | None,
        Option(min=1, max=255, help="Sequences at once. Repeat it.", show_default="1, 4, 16"),
    ] = None,
    prompt_tokens: Annotated[int, Option(min=1, max=2**20, help="In each prompt.")] = 128,
    output_tokens: Annotated[int, Option(min=2, max=2**20, help="In each reply.")] = 32,
    repeats: Annotated[int, Option(min=1, max=1000, help="Runs to take the median of.")] = 3,
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """Measure prompt and generation speed, by batch size."""
    from corral.cli import bench

    sizes = sorted(set(batch or (1, 4, 16)))
    trials = [bench.Trial(size, prompt_tokens, output_tokens) for size in sizes]
    _run(bench.bench(model, trials, repeats, _settings(config), as_json))
