"""Speech and noise to transcribe, as float samples at 16 kHz, and as files."""

import io
import subprocess
from functools import cache

import numpy as np
import soundfile
import soxr

RATE = 16_000
WHISPER = "openai/whisper-tiny"


@cache
def spoken(text, voice="en-us"):
    """espeak-ng says a text in the same way each time, which a Piper voice does not."""
    wav = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text])
    return soxr.resample(*soundfile.read(io.BytesIO(wav)), RATE)


def silence(seconds):
    return np.zeros(int(seconds * RATE))


def hiss(seconds, level=0.02):
    return np.random.default_rng(0).normal(0, level, int(seconds * RATE))


def pcm(samples):
    return (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()


def wav(samples, rate=RATE):
    soundfile.write(file := io.BytesIO(), samples, rate, "PCM_16", format="WAV")
    return file.getvalue()
