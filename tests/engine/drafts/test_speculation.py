from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.probing import (
    PRINTABLE,
    assert_scores_as_alone,
    complete,
    random_tokens,
    serve_eager_to_draft,
)
from tests.support import serve_config
from tests.tiny_models import write_model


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


@pytest.mark.parametrize("temperature", [0, 0.9])
@pytest.mark.parametrize("format_", [{}, {"regex": r"(\{[a-c]{2,5}: (yes|no|[0-3]+)\}, )+"}])
def test_a_seeded_reply_is_the_same_with_trees_as_without_drafts(server, temperature, format_):
    def reply(seed, **more):
        body = {"prompt": random_tokens(20, seed), "max_tokens": 120, "return_tokens": True}
        sampling = {"seed": seed, "temperature": temperature, "top_k": 4, "ignore_eos": True}
        return server.post(
            "/v1/completions", **body, **sampling, **format_, n=2, logprobs=0, **more
        )

    with ThreadPoolExecutor(2) as clients:
        drafted = list(clients.map(reply, range(4)))
    for seed, each in enumerate(drafted):
        assert each["choices"] == reply(seed, speculative=False)["choices"]
    assert sum(each["timings"]["draft_n_accepted"] for each in drafted) > 100


def test_earlier_replies_are_drafts_only_within_their_cache_scope(server):
    def accepted(scope):
        sampling = {"seed": 1, "temperature": 2, "top_k": 0, "min_p": 0, "top_p": 1}
        reply = complete(server, "llama", random_tokens(9), 60, **sampling, cache_salt=scope)
        return reply["timings"]["draft_n_accepted"]

    first, again, other = accepted("ann"), accepted("ann"), accepted("bob")
    assert first == other < 25
    assert again > 45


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
