"""`MUL_MAT` and `MUL_MAT_ID` on packed weights. A dense matrix is a mixture with one expert.

The threads convert the activations together, while one sorts the tokens by expert and cuts them
into slabs. A unit of work is then one panel of an expert times one slab.
"""

import ctypes
from ctypes import c_int64, c_void_p

from corral.backends.kernels.ir.control import Function, Variable, loop, when
from corral.backends.kernels.ir.memory import Fields, load, store
from corral.backends.kernels.ir.types import F32, I32, I64
from corral.backends.kernels.ir.values import Value, ceiling_division, maximum, minimum, select
from corral.backends.kernels.isa import Isa
from corral.backends.kernels.matmul.float_tiles import FloatTiles
from corral.backends.kernels.matmul.panels import GROUP
from corral.backends.kernels.matmul.quantised_tiles import PowerOfTwoTiles, QuantisedTiles
from corral.backends.kernels.matmul.tiles import Row, Tiles
from corral.backends.kernels.team import Team, even_share
from corral.backends.kernels.weight_types import Quantised, WeightType
from corral.backends.kernels.workspace import Node, PackedWeight, areas

_NO_EXPERT = -1
"""This id gives a row of zeros."""
_SLAB_BYTES = 400_000
"""A slab's activations are read again for every panel, and so must stay in the L2 cache."""
_UNPACK_FROM = 4
"""From this many tiles on, a panel is unpacked once for them all."""
_LONE_TILE_LEAD = 16384
"""A tile prefetches this many bytes ahead if no other reads its panel."""


class _Slab(ctypes.Structure):
    """Some tokens that go to one expert."""

    _fields_ = (("panels", c_void_p), ("rows", c_void_p), ("count", c_int64))


