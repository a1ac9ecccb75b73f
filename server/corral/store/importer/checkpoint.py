"""A model as transformers saves it. Each file is fetched when it is first asked for."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from corral.errors import ModelError
from corral.store.files import Files

Json = dict[str, Any]
T = TypeVar("T")


class Unsupported(ModelError):
    """The checkpoint is sound, but an import would not compute what transformers does."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"Cannot import {what}. Serve a GGUF of this model instead: its Hugging Face page "
            "lists them under Quantizations, or llama.cpp's convert_hf_to_gguf.py makes one."
        )


class Checkpoint:
    def __init__(self, files: Files, name: str) -> None:
        self.files = files
        self.name = name

    @cached_property
    def config(self) -> Json:
        return self.read("config.json", Json)

    def with_config(self, config: Json) -> "Checkpoint":
        other = Checkpoint(self.files, self.name)
        other.config = config
        return other

    def section(self, key: str) -> "Checkpoint":
        """A part of a multimodal model, whose config is nested under `key`."""
        return self.with_config(dict(self.config.get(key) or {}))

    def parse_config(self, shape: type[T]) -> T:
        try:
            return msgspec.convert(self.config, shape)
        except msgspec.ValidationError as error:
            raise ModelError(f"config.json is not valid: {error}.") from error

    @property
    def model_class(self) -> str:
        """A name such as BertForSequenceClassification, whose suffix tells the head."""
        return str((self.config.get("architectures") or ["Model"])[0])

    def require_class(self, *suffixes: str) -> None:
        if not self.model_class.endswith(suffixes):
            raise Unsupported(f"a {self.model_class}")

    def path(self, name: str) -> Path:
        if name not in self.files.names:
            raise ModelError(f"{name} is missing.")
        return self.files.get(name)

    def read(self, name: str, shape: type[T]) -> T:
        try:
            # msgspec's parser would refuse the Infinity and NaN that some of these files hold.
            return msgspec.convert(json.loads(self.path(name).read_bytes()), shape)
        except (ValueError, msgspec.ValidationError) as error:
            raise ModelError(f"{name} is not valid: {error}.") from error

    def read_optional(self, name: str) -> Json:
        return self.read(name, Json) if name in self.files.names else {}

    def require(self, **allowed: tuple[object, ...]) -> None:
        """Refuses any of these options that config.json sets to something else."""
        for option, values in allowed.items():
            value = self.config.get(option)
            if value is not None and value not in values:
                setting = option if isinstance(value, dict) else f"{option} = {json.dumps(value)}"
                raise Unsupported(f"a model whose config.json has {setting}")
