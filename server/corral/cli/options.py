"""What several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from corral.config.settings import Settings

AsJson = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Config = Annotated[Path | None, Option(help="TOML file, for per-model settings too.")]
Url = Annotated[str | None, Option(help="The server.", show_default="that of the settings")]
Key = Annotated[str | None, Option(help="The server's key.", show_default="that of the settings")]


def settings_from(config: Path | None) -> "Settings":
    from corral.config.settings import load_settings

    return load_settings([], {}, config)


def stored_names(incomplete: str) -> list[str]:
    """For the shell to complete."""
    from corral.errors import CorralError
    from corral.store.names import stored_models

    try:
        models = stored_models(settings_from(None).home)
    except CorralError:
        return []
    return [model.name for model in models if model.name.startswith(incomplete)]
