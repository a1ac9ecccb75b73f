"""The contexts that each kind of model runs in. A dry run and a real load both make these."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from corral.backends.llama.model import Model
from corral.backends.llama.options import ContextOptions, NewHook
from corral.engine.drafts import costs as draft_costs
from corral.engine.drafts.draft_model import MOST_DEPTH, READ_PER_STEP, SLOTS, WINDOW
from corral.engine.generate.runner import MOST_LOGITS_PER_CALL
from corral.errors import ModelError
from corral.modelinfo.draft_heads import DrafterKind
from corral.modelinfo.kinds import kind_of
from corral.modelinfo.model_file import ModelFile
from corral.protocol import Load
from corral.system import core_count
from corral.worker.load.plan import Plan

_TOKENS_PER_PASS = 512
_PASSES_OVER_GPUS = 4
"""A call has this many passes where several GPUs can each work on a different one."""
_RECURRENT_DRAFT_TOKENS = 3
"""A recurrent model keeps a whole state for each drafted token, in every slot."""
_INPUTS_PER_PACK = 64
_MOST_LANES = 4
_LONGEST_SINGLE_PASS = 8192
"""The default `ctx_size` of a bidirectional model, whose memory grows as an input's square."""
_LONGEST_BESIDE_OTHERS = 1024
"""A longer input runs alone, so that only one lane ever holds the buffers for it."""
GPU_PACK_TOKENS = 2048
"""A GPU is mostly idle in a pack of a CPU's size, but its attention too spans the whole pack."""
_SPEECH_CTX_SIZE = 2048
"""This leaves room for one piece of text and its frames."""


class Shape(NamedTuple):
    options: ContextOptions
    cells: int
    slots: int
    batch_size: int

    @property
    def sizes(self) -> dict[str, int]:
        return {"cells": self.cells, "slots": self.slots, "batch_size": self.batch_size}


def thread_count(spec: Load) -> int:
    return spec.n_threads or len(spec.cpu_mask) or core_count()


def drafter_shape(kind: DrafterKind, served: Shape, new_hook: NewHook | None = None) -> Shape:
    if kind == "assistant":  # It has the served model's memory, and reads a token for each slot.
        options = replace(served.options, mtp_head=True, new_hook=new_hook, n_ubatch=None)
        return served._replace(options=options, batch_size=served.slots)
    options = ContextOptions(mtp_head=kind == "head", new_hook=new_hook)
    return Shape(options, SLOTS * WINDOW, SLOTS, batch_size=SLOTS * (READ_PER_STEP + MOST_DEPTH))


@dataclass(frozen=True)
class Sizing:
    file: ModelFile
    model: Model
    whole_picture_tokens: int = 0
    """The most cells of a picture that the model must read in one call."""

    def __post_init__(self) -> None:
        encodes = kind_of(self.file).ability == "embed" or not self.model.autoregressive
        if encodes and not self.file.pooling:
            raise ModelError(
                f"This {self.model.architecture} model does not generate text token by token, and "
                "its file names no pooling. If it is an embedding model, set its pooling_type."
            )

    @property
    def longest_context(self) -> int:
        spec, trained = self.file.spec, self.model.trained_ctx_size
        if kind_of(self.file).ability == "speak":
            return spec.ctx_size or min(_SPEECH_CTX_SIZE, trained)
        if not self.model.autoregressive:
            return min(spec.ctx_size or _LONGEST_SINGLE_PASS, trained)
        longest = self.file.stretched(trained)
        cells = spec.kv_size if kind_of(self.file).ability == "complete" else None
        return min(longest, spec.ctx_size or longest, cells or longest)

    def contexts(self, plan: Plan, options: ContextOptions) -> list[Shape]:
        """Only an encoder has several, one for each lane."""
        options = replace(options, cell_lists=plan.cell_lists)
        match kind_of(self.file).ability:
            case "complete":
                return [self._generator(plan, replace(options, swa_full=plan.swa_full))]
            case "speak":
                size, options = plan.ctx_size, replace(options, embeddings=True)
                return [Shape(options, size, slots=1, batch_size=min(size, _TOKENS_PER_PASS))]
        return self._lanes(plan, replace(options, embeddings=True, pooling=self.file.pooling))

    def prefill_tokens(self, plan: Plan) -> int:
        """The most prompt tokens in a generator's step."""
        spec = self.file.spec
        if not self.model.window:
            return spec.n_batch or _TOKENS_PER_PASS * (
                _PASSES_OVER_GPUS if self._overlaps(plan) else 1
            )
        # A small window memory grows with the batch, so the batch is held to 512 tokens in all.
        beside = 0 if plan.swa_full else min(_beside_prefill(plan), _TOKENS_PER_PASS // 2)
        tokens = spec.n_batch or _TOKENS_PER_PASS - beside
        # With a sliding window, a call must be a single pass, so `n_ubatch` limits the whole call.
        # In planning a call's later passes, llama.cpp frees window cells that its first one needs.
        return min(tokens, spec.n_ubatch or tokens)

    def _overlaps(self, plan: Plan) -> bool:
        """Whether llama.cpp starts a call's next pass before the last GPU has ended this one."""
        placement, spec = plan.placement, self.file.spec
        is_whole = placement.gpu_layers == self.file.layers and not placement.host_experts
        is_plain = spec.split_mode == "layer" and not spec.override_tensor
        return len(placement.gpus) > 1 and is_whole and is_plain and not self.whole_picture_tokens

    def _generator(self, plan: Plan, options: ContextOptions) -> Shape:
        model, spec = self.model, self.file.spec
        batch_size = max(
            self.prefill_tokens(plan) + _beside_prefill(plan), self.whole_picture_tokens
        )
        one_pass = spec.n_ubatch or (_TOKENS_PER_PASS if self._overlaps(plan) else None)
        if one_pass and not model.window:
            options = replace(
                options, n_ubatch=max(one_pass, plan.slots, self.whole_picture_tokens)
            )
        if (plan.drafts or plan.undoes) and model.recurrent:
            options = replace(options, undo_limit=_RECURRENT_DRAFT_TOKENS)
        # A step has a row for each sequence and each drafted token, and some for a scored prompt.
        rows = plan.parallel + draft_costs.MOST_TOKENS + MOST_LOGITS_PER_CALL // model.vocab_size
        return Shape(replace(options, most_outputs=rows), plan.kv_size, plan.slots, batch_size)

    def _lanes(self, plan: Plan, options: ContextOptions) -> list[Shape]:
        size, spec = plan.ctx_size, self.file.spec
        if self.model.autoregressive:  # It has a KV memory, and so can take an input in passes.
            slots = 1 if self.model.recurrent else _INPUTS_PER_PACK
            return [Shape(options, size, slots, min(size, _TOKENS_PER_PASS))]
        if plan.placement.gpus:
            sizes = [max(size, GPU_PACK_TOKENS)]
        else:
            more_lanes = 0 if spec.cpu_strict else min(thread_count(spec), _MOST_LANES) - 1
            sizes = [size] + [min(size, _LONGEST_BESIDE_OTHERS)] * more_lanes
        return [Shape(options, tokens, _INPUTS_PER_PACK, tokens) for tokens in sizes]


def _beside_prefill(plan: Plan) -> int:
    """The most tokens of decode and drafts in a step."""
    return max(plan.parallel, draft_costs.MOST_TOKENS)
