"""What a job costs a worker and leaves in it, seen from inside."""

import threading
import tracemalloc

import pytest

from corral.backends.llama.chain import DryStage
from corral.backends.llama.context import DecoderContext
from corral.engine.cache import state_file
from corral.engine.drafts.costs import MOST_TOKENS, StepCosts, Timing
from corral.engine.generate.policy import MIN_TIME_SLICE_STEPS
from corral.errors import CorralError, InvalidRequest
from corral.protocol import Generate, Load, ManageState, Sampling, Sliding
from corral.protocol.background import background_caller
from corral.worker.load.loader import load
from tests.engine.probing import random_tokens
from tests.support import KERNELS
from tests.tiny_models import write_model

GREEDY = Sampling(temperature=0, ignore_eos=True)


def served_tiny(folder, kind="llama", parallel=4, **settings):
    spec = Load(str(write_model(folder, kind)), n_threads=1, parallel=parallel, **settings)
    spec.kernel_folder = str(KERNELS)
    return load(spec, lambda share: None)


def events_of(served, job):
    served.prepare(job)[1]()
    while served.engine.busy:
        yield from served.engine.step()


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_a_job_without_a_cache_scope_leaves_nothing(tmp_path, kind):
    served = served_tiny(tmp_path, kind, kv_size=512, cache_ram=2**26)
    prompts = [random_tokens(200, seed) for seed in range(4)]
    events = list(events_of(served, Generate(prompts, GREEDY, n=2, max_tokens=3, cache_scope=None)))
    assert sum(event.finish.cached_tokens for event in events if event.finish) == 4 * 199
    assert served.engine.status(0).cached_cells == 0
    assert not served.engine.tiers.ram.entries()


def test_memory_does_not_grow_with_the_number_of_choices(tmp_path):
    served, text = served_tiny(tmp_path), "ab " * 40_000

    def peak(n):
        job = Generate(
            [text], GREEDY, n=n, max_tokens=2, echo=True, sliding=Sliding(0, 0, 0), prediction=text
        )
        tracemalloc.start()
        try:
            assert sum(event.text == text for event in events_of(served, job)) == n
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(128) < 1.2 * peak(1)


def test_the_prompts_of_a_job_are_limited_together(tmp_path, monkeypatch):
    monkeypatch.setattr("corral.worker.prepare.tokenizer.MOST_TOKENS", 1000)
    with pytest.raises(InvalidRequest, match="1,000 tokens that one request may have"):
        served_tiny(tmp_path).prepare(Generate([random_tokens(600)] * 2, GREEDY))


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen35"])
def test_two_callers_share_one_slot_and_get_the_replies_that_they_would_alone(tmp_path, kind):
    served = served_tiny(tmp_path, kind, parallel=1)
    hers, his = (
        Generate(
            [random_tokens(9, at)], GREEDY, max_tokens=length, cache_scope=None, id=at, caller=key
        )
        for at, (key, length) in enumerate([("ann", 150), ("bob", 8)])
    )
    hers_alone, his_alone = ([e.tokens for e in events_of(served, job)] for job in (hers, his))
    served.prepare(hers)[1]()
    # She takes the slot before he comes, or the seconds that each has used would decide who does.
    events = [*served.engine.step(), *events_of(served, his)]
    turn = [event.job for event in events].index(his.id)
    assert MIN_TIME_SLICE_STEPS < turn < len(hers_alone)
    assert [event.tokens for event in events] == hers_alone[:turn] + his_alone + hers_alone[turn:]


def test_a_flood_of_slot_ids_replaces_only_its_own_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("corral.engine.generate.named_states.MOST_LABELLED_TOKENS", 1100)
    served, labels = served_tiny(tmp_path), [("bob", 0), *(("ann", slot) for slot in range(20))]
    for key, slot in labels:
        job = Generate([[300, 301]], GREEDY, max_tokens=0, slot_label=slot, owner=key, caller=key)
        list(events_of(served, job))
    erase = served.engine.states.erase
    kept = [(key, slot) for key, slot in labels if erase(ManageState("erase", slot, "", key))]
    assert kept == [("bob", 0), ("ann", 17), ("ann", 18), ("ann", 19)]


