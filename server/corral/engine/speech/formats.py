"""Encoding audio a piece at a time, as a stream that never goes back to mend its header."""

import io
import struct
from typing import Any

import numpy as np
import soundfile

from corral import programs
from corral.backends.llama.batch import Floats
from corral.errors import InvalidRequest
from corral.protocol import AudioFormat

RATE = 24_000
"""OpenAI's clients take raw samples to have this rate."""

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
_TO_AAC = f"ffmpeg -v error -f s16le -ar {RATE} -ac 1 -i pipe:0 -b:a 64k -f adts pipe:1"
"""The libraries that encode AAC bundle GPL code. ADTS streams can be joined end to end."""


class AudioEncoder:
    def __init__(self, name: AudioFormat) -> None:
        if name == "aac" and (remedy := programs.missing("ffmpeg")):
            raise InvalidRequest(f"aac needs {remedy}", param="response_format")
        self._name = name
        self._header = _WAV_HEADER if name == "wav" else b""
        self._written, self._sent = io.BytesIO(), 0
        options = _SNDFILE.get(name)
        self._file = (
            soundfile.SoundFile(self._written, "w", RATE, 1, **options) if options else None
        )

    def encode(self, samples: Floats, *, last: bool) -> bytes:
        if self._file is not None:
            self._file.write(samples)
            if last:
                self._file.close()
            fresh = self._written.getbuffer()[self._sent :].tobytes()
            self._sent += len(fresh)
            return fresh
        pcm = np.rint(samples * 32767).astype("<i2").tobytes()
        if self._name == "aac" and pcm:
            return programs.run(_TO_AAC.split(), pcm)
        header, self._header = self._header, b""
        return header + pcm
