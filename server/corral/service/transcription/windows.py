"""Cutting sound into windows at its pauses, and leaving out its silences.

No window depends on the text of another, so those of one file can be transcribed together.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from corral.protocol import SAMPLE_RATE, WINDOW_SECONDS

_FRAMES_A_SECOND = 10
_FRAME_BYTES = 2 * SAMPLE_RATE // _FRAMES_A_SECOND
_WINDOW_FRAMES = WINDOW_SECONDS * _FRAMES_A_SECOND
WINDOW_BYTES = _WINDOW_FRAMES * _FRAME_BYTES

_EARLIEST_CUT = 18 * _FRAMES_A_SECOND
_PAUSE_FRAMES, _MARGIN_FRAMES = 3, 8
_STRIDE = 4
"""The difference between samples this far apart is large for speech, and small for hum."""
_FAINTEST = 2
"""The level of rounding noise, in steps of a 16-bit sample."""
_CONTRAST = 1.5
"""Speech rises this far above its background. A steady noise or tone does not."""


class Cut(NamedTuple):
    speech: slice | None
    """The bytes to transcribe, or None if there is no speech before `end`."""
    end: int
    """Where the next window is to be looked for."""


def next_cut(samples: bytes, *, is_last: bool) -> Cut:
    """`samples` is a window's worth or, if `is_last`, whatever is left of the sound."""
    levels = _levels(samples)
    if not (speech := _speech_in(levels)):
        overlap = 0 if is_last else _MARGIN_FRAMES * _FRAME_BYTES  # A word may just be starting.
        return Cut(None, len(samples) - overlap)
    if speech.start and not is_last:
        return Cut(None, speech.start * _FRAME_BYTES)
    stop = speech.stop if is_last or speech.stop < len(levels) else _pause_in(levels)
    end = min(stop * _FRAME_BYTES, len(samples))
    return Cut(slice(speech.start * _FRAME_BYTES, end), len(samples) if is_last else end)


def _levels(samples: bytes) -> list[float]:
    """The loudness of each whole frame. It is computed without numpy, which the front lacks."""
    values = memoryview(samples).cast("h")[::_STRIDE].tolist()
    size = _FRAME_BYTES // 2 // _STRIDE
    frames = (values[at : at + size] for at in range(0, len(values) - size + 1, size))
    return [math.dist(frame[1:], frame[:-1]) / math.sqrt(size) for frame in frames]


def _speech_in(levels: Sequence[float]) -> range | None:
    """The frames from a little before the first that may be speech to a little after the last."""
    ordered = sorted(levels)
    # The background is not the very lowest level, since a recording often starts with zeros.
    if not levels or ordered[-1] <= _CONTRAST * max(ordered[len(levels) // 10], _FAINTEST):
        return None
    # Here it is the lowest, because a quiet speaker must not be taken for the background.
    loud = [at for at, level in enumerate(levels) if level > _CONTRAST * max(ordered[0], _FAINTEST)]
    return range(max(loud[0] - _MARGIN_FRAMES, 0), loud[-1] + 1 + _MARGIN_FRAMES)


def _pause_in(levels: Sequence[float]) -> int:
    """The middle of the quietest stretch in the later part of a window, or of the last such."""
    starts = reversed(range(_EARLIEST_CUT, len(levels) - _PAUSE_FRAMES + 1))
    return min(starts, key=lambda at: sum(levels[at : at + _PAUSE_FRAMES])) + _PAUSE_FRAMES // 2
