"""Pictures and sounds as a model's input, through mtmd."""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llama_cpp import llama_cpp, mtmd_cpp

from corral.backends.llama.batch import Floats
from corral.backends.llama.buffers import ProjectorNeeds, projector_needs
from corral.backends.llama.context import CALL_FAILED, DecoderContext
from corral.backends.llama.devices import device_handle
from corral.backends.llama.model import Model
from corral.backends.llama.options import Hook
from corral.backends.llama.runtime import call, create, forget_errors, last_error, log_callback
from corral.protocol import Load

_mtmd: Any = mtmd_cpp
_NO_CALLBACK = _mtmd.mtmd_helper_post_decode_callback()
_OPERATIONS_BETWEEN_PAUSES = 8


def _pointer(data: bytes) -> Any:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.POINTER(ctypes.c_uint8))


def sound_seconds(file: bytes) -> float:
    """The length that the header states, or 0 if it has none. `file` is as for `split_sound`."""
    facts, options = _mtmd.mtmd_helper_media_meta(), _mtmd.mtmd_helper_init_opt_default()
    _mtmd.mtmd_helper_get_media_meta(_pointer(file), len(file), options, ctypes.pointer(facts))
    return max(float(facts.duration), 0)


def measure_projector(spec: Load, gpu: str | None) -> ProjectorNeeds:
    assert spec.projector is not None
    params = _parameters(spec, gpu)
    params.warmup = True  # Only then does mtmd size the buffers for an encoding.
    return projector_needs(spec.projector, params)


def _parameters(spec: Load, gpu: str | None) -> Any:
    _mtmd.mtmd_helper_log_set(log_callback, None)
    params = _mtmd.mtmd_context_params_default()
    params.use_gpu, params.device = bool(gpu), device_handle(gpu) if gpu else None
    params.print_timings = False
    # On a GPU the buffers are taken at once, since a later model would find their memory free.
    params.warmup = bool(gpu)
    params.image_min_tokens = spec.image_min_tokens or params.image_min_tokens
    params.image_max_tokens = spec.image_max_tokens or params.image_max_tokens
    return params


def _free(handle: Any, _model: Model) -> None:
    """mtmd uses the model, which a finalizer that holds it keeps from being freed first."""
    _mtmd.mtmd_free(handle)


class Pixels:
    """A chunk's input to the encoder, which is many times the size of its encoding."""

    def __init__(self, handle: Any) -> None:
        self.handle = _mtmd.mtmd_input_chunk_copy(handle)
        weakref.finalize(self, _mtmd.mtmd_input_chunk_free, self.handle)


class MediaChunk:
    """A picture's tile, or a stretch of sound. It is encoded once, when it is first needed."""

    def __init__(self, handle: Any, whole: bool) -> None:
        self.cells: int = _mtmd.mtmd_input_chunk_get_n_tokens(handle)
        self.positions: int = _mtmd.mtmd_input_chunk_get_n_pos(handle)
        self.whole = whole
        """Whether its cells all see each other, and so must fit in one call."""
        self.rows: Floats | None = None
        self.shape = _mtmd.mtmd_input_chunk_get_placeholder(handle)
        weakref.finalize(self, _mtmd.mtmd_input_chunk_free, self.shape)


class Split(NamedTuple):
    parts: list[list[int] | MediaChunk]
    """The tokens and chunks that stand for a picture or a sound in a prompt."""
    pixels: list[Pixels]
    """The encoder's input for each chunk among the parts."""


