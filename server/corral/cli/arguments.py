"""The arguments that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from corral.errors import CorralError

if TYPE_CHECKING:
    from corral.config.settings import Settings


def settings_from(config: Path | None) -> "Settings":
    """The settings of the `--config` file and of the variables."""
    from corral.config.settings import load_settings  # `serve --help` has no need of it.

    return load_settings([], {}, config)


def _stored_names(incomplete: str) -> list[str]:
    from corral.store.names import stored_models

    try:
        models = stored_models(settings_from(None).home)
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
StoredModels = Annotated[
    list[str], Argument(help="Names from `corral list`.", autocompletion=_stored_names)
]
