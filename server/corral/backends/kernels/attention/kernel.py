"""`FLASH_ATTN_EXT`: one kernel for streams, drafts, shared prefixes, prompts and encoders.

A unit of work is some tokens and some heads. It goes through the plan's blocks, and stages each
KV head of a block once for all of its queries that see any of it.
"""

import ctypes
from collections.abc import Iterator

from corral.backends.kernels.attention.plan import BLOCK_CELLS, Block, Plan, Reader
from corral.backends.kernels.attention.tiles import AttentionTiles, HeadShape, Query, Source, Staged
from corral.backends.kernels.ir.control import Function, Variable, loop, repeat, when
from corral.backends.kernels.ir.elementary import LOG2_E
from corral.backends.kernels.ir.memory import Fields, load, stack, store
from corral.backends.kernels.ir.types import I32, I64
from corral.backends.kernels.ir.values import (
    Value,
    ceiling_division,
    const,
    highest_bit,
    lanes_of,
    lowest_bit,
    maximum,
    minimum,
    select,
)
from corral.backends.kernels.isa import Isa
from corral.backends.kernels.team import Team, even_share
from corral.backends.kernels.workspace import Node, areas

_MOST_TOKENS = 64
"""A unit has at most this many tokens, since their queries' states must stay in the L2 cache."""
_SCALE, _SOFT_CAP = 0, 2
"""These are the places of those floats among the node's parameters."""
_QUERY_SIZE = ctypes.sizeof(Query)


