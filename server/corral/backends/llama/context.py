"""A model ready to run: one kind of context generates, the other encodes."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_char_p, c_uint32, c_void_p
from dataclasses import replace
from functools import cached_property
from typing import Any

import llama_cpp
import numpy as np

from corral.backends.llama.batch import Batch, Floats, Run
from corral.backends.llama.buffers import Buffers, context_buffers
from corral.backends.llama.lazy_pages import clear_lazily
from corral.backends.llama.model import Model
from corral.backends.llama.options import DEFAULT_OPTIONS, ContextOptions
from corral.backends.llama.positions import expose_positions, window_cache
from corral.backends.llama.runtime import call, check_device, create, declare
from corral.backends.llama.window import WindowTrimmer
from corral.errors import CorralError
from corral.protocol import PoolingName

MAX_SLOTS = 256
CALL_FAILED = "llama.cpp failed with status {}"

_ALL, _RECURRENT_PART = 0, llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_NO_CELL_LISTS = "LLAMA_KV_ROWS_DISABLE"


@contextmanager
def _cell_lists(*, allowed: bool) -> Iterator[None]:
    """llama.cpp takes this option only from the environment, which it reads for each context."""
    if allowed or _NO_CELL_LISTS in os.environ:
        yield
        return
    os.environ[_NO_CELL_LISTS] = "1"
    try:
        yield
    finally:
        del os.environ[_NO_CELL_LISTS]


def _free(handle: Any, *_needed: object) -> None:
    """A finalizer that holds what the context needs keeps that from being freed first."""
    llama_cpp.llama_free(handle)


def skips_idle_cells(model: Model, options: ContextOptions) -> bool:
    """Whether attention reads only the cells of a call's own sequences, as its graph shows."""
    probe, handle, count = Context(model, replace(options, new_hook=None)), c_void_p, c_uint32
    reserve = declare("_Z19llama_graph_reserveP13llama_contextjjj", handle, handle, *[count] * 3)
    find = declare("ggml_graph_get_tensor", handle, handle, c_char_p)
    return bool((graph := reserve(probe.handle, 1, 1, 1)) and find(graph, b"attn_inp_kv_rows"))


class Context:
    def __init__(
        self,
        model: Model,
        options: ContextOptions = DEFAULT_OPTIONS,
        *,
        cells: int = 256,
        slots: int = 1,
        batch_size: int = 32,
        threads: int = 1,
        beside: Any = None,
    ) -> None:
        """The default sizes suit a probe, which learns something from a token or two.

        A drafter is `beside` the served model's `Context`, whose memory it may read.
        """
        params = options.parameters(cells, slots, batch_size, threads)
        params.ctx_other = beside.handle if beside else None
        self._hook = hook = options.new_hook(threads) if options.new_hook else None
        if hook:
            params.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(hook.callback)
            params.cb_eval_user_data = hook.user_data
        failure = f"No context of {cells} tokens could be made"
        clear_lazily()
        with _cell_lists(allowed=options.cell_lists):
            handle = create(failure, llama_cpp.llama_init_from_model, model.handle, params)
        weakref.finalize(self, _free, handle, model, beside)

        self.model = model
        self.handle = handle
        self.cells = cells
        self.slots = slots
        self.batch_size: int = llama_cpp.llama_n_batch(handle)
        self._most_outputs: int = params.n_outputs_max
        self._is_head = options.mtp_head
        self._exact_keys = options.cache_type_k in ("f32", "f16")
        self._memory: Any = llama_cpp.llama_get_memory(handle)
        self._batch = Batch(self.batch_size, slots)
        self._shows_positions = bool(hook and self._memory and expose_positions(self._memory))
        small_window = None if options.swa_full else window_cache(self._memory)
        self._trimmer = WindowTrimmer(small_window, model.window) if small_window else None

    @property
    def has_window_cache(self) -> bool:
        """Whether its sliding-window layers have a memory of their own, which can be small."""
        return bool(self._memory and window_cache(self._memory))

    def buffers(self) -> dict[str, Buffers]:
        """Its own and its model's, on each device."""
        return context_buffers(self.handle)

    def use_threads(self, threads: int) -> None:
        """Use at most as many as the context was made with."""
        llama_cpp.llama_set_n_threads(self.handle, threads, threads)

    def _run(self, function: Callable[..., int], batch: object) -> None:
        if self._hook:
            self._hook.begin_call()
        call(CALL_FAILED, function, self.handle, batch)
        # Until its work is awaited, a GPU seems to take no time and never to fail.
        llama_cpp.llama_synchronize(self.handle)
        check_device()


