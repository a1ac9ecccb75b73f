"""The options of a context. Every context that computes gets llama.cpp's parameters from here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeAlias

import llama_cpp

from corral.modelinfo.ggml_types import TYPE_NUMBERS
from corral.protocol import CacheType, FlashAttention, Load, PoolingName

_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}


class Hook(Protocol):
    """It hands the nodes of one context's graphs to kernels other than ggml's."""

    callback: int
    """The address of a `ggml_backend_sched_eval_callback`."""
    user_data: int

    def __call__(self, node: int) -> None: ...
    def begin_call(self) -> None: ...
    @property
    def is_batch_invariant(self) -> bool: ...


NewHook: TypeAlias = Callable[[int], Hook]
"""It is given the most threads that the context will use."""


@dataclass(frozen=True, kw_only=True)
class ContextOptions:
    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    flash_attn_type: FlashAttention = "auto"
    rope_freq_base: float | None = None
    rope_freq_scale: float | None = None
    n_ubatch: int | None = None
    """The most tokens in one pass through the model. By default a whole batch is one pass."""
    undo_limit: int = 0
    """How many tokens of its latest call a recurrent model can take back."""
    bidirectional: bool = False
    embeddings: bool = False
    pooling: PoolingName | None = None
    mtp_head: bool = False
    """Whether to run the model's MTP head instead of the model."""
    new_hook: NewHook | None = None

    @classmethod
    def of(cls, spec: Load, new_hook: NewHook | None, *, bidirectional: bool) -> Self:
        return cls(
            cache_type_k=spec.cache_type_k,
            cache_type_v=spec.cache_type_v,
            flash_attn_type=spec.flash_attn_type,
            rope_freq_base=spec.rope_freq_base,
            rope_freq_scale=spec.rope_freq_scale,
            bidirectional=bidirectional,
            new_hook=new_hook,
        )

    def parameters(self, cells: int, slots: int, batch_size: int, threads: int) -> Any:
        params: Any = llama_cpp.llama_context_default_params()
        # llama.cpp cuts the batch size down to the cells, and aborts if the slots exceed it.
        params.n_batch = max(batch_size, slots)
        params.n_ubatch = self.n_ubatch or params.n_batch
        params.n_ctx = max(cells, params.n_batch)
        params.n_seq_max = slots
        params.n_threads = params.n_threads_batch = threads
        # Sequences can share cells only in one memory, whose window layers keep every cell.
        params.kv_unified = params.swa_full = True
        params.type_k = TYPE_NUMBERS[self.cache_type_k]
        params.type_v = TYPE_NUMBERS[self.cache_type_v]
        params.flash_attn_type = _FLASH_ATTENTION[self.flash_attn_type]
        params.rope_freq_base = self.rope_freq_base or 0
        params.rope_freq_scale = self.rope_freq_scale or 0
        params.n_rs_seq = self.undo_limit
        params.embeddings = self.embeddings
        if self.bidirectional:
            params.attention_type = llama_cpp.LLAMA_ATTENTION_TYPE_NON_CAUSAL
        if self.pooling:
            params.pooling_type = getattr(llama_cpp, f"LLAMA_POOLING_TYPE_{self.pooling.upper()}")
        if self.mtp_head:
            params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        return params


DEFAULT_OPTIONS = ContextOptions()
