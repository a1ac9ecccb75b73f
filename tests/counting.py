"""Weights that make tiny models count along a cycle of tokens, where lookup can guess nothing."""

import numpy as np

from tests.engine.probing import PRINTABLE, complete
from tests.tiny_models import LAYERS, WIDTH

CYCLE = PRINTABLE[:WIDTH]


def count_along_the_cycle(tensors):
    """A head sees only the state, not the token: it is right only if the two are well paired."""
    for name, values in tensors.items():
        values[:] = name.endswith("norm.weight")
    following, rows = np.roll(np.eye(WIDTH), 1, axis=0), slice(CYCLE.start, CYCLE.stop)
    if "nextn.pre_projection.weight" in tensors:  # An assistant's embeddings are its output layer.
        tensors["nextn.pre_projection.weight"][:WIDTH, WIDTH:] = following
        tensors["nextn.post_projection.weight"][:, :WIDTH] = np.eye(WIDTH)
        tensors["token_embd.weight"][rows, :WIDTH] = 4 * following
        return
    tensors["token_embd.weight"][rows] = np.eye(WIDTH)
    tensors["output.weight"] = np.zeros_like(tensors["token_embd.weight"])
    tensors["output.weight"][rows] = 4 * following
    if (name := f"blk.{LAYERS}.nextn.eh_proj.weight") in tensors:
        tensors[name][:, WIDTH:] = following


def drafts_in_counting(server, model, prompt_size=20):
    """The tokens drafted and accepted in a count of 60, which must be the model's first."""
    reply = complete(server, model, [CYCLE.stop] * prompt_size + [CYCLE[0]], 60, temperature=0)
    assert reply["choices"][0]["tokens"] == list(CYCLE[1:61])
    return reply["timings"]["draft_n"], reply["timings"]["draft_n_accepted"]