class _Product:
    """The sizes of one node's product, and where its parts lie in the scratch memory."""

    def __init__(self, tiles: Tiles, node: Node, scratch: Value | int, threads: Value) -> None:
        self.node, self.tiles = node, tiles
        self.weight, self.inputs, self.expert_ids = map(node.source, range(3))
        self.groups = ceiling_division(self.inputs.size(0), GROUP)
        self.panels = ceiling_division(node.size(0), tiles.isa.panel_rows)
        blocks = ceiling_division(self.inputs.size(0), tiles.shape.weights)
        self.panel_bytes = blocks * (tiles.shape.size * tiles.isa.panel_rows)
        self.input_count, self.output_count = (
            each.size(1) * each.size(2) * each.size(3) for each in (self.inputs, node)
        )
        self.input_bytes = self.groups * tiles.record_size
        self.unpacked_bytes = self.groups * (2 * GROUP * tiles.isa.panel_rows)
        # The activations come first, so that the next product finds them in the same place.
        self.activations, self.rows, self.slab_count, self.slabs, self.starts, *rest = areas(
            scratch,
            self.input_count * self.input_bytes,
            self.output_count * ctypes.sizeof(Row),
            8,
            self.output_count * ctypes.sizeof(_Slab),
            (self.weight.size(2) + 1) * 8,
            threads * self.unpacked_bytes,
        )
        self.unpacked, self.end = rest

    def convert_activations(self, team: Team) -> None:
        first, stop = team.share(self.input_count * self.groups)
        for index in loop(first // self.groups, ceiling_division(stop, self.groups)):
            source, base = self.inputs.at(*_indices(self.inputs, index)), index * self.groups
            for group in loop(maximum(first - base, 0), minimum(stop - base, self.groups)):
                record = self.activations + (base + group) * self.tiles.record_size
                count = self.inputs.size(0) - group * GROUP
                self.tiles.convert(source + group * (4 * GROUP), count, record)

    def sort_by_expert(self) -> None:
        """A counting sort, after which `starts` holds where each expert's rows end."""
        experts = self.weight.size(2)
        for expert in loop(0, experts + 1):
            store(self.starts + 8 * expert, 0)
        for index in loop(0, self.output_count):
            with when((expert := self._expert_of(index)) != _NO_EXPERT):
                counter = self.starts + 8 * (expert + 1)
                store(counter, load(I64, counter) + 1)
        for expert in loop(0, experts):
            counter = self.starts + 8 * expert
            store(counter + 8, load(I64, counter + 8) + load(I64, counter))
        for index in loop(0, self.output_count):
            expert, (first, *rest) = self._expert_of(index), _indices(self.node, index)
            output = self.node.at(first, *rest)
            with when(expert == _NO_EXPERT):
                for column in loop(0, self.node.size(0)):
                    store(output + 4 * column, 0, F32)
            with when(expert != _NO_EXPERT):
                counter = self.starts + 8 * expert
                row = Fields(Row, self.rows).next(load(I64, counter))
                store(counter, load(I64, counter) + 1)
                # All of a token's experts may read one input.
                token, inputs_each = index // self.node.size(1), self.inputs.size(1)
                source = token * inputs_each + first % inputs_each
                row["activations"] = self.activations + source * self.input_bytes
                row["output"] = output

    def cut_into_slabs(self) -> None:
        panels = Fields(PackedWeight, self.weight.fields["attachment"])["panels"]
        most = maximum(_SLAB_BYTES // self.input_bytes, 8 * self.tiles.isa.tokens)
        first, count, tokens = Variable(0), Variable(0), self.tiles.isa.tokens
        for expert in loop(0, self.weight.size(2)):
            stop = load(I64, self.starts + 8 * expert)
            slabs = maximum(ceiling_division(stop - first.value, most), 1)
            size = ceiling_division(stop - first.value, slabs * tokens) * tokens
            for start in loop(first.value, stop, size):
                slab = Fields(_Slab, self.slabs).next(count.value)
                slab["panels"] = panels + expert * self.panels * self.panel_bytes
                slab["rows"] = Fields(Row, self.rows).next(start).address
                slab["count"] = minimum(stop - start, size)
                count.value += 1
            first.value = stop
        store(self.slab_count, count.value)

    def _expert_of(self, index: Value) -> Value:
        """Without ids, a stack of matrices is spread evenly over the planes of the activations."""
        ids, used, planes = self.expert_ids, self.node.size(1), self.node.size(2)
        expert = Variable(index // used % planes * self.weight.size(2) // planes)
        with when(ids.address != 0):
            expert.value = load(I32, ids.at(index // used) + index % used * ids.stride(0)).to(I64)
        return expert.value


def _indices(node: Node, index: Value) -> tuple[Value, Value, Value]:
    plane = index // node.size(1)
    return index % node.size(1), plane % node.size(2), plane // node.size(2)


def tiles_for(isa: Isa, weights: WeightType) -> Tiles:
    if isinstance(weights, Quantised):
        is_coarse = weights.has_minimum and weights.block_weights > GROUP
        return (PowerOfTwoTiles if is_coarse else QuantisedTiles)(isa, weights)
    return FloatTiles(isa, weights)


def emit(isa: Isa, weights: WeightType) -> None:
    tiles = tiles_for(isa, weights)
    by_size = {size: tiles.tile(size, tiles.shape) for size in range(1, isa.tokens + 1)}
    unpack = unpacked_tile = None
    if isinstance(tiles, QuantisedTiles) and tiles.shape.size < tiles.shape.weights:
        plain, unpack = tiles.unpacked()
        unpacked_tile = plain.tile(isa.tokens, tiles.shape)

    def multiply(product: _Product, slab: Fields, number: Value, spare: Value) -> None:
        """The tiles over one panel share the prefetching of the next, which evens out the reads."""
        panel, count = slab["panels"] + number * product.panel_bytes, slab["count"]
        passes = ceiling_division(count, isa.tokens)
        upcoming = panel + select(passes == 1, _LONE_TILE_LEAD, product.panel_bytes)
        unpacks = passes >= _UNPACK_FROM
        if unpack:
            with when(unpacks):
                unpack(panel, spare, product.groups)
        for index in loop(0, passes):
            first, stop = even_share(count, index, passes)
            # Eight tokens go as four and four, unless only full tiles can read the unpacked panel.
            first = select(unpacks, index * isa.tokens, first)
            size = select(unpacks, minimum(count - first, isa.tokens), stop - first)
            arguments = (
                *(Fields(Row, slab["rows"]).next(first).address, product.groups),
                *(number * isa.panel_rows, product.node.size(0)),
                *(upcoming + product.panel_bytes * index // passes, passes),
            )
            if unpacked_tile:
                with when(is_unpacked := unpacks & (size == isa.tokens)):
                    unpacked_tile(spare, *arguments)
                size = select(is_unpacked, 0, size)
            for tokens, tile in by_size.items():
                with when(size == tokens):
                    tile(panel, *arguments)

    def run(address: Value, thread: Value, threads: Value, workspace: Value) -> None:
        team, node = Team(isa, thread, threads, workspace), Node(address)
        product = _Product(tiles, node, team.scratch, team.threads)
        with when(team.thread == 0):
            product.sort_by_expert()
            product.cut_into_slabs()
        with when(node.diversion["is_converted"] == 0):
            product.convert_activations(team)
        team.start_together()
        spare = product.unpacked + team.thread * product.unpacked_bytes
        for unit in team.units(load(I64, product.slab_count) * product.panels):
            slab = Fields(_Slab, product.slabs).next(unit // product.panels)
            multiply(product, slab, unit % product.panels, spare)

    Function(run, "run")
    Function(lambda node, threads: _Product(tiles, Node(node), 0, threads).end, "scratch_size")
