"""Which states are stored, and which of them are read back."""

from array import array

import pytest

from corral.engine.cache.state_store import Prefix
from corral.errors import InvalidRequest
from tests.engine.generate.test_scheduler import distinct
from tests.engine.simulation import Simulation, SlowStore


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.setattr("corral.engine.cache.tiers._MIN_MOVED_TOKENS", 4)
    return Simulation(cells=500, store=SlowStore())


def run_and_evict(simulation, prompt):
    """How many of the prompt's tokens were reused."""
    sequence = simulation.add(prompt, 1)
    simulation.drain()
    while simulation.cache.evict():
        simulation.tiers.flush()
    return sequence.reused


@pytest.mark.parametrize("tails", [(400, 0), (0, 400)], ids=["long first", "short first"])
def test_a_state_too_long_to_read_for_its_prefix_does_not_displace_that_prefix(simulation, tails):
    system = distinct(10)
    for tail in tails:
        run_and_evict(simulation, system + distinct(tail))
    assert run_and_evict(simulation, system + distinct(5)) == 10


def test_the_shortest_of_the_states_that_match_alike_is_read(simulation):
    system = distinct(50)
    for tail in (200, 20, 100):
        simulation.add(system + distinct(tail), 1)
        simulation.drain()
    while simulation.cache.evict():
        simulation.tiers.flush()
    sequence = simulation.add(system + distinct(5), 1)
    simulation.step()
    entry, _ = simulation.tiers.restoring[sequence]
    assert len(entry.tokens) == 70


def test_a_state_that_the_memory_rejects_is_discarded(simulation):
    run_and_evict(simulation, prompt := distinct(50))
    simulation.memory.restore = lambda slot, state: False
    sequence = simulation.add(prompt, 1)
    simulation.drain()
    assert (sequence.reused, len(simulation.store.reads)) == (0, 1)
    assert simulation.store.entries() == []


def test_a_state_that_is_larger_than_the_room_is_not_adopted(simulation):
    with pytest.raises(InvalidRequest, match="no room for 501 more tokens"):
        simulation.tiers.adopt(Prefix("", array("i", distinct(501))), bytearray(b"state"), "")
