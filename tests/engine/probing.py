"""Asking tiny models for tokens, and holding their scores against those of a lone run."""

import os
from random import Random

import pytest

from tests.support import serve

PRINTABLE = range(262, 400)

_EVERY_CALL_COSTS_THE_SAME = """
from corral.engine.drafts.costs import MOST_TOKENS, StepCosts

StepCosts.table = lambda self, least: [1.0] * (MOST_TOKENS + 1 - least)
"""


def serve_eager_to_draft(folder, config):
    """Whether a real server drafts depends on the clock, so this one's costs are fixed."""
    (folder / "sitecustomize.py").write_text(_EVERY_CALL_COSTS_THE_SAME)
    (folder / "corral.toml").write_text(config)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return serve("--config", folder / "corral.toml", "--kv-size", 512, env={"PYTHONPATH": path})


def random_tokens(size, seed=0):
    return Random(seed).choices(PRINTABLE, k=size)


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


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_scores_as_alone(server, model, prompt, reply, within=0.02, **more):
    """Scoring a prompt takes nothing from the cache."""
    for choice in reply["choices"]:
        whole = complete(server, model, prompt + choice["tokens"], 0, echo=True, **more)
        expected = whole["choices"][0]["logprobs"]["token_logprobs"][len(prompt) :]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=within)
