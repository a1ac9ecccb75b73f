"""A worker's resident memory after a short chat, and once it is full, beside corral's estimate.

`python -m bench.memory MODEL.gguf [KV_SIZE]`. One batch is run for each slot, and then copies of a
state fill the KV memory, which touches the same pages as prompts would in a fraction of the time.
"""

import sys

import psutil

from corral.config.settings import load_settings
from corral.protocol import Generate, Load, Sampling
from corral.worker.load.loader import load

_CHAT_TOKENS, _REPLY_TOKENS, _BATCH_TOKENS = 100, 32, 512


def resident_mib():
    return psutil.Process().memory_info().rss / 2**20


def run(served, prompts, max_tokens):
    job = Generate(prompts, Sampling(ignore_eos=True), max_tokens=max_tokens, cache_scope=None)
    served.prepare(job)[1]()
    while served.engine.busy:
        served.engine.step()


def fill(served):
    run(served, [[1000 + slot] for slot in range(served.facts.parallel)], max_tokens=2)
    served.engine.tiers.flush()
    context, tokens = served.engine.runner.context, range(1000, 1000 + _BATCH_TOKENS)
    length = -(-context.cells // context.slots // _BATCH_TOKENS) * _BATCH_TOKENS
    for position in range(0, length, _BATCH_TOKENS):
        context.decode([(0, tokens, position, 1)])
    state = context.save(0)
    for slot in range(1, context.cells // length):
        assert context.restore(slot, state)


def main(path, kv_size=None):
    kernels = str(load_settings([], {}, None).home / "kernels")
    served = load(Load(path, kernel_folder=kernels, kv_size=kv_size and int(kv_size)), id)
    facts = served.facts
    run(served, [list(range(1000, 1000 + _CHAT_TOKENS))], _REPLY_TOKENS)
    after_chat = resident_mib()
    fill(served)
    print("| Context | Cells | MiB after a short chat | MiB when full | Estimate |")
    sizes = facts.ctx_size, facts.kv_size, after_chat, resident_mib(), facts.memory.host / 2**20
    print("|", " | ".join(f"{size:,.0f}" for size in sizes), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
