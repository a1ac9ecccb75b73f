import numpy as np
import pytest

from corral.service.transcription.windows import WINDOW_BYTES, next_cut
from tests.sounds import RATE, hiss, pcm, silence


def windows_of(samples):
    data, at, found = pcm(samples), 0, []
    while at < len(data):
        cut = next_cut(data[at : at + WINDOW_BYTES], is_last=at + WINDOW_BYTES >= len(data))
        assert cut.end > 0
        if cut.speech:
            found.append(range((at + cut.speech.start) // 2, (at + cut.speech.stop) // 2))
        at += cut.end
    return found


@pytest.mark.parametrize("seed", range(12))
def test_each_utterance_is_whole_in_exactly_one_window(seed):
    random, parts, utterances = np.random.default_rng(seed), [], []
    for _ in range(14):
        parts.append(silence(random.choice([0.5, 1, 4, 45]) + random.random()))
        start, time = sum(map(len, parts)), np.arange(random.integers(RATE // 2, 9 * RATE)) / RATE
        level = random.choice([0.01, 0.3])
        parts.append(level * np.sin(5000 * time) * (0.3 + np.sin(9 * time) ** 2))
        utterances.append((start, start + len(time) - 1))
    samples = np.concatenate(parts)
    windows = windows_of(
        samples + hiss(len(samples) / RATE + 1, 0.001 * (seed % 2))[: len(samples)]
    )
    assert max(map(len, windows)) <= 30 * RATE
    for first, last in utterances:
        assert [(first in w, last in w) for w in windows if first in w or last in w] == [
            (True, True)
        ]


@pytest.mark.parametrize(
    "samples",
    [
        silence(65),
        silence(0.01),
        hiss(65),
        hiss(5).cumsum() / 100,
        np.sin(np.arange(5 * RATE) / 50) / 4,
        np.r_[silence(0.3), hiss(8)],
    ],
    ids=["zeros", "a moment", "hiss", "rumble", "hum", "a microphone that starts late"],
)
def test_a_steady_sound_has_no_window(samples):
    assert windows_of(samples) == []
