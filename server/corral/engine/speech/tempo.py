"""Changing the speed of speech and not its pitch, by overlapping windows of it (WSOLA).

Most models have no control of speed, and Piper's cannot make a phoneme shorter than one frame.
"""

import numpy as np

from corral.backends.llama.batch import Floats

_HOP_SECONDS = 0.012
_SLACK_SECONDS = 0.007
"""The search looks this far each way, so that it spans one period of the lowest voice."""


def at_speed(samples: Floats, rate: int, speed: float) -> Floats:
    if speed == 1:
        return samples
    hop, slack = int(rate * _HOP_SECONDS), int(rate * _SLACK_SECONDS)
    length, size = round(len(samples) / speed), 2 * hop
    window = np.hanning(size + 1)[:-1].astype(np.float32)
    source = np.pad(samples, (slack + hop, int(hop * speed) + slack + 2 * size))
    result = np.zeros(length + 2 * size, np.float32)
    following = slack
    for at in range(0, length + hop, hop):
        # Of the windows near the right time, take the one that best continues the last.
        earliest = int(at * speed)
        near = source[earliest : earliest + 2 * slack + size]
        likeness = np.correlate(near, source[following : following + size])
        start = earliest + int(likeness.argmax())
        result[at : at + size] += source[start : start + size] * window
        following = start + hop
    return result[hop : hop + length]
