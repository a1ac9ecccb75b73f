"""The random numbers of sampling.

The token with the highest sum of logit and Gumbel noise is an exact sample from the softmax. Each
token's noise is a hash of the seed and the draw's number, so it can be known ahead of the draw.
"""

import numpy as np
from numpy.typing import NDArray

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIXERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
"""These are the constants of SplitMix64."""
_MANTISSA_BITS = 52


def gumbel(seed: int, draw: int, tokens: NDArray[np.integer]) -> NDArray[np.float64]:
    """`seed` and `draw` are below 2 ** 32."""
    stream = _mixed(np.array([seed << 32 | draw], np.uint64))
    bits = _mixed(stream + tokens.astype(np.uint64)) >> (64 - _MANTISSA_BITS)
    noise: NDArray[np.float64] = -np.log(-np.log((bits + 0.5) / 2**_MANTISSA_BITS))
    return noise


def _mixed(counters: NDArray[np.integer]) -> NDArray[np.integer]:
    bits = (counters + 1) * _GAMMA
    bits = (bits ^ bits >> 30) * _MIXERS[0]
    bits = (bits ^ bits >> 27) * _MIXERS[1]
    return bits ^ bits >> 31