class DecoderContext(Context):
    """Computes next-token logits for many slots, which share one KV memory."""

    _keeps_only_outputs = False

    @cached_property
    def _undone(self) -> set[int]:
        """The truncated recurrent slots. llama.cpp rolls one back only when it next reads it."""
        return set()

    @property
    def is_batch_invariant(self) -> bool:
        """Whether batching has had no effect on the logits of the calls so far."""
        return bool(self._hook and self._hook.is_batch_invariant and self._shows_positions)

    @property
    def rewinds(self) -> bool:
        """Whether a slot can be resumed at any position, whatever came after."""
        return not (self.model.recurrent or self.model.window)

    @property
    def shifts(self) -> bool:
        # A shift rewrites all keys, so other sequences' quantised keys would be rounded again.
        simple = self.rewinds and self._exact_keys and self.model.positions_are_linear
        return simple and bool(llama_cpp.llama_memory_can_shift(self._memory))

    @property
    def undo_limit(self) -> int | None:
        """How many tokens of the latest call can be taken back. None stands for any number."""
        return llama_cpp.llama_n_rs_seq(self.handle) if self.model.recurrent else None

    def warm_up(self) -> None:
        """Run a token in an unused context, which makes its hook prepare all that it will need."""
        state = np.zeros((1, self.model.dimensions), np.float32) if self._is_head else None
        self.decode([(0, [0], 0, 1)], state)
        self.clear(0)

    def make_room_in_window(self, slots: Iterable[int]) -> None:
        """This comes before anything that gives `slots` new cells."""
        if self._trimmer:
            self._trimmer.trim(growing=slots)

    def keep_states(self, *, only_of_outputs: bool = False) -> None:
        self._keeps_only_outputs = only_of_outputs
        llama_cpp.llama_set_embeddings_nextn(self.handle, True, only_of_outputs)

    def states(self, runs: Sequence[Run]) -> list[Floats]:
        """The last hidden states of each of the latest call's runs, which a head reads."""
        counts = [out if self._keeps_only_outputs else len(tokens) for _, tokens, _, out in runs]
        rows = llama_cpp.llama_get_embeddings_nextn(self.handle)
        states = np.ctypeslib.as_array(rows, (sum(counts), self.model.dimensions))
        return np.split(states, np.cumsum(counts[:-1], dtype=int))

    def decode(self, runs: Sequence[Run], states: Floats | None = None) -> Floats:
        """The logits are valid until the next call."""
        self._batch.clear()
        for run in runs:
            self._batch.add(*run)
        self._undone.difference_update(slot for slot, *_ in runs)
        if (outputs := self._batch.output_count) > self._most_outputs:  # llama.cpp would abort.
            raise CorralError(f"A call asks for {outputs} rows of logits, of {self._most_outputs}.")
        # Only a memory that rewinds, and so has no window, is given a run in several slots.
        self.make_room_in_window(slot for slot, *_ in runs if isinstance(slot, int))
        self._run(llama_cpp.llama_decode, self._batch.struct(states))
        shape = (outputs, self.model.vocab_size)
        if not shape[0]:
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.handle), shape)

    def can_resume(self, slot: int, position: int, beyond: int) -> bool:
        """Whether `slot`, which has `beyond` cells after `position`, can continue from there."""
        if self.model.recurrent:
            return not beyond
        if not self.model.window:
            return True
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        # A window's own cell counts towards its size.
        return 0 <= oldest <= max(0, position - self.model.window + 1)

    def share(self, source: int, target: int, position: int, start: int = 0) -> None:
        """Give `target`, which ends at `start`, the cells of `source` from there to `position`."""
        if source in self._undone:  # `target` would get the state from before the undoing.
            self._undone.remove(source)
            restored = self.restore(source, self.save(source, _RECURRENT_PART), _RECURRENT_PART)
            assert restored
        # A recurrent slot is only ever shared whole, and DeepSeek V4's memory aborts on any end.
        end = -1 if self.model.recurrent else position
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, start, end)
        if self._trimmer:
            self._trimmer.note_growth(target)

    def clear(self, slot: int) -> None:
        self._undone.discard(slot)
        llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)

    def truncate(self, slot: int, position: int) -> None:
        if llama_cpp.llama_memory_seq_pos_max(self._memory, slot) >= position:
            removed = llama_cpp.llama_memory_seq_rm(self._memory, slot, position, -1)
            assert removed, "more was taken back than the undo limit"
            if self.model.recurrent:
                self._undone.add(slot)

    def shift(self, slot: int, keep: int, discard: int) -> None:
        """Drop `discard` cells after the first `keep`. No other slot may share the cells."""
        llama_cpp.llama_memory_seq_rm(self._memory, slot, keep, keep + discard)
        llama_cpp.llama_memory_seq_add(self._memory, slot, keep + discard, -1, -discard)

    def state_size(self, slot: int, part: int = _ALL) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self.handle, slot, part))

    def save(self, slot: int, part: int = _ALL) -> bytearray:
        state = bytearray(self.state_size(slot, part))
        llama_cpp.llama_state_seq_get_data_ext(self.handle, _view(state), len(state), slot, part)
        return state

    def restore(self, slot: int, state: bytearray, part: int = _ALL) -> bool:
        """Replace a slot's cells with ones of its own. If that fails, it is left empty."""
        if part == _ALL:
            self.make_room_in_window([slot])
        if llama_cpp.llama_state_seq_set_data_ext(
            self.handle, _view(state), len(state), slot, part
        ):
            return True
        self.clear(slot)
        return False


