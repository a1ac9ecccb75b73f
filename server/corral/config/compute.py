"""The settings for where and how a model is computed."""

import re
from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainSerializer,
    field_validator,
    model_validator,
)

from corral.config.values import CacheSize, lower_case, split_commas
from corral.protocol import CacheType, MetadataValue, RopeScaling, SplitMode

_MOST_CORES = 512
_MOST_GPUS = 16
_LONGEST_OVERRIDE_BYTES = 127
_OVERRIDE_TYPES: dict[str, Callable[[str], MetadataValue]] = {
    "int": int,
    "float": float,
    "bool": {"true": True, "false": False}.__getitem__,
    "str": str,
}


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


def _shares(value: object) -> object:
    """llama-server takes "3,1" or "3/1"."""
    if not isinstance(value, str):
        return value
    try:
        return [float(share) for share in re.split("[,/]", value)]
    except ValueError:
        raise ValueError('Write a number for each GPU, as [3, 1] or as "3,1"') from None


def _assignments(value: object, form: str) -> object:
    """llama-server's NAME=VALUE items, in a list or with commas between them, as a table."""
    if not isinstance(items := split_commas(value), list):
        return value
    pairs = [str(item).partition("=") for item in items]
    if not all(name and text for name, _, text in pairs):
        raise ValueError(f"Write each as {form}")
    return {name: text for name, _, text in pairs}


def _tensor_places(value: object) -> object:
    return _assignments(value, 'PATTERN=DEVICE, such as "exps=CPU"')


def _metadata(value: object) -> object:
    form = "KEY=TYPE:VALUE, where TYPE is int, float, bool or str"
    if isinstance(value, dict) or not isinstance(table := _assignments(value, form), dict):
        return value
    try:
        typed = {key: text.split(":", 1) for key, text in table.items()}
        return {key: _OVERRIDE_TYPES[kind](text) for key, (kind, text) in typed.items()}
    except (KeyError, ValueError):
        raise ValueError(f"Write each as {form}") from None


def _fits_llama_cpp(metadata: dict[str, MetadataValue]) -> dict[str, MetadataValue]:
    for key, value in metadata.items():
        is_long = max(len(str(each).encode()) for each in (key, value)) > _LONGEST_OVERRIDE_BYTES
        if is_long or (isinstance(value, int) and abs(value) >= 2**63):
            raise ValueError(f"A key or a text has at most 127 bytes, and a number 64 bits: {key}")
    return metadata


def _address(text: str) -> str:
    if not (match := re.fullmatch(r"[\w.-]+:(\d{1,5})", text)) or not 0 < int(match[1]) < 2**16:
        raise ValueError('Write each server as HOST:PORT, such as "192.168.1.10:50052"')
    return text


_Share = Annotated[float, Field(ge=0, le=1e9)]
_Address = Annotated[str, AfterValidator(_address)]


class ComputeSettings(BaseModel):
    devices: list[str] = []
    n_gpu_layers: int | None = Field(None, ge=-1, le=10_000)
    n_cpu_moe: int | None = Field(None, ge=0, le=10_000)
    split_mode: SplitMode = "layer"
    tensor_split: Annotated[list[_Share], BeforeValidator(_shares)] = Field(
        [], max_length=_MOST_GPUS
    )
    main_gpu: int | None = Field(None, ge=0, lt=_MOST_GPUS)
    override_tensor: Annotated[dict[str, str], BeforeValidator(_tensor_places)] = {}
    override_kv: Annotated[
        dict[str, MetadataValue], BeforeValidator(_metadata), AfterValidator(_fits_llama_cpp)
    ] = {}
    rpc: Annotated[list[_Address], BeforeValidator(split_commas)] = Field([], max_length=_MOST_GPUS)
    lib_variant: str | None = None
    n_threads: int | None = Field(None, ge=1, le=_MOST_CORES)
    cpu_mask: Annotated[list[int], BeforeValidator(_cores)] = []
    cpu_strict: bool = False

    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    flash_attn_type: Literal["auto", "on", "off"] = "auto"
    cache_ram: Annotated[CacheSize, PlainSerializer(int)] | None = None
    swa_full: bool | None = None
    n_batch: int | None = Field(None, ge=16, le=2**16)
    n_ubatch: int | None = Field(None, ge=16, le=2**16)
    use_mmap: bool | None = None
    use_mlock: bool = False
    no_extra_bufts: bool = False
    cpu_kernels: bool | Literal["avx512-bf16", "avx512", "avx-vnni", "avx2", "neon"] = True
    batch_weights: bool | None = None
    rope_freq_base: float | None = Field(None, gt=0, le=1e12)
    rope_freq_scale: float | None = Field(None, ge=2**-10, le=2**10)
    rope_scale: float | None = Field(None, ge=2**-10, le=2**10)
    """The inverse of `rope_freq_scale`, which is set from it."""
    rope_scaling: RopeScaling | None = None
    yarn_orig_ctx: int | None = Field(None, ge=16, le=2**24)
    yarn_ext_factor: float | None = Field(None, ge=0, le=1)
    yarn_attn_factor: float | None = Field(None, gt=0, le=2**10)
    yarn_beta_fast: float | None = Field(None, gt=0, le=2**20)
    yarn_beta_slow: float | None = Field(None, gt=0, le=2**20)

    _compute_in_any_case = field_validator(
        *("cache_type_k", "cache_type_v", "flash_attn_type", "cpu_kernels"),
        *("split_mode", "rope_scaling"),
        mode="before",
    )(lower_case)

    @model_validator(mode="after")
    def _compute_settings_agree(self) -> Self:
        if self.tensor_split and (self.split_mode == "none" or not any(self.tensor_split)):
            raise ValueError(
                'tensor_split needs a share above 0, and a split_mode other than "none"'
            )
        if self.rope_scale:
            if self.rope_freq_scale not in (None, 1 / self.rope_scale):
                raise ValueError("rope_scale is the inverse of rope_freq_scale. Set only one")
            self.rope_freq_scale = 1 / self.rope_scale
        return self

    @property
    def cpu_only(self) -> bool:
        return self.n_gpu_layers == 0 or {name.upper() for name in self.devices} == {"CPU"}
