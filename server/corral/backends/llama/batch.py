"""The input of one call into the model."""

import ctypes
from collections.abc import Sequence
from typing import Any, TypeAlias

import llama_cpp
import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Run: TypeAlias = tuple[int | tuple[int, ...], Sequence[int], int, int]
"""The arguments of `Batch.add`."""


class Batch:
    """Runs of tokens from several slots, in arrays that are filled again for every call."""

    def __init__(self, capacity: int, slots: int) -> None:
        self.size = 0
        self._tokens = np.zeros(capacity, np.int32)
        self._positions = np.zeros(capacity, np.int32)
        self._outputs = np.zeros(capacity, np.int8)
        self._slot_counts = np.ones(capacity, np.int32)
        # llama.cpp wants a pointer to each token's slot id: all point into one table of the ids.
        self._slot_ids = np.arange(slots, dtype=np.int32)
        self._slot_addresses = self._slot_ids.ctypes.data + self._slot_ids.astype(np.uintp) * 4
        self._slots = np.zeros(capacity, np.uintp)
        self._slot_lists: list[NDArray[np.int32]] = []
        self._token_pointer = _pointer(self._tokens, ctypes.c_int32)
        self._struct: Any = llama_cpp.llama_batch(
            pos=_pointer(self._positions, ctypes.c_int32),
            n_seq_id=_pointer(self._slot_counts, ctypes.c_int32),
            seq_id=_pointer(self._slots, ctypes.POINTER(ctypes.c_int32)),
            logits=_pointer(self._outputs, ctypes.c_int8),
        )

    def clear(self) -> None:
        self.size = 0
        self._slot_lists.clear()

    def add(
        self, slot: int | tuple[int, ...], tokens: Sequence[int], position: int, outputs: int
    ) -> None:
        """Append a run that starts at `position`, and ask for the last `outputs` of its results.

        A run in several slots attends to the cells of the first, which the others must share.
        """
        start, end = self.size, self.size + len(tokens)
        self._tokens[start:end] = tokens
        self._positions[start:end] = range(position, position + len(tokens))
        if isinstance(slot, tuple):
            self._slot_lists.append(slots := np.array(slot, np.int32))
            self._slots[start:end], self._slot_counts[start:end] = slots.ctypes.data, len(slots)
        else:
            self._slots[start:end], self._slot_counts[start:end] = self._slot_addresses[slot], 1
        self._outputs[start : end - outputs] = 0
        self._outputs[end - outputs : end] = 1
        self.size = end

    @property
    def output_count(self) -> int:
        return int(np.count_nonzero(self._outputs[: self.size]))

    def struct(self, rows: Floats | None = None, *, with_tokens: bool = True) -> Any:
        """The `llama_batch`. The model reads `rows` beside the tokens, or as their embeddings."""
        self._struct.n_tokens = self.size
        self._struct.token = self._token_pointer if with_tokens else None
        self._struct.embd = None if rows is None else _pointer(rows, ctypes.c_float)
        return self._struct


def _pointer(array: NDArray[Any], element: Any) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(element))
