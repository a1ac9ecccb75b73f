"""Keeping a small sliding-window memory from filling up.

Without `swa_full`, llama.cpp has a window's cells for each slot, and a call's. It reuses a cell
that has fallen behind its slot's window, but never one that several slots share. So shared cells
would pile up, unless each slot gives up those that it can no longer see.
"""

from collections.abc import Iterable
from typing import Any

import llama_cpp


class WindowTrimmer:
    def __init__(self, cache: Any, window: int) -> None:
        """`cache` is the part of a memory that holds the sliding-window layers."""
        self._cache = cache
        self._window = window
        self._grown: set[int] = set()

    def note_growth(self, slot: int) -> None:
        self._grown.add(slot)

    def trim(self, growing: Iterable[int]) -> None:
        """Leave no slot more than a window. This comes just before `growing` get new cells.

        Until then a slot can still take back a draft, or be shared from an earlier position.
        """
        while self._grown:
            slot = self._grown.pop()
            end = llama_cpp.llama_memory_seq_pos_max(self._cache, slot) + 1
            if end > self._window:
                llama_cpp.llama_memory_seq_rm(self._cache, slot, 0, end - self._window)
        self._grown.update(growing)
