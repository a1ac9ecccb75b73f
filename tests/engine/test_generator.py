"""Whatever reuse, batching and preemption a reply went through, it is that of a lone run."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from tests.support import serve
from tests.tiny_models import write_model

ARCHITECTURES = ["llama", "gemma3", "lfm2", "mamba", "qwen35", "qwen3moe"]
PRINTABLE = range(262, 400)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = [write_model(folder, architecture) for architecture in ARCHITECTURES]
    with serve(*models, "--kv-size", 512, "--parallel", 4) as server:
        yield server


def complete(server, model, prompt, max_tokens, **more):
    return server.post(
        "/v1/completions",
        model=model,
        prompt=prompt,
        max_tokens=max_tokens,
        logprobs=0,
        return_tokens=True,
        logit_bias=[[token, False] for token in range(PRINTABLE.start)],
        **more,
    )


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_replies_under_pressure_score_as_a_lone_run_scores_them(server, model):
    system = Random(0).choices(PRINTABLE, k=40)

    def converse(seed):
        random, history, turns = Random(seed), system, []
        for _ in range(4):
            prompt = history + random.choices(PRINTABLE, k=random.randint(1, 20))
            size, n = random.choice([5, 150]), random.choice([1, 2])
            reply = complete(server, model, prompt[:300], size, n=n, seed=seed)
            turns.append((prompt[:300], reply))
            history = prompt + reply["choices"][0]["tokens"]
            if random.random() < 0.4:  # The user edits an earlier message.
                history = history[: random.randint(1, len(history))]
        return turns

    with ThreadPoolExecutor(5) as pool:
        turns = [turn for turns in pool.map(converse, range(5)) for turn in turns]
    slots = server.slots(model)
    assert slots["preemptions"] > 0
    assert slots["kv"]["live"] == 0

    for prompt, reply in turns:
        for choice in reply["choices"]:
            (alone,) = complete(server, model, prompt + choice["tokens"], 0, echo=True)["choices"]
            expected = alone["logprobs"]["token_logprobs"][len(prompt) :]
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_the_next_turn_reuses_the_last_on_every_kind_of_memory(server, model):
    prompt = Random(1).choices(PRINTABLE, k=60)
    reply = complete(server, model, prompt, 10)["choices"][0]["tokens"]
    following = complete(server, model, [*prompt, *reply, PRINTABLE[0]], 1)
    assert following["usage"]["prompt_tokens_details"]["cached_tokens"] == 69


def test_a_reply_that_fills_the_context_ends_with_length(server):
    reply = complete(server, "llama", list(PRINTABLE[:100]) * 5, 100)
    (choice,) = reply["choices"]
    assert (choice["finish_reason"], choice["context_full"]) == ("length", True)
    assert reply["usage"]["total_tokens"] == 512
