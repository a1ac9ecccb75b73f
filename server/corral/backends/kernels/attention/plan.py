"""Turning an attention mask into blocks of KV cells, and the tokens that see each block.

A block holds the cells of 64 consecutive positions, each in the slot that its position gives it.
Every token meets its blocks in order of position. So a token's result is the same wherever its
cells lie and whatever shares its batch. Tokens whose blocks agree share them, which is how the
keys of a shared prefix come to be read once.

The callback makes a plan once for each mask, and it serves every layer.
"""

import ctypes
from ctypes import c_int32, c_int64, c_void_p

from corral.backends.kernels.ir.control import Variable, loop, repeat, when
from corral.backends.kernels.ir.memory import Fields, load, load_first, store
from corral.backends.kernels.ir.types import BOOL, I16, I32, I64
from corral.backends.kernels.ir.values import (
    Value,
    ceiling_division,
    const,
    lowest_bit,
    maximum,
    minimum,
    select,
)
from corral.backends.kernels.workspace import Node, areas

BLOCK_CELLS = 64
NO_CELL = -1
_MINUS_INFINITY = -1024
"""These are the bits of that float16."""
_PIECE = 32
"""A row of a mask is read this many entries at a time."""


class Block(ctypes.Structure):
    _fields_ = (
        ("cells", c_int32 * BLOCK_CELLS),
        ("first_reader", c_int64),
        ("last_reader", c_int64),
    )


class Reader(ctypes.Structure):
    """One of the tokens that see a block, in a linked list of them."""

    _fields_ = (("next", c_int64), ("token", c_int64), ("seen_slots", c_int64), ("block", c_int64))


class Plan(ctypes.Structure):
    _fields_ = (("blocks", c_void_p), ("block_count", c_int64))


