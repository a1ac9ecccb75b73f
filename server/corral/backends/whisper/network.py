"""Running Whisper. A slot holds the keys and values of one window's sound and of its text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnxruntime

from corral.backends.llama.batch import Floats
from corral.backends.whisper.layers import decoder_graph, encoder_graph
from corral.backends.whisper.weights import Weights
from corral.modelinfo.header import Header
from corral.modelinfo.whisper import SOUND_POSITIONS, WhisperConfig


class Prediction(NamedTuple):
    """What follows a sequence's last token."""

    logits: Floats
    queries: Floats
    """What each alignment head looked for in the sound."""


class Network:
    def __init__(self, header: Header, config: WhisperConfig, slots: int, threads: int) -> None:
        weights = Weights(header)
        self.slots = slots
        self._encoder = encoder_graph(weights, config).session(threads)
        self._decoder = decoder_graph(weights, config).session(threads)
        self._embeddings = weights.table("decoder.embed_tokens.weight")
        self._positions = weights["position_embd.decoder"]
        layers, heads = config.decoder_layers, config.decoder_attention_heads
        width = config.d_model // heads

        def per_layer(name: str, *shape: int) -> dict[str, Floats]:
            return {f"{name}{n}": np.zeros((slots, heads, *shape), "f4") for n in range(layers)}

        self._sound = per_layer("sound_keys", width, SOUND_POSITIONS)
        self._sound |= per_layer("sound_values", SOUND_POSITIONS, width)
        self._text = per_layer("text_keys", config.max_target_positions, width)
        self._text |= per_layer("text_values", config.max_target_positions, width)
        self._aligning = config.heads_that_align
        self._aligning_rows = [layer * heads + head for layer, head in self._aligning]

    def encode(self, slot: int, spectrogram: Floats) -> None:
        binding = self._encoder.io_binding()
        binding.bind_cpu_input("spectrogram", spectrogram[None])
        _write_into(binding, {name: each[slot : slot + 1] for name, each in self._sound.items()})
        self._encoder.run_with_iobinding(binding)

    def start(self, slot: int, tokens: Sequence[int]) -> Prediction:
        """Replace the slot's text with these tokens."""
        embeddings = self._embeddings.rows(list(tokens)) + self._positions[: len(tokens)]
        return self._decode(slot, embeddings[None], [len(tokens) - 1])[0]

    def extend(self, tokens: list[int], positions: list[int]) -> list[Prediction]:
        """Add a token to the text of each of the first slots."""
        embeddings = self._embeddings.rows(tokens) + self._positions[positions]
        return self._decode(0, embeddings[:, None], positions)

    def move(self, source: int, target: int) -> None:
        for cache in (*self._sound.values(), *self._text.values()):
            cache[target] = cache[source]

    def attention_scores(self, slot: int, queries: Floats) -> Floats:
        """From queries by token and alignment head, the scores by head, token and position."""
        keys = (self._sound[f"sound_keys{layer}"][slot, head] for layer, head in self._aligning)
        return np.stack([queries[:, number] @ each for number, each in enumerate(keys)])

    def _decode(self, first: int, embeddings: Floats, positions: list[int]) -> list[Prediction]:
        slots, binding = slice(first, first + len(positions)), self._decoder.io_binding()
        inputs = {
            "embeddings": embeddings,
            "last_positions": np.array(positions, np.int32),
            "longest": np.array([max(positions) + 1], np.int32),
            **{name: cache[slots] for name, cache in (self._sound | self._text).items()},
        }
        for name, values in inputs.items():
            binding.bind_cpu_input(name, values)
        binding.bind_output("logits")
        binding.bind_output("queries")
        _write_into(binding, {f"new_{name}": cache[slots] for name, cache in self._text.items()})
        self._decoder.run_with_iobinding(binding)
        logits, queries = (value.numpy().copy() for value in binding.get_outputs()[:2])
        return list(map(Prediction, logits[:, 0], queries[:, self._aligning_rows, 0]))


def _write_into(binding: onnxruntime.IOBinding, outputs: Mapping[str, Floats]) -> None:
    for name, target in outputs.items():
        binding.bind_output(name, "cpu", 0, np.float32, target.shape, target.ctypes.data)
