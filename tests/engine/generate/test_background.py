"""Background sequences beside interactive ones, in the simulated engine."""

from random import Random

import pytest

from corral.engine.generate.policy import background_budget
from corral.engine.generate.shapes import PrefillBudget
from corral.protocol.background import background_caller
from tests.engine.generate.test_fair_shares import run_until_done
from tests.engine.generate.test_scheduler import KINDS, distinct, random_traffic
from tests.engine.simulation import Simulation

BATCH = background_caller("ann")


def steps_to_first_token(simulation, prompt, **more):
    sequence, steps = simulation.add(prompt, 30, caller="ann", **more), []
    while len(sequence.tokens) == len(prompt):
        steps.append([(chunk.sequence.caller, chunk.size) for chunk in simulation.step()])
    return steps


BATCHES = {
    "every slot": lambda add: [add(distinct(2), 80) for _ in range(20)],
    "every cell": lambda add: [add(distinct(130), 60) for _ in range(9)],
    "one long prompt": lambda add: add(distinct(390), 2),
    "other adapters": lambda add: [add(distinct(2), 80, adapters=((0, s),)) for s in range(9)],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_an_interactive_prompt_is_read_as_if_the_engine_were_idle(kind, batch):
    simulation = Simulation(cells=400, slots=6, parallel=4, kind=kind)
    batch(lambda *arguments, **more: simulation.add(*arguments, caller=BATCH, **more))
    for _ in range(10):
        simulation.step()
    alone = steps_to_first_token(Simulation(kind=kind), distinct(150))
    assert steps_to_first_token(simulation, distinct(150)) == alone
    simulation.drain()


def test_an_interactive_reply_keeps_most_of_its_speed_and_the_batch_still_moves():
    simulation = Simulation(cells=30_000, slots=40, parallel=32)
    alone = run_until_done(simulation, simulation.add(distinct(5), 200, caller="bob"))
    for _ in range(40):
        simulation.add(distinct(300), 50, caller=BATCH)
    before = simulation.tokens_run
    beside = run_until_done(simulation, simulation.add(distinct(5), 200, caller="bob"))
    assert beside < 1.35 * alone
    assert simulation.tokens_run - before > 205 + 100


def test_background_steps_are_short_only_while_interactive_callers_are_about():
    simulation = Simulation(cells=30_000)
    simulation.add(distinct(2000), 1, caller=BATCH)
    assert simulation.step(budget=320)[0].size == 320
    run_until_done(simulation, simulation.add(distinct(5), 1, caller="ann"))
    sizes = [simulation.step(budget=320)[0].size for _ in range(10)]
    assert (sizes[0], sizes[-1], sizes) == (80, 320, sorted(sizes))


def test_a_batch_that_begins_long_after_an_interactive_request_has_whole_steps():
    simulation = Simulation(cells=30_000)
    run_until_done(simulation, simulation.add(distinct(5), 1, caller="ann"))
    simulation.seconds += 3600
    simulation.add(distinct(500), 1, caller=BATCH)
    assert simulation.step(budget=320)[0].size == 320


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_never_takes_room_from_an_interactive_reply(kind):
    simulation = Simulation(cells=400, slots=6, parallel=3, kind=kind)
    older = simulation.add(distinct(20), 300, caller=BATCH)
    simulation.step()
    replies = [simulation.add(distinct(5), 190, caller="ann") for _ in range(2)]
    simulation.add(distinct(5), 5, caller=background_caller("bob"))
    simulation.step()
    while simulation.finished[-2:] != replies and set(replies) & set(simulation.active):
        assert all(each.running for each in replies if each in simulation.active)
        simulation.step()
    assert older not in simulation.finished
    simulation.drain()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_of_both_kinds_ends_with_the_right_tokens(kind, seed):
    simulation = Simulation(cells=220, slots=6, parallel=4, kind=kind)
    random_traffic(simulation, Random(seed), ["ann", "bob", BATCH, background_caller("bob")])
    simulation.drain()
    assert simulation.finished


def test_short_steps_alone_teach_the_budget_that_a_model_is_fast():
    budget = PrefillBudget(most=512)
    for _ in range(20):
        tokens = background_budget(budget.tokens(streaming=True), seconds_since_interactive=0)
        budget.observe(tokens, seconds=tokens / 10_000)
    assert tokens == 512 // 4


def test_decoding_short_sequences_does_not_raise_the_budget_of_a_deep_prompt():
    budget = PrefillBudget(most=2048)
    for _ in range(20):
        budget.observe(256, seconds=0.25)
    budget.observe(32, seconds=0.005)
    assert budget.tokens(streaming=True) == 256