class Projector:
    def __init__(
        self,
        model: Model,
        spec: Load,
        threads: int,
        *,
        gpu: str | None = None,
        pauses: bool = False,
        hook: Hook | None = None,
        after_encoding: Callable[[], None] = lambda: None,
    ) -> None:
        """With `pauses`, an encoding on the CPU can stop between operations, and uses `hook`."""
        assert spec.projector is not None
        params = _parameters(spec, gpu)
        params.n_threads = threads
        self._pause: Callable[[], None] = lambda: None
        self._operations = 0
        self._hook, self._after_encoding = hook, after_encoding
        self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._on_operation)
        if pauses and not gpu:
            params.cb_eval = self._callback
        failure = f"The projector {spec.projector} cannot be loaded"
        path = os.fsencode(spec.projector)
        self.handle = create(failure, _mtmd.mtmd_init_from_file, path, model.handle, params)
        self.width: int = llama_cpp.llama_model_n_embd_inp(model.handle)
        weakref.finalize(self, _free, self.handle, model).atexit = False

    def split_picture(self, width: int, height: int, rgb: bytes) -> Split:
        forget_errors()
        return self._split(_mtmd.mtmd_bitmap_init(width, height, _pointer(rgb)))

    def split_sound(self, file: bytes) -> Split:
        """`file` must begin as WAV, MP3 or FLAC: mtmd would hand anything else to ffmpeg."""
        forget_errors()
        read = _mtmd.mtmd_helper_bitmap_init_from_buf
        return self._split(read(self.handle, _pointer(file), len(file), False))

    def encode(self, chunk: MediaChunk, pixels: Pixels, pause: Callable[[], None]) -> None:
        """`pause` is called now and then, and the encoding waits until it returns."""
        self._pause, self._operations = pause, 0
        failure = "The picture or sound could not be encoded"
        if self._hook:
            self._hook.begin_call()
        call(failure, _mtmd.mtmd_encode_chunk, self.handle, pixels.handle)
        self._after_encoding()
        rows = _mtmd.mtmd_get_output_embd(self.handle)
        chunk.rows = np.ctypeslib.as_array(rows, (chunk.cells, self.width)).copy()

    def decode(self, context: DecoderContext, chunk: MediaChunk, slot: int, position: int) -> None:
        assert chunk.rows is not None
        rows = chunk.rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        inputs = self.handle, context.handle, chunk.shape, rows, position, slot, context.batch_size
        decode, end = _mtmd.mtmd_helper_decode_image_chunk, ctypes.pointer(llama_cpp.llama_pos())
        context.make_room_in_window([slot])
        call(CALL_FAILED, decode, *inputs, end, _NO_CALLBACK, None)

    def _on_operation(self, node: int, asking: bool, _data: object) -> bool:
        """ggml asks whether to stop after an operation, and calls again when it has got there."""
        if asking:
            if self._hook:
                self._hook(node)
            self._operations += 1
            return self._operations % _OPERATIONS_BETWEEN_PAUSES == 0
        self._pause()
        return True

    def _split(self, bitmap: Any) -> Split:
        if not bitmap:
            raise ValueError(last_error())
        chunks, split = _mtmd.mtmd_input_chunks_init(), Split([], [])
        try:
            marker = _mtmd.mtmd_default_marker()
            text = _mtmd.mtmd_input_text(marker, len(marker), False, True)
            bitmaps = (_mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
            failed = _mtmd.mtmd_tokenize(self.handle, chunks, ctypes.pointer(text), bitmaps, 1)
            _mtmd.mtmd_bitmap_free(bitmap)
            if failed:
                raise ValueError(last_error())
            for at in range(_mtmd.mtmd_input_chunks_size(chunks)):
                self._add_part(split, _mtmd.mtmd_input_chunks_get(chunks, at))
            return split
        finally:
            _mtmd.mtmd_input_chunks_free(chunks)

    def _add_part(self, split: Split, chunk: Any) -> None:
        if _mtmd.mtmd_input_chunk_get_type(chunk) == _mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            size = ctypes.c_size_t()
            tokens = _mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(size))
            split.parts.append(list(tokens[: size.value]))
        else:
            whole = _mtmd.mtmd_decode_use_non_causal(self.handle, chunk)
            split.parts.append(MediaChunk(chunk, whole))
            split.pixels.append(Pixels(chunk))