class _Attention:
    """The sizes of one node's attention, and how it is cut into units."""

    def __init__(self, tiles: AttentionTiles, node: Node, threads: Value) -> None:
        self.tiles, self.node = tiles, node
        self.queries, self.keys, self.values, _, self.sinks = map(node.source, range(5))
        self.tokens = self.queries.size(1) * self.queries.size(3)
        self.heads = self.queries.size(2)
        self.heads_per_kv = self.heads // self.keys.size(2)
        self.head_parts = minimum(threads, self.heads)
        fewest_parts = ceiling_division(self.tokens, _MOST_TOKENS)
        self.token_parts = maximum(fewest_parts, minimum(threads // self.head_parts, self.tokens))
        self.thread_bytes = self.areas(const(I64, 0))[-1]

    def areas(self, start: Value) -> list[Value]:
        """One thread's staged keys and values, readers, queries and states, and their end."""
        tiles, tokens = self.tiles, ceiling_division(self.tokens, self.token_parts)
        return areas(
            start,
            2 * BLOCK_CELLS * tiles.key_size,
            2 * BLOCK_CELLS * tiles.value_size,
            8 * tokens,
            _QUERY_SIZE * tokens * self.heads_per_kv,
            tiles.state_size * tokens * ceiling_division(self.heads, self.head_parts),
        )


class _Unit:
    def __init__(self, attention: _Attention, number: Value, scratch: Value) -> None:
        self._all, self._tiles = attention, attention.tiles
        parts = attention.token_parts
        self._first_token, self._stop_token = even_share(attention.tokens, number % parts, parts)
        heads = even_share(attention.heads, number // parts, attention.head_parts)
        self._first_head, self._stop_head = heads
        keys, values, self._readers, self._queries, self._states, _ = attention.areas(scratch)

        self._staged = staged = Fields(Staged, stack(ctypes.sizeof(Staged)))
        scale, cap = (attention.node.diversion["original_params", at] for at in (_SCALE, _SOFT_CAP))
        staged["keys"], staged["values"] = keys, values
        staged["scale"] = select(cap == 0, scale * LOG2_E, scale / cap)
        staged["soft_cap"] = cap * LOG2_E

    def run(self, plan: Fields, stage: Function, tiles_by_size: dict[int, Function]) -> None:
        first_kv = self._first_head // self._all.heads_per_kv
        stop_kv = ceiling_division(self._stop_head, self._all.heads_per_kv)
        for token, head in self._tokens_and_heads():
            self._tiles.start(self._state(token, head))
        for number in loop(0, plan["block_count"]):
            block = Fields(Block, plan["blocks"]).next(number)
            following = block.next((number + 1 < plan["block_count"]).to(I64))
            readers, seen = self._list_readers(block)
            with when(readers > 0):
                cells = self._cells_to_stage(block, seen)
                for head in loop(first_kv, stop_kv):
                    is_last = head + 1 == stop_kv
                    next_cells = select(is_last, following.address_of("cells"), cells)
                    upcoming = self._source(next_cells, select(is_last, first_kv, head + 1))
                    self._staged["upcoming"] = upcoming
                    stage(self._staged.address, self._source(cells, head))
                    self._run_tiles(self._list_queries(readers, head), tiles_by_size)
        for token, head in self._tokens_and_heads():
            node, sinks = self._all.node, self._all.sinks
            target = node.data + (token * self._all.heads + head) * node.stride(1)
            self._tiles.finish(self._state(token, head), sinks, head, target)

    def _tokens_and_heads(self) -> Iterator[tuple[Value, Value]]:
        for head in loop(self._first_head, self._stop_head):
            for token in loop(self._first_token, self._stop_token):
                yield token, head

    def _state(self, token: Value, head: Value) -> Value:
        place = (head - self._first_head) * (self._stop_token - self._first_token)
        return self._states + (place + token - self._first_token) * self._tiles.state_size

    def _list_readers(self, block: Fields) -> tuple[Value, Value]:
        """List a block's readers in this unit. Returns their number and the slots that they see."""
        address, count, seen = Variable(block["first_reader"]), Variable(0), Variable(0)
        with repeat(lambda: address.value != 0):
            reader = Fields(Reader, address.value)
            token = reader["token"]
            with when((token >= self._first_token) & (token < self._stop_token)):
                store(self._readers + 8 * count.value, reader.address)
                count.value += 1
                seen.value |= reader["seen_slots"]
            address.value = select(token < self._stop_token, reader["next"], 0)
        return count.value, seen.value

    def _cells_to_stage(self, block: Fields, seen: Value) -> Value:
        """A slot that nobody sees gets a cell that is known to hold finite numbers."""
        first = lowest_bit(seen)
        self._staged["first_slot"], self._staged["stop_slot"] = first, highest_bit(seen) + 1
        held, cells = load(I32[BLOCK_CELLS], block.address_of("cells")), stack(4 * BLOCK_CELLS)
        store(cells, select(lanes_of(seen, BLOCK_CELLS), held, block["cells", first].to(I32)))
        return cells

    def _source(self, cells: Value, kv_head: Value) -> Value:
        keys, values = self._all.keys, self._all.values
        source = Fields(Source, stack(ctypes.sizeof(Source)))
        source["keys"], source["key_stride"] = keys.at(0, kv_head), keys.stride(1)
        source["values"], source["value_stride"] = values.at(0, kv_head), values.stride(1)
        source["cells"] = cells
        return source.address

    def _list_queries(self, readers: Value, kv_head: Value) -> Value:
        """List the readers' queries that attend through a KV head, and return the list's end."""
        queries, per_kv, end = self._all.queries, self._all.heads_per_kv, Variable(self._queries)
        first_head = maximum(kv_head * per_kv, self._first_head)
        stop_head = minimum((kv_head + 1) * per_kv, self._stop_head)
        for index in loop(0, readers):
            reader = Fields(Reader, load(I64, self._readers + 8 * index))
            token = reader["token"]
            vectors = queries.at(token % queries.size(1), 0, token // queries.size(1))
            for head in loop(first_head, stop_head):
                query = Fields(Query, end.value)
                query["vector"] = vectors + head * queries.stride(2)
                query["state"], query["seen_slots"] = self._state(token, head), reader["seen_slots"]
                end.value += _QUERY_SIZE
        return end.value

    def _run_tiles(self, end: Value, tiles_by_size: dict[int, Function]) -> None:
        largest = max(tiles_by_size)
        for first in loop(self._queries, end, largest * _QUERY_SIZE):
            count = minimum((end - first) // _QUERY_SIZE, largest)
            for size, tile in tiles_by_size.items():
                with when(count == size):
                    tile(self._staged.address, first)


def emit(isa: Isa, shape: HeadShape) -> None:
    tiles = AttentionTiles(isa, shape)
    stage, by_size = tiles.stage(), {size: tiles.tile(size) for size in range(1, isa.queries + 1)}

    def run(address: Value, thread: Value, threads: Value, workspace: Value) -> None:
        team, node = Team(isa, thread, threads, workspace), Node(address)
        team.start_together()
        attention = _Attention(tiles, node, team.threads)
        plan = Fields(Plan, node.diversion["plan"])
        scratch = team.scratch + team.thread * attention.thread_bytes
        for number in team.units(attention.token_parts * attention.head_parts):
            _Unit(attention, number, scratch).run(plan, stage, by_size)

    def scratch_size(node: Value, threads: Value) -> Value:
        """Fewer threads may run the node, and each then has more heads."""
        return threads * _Attention(tiles, Node(node), const(I64, 1)).thread_bytes

    Function(run, "run")
    Function(scratch_size, "scratch_size")
