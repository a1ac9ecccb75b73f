"""`python -m bench.two_models URL A B`: two busy models at once, against one after the other."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx

ROUNDS = 3
WORKLOADS = {
    "one stream": (1, 8, 20),
    "eight streams": (8, 2, 6),
    "long prompt": (1, 400, 1),
}
"""Sequences, and the tokens in each prompt and each reply."""


def work(url: str, model: str, sequences: int, prompt: int, reply: int) -> None:
    prompts = [random.choices(range(256), k=prompt) for _ in range(sequences)]
    fixed = {"ignore_eos": True, "speculative": False, "cache_prompt": False}
    body = {"model": model, "prompt": prompts, "max_tokens": reply, **fixed}
    httpx.post(f"{url}/v1/completions", json=body, timeout=None).raise_for_status()


def seconds(url: str, models: list[str], shape: tuple[int, int, int], at_once: int) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(at_once) as clients:
        list(clients.map(lambda model: work(url, model, *shape), models))
    return time.perf_counter() - began


if __name__ == "__main__":
    url, *models = sys.argv[1:]
    seconds(url, models, (1, 8, 8), 1)
    for name, shape in WORKLOADS.items():
        rounds = (
            seconds(url, models, shape, 1) / seconds(url, models, shape, 2) for _ in range(ROUNDS)
        )
        print(
            f"{name}: together they reach {median(rounds):.0%} of their speed in turn", flush=True
        )
