"""A model ready to run: one kind of context generates, the other encodes."""

import weakref
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import llama_cpp
import numpy as np

from corral.errors import CorralError, ModelError
from corral.llama.batch import Batch, Floats
from corral.llama.model import Model
from corral.llama.runtime import last_error

MAX_SLOTS = 256

PoolingName: TypeAlias = Literal["mean", "cls", "last", "rank"]
POOLING_TYPES: dict[PoolingName, int] = {
    "mean": llama_cpp.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama_cpp.LLAMA_POOLING_TYPE_CLS,
    "last": llama_cpp.LLAMA_POOLING_TYPE_LAST,
    "rank": llama_cpp.LLAMA_POOLING_TYPE_RANK,
}


class NoRoom(CorralError):
    """The KV memory could not take the batch, and is unchanged."""


class _Context:
    def __init__(
        self, model: Model, *, cells: int, slots: int, batch_size: int, threads: int, **more: Any
    ) -> None:
        params = llama_cpp.llama_context_default_params()
        # llama.cpp cuts the batch size down to the cells, and aborts if the slots exceed it.
        params.n_batch = params.n_ubatch = max(batch_size, slots)
        params.n_ctx = max(cells, params.n_batch)
        params.n_seq_max = slots
        params.n_threads = params.n_threads_batch = threads
        params.kv_unified = True
        for name, value in more.items():
            setattr(params, name, value)
        handle = llama_cpp.llama_init_from_model(model.handle, params)
        if not handle:
            raise ModelError(f"No context of {cells} tokens could be made: {last_error()}")
        weakref.finalize(self, llama_cpp.llama_free, handle)

        self.model = model
        self.cells = cells
        self.slots = slots
        self.batch_size: int = llama_cpp.llama_n_ubatch(handle)
        self._handle = handle
        self._memory: Any = llama_cpp.llama_get_memory(handle)
        self._batch = Batch(self.batch_size, slots)

    @staticmethod
    def _check(status: int) -> None:
        if status == 1:
            raise NoRoom("The KV memory is full.")
        if status:
            raise CorralError(f"llama.cpp failed with status {status}: {last_error()}")


class DecoderContext(_Context):
    """Computes next-token logits for many slots, which share one KV memory."""

    @property
    def rewinds(self) -> bool:
        """Whether a slot can be resumed at any position, whatever came after."""
        return not (self.model.recurrent or self.model.window)

    def decode(self, runs: Sequence[tuple[int, Sequence[int], int, int]]) -> Floats:
        """Run `Batch.add`'s arguments. The rows of logits last until the next call."""
        self._batch.clear()
        for run in runs:
            self._batch.add(*run)
        self._check(llama_cpp.llama_decode(self._handle, self._batch.struct()))
        shape = (self._batch.output_count, self.model.vocab.size)
        if not shape[0]:
            llama_cpp.llama_synchronize(self._handle)  # or a GPU's step would seem to cost nothing
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._handle), shape)

    def can_resume(self, slot: int, position: int) -> bool:
        """Whether `slot` still holds all that the token at `position` looks back on."""
        if self.rewinds:
            return True
        if self.model.recurrent:
            return bool(llama_cpp.llama_memory_seq_pos_max(self._memory, slot) == position - 1)
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        return 0 <= oldest <= max(0, position - self.model.window)

    def share(self, source: int, target: int, length: int) -> None:
        """Give the empty slot `target` the first `length` cells of `source`, copying nothing."""
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def clear(self, slot: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)

    def state_size(self, slot: int) -> int:
        return int(llama_cpp.llama_state_seq_get_size(self._handle, slot))


class EncoderContext(_Context):
    """Pools each of several inputs into one vector, or into one score."""

    def __init__(self, model: Model, pooling: PoolingName, *, size: int, slots: int, threads: int):
        super().__init__(
            model,
            cells=size,
            slots=slots,
            batch_size=size,  # Pooling sees one pass, so no input may be cut across two.
            threads=threads,
            embeddings=True,
            pooling_type=POOLING_TYPES[pooling],
        )
        self._width = model.label_count if pooling == "rank" else model.dimensions

    def use_threads(self, threads: int) -> None:
        llama_cpp.llama_set_n_threads(self._handle, threads, threads)

    def encode(self, inputs: Sequence[Sequence[int]], rows: Floats | None = None) -> Floats:
        """One row of output for each input. `rows` replace the tokens' own embeddings."""
        self._batch.clear()
        for slot, tokens in enumerate(inputs):
            self._batch.add(slot, tokens, 0, len(tokens))
        if self._memory:
            llama_cpp.llama_memory_clear(self._memory, False)
        run = llama_cpp.llama_decode if self._memory else llama_cpp.llama_encode
        self._check(run(self._handle, self._batch.struct(rows)))
        pooled = (llama_cpp.llama_get_embeddings_seq(self._handle, s) for s in range(len(inputs)))
        return np.stack([np.ctypeslib.as_array(row, (self._width,)) for row in pooled])
