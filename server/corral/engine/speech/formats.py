"""Encoding audio a piece at a time, as a stream that never goes back to mend its header."""

import io
import struct
from typing import Any, Protocol

import numpy as np
import soundfile

from corral.backends import programs
from corral.backends.llama.batch import Floats
from corral.errors import InvalidRequest
from corral.protocol import AudioFormat

RATE = 24_000
"""What OpenAI's clients take raw samples to have."""

_UNKNOWN_SIZE = 0xFFFFFFFF
_WAV_HEADER = struct.pack(
    "<4sI4s4sIHHIIHH4sI",
    *(b"RIFF", _UNKNOWN_SIZE, b"WAVE"),
    *(b"fmt ", 16, 1, 1, RATE, 2 * RATE, 2, 16),
    *(b"data", _UNKNOWN_SIZE),
)
_SNDFILE: dict[AudioFormat, dict[str, Any]] = {
    # At a constant rate, players can tell the length from the size.
    "mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.6},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "flac": {"format": "FLAC", "subtype": "PCM_16"},
}


class AudioEncoder(Protocol):
    def encode(self, samples: Floats, *, last: bool) -> bytes: ...


def encoder(name: AudioFormat) -> AudioEncoder:
    if name in _SNDFILE:
        return _Compressed(_SNDFILE[name])
    if name == "aac":
        return _Aac()
    return _Raw(_WAV_HEADER if name == "wav" else b"")


def _pcm(samples: Floats) -> bytes:
    return np.rint(samples * 32767).astype("<i2").tobytes()


class _Raw:
    def __init__(self, header: bytes) -> None:
        self._header = header

    def encode(self, samples: Floats, *, last: bool) -> bytes:
        header, self._header = self._header, b""
        return header + _pcm(samples)


class _Compressed:
    def __init__(self, options: dict[str, Any]) -> None:
        self._written = io.BytesIO()
        self._sent = 0
        self._file = soundfile.SoundFile(self._written, "w", RATE, 1, **options)

    def encode(self, samples: Floats, *, last: bool) -> bytes:
        self._file.write(samples)
        if last:
            self._file.close()
        fresh = self._written.getbuffer()[self._sent :].tobytes()
        self._sent += len(fresh)
        return fresh


class _Aac:
    """The libraries that encode AAC bundle GPL code. ADTS streams can be joined end to end."""

    def __init__(self) -> None:
        if remedy := programs.missing("ffmpeg"):
            raise InvalidRequest(f"aac needs {remedy}", param="response_format")

    def encode(self, samples: Floats, *, last: bool) -> bytes:
        command = f"ffmpeg -v error -f s16le -ar {RATE} -ac 1 -i pipe:0 -b:a 64k -f adts pipe:1"
        return programs.run(command.split(), _pcm(samples)) if len(samples) else b""
