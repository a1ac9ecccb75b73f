"""The settings for where and how a model is computed."""

import re
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainSerializer,
    field_validator,
)

from corral.config.values import CacheSize, lower_case
from corral.protocol import CacheType

_MOST_CORES = 512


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


class ComputeSettings(BaseModel):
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

    _compute_in_any_case = field_validator(
        "cache_type_k", "cache_type_v", "flash_attn_type", "cpu_kernels", mode="before"
    )(lower_case)

    @property
    def cpu_only(self) -> bool:
        return self.n_gpu_layers == 0 or {name.upper() for name in self.devices} == {"CPU"}
