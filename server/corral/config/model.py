"""What the operator can set for one model."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    Strict,
    field_validator,
    model_validator,
)

from corral.config.compute import ComputeSettings
from corral.config.durations import Duration
from corral.config.overflow import OverflowOptions
from corral.config.preset import PresetSettings
from corral.config.sampling import SamplingOptions
from corral.config.values import NOT_BOOLEAN, lower_case
from corral.protocol import Load, Pooling

_Tokens = Annotated[int, Strict(False), Field(ge=16, le=2**24)]
_NOT_LOADING = {
    *SamplingOptions.model_fields,
    *OverflowOptions.model_fields,
    *PresetSettings.model_fields,
    *("extends", "aliases", "load_on_startup", "keep_alive", "pinned", "lora_list"),
}


class SizeSettings(BaseModel):
    ctx_size: _Tokens | None = None
    kv_size: _Tokens | None = None
    parallel: Annotated[int, Strict(False), Field(ge=1, le=255), NOT_BOOLEAN] | None = None

    @model_validator(mode="after")
    def _context_fits(self) -> Self:
        if self.ctx_size and self.kv_size and self.ctx_size > self.kv_size:
            raise ValueError(f"kv_size {self.kv_size} cannot hold one ctx_size of {self.ctx_size}")
        return self


class AdapterSettings(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    source: str
    name: str | None = Field(None, min_length=1)
    """The name to serve the adapted model under. With none, the adapter applies to the base."""
    scale: float = Field(1.0, ge=-100, le=100)


class ModelSettings(
    SamplingOptions, OverflowOptions, PresetSettings, SizeSettings, ComputeSettings
):
    model_config = ConfigDict(strict=True)

    source: str
    extends: str | None = None
    aliases: list[Annotated[str, Field(min_length=1)]] = []
    load_on_startup: bool = True
    keep_alive: Duration | None = None
    pinned: bool | None = None
    replicas: int | None = Field(None, ge=1, le=64)
    pooling_type: Pooling | None = None
    chat_template: str | None = None
    mmproj: str | Literal[False] | None = None
    image_min_tokens: int | None = Field(None, ge=1, le=2**16)
    image_max_tokens: int | None = Field(None, ge=1, le=2**16)
    lora_list: list[AdapterSettings] = []
    model_draft: str | Literal[False] | None = None

    _any_case = field_validator("keep_alive", "pooling_type", "samplers", mode="before")(lower_case)

    @model_validator(mode="after")
    def _picture_bounds_agree(self) -> Self:
        least, most = self.image_min_tokens, self.image_max_tokens
        if least and most and least > most:
            raise ValueError(f"image_min_tokens {least} is more than image_max_tokens {most}")
        return self

    def spec(self, path: Path, projector: Path | None) -> Load:
        """The command that has a worker load these files with these settings."""
        options = self.model_dump(include=set(Load.__struct_fields__))
        return Load(str(path), str(projector) if projector else None, **options)

    @property
    def loading(self) -> str:
        """All that its worker depends on. Models for which this is equal can share one."""
        adapters = [each.source for each in self.lora_list]
        # Without `speculative`, a file's MTP head is left unloaded.
        return repr((self.model_dump(exclude=_NOT_LOADING), adapters, self.speculative is False))

    @property
    def adapter_names(self) -> list[str]:
        return list(dict.fromkeys(each.name for each in self.lora_list if each.name))

    @property
    def is_pinned(self) -> bool:
        """By default, a model is pinned if it loads at the start and has no `keep_alive`."""
        by_default = self.load_on_startup and self.keep_alive is None
        return by_default if self.pinned is None else self.pinned
