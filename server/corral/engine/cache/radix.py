"""A map of the KV memory: which cells exist, which tokens they hold, and who shares them."""

from array import array
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

Tokens: TypeAlias = "array[int]"


def common_length(ours: Tokens, theirs: Tokens, skip: int = 0) -> int:
    """How many tokens `ours` and `theirs[skip:]` begin with alike."""
    size = min(len(ours), len(theirs) - skip)
    if size <= 0 or ours[0] != theirs[skip]:
        return 0
    differs = np.asarray(ours)[:size] != np.asarray(theirs)[skip : skip + size]
    return int(differs.argmax()) or size


@dataclass(eq=False, slots=True)
class Node:
    """Consecutive cells that the same slots share."""

    tokens: Tokens
    start: int
    scope: str
    slots: set[int]
    parent: "Node | None"
    children: list["Node"] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class RadixTree:
    """Each slot owns one path from the root.

    A node stands for real cells, so two slots that each computed the same tokens hold two
    nodes. That keeps `cells` exact, where a tree of tokens alone would count too few.
    """

    def __init__(self) -> None:
        self.cells = 0
        self._root = Node(array("i"), 0, "", set(), None)
        self._last: dict[int, Node] = {}

    def length(self, slot: int) -> int:
        return self._last.get(slot, self._root).end

    def contents(self, slot: int) -> tuple[str, Tokens]:
        tokens = array("i")
        for node in reversed(list(self._path(slot))):
            tokens += node.tokens
        return self._last.get(slot, self._root).scope, tokens

    def slots_in(self, scope: str) -> set[int]:
        return {slot for node in self._root.children if node.scope == scope for slot in node.slots}

    def cells_of(self, slots: Set[int], least: int = 1) -> int:
        """The cells that at least `least` of `slots` own."""
        seen: set[Node] = set()
        for slot in slots:
            for node in self._path(slot):
                if node in seen:
                    break
                seen.add(node)
        return sum(len(node.tokens) for node in seen if len(node.slots & slots) >= least)

    def shared_length(self, slot: int, others: Set[int]) -> int:
        """How many of a slot's first cells one of `others` owns."""
        return next((node.end for node in self._path(slot) if node.slots & others), 0)

    def matches(self, scope: str, tokens: Tokens, limit: int) -> list[tuple[int, Set[int]]]:
        """The lengths, longest first and up to `limit`, that slots match, each with its slots."""
        found: list[tuple[int, Set[int]]] = []
        firsts = tokens[:1]
        pending = [n for n in self._root.children if n.tokens[0] in firsts and n.scope == scope]
        while pending:
            node = pending.pop()
            end = min(node.start + common_length(node.tokens, tokens, node.start), limit)
            if end > node.start:
                found.append((end, node.slots))
            if end == node.end < limit:
                pending += [child for child in node.children if child.tokens[0] == tokens[end]]
        return sorted(found, key=lambda match: -match[0])

    def extend(self, slot: int, scope: str, tokens: Tokens) -> None:
        last = self._last.get(slot, self._root)
        if last.slots == {slot}:
            last.tokens += tokens
        else:
            self._last[slot] = Node(tokens[:], last.end, scope, {slot}, last)
            last.children.append(self._last[slot])
        self.cells += len(tokens)

    def share(self, source: int, target: int, length: int) -> None:
        node = next(node for node in self._path(source) if node.start < length)
        self._last[target] = node if node.end == length else _split(node, length)
        for shared in self._path(target):
            shared.slots.add(target)

    def remove(self, slot: int) -> None:
        for node in list(self._path(slot)):
            node.slots.remove(slot)
            if not node.slots:
                _replace(node)
                self.cells -= len(node.tokens)
            elif len(node.children) == 1 and node.children[0].slots == node.slots:
                _merge(node, node.children[0])
        self._last.pop(slot, None)

    def _path(self, slot: int) -> Iterator[Node]:
        """The slot's nodes, from its last to its first."""
        node = self._last.get(slot, self._root)
        while node.parent:
            yield node
            node = node.parent


def _split(node: Node, position: int) -> Node:
    """Return a new head for `node`. The tail keeps its identity, since slots may end there."""
    cut = position - node.start
    head = Node(node.tokens[:cut], node.start, node.scope, set(node.slots), node.parent, [node])
    _replace(node, head)
    node.tokens, node.start, node.parent = node.tokens[cut:], position, head
    return head


def _merge(head: Node, tail: Node) -> None:
    _replace(head, tail)
    tail.tokens, tail.start, tail.parent = head.tokens + tail.tokens, head.start, head.parent


def _replace(old: Node, *new: Node) -> None:
    assert old.parent is not None
    at = old.parent.children.index(old)
    old.parent.children[at : at + 1] = new
