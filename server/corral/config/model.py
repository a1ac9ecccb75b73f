"""What the operator can set for one model."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    Strict,
    field_validator,
    model_validator,
)

from corral.config.durations import Duration
from corral.config.overflow import OverflowOptions
from corral.config.sampling import SamplingOptions
from corral.config.values import NOT_BOOLEAN, CacheSize, lower_case
from corral.protocol import CacheType, Load, Pooling

_MOST_CORES = 512
_Tokens = Annotated[int, Strict(False), Field(ge=16, le=2**24)]


def _cores(mask: object) -> list[int]:
    """Parse a hexadecimal mask (`0xfc`), or a list of cores and ranges (`0-3,6`)."""
    text = str(mask).replace(" ", "").lower()
    cores: list[int] = []
    if re.fullmatch(r"0x[0-9a-f]{1,128}", text):
        cores = [core for core in range(_MOST_CORES) if int(text, 16) >> core & 1]
    elif isinstance(mask, str) and re.fullmatch(r"\d{1,3}(-\d{1,3})?(,\d{1,3}(-\d{1,3})?)*", text):
        ends = [part.split("-") for part in text.split(",")]
        spans = [range(int(each[0]), int(each[-1]) + 1) for each in ends]
        cores = sorted({core for span in spans for core in span}) if all(spans) else []
    if not cores or cores[-1] >= _MOST_CORES:
        raise ValueError('Write the cores in quotes, as "0xfc" or as "0-3,6"')
    return cores


def _full_window_memory(full: bool) -> bool:
    if not full:
        raise ValueError(
            "false is not supported, because llama.cpp's smaller window memory loses cells that "
            "sequences share. Lower kv_size, or quantise the cache, to save memory"
        )
    return full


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


class ModelSettings(SamplingOptions, OverflowOptions, SizeSettings):
    model_config = ConfigDict(strict=True)

    source: str
    load_on_startup: bool = True
    keep_alive: Duration | None = None
    pinned: bool | None = None
    pooling_type: Pooling | None = None
    chat_template: str | None = None
    mmproj: str | Literal[False] | None = None
    image_min_tokens: int | None = Field(None, ge=1, le=2**16)
    image_max_tokens: int | None = Field(None, ge=1, le=2**16)
    lora_list: list[AdapterSettings] = []
    model_draft: str | None = None

    devices: list[str] = []
    n_gpu_layers: int | None = Field(None, ge=-1, le=10_000)
    n_cpu_moe: int = Field(0, ge=0, le=10_000)
    lib_variant: str | None = None
    n_threads: int | None = Field(None, ge=1, le=_MOST_CORES)
    cpu_mask: Annotated[list[int], BeforeValidator(_cores)] = []
    cpu_strict: bool = False

    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    flash_attn_type: Literal["auto", "on", "off"] = "auto"
    cache_ram: Annotated[CacheSize, PlainSerializer(int)] | None = None
    swa_full: Annotated[bool, AfterValidator(_full_window_memory)] = Field(True, exclude=True)
    """llama-server's users bring this setting. It has one allowed value, so no worker is told."""
    n_batch: int | None = Field(None, ge=16, le=2**16)
    n_ubatch: int | None = Field(None, ge=16, le=2**16)
    use_mmap: bool | None = None
    use_mlock: bool = False
    no_extra_bufts: bool = False
    cpu_kernels: bool | Literal["avx512-bf16", "avx512", "avx-vnni", "avx2", "neon"] = True
    batch_weights: bool | None = None
    rope_freq_base: float | None = Field(None, gt=0, le=1e12)
    rope_freq_scale: float | None = Field(None, ge=2**-10, le=2**10)

    _any_case = field_validator(
        *("keep_alive", "pooling_type", "samplers"),
        *("cache_type_k", "cache_type_v", "flash_attn_type", "cpu_kernels"),
        mode="before",
    )(lower_case)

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
    def cpu_only(self) -> bool:
        return self.n_gpu_layers == 0 or {name.upper() for name in self.devices} == {"CPU"}

    @property
    def is_pinned(self) -> bool:
        """By default, a model is pinned if it loads at the start and has no `keep_alive`."""
        by_default = self.load_on_startup and self.keep_alive is None
        return by_default if self.pinned is None else self.pinned
