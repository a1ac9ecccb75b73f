"""A model's vocabulary. It is safe on any thread."""

import ctypes
import functools
from collections.abc import Sequence

import llama_cpp

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
_UNKNOWN = llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_USER_DEFINED = llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED


class Vocab:
    """Token ids must be in range: llama.cpp aborts on any other."""

    def __init__(self, model: llama_cpp.llama_model_p, owner: object) -> None:
        """`owner` is kept alive, since freeing the model frees its vocabulary."""
        handle = llama_cpp.llama_model_get_vocab(model)
        assert handle is not None
        self._owner = owner
        self.handle = handle
        self.size: int = llama_cpp.llama_vocab_n_tokens(handle)
        self.bos = _optional(llama_cpp.llama_vocab_bos(handle))
        self.eos = _optional(llama_cpp.llama_vocab_eos(handle))
        self.fim_prefix = _optional(llama_cpp.llama_vocab_fim_pre(handle))
        self.fim_suffix = _optional(llama_cpp.llama_vocab_fim_suf(handle))
        self.fim_middle = _optional(llama_cpp.llama_vocab_fim_mid(handle))
        self.fim_project = _optional(llama_cpp.llama_vocab_fim_rep(handle))
        self.fim_file = _optional(llama_cpp.llama_vocab_fim_sep(handle))
        self.adds_bos: bool = llama_cpp.llama_vocab_get_add_bos(handle)
        self.word_pieces = llama_cpp.llama_vocab_type(handle) == llama_cpp.LLAMA_VOCAB_TYPE_WPM

        self.control: set[int] = set()
        self.unknown: set[int] = set()
        self.user_defined: set[int] = set()
        kinds = {_CONTROL: self.control, _UNKNOWN: self.unknown, _USER_DEFINED: self.user_defined}
        for token in range(self.size):
            attributes = llama_cpp.llama_vocab_get_attr(handle, token)
            if kind := attributes & (_CONTROL | _UNKNOWN | _USER_DEFINED):
                kinds.get(kind, self.control).add(token)
        self._pieces: dict[int, bytes] = {}

    @functools.cached_property
    def eog(self) -> frozenset[int]:
        """The end-of-generation tokens, of which `eos` is one."""
        ends_generation = functools.partial(llama_cpp.llama_vocab_is_eog, self.handle)
        return frozenset(filter(ends_generation, range(self.size)))

    @functools.cached_property
    def suppressed(self) -> list[int]:
        """The tokens that the model's makers say must never be generated."""
        count = ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(self.handle, ctypes.pointer(count))
        return [tokens[index] for index in range(count.value)]

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Control tokens are spelt out."""
        if token not in self._pieces:
            size = -llama_cpp.llama_token_to_piece(self.handle, token, None, 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            llama_cpp.llama_token_to_piece(self.handle, token, buffer, size, 0, True)
            self._pieces[token] = buffer.raw
        return self._pieces[token]

    def spell(self, text: bytes) -> list[int]:
        """One token for each byte that the vocabulary has a token for."""
        return [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        # SentencePiece lists its fallback bytes first, so a character's own token replaces them.
        size_of = functools.partial(llama_cpp.llama_token_to_piece, self.handle)
        single = (t for t in range(self.size) if size_of(t, None, 0, 0, False) == -1)
        return {self.piece(token)[0]: token for token in single}

    def tokenize(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        data = text.encode()
        count = -(len(data) + 8)
        while count < 0:  # Normalising can lengthen a text; the answer then says by how much.
            tokens = (llama_cpp.llama_token * -count)()
            count = llama_cpp.llama_tokenize(
                self.handle, data, len(data), tokens, len(tokens), add_special, parse_special
            )
        return list(tokens[:count])

    def detokenize(self, tokens: Sequence[int]) -> str:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        buffer = ctypes.create_string_buffer(sum(len(self.piece(token)) for token in tokens) + 1)
        size = llama_cpp.llama_detokenize(
            self.handle, array, len(array), buffer, len(buffer), False, True
        )
        return buffer.raw[:size].decode(errors="replace")


def _optional(token: int) -> int | None:
    return None if token == llama_cpp.LLAMA_TOKEN_NULL else token
