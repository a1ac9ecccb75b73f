"""The operator's settings: flags over `CORRAL_*` variables over the config file."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from corral.config.access import AccessSettings, KeySettings
from corral.config.durations import Duration, Retention
from corral.config.model import AdapterSettings, ModelSettings, SizeSettings
from corral.config.sources import absolute_path, parse_source, split_name
from corral.config.spelling import meant
from corral.config.tables import by_worker, check_names, extended
from corral.config.validation import first_problem, hint_for_unknown
from corral.config.values import (
    NOT_BOOLEAN,
    CacheSize,
    lower_case,
    read_chat_template,
    split_commas,
)
from corral.errors import ConfigError

STARTER_MODELS = {
    "chat": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_PREFIX = "CORRAL_"
_TABLES = ("models", "keys")
_KUBERNETES_VARIABLE = re.compile(
    r"(\w+_)?(SERVICE_(HOST|PORT)\w*=|PORT_\d+_\w+=|PORT=(tcp|udp|sctp)://)"
)
"""Kubernetes sets these in each pod, for every Service that is named `corral` or `corral-*`."""


def _bare_host(host: str) -> str:
    if "/" in host or "*" in host:
        raise ValueError(f"{host} would match nothing. Write a host's name, and its port if any")
    return host


_Host = Annotated[str, AfterValidator(_bare_host)]


class Settings(AccessSettings, SizeSettings):
    port: Annotated[int, NOT_BOOLEAN] = Field(8080, ge=0, le=65535)
    home: Path = Field(default_factory=lambda: platformdirs.user_data_path("corral"))
    cache_disk: CacheSize = ByteSize(0)
    media_hosts: Annotated[list[_Host], BeforeValidator(split_commas)] = []
    cors_origin: Annotated[list[str], BeforeValidator(split_commas)] = []
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    serve_store: bool = True
    max_loaded: Annotated[int, NOT_BOOLEAN] | None = Field(None, ge=1)
    keep_alive: Duration = 300.0
    keep_responses: Retention = 30 * 86_400.0
    hang_timeout: float = Field(30, ge=2, le=86_400)
    drain_timeout: Annotated[float, NOT_BOOLEAN] = Field(10, ge=0, le=86_400)
    log_format: Literal["text", "json"] = "text"
    models: dict[str, ModelSettings]

    _any_case = field_validator(
        "log_level", "log_format", "keep_alive", "keep_responses", mode="before"
    )(lower_case)

    @model_validator(mode="after")
    def _models_go_together(self) -> Self:
        check_names(self.models)
        workers = by_worker({name: each for name, each in self.models.items() if each.is_pinned})
        pinned = [next(iter(tables)) for tables in workers.values()]
        if self.max_loaded and len(pinned) > self.max_loaded:
            raise ValueError(
                f"max_loaded is {self.max_loaded}, but {', '.join(pinned)} are all to stay loaded. "
                "Raise it, or set pinned = false for some"
            )
        return self

    def table_of(self, name: str) -> ModelSettings | None:
        """The table that has this name or this alias. Patterns are for a server to match."""
        aliased = (table for table in self.models.values() if name in table.aliases)
        return self.models.get(name) or next(aliased, None)

    def hides(self, name: str) -> bool:
        """Whether a model of these settings would answer in place of a stored one of this name."""
        is_adapter = any(name in table.adapter_names for table in self.models.values())
        return is_adapter or bool(self.table_of(name))

    def only(self, name: str, model: ModelSettings) -> Self:
        """A copy of these settings that serves only this model, and keeps it loaded."""
        kept = model.model_copy(update={"load_on_startup": True, "pinned": True})
        return self.model_copy(update={"models": {name: kept}, "serve_store": False})

    def for_stored(self, source: str) -> ModelSettings:
        """The settings of a model that is in the store and that no table names."""
        sizes = self.model_dump(include=set(SizeSettings.model_fields))
        return ModelSettings(source=source, load_on_startup=False, **sizes)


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
        data["home"] = absolute_path(variables["home"], Path.cwd())
    shared = {name: data[name] for name in SizeSettings.model_fields if name in data}
    tables = _with_sources(data.get("models", {}), sources)
    data["models"] = {name: shared | extended(name, tables) for name in tables}
    try:
        return Settings.model_validate(data)
    except ValidationError as error:
        name, problem = first_problem(error.errors(), data)
        raise ConfigError(f"{name}: {problem}".removeprefix(": ")) from None


def _variables(environment: Mapping[str, str]) -> dict[str, str]:
    known = [name.upper() for name in (*Settings.model_fields, "config") if name not in _TABLES]
    variables = {}
    for variable, value in environment.items():
        name = variable.removeprefix(_PREFIX)
        if name == variable or _KUBERNETES_VARIABLE.match(f"{name}={value}"):
            continue
        if name == "HOME" and not value:
            continue  # An empty path would put the store in whichever folder corral starts in.
        if name in known:
            variables[name.lower()] = value
        elif name.lower() in (*_TABLES, *ModelSettings.model_fields):
            raise ConfigError(
                f"{variable} is not read. Models, named keys and their settings go in the config "
                "file, in tables such as [models.chat] and [keys.ann]."
            )
        # A variable that resembles no setting may belong to another program.
        elif likely := meant(name, known):
            raise ConfigError(f"{variable} is not a setting. Did you mean {_PREFIX}{likely}?")
    return variables


def _read_file(path: Path) -> dict[str, Any]:
    """The file's settings. Relative paths in it start from the file's own folder."""
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    folder = path.absolute().parent
    _refuse_unknown(data, Settings, str(path))
    _resolve_paths(data, folder)
    if not _is_tables(keys := data.get("keys", {})):
        raise ConfigError(f"{path}: write each named key as a table, such as [keys.ann].")
    for name, table in keys.items():
        if "api_key" in table and "key" not in table:
            raise ConfigError(f"{path}, [keys.{name}]: api_key is written key here.")
        _refuse_unknown(table, KeySettings, f"{path}, [keys.{name}]")
    if not _is_tables(tables := data.get("models", {})):
        raise ConfigError(f"{path}: write each model as a table, such as [models.chat].")
    for name, table in tables.items():
        _refuse_unknown(table, ModelSettings, f"{path}, [models.{name}]")
        adapters = table.get("lora_list")
        for adapter in adapters if isinstance(adapters, list) else ():
            if isinstance(adapter, dict):
                _refuse_unknown(adapter, AdapterSettings, f"{path}, lora_list of {name}")
                _resolve_paths(adapter, folder)
        _resolve_paths(table, folder)
        if (template := table.get("chat_template")) and isinstance(template, str):
            try:
                table["chat_template"] = read_chat_template(template, folder)
            except ConfigError as error:
                raise ConfigError(f"models.{name}.chat_template: {error}") from None
    return data


def _is_tables(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(table, dict) for table in value.values())


def _resolve_paths(table: dict[str, Any], folder: Path) -> None:
    for name in ("source", "model_draft"):
        if isinstance(table.get(name), str):
            table[name] = str(parse_source(table[name], folder))
    for name in ("home", "mmproj", "lib_variant"):
        if isinstance(table.get(name), str):
            table[name] = str(absolute_path(table[name], folder))


def _with_sources(tables: dict[str, Any], arguments: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The command line's models, then the file's. A table with no source tunes the former."""
    named: dict[str, str] = {}
    for argument in arguments:
        name, text = split_name(argument)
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
            hint = hint_for_unknown(name, known, Settings.model_fields, ModelSettings.model_fields)
            raise ConfigError(f"{where}: {name} is not a setting. {hint}")
