"""The arguments of every command but `serve`. Each imports its work only when it runs."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from typer import Argument, Option

from corral.cli.options import AsJson, Config, Key, Url, settings_from, stored_names

_MODEL = "A name from the settings or from `corral list`, or a source."
Model = Annotated[str, Argument(help=_MODEL, autocompletion=stored_names)]
ModelOrFirst = Annotated[
    str | None, Argument(help=_MODEL, autocompletion=stored_names, show_default="the first")
]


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

    _run(store.pull(sources, settings_from(config), as_json))


def list_(config: Config = None, as_json: AsJson = False) -> None:
    """List the models in the store."""
    from corral.cli import store

    store.list_models(settings_from(config), as_json)


def show(model: Model, config: Config = None, as_json: AsJson = False) -> None:
    """Say what a model is, what it can do and whether it fits."""
    from corral.cli import store

    _run(store.show(model, settings_from(config), as_json))


def rm(
    models: Annotated[
        list[str], Argument(help="Names from `corral list`.", autocompletion=stored_names)
    ],
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """Take models out of the store. Your own files stay."""
    from corral.cli import store

    _run(store.remove(models, settings_from(config), as_json))


def ps(
    url: Url = None, api_key: Key = None, config: Config = None, as_json: AsJson = False
) -> None:
    """List the models that the running server has in memory."""
    from corral.cli import client

    with client.connect(settings_from(config), url, api_key) as server:
        client.ps(server, as_json)


def devices(as_json: AsJson = False) -> None:
    """List the devices that models can run on."""
    from corral.cli import store

    _run(store.devices(as_json))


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
    _run(bench.bench(model, trials, repeats, settings_from(config), as_json))


def _run(work: Coroutine[Any, Any, None]) -> None:
    import uvloop

    uvloop.run(work)


ALL: tuple[Callable[..., None], ...] = (chat, pull, list_, show, rm, ps, devices, bench)