def _view(state: bytearray) -> Any:
    return (ctypes.c_uint8 * len(state)).from_buffer(state)


class EncoderContext(Context):
    """Pools each of several inputs into one vector, or into one score."""

    def __init__(
        self,
        model: Model,
        pooling: PoolingName,
        options: ContextOptions = DEFAULT_OPTIONS,
        **sizes: int,
    ) -> None:
        super().__init__(model, replace(options, embeddings=True, pooling=pooling), **sizes)
        self._pooling = pooling
        self._width = model.label_count if pooling == "rank" else model.dimensions

    def encode(self, inputs: Sequence[Sequence[int]], rows: Floats | None = None) -> Floats:
        """One row of output for each input. `rows` replace the tokens' own embeddings.

        Only a lone input to a model with a KV memory may be longer than the batch size.
        """
        if self._memory:
            llama_cpp.llama_memory_clear(self._memory, False)
        if len(inputs[0]) <= self.batch_size:
            return self._pooled(inputs, 0, rows)
        # llama.cpp pools one pass at a time, so the passes are pooled here.
        (tokens,) = inputs
        starts = range(0, len(tokens), self.batch_size)
        parts = [tokens[start : start + self.batch_size] for start in starts]
        pooled = [self._pooled([part], start) for part, start in zip(parts, starts, strict=True)]
        if self._pooling == "mean":
            mean: Floats = np.average(pooled, axis=0, weights=list(map(len, parts)))
            return mean.astype(np.float32)
        return pooled[0 if self._pooling == "cls" else -1]

    def _pooled(
        self, inputs: Sequence[Sequence[int]], position: int, rows: Floats | None = None
    ) -> Floats:
        self._batch.clear()
        for slot, tokens in enumerate(inputs):
            self._batch.add(slot, tokens, position, len(tokens))
        run = llama_cpp.llama_decode if self._memory else llama_cpp.llama_encode
        self._run(run, self._batch.struct(rows, with_tokens=rows is None))
        pooled = (llama_cpp.llama_get_embeddings_seq(self.handle, s) for s in range(len(inputs)))
        return np.stack([np.ctypeslib.as_array(row, (self._width,)) for row in pooled])
