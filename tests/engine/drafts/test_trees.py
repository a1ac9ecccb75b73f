"""Growing trees from guesses, and choosing how much of them a call checks."""

import math
from itertools import islice
from random import Random

import pytest

from corral.engine.drafts.costs import StepCosts, after_waiting, best_drafts
from corral.engine.drafts.tree import likeliest_nodes, with_guess

SLOW_IN_PAIRS = [12, 30, 40, 42, 50, 54, 58, 49, 200]


def random_guesser(seed, asked):
    def guess(path):
        asked.append(path)
        random = Random(f"{seed} {path}")
        shares = [random.random() ** 3 for _ in range(4)]
        return {token: share / sum(shares) for token, share in enumerate(shares[1:])}

    return guess


@pytest.mark.parametrize("forks", [0, 1, 3, 99])
def test_a_tree_is_the_likeliest_of_its_size_and_its_branches_are_lines(forks):
    for seed in range(50):
        guess = random_guesser(seed, asked := [])
        nodes = list(islice(likeliest_nodes(guess, forks), 10))
        paths, chances = [node.path for node in nodes], [node.chance for node in nodes]
        assert set(asked) <= {(), *paths}
        assert chances == sorted(chances, reverse=True)
        assert all(path[:-1] in [(), *paths[:at]] for at, path in enumerate(paths))
        for branch in {node.branch for node in nodes}:
            line = [node.path for node in nodes if node.branch == branch]
            assert branch <= forks
            assert line[:-1] == [path[:-1] for path in line[1:]]
        for path, chance in [((), 1), *zip(paths, chances, strict=True)] if forks == 99 else ():
            left_out = [p for token, p in guess(path).items() if (*path, token) not in paths]
            assert chance * max(left_out, default=0) <= max(min(chances, default=0), 0.01)


def test_a_raised_guess_takes_its_share_from_the_others():
    assert with_guess({1: 0.5, 2: 0.25}, 1, 0.75) == {1: 0.75, 2: 0.125}
    assert with_guess({1: 0.5, 2: 0.25}, 1, 0.4) == {1: 0.4, 2: 0.25}


def sizes(table, *lines):
    """Each line is a draft's probability for each token, and its length."""
    trees = [
        islice(likeliest_nodes(lambda path, p=probability: {0: p}, forks=0), length)
        for probability, length in lines
    ]
    return list(map(len, best_drafts(trees, len(lines), table[len(lines) - 1 :])))


def test_a_draft_is_taken_only_where_it_beats_its_cost():
    assert sizes(SLOW_IN_PAIRS, (0.95, 7)) == [7]
    assert sizes(SLOW_IN_PAIRS, (0.6, 7)) == sizes(SLOW_IN_PAIRS, (1, 1)) == [0]
    assert sizes([5, 5, 9, 11], (0.3, 7)) == [1]
    assert sizes(SLOW_IN_PAIRS, (0.2, 7), (0.95, 7)) == [0, 6]


def test_no_draft_stalls_a_stream():
    table = [0.1 + 0.02 * nodes for nodes in range(20)]
    assert sizes(table, (1, 19)) == [19]
    assert sizes(after_waiting(table, 0), (1, 19)) == [6]
    assert sizes(after_waiting(table, 0.08), (1, 19)) == [2]
    assert after_waiting(table, 1)[:2] == [1.1, 1.12]
    assert after_waiting(table, 1)[2] == math.inf


def test_one_slow_timing_does_not_rule_a_size_out_for_long():
    costs = StepCosts()
    assert costs.table(1) == []
    for size in range(1, 9):
        costs.observe(size, 10 if size == 1 else 500)
    assert sizes(costs.table(1), (0.9, 7)) == [0]
    for _ in range(40):
        costs.observe(1, 10)
    assert sizes(costs.table(1), (0.9, 7)) != [0]


def test_jitter_does_not_drive_the_level_and_the_multiples_apart():
    costs, random = StepCosts(), Random(0)
    for _ in range(10_000):
        costs.observe(size := random.randint(1, 3), (9 + size) * random.uniform(0.7, 1.4))
    assert costs.table(1)[:3] == pytest.approx([10, 11, 12], rel=0.3)
    assert 0.5 < costs._level.value < 2


def test_all_sizes_follow_a_change_of_pace_that_one_has_shown():
    costs = StepCosts()
    for _ in range(20):
        costs.observe(1, 10)
        costs.observe(4, 12)
    for _ in range(50):
        costs.observe(4, 36)
    one, _, _, four = costs.table(1)[:4]
    assert four == pytest.approx(36, rel=0.05)
    assert four / one < 1.5
