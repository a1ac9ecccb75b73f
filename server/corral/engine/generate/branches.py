"""Giving a draft's branches slots of their own, for as long as one call and its sampling take.

A token attends to the cells of its slot. So each branch shares the sequence's cells in a spare
slot, and a node lies in the slot of every branch that passes through it.
"""

from collections.abc import Iterator

from corral.backends.llama.batch import Run
from corral.backends.llama.context import DecoderContext
from corral.engine.drafts.tree import Path
from corral.engine.sequence import Chunk


def _slots_of(chunk: Chunk) -> list[int]:
    """The slot of each of a draft's branches. The trunk's is the sequence's own."""
    assert chunk.sequence.slot is not None
    return [chunk.sequence.slot, *chunk.spare_slots]


def runs_of(chunk: Chunk) -> Iterator[Run]:
    """A chunk's tokens and then its draft's, in the order of their logits."""
    sequence, slots = chunk.sequence, _slots_of(chunk)
    tokens, position = sequence.tokens[chunk.start : chunk.end], sequence.position(chunk.start)
    if not chunk.spare_slots:
        tokens.extend(node.path[-1] for node in chunk.draft)
        yield slots[0], tokens, position, chunk.outputs
        return
    passing = {node.path: set[int]() for node in chunk.draft}
    for node in chunk.draft:
        for depth in range(len(node.path)):
            passing[node.path[: depth + 1]].add(slots[node.branch])
    yield tuple(slots), tokens, position, 1
    for path, sharers in passing.items():
        yield tuple(sharers), path[-1:], position + len(path), 1


def fork(context: DecoderContext, chunk: Chunk) -> None:
    trunk, *spares = _slots_of(chunk)
    for spare in spares:
        context.share(trunk, spare, chunk.sequence.position(chunk.start))


def merge(context: DecoderContext, chunk: Chunk, accepted: Path) -> None:
    """Leave the accepted path at the start of the trunk, and empty the other branches' slots."""
    trunk, *spares = slots = _slots_of(chunk)
    off_trunk = [n for n in chunk.draft if n.branch and n.path == accepted[: len(n.path)]]
    if off_trunk:
        root = chunk.sequence.position(chunk.start)
        first, end = root + len(off_trunk[0].path), root + len(accepted) + 1
        context.truncate(trunk, first)
        context.share(slots[off_trunk[-1].branch], trunk, end, start=first)
    for spare in spares:
        context.clear(spare)
