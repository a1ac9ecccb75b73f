"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from corral.errors import CorralError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def corral() -> None:
    """An OpenAI-compatible inference server for local models."""


@app.command()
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
    api_key: Annotated[str | None, Option(help="Key that clients must send.")] = None,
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
    config: Annotated[Path | None, Option(help="TOML file, for per-model settings too.")] = None,
) -> None:
    """Serve models over HTTP. Each option is also a variable, such as CORRAL_PORT."""
    from corral.api.server import run
    from corral.settings import load_settings

    flags = {
        "host": host,
        "port": port,
        "api_key": api_key,
        "ctx_size": ctx_size,
        "kv_size": kv_size,
        "parallel": parallel,
        "cache_disk": cache_disk,
        "cors_origin": cors_origin or None,
    }
    try:
        settings = load_settings(sources or [], flags, config)
        logging.basicConfig(format="%(message)s", level=settings.log_level.upper())
        run(settings)
    except CorralError as error:
        typer.echo(f"corral: {error}", err=True)
        raise typer.Exit(1) from None
