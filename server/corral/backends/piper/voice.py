"""Piper's voices: a VITS network in ONNX, beside a JSON file that numbers its phonemes."""

import textwrap
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
import onnxruntime

from corral import programs
from corral.backends.llama.batch import Floats
from corral.backends.onnx_session import CPU, session_options
from corral.backends.piper import espeak
from corral.errors import CorralError, ModelError
from corral.protocol import Speak

_START, _GAP, _END = "^", "_", "$"
_MOST_PHONEMES = 400
"""The limit for one pass, whose memory grows as the square. Digits make many phonemes each."""
_PAUSE_SECONDS = {",": 0.05, ";": 0.1, ":": 0.1, ".": 0.2, "!": 0.2, "?": 0.2}
"""The silence after a piece, by its last mark. The network itself leaves next to none."""


class _Audio(msgspec.Struct):
    sample_rate: Annotated[int, msgspec.Meta(ge=1000, le=384_000)]


class _Espeak(msgspec.Struct):
    voice: str = "en-us"


class _Inference(msgspec.Struct):
    noise_scale: float = 0.667
    length_scale: float = 1.0
    noise_w: float = 0.8


class _Config(msgspec.Struct):
    audio: _Audio
    phoneme_id_map: dict[str, list[int]]
    phoneme_type: Literal["espeak", "text"] = "espeak"
    espeak: _Espeak = msgspec.field(default_factory=_Espeak)
    inference: _Inference = msgspec.field(default_factory=_Inference)
    speaker_id_map: dict[str, int] = {}


class PiperVoice:
    def __init__(self, path: Path, threads: int) -> None:
        self._config = config = _read_config(path.with_name(f"{path.name}.json"))
        if config.phoneme_type == "espeak" and (remedy := programs.missing("espeak-ng")):
            raise ModelError(f"A Piper voice needs {remedy}")
        try:
            self._session = onnxruntime.InferenceSession(path, session_options(threads), CPU)
        except Exception as error:  # onnxruntime's exceptions have no common base.
            raise ModelError(f"{path} cannot be loaded: {error}") from error
        self._has_speakers = any(each.name == "sid" for each in self._session.get_inputs())
        speakers = sorted(config.speaker_id_map, key=config.speaker_id_map.__getitem__)
        self.names = speakers if len(speakers) > 1 else []
        self.rate = config.audio.sample_rate

    def say(self, text: str, job: Speak) -> Iterator[Floats | None]:
        config = self._config
        if config.phoneme_type == "espeak":
            phonemes = espeak.phonemes(text, config.espeak.voice)
        else:
            phonemes = unicodedata.normalize("NFD", text.casefold())
        parts = [np.zeros(0, np.float32)]
        for run in textwrap.wrap(phonemes, _MOST_PHONEMES):
            if len(parts) > 1:
                yield None
            parts.append(self._run(run, config.speaker_id_map.get(job.voice, 0)))
        pause = np.zeros(int(_PAUSE_SECONDS.get(phonemes[-1:], 0) * self.rate), np.float32)
        yield np.concatenate([*parts, pause])

    def _run(self, phonemes: str, speaker: int) -> Floats:
        ids, scales = self._config.phoneme_id_map, self._config.inference
        symbols = _GAP.join([_START, *filter(ids.__contains__, phonemes), _END])
        numbers = [number for symbol in symbols for number in ids[symbol]]
        inputs = {
            "input": np.array([numbers], np.int64),
            "input_lengths": np.array([len(numbers)], np.int64),
            "scales": np.array([scales.noise_scale, scales.length_scale, scales.noise_w], "f4"),
        }
        if self._has_speakers:
            inputs["sid"] = np.array([speaker], np.int64)
        try:
            samples: Floats = self._session.run(None, inputs)[0]
        except Exception as error:
            raise CorralError(f"The voice failed: {error}") from error
        return samples.ravel()


def _read_config(path: Path) -> _Config:
    try:
        config = msgspec.json.decode(path.read_bytes(), type=_Config)
    except OSError as error:
        raise ModelError(f"A Piper voice needs {path}: {error.strerror}.") from error
    except msgspec.DecodeError as error:
        raise ModelError(f"{path} is not the config of a voice that corral runs: {error}") from None
    if lacking := {_START, _GAP, _END} - config.phoneme_id_map.keys():
        raise ModelError(f"{path} has no id for the phoneme {min(lacking)}.")
    return config
