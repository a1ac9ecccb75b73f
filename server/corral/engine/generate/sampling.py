"""Choosing a token from logits.

llama.cpp's samplers define what each setting means. Their cost grows with the candidates that
they are given, so numpy first drops those that cannot be chosen, whenever that is exact.
"""

import random
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from corral.backends.llama.batch import Floats
from corral.backends.llama.chain import Chain, DryStage
from corral.backends.llama.vocab import Vocab
from corral.engine.generate.noise import gumbel
from corral.errors import CorralError, InvalidRequest
from corral.protocol import SamplerName, Sampling

_COLUMNS = 1024
_SEEDS = 0xFFFFFFFF
"""llama.cpp's seeds are below this, which itself means "random"."""
_SEED_STRIDE = 0x9E3779B9
"""A job's choices have seeds this far apart, so they do not repeat those of a nearby seed."""
_PENALTIES: tuple[SamplerName, ...] = ("penalties", "dry")


def top_candidates(logits: Floats, k: int) -> NDArray[np.intp]:
    """Token ids that include the `k` most likely, and as a rule few others."""
    if not k <= _COLUMNS <= len(logits):
        return np.arange(len(logits))
    # Seen as a matrix, k columns have a maximum of at least `floor`, so k tokens do too.
    matrix = logits[: len(logits) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS)
    floor = np.partition(matrix.max(axis=0), -k)[-k]
    return np.flatnonzero(logits >= floor)


def active_stages(sampling: Sampling) -> list[SamplerName]:
    """The stages that can change which token is chosen, in order."""
    cuts = not (sampling.greedy or sampling.mirostat)
    active: dict[SamplerName, bool] = {
        "penalties": sampling.repeat_penalty != 1
        or sampling.frequency_penalty != 0
        or sampling.presence_penalty != 0,
        "dry": sampling.dry_multiplier > 0,
        "top_n_sigma": cuts and sampling.top_n_sigma > 0,
        "top_k": cuts and sampling.top_k > 0,
        "typ_p": cuts and sampling.typical_p < 1,
        "top_p": cuts and sampling.top_p < 1,
        "min_p": cuts and sampling.min_p > 0,
        "xtc": cuts and sampling.xtc_probability > 0,
        "temperature": not sampling.greedy and sampling.temperature != 1,
    }
    return [stage for stage in sampling.samplers if active[stage]]


def _exact_cut(stages: list[SamplerName], sampling: Sampling) -> int | None:
    """How many top tokens, beside those penalised, the chain can choose from. None for all."""
    for stage in stages:
        if stage == "top_k":
            return sampling.top_k
        if stage != "temperature" and stage not in _PENALTIES:
            return None
    return 1 if sampling.greedy else None


class Bias:
    """What a request adds to the logits of single tokens. Minus infinity bans one."""

    def __init__(self, amounts: Mapping[int, float]) -> None:
        self._tokens = np.fromiter(amounts, np.intp)
        self._amounts = np.fromiter(amounts.values(), np.float32)
        self.bans = bool(np.isinf(self._amounts).any())

    def apply(self, logits: Floats) -> None:
        """A draft model's `logits` may lack the last few tokens."""
        if len(self._tokens):
            present = self._tokens < len(logits)
            logits[self._tokens[present]] += self._amounts[present]


class Sampler:
    """A sampler chooses the tokens of one sequence, from a random stream of its own."""

    def __init__(
        self,
        vocab: Vocab,
        sampling: Sampling,
        bias: Bias,
        choice: int,
        longest: int,
        dry: DryStage | None = None,
    ) -> None:
        seed = random.randrange(_SEEDS) if sampling.seed == -1 else sampling.seed
        stages = active_stages(sampling)
        self.bias = bias
        self._seed, self._draws = (seed + choice * _SEED_STRIDE) % _SEEDS, 0
        self._temperature = 0.0 if sampling.greedy or sampling.mirostat else sampling.temperature
        self._cut = _exact_cut(stages, sampling)
        self._chosen: set[int] | None = set() if set(stages) & set(_PENALTIES) else None
        self._chain = Chain(vocab, stages, sampling, self._seed, longest, dry)

    def choose(self, logits: Floats) -> int:
        """Choose a token. This changes `logits` in place."""
        self.bias.apply(logits)
        tokens = self._candidates(logits)
        tokens = tokens[np.isfinite(logits[tokens])]
        if not len(tokens):
            raise (InvalidRequest if self.bias.bans else CorralError)(
                "No token is left with a finite score: logit_bias or ignore_eos bans all that the "
                "format allows, or the model's file is damaged."
            )
        left, scores = self._chain.narrow(tokens, logits[tokens])
        best = (scores + gumbel(self._seed, self._draws, left)).argmax() if len(left) > 1 else 0
        self._chain.accept(token := int(left[best]))
        self._draws += 1
        if self._chosen is not None:
            self._chosen.add(token)
        return token

    def luck(self, tokens: NDArray[np.intp], ahead: int) -> NDArray[np.float64] | float:
        """What chance will add to these tokens' logits, once `ahead` more have been chosen."""
        if not self._temperature:
            return 0.0
        return self._temperature * gumbel(self._seed, self._draws + ahead, tokens)

    def _candidates(self, logits: Floats) -> NDArray[np.intp]:
        if self._cut is None:
            return np.arange(len(logits))
        if not self._chosen:
            return top_candidates(logits, self._cut)
        # Penalties move only tokens that were chosen before: keep those, and the top of the rest.
        penalised = np.fromiter(self._chosen, np.intp)
        saved = logits[penalised]
        logits[penalised] = -np.inf
        rest = top_candidates(logits, self._cut)
        logits[penalised] = saved
        return np.union1d(rest, penalised)


def log_probabilities(logits: Floats, top: int) -> tuple[Floats, list[int]]:
    """The log-softmax of `logits`, and the `top` likeliest tokens, best first."""
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    if not top:
        return logprobs, []
    tokens = top_candidates(logprobs, top)
    return logprobs, tokens[np.argsort(-logprobs[tokens], kind="stable")[:top]].tolist()
