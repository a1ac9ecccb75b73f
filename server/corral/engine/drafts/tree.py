"""A draft is a tree of guesses at a sequence's next tokens. One call checks all of its paths."""

from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from typing import NamedTuple, TypeAlias

Path: TypeAlias = tuple[int, ...]
"""Drafted tokens that follow each other, from the end of the sequence on."""
Guesses: TypeAlias = dict[int, float]
"""Tokens that may come next, each with its probability."""

_LEAST_CHANCE = 0.01


class Node(NamedTuple):
    path: Path
    """It ends in the node's own token."""
    chance: float
    """The probability that the whole path will be accepted."""
    branch: int
    """A node continues its parent's branch, unless a likelier sibling does. The trunk is 0."""


Draft: TypeAlias = tuple[Node, ...]
"""Every node comes after its parent."""


def likeliest_nodes(guess: Callable[[Path], Guesses], forks: int) -> Iterator[Node]:
    """A tree's nodes by falling chance, so that any first few are the best draft of that size.

    At most `forks` branches leave the trunk. `guess` is asked only about nodes that were taken.
    """
    frontier: list[tuple[float, Path, int]] = []
    node, continued, opened = Node((), 1.0, 0), set[Path](), 0
    while True:
        for token, probability in guess(node.path).items():
            if (chance := node.chance * probability) >= _LEAST_CHANCE:
                heappush(frontier, (-chance, (*node.path, token), node.branch))
        while frontier and opened == forks and frontier[0][1][:-1] in continued:
            heappop(frontier)
        if not frontier:
            return
        negated, path, branch = heappop(frontier)
        if path[:-1] in continued:
            opened = branch = opened + 1
        continued.add(path[:-1])
        yield (node := Node(path, -negated, branch))


def likeliest(guesses: Guesses) -> int:
    return max(guesses, key=guesses.__getitem__)


def with_guess(guesses: Guesses, token: int, probability: float) -> Guesses:
    """Give `token` this probability. What it gains is taken from the others."""
    before = guesses.get(token, 0.0)
    left = (1 - probability) / (1 - before) if probability > before else 1.0
    return {other: share * left for other, share in guesses.items()} | {token: probability}
