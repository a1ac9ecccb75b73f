import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from corral.engine.speech.tempo import at_speed


@given(st.integers(0, 5000), st.floats(0.25, 4))
def test_any_length_comes_out_in_proportion(length, speed):
    assert len(at_speed(np.ones(length, "f4"), 24_000, speed)) == round(length / speed)


@given(st.integers(80, 400), st.floats(0.25, 4))
def test_a_tone_keeps_its_level_and_gets_no_clicks(hertz, speed):
    step = 2 * np.pi * hertz / 24_000
    middle = at_speed(np.sin(np.arange(24_000, dtype="f4") * step), 24_000, speed)[2400:-2400]
    assert np.abs(np.diff(middle)).max() < 1.2 * step
    assert middle.std() > 0.65
