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
class Run:
    """Consecutive cells with the same owners."""

    tokens: Tokens
    start: int
    scope: str
    owners: set[int]
    parent: "Run | None"
    children: list["Run"] = field(default_factory=list)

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
        self._root = Run(array("i"), 0, "", set(), None)
        self._last: dict[int, Run] = {}

    def length(self, slot: int) -> int:
        return self._last.get(slot, self._root).end

    def contents(self, slot: int) -> tuple[str, Tokens]:
        tokens = array("i")
        for run in reversed(list(self._path(slot))):
            tokens += run.tokens
        return self._last.get(slot, self._root).scope, tokens

    def slots_in(self, scope: str) -> set[int]:
        return {slot for run in self._root.children if run.scope == scope for slot in run.owners}

    def cells_of(self, slots: Set[int], least: int = 1) -> int:
        """The cells that at least `least` of `slots` own."""
        seen: set[Run] = set()
        for slot in slots:
            for run in self._path(slot):
                if run in seen:
                    break
                seen.add(run)
        return sum(len(run.tokens) for run in seen if len(run.owners & slots) >= least)

    def shared_length(self, slot: int, others: Set[int]) -> int:
        """How many of a slot's first cells one of `others` owns."""
        return next((run.end for run in self._path(slot) if run.owners & others), 0)

    def matches(self, scope: str, tokens: Tokens, limit: int) -> list[tuple[int, Set[int]]]:
        """Lengths up to `limit` at which slots hold a prefix of `tokens`, longest first."""
        found: list[tuple[int, Set[int]]] = []
        firsts = tokens[:1]
        pending = [r for r in self._root.children if r.tokens[0] in firsts and r.scope == scope]
        while pending:
            run = pending.pop()
            end = min(run.start + common_length(run.tokens, tokens, run.start), limit)
            if end > run.start:
                found.append((end, run.owners))
            if end == run.end < limit:
                pending += [child for child in run.children if child.tokens[0] == tokens[end]]
        return sorted(found, key=lambda match: -match[0])

    def extend(self, slot: int, scope: str, tokens: Tokens) -> None:
        last = self._last.get(slot, self._root)
        if last.owners == {slot}:
            last.tokens += tokens
        else:
            self._last[slot] = Run(tokens[:], last.end, scope, {slot}, last)
            last.children.append(self._last[slot])
        self.cells += len(tokens)

    def share(self, source: int, target: int, length: int) -> None:
        run = next(run for run in self._path(source) if run.start < length)
        self._last[target] = run if run.end == length else _split(run, length)
        for shared in self._path(target):
            shared.owners.add(target)

    def remove(self, slot: int) -> None:
        for run in list(self._path(slot)):
            run.owners.remove(slot)
            if not run.owners:
                _siblings(run).remove(run)
                self.cells -= len(run.tokens)
            elif len(run.children) == 1 and run.children[0].owners == run.owners:
                _merge(run, run.children[0])
        self._last.pop(slot, None)

    def _path(self, slot: int) -> Iterator[Run]:
        """From the slot's last run to its first."""
        run = self._last.get(slot, self._root)
        while run.parent:
            yield run
            run = run.parent


def _split(run: Run, position: int) -> Run:
    """Return a new head for `run`. The tail keeps its identity, since slots may end there."""
    cut = position - run.start
    head = Run(run.tokens[:cut], run.start, run.scope, set(run.owners), run.parent, [run])
    _replace(run, head)
    run.tokens, run.start, run.parent = run.tokens[cut:], position, head
    return head


def _merge(head: Run, tail: Run) -> None:
    _replace(head, tail)
    tail.tokens, tail.start, tail.parent = head.tokens + tail.tokens, head.start, head.parent


def _replace(old: Run, new: Run) -> None:
    siblings = _siblings(old)
    siblings[siblings.index(old)] = new


def _siblings(run: Run) -> list[Run]:
    assert run.parent is not None
    return run.parent.children