class Planner:
    """It makes the `Plan` of a `FLASH_ATTN_EXT` node, in the memory from `start` to `end`.

    For each token, it lists the `visible` cells, lays them out in `slots`, and finds a block for
    every 64 of those. `places` remembers the block and slot that each cell was last put in.
    """

    def __init__(self, node: Node, start: Value | int) -> None:
        self._queries, self._keys, _, self._mask, _, self._cell_lists = map(node.source, range(6))
        self._tokens = self._queries.size(1) * self._queries.size(3)
        self._columns = Variable(self._keys.size(1))
        with when(self._mask.address != 0):
            self._columns.value = self._mask.size(0)
        self._most_slots = self._columns.value + 2 * BLOCK_CELLS
        most_blocks = self._tokens * ceiling_division(self._most_slots, BLOCK_CELLS)
        plan, self._visible, self._slots, self._places, self._readers, blocks, self.end = areas(
            start,
            ctypes.sizeof(Plan),
            4 * self._columns.value,
            4 * (self._most_slots + BLOCK_CELLS),
            8 * self._keys.size(1),
            most_blocks * ctypes.sizeof(Reader),
            most_blocks * ctypes.sizeof(Block),
        )
        self._plan, self._blocks = Fields(Plan, plan), Fields(Block, blocks)
        self._has_bias, self._next_reader = Variable(0), Variable(self._readers)

    def make(self) -> Value:
        """Returns whether the plan is good: one cannot hold a mask that adds a bias to scores."""
        self._plan["blocks"], self._plan["block_count"] = self._blocks.address, 0
        last_first = Variable(self._readers)
        for token in loop(0, self._tokens):
            first, repeats = self._next_reader.value, self._sees_what_the_last_saw(token)
            with when(repeats):
                for address in loop(last_first.value, first, ctypes.sizeof(Reader)):
                    reader = Fields(Reader, address)
                    self._add_reader(reader["block"], token, reader["seen_slots"])
            with when(~repeats), when((count := self._list_visible_cells(token)) > 0):
                self._add_token(token, count)
            last_first.value = first
        return self._has_bias.value == 0

    def _sees_what_the_last_saw(self, token: Value) -> Value:
        """In an encoder or a picture, most tokens do."""
        answer = Variable(token % self._queries.size(1) != 0)
        with when(answer.value & (self._mask.address != 0)):
            rows, first = (self._mask_row(token), self._mask_row(token - 1)), Variable(0)
            with repeat(lambda: answer.value & (first.value < self._columns.value)):
                left = minimum(self._columns.value - first.value, _PIECE)
                own, last = (load_first(I16[_PIECE], row + 2 * first.value, left) for row in rows)
                answer.value = (own != last).bitmask() == 0
                first.value += _PIECE
        return answer.value

    def _add_token(self, token: Value, count: Value) -> None:
        slots = Variable(self._place_by_position(count))
        with when(slots.value == 0):
            slots.value = self._place_in_order(count)
        previous = Variable(-1)
        for first in loop(0, slots.value, BLOCK_CELLS):
            cells = load(I32[BLOCK_CELLS], self._slots + 4 * first)
            with when((seen := (cells != NO_CELL).bitmask()) != 0):
                previous.value = self._block_for(first, cells, seen, previous.value)
                self._add_reader(previous.value, token, seen)

    def _mask_row(self, token: Value) -> Value:
        per_stream = self._queries.size(1)
        return self._mask.at(token % per_stream, 0, token // per_stream % self._mask.size(3))

    def _list_visible_cells(self, token: Value) -> Value:
        """With `cell_lists`, llama.cpp gives each stream a list of cells, and masks that list."""
        row, cell_list, count = Variable(0), Variable(0), Variable(0)
        with when(self._mask.address != 0):
            row.value = self._mask_row(token)
        with when(self._cell_lists.address != 0):
            cell_list.value = self._cell_lists.at(token // self._queries.size(1))
        for first in loop(0, self._columns.value, _PIECE):
            left = minimum(self._columns.value - first, _PIECE)
            bits = Variable((1 << left) - 1)
            with when(row.value != 0):
                entries = load_first(I16[_PIECE], row.value + 2 * first, left)
                bits.value &= (entries != _MINUS_INFINITY).bitmask()
                self._has_bias.value |= bits.value & (entries << 1 != 0).bitmask()
            with repeat(lambda: bits.value != 0):  # noqa: B023 (it is called at once)
                cell = Variable(first + lowest_bit(bits.value))
                with when(cell_list.value != 0):
                    cell.value = load(I32, cell_list.value + 4 * cell.value).to(I64)
                store(self._visible + 4 * count.value, cell.value.to(I32))
                count.value += (cell.value != NO_CELL).to(I64)
                bits.value &= bits.value - 1
        return count.value

    def _place_by_position(self, count: Value) -> Value:
        """The number of slots, or 0 if the positions are unknown, repeated or far apart."""
        slots, cache = Variable(0), Variable(0)
        with when(self._keys.fields["view_src"] != 0):
            cache.value = Node(self._keys.fields["view_src"]).fields["attachment"]
        with when(cache.value != 0):
            positions = load(I64, cache.value)
            lowest, highest = Variable(2**62), Variable(0)
            for index in loop(0, count):
                position = load(I32, positions + 4 * self._visible_cell(index)).to(I64)
                lowest.value = minimum(lowest.value, position)
                highest.value = maximum(highest.value, position)
            origin = lowest.value & -BLOCK_CELLS
            with when(highest.value - origin < self._most_slots):
                slots.value = highest.value - origin + 1
                self._clear_slots(slots.value)
                for index in loop(0, count):
                    cell = self._visible_cell(index)
                    slot = self._slots + 4 * (load(I32, positions + 4 * cell).to(I64) - origin)
                    slots.value = select(load(I32, slot) == NO_CELL, slots.value, 0)
                    store(slot, cell.to(I32))
        return slots.value

    def _place_in_order(self, count: Value) -> Value:
        """The first cell keeps any slot that it has, so that a sliding window's blocks agree."""
        first = self._visible_cell(const(I64, 0))
        place, offset = load(I64, self._places + 8 * first), Variable(0)
        with when((place >= 0) & (place // BLOCK_CELLS < self._plan["block_count"])):
            block, slot = self._blocks.next(place // BLOCK_CELLS), place % BLOCK_CELLS
            offset.value = select(block["cells", slot] == first, slot, 0)
        self._clear_slots(offset.value + count)
        for index in loop(0, count):
            store(self._slots + 4 * (offset.value + index), self._visible_cell(index).to(I32))
        return offset.value + count

    def _block_for(self, first: Value, cells: Value, seen: Value, previous: Value) -> Value:
        """A later block than `previous` with no other cells in these slots, or else a new one.

        `places` is never cleared. What it holds is only a hint, and is checked here.
        """
        lowest = load(I32, self._slots + 4 * (first + lowest_bit(seen))).to(I64)
        number = Variable(load(I64, self._places + 8 * lowest) // BLOCK_CELLS)
        agrees = Variable(const(BOOL, 0))
        with when((number.value > previous) & (number.value < self._plan["block_count"])):
            held = load(cells.type, self._blocks.next(number.value).address)
            clashes = (held != cells) & (held != NO_CELL) & (cells != NO_CELL)
            agrees.value = (clashes.bitmask() == 0) & ((held == lowest.to(I32)).bitmask() != 0)
        with when(~agrees.value):
            number.value = self._plan["block_count"]
            self._plan["block_count"] = number.value + 1
            store(self._blocks.next(number.value).address, NO_CELL, cells.type)
            self._blocks.next(number.value)["first_reader"] = 0
        block = self._blocks.next(number.value)
        held = load(cells.type, block.address)
        new = Variable(seen & (held == NO_CELL).bitmask())
        store(block.address, select(held == NO_CELL, cells, held))
        with repeat(lambda: new.value != 0):
            slot = lowest_bit(new.value)
            store(self._places + 8 * block["cells", slot], number.value * BLOCK_CELLS + slot)
            new.value &= new.value - 1
        return number.value

    def _add_reader(self, number: Value, token: Value, seen: Value) -> None:
        block, reader = self._blocks.next(number), Fields(Reader, self._next_reader.value)
        self._next_reader.value = reader.next().address
        reader["next"], reader["token"], reader["seen_slots"] = 0, token, seen
        reader["block"] = number
        is_first = block["first_reader"] == 0
        link = select(is_first, block.address_of("first_reader"), block["last_reader"])
        store(link, reader.address)
        block["last_reader"] = reader.address

    def _visible_cell(self, index: Value) -> Value:
        return load(I32, self._visible + 4 * index).to(I64)

    def _clear_slots(self, count: Value) -> None:
        for first in loop(0, count, BLOCK_CELLS):
            store(self._slots + 4 * first, NO_CELL, I32[BLOCK_CELLS])
