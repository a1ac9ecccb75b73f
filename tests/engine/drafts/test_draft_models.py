"""Drafts from a second model, and from a model's own MTP head."""

from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

from corral.backends.llama.context import DecoderContext
from corral.engine.drafts.draft_model import MOST_DEPTH, SLOTS, WINDOW, DraftModel
from corral.engine.sequence import Sequence
from tests.counting import count_along_the_cycle, drafts_in_counting
from tests.engine.probing import (
    PRINTABLE,
    assert_scores_as_alone,
    cached,
    complete,
    random_tokens,
    serve_eager_to_draft,
)
from tests.tiny_models import load_tiny, write_model

COUNTING = {
    "counting": ["qwen35-mtp"],
    "beside": ["qwen35", "mtp-qwen35"],
    "assisted": ["gemma4", "gemma4-assistant"],
}
CONFIG = """
[models]
twin = { source = "llama.gguf", model_draft = "llama.gguf", n_threads = 1 }
stranger = { source = "gemma3.gguf", model_draft = "llama.gguf", n_threads = 1 }
hybrid = { source = "lfm2.gguf", model_draft = "llama.gguf", n_threads = 1 }
headed = { source = "qwen35-mtp.gguf", n_threads = 1 }
headless = { source = "lfm2.gguf", n_threads = 1 }
counting = { source = "counting/qwen35-mtp.gguf", n_threads = 1 }
counting-beside = { source = "./beside", n_threads = 1 }
counting-assisted = { source = "./assisted", n_batch = 64, n_threads = 1 }

[models.assisted]
source = "gemma4.gguf"
model_draft = "gemma4-assistant.gguf"
swa_full = false
n_threads = 1
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft-models")
    for architecture in ("llama", "gemma3", "gemma4", "gemma4-assistant", "lfm2", "qwen35-mtp"):
        write_model(folder, architecture)
    for name, architectures in COUNTING.items():
        (folder / name).mkdir()
        for architecture in architectures:
            write_model(folder / name, architecture, edit=count_along_the_cycle)
    (folder / "assisted/gemma4-assistant.gguf").rename(folder / "assisted/mtp-gemma4.gguf")
    with serve_eager_to_draft(folder, CONFIG) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "prompt_size"),
    [("counting", 20), ("counting-beside", 20), ("counting-assisted", 100)],
)
def test_a_head_is_used_unasked_and_reads_the_right_states(server, model, prompt_size):
    drafted, accepted = drafts_in_counting(server, model, prompt_size)
    # Recycling learns the cycle from rejected drafts, so a wrong head too would get many accepted.
    assert accepted >= max(42, 0.85 * drafted)


def test_a_draft_model_that_agrees_is_followed_and_changes_nothing(server):
    def greedy(**more):
        body = {"model": "twin", "prompt": random_tokens(9), "max_tokens": 24, "temperature": 0}
        return server.post("/v1/completions", **body, ignore_eos=True, return_tokens=True, **more)

    drafted, plain = greedy(), greedy(speculative=False)
    assert drafted["choices"][0]["tokens"] == plain["choices"][0]["tokens"]
    assert drafted["timings"]["draft_n_accepted"] >= 12
    assert plain["timings"]["draft_n"] == 0


@pytest.mark.parametrize("model", ["twin", "stranger"])
def test_a_draft_model_changes_no_seeded_reply_that_a_grammar_holds(server, model):
    def reply(seed, **more):
        body = {"model": model, "prompt": random_tokens(9, seed), "max_tokens": 80, "seed": seed}
        pattern = r"(\{[a-c]{2,5}: (yes|no|[0-3]+)\}, )+"
        return server.post("/v1/completions", **body, regex=pattern, ignore_eos=True, **more)

    for seed in range(3):
        drafted = reply(seed)
        assert drafted["choices"] == reply(seed, speculative=False)["choices"]
        assert drafted["timings"]["draft_n_accepted"] > 20


@pytest.mark.parametrize("model", ["stranger", "hybrid", "headed", "assisted", "headless"])
def test_wrong_drafts_leave_no_trace_in_this_turn_or_the_next(server, model):
    def converse(seed):
        history, drafted = random_tokens(20, seed), 0
        for turn in range(3):
            reply = complete(server, model, history, 15 + seed + turn, n=1 + turn // 2, seed=seed)
            assert_scores_as_alone(server, model, history, reply)
            assert not turn or seed or cached(reply) >= len(history) - 6
            history += reply["choices"][0]["tokens"] + random_tokens(4, turn)
            drafted += reply["timings"]["draft_n"]
        return drafted

    assert converse(0) > 8
    with ThreadPoolExecutor(3) as clients:
        list(clients.map(converse, range(1, 4)))
    assert "has failed" not in server.log


def test_a_reply_may_outrun_the_drafters_window_and_slide(server):
    reply = complete(server, "twin", random_tokens(300), 1200, ctx_shift=True)
    assert reply["usage"]["completion_tokens"] == 1200
    assert reply["timings"]["draft_n"] > 100


@pytest.fixture
def drafter(tmp_path):
    """Its memory holds one window, which is what a slot has when all are full."""
    model = load_tiny(tmp_path, "llama")
    context = DecoderContext(model, cells=WINDOW, slots=SLOTS, batch_size=128, threads=1)
    return DraftModel(context, model.vocab.size, nullcontext(), reads_states=False)


def new_sequence(tokens, caller=""):
    return Sequence(array("i", tokens), "", max_length=4096, logits_from=0, caller=caller)


def logits_after(drafter, sequence, path=()):
    while not drafter.catch_up(sequence, [sequence]):
        pass
    return drafter.logits({sequence: [path]})[0].copy()


def test_a_slot_never_outgrows_its_window(drafter):
    sequence = new_sequence([])
    for gain in (WINDOW // 2, *[WINDOW // 4] * 2, WINDOW // 4 - MOST_DEPTH, 1, WINDOW, 1):
        sequence.tokens.extend(random_tokens(gain))
        assert np.isfinite(logits_after(drafter, sequence, (PRINTABLE[0],) * MOST_DEPTH)).all()


def test_the_drafter_keeps_what_was_accepted_of_its_path_and_no_more(drafter):
    sequence = new_sequence(random_tokens(100))
    for accepted in (0, 1, 3, 4, 2):
        path = tuple(random_tokens(4, seed=accepted))
        logits_after(drafter, sequence, path)
        sequence.tokens.extend([*path[:accepted], PRINTABLE[0]])
        assert drafter.catch_up(sequence, [sequence])
        assert drafter.unread(sequence) == 1
    went_on = logits_after(drafter, sequence)
    assert went_on == pytest.approx(logits_after(drafter, new_sequence(sequence.tokens)), abs=0.02)


def test_the_caller_with_most_of_the_drafters_slots_gives_one_up(drafter):
    def drafted(caller, seed):
        sequence = new_sequence(random_tokens(9, seed), caller)
        return sequence, logits_after(drafter, sequence)

    his, expected = drafted("bob", 0)
    hers = [drafted("ann", seed)[0] for seed in range(1, 2 * SLOTS)]
    holders = [each for each in (his, *hers) if drafter._tracks[each].slot is not None]
    assert holders == [his, *hers[1 - SLOTS :]]
    assert (drafted("cat", 0)[1] == expected).all(), "a slot that changes hands keeps nothing"
