import math

import pytest
from pydantic import TypeAdapter, ValidationError

from corral.config.durations import Duration

read = TypeAdapter(Duration).validate_python


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (0, 0),
        (1.5, 1.5),
        ("300", 300),
        ("1h30m", 5400),
        ("7d", 604_800),
        (" .5s", 0.5),
        ("250ms", 0.25),
    ],
)
def test_seconds(given, seconds):
    assert read(given) == seconds


@pytest.mark.parametrize("given", [-1, "-1", "-5m", 10**400, "9999999999h", math.inf])
def test_for_ever(given):
    assert read(given) == math.inf


@pytest.mark.parametrize("given", ["", "m", "5 m", "1w", "5m3", True, math.nan, [], "1" * 10**5])
def test_anything_else_is_refused(given):
    with pytest.raises(ValidationError, match="Write a number of seconds"):
        read(given)
