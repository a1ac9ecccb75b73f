"""An uploaded file of sound. It is kept on the disk, and so are its samples."""

import asyncio
import io
import os
import re
import struct
import tempfile
import wave
from asyncio.subprocess import PIPE
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from corral import programs
from corral.errors import Busy, InvalidRequest, Unavailable
from corral.protocol import SAMPLE_RATE

MOST_FILE_BYTES = 1000 * 2**20
MOST_HOURS = 4
BYTES_A_SECOND = 2 * SAMPLE_RATE

_MOST_BYTES_OF_A_KEY = 4 * 2**30
_MOST_DECODERS_OF_A_KEY = 8
_DECODING_SECONDS = 600
_PIECE_BYTES = 2**20
_WAV_HEADER_BYTES = 2**12
_CONTAINERS = "wav,w64,mp3,flac,ogg,matroska,mov,aac,aiff,caf,amr,asf,avi,mpeg,mpegts"
"""These hold their sound themselves. A playlist would have ffmpeg read other files or URLs."""
_MIX = "pan=mono|c0<c0+c1+2*c2+" + "+".join(f"c{channel}" for channel in range(3, 64))
"""ffmpeg's own mix fails for a layout that it has no name for. In a film, c2 has the speech."""
_FFMPEG = (
    "ffmpeg -nostdin -hide_banner -nostats -loglevel level+info -max_alloc 134217728 "
    f"-protocol_whitelist file -format_whitelist {_CONTAINERS} -threads 1 -i /dev/stdin "
    f"-map 0:a:0 -af {_MIX} -ar {SAMPLE_RATE} -flush_packets 0 -f s16le pipe:1"
)
"""Its standard input is the file and not a pipe, because an M4A may have its index at the end."""
_STATED_LENGTH = re.compile(rb"\[info\]   Duration: (\d+):(\d+)")
_MOST_LOG_BYTES = 2**16

_bytes_held = Counter[str]()
_decoders = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_MOST_DECODERS_OF_A_KEY))


class SoundFile:
    """The upload is written to it and then decoded, after which it can be read."""

    def __init__(self, caller: str) -> None:
        self.size = 0
        """The bytes of its samples."""
        self._caller = caller
        self._held = self._offset = 0
        with _disk_errors():
            self._file: BinaryIO = tempfile.TemporaryFile()  # noqa: SIM115

    @property
    def seconds(self) -> float:
        return self.size / BYTES_A_SECOND

    async def write(self, piece: bytes) -> None:
        check_size(self._held + len(piece))
        await self._append(self._file, piece)

    async def decode(self) -> None:
        with _disk_errors():
            self._file.seek(0)
            if not await asyncio.to_thread(self._find_samples):
                await self._convert()
        _check_length(self.seconds)
        if not self.size:
            raise _refusal("The file holds no sound.")

    def read(self, start: int, size: int) -> bytes:
        with _disk_errors():
            return os.pread(self._file.fileno(), min(size, self.size - start), self._offset + start)

    def close(self) -> None:
        _bytes_held[self._caller] -= self._held
        with suppress(OSError):  # What a full disk left unwritten is not needed any more.
            self._file.close()

    async def _append(self, file: BinaryIO, piece: bytes) -> None:
        if _bytes_held[self._caller] + len(piece) > _MOST_BYTES_OF_A_KEY:
            raise Busy(
                f"This key already has {_MOST_BYTES_OF_A_KEY >> 30} GiB of sound that is being "
                "transcribed. Send this file again when some has ended.",
                code="rate_limit_exceeded",
            )
        self._held += len(piece)
        _bytes_held[self._caller] += len(piece)
        with _disk_errors():
            await asyncio.to_thread(file.write, piece)

    def _find_samples(self) -> bool:
        """Dictation programs often send the WAV that models take, which saves starting ffmpeg."""
        header = io.BytesIO(os.pread(self._file.fileno(), _WAV_HEADER_BYTES, 0))
        with suppress(wave.Error, EOFError, RuntimeError, struct.error), wave.open(header) as wav:
            if wav.getparams()[:3] == (1, 2, SAMPLE_RATE):
                self._offset = header.tell()
                self.size = 2 * min(wav.getnframes(), (self._held - self._offset) // 2)
        return bool(self.size) or not self._held

    async def _convert(self) -> None:
        if remedy := programs.missing("ffmpeg"):
            raise _refusal(f"A file that is not a 16-bit mono WAV at 16 kHz needs {remedy}")
        with self._file as upload:
            self._file, self._offset = tempfile.TemporaryFile(), 0  # noqa: SIM115
            try:
                async with _decoders[self._caller], asyncio.timeout(_DECODING_SECONDS):
                    await self._run_ffmpeg(upload)
            except TimeoutError:
                raise _refusal(f"Decoding the file took over {_DECODING_SECONDS} s.") from None
        self._file.flush()

    async def _run_ffmpeg(self, upload: BinaryIO) -> None:
        ffmpeg = await asyncio.create_subprocess_exec(
            *_FFMPEG.split(),
            stdin=upload,
            stdout=PIPE,
            stderr=PIPE,
            limit=_PIECE_BYTES,
            start_new_session=True,  # Ctrl-C is for the front, which lets requests finish first.
        )
        assert ffmpeg.stdout
        assert ffmpeg.stderr
        log = bytearray()
        reading_log = asyncio.create_task(_keep_start(ffmpeg.stderr, log))
        try:
            while piece := await ffmpeg.stdout.read(_PIECE_BYTES):
                self.size += len(piece)
                _check_length(max(self.seconds, _stated_seconds(log)))
                await self._append(self._file, piece)
            await ffmpeg.wait()
        finally:
            with suppress(ProcessLookupError):
                ffmpeg.kill()
            await ffmpeg.stdout.read()  # A pipe stays open until it has been read to its end.
            await reading_log
            await ffmpeg.wait()
        if ffmpeg.returncode:
            raise _refusal(
                "The file is damaged, or is not sound in a format that corral reads, such as "
                "WAV, MP3, M4A, MP4, FLAC, Ogg or WebM."
            )


async def _keep_start(stream: asyncio.StreamReader, kept: bytearray) -> None:
    while piece := await stream.read(_MOST_LOG_BYTES):
        kept += piece[: _MOST_LOG_BYTES - len(kept)]


def _stated_seconds(log: bytearray) -> int:
    """The length in the file's header, by which a long one is refused before it is decoded."""
    stated = None if b"Estimating duration" in log else _STATED_LENGTH.search(log)
    return 3600 * int(stated[1]) + 60 * int(stated[2]) if stated else 0


def check_size(size: int) -> None:
    if size > MOST_FILE_BYTES:
        raise _refusal(
            f"The file is over the limit of {MOST_FILE_BYTES >> 20} MiB. Compress or split it.",
            "audio_too_large",
        )


def _check_length(seconds: float) -> None:
    if seconds > 3600 * MOST_HOURS:
        message = f"The sound is longer than the limit of {MOST_HOURS} hours. Split it."
        raise _refusal(message, "audio_too_long")


def _refusal(message: str, code: str = "invalid_audio") -> InvalidRequest:
    return InvalidRequest(message, param="file", code=code)


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"The server cannot keep the sound in its temporary folder: {error.strerror}."
        raise Unavailable(message) from error
