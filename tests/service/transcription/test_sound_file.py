import asyncio
import subprocess
from contextlib import closing

import numpy as np
import pytest

from corral.errors import Busy, InvalidRequest
from corral.service.transcription import sound_file
from corral.service.transcription.sound_file import SoundFile
from tests.programs import needs
from tests.sounds import RATE, hiss, pcm, silence, wav

pytestmark = [needs("ffmpeg"), pytest.mark.thorough]


def decoded(data):
    async def decode():
        with closing(SoundFile("key")) as sound:
            await sound.write(data)
            await sound.decode()
            return sound.read(0, sound.size)

    return asyncio.run(decode())


def refusal(data):
    with pytest.raises(InvalidRequest) as raised:
        decoded(data)
    assert raised.value.param == "file"
    return raised.value


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("browser.webm", "-ar 48000 -live 1"),
        ("phone.m4a", "-ar 44100 -b:a 256k"),
        ("safari.mp4", "-movflags frag_keyframe+empty_moov"),
        ("a.mp3", "-ar 22050"),
        ("a.flac", "-ar 96000"),
        ("a.ogg", ""),
        ("a.aac", ""),
        ("a.aiff", ""),
        ("a.caf", "-c:a alac"),
        ("a.wma", ""),
        ("a.wav", "-ar 8000 -c:a pcm_mulaw"),
    ],
)
def test_each_format_gives_the_same_tone(tmp_path, name, options):
    tone = "-f lavfi -i sine=440:d=6 -f lavfi -i anoisesrc=d=6:a=0.05 -filter_complex amerge"
    command = ["ffmpeg", "-v", "error", *tone.split(), *options.split(), tmp_path / name]
    subprocess.run(command, check=True)
    samples = np.frombuffer(decoded((tmp_path / name).read_bytes()), "<i2")
    assert len(samples) / RATE == pytest.approx(6, abs=0.1)
    assert np.abs(np.fft.rfft(samples[RATE : 2 * RATE])).argmax() == 440


def test_an_amr_file_is_read():
    frame_of_20_ms = b"\x3c" + bytes(31)
    assert len(decoded(b"#!AMR\n" + 50 * frame_of_20_ms)) == 2 * RATE


@pytest.mark.parametrize("channels", [2, 6, 10, 64])
def test_the_last_of_any_number_of_channels_is_heard(channels):
    tracks = np.zeros((RATE, channels))
    tracks[:, -1] = hiss(1, 0.2)
    samples = np.frombuffer(decoded(wav(tracks)), "<i2")
    assert np.corrcoef(samples, tracks[:, -1])[0, 1] > 0.99


@pytest.mark.parametrize("stated", [None, b"\xff\xff\xff\xff", bytes(4)])
def test_a_plain_wav_is_read_exactly_even_if_it_was_streamed(stated):
    data = wav(samples := np.frombuffer(pcm(hiss(1)), "<i2"))
    data = data[:40] + stated + data[44:] if stated else data + b"LIST\x04\0\0\0INFO"
    assert decoded(data) == samples.tobytes()


def test_without_ffmpeg_only_a_plain_wav_is_read(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert len(decoded(wav(hiss(1)))) == 2 * RATE
    assert "apt install ffmpeg" in refusal(wav(hiss(1), 8000)).message


@pytest.mark.parametrize(
    "data", [b"", b"no sound " * 99, b"RIFF\0\0\0\0WAVE", wav(silence(0))], ids=len
)
def test_what_is_not_sound_is_refused(data):
    assert refusal(data).code == "invalid_audio"


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile '{}'\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_does_not_lead_to_another_file(tmp_path, playlist):
    (private := tmp_path / "private.wav").write_bytes(wav(hiss(1)))
    assert refusal(playlist.format(private).encode()).code == "invalid_audio"


def test_a_sound_that_says_it_is_too_long_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(sound_file, "_MOST_BYTES_OF_A_KEY", 2**24)
    assert refusal(wav(np.zeros(5 * 3600 * 100), 100)).code == "audio_too_long"


def test_a_sound_that_does_not_say_its_length_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(sound_file, "MOST_HOURS", 1 / 3600)
    assert refusal(wav(hiss(2), 8000)).code == "audio_too_long"


def test_a_key_has_a_share_of_the_disk_and_gets_it_back(monkeypatch):
    monkeypatch.setattr(sound_file, "_MOST_BYTES_OF_A_KEY", 3 * RATE)
    with pytest.raises(Busy):
        decoded(wav(hiss(1), 8000))
    assert decoded(wav(hiss(1)))
