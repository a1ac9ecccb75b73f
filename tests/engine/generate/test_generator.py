"""Whatever reuse, batching and preemption a reply went through, it is that of a lone run."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from tests.engine.probing import PRINTABLE, assert_scores_as_alone, cached, complete, random_tokens
from tests.support import serve_config, wait_for
from tests.tiny_models import write_model

ARCHITECTURES = ["llama", "gemma3", "lfm2", "mamba", "qwen35", "qwen3moe"]
VARIANTS = {
    "small-steps": 'source = "gemma3.gguf"\nn_ubatch = 16\nparallel = 2',
    "small-window": 'source = "gemma3.gguf"\nswa_full = false\nn_batch = 16\nkv_size = 2048',
    "no-flash": 'source = "llama.gguf"\nflash_attn_type = "off"',
    "no-flash-hybrid": 'source = "lfm2.gguf"\nflash_attn_type = "off"\ncache_ram = "8MiB"',
}
MODELS = [*ARCHITECTURES, *VARIANTS]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tables = {name: f'source = "{write_model(folder, name).name}"' for name in ARCHITECTURES}
    config = "".join(f"[models.{n}]\nn_threads = 1\n{t}\n" for n, t in (tables | VARIANTS).items())
    with serve_config(folder, config, "--kv-size", 512, "--parallel", 4) as server:
        yield server


@pytest.mark.parametrize("model", MODELS)
def test_replies_under_pressure_score_as_a_lone_run_scores_them(server, model):
    system = random_tokens(40)

    def converse(seed):
        random, history, turns = Random(seed), system, []
        for _ in range(4):
            prompt = (history + random.choices(PRINTABLE, k=random.randint(1, 20)))[:250]
            size, n = random.choice([5, 200]), random.choice([1, 2])
            reply = complete(server, model, prompt, size, n=n, seed=seed)
            turns.append((prompt, reply))
            history = prompt + reply["choices"][0]["tokens"]
            if random.random() < 0.4:  # The user edits an earlier message.
                history = history[: random.randint(1, len(history))]
        return turns

    with ThreadPoolExecutor(5) as pool:
        turns = [turn for turns in pool.map(converse, range(5)) for turn in turns]
    slots = server.slots(model)
    assert slots["preemptions"] > 0 or model in VARIANTS
    assert slots["kv"]["live"] == 0
    for prompt, reply in turns:
        assert_scores_as_alone(server, model, prompt, reply)


@pytest.mark.parametrize("model", MODELS)
def test_a_chat_computes_only_what_is_new_though_its_template_drops_reasoning(server, model):
    def ask(messages):
        body = {"model": model, "messages": messages, "max_tokens": 30, "ignore_eos": True}
        return server.post("/v1/chat/completions", **body)

    system = {"role": "system", "content": "You are a careful assistant who is always brief. " * 2}
    messages, size = [system], 0
    for turn in range(5):
        messages.append({"role": "user", "content": f"Question {turn}?"})
        reply = ask(messages)
        assert cached(reply) >= size - 1  # all but the template's <think>, which it then drops
        size = reply["usage"]["prompt_tokens"]
        messages.append({"role": "assistant", "content": f"Answer {turn}."})
    assert cached(ask([system, {"role": "user", "content": "Another chat"}])) > len(
        system["content"]
    )


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_requests_that_arrive_together_share_a_cold_prefix(server, model):
    prompts = [random_tokens(100, seed=9) + random_tokens(9, seed) for seed in range(4)]
    assert cached(complete(server, model, prompts, 1)) >= 300


def test_where_attention_reads_every_cell_idle_prefixes_wait_in_host_memory(server):
    long = random_tokens(300, seed=5)
    complete(server, "no-flash", long, 1)
    complete(server, "no-flash", random_tokens(5, seed=6), 3)
    assert server.slots("no-flash")["kv"]["cached"] < 150
    reply = complete(server, "no-flash", long, 5)
    assert cached(reply) == 299
    assert_scores_as_alone(server, "no-flash", long, reply)


def test_a_checkpoint_waits_in_host_memory_too(server):
    def ask(*messages):
        body = {"model": "no-flash-hybrid", "messages": messages, "max_tokens": 80}
        return server.post("/v1/chat/completions", ignore_eos=True, **body)

    question = {"role": "user", "content": "Be careful. " * 25}
    size = ask(question)["usage"]["prompt_tokens"]
    complete(server, "no-flash-hybrid", random_tokens(20, seed=9), 2)
    rewritten = {"role": "assistant", "content": "Yes."}
    assert cached(ask(question, rewritten, {"role": "user", "content": "More"})) >= size - 1


def test_a_reply_that_fills_the_context_ends_with_length(server):
    reply = complete(server, "llama", random_tokens(500), 100)
    (choice,) = reply["choices"]
    assert (choice["finish_reason"], choice["context_full"]) == ("length", True)
    assert reply["usage"]["total_tokens"] == 512


@pytest.mark.parametrize("model", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize("sliding", [{"ctx_shift": True, "n_keep": 8}, {"kv_window": 100}], ids=str)
def test_a_stream_outlasts_the_context_and_disturbs_no_one_who_shares_its_prefix(
    server, model, sliding
):
    prompt = random_tokens(80, seed=7)
    with ThreadPoolExecutor(2) as pool:
        long = pool.submit(complete, server, model, prompt, 700, **sliding)
        beside = pool.submit(complete, server, model, prompt, 150)
    (choice,) = long.result()["choices"]
    assert (len(choice["tokens"]), choice["truncated"]) == (700, True)
    assert 780 - choice["tokens_dropped"] <= sliding.get("kv_window", 512) + 1
    assert_scores_as_alone(server, model, prompt, beside.result())
    # What the stream left behind must not pass for the start of its own text.
    later = prompt + choice["tokens"][:50]
    assert_scores_as_alone(server, model, later, complete(server, model, later, 5))


def test_a_model_that_cannot_shift_goes_on_from_the_kept_tokens(server):
    prompt = random_tokens(60, seed=8)
    (choice,) = complete(server, "lfm2", prompt, 12, kv_window=64, kv_sink=4)["choices"]
    kept = prompt[:4] + prompt[4 + 15 :] + choice["tokens"][:5]
    after = {
        "tokens": choice["tokens"][5:],
        "logprobs": {"token_logprobs": choice["logprobs"]["token_logprobs"][5:]},
    }
    assert choice["tokens_dropped"] == 15
    assert_scores_as_alone(server, "lfm2", kept, {"choices": [after]})


def test_an_oversize_prompt_loses_whole_blocks_after_its_kept_head(server):
    prompt = random_tokens(1000, seed=3)
    reply = complete(server, "llama", prompt, 3, ctx_shift=True, n_keep=11)
    assert reply["choices"][0]["tokens_dropped"] == 500
    assert_scores_as_alone(server, "llama", prompt[:12] + prompt[512:], reply)
    reply = complete(server, "llama", prompt[:514], 1, ctx_shift=True, n_discard=4)
    assert reply["choices"][0]["tokens_dropped"] == 4
    error = server.refusal("/v1/completions", prompt=prompt, ctx_shift=True, n_keep=-1)
    assert error["param"] == "n_keep"


def test_a_job_of_many_choices_keeps_nobody_out(server):
    body = {"model": "llama", "prompt": ["a"] * 16, "n": 128, "max_tokens": 90, "ignore_eos": True}
    with server.hanging("/v1/completions", **body):
        wait_for(lambda: server.slots("llama")["queued_requests"])
        complete(server, "llama", random_tokens(10), 5)
        assert server.slots("llama")["queued_requests"] > 1000
    wait_for(lambda: not server.slots("llama")["requests"])
