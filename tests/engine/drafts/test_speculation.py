from collections import Counter

import pytest

from corral.engine.drafts.costs import StepCosts, draft_lengths, drafting_depth
from corral.engine.drafts.draft import Draft
from corral.engine.drafts.lookup import Lookup
from corral.engine.drafts.punctuation import AFTER_FORCED, Punctuation
from tests.engine.probing import (
    PRINTABLE,
    assert_scores_as_alone,
    complete,
    random_tokens,
    serve_eager_to_draft,
)
from tests.support import serve_config
from tests.tiny_models import write_model

SLOW_IN_PAIRS = {1: 12, 2: 30, 3: 40, 4: 42, 5: 50, 6: 54, 7: 58, 8: 49, 9: 200}


def costs_of(table):
    costs = StepCosts()
    for tokens, seconds in table.items():
        costs.observe(tokens, seconds)
    return costs


def draft(chance, size=7):
    return Draft([0] * size, [chance**n for n in range(1, size + 1)])


def test_a_draft_is_taken_only_where_it_beats_its_measured_cost():
    costs = costs_of(SLOW_IN_PAIRS)
    assert draft_lengths([draft(0.95)], costs).lengths == [7]
    assert (
        draft_lengths([draft(0.6)], costs).lengths
        == draft_lengths([draft(1, size=1)], costs).lengths
        == [0]
    )
    assert draft_lengths([draft(0.3)], costs_of({1: 5, 2: 5, 3: 9, 8: 20})).lengths == [1]
    assert draft_lengths([draft(0.2), draft(0.95)], costs).lengths == [0, 6]
    assert draft_lengths([draft(1)], StepCosts()).lengths == [0]


def test_one_slow_timing_does_not_rule_a_size_out_for_long():
    costs = costs_of({1: 10} | dict.fromkeys(range(2, 9), 500))
    assert draft_lengths([draft(0.9)], costs).lengths == [0]
    for _ in range(40):
        costs.observe(1, 10)
    assert draft_lengths([draft(0.9)], costs).lengths != [0]


def test_a_draft_model_drafts_only_as_far_as_repays_its_own_time():
    def depth(acceptance, seconds):
        costs = costs_of({size: 10 + size for size in range(1, 13)})
        return drafting_depth(
            [acceptance], 8, costs, seconds_per_token=seconds, rate_to_beat=1 / 11
        )

    assert depth(0.9, 0.1) == 8
    assert 0 < depth(0.6, 2) < 4
    assert depth(0.9, 10) == depth(0.05, 0.1) == depth(0, 0) == 0


def test_the_longest_match_is_followed_and_a_wrong_one_loses_trust():
    lookup = Lookup([1, 2, 3, 4, 5, 9, 2, 3, 7, 1])
    for token in (2, 3):
        lookup.see(token)
    assert lookup.draft(2).tokens == [4, 5]

    predicted = Lookup([-5, 1], prediction=[7, 8, 9])
    assert predicted.draft(9).tokens == [7, 8, 9]

    fickle, chances = Lookup([1, 2, 3]), []
    for fresh in range(10, 30):
        for token in (1, 2):
            fickle.see(token)
        chances.append(fickle.draft(1).chances[0])
        fickle.see(fresh)
    assert chances[-1] < chances[0] / 3


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    tables = (
        f'[models.{k}]\nsource = "{write_model(folder, k).name}"\nn_threads = 1\n'
        for k in ("llama", "gemma3")
    )
    with serve_eager_to_draft(folder, "".join(tables)) as server:
        yield server


@pytest.mark.parametrize("model", ["llama", "gemma3"])
def test_drafts_that_are_partly_wrong_leave_no_trace(server, model):
    """With few tokens to choose from, the model repeats itself, but not reliably."""
    few = [[token, False] for token in range(400) if token not in PRINTABLE[:3]]
    prompt = random_tokens(30)
    for temperature in (0, 0.6):
        body = {"model": model, "prompt": prompt, "max_tokens": 300, "temperature": temperature}
        options = {"logit_bias": few, "logprobs": 0, "return_tokens": True, "n": 2}
        reply = server.post("/v1/completions", **body, **options)
        assert reply["timings"]["draft_n_accepted"] > 20
        assert_scores_as_alone(server, model, prompt, reply)
    assert reply["timings"]["draft_n"] > reply["timings"]["draft_n_accepted"]
    assert complete(server, model, prompt, 50, speculative=False)["timings"]["draft_n"] == 0


def test_drafts_keep_the_distribution(server):
    pair = PRINTABLE[:2]
    few = [[token, False] for token in range(400) if token not in pair]

    def endings(speculative):
        counts, drafted = Counter(), 0
        for _ in range(150):
            reply = server.post(
                "/v1/completions",
                prompt=[pair[0]] * 40,
                n=4,
                max_tokens=6,
                temperature=2,
                logit_bias=few,
                return_tokens=True,
                speculative=speculative,
            )
            counts.update(tuple(choice["tokens"][1:4]) for choice in reply["choices"])
            drafted += reply["timings"]["draft_n"]
        return counts, drafted

    (plain, _), (drafted, count) = endings(False), endings(True)
    assert count > 300
    chi_square = sum(
        (plain[k] - drafted[k]) ** 2 / (plain[k] + drafted[k]) for k in plain | drafted
    )
    assert chi_square < 41  # With 7 degrees of freedom, chance exceeds it once in a million runs.


def test_a_grammars_forced_tokens_are_drafted(server):
    text = "the quick brown fox jumps over the lazy dog"
    body = {"prompt": "a", "max_tokens": 100}
    forced = server.post("/v1/completions", **body, choices=[text])
    assert forced["choices"][0]["text"] == text
    assert forced["timings"]["draft_n_accepted"] > len(text) / 2


def test_side_requests_do_not_cost_a_long_chat_its_context(tmp_path):
    write_model(tmp_path, "llama")
    config = '[models.m]\nsource = "llama.gguf"\nkv_size = 512\ncache_ram = "8MiB"'
    with serve_config(tmp_path, config) as server:
        for seed in (0, 1, 2, 0):
            reply = complete(server, "m", random_tokens(400, seed), 5)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 399
        assert_scores_as_alone(server, "m", random_tokens(400), reply)


def test_punctuation_is_learnt_and_words_are_not():
    pieces = [b'",', b"\n ", b" ", b"secret"]
    punctuation = Punctuation(pieces.__getitem__)
    for previous, token in [(0, 1), (0, 1), (2, 3), (3, 0), (AFTER_FORCED, 3)]:
        punctuation.note(previous, token)
    assert punctuation.after(0).token == 1
    assert punctuation.after(2) is punctuation.after(3) is punctuation.after(AFTER_FORCED) is None
    for _ in range(3):
        punctuation.note(0, 2)
    assert punctuation.after(0).token == 2
