"""Whisper's tokens: the bytes of text, the prompt's layout, and which token may come next."""

from collections.abc import Sequence

import numpy as np
from gguf.vocab import bytes_to_unicode
from tokenizers import Tokenizer

from corral.backends.llama.batch import Floats
from corral.modelinfo.whisper import WhisperConfig

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
_LATEST_START = 50
"""The first timestamp is within this many positions, so that the model skips no speech."""


class Vocabulary:
    def __init__(self, config: WhisperConfig, tokenizer: Tokenizer) -> None:
        self.config = config
        self.end = config.eos_token_id
        """The tokens of text are those below it."""
        self.first_timestamp = config.no_timestamps_token_id + 1
        self._tokenizer = tokenizer
        self._never = np.r_[config.suppress_tokens, self.end + 1 : self.first_timestamp].astype(int)

    def piece(self, token: int) -> bytes:
        return bytes(map(_BYTES.__getitem__, self._tokenizer.id_to_token(token) or ""))

    def text(self, tokens: Sequence[int]) -> str:
        pieces = [self.piece(token) for token in tokens if token < self.end]
        return b"".join(pieces).decode(errors="replace")

    def context(self, prompt: str) -> list[int]:
        """The tokens for the end of a client's prompt, which may fill half of the positions."""
        if not (prompt := prompt.strip()):
            return []
        most = self.config.max_target_positions // 2 - 1
        return [self.config.prev_sot_token_id, *self._tokenizer.encode(f" {prompt}").ids[-most:]]

    def instruction(self, language: str, *, translate: bool) -> list[int]:
        config = self.config
        if not config.lang_to_id:
            return [config.decoder_start_token_id]
        task = config.task_to_id["translate" if translate else "transcribe"]
        return [config.decoder_start_token_id, config.lang_to_id[f"<|{language}|>"], task]

    def likeliest_language(self, logits: Floats, candidates: Sequence[str]) -> str:
        if len(candidates := candidates or self.config.languages) == 1:
            return candidates[0]
        return max(candidates, key=lambda code: logits[self.config.lang_to_id[f"<|{code}|>"]])

    def restrict(self, logits: Floats, written: Sequence[int]) -> None:
        """Keep the transcript to segments of a start, text and an end, which go forward in time."""
        times = self.first_timestamp
        logits[self._never] = -np.inf
        if not written:
            logits[:times] = logits[times + _LATEST_START + 1 :] = -np.inf
            return
        latest = next(token for token in reversed(written) if token >= times)
        if written[-1] < times:  # The segment's text goes on, or ends later than it began.
            logits[times : latest + 1] = -np.inf
        elif len(written) == 1 or written[-2] >= times:  # A segment has just begun.
            logits[times:] = -np.inf
        else:  # A segment has just ended.
            logits[: self.end] = logits[times:latest] = -np.inf
        # The chance of a timestamp is spread over many tokens, so they compete as one.
        if log_sum_exp(logits[times:]) > logits[:times].max():
            logits[:times] = -np.inf


def log_sum_exp(logits: Floats) -> float:
    peak = float(logits.max())
    return peak + float(np.log(np.exp(logits - peak).sum())) if peak > -np.inf else peak
