"""What an imported Whisper model's file says of it, beside its weights."""

from itertools import product

import msgspec

from corral.errors import ModelError
from corral.modelinfo.header import Header

ARCHITECTURE = "whisper"
CONFIG_KEY = "corral.whisper.v1"
"""The GGUF key of `WhisperConfig`, as JSON. A file with another layout must use another key."""
SOUND_POSITIONS = 1500
"""The encoder has a position for every 20 ms of 30 seconds."""

_ENGLISH_VOCABULARY = 51_864
"""The tokens of a model that knows only English. The others have more."""
_MOST_SLOTS = 8
_SLOTS_BYTES = 2**30


class WhisperConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The names are those of transformers' config.json and generation_config.json."""

    d_model: int
    num_mel_bins: int
    encoder_layers: int
    encoder_attention_heads: int
    decoder_layers: int
    decoder_attention_heads: int
    max_target_positions: int
    vocab_size: int
    decoder_start_token_id: int
    eos_token_id: int
    no_timestamps_token_id: int
    """The timestamp tokens follow it, one for each position of the sound."""
    suppress_tokens: list[int] = []
    lang_to_id: dict[str, int] = {}
    """It is empty for a model that knows only English."""
    task_to_id: dict[str, int] = {}
    alignment_heads: list[tuple[int, int]] = []
    """The layer and the number of each attention head that follows the sound."""

    def __post_init__(self) -> None:
        if self.lang_to_id and not self.task_to_id.keys() >= {"transcribe", "translate"}:
            raise ValueError("task_to_id lacks a task")
        if not self.lang_to_id and self.vocab_size > _ENGLISH_VOCABULARY:
            raise ValueError("lang_to_id is missing, though the model knows many languages")

    @property
    def no_speech_token_id(self) -> int:
        return self.no_timestamps_token_id - 1

    @property
    def prev_sot_token_id(self) -> int:
        return self.no_timestamps_token_id - 2

    @property
    def languages(self) -> list[str]:
        return [token.strip("<|>") for token in self.lang_to_id] or ["en"]

    @property
    def heads_that_align(self) -> list[tuple[int, int]]:
        """A distilled model may list the heads of the larger one that it was made from."""
        layers, heads = range(self.decoder_layers), range(self.decoder_attention_heads)
        stated = self.alignment_heads
        if stated and all(layer in layers and head in heads for layer, head in stated):
            return stated
        return list(product(layers[len(layers) // 2 :], heads))

    @property
    def slot_bytes(self) -> int:
        """The keys and values of one window, in float32."""
        positions = SOUND_POSITIONS + self.max_target_positions
        return 4 * 2 * self.decoder_layers * positions * self.d_model

    def slots(self, parallel: int | None) -> int:
        """`parallel` can only lower them, since a server's own is meant for its chat models."""
        return min(max(_SLOTS_BYTES // self.slot_bytes, 2), _MOST_SLOTS, parallel or _MOST_SLOTS)


def read_config(header: Header) -> WhisperConfig:
    try:
        return msgspec.json.decode(str(header.metadata.get(CONFIG_KEY)), type=WhisperConfig)
    except msgspec.DecodeError:
        raise ModelError(
            "This Whisper file is damaged, or was made for another program. Serve the model's "
            "safetensors, such as openai/whisper-base, which corral imports itself."
        ) from None
