"""The router, with workers that only count their jobs."""

from collections import Counter
from itertools import count, pairwise
from random import Random
from types import SimpleNamespace

import pytest

from corral.pool import prefix_history, routing
from corral.protocol import Embed, Generate, Sampling
from corral.protocol.background import background_caller, is_background
from corral.protocol.values import Media, Rendered
from corral.text.markers import ESCAPE

IDS = count(1)


class Worker:
    def __init__(self, parallel):
        self.facts, self.jobs = SimpleNamespace(parallel=parallel), set()
        self.lines = set()

    @property
    def open_sequences(self):
        return len(self.jobs)

    @property
    def interactive_sequences(self):
        return len(self.jobs - self.lines)

    def has_job(self, job):
        return job in self.jobs

    def submit(self, job):
        job.id = next(IDS)
        self.jobs.add(job.id)
        if is_background(job.caller):
            self.lines.add(job.id)


class Fleet:
    def __init__(self, size=2, parallel=64):
        self.router, self.workers = routing.Router(), [Worker(parallel) for _ in range(size)]

    def begin(self, job):
        return self.workers.index(self.router.submit(job, self.workers)[0])

    def serve(self, job):
        place = self.begin(job)
        self.workers[place].jobs.remove(job.id)
        return place


def job(prompt, **fields):
    return Generate([prompt], Sampling(), **fields)


def words(size, seed):
    return Random(seed).randbytes(size // 2).hex()


def chat(messages, opening="<think>\n\n</think>\n\n"):
    """As in Qwen3's template, the opening of the reply is not repeated in later turns."""
    turns = "".join(f"<|im_start|>role\n{each}<|im_end|>\n" for each in messages)
    return job(Rendered(f"{turns}<|im_start|>role\n{opening}"))


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("system", [0, 200, 20_000])
def test_conversations_that_overlap_move_only_from_an_overloaded_replica(size, system):
    random, fleet = Random(size + system), Fleet(size)
    messages = {n: [words(system, 0)] for n in range(4 * size)}
    running, places = {}, {n: [] for n in messages}
    while unfinished := [n for n in messages if len(places[n]) < 8]:
        if (n := random.choice(unfinished)) in running and random.random() < 0.3:
            fleet.workers[places[n][-1]].jobs.remove(running.pop(n).id)
            messages[n].append(words(300, random.random()))
        elif n not in running:
            messages[n].append(words(random.choice([40, 80, 800]), random.random()))
            running[n] = chat(messages[n])
            loads = [worker.open_sequences for worker in fleet.workers]
            places[n].append(fleet.begin(running[n]))
            if len(set(last_two := places[n][-2:])) == 2:
                assert loads[last_two[0]] >= 2 * min(loads) + 4
    moves = sum(old != new for each in places.values() for old, new in pairwise(each))
    assert moves <= len(places) // 8
    assert len({each[-1] for each in places.values()}) == size


@pytest.mark.parametrize("start", [words(200, 0), [7] * 50])
def test_new_conversations_take_turns_despite_a_short_common_start(start):
    fleet, own = Fleet(), (lambda n: words(80, n + 1) if isinstance(start, str) else [n] * 20)
    assert [fleet.serve(job(start + own(n))) for n in range(4)] == [0, 1, 0, 1]
    assert [fleet.serve(job(start + own(n) + own(9))) for n in (3, 1, 2, 0)] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("parallel", "expected"), [(64, [0, 0, 0, 0, 1, 1]), (2, [0, 0, 1, 1, 0, 1])]
)
def test_a_long_common_start_is_followed_until_its_holder_is_overloaded(parallel, expected):
    fleet, start = Fleet(parallel=parallel), words(4000, 0)
    places = [fleet.begin(job(start + words(400, n + 1))) for n in range(6)]
    assert (places[:4], Counter(places)) == (expected[:4], Counter(expected))


def test_a_batch_fills_every_replica_and_moves_no_conversation():
    fleet, text = Fleet(parallel=4), words(400, 0)
    home = fleet.serve(job(text))
    lines = [job(words(100, n + 1), caller=background_caller("ann")) for n in range(8)]
    assert Counter(map(fleet.begin, lines)) == {0: 4, 1: 4}
    fleet.workers[1 - home].jobs.clear()
    assert fleet.begin(job(text + words(100, 9))) == home
    assert Counter(fleet.begin(job(words(100, n))) for n in range(10, 15)) == {home: 2, 1 - home: 3}


def test_equal_prompts_at_once_and_other_jobs_are_spread():
    fleet = Fleet()
    assert [fleet.begin(job(words(100, 0))) for _ in range(4)].count(0) == 2
    assert [fleet.begin(Embed(["text"])) for _ in range(4)].count(0) == 2


@pytest.mark.parametrize(
    "other", [{"cache_scope": "bob"}, {"cache_scope": None}, {"adapters": ((0, 1),)}]
)
def test_a_prefix_is_found_only_where_the_cache_would_find_it(other):
    fleet, text = Fleet(), words(4000, 0)
    assert [fleet.serve(job(text, **fields)) for fields in ({}, {}, other)] == [0, 0, 1]


def test_the_same_question_about_another_picture_is_another_conversation():
    def ask(picture):
        text = f"{ESCAPE}m0{ESCAPE}. {words(100, 0)}"
        return job(Rendered(text, [Media("image", picture, "")]))

    fleet = Fleet()
    assert [fleet.serve(ask(each)) for each in (b"one", b"other", b"other", b"one")] == [0, 1, 1, 0]


def test_memory_is_bounded_and_a_flood_pushes_out_only_its_own_callers_prefixes(monkeypatch):
    monkeypatch.setattr(prefix_history, "MOST_BLOCKS", 1000)
    fleet, text = Fleet(), words(400, 0)
    place = fleet.serve(job(text, caller="ann"))
    for n in range(1, 20):
        fleet.serve(job(words(2**16, n), caller="bob"))
    assert [len(each._blocks.keys()) for each in fleet.router._histories.values()] == [1000] * 2
    assert fleet.serve(job(text + "more" * 10, caller="ann")) == place
    assert len(prefix_history.HashedPrompt(job("a" * 2**23)).blocks) < 400
