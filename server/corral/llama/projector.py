"""Pictures and sounds as a model's input, through mtmd."""

import ctypes
import os
import weakref
from typing import Any

import numpy as np
from llama_cpp import llama_cpp, mtmd_cpp

from corral.errors import CorralError, ModelError
from corral.llama.batch import Floats
from corral.llama.context import DecoderContext
from corral.llama.model import Model
from corral.llama.runtime import last_error, log_callback
from corral.protocol import Load

_mtmd: Any = mtmd_cpp
_NO_CALLBACK = _mtmd.mtmd_helper_post_decode_callback()


def _pointer(data: bytes) -> Any:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.POINTER(ctypes.c_uint8))


def sound_seconds(file: bytes) -> float:
    """What the header says, and 0 if it cannot be read. `file` is as for `split_sound`."""
    facts, options = _mtmd.mtmd_helper_media_meta(), _mtmd.mtmd_helper_init_opt_default()
    _mtmd.mtmd_helper_get_media_meta(_pointer(file), len(file), options, ctypes.pointer(facts))
    return max(float(facts.duration), 0)


class MediaChunk:
    """A picture's tile, or a stretch of sound. It is encoded once, when it is first needed."""

    def __init__(self, handle: Any, whole: bool) -> None:
        self.cells: int = _mtmd.mtmd_input_chunk_get_n_tokens(handle)
        self.positions: int = _mtmd.mtmd_input_chunk_get_n_pos(handle)
        self.whole = whole
        """Whether its cells all see each other, and so must fit in one call."""
        self.rows: Floats | None = None
        self.hold(_mtmd.mtmd_input_chunk_copy(handle))

    def hold(self, handle: Any) -> None:
        self.handle = handle
        self.free = weakref.finalize(self, _mtmd.mtmd_input_chunk_free, handle)


class Projector:
    def __init__(self, model: Model, spec: Load, threads: int, *, on_gpu: bool) -> None:
        assert spec.projector is not None
        _mtmd.mtmd_helper_log_set(log_callback, None)
        params = _mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads = on_gpu, threads
        params.print_timings = params.warmup = False
        params.image_min_tokens = spec.image_min_tokens or params.image_min_tokens
        params.image_max_tokens = spec.image_max_tokens or params.image_max_tokens
        self.handle = _mtmd.mtmd_init_from_file(os.fsencode(spec.projector), model.handle, params)
        if not self.handle:
            raise ModelError(f"The projector {spec.projector} cannot be loaded: {last_error()}")
        self._width = llama_cpp.llama_model_n_embd_inp(model.handle)
        self._owner = model
        self.sees_whole: bool = _mtmd.mtmd_decode_use_non_causal(self.handle, None)

    def split_picture(self, width: int, height: int, rgb: bytes) -> list[list[int] | MediaChunk]:
        """The tokens and chunks that stand for a picture in a prompt."""
        pixels = _pointer(rgb)
        return self._split(_mtmd.mtmd_bitmap_init(width, height, pixels))

    def split_sound(self, file: bytes) -> list[list[int] | MediaChunk]:
        """`file` must begin as WAV, MP3 or FLAC: mtmd would hand anything else to ffmpeg."""
        data = _pointer(file)
        return self._split(
            _mtmd.mtmd_helper_bitmap_init_from_buf(self.handle, data, len(file), False)
        )

    def decode(self, context: DecoderContext, chunk: MediaChunk, slot: int, position: int) -> None:
        if chunk.rows is None:
            self._encode(chunk)
        assert chunk.rows is not None
        status = _mtmd.mtmd_helper_decode_image_chunk(
            *(self.handle, context.handle, chunk.handle),
            chunk.rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
            *(position, slot, context.batch_size),
            ctypes.pointer(llama_cpp.llama_pos()),
            _NO_CALLBACK,
            None,
        )
        context.check(status)

    def _encode(self, chunk: MediaChunk) -> None:
        if _mtmd.mtmd_encode_chunk(self.handle, chunk.handle):
            raise CorralError(f"The picture or sound could not be encoded: {last_error()}")
        rows = _mtmd.mtmd_get_output_embd(self.handle)
        chunk.rows = np.ctypeslib.as_array(rows, (chunk.cells, self._width)).copy()
        # From here on only its shape is needed, and its pixels are many times the size of its rows.
        shape, free_pixels = _mtmd.mtmd_input_chunk_get_placeholder(chunk.handle), chunk.free
        chunk.hold(shape)
        free_pixels()

    def _split(self, bitmap: Any) -> list[list[int] | MediaChunk]:
        if not bitmap:
            raise ValueError(last_error())
        chunks = _mtmd.mtmd_input_chunks_init()
        try:
            marker = _mtmd.mtmd_default_marker()
            text = _mtmd.mtmd_input_text(marker, len(marker), False, True)
            bitmaps = (_mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
            if _mtmd.mtmd_tokenize(self.handle, chunks, ctypes.pointer(text), bitmaps, 1):
                raise ValueError(last_error())
            count = _mtmd.mtmd_input_chunks_size(chunks)
            return [self._part(_mtmd.mtmd_input_chunks_get(chunks, at)) for at in range(count)]
        finally:
            _mtmd.mtmd_input_chunks_free(chunks)
            _mtmd.mtmd_bitmap_free(bitmap)

    def _part(self, chunk: Any) -> list[int] | MediaChunk:
        if _mtmd.mtmd_input_chunk_get_type(chunk) != _mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            return MediaChunk(chunk, _mtmd.mtmd_decode_use_non_causal(self.handle, chunk))
        size = ctypes.c_size_t()
        tokens = _mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(size))
        return list(tokens[: size.value])
