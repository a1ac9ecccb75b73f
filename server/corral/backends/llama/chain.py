"""llama.cpp's samplers, chained as a request asks."""

import ctypes
import weakref
from typing import Any, NamedTuple, TypeAlias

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
        params = llama_cpp.llama_sampler_chain_default_params()
        self._handle = llama_cpp.llama_sampler_chain_init(params)
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._handle)
        samplers = []
        for name in stages:
            if name == "penalties":
                samplers += _penalties(vocab, sampling, longest)
            elif name == "dry":
                dry = dry or DryStage(vocab, DrySettings.of(sampling, longest))
                samplers.append(llama_cpp.llama_sampler_clone(dry.handle))
            else:
                samplers.append(_stage(name, vocab, sampling, seed))
        for sampler in (*samplers, *_selector(vocab, sampling, seed)):
            llama_cpp.llama_sampler_chain_add(self._handle, sampler)

    def narrow(self, tokens: NDArray[np.intp], logits: Floats) -> tuple[NDArray[np.int32], Floats]:
        """The candidates that the stages leave, with their logits. A selector leaves just one."""
        candidates = np.zeros(len(tokens), _CANDIDATE)
        candidates["id"] = tokens
        candidates["logit"] = logits
        array = llama_cpp.llama_token_data_array(
            ctypes.cast(candidates.ctypes.data, _CANDIDATE_POINTER), len(candidates), -1, False
        )
        llama_cpp.llama_sampler_apply(self._handle, ctypes.pointer(array))
        # XTC drops candidates by moving the array's start.
        first = (ctypes.addressof(array.data[0]) - candidates.ctypes.data) // _CANDIDATE.itemsize
        left = candidates[first : first + array.size]
        left = left if array.selected < 0 else left[array.selected : array.selected + 1]
        return left["id"], left["logit"]

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._handle, token)


def _window(last_n: int, longest: int) -> int:
    return longest if last_n < 0 else min(last_n, longest)


def _penalties(vocab: Vocab, sampling: Sampling, longest: int) -> list[_Handle]:
    """Unless a window is given, OpenAI's two penalties count the whole reply, as they do there."""
    last_n, new = sampling.repeat_last_n, llama_cpp.llama_sampler_init_penalties
    windows = (_REPEAT_WINDOW, longest) if last_n is None else (last_n, last_n)
    recent, whole = (_window(window, longest) for window in windows)
    return [
        new(vocab.size, recent, sampling.repeat_penalty, 0, 0),
        new(vocab.size, whole, 1, sampling.frequency_penalty, sampling.presence_penalty),
    ]


def _stage(name: SamplerName, vocab: Vocab, sampling: Sampling, seed: int) -> _Handle:
    match name:
        case "top_n_sigma":
            return llama_cpp.llama_sampler_init_top_n_sigma(sampling.top_n_sigma)
        case "top_k":
            return llama_cpp.llama_sampler_init_top_k(min(sampling.top_k, vocab.size))
        case "typ_p":
            return llama_cpp.llama_sampler_init_typical(sampling.typical_p, 1)
        case "top_p":
            return llama_cpp.llama_sampler_init_top_p(sampling.top_p, 1)
        case "min_p":
            return llama_cpp.llama_sampler_init_min_p(sampling.min_p, 1)
        case "xtc":
            probability, threshold = sampling.xtc_probability, sampling.xtc_threshold
            return llama_cpp.llama_sampler_init_xtc(probability, threshold, 1, seed)
        case _:
            return llama_cpp.llama_sampler_init_temp(sampling.temperature)


def _selector(vocab: Vocab, sampling: Sampling, seed: int) -> list[_Handle]:
    """There is none for plain sampling, which the caller does."""
    tau, eta = sampling.mirostat_tau, sampling.mirostat_eta
    if sampling.greedy:
        return [llama_cpp.llama_sampler_init_greedy()]
    if sampling.mirostat == 1:
        return [llama_cpp.llama_sampler_init_mirostat(vocab.size, seed, tau, eta, _MIROSTAT_SAMPLE)]
    if sampling.mirostat == 2:
        return [llama_cpp.llama_sampler_init_mirostat_v2(seed, tau, eta)]
    return []
