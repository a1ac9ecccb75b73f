"""Several callers in one scheduler. Time is simulated: a step costs what its tokens do."""

from array import array
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from corral.engine.cache.state_store import Prefix, RamStateStore
from corral.engine.generate.policy import MIN_TIME_SLICE_STEPS
from corral.engine.speech import speaker as speech
from corral.protocol import Sampling, Speak
from tests.engine.generate.test_scheduler import KINDS, distinct
from tests.engine.simulation import Simulation


def run_until_done(simulation, sequence, budget=32):
    """The seconds that it takes."""
    started = simulation.seconds
    for _ in range(5000):
        if sequence in simulation.finished:
            return simulation.seconds - started
        simulation.step(budget)
    raise AssertionError("it never ended")


FLOODS = {
    "long prompts": lambda add: [add(distinct(2000), 1) for _ in range(3)],
    "a wide batch": lambda add: [add(distinct(2), 500) for _ in range(40)],
    "many adapters": lambda add: [add(distinct(2), 500, adapters=((0, s),)) for s in range(30)],
}


@pytest.mark.parametrize("flood", FLOODS.values(), ids=FLOODS)
def test_a_reply_beside_a_flood_takes_about_twice_its_time_alone(flood):
    simulation = Simulation(cells=30_000, slots=40, parallel=32)
    alone = run_until_done(simulation, simulation.add(distinct(5), 100, caller="bob"))
    flood(lambda *arguments, **more: simulation.add(*arguments, caller="ann", **more))
    for _ in range(5):
        simulation.step()
    before = simulation.tokens_run
    beside = run_until_done(simulation, simulation.add(distinct(5), 100, caller="bob"))
    assert beside < 2.2 * alone
    assert simulation.tokens_run - before > 190, "the flood has had its share too"


def test_callers_whose_work_adds_little_to_a_step_always_run_together():
    simulation = Simulation(cells=5000, slots=40, parallel=32)
    simulation.seconds_per_token = 0.01
    run_until_done(simulation, simulation.add(distinct(1), 2))
    for caller in ["bob"] + ["ann"] * 20:
        simulation.add(distinct(1), 100, caller=caller)
    assert {len(simulation.step()) for _ in range(90)} == {21}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [2, 130], ids=["slots", "cells"])
def test_the_caller_that_holds_most_is_preempted_for_a_newcomer(kind, length):
    simulation = Simulation(cells=400, slots=6, parallel=4, kind=kind)
    hers = [simulation.add(distinct(length), 90, caller="ann") for _ in range(6)]
    for _ in range(12):
        simulation.step()
    run_until_done(simulation, simulation.add(distinct(min(length, 60)), 5, caller="bob"))
    assert not set(hers) & set(simulation.finished)
    assert simulation.scheduler.preemptions == 1
    simulation.drain()


@pytest.mark.parametrize("shared", [0, 490], ids=["a small victim", "a victim that shares cells"])
def test_nobody_is_preempted_for_a_newcomer_that_would_still_not_fit(shared):
    simulation, prompt = Simulation(cells=1000), distinct(500)
    simulation.add(prompt, 40, caller="ann")
    simulation.add(prompt[:shared] + distinct(20), 40, caller="ann")
    for _ in range(2):
        simulation.add(distinct(50), 40, caller="bob")
    simulation.seconds_per_token = 0  # Nobody has to rest.
    while not all(each.running for each in simulation.active):
        simulation.step(budget=1000)
    large = simulation.add(distinct(350), 1, caller="bob")
    for _ in range(10):
        simulation.step()
    assert (large.running, simulation.scheduler.preemptions) == (False, 0)
    simulation.drain()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("parallel", "callers"), [(1, 1), (2, 2), (2, 4)])
def test_a_short_reply_passes_endless_ones_of_a_caller_each(kind, parallel, callers):
    simulation = Simulation(cells=20_000, slots=12, parallel=parallel, kind=kind)
    endless = [simulation.add(distinct(5), 3000, caller=f"caller {at}") for at in range(callers)]
    for _ in range(3):
        before = simulation.tokens_run
        simulation.step()
        run_until_done(simulation, simulation.add(distinct(5), 5, caller="bob"))
        assert simulation.tokens_run - before < (callers + 1) * (MIN_TIME_SLICE_STEPS + 10)
    assert all(len(each.tokens) > MIN_TIME_SLICE_STEPS for each in endless)
    assert simulation.tokens_run < sum(len(each.tokens) for each in endless) + 3 * 10


def test_callers_that_do_not_fit_together_take_turns_long_enough_to_repay_their_prompts():
    simulation = Simulation(cells=1500)
    hers, his = (simulation.add(distinct(800), 600, caller=key) for key in ("ann", "bob"))
    while len(his.tokens) == 800:
        simulation.step()
    assert 800 + 300 < len(hers.tokens) < 800 + 450
    simulation.drain()
    assert simulation.scheduler.preemptions <= 4


def test_a_prompt_that_needs_the_whole_memory_lets_short_replies_end_but_not_endless_ones():
    simulation = Simulation(cells=4000)
    short = simulation.add(distinct(5), 300, caller="bob")
    endless = [simulation.add(distinct(5), 1900, caller=key) for key in ("cat", "dan")]
    simulation.step()
    run_until_done(simulation, large := simulation.add(distinct(3990), 1, caller="ann"))
    assert (simulation.finished, simulation.active) == ([short, large], endless)
    assert simulation.scheduler.preemptions == 2


def test_a_prompt_that_waits_for_room_keeps_no_other_callers_short_one_out():
    simulation = Simulation(cells=1000)
    stream = simulation.add(distinct(200), 700, caller="bob")
    large = simulation.add(distinct(900), 1, caller="ann")
    for _ in range(20):
        simulation.step()
    run_until_done(simulation, simulation.add(distinct(20), 5, caller="cat"))
    assert simulation.active == [stream, large]


@pytest.mark.parametrize("length", [5, 90], ids=["slots", "cells"])
def test_a_flood_evicts_its_own_prefixes_first(length):
    simulation, his = Simulation(), distinct(50)
    for caller, prompt in [("bob", his), *(("ann", distinct(length)) for _ in range(30))]:
        simulation.add(prompt, 1, caller=caller)
        simulation.drain()
    assert simulation.cache.match(simulation.add(his, 1, caller="bob")).length == 49


def test_the_largest_holder_leaves_the_ram_store_first():
    store = RamStateStore(350)
    for token, caller in enumerate(["bob", *["ann"] * 9]):
        store.put(Prefix("", array("i", [token]), caller), bytearray(100))
    assert [entry.tokens[0] for entry in store.entries()] == [0, 8, 9]


def test_callers_get_equal_time_at_a_voice(monkeypatch):
    said = []

    def say(text, job):
        said.append(job.caller)
        yield np.zeros(2400, np.float32)

    monkeypatch.setattr(speech, "time", SimpleNamespace(perf_counter=lambda: float(len(said))))
    speaker = speech.Speaker(SimpleNamespace(say=say, rate=24_000), nullcontext())
    text = "This sentence is long enough to be spoken as a piece of its own, and so it is. " * 60
    for job, caller in enumerate(["ann"] * 15 + ["bob"]):
        speaker.add(speech.Reading(Speak(text, "", 1.0, "pcm", Sampling(), id=job, caller=caller)))
    for _ in range(10):
        speaker.step()
    assert Counter(said) == {"ann": 5, "bob": 5}
