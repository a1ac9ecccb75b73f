"""A language model and its vocoder, run by mtmd's audio generation."""

import ctypes
import weakref
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp

from corral.backends.llama.batch import Floats
from corral.backends.llama.context import DecoderContext
from corral.backends.llama.projector import Projector
from corral.backends.llama.runtime import call, create, forget_errors, last_error
from corral.errors import CorralError

_mtmd: Any = mtmd_cpp
_FAILED = "llama.cpp could not make audio"


class AudioGenerator:
    """Speaks one utterance at a time. The context must give embeddings, and only mtmd uses it."""

    def __init__(self, context: DecoderContext, vocoder: Projector) -> None:
        failure = "The model and its vocoder cannot make audio"
        init = _mtmd.mtmd_helper_gen_audio_init
        self._handle = create(failure, init, context.handle, vocoder.handle)
        weakref.finalize(self, _mtmd.mtmd_helper_gen_audio_free, self._handle)
        self._context, self._vocoder = context, vocoder
        self._hidden: Any = None
        facts = _mtmd.mtmd_gen_audio_get_info(vocoder.handle)
        self.rate: int = facts.sample_rate
        self.channels: int = facts.n_channels
        names = (_mtmd.mtmd_gen_audio_voice_name(vocoder.handle, n) for n in range(facts.n_voices))
        self.voices: list[str] = [name.decode() for name in names]
        """The names of the preset voices, with the default first."""
        self.most_frames: int = _mtmd.mtmd_helper_gen_audio_max_frames(self._handle)
        """The frames after which to stop the model, or 0 if it always stops by itself."""

    def begin(self, text: str, voice: str, seed: int) -> None:
        """`voice` counts only where there are presets. A `seed` of -1 is random."""
        given, prompt = _mtmd.mtmd_helper_gen_audio_inp_default(), text.encode()
        given.prompt, given.prompt_len = prompt, len(prompt)
        given.out_type = _mtmd.MTMD_HELPER_GEN_AUDIO_OUTTYPE_PCM
        given.seed = seed & 0xFFFFFFFF
        if self.voices:
            given.speaker_ref = _mtmd.mtmd_gen_audio_get_voice(self._vocoder.handle, voice.encode())
        self._context.clear(given.seq_id)
        forget_errors()
        status = _mtmd.mtmd_helper_gen_audio_set_input(self._handle, ctypes.pointer(given))
        _mtmd.mtmd_bitmap_free(given.speaker_ref)
        _check(status)
        step = _mtmd.mtmd_helper_gen_audio_step_prompt
        while left := step(self._handle, self._context.batch_size):
            _check(left < 0)
        self._hidden = llama_cpp.llama_get_embeddings_ith(self._context.handle, -1)

    def logits(self) -> Floats:
        """The logits for the next frame's token, which are valid until `advance`."""
        forget_errors()
        row = llama_cpp.llama_get_logits_ith(self._context.handle, -1)
        _check(not row)
        return np.ctypeslib.as_array(row, (self._context.model.vocab.size,))

    def advance(self, token: int) -> bool:
        """Make a frame, and say whether more may follow."""
        hidden, stop = ctypes.POINTER(ctypes.c_float)(), ctypes.c_bool()
        results = ctypes.pointer(hidden), ctypes.pointer(stop)
        step = _mtmd.mtmd_helper_gen_audio_step_gen
        call(_FAILED, step, self._handle, token, self._hidden, *results)
        self._hidden = hidden
        return bool(hidden) and not stop.value

    def samples(self) -> Floats:
        """The samples of all frames since `begin`, with channels interleaved."""
        rate, data, size = ctypes.c_int32(), ctypes.POINTER(ctypes.c_char)(), ctypes.c_size_t()
        results = map(ctypes.pointer, (rate, data, size))
        call(_FAILED, _mtmd.mtmd_helper_gen_audio_get_output, self._handle, *results, None)
        return np.frombuffer(ctypes.string_at(data, size.value), np.float32)


def _check(failed: int) -> None:
    if failed:
        raise CorralError(f"{_FAILED}: {last_error()}")
