"""Rotary position settings, in the spellings of transformers 4 and 5."""

from typing import Self

import msgspec
import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from corral.errors import ModelError
from corral.store.importer.checkpoint import Checkpoint, Unsupported

# llama.cpp reads none of these for the architectures imported here, and assumes these values.
_ASSUMED = {
    "partial_rotary_factor": 1,
    "attention_factor": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": None,
    "mscale_all_dim": None,
    "truncate": True,
}
_ALSO_AT_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")


class Rope(msgspec.Struct):
    rope_type: str
    original_max_position_embeddings: int
    rope_theta: float = 10_000.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    @classmethod
    def read(cls, checkpoint: Checkpoint, supported_types: tuple[str, ...]) -> Self:
        config = checkpoint.config
        settings = {key: config[key] for key in _ALSO_AT_TOP_LEVEL if key in config}
        settings |= config.get("rope_scaling") or config.get("rope_parameters") or {}
        settings.setdefault("rope_type", settings.get("type", "default"))
        settings.setdefault("original_max_position_embeddings", config["max_position_embeddings"])

        if settings["rope_type"] not in supported_types:
            raise Unsupported(f"a model with the rope type '{settings['rope_type']}'")
        for key, value in settings.items():
            if isinstance(value, dict) or (key in _ASSUMED and value not in (None, _ASSUMED[key])):
                raise Unsupported(f"a model with the rope setting {key} = {value}")
        try:
            return msgspec.convert(settings, cls)
        except msgspec.ValidationError as error:
            raise ModelError(f"The rope settings in config.json are not valid: {error}.") from error

    def context_length(self, max_positions: int) -> int:
        """YaRN's factor counts, since Qwen's users turn it on without raising `max_positions`."""
        if self.rope_type == "yarn":
            return max(max_positions, int(self.original_max_position_embeddings * self.factor))
        return max_positions

    def describe(self, writer: GGUFWriter) -> None:
        # Dynamic scaling needs no key: it starts only past the context length.
        writer.add_rope_freq_base(self.rope_theta)
        if self.rope_type in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(self.rope_type))
            writer.add_rope_scaling_factor(self.factor)
        if self.rope_type == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self.original_max_position_embeddings)

    def llama3_divisors(self, head_size: int) -> NDArray[np.float64]:
        """What each frequency is divided by: `factor` if it is slow, 1 if fast, a blend between."""
        frequencies = self.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
        rotations = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        kept = np.interp(rotations, (self.low_freq_factor, self.high_freq_factor), (0, 1))
        return np.asarray(1 / (kept + (1 - kept) / self.factor))
