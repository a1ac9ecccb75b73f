"""A sequence's logits are the same, bit for bit, whatever else the engine does."""

from random import Random

import numpy as np
import pytest

from corral.backends.llama.adapters import AdapterSwitch
from corral.backends.llama.context import DecoderContext
from corral.backends.llama.model import Model
from corral.backends.llama.options import ContextOptions
from corral.backends.llama.quantize import quantize
from corral.protocol import Load
from tests import tiny_models
from tests.engine.probing import random_tokens

pytestmark = pytest.mark.thorough

SLOTS = 5


def load(folder, architecture, weight_type):
    path = tiny_models.write_model(folder, architecture)
    if weight_type != "F32":
        quantize(path, path := folder / "small.gguf", weight_type)
    return Model(Load(str(path), no_extra_bufts=True))


def context_of(model, kernels, threads, **options):
    options = ContextOptions(new_hook=kernels.hook if kernels else None, **options)
    return DecoderContext(model, options, cells=2048, slots=SLOTS, batch_size=256, threads=threads)


def alone(context, tokens):
    logits = context.decode([(0, tokens, 0, len(tokens))]).copy()
    context.clear(0)
    return logits


def disturb(context, random, done, common):
    """Preempt, restore or fork a sequence, as the scheduler and the cache do."""
    slot, source = random.sample(range(SLOTS), 2)
    action = random.choice(["restore", "fork", "truncate"] + ["none"] * 10)
    if action == "restore" and done[slot]:
        assert context.restore(slot, context.save(slot))
    elif action == "fork" and done[source] and (context.rewinds or done[source] <= common):
        done[slot] = min(done[source], common)
        context.clear(slot)
        context.share(source, slot, done[slot])
    elif action == "truncate" and context.rewinds:
        done[slot] -= random.randint(0, min(done[slot], 20))
        context.truncate(slot, done[slot])


def assert_invariant(lone, crowded, seed):
    random, common = Random(seed), 90
    tails = (random_tokens(random.randint(10, 100), slot + 1) for slot in range(SLOTS))
    sequences = [random_tokens(common) + tail for tail in tails]
    expected, done = [alone(lone, tokens) for tokens in sequences], [0] * SLOTS
    for _ in range(80):
        runs = []
        for slot in random.sample(range(SLOTS), random.randint(1, SLOTS)):
            if tokens := sequences[slot][done[slot] :][: random.choice([1, 1, 1, 2, 5, 40])]:
                runs.append((slot, tokens, done[slot], random.randint(1, len(tokens))))
                done[slot] += len(tokens)
        if runs:
            wanted = [expected[slot][done[slot] - rows : done[slot]] for slot, *_, rows in runs]
            assert np.array_equal(crowded.decode(runs), np.concatenate(wanted))
        disturb(crowded, random, done, common)
    assert crowded.is_batch_invariant


@pytest.mark.parametrize("weight_type", ["F32", "Q8_0"])
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen3moe", "lfm2", "mamba", "qwen35"])
def test_any_batching_chunking_caching_and_number_of_threads(
    tmp_path, kernels, architecture, weight_type
):
    model = load(tmp_path, architecture, weight_type)
    tokens = random_tokens(50)
    theirs = alone(context_of(model, None, threads=1), tokens)
    lone, crowded = (context_of(model, kernels, threads) for threads in (1, 2))
    assert np.abs(alone(lone, tokens) - theirs).mean() < (1e-3 if weight_type == "F32" else 0.05)
    assert_invariant(lone, crowded, seed=architecture)


def test_quantised_kv_and_an_adapter(tmp_path, kernels):
    model, adapter = load(tmp_path, "llama", "Q8_0"), tiny_models.write_adapter(tmp_path, "a", 1)
    options = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
    contexts = [context_of(model, kernels, threads, **options) for threads in (1, 2)]
    for context in contexts:
        AdapterSwitch(context, [str(adapter)]).use(((0, 1.0),))
    assert_invariant(*contexts, seed=0)


@pytest.mark.parametrize("options", [{"flash_attn_type": "off"}, {"cache_type_k": "q4_0"}], ids=str)
def test_nothing_is_claimed_where_ggml_computes_attention(tmp_path, kernels, options):
    context = context_of(load(tmp_path, "llama", "Q8_0"), kernels, threads=1, **options)
    context.warm_up()
    assert not context.is_batch_invariant
