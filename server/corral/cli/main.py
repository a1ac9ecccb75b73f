"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import functools
import io
import sys
from collections.abc import Callable
from typing import Annotated, ParamSpec

import typer
from typer import Argument, Option

from corral.cli import commands
from corral.cli.options import Config
from corral.cli.output import printable
from corral.errors import CorralError

P = ParamSpec("P")

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def command(function: Callable[P, None]) -> Callable[P, None]:
    """Add a command, whose failure is one line."""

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


@app.callback()
def corral() -> None:
    """An OpenAI-compatible inference server for local models."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A reply may hold what the terminal cannot show.
        sys.stdout.reconfigure(errors="replace")


@command
def serve(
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
        bool, Option("--allow-keyless", help="Serve beyond loopback with no key.")
    ] = False,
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
    from corral.config.settings import load_settings
    from corral.logs import start_logging

    flags = {
        "host": host,
        "port": port,
        "api_key": api_key or None,
        "admin_key": admin_key,
        "allow_keyless": allow_keyless or None,
        "log_format": log_format,
        "ctx_size": ctx_size,
        "kv_size": kv_size,
        "parallel": parallel,
        "cache_disk": cache_disk,
        "cors_origin": cors_origin or None,
        "max_loaded": max_loaded,
        "keep_alive": keep_alive,
    }
    settings = load_settings(sources or [], flags, config)
    start_logging(settings.log_level, settings.log_format)
    run(settings)


for each in commands.ALL:
    command(each)
