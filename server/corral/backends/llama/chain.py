"""llama.cpp's samplers, chained as a request asks."""

import ctypes
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias, cast

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from corral.backends.llama.batch import Floats
from corral.backends.llama.vocab import Vocab
from corral.protocol import SamplerName, Sampling

_Handle: TypeAlias = Any

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_CANDIDATE_POINTER = ctypes.POINTER(llama_cpp.llama_token_data)
_REPEAT_WINDOW = 64
_MIROSTAT_SAMPLE = 100


class DrySettings(NamedTuple):
    multiplier: float
    base: float
    allowed_length: int
    window: int
    breakers: tuple[str, ...]

    @classmethod
    def of(cls, sampling: Sampling, longest: int) -> "DrySettings":
        return cls(
            sampling.dry_multiplier,
            sampling.dry_base,
            sampling.dry_allowed_length,
            _window(sampling.dry_penalty_last_n, longest),
            sampling.dry_sequence_breakers,
        )


class DryStage:
    """Making a DRY sampler reads the whole vocabulary for each breaker; cloning one does not."""

    def __init__(self, vocab: Vocab, settings: DrySettings) -> None:
        *numbers, breakers = settings
        strings = (ctypes.c_char_p * len(breakers))(*(breaker.encode() for breaker in breakers))
        self.handle = llama_cpp.llama_sampler_init_dry(
            vocab.handle, *numbers, strings, len(strings)
        )
        weakref.finalize(self, llama_cpp.llama_sampler_free, self.handle)


class Chain:
    """The stages of one sequence, with their history and their random stream."""

    def __init__(
        self,
        vocab: Vocab,
        stages: list[SamplerName],
        sampling: Sampling,
        seed: int,
        longest: int,
        dry: DryStage | None = None,
    ) -> None:
        """`longest` is the most tokens that it will choose. `dry` saves making that stage anew."""
        self._handle = llama_cpp.llama_sampler_chain_init(
            llama_cpp.llama_sampler_chain_default_params()
        )
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._handle)
        for name in stages:
            for sampler in _samplers(name, vocab, sampling, seed, longest, dry):
                llama_cpp.llama_sampler_chain_add(self._handle, sampler)
        llama_cpp.llama_sampler_chain_add(self._handle, _selector(vocab, sampling, seed))

    def choose(self, tokens: NDArray[np.intp], logits: Floats) -> int:
        """Pick one of at least one candidate, and remember it."""
        candidates = np.zeros(len(tokens), _CANDIDATE)
        candidates["id"] = tokens
        candidates["logit"] = logits
        array = llama_cpp.llama_token_data_array(
            ctypes.cast(candidates.ctypes.data, _CANDIDATE_POINTER), len(candidates), -1, False
        )
        llama_cpp.llama_sampler_apply(self._handle, ctypes.pointer(array))
        token: int = cast(Any, array.data[array.selected]).id
        llama_cpp.llama_sampler_accept(self._handle, token)
        return token


def _window(last_n: int, longest: int) -> int:
    return longest if last_n < 0 else min(last_n, longest)


def _samplers(
    name: SamplerName,
    vocab: Vocab,
    sampling: Sampling,
    seed: int,
    longest: int,
    dry: DryStage | None,
) -> Iterator[_Handle]:
    def window(last_n: int | None, default: int = _REPEAT_WINDOW) -> int:
        return _window(default if last_n is None else last_n, longest)

    match name:
        case "penalties":
            # Unless a window is given, OpenAI's two penalties count the whole reply, as it does.
            yield llama_cpp.llama_sampler_init_penalties(
                vocab.size, window(sampling.repeat_last_n), sampling.repeat_penalty, 0, 0
            )
            yield llama_cpp.llama_sampler_init_penalties(
                vocab.size,
                window(sampling.repeat_last_n, default=longest),
                1,
                sampling.frequency_penalty,
                sampling.presence_penalty,
            )
        case "dry":
            dry = dry or DryStage(vocab, DrySettings.of(sampling, longest))
            yield llama_cpp.llama_sampler_clone(dry.handle)
        case "top_n_sigma":
            yield llama_cpp.llama_sampler_init_top_n_sigma(sampling.top_n_sigma)
        case "top_k":
            yield llama_cpp.llama_sampler_init_top_k(min(sampling.top_k, vocab.size))
        case "typ_p":
            yield llama_cpp.llama_sampler_init_typical(sampling.typical_p, 1)
        case "top_p":
            yield llama_cpp.llama_sampler_init_top_p(sampling.top_p, 1)
        case "min_p":
            yield llama_cpp.llama_sampler_init_min_p(sampling.min_p, 1)
        case "xtc":
            yield llama_cpp.llama_sampler_init_xtc(
                sampling.xtc_probability, sampling.xtc_threshold, 1, seed
            )
        case "temperature":
            yield llama_cpp.llama_sampler_init_temp(sampling.temperature)


def _selector(vocab: Vocab, sampling: Sampling, seed: int) -> _Handle:
    tau, eta = sampling.mirostat_tau, sampling.mirostat_eta
    if sampling.greedy:
        return llama_cpp.llama_sampler_init_greedy()
    if sampling.mirostat == 1:
        return llama_cpp.llama_sampler_init_mirostat(vocab.size, seed, tau, eta, _MIROSTAT_SAMPLE)
    if sampling.mirostat == 2:
        return llama_cpp.llama_sampler_init_mirostat_v2(seed, tau, eta)
    return llama_cpp.llama_sampler_init_dist(seed)
