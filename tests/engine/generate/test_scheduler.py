from itertools import count
from random import Random

import pytest

from corral.engine.cache.prefix_cache import Match
from tests.engine.simulation import SPAN, Simulation, SlowStore

KINDS = ["full", "window", "recurrent"]
FRESH_TOKENS = count(10)


def distinct(size):
    return [next(FRESH_TOKENS) for _ in range(size)]


def random_traffic(simulation, random, callers):
    """Prompts grow from earlier ones and their replies, over few tokens, so that they overlap."""
    known = [[]]
    for _ in range(150):
        action = random.random()
        if action < 0.3:
            stem = random.choice(known)
            stem = list(stem[: random.choice([len(stem), random.randint(0, len(stem))])])
            prompt = (stem + random.choices(range(3), k=random.randint(1, 40)))[:90]
            # A span that the stem cut off is made whole again.
            prompt = [
                cell
                for token in prompt
                for cell in (SPAN if token == SPAN[0] else [token] * (token >= 0))
            ]
            prompt += [*SPAN, 0] if random.random() < 0.3 else [0]
            prompt = prompt if len(prompt) < 105 else [0]
            stops = [
                at for at in random.sample(range(1, 100), 4) if at < len(prompt) and prompt[at] >= 0
            ]
            generate = random.randint(0, min(120, simulation.memory.cells - len(prompt)))
            for _ in range(random.choice([1, 1, 1, 3])):
                scope, scored = random.choice("aab"), random.random() < 0.1 and min(prompt) >= 0
                adapters = random.choice([(), (), ((0, 1.0),)])
                known.append(
                    simulation.add(
                        prompt, generate, scope, scored, stops, adapters, random.choice(callers)
                    ).tokens
                )
        elif action < 0.36 and simulation.active:
            simulation.cancel(random.choice(simulation.active))
        elif action < 0.5 and simulation.store:
            simulation.store.finish_reads()
        elif simulation.active:
            simulation.step(budget=random.randint(1, 64))


@pytest.mark.parametrize("stores", [False, True], ids=["memory alone", "a slow store"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thorough
def test_random_traffic_keeps_every_invariant_and_leaks_nothing(kind, stores, monkeypatch):
    monkeypatch.setattr("corral.engine.cache.tiers._MIN_MOVED_TOKENS", 4)
    preemptions = reused = reads = 0
    for seed in range(12 if stores else 25):
        random = Random(seed)
        parallel = random.randint(1, 8)
        cells, slots = random.randint(110, 500), parallel + random.randint(1, 6)
        simulation = Simulation(cells, slots, parallel, kind, SlowStore() if stores else None)
        random_traffic(simulation, random, callers="aaabc" if seed % 2 else "a")
        simulation.drain()

        assert simulation.cache.live_cells() == 0
        while simulation.cache.evict():
            pass
        simulation.tiers.flush()
        assert simulation.memory.used == simulation.cache.used_cells == 0
        assert {simulation.cache.acquire(Match()) for _ in range(slots)} == set(range(slots))
        preemptions += simulation.scheduler.preemptions
        reused += sum(sequence.reused for sequence in simulation.finished)
        reads += len(simulation.store.reads) if stores else 0
    assert reads > 25 or not stores
    assert preemptions > 10
    assert reused > 100


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefix_is_computed_once_for_requests_that_arrive_together(kind):
    simulation, system = Simulation(kind=kind), distinct(150)
    for _ in range(8):
        simulation.add(system + distinct(5), 1)
    simulation.drain()
    assert simulation.tokens_run == 150 + 8 * 5


@pytest.mark.parametrize("kind", KINDS)
def test_choices_fork_after_one_prefill(kind):
    simulation, prompt = Simulation(kind=kind), distinct(100)
    for _ in range(4):
        simulation.add(prompt, 1)
    simulation.drain()
    assert simulation.tokens_run == 100 + 3


@pytest.mark.parametrize("kind", KINDS)
def test_choices_wait_for_one_read_of_their_stored_prefix_while_a_stream_goes_on(kind):
    simulation, history = Simulation(kind=kind, store=SlowStore()), distinct(150)
    simulation.add(history, 1)
    simulation.drain()
    simulation.cache.evict()
    stream, prompt = simulation.add(distinct(1), 100), history + distinct(5)
    choices = [simulation.add(prompt, 1) for _ in range(3)]
    for _ in range(10):
        assert [chunk.sequence for chunk in simulation.step()] == [stream]
    simulation.store.finish_reads()
    simulation.drain()
    assert [choice.reused for choice in choices] == [150, 154, 154]
    assert len(simulation.store.reads) == 1


def test_followers_take_over_when_their_leader_is_cancelled():
    simulation, prompt = Simulation(), distinct(100)
    leader, follower = simulation.add(prompt, 1), simulation.add(prompt, 1)
    simulation.step()
    simulation.cancel(leader)
    simulation.drain()
    assert simulation.finished == [follower]
    assert simulation.tokens_run == 100


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_turn_computes_only_what_is_new(kind):
    simulation = Simulation(kind=kind)
    first = simulation.add(distinct(50), 10)
    simulation.drain()
    second = simulation.add([*first.tokens, *distinct(5)], 1)
    simulation.drain()
    assert second.reused == 59


def test_the_least_recently_used_prefix_goes_first():
    simulation = Simulation(cells=250)
    old, recent = distinct(100), distinct(100)
    for prompt in (old, recent, distinct(100)):
        simulation.add(prompt, 1)
        simulation.drain()
    again = simulation.add(recent, 1)
    simulation.drain()
    assert again.reused == 99
    assert simulation.cache.match(simulation.add(old, 1)).length == 0


def test_streams_move_and_a_short_prompt_passes_while_a_long_one_is_read():
    simulation = Simulation(cells=2000)
    stream = simulation.add(distinct(3), 100)
    simulation.step()
    long = simulation.add(distinct(1000), 1)
    for _ in range(10):
        assert stream in [chunk.sequence for chunk in simulation.step()]
    short = simulation.add(distinct(20), 1)
    simulation.step()
    assert simulation.finished == [short]
    assert long.gap > 500


@pytest.mark.parametrize("cells", [320, 5000], ids=["short of memory", "short of budget"])
def test_a_flood_of_short_requests_starves_no_long_one(cells):
    simulation = Simulation(cells=cells)
    for _ in range(4):
        simulation.add(distinct(30), 3)
    long = simulation.add(distinct(300), 5)
    for _ in range(250):
        while len(simulation.active) < 12:
            simulation.add(distinct(30), 3)
        simulation.step()
    assert long in simulation.finished
