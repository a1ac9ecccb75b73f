"""The options of a context. Every context that computes gets llama.cpp's parameters from here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeAlias

import llama_cpp

from corral.modelinfo.ggml_types import TYPE_NUMBERS
from corral.protocol import CacheType, FlashAttention, Load, PoolingName

_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
ROPE_SETTINGS = (
    *("rope_freq_base", "rope_freq_scale", "yarn_orig_ctx"),
    *("yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"),
)
"""These have the same names in `Load` and among llama.cpp's parameters."""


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
    rope: Mapping[str, float] = field(default_factory=dict)
    """llama.cpp's parameters for RoPE, but for those that are left to the model."""
    n_ubatch: int | None = None
    """The most tokens in one pass through the model. By default a whole batch is one pass."""
    most_outputs: int | None = None
    """The most rows of logits in one call. By default there is room for a row for each token."""
    swa_full: bool = True
    """Whether sliding-window layers keep every cell, and not just a window for each slot."""
    cell_lists: bool = True
    """Whether attention may be given a list of each sequence's cells, if its device takes one."""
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
        rope = {name: value for name in ROPE_SETTINGS if (value := getattr(spec, name)) is not None}
        if kind := spec.rope_scaling:
            rope["rope_scaling_type"] = getattr(
                llama_cpp, f"LLAMA_ROPE_SCALING_TYPE_{kind.upper()}"
            )
        return cls(
            cache_type_k=spec.cache_type_k,
            cache_type_v=spec.cache_type_v,
            flash_attn_type=spec.flash_attn_type,
            rope=rope,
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
        params.n_outputs_max = min(max(self.most_outputs or params.n_batch, slots), params.n_batch)
        params.kv_unified = True  # Sequences can share cells only in one memory.
        params.swa_full = self.swa_full
        params.type_k = TYPE_NUMBERS[self.cache_type_k]
        params.type_v = TYPE_NUMBERS[self.cache_type_v]
        params.flash_attn_type = _FLASH_ATTENTION[self.flash_attn_type]
        for name, value in self.rope.items():
            setattr(params, name, value)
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
