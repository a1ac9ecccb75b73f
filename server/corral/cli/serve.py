"""`serve`, which imports the server only when it runs, so that its `--help` is quick."""

from functools import partial
from typing import Annotated

import typer
from typer import Argument, Option

from corral.cli.arguments import Config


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
    """Each option is also a variable, such as CORRAL_PORT."""
    from corral.api.server import run
    from corral.config.settings import Settings, load_settings
    from corral.logs import start_logging

    # Each option above is the setting of its name. A repeatable one is empty if it was not given.
    given = context.params.items()
    flags = {name: value for name, value in given if name in Settings.model_fields and value != ()}
    read = partial(load_settings, sources or [], flags, config)
    settings = read()
    start_logging(settings.log_level, settings.log_format)
    run(settings, read)
