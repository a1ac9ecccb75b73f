"""The log-mel spectrogram that Whisper was trained on."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from corral.backends.llama.batch import Floats
from corral.modelinfo.whisper import SOUND_POSITIONS
from corral.protocol import SAMPLE_RATE

_FRAME, _HOP = 400, 160
_FRAMES = 2 * SOUND_POSITIONS
_HANN = np.hanning(_FRAME + 1)[:-1].astype(np.float32)
_LEAST_POWER = 1e-10
_DECADES = 8
"""How far below its peak the spectrogram reaches, in powers of ten."""
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000, 15, np.log(6.4) / 27
"""Slaney's mel scale is linear up to its knee, and logarithmic above."""


class Spectrogram:
    def __init__(self, bands: int) -> None:
        top = _KNEE_MEL + np.log(SAMPLE_RATE / 2 / _KNEE_HZ) / _LOG_STEP
        mels = np.linspace(0, top, bands + 2)
        above_knee = _KNEE_HZ * np.exp((mels - _KNEE_MEL) * _LOG_STEP)
        edges = np.where(mels < _KNEE_MEL, mels * _KNEE_HZ / _KNEE_MEL, above_knee)
        frequencies = np.fft.rfftfreq(_FRAME, 1 / SAMPLE_RATE)
        triangles = [
            np.interp(frequencies, corners, [0, 2 / (corners[2] - corners[0]), 0])
            for corners in sliding_window_view(edges, 3)
        ]
        self._filters = np.array(triangles, np.float32)

    def of(self, samples: Floats) -> Floats:
        """By band and frame, for up to 30 seconds of sound with silence after it."""
        padded = np.pad(samples, (0, _FRAMES * _HOP - len(samples)))
        frames = sliding_window_view(np.pad(padded, _FRAME // 2, "reflect"), _FRAME)[::_HOP]
        sounding = min((len(samples) + _FRAME) // _HOP + 1, _FRAMES)
        spectrum = np.fft.rfft(frames[:sounding] * _HANN)
        bands = np.zeros((len(self._filters), _FRAMES), np.float32)
        bands[:, :sounding] = self._filters @ (spectrum.real**2 + spectrum.imag**2).T
        levels = np.log10(np.maximum(bands, _LEAST_POWER))
        scaled: Floats = (np.maximum(levels, levels.max() - _DECADES) + 4) / 4
        return scaled
