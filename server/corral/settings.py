"""The operator's settings: flags over `CORRAL_*` variables over the config file."""

import difflib
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import BaseModel, ConfigDict, Field, Strict, ValidationError, model_validator

from corral.errors import ConfigError
from corral.protocol import Pooling
from corral.sampling_options import SamplingOptions
from corral.store.sources import parse_source
from corral.validation import first_problem

STARTER_MODELS = {
    "chat": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_PREFIX = "CORRAL_"
_LIKENESS = 0.7

_Tokens = Annotated[int, Strict(False), Field(ge=16, le=2**24)]


class _Sizes(BaseModel):
    ctx_size: _Tokens | None = None
    kv_size: _Tokens | None = None
    parallel: Annotated[int, Strict(False), Field(ge=1, le=255)] | None = None

    @model_validator(mode="after")
    def _context_fits(self) -> Self:
        if self.ctx_size and self.kv_size and self.ctx_size > self.kv_size:
            raise ValueError(f"kv_size {self.kv_size} cannot hold one ctx_size of {self.ctx_size}")
        return self


class ModelSettings(SamplingOptions, _Sizes):
    model_config = ConfigDict(strict=True)

    source: str
    n_threads: int | None = Field(None, ge=1, le=512)
    pooling_type: Pooling | None = None
    chat_template: str | None = None


class Settings(_Sizes):
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8080, ge=0, le=65535)
    # An empty key, as from an unset shell variable, must not pass for "no key".
    api_key: str | None = Field(None, min_length=1, repr=False)
    home: Path = Field(default_factory=lambda: platformdirs.user_data_path("corral"))
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    models: dict[str, ModelSettings]


def load_settings(
    sources: Iterable[str],
    flags: Mapping[str, object],
    config: Path | None,
    environment: Mapping[str, str] = os.environ,
) -> Settings:
    """`sources` are written `[NAME=]SOURCE`, and a flag that is None was not given."""
    variables = _variables(environment)
    config_variable = variables.pop("config", None)
    config = config or (Path(config_variable) if config_variable else None)
    data = _read_file(config.expanduser()) if config else {}
    data |= variables | {name: value for name, value in flags.items() if value is not None}
    if "home" in variables:
        data["home"] = Path(variables["home"]).expanduser().absolute()
    shared = {name: data[name] for name in _Sizes.model_fields if name in data}
    tables = _with_sources(data.get("models", {}), sources)
    data["models"] = {name: shared | table for name, table in tables.items()}
    try:
        return Settings.model_validate(data)
    except ValidationError as error:
        name, problem = first_problem(error.errors(), data)
        raise ConfigError(f"{name}: {problem}".removeprefix(": ")) from None


def _variables(environment: Mapping[str, str]) -> dict[str, str]:
    known = [name.upper() for name in (*Settings.model_fields, "config") if name != "models"]
    variables = {}
    for variable, value in environment.items():
        name = variable.removeprefix(_PREFIX)
        if name == variable:
            continue
        if name in known:
            variables[name.lower()] = value
        # Others are left alone: Kubernetes sets CORRAL_SERVICE_HOST for a service of that name.
        elif meant := _likeliest(name.upper(), known):
            raise ConfigError(f"{variable} is not a setting. Did you mean {_PREFIX}{meant}?")
    return variables


def _read_file(path: Path) -> dict[str, Any]:
    """The file's settings, with its paths taken from the folder that it is in."""
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    folder = path.absolute().parent
    _refuse_unknown(data, Settings, str(path))
    if isinstance(data.get("home"), str):
        data["home"] = folder / Path(data["home"]).expanduser()
    tables = data.get("models", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise ConfigError(f"{path}: write each model as a table, such as [models.chat].")
    for name, table in tables.items():
        _refuse_unknown(table, ModelSettings, f"{path}, [models.{name}]")
        if isinstance(table.get("source"), str):
            table["source"] = str(parse_source(table["source"], folder))
    return data


def _with_sources(tables: dict[str, Any], arguments: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The command line's models, then the file's. A table may tune one that it does not name."""
    named: dict[str, str] = {}
    for argument in arguments:
        name, _, text = argument.partition("=")
        if not text or os.path.exists(argument):  # noqa: PTH110 (Path.exists raises on long names)
            name, text = "", argument
        source = parse_source(text, Path.cwd())
        name = name or source.default_name
        if name in named:
            raise ConfigError(f"Two models are named {name}. Write NAME=SOURCE to tell them apart.")
        named[name] = str(source)
    if not named and not any("source" in table for table in tables.values()):
        named = STARTER_MODELS
    models = {name: tables.get(name, {}) | {"source": source} for name, source in named.items()}
    return models | {name: table for name, table in tables.items() if name not in models}


def _refuse_unknown(table: Mapping[str, object], model: type[BaseModel], where: str) -> None:
    known = list(model.model_fields)
    for name in table:
        if name not in known:
            meant = _likeliest(name.lower(), known)
            hint = f"Did you mean {meant}?" if meant else f"The settings are: {', '.join(known)}."
            raise ConfigError(f"{where}: {name} is not a setting. {hint}")


def _likeliest(name: str, known: list[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, known, 1, _LIKENESS)), None)