def test_a_batch_does_not_replace_the_label_of_its_keys_last_request(tmp_path):
    served = served_tiny(tmp_path)
    for caller, length in (("ann", 40), (background_caller("ann"), 9)):
        job = Generate(
            [random_tokens(length, length)], GREEDY, max_tokens=0, owner="ann", caller=caller
        )
        list(events_of(served, job))
    assert served.engine.states.erase(ManageState("erase", 0, "", "ann")) == 40


@pytest.mark.parametrize("chats_too", [False, True])
def test_a_batchs_steps_are_short_once_anyone_has_chatted(tmp_path, monkeypatch, chats_too):
    served, asked = served_tiny(tmp_path), set()
    if chats_too:
        list(events_of(served, Generate([[300]], GREEDY, max_tokens=1, caller="ann")))
    monkeypatch.setattr(
        served.engine.runner.budget, "tokens", lambda streaming: asked.add(streaming) or 64
    )
    job = Generate([random_tokens(200)], GREEDY, max_tokens=0, caller=background_caller("ann"))
    list(events_of(served, job))
    assert asked == {chats_too}


def test_a_dry_stage_is_reused_only_within_its_cache_scope(tmp_path, monkeypatch):
    served, made = served_tiny(tmp_path), []

    def make(*arguments):
        made.append(scope)
        return DryStage(*arguments)

    monkeypatch.setattr("corral.worker.prepare.generation.DryStage", make)
    for scope in ("ann", "ann", "bob", None, None, "ann"):
        served.prepare(Generate([[300]], Sampling(dry_multiplier=1), n=2, cache_scope=scope))
    assert made == ["ann", "bob", None, None]


def test_a_reply_goes_on_unchanged_when_its_drafter_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(StepCosts, "table", lambda self, least: [1.0] * (MOST_TOKENS + 1 - least))
    served = served_tiny(tmp_path, draft_path=str(tmp_path / "llama.gguf"))
    context, failures = served.engine.runner.drafter.context, []

    def reply():
        job = Generate([random_tokens(9)], GREEDY, max_tokens=24, cache_scope=None)
        return [token for event in events_of(served, job) for token in event.tokens]

    def fail_afterwards(runs, states):
        failures.append(DecoderContext.decode(context, runs, states))
        raise CorralError("llama.cpp failed with status -3")

    expected = reply()
    with monkeypatch.context() as patch:
        patch.setattr(context, "decode", fail_afterwards)
        assert reply() == expected
    assert failures
    served.engine.drafting.consulting.call_seconds.value = 0
    assert reply() == expected


def test_a_drafter_that_is_too_slow_is_tried_ever_more_rarely(tmp_path, monkeypatch):
    class Slow(Timing):
        def note(self, value):
            super().note(100.0)
            asked.append(len(tokens))

    monkeypatch.setattr(StepCosts, "table", lambda self, least: [1.0] * (MOST_TOKENS + 1 - least))
    monkeypatch.setattr("corral.engine.generate.consulting.Timing", Slow)
    served, asked, tokens = served_tiny(tmp_path, draft_path=str(tmp_path / "llama.gguf")), [], []
    flat = Sampling(temperature=2, top_k=0, top_p=1, min_p=0, seed=1, ignore_eos=True)
    for event in events_of(served, Generate([random_tokens(9)], flat, max_tokens=400)):
        tokens += event.tokens
    assert 2 <= len(asked) <= 4


def test_a_stream_goes_on_while_a_state_is_read_from_disk(tmp_path, monkeypatch):
    disk = {"cache_disk": 2**26, "state_folder": str(tmp_path / "state")}
    returning = Generate([random_tokens(400)], GREEDY, max_tokens=4, id=1)
    first = served_tiny(tmp_path, **disk)
    expected = [event.tokens for event in events_of(first, returning)]
    first.engine.finish()

    may_read, read = threading.Event(), state_file.read
    monkeypatch.setattr(state_file, "read", lambda *file: may_read.wait(60) and read(*file))
    restarted = load(
        Load(str(tmp_path / "llama.gguf"), n_threads=1, parallel=4, **disk), lambda share: None
    )
    restarted.prepare(returning)[1]()
    events = events_of(restarted, Generate([random_tokens(9, 1)], GREEDY, max_tokens=20, id=2))
    assert [next(events).job for _ in range(20)] == [2] * 20
    may_read.set()
    rest = list(events)
    assert [event.tokens for event in rest] == expected
    assert rest[-1].finish.cached_tokens == 399
